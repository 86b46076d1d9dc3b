"""Fingerprint a user's `parse` by its code, imports and values, to tell when rows may differ."""

import ast
import dis
import inspect
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder
from pathlib import Path
from types import CellType, CodeType, FunctionType
from typing import Any

from erniekit.utils.files import file_digest, json_digest
from erniekit.utils.user_code import is_installed

_MAX_DEPTH = 32


def code_fingerprint(classes: list[type]) -> str:
    """Digest the classes' members, the values that they read and the modules that they import."""
    describer = _Describer({cls.__module__ for cls in classes})
    members = [describer.members(cls, 0) for cls in classes]
    # A class within a package may import its neighbours by relative names.
    packages = {cls.__module__ for cls in classes if "." in cls.__module__}
    return json_digest([members, _module_versions(describer.imported | packages)])


def _module_versions(modules: set[str]) -> dict[str, Any]:
    """Identify modules and what they import, by top-level name, without running any."""
    versions: dict[str, Any] = {}
    wanted = list(modules)
    for name in (module.partition(".")[0] for module in wanted):  # The list grows meanwhile.
        if name in versions or name in sys.stdlib_module_names or name in ("", "erniekit"):
            continue
        files = _module_files(name)
        if all(map(is_installed, files)):  # Installing another version writes its files anew.
            versions[name] = [file.stat().st_mtime_ns for file in files]
        else:
            versions[name] = list(map(file_digest, files))
            wanted += [module for file in files for module in _imports_in(file)]
    return versions


def _module_files(name: str) -> list[Path]:
    """List all files of a user's package, or only the first of an installed one."""
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None) if module else PathFinder.find_spec(name)
    if spec is None:
        return []
    folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
    files = [Path(spec.origin or "")]
    files += [f for folder in folders if not is_installed(folder) for f in folder.rglob("*.py")]
    return sorted({file for file in files if file.is_file()})


def _imports_in(file: Path) -> Iterator[str]:
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module


def _is_user_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return bool(file) and not is_installed(Path(str(file))) and name.split(".")[0] != "erniekit"


class _Describer:
    """Describes objects as JSON values that are equal in every process. Libraries go by name."""

    def __init__(self, modules: set[str]) -> None:
        self._modules = modules
        #: The other modules that it has come across.
        self.imported: set[str] = set()
        #: The number of each object seen, by id. Holds the objects too, so that no id comes twice.
        self._seen: dict[int, tuple[int, Any]] = {}

    def members(self, cls: type, depth: int) -> list[Any]:
        self._seen.setdefault(id(cls), (len(self._seen), cls))
        return [
            [name, self.value(getattr(member, "__func__", member), depth)]
            for name, member in vars(cls).items()
            if not name.startswith("__") or inspect.isfunction(member)
        ]

    def value(self, value: Any, depth: int) -> Any:
        if isinstance(value, str | int | float | bytes | None):
            return ascii(value)
        if inspect.ismodule(value):
            self.imported.add(value.__name__)
            return value.__name__
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        if (depth := depth + 1) > _MAX_DEPTH:
            return None
        self._seen[id(value)] = len(self._seen), value
        if isinstance(value, CodeType):  # A function in a notebook has no file.
            steps = dis.get_instructions(value)
            self.imported.update(step.argval for step in steps if step.opname == "IMPORT_NAME")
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
            if not self._looks_into(value.__module__):
                return [value.__module__, value.__qualname__]
            if isinstance(value, type):
                return [self.members(value, depth), self.value(value.__bases__, depth)]
            return self._function(value, depth)
        if self._looks_into(type(value).__module__) and hasattr(value, "__dict__"):
            return self.value([type(value), vars(value)], depth)
        return _digest_value(value)

    def _looks_into(self, module: str | None) -> bool:
        """Whether a module's objects are described by content, and not only by name."""
        if module in self._modules:
            return True
        self.imported.add(module or "builtins")
        return _is_user_module(module or "builtins")

    def _function(self, function: FunctionType, depth: int) -> list[Any]:
        code, known = function.__code__, function.__globals__
        names = sorted(set(_names_used(code)))
        read = {name: known[name] for name in names if name in known}
        # As in `helpers.TABLE`, whose value may come from a file of data.
        for module in [value for value in read.values() if inspect.ismodule(value)]:
            if _is_user_module(module.__name__):
                members = vars(module)
                read |= {f"{module.__name__}.{n}": members[n] for n in names if n in members}
        captured = [_content(cell) for cell in function.__closure__ or ()]
        file = Path(code.co_filename)
        parts = [code, read, captured, function.__defaults__, function.__kwdefaults__]
        return [file.is_file() and file_digest(file), self.value(parts, depth)]


def _content(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # Its variable has no value yet.
        return None


def _names_used(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_used(constant)


def _digest_value(value: Any) -> str:
    """Digest a value's whole content, since the repr of an array or frame omits the middle."""
    import joblib

    try:
        return joblib.hash(value)
    except Exception:  # Whatever pickling it raises, as for a file or a lock.
        return _without_address(value)


def _without_address(value: Any) -> str:
    return re.sub(r" at 0x\w+", "", ascii(value))
