"""Everything but the data that decides a sample."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from erniekit import registry
from erniekit.config import DataArguments
from erniekit.config.section import Mark, marked
from erniekit.data.files.containers import Reading
from erniekit.data.files.record import Record
from erniekit.data.files.tables import Headers
from erniekit.data.pictures.finder import Finder
from erniekit.data.pictures.processor import has_tower, processor_of
from erniekit.data.rows import recognition
from erniekit.data.rows.columns import Columns
from erniekit.data.rows.conversation import conversations_in
from erniekit.data.rows.fields import Fields, UnknownFields, Unwanted
from erniekit.data.rows.messages import are_messages
from erniekit.data.samples.gallery import Gallery
from erniekit.data.samples.sampling import Parsed, SampleMaker
from erniekit.data.samples.task import Task
from erniekit.data.text.template import ChatTemplate
from erniekit.data.text.tokenizer import Tokenizer
from erniekit.errors import ConfigError, DataError

#: Raise this when the same record and settings come to give another sample or manifest.
RECIPE_VERSION = 4


class OwnParser(NamedTuple):
    """A reader's override of `parse`, of which we cannot tell which fields it uses."""

    parse: Callable[[Any], Any]
    fingerprint: str


@dataclass(frozen=True)
class Recipe:
    settings: DataArguments
    task: Task
    maker: SampleMaker
    own_parser: OwnParser | None = None
    #: Whether an unread field that may change what is trained makes its row a fault.
    refuses_unread_fields: bool = True

    @classmethod
    def of(
        cls,
        task: Task,
        given_tokenizer: Any,
        settings: DataArguments,
        own_parser: OwnParser | None,
    ) -> "Recipe":
        Columns(settings.columns)  # Wrong ones are refused before anything is fetched.
        for key in ("system", "chat_template_kwargs"):
            if getattr(settings, key) and not task.uses_template:
                raise ConfigError(f"{key}: Plain text has no chat template to take it. Remove it.")
        tokenizer = Tokenizer(given_tokenizer, settings.new_special_tokens)
        template = None
        if task.uses_template:
            template = ChatTemplate(
                tokenizer, settings.chat_template, settings.chat_template_kwargs
            )
        gallery = _gallery_of(task, tokenizer, settings)
        task = replace(task, reads_pictures=gallery is not None)
        return cls(settings, task, SampleMaker(tokenizer, template, settings, gallery), own_parser)

    def ingredients(self) -> dict[str, Any]:
        template, gallery = self.maker.template, self.maker.gallery
        return {
            **({"image processor": gallery.processor.fingerprint} if gallery else {}),
            **({"scale_factor": gallery.processor.scale_factor} if gallery else {}),
            "recipe version": RECIPE_VERSION,
            "row formats": list(registry.ROW_FORMATS),
            "tokenizer": self.maker.tokenizer.fingerprint,
            "stop tokens or special tokens": self.maker.tokenizer.special_tokens_fingerprint,
            "chat template": template and template.fingerprint,
            "reader": self.task.name + (self.own_parser.fingerprint if self.own_parser else ""),
            **marked(Mark.SAMPLES, self.settings),
        }

    @cached_property
    def columns(self) -> Columns:
        return Columns(self.settings.columns)

    @property
    def reading(self) -> Reading:
        return reading_of(
            self.settings.encoding,
            self.columns,
            has_own_parser=self.own_parser is not None,
            reads_pictures=self.task.reads_pictures,
        )

    def parse(
        self, record: Record, row_format: str, columns: set[str], folder: Path = Path()
    ) -> list[Parsed]:
        """Only a user's parser makes several rows of a record, or none. Adds to `columns` found.

        `folder` has the record's file.
        """
        rows = self._parse(record, row_format, columns)
        for row in rows:
            if row.notes.refused and self.refuses_unread_fields:
                self.columns.check_left_out(row.notes)
        if gallery := self.maker.gallery:
            for talk in (talk for row in rows for talk in conversations_in(row)):
                talk.pictures = [gallery.finder.anchored(one, folder) for one in talk.pictures]
        return rows

    def _parse(self, record: Record, row_format: str, columns: set[str]) -> list[Parsed]:
        value = given = record.load()
        try:
            if self.columns and not isinstance(value, str):
                given = recognition.fields_of(value)
                columns.update(self.columns.found_in(given))
                value = self.columns.apply(recognition.fields_of(value))
            if self.own_parser:
                return self._parse_as_the_user_does(self.own_parser, value)
            if row_format != "auto":
                value = recognition.only_format(value, row_format)
            parsed = self.task.read(value)
            for name in parsed.notes.left_over:
                raise Unwanted(
                    f"The row has '{name}', which has no place beside its other fields and would "
                    "be lost. Remove it, or put it into a pattern of columns.",
                    name,
                )
        except Unwanted as error:
            raise DataError(f"{error} {self.columns.remedy_without(error.name)}") from None
        except UnknownFields as error:
            if isinstance(given, Fields):
                self.columns.check(given)
            raise self.columns.reworded(error) from None
        return [parsed]

    def _parse_as_the_user_does(self, parser: OwnParser, value: Any) -> list[Parsed]:
        """What the rows that it returns have left over is named, but it has chosen to leave it."""
        try:
            result = parser.parse(dict(value) if isinstance(value, Fields) else value)
            if isinstance(result, Iterator):
                rows = list(result)
            else:
                is_one = result is value or not isinstance(result, list | tuple)
                rows = [result] if is_one or are_messages(result) else result
            return [
                row if isinstance(row, Parsed) else self.task.read(row)
                for row in rows
                if row is not None
            ]
        except (DataError, ConfigError):
            raise
        except Exception as error:
            raise DataError(
                f"Your reader's parse raised {type(error).__name__}: {str(error)[:200]}. "
                "Mend the row or the reader."
            ) from None


def reading_of(
    encoding: str, columns: Columns, *, has_own_parser: bool, reads_pictures: bool
) -> Reading:
    def strength(names: Iterable[str]) -> int:
        return recognition.header_strength(map(columns.as_ours, names))

    return Reading(encoding, Headers(strength, has_own_parser), reads_pictures)


def _gallery_of(task: Task, tokenizer: Tokenizer, settings: DataArguments) -> Gallery | None:
    if task.reads_pictures and (processor := processor_of(tokenizer, settings)):
        return Gallery(Finder(settings), processor)
    if task.needs_tower:
        raise ConfigError(
            f"{tokenizer.name} is not known to take pictures. Give the name or folder of a model "
            f"of type {', '.join(registry.PROCESSORS)}. For text, set stage: SFT or use SFTReader."
        )
    for key in ("min_pixels", "max_pixels"):
        if getattr(settings, key) and not has_tower(tokenizer.folder):
            raise ConfigError(f"{key}: {tokenizer.name} takes no pictures. Remove it.")
    return None
