"""What a setting is made of: a default, a meaning and marks, in a section that checks it."""

import dataclasses
import enum
import inspect
import os
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from pydantic import ValidationError

from erniekit.config.foreign import OTHER_NAMES
from erniekit.errors import ConfigError
from erniekit.messages import excerpt, misspelling_of


class Mark(enum.Enum):
    """What the rest of the code must know about a setting. Unmarked, it changes what is learned."""

    #: It changes samples, so it is part of an index's key.
    SAMPLES = enum.auto()
    #: A checkpoint means nothing under another value.
    FIXED = enum.auto()
    #: It says where and how a run executes or reports, not what it learns.
    CIRCUMSTANCE = enum.auto()
    #: It matters to a resumed run only through the packs in a step.
    STEP_SIZE = enum.auto()
    #: The CPU leaves it at its default, except for some values of `compute_type`.
    ACCELERATOR = enum.auto()
    #: It may name a Python file, as `file.py:name`. A run's folder never hands that down unasked.
    CODE = enum.auto()
    #: It holds text of prompts or of the data, which no model card or tracker gets.
    PRIVATE = enum.auto()
    #: Only some losses read it.
    LOSS = enum.auto()


def setting(default: Any, meaning: str, *marks: Mark) -> Any:
    return dataclasses.field(default=default, metadata={"meaning": meaning, "marks": marks})


class Fault(NamedTuple):
    key: str
    problem: str


def unknown(key: str, keys: Collection[str]) -> Fault:
    if (meant := OTHER_NAMES.get(key)) in keys:
        hint = f" Did you mean '{meant}'?"
    else:
        hint = misspelling_of(key, keys) or " Remove it."
    return Fault(key, f"There is no such setting.{hint}")


class WrongSettings(ConfigError):
    """All faults of some settings, each with the place where it was set if that is known."""

    def __init__(self, faults: list[Fault], origins: Mapping[str, str] | None = None) -> None:
        super().__init__(faults, origins)
        self.faults, self._origins = faults, origins or {}

    def __str__(self) -> str:
        lines = [
            f"{self._origins[key] + ': ' if key in self._origins else ''}{key}: {problem}"
            for key, problem in self.faults
        ]
        heading = [f"{len(lines)} settings are wrong:"] if len(lines) > 1 else []
        return "\n  ".join(heading + lines)


class _Checked(type):
    """Words pydantic's findings as ours, however a section comes to be built."""

    def __call__(cls: Any, **given: Any) -> Any:
        try:
            return super().__call__(**{key: _paths_as_text(value) for key, value in given.items()})
        except ValidationError as error:
            keys = [field.name for field in dataclasses.fields(cls)]
            faults: dict[str, Fault] = {}
            for detail in error.errors():
                key = str(detail["loc"][0])
                cause = detail.get("ctx", {}).get("error")
                problem = str(cause or f"{detail['msg']}, not {excerpt(given[key])}.")
                faults.setdefault(key, Fault(key, problem) if key in keys else unknown(key, keys))
            raise WrongSettings(list(faults.values())) from None


def _paths_as_text(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_paths_as_text, value))
    return os.fspath(value) if isinstance(value, os.PathLike) else value


class _Keywords:
    """Shows `help` and editors a section's fields, which the metaclass would hide."""

    def __get__(self, _: object, section: Any) -> inspect.Signature:
        return inspect.Signature(
            [
                inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default)
                for field in dataclasses.fields(section)
            ]
        )


class Section(metaclass=_Checked):
    __signature__ = _Keywords()


def marked(mark: Mark, *sections: Any) -> dict[str, Any]:
    """The settings that have this mark: their values, or for a section's class their defaults."""
    return {
        field.name: getattr(section, field.name) if isinstance(section, Section) else field.default
        for section in sections
        for field in dataclasses.fields(section)
        if mark in field.metadata["marks"]
    }
