"""The rows of a file that is to be predicted, each with its prompt or its fault."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from erniekit.answering.responder import Responder
from erniekit.data.files.origins import Origin, find
from erniekit.data.files.record import Record, Remark
from erniekit.data.files.sources import Source
from erniekit.data.index.findings import MAX_FAULTS
from erniekit.data.index.grouping import Groups
from erniekit.data.rows.recognition import fields_of
from erniekit.data.samples.questions import Question, question_of
from erniekit.data.text.vocabulary import ID_BYTES
from erniekit.errors import DataError
from erniekit.messages import counted

_LISTED_FAULTS = 20


class Input(NamedTuple):
    file: str
    line: int
    fields: dict[str, Any]
    question: Question | None = None
    fault: str | None = None


class Inputs(NamedTuple):
    rows: list[Input]
    notes: list[str]


def read_inputs(name: str, responder: Responder) -> Inputs:
    """Faulty rows stop it, unless `on_error` is `skip`. They then stay, with their faults."""
    settings, found = responder.recipe.settings, find(Source(name), name, "eval")
    types = {*settings.eval_dataset_type} or {*settings.train_dataset_type}
    row_format = types.pop() if len(types) == 1 else "auto"
    rows, faults, remarks, faulty = [], Groups(), Groups(), 0
    for origin in found.origins:
        for record in origin.records(responder.asker.reading):
            if isinstance(record, Remark):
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
    return Inputs(rows, [*found.remarks, *remarks.lines(_LISTED_FAULTS), *skipped])


def within(rows: list[Input], limit: float) -> Iterator[Input]:
    """A prompt beyond the model's reach costs only its own answer, as in training."""
    for row in rows:
        if row.question and (length := len(row.question.prompt) // ID_BYTES) >= limit:
            fault = (
                f"The prompt has {length:,} tokens, and the model reads {limit:,.0f}. Shorten it."
            )
            row = row._replace(question=None, fault=fault)
        yield row


def _inputs(record: Record, origin: Origin, row_format: str, responder: Responder) -> list[Input]:
    """A user's reader may make several rows of a record. One that it leaves out has no answer."""
    row = Input(origin.name, record.line, {})
    try:
        row = row._replace(fields=_fields(record.load()))
        parsed = responder.asker.parse(record, row_format, origin.folder)
        questions = [question_of(one, responder.recipe.maker) for one in parsed]
    except DataError as error:
        return [row._replace(fault=str(error))]
    return [row._replace(question=question) for question in questions] or [row]


def _fields(value: Any) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    return dict(fields_of(value)) if isinstance(value, list) else {"text": value}
