"""Users' own readers: loading one from a file, and finding its `parse`."""

from typing import Any

from erniekit.data.samples.recipe import OwnParser
from erniekit.errors import ConfigError
from erniekit.readers.fingerprints import code_fingerprint
from erniekit.user_code import member_of


def load_class(setting: str, base: type) -> Any:
    """The subclass of `base` that `file.py:Class` names."""
    reader = member_of("reader", setting, "Class")
    if not (isinstance(reader, type) and issubclass(reader, base)):
        file, _, name = setting.rpartition(":")
        raise ConfigError(f"reader: {file} has no subclass of an erniekit reader named '{name}'.")
    return reader


def own_parser(reader: Any, additions: list[type]) -> OwnParser | None:
    """The reader's `parse`, if one of these classes of it overrides that."""
    parse = next((vars(own)["parse"] for own in additions if "parse" in vars(own)), None)
    if parse is None:
        return None
    if not isinstance(parse, classmethod | staticmethod):
        raise ConfigError(f"{reader.__name__}.parse must be a class method: add @classmethod.")
    return OwnParser(reader.parse, code_fingerprint(additions))
