"""What `predict` does for every kind of model: read a file's rows, and write them with results."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Generic

from tqdm import tqdm
from typing_extensions import NamedTuple, TypeVar

from erniekit.checkpoint.output_files import OutputFile
from erniekit.commands.predict_output import write_rows
from erniekit.data.formats.detection import to_fields
from erniekit.data.formats.parsers import parse_prompt, parse_with_images
from erniekit.data.images.processor import ImageProcessor
from erniekit.data.index.builder import MAX_FAULTS
from erniekit.data.index.format import RowErrorGroups
from erniekit.data.samples.builder import Parsed
from erniekit.data.samples.prompts import PromptParser
from erniekit.data.sources.discovery import RecordSource, ResolvedSource, Source, find
from erniekit.data.sources.label_files import PROMPT
from erniekit.data.sources.records import DataWarning, Record
from erniekit.data.sources.scans import Page, Scans
from erniekit.errors import ConfigError, DataError
from erniekit.hub import CHECKPOINT_STATE, adapter_config, adapter_weight_files
from erniekit.inference.targets import NoteCallback, Target
from erniekit.utils.disk_list import DiskList
from erniekit.utils.files import file_digest
from erniekit.utils.text import counted, excerpt

_LISTED_FAULTS = 20
#: So many pages are rendered ahead in threads.
_PAGES_AT_ONCE = 64
#: So many prompts are in memory at a time, and are sorted by their tokens.
_PROMPTS_AT_ONCE = 4096

#: What a model is given of one row.
Input = TypeVar("Input")


@dataclasses.dataclass(frozen=True, kw_only=True)
class PredictResult:
    """What `predict` wrote, and how the answers scored."""

    output: Path
    rows: int
    #: Without loading the model.
    seconds: float
    #: `eval_NAME` for each metric, with any tables, as `eval` has them. Empty without references.
    metrics: dict[str, Any]
    answers: int
    #: The answers that reached `max_new_tokens`.
    answers_cut_off: int
    max_new_tokens: int


class Row(NamedTuple, Generic[Input]):
    """An input row, with its prompt or its fault. It has neither if a user's reader skips it."""

    file: str
    line: int
    fields: dict[str, Any]
    prompt: Input | None = None
    fault: str | None = None

    @property
    def error(self) -> str:
        """Why a row without a prompt has no result."""
        return self.fault or "The reader leaves it out."


class PredictInput(NamedTuple):
    """What `predict` is to answer: a data file, or PDFs and images with the question about each."""

    name: str
    scans: Scans | None = None
    question: str | None = None


@dataclasses.dataclass(frozen=True)
class _OutputRows:
    """The input's rows with their added fields, joined anew for each pass over them."""

    rows: DiskList[Row[Any]]
    added: DiskList[dict[str, Any]]
    #: New names for the input's fields.
    renamed: dict[str, str]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        for row, added in zip(self.rows, self.added):
            yield {self.renamed.get(name, name): v for name, v in row.fields.items()} | added


class PredictJob(Generic[Input]):
    """One call of `predict`. A subclass builds each row's prompt, and runs the model."""

    def __init__(
        self, target: Target, output: OutputFile, on_note: NoteCallback, show_progress: bool
    ) -> None:
        self._args, self._data = target.resolved.config.finetuning, target.resolved.config.data
        self._stored_code = target.resolved.stored_code
        self._prompt_defaults = target.resolved.prompting.get("usual", {})
        self._output, self._on_note, self._show_progress = output, on_note, show_progress

    def _build_prompt(self, parsed: Parsed) -> Input:
        raise NotImplementedError

    def _fit_to_context(self, row: Row[Input]) -> Row[Input]:
        """Return a row with a prompt as the model can take it, or else with a fault."""
        raise NotImplementedError

    def _read_rows(self, given: PredictInput, parser: PromptParser) -> DiskList[Row[Input]]:
        """Read all rows. Faulty ones raise DataError, unless `on_error` is `skip`.

        A row that is only too long for the model is left unanswered, and stops no other.
        """
        data, file = self._data, given.name
        rows: DiskList[Row[Input]] = DiskList(by_reference=(ImageProcessor,))
        faults, warnings, faulty = RowErrorGroups(), RowErrorGroups(), 0
        if given.scans:
            remarks, read = given.scans.remarks, self._page_rows(given, parser)
        else:
            found = find(Source(file), file, "eval")
            remarks, read = found.remarks, self._file_rows(found, parser, warnings)
        for row in read:
            rows.append(self._fit_to_context(row) if row.prompt else row)
            if row.fault:
                faults.add(row.fault, [(row.file, row.line)])
                faulty += 1
            if faulty > max(MAX_FAULTS, len(rows) // 2):
                break
        if not rows:
            raise DataError(f"{file} is empty: it has no rows.")
        listed = "\n  ".join(faults.lines(_LISTED_FAULTS))
        message = f"{counted(faulty, 'row')} cannot be used as a prompt:\n  {listed}"
        if faulty == len(rows):
            raise DataError(message)
        if faulty > MAX_FAULTS:
            raise DataError(f"{message}\nFix them: on_error=skip skips at most {MAX_FAULTS:,}.")
        if faulty and data.on_error != "skip":
            raise DataError(f"{message}\nFix them, or add on_error=skip to leave them unanswered.")
        for note in (*remarks, *warnings.lines(_LISTED_FAULTS)):
            self._on_note(note)
        if faulty:
            self._on_note(f"Warning: {counted(faulty, 'row')} will have no answer:\n  {listed}")
        return rows

    def _file_rows(
        self, found: ResolvedSource, parser: PromptParser, warnings: RowErrorGroups
    ) -> Iterator[Row[Input]]:
        types = {*self._data.eval_dataset_type} or {*self._data.train_dataset_type}
        row_format = types.pop() if len(types) == 1 else "auto"
        for origin in found.origins:
            for record in origin.records(parser.reading):
                if isinstance(record, DataWarning):
                    warnings.add(record.text, [(origin.name, record.line)])
                elif not record.repeats_header:
                    yield from self._parse(record, origin, row_format, parser)

    def _page_rows(self, given: PredictInput, parser: PromptParser) -> Iterator[Row[Input]]:
        """Yield a row for each page. The run's `columns`, reader and `image_root` do not apply."""
        assert given.scans
        if not (image_inputs := parser.processor.image_inputs):
            raise ConfigError(
                f"{given.name} is a PDF or images, and {parser.processor.tokenizer.name} takes no "
                "images. Use a vision model."
            )
        question = self._default_question() if given.question is None else given.question
        pages = list(given.scans.pages())
        for start in range(0, len(pages), _PAGES_AT_ONCE):
            some = pages[start : start + _PAGES_AT_ONCE]
            image_inputs.image_loader.expect(page.image for page in some if not page.fault)
            yield from (self._page_row(page, question) for page in some)

    def _page_row(self, page: Page, question: str) -> Row[Input]:
        name = os.fsencode(page.image).decode(errors="replace")
        fields = {"image": name, "prompt": question}
        row: Row[Input] = Row(str(page.file), page.number or 1, fields, fault=page.fault)
        if page.fault:
            return row
        try:
            conversation = parse_with_images(parse_prompt, fields)
            conversation.images = [page.image]
            return row._replace(prompt=self._build_prompt(conversation))
        except DataError as error:
            return row._replace(fault=str(error))

    def _default_question(self) -> str:
        """Return what all training rows asked about their images, or `OCR:` if that is unknown."""
        question = self._prompt_defaults.get("question", PROMPT)
        if question is None:
            raise ConfigError(
                "The training rows asked different questions about their images. Say what to ask "
                "about each page, as in --prompt 'OCR:'."
            )
        self._on_note(f"Each page is asked {excerpt(question)}. --prompt asks something else.")
        return question

    def _parse(
        self, record: Record, origin: RecordSource, row_format: str, parser: PromptParser
    ) -> list[Row[Input]]:
        """Return a record's row. A user's reader may make several, unless the record is faulty."""
        row: Row[Input] = Row(origin.name, record.line, {})
        try:
            row = row._replace(fields=_as_fields(record.load()))
            prompts = list(map(self._build_prompt, parser.parse(record, row_format, origin.folder)))
        except DataError as error:
            return [row._replace(fault=str(error))]
        return [row._replace(prompt=prompt) for prompt in prompts] or [row]

    def _progress_bar(self, title: str, total: int, done: int) -> Any:
        interval = 0.2 if os.isatty(2) else 10  # Without a terminal, each update is a log line.
        return tqdm(
            desc=title,
            total=total,
            initial=done,
            unit="row",
            mininterval=interval,
            maxinterval=interval,
            smoothing=0,
            **({} if self._show_progress else {"disable": True}),  # Else TQDM_DISABLE decides.
        )

    def _write(
        self, rows: DiskList[Row[Input]], added: Iterable[dict[str, Any]], added_names: list[str]
    ) -> None:
        """Write each row with the fields that are `added` to it, whose columns come last."""
        names = {name for row in rows for name in row.fields}
        merged = _OutputRows(
            rows, DiskList(added), self._rename_clashing_fields(names, set(added_names))
        )
        self._output.check_replaceable()
        write_rows(self._output.path, merged, added_names)
        self._output.note_written()

    def _rename_clashing_fields(self, names: set[str], added_names: set[str]) -> dict[str, str]:
        """Return a new name for each input field that is named like an added one."""
        taken, renamed = {str(name).lower() for name in names}, {}
        for name in sorted(name for name in names if str(name).lower() in added_names):
            renamed[name] = f"input_{name}"
            while renamed[name].lower() in taken:
                renamed[name] = f"input_{renamed[name]}"
            self._on_note(f"The input's field {name!r} is written as {renamed[name]!r}.")
        return renamed


def sorted_windows(
    numbered: Iterable[tuple[int, Input]], tokens: Callable[[Input], bytes]
) -> Iterator[list[tuple[int, Input]]]:
    """Yield some prompts at a time, sorted so that those with a common prefix are neighbours."""
    numbered = iter(numbered)
    while window := list(itertools.islice(numbered, _PROMPTS_AT_ONCE)):
        yield sorted(window, key=lambda pair: tokens(pair[1]))


def adapter_digests(adapter: Path | None) -> list[str]:
    """Digest the files that tell one adapter or checkpoint from another."""
    if not adapter:
        return []
    files = adapter_config(adapter), *adapter_weight_files(adapter), adapter / CHECKPOINT_STATE
    return sorted(file_digest(file) for file in files if file and file.is_file())


def _as_fields(value: Any) -> dict[str, Any]:
    """Return a record's value as the fields that the output repeats."""
    if isinstance(value, dict):
        return value
    return dict(to_fields(value)) if isinstance(value, list) else {"text": value}
