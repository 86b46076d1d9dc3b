"""Users' own readers: loading one from a file, and finding its `parse`."""

import functools
import importlib.util
import sys
from pathlib import Path
from typing import Any

from erniekit.data.samples.recipe import OwnParser
from erniekit.errors import ConfigError
from erniekit.readers.fingerprints import code_fingerprint


def load_class(setting: str, base: type) -> Any:
    """The subclass of `base` that `file.py:Class` names."""
    file, _, name = setting.rpartition(":")
    path = Path(file).expanduser()
    if path.suffix != ".py" or not path.is_file():
        raise ConfigError(f"reader: '{setting}' names no Python file. Write file.py:Class.")
    try:
        reader = _namespace(path.resolve(), path.read_bytes()).get(name)
    except Exception as error:
        raise ConfigError(
            f"reader: {path} fails to load: {type(error).__name__}: {error}"
        ) from None
    if not (isinstance(reader, type) and issubclass(reader, base)):
        raise ConfigError(f"reader: {path} has no subclass of an erniekit reader named '{name}'.")
    return reader


@functools.cache
def _namespace(path: Path, source: bytes) -> dict[str, object]:
    """Run the source itself: Python's bytecode cache misses a same-size edit within a second."""
    spec = importlib.util.spec_from_file_location(f"_user_reader_{path.stem}", path)
    assert spec is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    exec(compile(source, path, "exec"), vars(module))
    return vars(module)


def own_parser(reader: Any, additions: list[type]) -> OwnParser | None:
    """The reader's `parse`, if one of these classes of it overrides that."""
    parse = next((vars(own)["parse"] for own in additions if "parse" in vars(own)), None)
    if parse is None:
        return None
    if not isinstance(parse, classmethod | staticmethod):
        raise ConfigError(f"{reader.__name__}.parse must be a class method: add @classmethod.")
    return OwnParser(reader.parse, code_fingerprint(additions))
