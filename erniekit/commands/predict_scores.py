"""`predict` for a model with a score head: each row's score, or its class and confidence."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import xxhash

from erniekit.checkpoint.output_files import OutputFile
from erniekit.commands.predict_job import (
    PredictInput,
    PredictJob,
    PredictResult,
    Row,
    adapter_digests,
    sorted_windows,
)
from erniekit.commands.predict_output import PredictProgress, check_output
from erniekit.config.loader import overridden_keys
from erniekit.config.runtime import Runtime
from erniekit.config.validators import CONSTRAINT_KEYS
from erniekit.data.formats import parsers
from erniekit.data.formats.conversation import Conversation, conversations_in
from erniekit.data.formats.values import to_class_name
from erniekit.data.samples.builder import Parsed, TooLong
from erniekit.data.samples.loss_masks import Branch
from erniekit.data.samples.prompts import PromptParser
from erniekit.data.samples.scored import trim_text
from erniekit.data.tokenization.replies import Reply
from erniekit.device import import_paddle, prepare_device
from erniekit.device_memory import explain_whole_model_oom
from erniekit.distributed import ParallelDims
from erniekit.errors import ConfigError, DataError, NotFinite
from erniekit.evaluation.metrics import Pair
from erniekit.evaluation.scoring import AnsweredRow, Scoring
from erniekit.inference.classifier import SequenceClassifier, likeliest_class
from erniekit.inference.targets import NoteCallback, Target, with_prompt_defaults
from erniekit.readers.base import build_preprocessor, reader_class
from erniekit.utils.disk_list import DiskList
from erniekit.utils.files import json_digest
from erniekit.utils.process import CRASH_SIGNALS, preserve_signal_handlers
from erniekit.utils.text import counted, excerpt, some_of

#: By the number of a row's sequences, the output's field for each one's reward.
_SCORE_FIELDS = {1: ("score",), 2: ("score_chosen", "score_rejected")}


def has_score_head(target: Target) -> bool:
    """Whether a model is a reward model or a sequence classifier. This reads no weights."""
    with preserve_signal_handlers(CRASH_SIGNALS):
        import_paddle()
    prepare_device(target.resolved.config.finetuning.device)  # Fails before anything is fetched.
    from erniekit.checkpoint.model_files import ModelFiles
    from erniekit.checkpoint.tuned_model import read_score_head

    base, adapter = target.resolved.model
    return read_score_head(ModelFiles(base), adapter) is not None


class _Scored(NamedTuple):
    """What is scored of one row: a sequence, or the two of a pair."""

    sequences: list[Branch]
    #: A classifier's label, if the row has one.
    reference: str | None = None


class ScoringJob(PredictJob[_Scored]):
    """One call of `predict` on a score head. It checks all rows before it loads the weights."""

    def __init__(
        self, target: Target, output: OutputFile, on_note: NoteCallback, show_progress: bool
    ) -> None:
        super().__init__(target, output, on_note, show_progress)
        resolved = target.resolved
        data = with_prompt_defaults(resolved, target.system, on_note)
        device = prepare_device(self._args.device)
        self._runtime = Runtime.from_args(self._args, device, ParallelDims.from_env())
        self._classifier = SequenceClassifier(resolved.model, data, self._runtime)
        self._head = self._classifier.head
        self._check_no_sampling(target)
        # A model that scores plain text needs no chat template.
        templates = self._classifier.text_processor.tokenizer.chat_templates()
        stage = self._head.stage if templates or data.chat_template else "CLS"
        reader = reader_class(stage, data.reader, resolved.config.model.base)
        preprocessor = build_preprocessor(reader, resolved.config.model.base, data)
        if stage != self._head.stage:  # Its rows' labels are no answers.
            task = dataclasses.replace(preprocessor.task, parse=parsers.parse_for_score)
            preprocessor = dataclasses.replace(preprocessor, task=task)
        fallback = parsers.parse_for_score if self._head.is_reward else parsers.parse_prompt
        self._parser = PromptParser(preprocessor, is_strict=True, fallbacks=[fallback])
        #: The places of rows whose text is cut, and of those that are beyond the model's context.
        self._trimmed: list[str] = []
        self._too_long: list[str] = []

    def run(self, given: PredictInput) -> PredictResult:
        """Read and check the rows, score those that have no stored scores, and write them."""
        check_output(self._output.path)
        start = time.perf_counter()
        rows = self._read_rows(given, self._parser)
        self._warn_of_long_rows()
        if not self._head.is_reward:
            self._warn_of_unknown_classes(rows)
        check_output(self._output.path, len(rows))
        scoring = self._choose_scoring(rows)
        progress = PredictProgress(self._output.path)
        with progress.locked():
            progress.begin(self._fingerprint(rows), "logits")
            start += self._add_logits(rows, progress)
            if self._head.is_reward:
                metrics = self._write_rewards(rows, progress)
            else:
                metrics = self._write_classes(rows, progress, scoring)
            progress.path.unlink()
        return PredictResult(
            output=self._output.path,
            rows=len(rows),
            seconds=time.perf_counter() - start,
            metrics=metrics,
            answers=sum(1 for row in rows if row.prompt),
            answers_cut_off=0,
            max_new_tokens=0,
        )

    def _check_no_sampling(self, target: Target) -> None:
        """Refuse the options of generation. A classifier gives its confidence anyway."""
        options = {key for key, value in target.sampling.items() if value is not False}
        options |= overridden_keys(target.overrides) & {"max_new_tokens", *CONSTRAINT_KEYS}
        if not self._head.is_reward:
            options.discard("confidence")
        elif Scoring.from_args(self._args).metrics:
            options.add("eval_metrics")
        if options:
            raise ConfigError(
                f"{self._classifier.paths} is {self._head.kind}, which writes no text, so it has "
                f"no use for {some_of(sorted(options))}. Leave that out."
            )

    def _build_prompt(self, parsed: Parsed) -> _Scored:
        conversations, reference = conversations_in(parsed), None
        if not self._head.is_reward:
            text, reference = self._text_and_class(conversations)
            conversations = [text]
        if not any(m.content.strip() for row in conversations for m in row.messages):
            raise DataError("The text is empty. Fill it in or remove the row.")
        return _Scored(list(map(self._classifier.encode, conversations)), reference)

    def _text_and_class(self, given: list[Conversation]) -> tuple[Conversation, str | None]:
        roles = [message.role for conversation in given for message in conversation.messages]
        if roles not in (["user"], ["user", "assistant"]):
            raise DataError(
                "A classifier reads one text, with no system prompt or further turns. Give 'text', "
                "or join your fields with columns."
            )
        text, *answers = given[0].messages
        name = to_class_name(answers[0].content) if answers else ""
        return dataclasses.replace(given[0], messages=[text]), self._head.label_for(name) or None

    def _fit_to_context(self, row: Row[_Scored]) -> Row[_Scored]:
        """A classifier's texts are cut as in training, so that its accuracy holds here."""
        assert row.prompt
        sequences, place = row.prompt.sequences, f"{row.file}:{row.line}"
        if not self._head.is_reward and sequences[0].length > self._data.max_seq_len:
            with contextlib.suppress(TooLong):  # Then it is read whole.
                sequences = [trim_text(sequences[0], self._classifier.text_processor, self._data)]
                self._trimmed.append(place)
        length, limit = max(s.length for s in sequences), self._classifier.max_length
        if length > limit:
            self._too_long.append(place)
            fault = f"It has {length:,} tokens, and the model takes {limit:,.0f}. Shorten it."
            return row._replace(prompt=None, fault=fault)
        return row._replace(prompt=row.prompt._replace(sequences=sequences))

    def _warn_of_long_rows(self) -> None:
        if places := self._trimmed:
            self._on_note(
                f"Warning: the text of {counted(len(places), 'row')} is cut to max_seq_len "
                f"({self._data.max_seq_len:,}), as in training: {some_of(places)}. To read more, "
                "raise that."
            )
        if places := self._too_long:
            self._on_note(
                f"Warning: {counted(len(places), 'row')} will have no result, for a text beyond "
                f"the model's {self._classifier.max_length:,.0f} tokens: {some_of(places)}."
            )

    def _warn_of_unknown_classes(self, rows: DiskList[Row[_Scored]]) -> None:
        labels = self._head.labels
        references = (row.prompt.reference for row in rows if row.prompt)
        if unknown := [name for name in references if name and name not in labels]:
            found, known = (some_of(map(excerpt, c), 4) for c in (dict.fromkeys(unknown), labels))
            self._on_note(
                f"Warning: the label of {counted(len(unknown), 'row')} is no class of the model, "
                f"which counts as wrong: {found}. The model has {known}."
            )

    def _choose_scoring(self, rows: DiskList[Row[_Scored]]) -> Scoring:
        """Return a classifier's metrics and `eval_metrics`, if any row has a class."""
        references = [row.prompt.reference for row in rows if row.prompt and row.prompt.reference]
        if not references:
            return Scoring(())
        self._stored_code.check_not_needed("eval_metrics")
        scoring = Scoring.from_args(self._args)
        scoring.add_classifier_metrics()
        scoring.check(list(map(Reply.plain, references)))
        return scoring

    def _fingerprint(self, rows: DiskList[Row[_Scored]]) -> str:
        """Digest all that decides the logits. It is stored with the progress."""
        tokens, runtime = xxhash.xxh3_128(), self._runtime
        for sequence in _sequences(rows):
            tokens.update(f"{sequence.length} ".encode() + sequence.ids)
        weights = self._classifier.files.identity, adapter_digests(self._classifier.paths.adapter)
        precision = runtime.compute_dtype, runtime.quantisation, runtime.use_correction_bias
        return json_digest([tokens.hexdigest(), weights, precision])

    def _add_logits(self, rows: DiskList[Row[_Scored]], progress: PredictProgress) -> float:
        """Add the missing logits to `progress`. Return the seconds that loading the model took."""
        done, total, device = len(progress), sum(1 for _ in _sequences(rows)), self._runtime.device
        if done:
            self._on_note(f"Resuming from {progress.path}: {done:,} of {total:,} scores are done.")
        if done == total:
            return 0
        missing = (pair for pair in enumerate(_sequences(rows)) if pair[0] not in progress)
        start = time.perf_counter()
        self._on_note(f"Model: {self._classifier.paths}, on {device}. Loading the weights ...")
        with explain_whole_model_oom(device, "the longest rows' length"):
            self._classifier.load()
            seconds = time.perf_counter() - start
            with self._progress_bar("Scoring", total, done) as bar:
                for window in sorted_windows(missing, lambda sequence: sequence.ids):
                    numbers, sequences = zip(*window)
                    for places, logits in self._classifier.score(sequences):
                        if not np.isfinite(logits).all():
                            raise NotFinite
                        for place, values in zip(places, logits.tolist()):
                            progress.add(numbers[place], {"logits": values})
                        bar.update(len(places))
        return seconds

    def _write_rewards(
        self, rows: DiskList[Row[_Scored]], progress: PredictProgress
    ) -> dict[str, Any]:
        """Write the output. Return the accuracy and the margin, if there are pairs."""
        margins = []

        def results() -> Iterator[dict[str, Any]]:
            for row, logits in _with_logits(rows, progress):
                if not (rewards := [reward for [reward] in logits]):
                    yield {"error": row.error}
                    continue
                if len(rewards) == 2:
                    margins.append(rewards[0] - rewards[1])
                yield dict(zip(_SCORE_FIELDS[len(rewards)], rewards))

        counts = sorted({len(row.prompt.sequences) for row in rows if row.prompt})
        names = [name for count in counts for name in _SCORE_FIELDS[count]]
        self._write(rows, results(), [*names, "error"])
        if not margins:
            return {}
        accuracy = float(np.mean(np.sign(margins)) + 1) / 2  # As in training, a tie counts half.
        return {"eval_accuracy": accuracy, "eval_margin": statistics.fmean(margins)}

    def _write_classes(
        self, rows: DiskList[Row[_Scored]], progress: PredictProgress, scoring: Scoring
    ) -> dict[str, Any]:
        """Write the output, and return the metrics. Rows get scores only under `eval_metrics`."""
        scored: dict[int, AnsweredRow] = {}
        for number, (row, logits) in enumerate(_with_logits(rows, progress)):
            if row.prompt and row.prompt.reference:
                label, confidence = likeliest_class(np.array(logits[0]), self._head.labels)
                pair = Pair(Reply.plain(label), Reply.plain(row.prompt.reference))
                scored[number] = AnsweredRow(f"{row.file}:{row.line}", pair, confidence=confidence)
        scores = scoring.score(list(scored.values()))
        row_scores = dict(zip(scored, scores.rows)) if self._args.eval_metrics else {}

        def results() -> Iterator[dict[str, Any]]:
            for number, (row, logits) in enumerate(_with_logits(rows, progress)):
                if row.prompt is None:
                    yield {"prediction": None, "error": row.error}
                    continue
                label, confidence = likeliest_class(np.array(logits[0]), self._head.labels)
                added: dict[str, Any] = {"prediction": label, "confidence": confidence}
                if row.prompt.reference:
                    added["reference"] = row.prompt.reference
                own = {f"eval_{name}": score for name, score in row_scores.get(number, {}).items()}
                yield added | own

        metric_names = [f"eval_{name}" for name in scoring.row_metrics]
        self._write(
            rows, results(), ["prediction", "confidence", "reference", "error", *metric_names]
        )
        for warning in scores.warnings:
            self._on_note(warning)
        return scores.metrics


def _sequences(rows: Iterable[Row[_Scored]]) -> Iterator[Branch]:
    return (sequence for row in rows if row.prompt for sequence in row.prompt.sequences)


def _with_logits(
    rows: Iterable[Row[_Scored]], progress: PredictProgress
) -> Iterator[tuple[Row[_Scored], list[Any]]]:
    """Yield each row with the logits of each of its sequences."""
    stored = (progress[number]["logits"] for number in range(len(progress)))
    for row in rows:
        yield row, [next(stored) for _ in row.prompt.sequences] if row.prompt else []
