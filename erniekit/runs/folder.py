"""A run's `output_dir`: who may write it, and what it already holds. Imports no Paddle."""

import itertools
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import yaml

from erniekit.config import Config
from erniekit.config.arguments import SECTIONS
from erniekit.config.section import Mark, marked
from erniekit.data.batches.reader_state import changes
from erniekit.data.index.dataset import Dataset
from erniekit.errors import ConfigError
from erniekit.files import (
    read_json,
    remove_folder,
    remove_partials,
    try_lock,
    write_json,
    write_text,
)
from erniekit.messages import some_of

SETTINGS = "settings.yaml"
METRICS = "metrics.jsonl"
SKIPPED = "skipped-rows.jsonl"
#: A state of the reader, which says what data a result was trained on.
_READER = "reader.json"
_RESULTS = ("model", "adapter")
_CIRCUMSTANCES = marked(Mark.CIRCUMSTANCE, *SECTIONS)


def output_folder(config: Config) -> Path:
    return Path(config.finetuning.output_dir).expanduser()


def result_in(folder: Path) -> Path | None:
    """The tuned model or adapter. It appears whole, as a run's last act."""
    return next((folder / name for name in _RESULTS if (folder / name).is_dir()), None)


@contextmanager
def claimed(config: Config) -> Iterator[None]:
    """Hold the folder for one run."""
    folder = output_folder(config)
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            held = stack.enter_context(try_lock(folder / ".lock"))
        except OSError as error:
            raise ConfigError(
                f"Cannot write to {folder}: {error.strerror}. Choose another output_dir."
            ) from None
        if held is False:
            raise ConfigError(
                f"Another run is writing to {folder}. Wait for it, or choose another output_dir."
            )
        if not (folder / SETTINGS).exists() and (strangers := _run_folders(folder)):
            raise ConfigError(
                f"{folder} holds {some_of(path.name for path in strangers)}, which erniekit did "
                "not write and will neither resume nor delete. Choose another output_dir."
            )
        base = Path(config.model.model_name_or_path).expanduser().resolve()
        if config.finetuning.overwrite_output_dir and any(
            base.is_relative_to(path.resolve()) for path in _run_folders(folder)
        ):
            raise ConfigError(
                f"overwrite_output_dir would delete {base}, which is the model to be tuned. "
                "Choose another output_dir."
            )
        remove_partials(folder)
        yield


def finished_result(config: Config) -> Path | None:
    """The result, if this run is already done. Raises if that result is another run's."""
    folder = output_folder(config)
    result = result_in(folder)
    if result is None or config.finetuning.overwrite_output_dir:
        return None
    earlier = yaml.safe_load((folder / SETTINGS).read_text(encoding="utf-8"))
    if changed := changed_settings(earlier, config):
        raise _another_run(folder, f"with other settings ({some_of(changed)})")
    return result


def check_same_data(config: Config, reader_state: Mapping[str, Any]) -> None:
    """Raise if the finished run was trained on other data than this reader has."""
    folder = output_folder(config)
    earlier = read_json(folder / _READER) if (folder / _READER).exists() else reader_state
    if earlier["fingerprint"] != reader_state["fingerprint"]:
        changed = some_of(changes(earlier, reader_state))
        raise _another_run(folder, f"from before this changed: {changed}")


def _another_run(folder: Path, difference: str) -> ConfigError:
    return ConfigError(
        f"{folder} holds a finished run {difference}. "
        "Choose another output_dir, or replace it with overwrite_output_dir=true."
    )


def changed_settings(earlier: Mapping[str, Any], config: Config) -> dict[str, tuple[Any, Any]]:
    return {
        key: (earlier[key], value)
        for key, value in config.flat().items()
        if key in earlier and earlier[key] != value and key not in _CIRCUMSTANCES
    }


def clear(config: Config) -> None:
    """Remove an earlier run. Call once the new one is sure to start."""
    folder = output_folder(config)
    # The result goes last: after a kill midway, no old checkpoint may look like ours.
    for path in [*_run_folders(folder), folder / "visualdl"]:
        remove_folder(path)


def record(config: Config, reader_state: Mapping[str, Any]) -> None:
    folder = output_folder(config)
    # The file is a config too, and running it must not delete the run that it describes.
    settings = config.flat() | {"overwrite_output_dir": False}
    write_text(folder / SETTINGS, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
    write_json(folder / _READER, reader_state)


def write_skipped(config: Config, datasets: Iterable[Dataset]) -> Path | None:
    """List every row that is not trained whole. Returns the file, if there are any."""
    rejects = dict.fromkeys(itertools.chain.from_iterable(d.rejects() for d in datasets))
    path = output_folder(config) / SKIPPED
    if not rejects:
        path.unlink(missing_ok=True)
        return None
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(path, "".join(json.dumps(r._asdict(), ensure_ascii=False) + "\n" for r in rejects))
    return path


def _run_folders(folder: Path) -> list[Path]:
    paths = [*folder.glob("checkpoint-[0-9]*"), *(folder / name for name in _RESULTS)]
    return [path for path in paths if path.exists()]
