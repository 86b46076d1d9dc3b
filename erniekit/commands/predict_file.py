"""`predict`: answer each row of a file, and score the answers that have a reference."""

import dataclasses
import json
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from erniekit.checkpoint.output_files import OutputFile
from erniekit.checkpoint.resolve import PROMPT_CODE_KEYS
from erniekit.commands.predict_job import (
    PredictInput,
    PredictJob,
    PredictResult,
    Row,
    adapter_digests,
    sorted_windows,
)
from erniekit.commands.predict_output import PredictProgress, check_output
from erniekit.commands.predict_scores import ScoringJob, has_score_head
from erniekit.config.validators import CONSTRAINT_KEYS, InvalidSettings
from erniekit.data.documents.boxes import find_boxes
from erniekit.data.documents.tables import find_table, to_html
from erniekit.data.samples.builder import Parsed
from erniekit.data.samples.prompts import Prompt, build_prompt
from erniekit.data.sources.scans import find_scans
from erniekit.data.tokenization.replies import Reply
from erniekit.errors import ConfigError, DataError
from erniekit.evaluation.metrics import Pair
from erniekit.evaluation.scoring import AnsweredRow, Scoring, are_classes, default_metrics
from erniekit.inference.engine import BATCH_SIZE, Engine, EngineConfig, PromptTooLong
from erniekit.inference.sampling_params import SamplingParams
from erniekit.inference.targets import ModelLoader, NoteCallback, PathLike, Target, ignore_note
from erniekit.utils.disk_list import DiskList
from erniekit.utils.files import json_digest
from erniekit.utils.text import counted, excerpt, some_of

#: The output's fields beside the input's and the metrics.
_ADDED_FIELDS = (
    "prediction",
    "prediction_html",
    "prediction_boxes",
    "confidence",
    "reference",
    "reasoning",
    "error",
)
#: The sampling parameters that every fingerprint has. Any other is there only if it is set.
_FINGERPRINTED = ("max_new_tokens", "temperature", "top_p", "top_k", "seed", "stop")
#: The keys of a model's identity that a fingerprint has. More would change those that are stored.
_FINGERPRINTED_OF_MODEL = re.compile(
    r"weights|(vocab|hidden|intermediate)_size|num_(hidden_layers|attention_heads|key_value_heads)"
    r"|head_dim|rms_norm_eps|tie_word_embeddings|(qkv|output|mlp)_bias|normalises_heads"
    r"|(embedding|score|residual|logit)_factor|rope_(theta|type|scaling|interleaved)"
    r"|experts' (count|chosen|width|layers|shared_width|normalises|least_sum|has_correction"
    r"|ignores_correction|has_exact_router)|frequency_axes|tower (width|inner_width|layers|heads"
    r"|epsilon|patch|table_side|merge|fitting|rope_theta|frames|taps)"
)


def predict(
    target: PathLike | Target,
    file: PathLike,
    output: PathLike,
    *,
    config: PathLike | None = None,
    prompt: str | None = None,
    batch_size: int = BATCH_SIZE,
    overwrite: bool = False,
    allow_code: bool = False,
    on_note: NoteCallback = ignore_note,
    show_progress: bool = False,
    **settings: Any,
) -> PredictResult:
    """Do what `erniekit predict` does: write each row of `file` with its answer to `output`.

    `file` may also be PDFs or images, each page of which is a row that asks `prompt`.
    `target`, `config` and `allow_code` are as in `evaluate`. `settings` are sampling options and
    YAML keys. `on_note` gets the notes and warnings. After an interruption, the same call resumes.
    A reward model gives each row's score, and a sequence classifier its class and confidence.
    """
    target = Target.for_generation(target, settings, config, allow_code=allow_code)
    target.check_one_process("predict")
    target.resolved.stored_code.check_not_needed(*PROMPT_CODE_KEYS)
    file, data = os.fspath(file), target.resolved.config.data
    scans = find_scans(file, Path(output).expanduser())
    if prompt is not None and not scans:
        raise ConfigError(
            f"--prompt is for PDFs and images, and {file} has none. A data file's rows have their "
            "own prompts."
        )
    if prompt is None and scans and scans.has_data_files:
        scans = None
        on_note(
            f"Warning: {file} holds data files, so their rows are answered. To answer each page of "
            "its PDFs and images instead, add --prompt."
        )
    given = PredictInput(file, scans, prompt)
    inputs = [target.config_file, None if scans else file]
    destination = OutputFile("--output", Path(output), data, inputs, overwrite=overwrite)
    if has_score_head(target):
        return ScoringJob(target, destination, on_note, show_progress).run(given)
    return _GenerationJob(target, destination, batch_size, on_note, show_progress).run(given)


class _GenerationJob(PredictJob[Prompt]):
    """One call of `predict` on a language model. It checks all rows before it loads the weights."""

    def __init__(
        self,
        target: Target,
        output: OutputFile,
        batch_size: int,
        on_note: NoteCallback,
        show_progress: bool,
    ) -> None:
        super().__init__(target, output, on_note, show_progress)
        args = self._args
        settings = {key: getattr(args, key) for key in ("max_new_tokens", "seed", *CONSTRAINT_KEYS)}
        self._sampling = target.sampling_params(**settings)
        self._sampling.check_unused("predict", "n", "logprobs", "top_logprobs")
        self._classes = target.resolved.trained_answers.get("classes", ())
        self._loader = ModelLoader(target, on_note, reads_files=True)
        self._engine = Engine.from_loader(self._loader, EngineConfig(batch_size=batch_size))
        self._reply_parser = self._engine.processor.reply_parser
        #: The places of rows whose prompt is beyond the model's context.
        self._too_long: list[str] = []

    def run(self, given: PredictInput) -> PredictResult:
        """Read and check the rows, answer those that have no stored answer, score and write."""
        check_output(self._output.path)
        start = time.perf_counter()
        rows = self._read_rows(given, self._loader.prompt_parser)
        check_output(self._output.path, len(rows))
        scoring = self._choose_scoring(rows)
        seconds = time.perf_counter() - start
        self._warn_of_long_prompts()
        self._check_constraints(rows)
        progress, parser = PredictProgress(self._output.path), self._reply_parser
        with progress.locked():
            decoding = json_digest([sorted(parser.stop_ids), sorted(parser.hidden_ids)])
            progress.begin(self._fingerprint(rows), decoding)
            seconds += self._generate(rows, progress)
            start = time.perf_counter()
            metrics = self._score_and_write(rows, progress, scoring)
            progress.path.unlink()
        return PredictResult(
            output=self._output.path,
            rows=len(rows),
            seconds=seconds + time.perf_counter() - start,
            metrics=metrics,
            answers=len(progress),
            answers_cut_off=sum(answer["ended"] == "length" for answer in progress),
            max_new_tokens=self._sampling.max_new_tokens,
        )

    def _build_prompt(self, parsed: Parsed) -> Prompt:
        return build_prompt(parsed, self._engine.processor)

    def _fit_to_context(self, row: Row[Prompt]) -> Row[Prompt]:
        assert row.prompt
        try:
            self._engine.check_length(row.prompt)
        except PromptTooLong as error:
            self._too_long.append(f"{row.file}:{row.line}")
            return row._replace(prompt=None, fault=str(error))
        return row

    def _choose_scoring(self, rows: DiskList[Row[Prompt]]) -> Scoring:
        """Return `eval_metrics`, or else `exact_match` and a run's default for these rows."""
        references = [prompt.reference for _, prompt in _prompts(rows) if prompt.reference]
        if not references:
            return Scoring(())
        self._stored_code.check_not_needed("eval_metrics")
        if self._args.eval_metrics:
            scoring = Scoring.from_args(self._args)
        else:
            has_images = any(prompt.images for _, prompt in _prompts(rows))
            scoring = Scoring([*default_metrics(references, has_images=has_images), "exact_match"])
            can_read = self._reply_parser.reads_calls or not scoring.reads_calls
            if not (can_read and scoring.can_score(references)):
                scoring = Scoring(["exact_match"])
        has_classes = self._sampling.choices or are_classes(references, self._classes)
        if has_classes and "exact_match" in scoring.metrics:
            scoring.add_classifier_metrics()
        scoring.check(references)
        if scoring.reads_calls:
            self._reply_parser.check_parses_tool_calls()
        return scoring

    def _check_constraints(self, rows: DiskList[Row[Prompt]]) -> None:
        """Refuse a constraint that cannot be enforced, and warn of untrained choices."""
        for row in rows:
            try:
                if row.prompt:
                    self._engine.compile_constraint(row.prompt, self._sampling)
            except InvalidSettings as error:
                if error.errors[0].key in CONSTRAINT_KEYS:
                    raise
                raise DataError(f"{row.file}:{row.line}: {error}") from None
        unknown = [choice for choice in self._sampling.choices or () if choice not in self._classes]
        if self._classes and unknown:
            self._on_note(
                f"Warning: the model was not trained on {some_of(map(excerpt, unknown))}. Its "
                f"classes are {some_of(map(excerpt, self._classes))}, which --choices auto takes."
            )

    def _warn_of_long_prompts(self) -> None:
        if places := self._too_long:
            self._on_note(
                f"Warning: {counted(len(places), 'row')} will have no answer, for a prompt beyond "
                f"the model's {self._engine.max_model_len:,.0f} tokens: {some_of(places)}."
            )

    def _fingerprint(self, rows: DiskList[Row[Prompt]]) -> str:
        """Digest all that decides the sampled tokens.

        It is stored with the progress. Changing it, or the name of a field of `SamplingParams`,
        keeps users' interrupted jobs from resuming.
        """
        tokens = xxhash.xxh3_128()
        for number, prompt in _prompts(rows):
            tokens.update(f"{number} {len(prompt.token_ids)} ".encode() + prompt.token_ids)
        digests, runtime = adapter_digests(self._loader.paths.adapter), self._loader.runtime
        identity = self._loader.files.identity.items()
        model = {key: value for key, value in identity if _FINGERPRINTED_OF_MODEL.fullmatch(key)}
        weights: list[Any] = [model, digests]
        # Only where they are set, so that the progress of other jobs keeps its fingerprint.
        if runtime.quantisation or not runtime.use_correction_bias:
            weights += [runtime.quantisation, runtime.use_correction_bias]
        defaults = dataclasses.asdict(SamplingParams())
        sampling = {
            # The order of a schema's properties decides that of the answer's.
            key: value if key in _FINGERPRINTED else json.dumps(value)
            for key, value in dataclasses.asdict(self._sampling).items()
            if key in _FINGERPRINTED or value != defaults[key]
        }
        return json_digest([tokens.hexdigest(), sampling, weights, runtime.compute_dtype])

    def _generate(self, rows: DiskList[Row[Prompt]], progress: PredictProgress) -> float:
        """Add the missing answers to `progress`. Return the seconds, without loading the model."""
        engine, done, total = self._engine, len(progress), sum(1 for _ in _prompts(rows))
        if done:
            self._on_note(f"Resuming from {progress.path}: {done:,} of {total:,} rows are done.")
        if done == total:
            return 0
        engine.load()
        start = time.perf_counter()
        missing = ((number, prompt) for number, prompt in _prompts(rows) if number not in progress)
        requests = (
            engine.build_requests(prompt, self._sampling, number)[0]
            for window in sorted_windows(missing, lambda prompt: prompt.token_ids)
            for number, prompt in window
        )
        bar = self._progress_bar("Answering", total, done)
        with engine.computing(for_long=True), bar:
            for request in engine.run(requests):
                # The field names of `Reply` are stored keys here.
                answer: dict[str, Any] = {
                    "reply": vars(request.reply()),
                    "ended": request.finish_reason,
                }
                if self._sampling.confidence:
                    answer["confidence"] = request.confidence
                progress.add(request.number, answer)
                bar.update()
        return time.perf_counter() - start

    def _score_and_write(
        self, rows: DiskList[Row[Prompt]], answers: PredictProgress, scoring: Scoring
    ) -> dict[str, Any]:
        """Write the output, and return the metrics. Rows get scores only under `eval_metrics`."""
        scored: dict[int, AnsweredRow] = {}
        for number, row in enumerate(rows):
            if row.prompt and row.prompt.reference:
                answer, place = answers[number], f"{row.file}:{row.line}"
                pair = Pair(Reply(**answer["reply"]), row.prompt.reference)
                scored[number] = AnsweredRow(place, pair, confidence=answer.get("confidence"))
        scores = scoring.score(list(scored.values()))
        row_scores = dict(zip(scored, scores.rows)) if self._args.eval_metrics else {}

        def results() -> Iterator[dict[str, Any]]:
            for number, row in enumerate(rows):
                if row.prompt is None:
                    yield {"prediction": None, "error": row.error}
                    continue
                own = {f"eval_{name}": score for name, score in row_scores.get(number, {}).items()}
                yield _answer_fields(answers[number], row.prompt) | own

        added_names = [*_ADDED_FIELDS, *(f"eval_{name}" for name in scoring.row_metrics)]
        if not self._sampling.confidence:
            added_names.remove("confidence")
        self._write(rows, results(), added_names)
        for warning in scores.warnings:
            self._on_note(warning)
        return scores.metrics


def _prompts(rows: Iterable[Row[Prompt]]) -> Iterator[tuple[int, Prompt]]:
    """Yield the number and the prompt of each row that has one."""
    return ((number, row.prompt) for number, row in enumerate(rows) if row.prompt)


def _answer_fields(answer: dict[str, Any], prompt: Prompt) -> dict[str, Any]:
    reply = Reply(**answer["reply"])
    fields = {"prediction": reply.text, **_document_fields(reply.text, prompt)}
    if answer.get("confidence") is not None:
        fields["confidence"] = answer["confidence"]
    if prompt.reference:
        fields["reference"] = prompt.reference.text
    if reply.reasoning:
        fields["reasoning"] = reply.reasoning
    return fields


def _document_fields(answer: str, prompt: Prompt) -> dict[str, Any]:
    """Return an answer's table as HTML, and its boxes as a detection label of PaddleOCR."""
    fields: dict[str, Any] = {}
    if prompt.images and (table := find_table(answer)):
        fields["prediction_html"] = to_html(table)
    if len(prompt.images) == 1 and (boxes := find_boxes(answer)):
        resized = prompt.images[0].resized
        size = resized.image.width, resized.image.height
        fields["prediction_boxes"] = [
            {"transcription": box.text, "points": box.corners_in(size, resized.box_scale)}
            for box in boxes
        ]
    return fields
