"""Everything but the data that decides a sample."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from erniekit import registry
from erniekit.config import DataArguments
from erniekit.config.section import Mark, marked
from erniekit.data.files.record import Record
from erniekit.data.rows import recognition
from erniekit.data.rows.fields import UnknownFields, fields_of
from erniekit.data.samples.sample import Sample
from erniekit.data.samples.sampling import Parsed, SampleMaker
from erniekit.data.samples.task import Task
from erniekit.data.text.template import ChatTemplate
from erniekit.data.text.tokenizer import Tokenizer
from erniekit.errors import ConfigError, DataError

#: Raise this when the same record and settings come to give another sample.
RECIPE_VERSION = 1
#: That version's row formats. Any other list is part of the key, since it reads other rows.
_VERSIONS_FORMATS = ["messages", "sharegpt", "erniekit", "alpaca", "pairs", "text"]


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

    @classmethod
    def of(
        cls,
        task: Task,
        tokenizer_name: str | os.PathLike[str],
        settings: DataArguments,
        own_parser: OwnParser | None,
    ) -> "Recipe":
        recognition.check_column_settings(settings.columns)
        tokenizer = Tokenizer(tokenizer_name)
        template = ChatTemplate(tokenizer, settings.chat_template) if task.uses_template else None
        return cls(settings, task, SampleMaker(tokenizer, template, settings), own_parser)

    def ingredients(self) -> dict[str, Any]:
        template, formats = self.maker.template, list(registry.ROW_FORMATS)
        return {
            "recipe version": RECIPE_VERSION,
            **({} if formats == _VERSIONS_FORMATS else {"row formats": formats}),
            "tokenizer": self.maker.tokenizer.fingerprint,
            "chat template": template and template.fingerprint,
            "reader": self.task.name + (self.own_parser.fingerprint if self.own_parser else ""),
            **marked(Mark.SAMPLES, self.settings),
        }

    def is_header(self, names: Any) -> bool:
        ours = {theirs.lower(): ours for ours, theirs in self.settings.columns}
        return recognition.is_header(ours.get(name.lower(), name) for name in names)

    def sample(self, record: Record, row_format: str, unused: Counter[str]) -> Sample | None:
        """None if nothing in it is trained. Counts the fields that no format knows in `unused`."""
        parsed = self._parse(record, row_format, unused)
        return self.maker.make(parsed) if parsed else None

    def _parse(self, record: Record, row_format: str, unused: Counter[str]) -> Parsed | None:
        value = record.load()
        if self.settings.columns:
            value = recognition.with_columns(value, self.settings.columns)
        if self.own_parser:
            try:
                parsed = self.own_parser.parse(value)
                return parsed if isinstance(parsed, Parsed | None) else self.task.parse(parsed)
            except (DataError, ConfigError):
                raise
            except Exception as error:
                raise DataError(
                    f"Your reader's parse raised {type(error).__name__}: {str(error)[:200]}. "
                    "Mend the row or the reader."
                ) from None
        if row_format != "auto":
            value = recognition.only_format(value, row_format)
        if isinstance(value, dict) and not recognition.known_fields().issuperset(value):
            unused.update(fields_of(value).keys() - recognition.known_fields())
        try:
            return self.task.parse(value)
        except UnknownFields:
            recognition.check_columns(record.load(), self.settings.columns)
            raise
