"""Everything but the data that decides a sample."""

import inspect
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import CodeType
from typing import Any

from erniekit import registry
from erniekit.config import DataArguments
from erniekit.config.section import Mark, marked
from erniekit.data.files.record import Record
from erniekit.data.rows import recognition
from erniekit.data.rows.fields import UnknownFields, fields_of
from erniekit.data.samples.sample import Sample
from erniekit.data.samples.sampling import Parsed, SampleMaker
from erniekit.errors import ConfigError, DataError
from erniekit.files import file_digest, json_digest

#: Raise this when the same record and settings come to give another sample.
RECIPE_VERSION = 1
#: That version's row formats. Any other list is part of the key, since it reads other rows.
_VERSIONS_FORMATS = ["messages", "sharegpt", "erniekit", "alpaca", "pairs", "text"]


@dataclass(frozen=True)
class Recipe:
    settings: DataArguments
    maker: SampleMaker
    parse: Callable[[Any], Parsed | None]
    parser_fingerprint: str
    #: False for a user's parser, of which we cannot tell which fields it uses.
    knows_fields: bool

    def ingredients(self) -> dict[str, Any]:
        template, formats = self.maker.template, list(registry.ROW_FORMATS)
        return {
            "recipe version": RECIPE_VERSION,
            **({} if formats == _VERSIONS_FORMATS else {"row formats": formats}),
            "tokenizer": self.maker.tokenizer.fingerprint,
            "chat template": template and template.fingerprint,
            "reader": self.parser_fingerprint,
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
        if not self.knows_fields:
            try:
                return self.parse(value)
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
            return self.parse(value)
        except UnknownFields:
            recognition.check_columns(record.load(), self.settings.columns)
            raise


def code_fingerprint(classes: list[type]) -> str:
    """Changes when a user edits one of these classes, or anything else in its file."""
    parts: list[Any] = []
    for own in classes:
        for name, member in vars(own).items():
            function = getattr(member, "__func__", member)
            if inspect.isfunction(function):
                file = Path(function.__code__.co_filename)
                captured = [_steady(cell.cell_contents) for cell in function.__closure__ or ()]
                parts += [file.is_file() and file_digest(file), _code_parts(function.__code__)]
                parts += captured
            elif not name.startswith("__"):
                parts.append([name, _steady(member)])
    return json_digest(parts)


def _steady(value: object) -> str:
    """A description that is the same in every process."""
    if isinstance(value, set | frozenset):
        return repr(sorted(map(repr, value)))
    return "" if isinstance(value, type) else re.sub(r" at 0x\w+", "", repr(value))


def _code_parts(code: CodeType) -> list[Any]:
    """Tells apart two functions of one file, and those typed into a notebook, which has none."""
    constants = [_code_parts(c) if isinstance(c, CodeType) else _steady(c) for c in code.co_consts]
    return [code.co_code.hex(), code.co_names, constants]
