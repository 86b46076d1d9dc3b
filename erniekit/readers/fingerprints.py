"""Telling when a user's `parse` may give other rows: its code, and the values that it reads."""

import inspect
import re
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from types import CellType, CodeType, FunctionType
from typing import Any

from erniekit.files import file_digest, json_digest

_MAX_DEPTH = 32


def code_fingerprint(classes: list[type]) -> str:
    describer = _Describer({own.__module__ for own in classes})
    return json_digest([describer.members(own, 0) for own in classes])


class _Describer:
    """JSON values that are the same in every process. Of other modules, only names count."""

    def __init__(self, modules: set[str]) -> None:
        self._modules = modules
        #: Each one's number. Holds the objects too, so that no id comes twice.
        self._seen: dict[int, tuple[int, Any]] = {}

    def members(self, own: type, depth: int) -> list[Any]:
        self._seen.setdefault(id(own), (len(self._seen), own))
        return [
            [name, self.value(getattr(member, "__func__", member), depth)]
            for name, member in vars(own).items()
            if not name.startswith("__") or inspect.isfunction(member)
        ]

    def value(self, value: Any, depth: int) -> Any:
        if isinstance(value, str | int | float | bytes | None):
            return ascii(value)
        if inspect.ismodule(value):
            return value.__name__
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        if (depth := depth + 1) > _MAX_DEPTH:
            return None
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, CodeType):  # A function in a notebook has no file.
            return [value.co_code.hex(), value.co_names, self.value(value.co_consts, depth)]
        if isinstance(value, Mapping):
            return [[self.value(part, depth) for part in item] for item in value.items()]
        if isinstance(value, list | tuple):
            return [self.value(item, depth) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(map(_without_address, value))
        if inspect.ismethod(value):
            return self.value([value.__func__, value.__self__], depth)
        if isinstance(value, partial):
            return self.value([value.func, value.args, value.keywords], depth)
        if callable(value) and hasattr(value, "__wrapped__"):
            return self.value(value.__wrapped__, depth)
        if isinstance(value, type | FunctionType):
            if value.__module__ not in self._modules:
                return [value.__module__, value.__qualname__]
            if isinstance(value, type):
                return [self.members(value, depth), self.value(value.__bases__, depth)]
            return self._function(value, depth)
        if type(value).__module__ in self._modules and hasattr(value, "__dict__"):
            return self.value([type(value), vars(value)], depth)
        return _digest_of(value)

    def _function(self, function: FunctionType, depth: int) -> list[Any]:
        code, known = function.__code__, function.__globals__
        read = {name: known[name] for name in sorted(set(_names(code))) if name in known}
        captured = [_content(cell) for cell in function.__closure__ or ()]
        file = Path(code.co_filename)
        parts = [code, read, captured, function.__defaults__, function.__kwdefaults__]
        return [file.is_file() and file_digest(file), self.value(parts, depth)]


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # Its variable has no value yet.
        return None


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _digest_of(value: Any) -> str:
    """Of its whole content: the text of an array or a frame leaves the middle out."""
    import joblib

    try:
        return joblib.hash(value)
    except Exception:  # Whatever pickling it raises, as for a file or a lock.
        return _without_address(value)


def _without_address(value: Any) -> str:
    return re.sub(r" at 0x\w+", "", ascii(value))
