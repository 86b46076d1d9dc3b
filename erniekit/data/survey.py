"""What a user's file holds, as far as its config depends on that. Needs no tokenizer."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from erniekit.config import DataArguments
from erniekit.data.formats import parsers
from erniekit.data.formats.columns import Columns
from erniekit.data.formats.conversation import Conversation, conversations_in
from erniekit.data.formats.detection import fields_of
from erniekit.data.formats.fields import Guess, UnknownFields, Unwanted, as_override
from erniekit.data.samples.preprocessor import reading_of
from erniekit.data.sources.discovery import Source, find
from erniekit.data.sources.records import Record
from erniekit.data.tokenization.replies import Reply
from erniekit.errors import DataError
from erniekit.utils.text import excerpt

_SURVEYED_ROWS = 5000
#: In the order in which they are tried. Any row with a `text` would do for the last.
_PARSERS: dict[str, Callable[[Any], Any]] = {
    "KTO": parsers.parse_judged,
    "SFT": parsers.parse_conversation,
    "DPO": parsers.parse_preference,
    "PT": parsers.parse_document,
}


class Survey(NamedTuple):
    rows: int
    stage: str
    #: The mapping that was guessed, if the rows need one and the user gave none.
    columns: dict[str, str]
    #: The last answers of the leading rows.
    answers: list[Reply]
    has_images: bool
    #: A `file:line: message` for each of those rows that cannot be read.
    errors: list[str]


class _Row(NamedTuple):
    place: str
    record: Record


class _Attempt(NamedTuple):
    parsed: list[Any]
    errors: list[tuple[str, DataError]]

    @property
    def has_worked(self) -> bool:
        return len(self.parsed) > len(self.errors)


def survey(path: str, settings: DataArguments, stage: str | None) -> Survey:
    """Finds the stage, unless one is given. Raises if most rows cannot be read."""
    columns = Columns(settings.columns)
    every = _rows(path, settings, columns)
    rows = [row for _, row in zip(range(_SURVEYED_ROWS), every)]
    if not rows:
        raise DataError(f"{path} is empty: it has no rows.")
    count = len(rows) + sum(1 for _ in every)
    stages = [stage] if stage else list(_PARSERS)
    attempts = {name: _attempt(rows, name, columns) for name in stages}
    first = attempts[stage or "SFT"]
    guess = _commonest_guess(first)
    if not stage:
        # Without a bad answer, `label` only says that rows are trained.
        if all(one.is_good for one in attempts["KTO"].parsed):
            del attempts["KTO"]
        if guess:  # Pre-training would leave the answers out.
            del attempts["PT"]
    found = next((name for name, attempt in attempts.items() if attempt.has_worked), None)
    if not found and guess and guess.is_sure and not columns:
        guessed = _checked_by_values(guess, rows, path).columns
        mapped = dataclasses.replace(settings, columns=tuple(guessed.items()))
        return survey(path, mapped, stage)._replace(columns=guessed)
    if not found:
        place, error = first.errors[0]
        raise DataError(f"{place}: {error}")
    parsed, errors = attempts[found]
    for place, error in errors:
        if isinstance(error, Unwanted):  # Leaving the field out may change the stage.
            raise DataError(f"{place}: {error}")
    talks = [talk for row in parsed for talk in conversations_in(row)[:1]]
    return Survey(
        rows=count,
        stage=found,
        columns={},
        answers=[answer for talk in talks for answer in _answers(talk)],
        has_images=any(talk.images for talk in talks),
        errors=[f"{place}: {error}" for place, error in errors],
    )


def _rows(path: str, settings: DataArguments, columns: Columns) -> Iterator[_Row]:
    reading = reading_of(settings.encoding, columns, has_custom_parser=False, reads_images=True)
    for origin in find(Source(path), path, "train").origins:
        for record in origin.records(reading):
            if isinstance(record, Record) and not record.repeats_header:
                yield _Row(f"{origin.name}:{record.line}", record)


def _attempt(rows: Iterable[_Row], stage: str, columns: Columns) -> _Attempt:
    parse, attempt = _PARSERS.get(stage, parsers.parse_conversation), _Attempt([], [])
    for place, record in rows:
        try:
            value = record.load()
            if columns and not isinstance(value, str):
                columns.check(fields_of(value))
                value = columns.apply(fields_of(value))
            is_text = stage == "PT"
            attempt.parsed.append(
                parse(value) if is_text else parsers.parse_with_images(parse, value)
            )
        except Unwanted as error:
            message = f"{error} {columns.remedy_without(error.name)}"
            attempt.errors.append((place, Unwanted(message, error.name)))
        except UnknownFields as error:
            attempt.errors.append((place, columns.reworded(error)))
        except DataError as error:
            attempt.errors.append((place, error))
    return attempt


def _commonest_guess(attempt: _Attempt) -> Guess | None:
    guesses = [error.guess for _, error in attempt.errors if isinstance(error, UnknownFields)]
    if len(guesses) <= len(attempt.parsed):
        return None
    return Counter(guesses).most_common(1)[0][0]


def _checked_by_values(guess: Guess, rows: Iterable[_Row], path: str) -> Guess:
    """Raises if the header seems to be a row of data.

    Where the column names do not say which is the answer, it is the one with few distinct values.
    """
    cells = []
    for row in rows:
        try:
            fields = fields_of(row.record.load())
        except DataError:
            continue
        cells.append([str(fields.peek(name.lower())) for name in (guess.prompt, guess.completion)])
    prompts, completions = map(set, zip(*cells))
    for name, values in ((guess.prompt, prompts), (guess.completion, completions)):
        if name in values:
            raise DataError(
                f"{path} seems to have no header: its column {excerpt(name)} has that as a value "
                "too. Add a first line that names the columns, such as text,label. If it has one, "
                f"add {as_override(guess.columns)}"
            )
    are_classes = len(prompts) * 2 <= len(cells) and len(prompts) * 4 <= len(completions)
    if guess.is_by_order and are_classes:
        return guess._replace(prompt=guess.completion, completion=guess.prompt)
    return guess


def _answers(talk: Conversation) -> Iterator[Reply]:
    """The last answer, and the calls before it."""
    answers = [message for message in talk.messages if message.role == "assistant"]
    for answer in answers:
        if answer.trained and (answer.tool_calls or answer is answers[-1]):
            yield Reply(
                text=answer.content, reasoning=answer.reasoning, tool_calls=answer.tool_calls
            )
