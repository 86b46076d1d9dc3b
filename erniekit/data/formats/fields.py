"""A row's fields, which record whether they were read, and the errors for unknown ones."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from erniekit.data.formats.unsupported import is_harmless
from erniekit.data.formats.values import is_blank
from erniekit.data.sources.excel import PASTED_IMAGES
from erniekit.data.sources.records import Cells
from erniekit.errors import DataError
from erniekit.utils.text import excerpt, some_of

#: Words of a column's name, the most telling first.
_PROMPT_WORDS = (
    *("prompt", "question", "query", "instruction", "input", "text", "sentence", "message"),
    *("utterance", "review", "comment", "tweet", "body", "content", "description", "article"),
    *("document", "request", "problem", "email", "headline"),
    *("问题", "输入", "文本", "内容", "评论"),
)
_ANSWER_WORDS = (
    *("completion", "answer", "response", "reply", "output", "target", "solution", "summary"),
    *("translation", "label", "labels", "category", "class", "intent", "sentiment", "emotion"),
    *("topic", "tag", "答案", "回答", "回复", "输出", "标签", "类别", "分类"),
)
#: Such a column says something about a row, and is neither asked nor answered.
_METADATA_WORDS = {
    *("id", "idx", "index", "uuid", "no", "nr", "row", "unnamed", "url", "date", "time", "at"),
    *("timestamp", "created", "updated", "split", "meta", "metadata"),
    *("编号", "序号", "日期", "时间"),
}


class Guess(NamedTuple):
    """Which of a user's own columns are likely the prompt and the answer, by their names."""

    prompt: str
    completion: str
    #: False if the names leave room for another column.
    is_sure: bool
    #: Whether the names do not say which is which, so that the order has decided.
    is_by_order: bool

    @property
    def columns(self) -> dict[str, str]:
        return {"prompt": self.prompt, "completion": self.completion}


def likely_columns(names: Sequence[str]) -> Guess | None:
    """Where names say nothing, the prompt is the first column and the answer the last."""
    candidates = content_columns(names)
    if len(candidates) < 2:
        return None
    answers = _named(candidates, _ANSWER_WORDS)
    # `answer_text` is an answer, but of `topic_question` and `answer` the first is asked.
    prompts = [name for name in _named(candidates, _PROMPT_WORDS) if name not in answers[:1]]
    answers = [name for name in answers if name not in prompts[:1]]
    prompt = next(name for name in (*prompts, *candidates) if name not in answers[:1])
    completion = next(name for name in (*answers, *reversed(candidates)) if name != prompt)
    is_sure = len(candidates) == 2 or len(prompts) == len(answers) == 1
    # The last word says what a column is: `message_type` is no message.
    is_named = bool(answers) or _words(prompt)[-1] in _PROMPT_WORDS
    return Guess(prompt, completion, is_sure, is_by_order=not is_named)


def content_columns(names: Sequence[str]) -> list[str]:
    return [name for name in names if _words(name)[-1:] and not _is_metadata(name)]


def as_override(columns: Mapping[str, str]) -> str:
    """As it is typed on a command line."""
    pairs = ",".join(f"{ours}:{theirs}" for ours, theirs in columns.items())
    return shlex.quote(f"columns={pairs}")


def _named(names: Sequence[str], words: Sequence[str]) -> list[str]:
    ranks = {name: [words.index(w) for w in _words(name) if w in words] for name in names}
    return sorted((name for name in names if ranks[name]), key=lambda name: min(ranks[name]))


def _is_metadata(name: str) -> bool:
    return _words(name)[-1] in _METADATA_WORDS


def _words(name: str) -> list[str]:
    """`CustomerMessage`, `customer_message` and `Customer message 2` have the same."""
    return re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())


# WAS-MODULE-DOC The fields of a row, message, part or call, which remember whether they were read.


#: Fields that hold something other than text.
MEDIA = frozenset(
    f"{kind}{ending}"
    for kind in ("image", "audio", "video")
    for ending in ("", "s", "_url", "_urls", "_path", "_paths", "_info")
) | {PASTED_IMAGES}
WITHIN_MESSAGES = "messages."


class UnknownFields(DataError):
    """A row whose fields make no known format."""

    def __init__(self, message: str, guess: Guess | None = None) -> None:
        """The message offers the `guess` as a setting."""
        super().__init__(message)
        self.guess = guess


class Unwanted(DataError):
    """A fault that goes away if the row's field `name` is left out."""

    def __init__(self, message: str, name: str) -> None:
        super().__init__(message)
        self.name = name


@dataclass(slots=True)
class Notes:
    """What there is to say about a row that is not faulty."""

    #: The names of fields that nothing read, as the user wrote them.
    unused: list[str] = field(default_factory=list)
    #: Those of them that another format would have read, and whose text is not in the row anyway.
    left_over: list[str] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    #: The template's variables with which its reasoning was rendered, where it needed any.
    thinking_switch: dict[str, Any] = field(default_factory=dict)
    #: By lower-case name, the fault that a field is unless `columns` leaves it out. The name of a
    #: key within a message begins with WITHIN_MESSAGES.
    refused: dict[str, str] = field(default_factory=dict)
    #: For some of those, the known field to which `columns` could map them instead.
    suggested: dict[str, dict[str, str]] = field(default_factory=dict)
    #: The row's images so far, or None where it may have none.
    images: list[Any] | None = None


class Fields(dict[str, Any]):
    """By lower-case name, and without nulls. `[]` and `get` count as reading a field."""

    __slots__ = ("_prefix", "_read", "are_cells", "notes", "rivals", "spelled")

    def __init__(self, given: Mapping[str, Any], notes: Notes | None = None) -> None:
        self.notes = notes or Notes()
        self.are_cells = isinstance(given, Cells)
        self._read: set[str] = set()
        self._prefix = ""
        #: The user's spelling of each name, also where the value is null.
        self.spelled: dict[str, str] = {}
        #: A second spelling of a name, with another value.
        self.rivals: dict[str, str] = {}
        for spelled, value in given.items():
            name = str(spelled).strip().lower()
            if name in self and not is_blank(self.peek(name)):
                if not is_blank(value) and value != self.peek(name):
                    self.rivals[name] = spelled
                continue
            self.spelled[name] = spelled
            if value is not None:
                self[name] = value

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return dict.__getitem__(self, name)

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return dict.get(self, name, default)

    def peek(self, name: str) -> Any:
        return dict.get(self, name)

    def has(self, name: str) -> bool:
        """Whether it is there and filled in. A table has every column in every row."""
        return name in self and not is_blank(self.peek(name))

    def name_among(self, names: Collection[str]) -> str | None:
        """The first that is filled in, or else the first that is there."""
        present = [name for name in names if name in self]
        return next(filter(self.has, present), present[0]) if present else None

    def first(self, names: Collection[str], default: Any = None) -> Any:
        """Read one field that goes by several names. Copies of it count as read too."""
        if (chosen := self.name_among(names)) is None:
            return default
        value = self[chosen]
        self._read.update(name for name in names if self.peek(name) == value)
        return value

    def structured(self, name: str) -> Any:
        """Read a field that takes a list or an object, and whose name a user's column may have."""
        value = self[name]
        if isinstance(value, str) and value.lstrip()[:1] not in ("", "[", "{") and value != "null":
            raise Unwanted(f"'{self.spelled[name]}' is {excerpt(value)}. Give a JSON list.", name)
        return value

    def inner(self, value: Any, what: str) -> "Fields":
        if not isinstance(value, dict):
            raise DataError(f"{what} is {excerpt(value)}. Give an object with named fields.")
        inner = Fields(value, self.notes)
        inner._prefix = WITHIN_MESSAGES
        return inner

    def hide(self, name: str) -> None:
        """Take a field away from the formats, and name it as unused."""
        if self.has(name):
            self.notes.unused.append(self.spelled[name])
        self.pop(name, None)

    def refuse(self, name: str, problem: str) -> None:
        """`problem` follows the field's name."""
        self._read.add(name)
        fault = f"{excerpt(self.spelled[name])} {problem}"
        self.notes.refused.setdefault(self._prefix + name, fault)

    def unread(self) -> list[str]:
        for name, rival in self.rivals.items():
            if name in self._read:
                raise DataError(
                    f"{excerpt(self.spelled[name])} and {excerpt(rival)} differ, and letter case "
                    "does not count. Keep one."
                )
        return [name for name in self if name not in self._read and self.has(name)]

    def settle(self, known: Collection[str], where: str) -> None:
        """For an object inside a row: what is unread is a fault, unless it is harmless."""
        for name in self.unread():
            spelled = self.spelled[name]
            if name.startswith("image") and name in MEDIA and self.notes.images is not None:
                raise DataError(
                    f"{excerpt(spelled)} in {where} is not read. List images in the row's own "
                    "'images', and mark their places with <image>."
                )
            if name in MEDIA:
                raise DataError(f"{no_media(spelled)} Remove the row.")
            if name in known:
                raise DataError(
                    f"{excerpt(spelled)} in {where} has no place beside its other fields, so it "
                    "would be lost. Remove it, or move what it holds."
                )
            if is_harmless(name, self.peek(name)):
                self.notes.unused.append(f"{spelled} (in {where})")
            else:
                self.refuse(name, f"in {where} is not read, and may change what is to be trained.")

    def plain_names(self) -> list[str]:
        """Of the fields that could hold a prompt or an answer, as the user wrote them."""
        return [
            str(spelled).strip()
            for name, spelled in self.spelled.items()
            if name in self and name not in MEDIA and not isinstance(self.peek(name), list | dict)
        ]

    def names(self) -> str:
        return some_of(excerpt(self.spelled[name], 30) for name in self) or "no fields"


def no_media(name: str) -> str:
    return f"The row has {excerpt(name)}. {why_not_read(name)}"


def why_not_read(kind: str) -> str:
    if "image" in kind.lower():
        cause = "Only a vision model takes images, through VisionSFTReader, DPOReader or KTOReader"
    else:
        medium = next((name for name in ("video", "audio") if name in kind.lower()), "that")
        cause = f"{medium.capitalize()} is not read"
    return f"{cause}, so the model would learn to answer without it."


def unknown_fields(fields: Fields, wanted: tuple[str, ...] = ("prompt", "completion")) -> DataError:
    values, guess = list(fields.values()), likely_columns(fields.plain_names())
    remedy = "convert the row with a reader of your own, as in reader=my_reader.py:MyReader."
    if sum(not isinstance(value, list | dict) for value in values) >= len(wanted):
        names = guess.columns.values() if guess else content_columns(fields.plain_names())
        likely = dict(zip(wanted, names))
        if len(likely) < len(wanted):
            likely = {name: f"YOUR_{name.upper()}" for name in wanted}
        has_nested = any(isinstance(value, list | dict) for value in values)
        remedy = f"map yours, as in {as_override(likely)}" + (
            f", or {remedy}" if has_nested else "."
        )
        if guess and guess.is_by_order:
            remedy += " The names do not say which is the answer, so check the order."
        if guess and not guess.is_sure:
            remedy += " A prompt may join several columns, written 'prompt:{A} {B}'."
    hidden = "".join(f", {excerpt(name, 30)}" for name in fields.notes.unused[:4])
    return UnknownFields(
        f"The row has {fields.names()}{hidden}, which is no known format. "
        f"Give it {' and '.join(map(repr, wanted))}, or {remedy}",
        guess if wanted[1:] else None,
    )
