"""The reader class that a config asks for."""

import functools
import importlib.util
import sys
from pathlib import Path

from erniekit.config import Config
from erniekit.errors import ConfigError
from erniekit.readers.base import BaseReader
from erniekit.readers.dpo import DPOReader
from erniekit.readers.sft import SFTReader
from erniekit.readers.text import TextReader

_BY_STAGE: dict[str, type[BaseReader]] = {"SFT": SFTReader, "PT": TextReader, "DPO": DPOReader}


def reader_class(config: Config) -> type[BaseReader]:
    stage = config.finetuning.stage
    if config.data.reader is None:
        return _BY_STAGE[stage]
    reader = _load(config.data.reader)
    if issubclass(reader, DPOReader) != (stage == "DPO"):
        raise ConfigError(
            f"reader: {config.data.reader} does not fit stage {stage}. "
            "A subclass of DPOReader goes with stage: DPO, and only with that."
        )
    return reader


def _load(setting: str) -> type[BaseReader]:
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
    if not (isinstance(reader, type) and issubclass(reader, BaseReader)):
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
