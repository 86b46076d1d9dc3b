"""The `Preprocessor`: everything but the data that decides which sample a record becomes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from erniekit import registry
from erniekit.config import DataArguments
from erniekit.config.validators import Mark, marked
from erniekit.data.formats import detection
from erniekit.data.formats.columns import Columns
from erniekit.data.formats.conversation import conversations_in
from erniekit.data.formats.fields import Fields, UnknownFields, Unwanted
from erniekit.data.formats.messages import are_messages
from erniekit.data.formats.parsers import parse_with_images
from erniekit.data.processor import Processor
from erniekit.data.samples.builder import Parsed, SampleBuilder
from erniekit.data.sources.containers import Reading
from erniekit.data.sources.records import Record
from erniekit.data.sources.tables import Headers
from erniekit.errors import ConfigError, DataError


@dataclass(frozen=True, kw_only=True)
class Task:
    """What a kind of reader takes its rows to mean."""

    #: Part of every index's key, so it stays as it is whatever `parse` comes to be called.
    name: str
    #: What a record of a known format becomes.
    parse: Callable[[Any], Parsed]
    uses_template: bool = True
    #: Whether its rows may have images, if the model takes them, and whether it must take them.
    reads_images: bool = False
    needs_vision_encoder: bool = False
    #: What a branch's side means, where samples have sides.
    verdicts: tuple[str, ...] = ()
    #: Whether each row is paired with another row's answer, as KTO needs.
    needs_mismatched_answers: bool = False
    #: A batch's keys beside the usual ones -> the arrays of the forest that they hold.
    batch_keys: Mapping[str, str] = field(default_factory=dict)

    def read(self, record: Any) -> Parsed:
        return parse_with_images(self.parse, record) if self.reads_images else self.parse(record)


# WAS-MODULE-DOC Everything but the data that decides a sample.


#: Raise this when the same record and settings come to give another sample or manifest.
PREPROCESSOR_VERSION = 4


class CustomParser(NamedTuple):
    """A reader's override of `parse`, of which we cannot tell which fields it uses."""

    parse: Callable[[Any], Any]
    fingerprint: str


@dataclass(frozen=True)
class Preprocessor:
    settings: DataArguments
    task: Task
    processor: Processor
    custom_parser: CustomParser | None = None
    #: Whether an unread field that may change what is trained makes its row a fault.
    refuses_unread_fields: bool = True

    @classmethod
    def of(
        cls,
        task: Task,
        given_tokenizer: Any,
        settings: DataArguments,
        custom_parser: CustomParser | None,
    ) -> "Preprocessor":
        Columns(settings.columns)  # Wrong ones are refused before anything is fetched.
        processor = Processor(
            given_tokenizer,
            settings,
            uses_template=task.uses_template,
            reads_images=task.reads_images,
        )
        if task.needs_vision_encoder and not processor.image_processor:
            raise ConfigError(
                f"{processor.tokenizer.name} is not known to take images. Give the name or folder "
                f"of a model of type {', '.join(registry.PROCESSORS)}. For text, set stage: SFT or "
                "use SFTReader."
            )
        task = replace(task, reads_images=processor.image_processor is not None)
        return cls(settings, task, processor, custom_parser)

    @cached_property
    def sample_builder(self) -> SampleBuilder:
        return SampleBuilder(self.processor, self.settings)

    def ingredients(self) -> dict[str, Any]:
        template, image_inputs = self.processor.template, self.processor.image_inputs
        return {
            **(
                {"image processor": image_inputs.image_processor.fingerprint}
                if image_inputs
                else {}
            ),
            **({"scale_factor": image_inputs.image_processor.scale_factor} if image_inputs else {}),
            "recipe version": PREPROCESSOR_VERSION,
            "row formats": list(registry.ROW_FORMATS),
            "tokenizer": self.processor.tokenizer.fingerprint,
            "stop tokens or special tokens": self.processor.tokenizer.special_tokens_fingerprint,
            "chat template": template and template.fingerprint,
            "reader": self.task.name
            + (self.custom_parser.fingerprint if self.custom_parser else ""),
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
            has_custom_parser=self.custom_parser is not None,
            reads_images=self.task.reads_images,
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
        if image_inputs := self.processor.image_inputs:
            for talk in (talk for row in rows for talk in conversations_in(row)):
                talk.images = [
                    image_inputs.image_loader.anchored(one, folder) for one in talk.images
                ]
        return rows

    def _parse(self, record: Record, row_format: str, columns: set[str]) -> list[Parsed]:
        value = given = record.load()
        try:
            if self.columns and not isinstance(value, str):
                given = detection.fields_of(value)
                columns.update(self.columns.found_in(given))
                value = self.columns.apply(detection.fields_of(value))
            if self.custom_parser:
                return self._parse_as_the_user_does(self.custom_parser, value)
            if row_format != "auto":
                value = detection.only_format(value, row_format)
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

    def _parse_as_the_user_does(self, parser: CustomParser, value: Any) -> list[Parsed]:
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
                "Fix the row or the reader."
            ) from None


def reading_of(
    encoding: str, columns: Columns, *, has_custom_parser: bool, reads_images: bool
) -> Reading:
    def strength(names: Iterable[str]) -> int:
        return detection.header_strength(map(columns.as_ours, names))

    return Reading(encoding, Headers(strength, has_custom_parser), reads_images)
