"""`predict`: answer each row of a file, and score the answers that have a reference."""

import dataclasses
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import xxhash
from tqdm import tqdm

from erniekit.checkpoint.output_files import OutputFile
from erniekit.checkpoint.resolve import StoredCode
from erniekit.commands.predict_output import PredictProgress, check_output, write_rows
from erniekit.config import FinetuningArguments
from erniekit.data.formats.detection import fields_of
from erniekit.data.index.builder import MAX_FAULTS
from erniekit.data.index.row_errors import RowErrorGroups
from erniekit.data.samples.prompts import Prompt, build_prompt
from erniekit.data.sources.discovery import RecordSource, Source, find
from erniekit.data.sources.records import DataWarning, Record
from erniekit.data.tokenization.replies import Reply
from erniekit.data.tokenization.vocabulary import ID_BYTES
from erniekit.errors import DataError
from erniekit.evaluation.metrics import Pair
from erniekit.evaluation.scoring import Answered, Scoring, metrics_for
from erniekit.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CHECKPOINT_STATE
from erniekit.inference.engine import Responder
from erniekit.inference.request import SamplingParams
from erniekit.utils.files import file_digest, json_digest
from erniekit.utils.text import counted, some_of

# WAS-MODULE-DOC The rows of a file that is to be predicted, each with its prompt or its fault.


_LISTED_FAULTS = 20


class PredictRow(NamedTuple):
    file: str
    line: int
    fields: dict[str, Any]
    question: Prompt | None = None
    fault: str | None = None


class PredictRows(NamedTuple):
    rows: list[PredictRow]
    notes: list[str]


def read_inputs(name: str, responder: Responder) -> PredictRows:
    """Faulty rows stop it, unless `on_error` is `skip`. They then stay, with their faults."""
    settings, found = responder.preprocessor.settings, find(Source(name), name, "eval")
    types = {*settings.eval_dataset_type} or {*settings.train_dataset_type}
    row_format = types.pop() if len(types) == 1 else "auto"
    rows, faults, remarks, faulty = [], RowErrorGroups(), RowErrorGroups(), 0
    for origin in found.origins:
        for record in origin.records(responder.asker.reading):
            if isinstance(record, DataWarning):
                remarks.add(record.text, [(origin.name, record.line)])
                continue
            for row in (
                () if record.repeats_header else _inputs(record, origin, row_format, responder)
            ):
                rows.append(row)
                if row.fault:
                    faults.add(row.fault, [(row.file, row.line)])
                    faulty += 1
            if faulty > max(MAX_FAULTS, len(rows) // 2):
                break
    listed = "\n  ".join(faults.lines(_LISTED_FAULTS))
    if faulty and (settings.on_error == "raise" or faulty == len(rows) or faulty > MAX_FAULTS):
        remedy = "\nMend them, or add on_error=skip to leave them unanswered."
        if faulty > MAX_FAULTS:
            remedy = f"\nMend them: on_error=skip leaves out at most {MAX_FAULTS:,}."
        remedy *= faulty < len(rows)
        raise DataError(f"{counted(faulty, 'row')} cannot be asked:\n  {listed}{remedy}")
    if not rows:
        raise DataError(f"{name} is empty: it has no rows.")
    skipped = [f"Warning: {counted(faulty, 'row')} will have no answer:\n  {listed}"] * bool(faulty)
    return PredictRows(rows, [*found.remarks, *remarks.lines(_LISTED_FAULTS), *skipped])


def within(rows: list[PredictRow], limit: float) -> Iterator[PredictRow]:
    """A prompt beyond the model's reach costs only its own answer, as in training."""
    for row in rows:
        if row.question and (length := len(row.question.prompt) // ID_BYTES) >= limit:
            fault = (
                f"The prompt has {length:,} tokens, and the model reads {limit:,.0f}. Shorten it."
            )
            row = row._replace(question=None, fault=fault)
        yield row


def _inputs(
    record: Record, origin: RecordSource, row_format: str, responder: Responder
) -> list[PredictRow]:
    """A user's reader may make several rows of a record. One that it leaves out has no answer."""
    row = PredictRow(origin.name, record.line, {})
    try:
        row = row._replace(fields=_fields(record.load()))
        parsed = responder.asker.parse(record, row_format, origin.folder)
        questions = [build_prompt(one, responder.preprocessor.processor) for one in parsed]
    except DataError as error:
        return [row._replace(fault=str(error))]
    return [row._replace(question=question) for question in questions] or [row]


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    return dict(fields_of(value)) if isinstance(value, list) else {"text": value}


# WAS-MODULE-DOC An answer for each row of a file, written beside the row, and scored where it has
# a reference.


_OURS = ("prediction", "reference", "reasoning", "error")


@dataclasses.dataclass(kw_only=True)
class Prediction:
    responder: Responder
    file: str
    output: OutputFile
    sampling: SamplingParams
    batch_size: int
    #: Without `eval_metrics` there, the metrics are chosen, and no row has its scores.
    settings: FinetuningArguments
    stored_code: StoredCode
    say: Callable[[str], None]

    def run(self) -> dict[str, Any]:
        """Returns `rows`, `seconds` and the metrics."""
        check_output(self.output.path)
        scoring, progress = Scoring(()), PredictProgress(self.output.path)
        began = time.perf_counter()
        rows, notes = read_inputs(self.file, self.responder)
        for note in notes:
            self.say(note)
        check_output(self.output.path, len(rows))
        if references := [
            r.question.reference for r in rows if r.question and r.question.reference
        ]:
            has_images = any(row.question and row.question.images for row in rows)
            scoring = self._scoring(references, has_images=has_images)
            scoring.check(references)
            if scoring.reads_calls:
                self.responder.form.check_reads_calls()
        seconds = time.perf_counter() - began
        rows = self._within_reach(rows)
        questions = {number: row.question for number, row in enumerate(rows) if row.question}
        with progress.held():
            form = self.responder.form
            reading = json_digest([sorted(form.stop_ids), sorted(form.hidden_ids)])
            progress.begin(self._fingerprint(questions), reading)
            seconds += self._answer(questions, progress)
            began = time.perf_counter()
            figures = self._write(rows, progress.answers, scoring)
            progress.path.unlink()
        return {"rows": len(rows), "seconds": seconds + time.perf_counter() - began, **figures}

    def _scoring(self, references: list[Reply], *, has_images: bool) -> Scoring:
        """By default `exact_match`, beside what a run would choose for these references."""
        self.stored_code.check_not_needed("eval_metrics")
        if self.settings.eval_metrics:
            return Scoring.of_run(self.settings)
        chosen = Scoring([*metrics_for(references, has_images=has_images), "exact_match"])
        can_read = self.responder.form.reads_calls or not chosen.reads_calls
        return chosen if can_read and chosen.can_score(references) else Scoring(["exact_match"])

    def _within_reach(self, rows: list[PredictRow]) -> list[PredictRow]:
        limit = max(self.responder.files.context, self.responder.preprocessor.settings.max_seq_len)
        kept = list(within(rows, limit))
        if long := [f"{new.file}:{new.line}" for old, new in zip(rows, kept) if new is not old]:
            self.say(
                f"Warning: {counted(len(long), 'row')} will have no answer, for a prompt beyond "
                f"the model's {limit:,.0f} tokens: {some_of(long)}."
            )
        return kept

    def _fingerprint(self, questions: dict[int, Prompt]) -> str:
        prompts = xxhash.xxh3_128()
        for number, question in questions.items():
            prompts.update(f"{number} {len(question.prompt)} ".encode() + question.prompt)
        responder, sampling = self.responder, dataclasses.asdict(self.sampling)
        tuned = responder.model.adapter.iterdir() if responder.model.adapter else ()
        parts = ADAPTER_CONFIG, ADAPTER_WEIGHTS, CHECKPOINT_STATE
        weights: list[Any] = [
            responder.files.identity,
            sorted(file_digest(f) for f in tuned if f.name in parts),
        ]
        runtime = responder.runtime
        # Only where they are set, so that the progress of other jobs keeps its fingerprint.
        if runtime.quantisation or not runtime.corrects_routing:
            weights += [runtime.quantisation, runtime.corrects_routing]
        return json_digest([prompts.hexdigest(), sampling, weights, runtime.compute_dtype])

    def _answer(self, questions: dict[int, Prompt], progress: PredictProgress) -> float:
        """Returns the seconds that it took, without loading the model."""
        responder, done = self.responder, len(progress.answers)
        # In this order, rows that begin alike are in the batch together.
        wanted = sorted(
            questions.keys() - progress.answers.keys(), key=lambda n: questions[n].prompt
        )
        if done:
            self.say(
                f"Resuming from {progress.path}: {done:,} of {len(questions):,} rows are done."
            )
        if not wanted:
            return 0
        self.say(f"Model: {responder.model}, on {responder.device}. Loading the weights ...")
        batcher, began = responder.load(self.batch_size), time.perf_counter()
        rows = (responder.row(questions[number], self.sampling, number) for number in wanted)
        # Away from a terminal, each update is a line of a log.
        interval = 0.2 if os.isatty(2) else 10
        bar = tqdm(
            desc="Answering",
            total=len(questions),
            initial=done,
            unit="row",
            mininterval=interval,
            maxinterval=interval,
            smoothing=0,
        )
        with responder.computing(for_long=True), bar:
            for row in batcher.answer(rows):
                progress.add(row.number, {"reply": vars(row.reply()), "ended": row.finish_reason})
                bar.update()
        return time.perf_counter() - began

    def _write(
        self, rows: list[PredictRow], answers: dict[int, Any], scoring: Scoring
    ) -> dict[str, Any]:
        added: list[dict[str, Any]] = []
        judged: dict[int, Answered] = {}
        for number, row in enumerate(rows):
            if row.question is None:
                added.append(
                    {"prediction": None, "error": row.fault or "The reader leaves it out."}
                )
                continue
            reply, reference = Reply(**answers[number]["reply"]), row.question.reference
            added.append({"prediction": reply.text})
            if reference:
                added[-1]["reference"] = reference.text
                judged[number] = Answered(f"{row.file}:{row.line}", Pair(reply, reference))
            if reply.reasoning:
                added[-1]["reasoning"] = reply.reasoning
        scores = scoring.of(list(judged.values()))
        for number, own in zip(judged, scores.rows) if self.settings.eval_metrics else ():
            added[number] |= {f"eval_{name}": score for name, score in own.items()}
        ours = [*_OURS, *(f"eval_{name}" for name in scoring.metrics)]
        renamed = self._renamed(rows, set(ours))
        merged = [
            {renamed.get(k, k): v for k, v in row.fields.items()} | own
            for row, own in zip(rows, added)
        ]
        self.output.check_replaceable()
        write_rows(self.output.path, merged, ours)
        self.output.note_written()
        for warning in scores.warnings:
            self.say(warning)
        cut = sum(answer["ended"] == "length" for answer in answers.values())
        return scores.figures | {"answers": len(answers), "answers_cut_off": cut}

    def _renamed(self, rows: list[PredictRow], ours: set[str]) -> dict[str, str]:
        """The input's own fields that have our names."""
        theirs, renamed = {name for row in rows for name in row.fields}, {}
        taken = {str(name).lower() for name in theirs}
        for name in sorted(name for name in theirs if str(name).lower() in ours):
            renamed[name] = f"input_{name}"
            while renamed[name].lower() in taken:
                renamed[name] = f"input_{renamed[name]}"
            self.say(f"The rows' own {name!r} is written as {renamed[name]!r}.")
        return renamed
