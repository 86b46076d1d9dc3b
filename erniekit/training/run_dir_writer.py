"""The only way to write a run's folder: claim it, and begin once the run is sure to start."""

import itertools
import json
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from erniekit import hub
from erniekit.checkpoint.run_dir import MARK_VERSION, RunDir, discard, written
from erniekit.checkpoint.side_files import foreign_files
from erniekit.data.index.dataset import Dataset
from erniekit.data.index.format import Reject
from erniekit.errors import ConfigError
from erniekit.training.defaults import RECORD_VERSION
from erniekit.utils.files import (
    atomic_folder,
    final_name,
    remove_folder,
    remove_partials,
    try_lock,
    write_json,
    write_text,
)
from erniekit.utils.text import some_of

_TRACKER_LOG = re.compile(r"vdlrecords\..*\.log|events\.out\.tfevents\..*|wandb|run-\d{8}_.*")


class RunDirBusy(ConfigError):
    pass


class RunDirWriter:
    """For a run that has begun."""

    def __init__(self, folder: RunDir) -> None:
        self.metrics = folder.metrics
        self._folder, self._checkpoints = folder, folder.checkpoints

    def checkpoint(
        self, state: dict[str, Any], keep: int, best: int | None
    ) -> AbstractContextManager[Path]:
        return self._checkpoints.committing(state, keep, best)

    def last_checkpoint(self, state: dict[str, Any]) -> AbstractContextManager[Path]:
        """It takes no other's place."""
        return written(self._checkpoints.folder(state["step"]), state)

    def set_checkpoint_aside(self, step: int) -> None:
        with suppress(OSError):  # It is as good where it is.
            self._checkpoints.folder(step).rename(self._checkpoints.last_step)

    def remove_checkpoint(self, step: int) -> None:
        remove_folder(self._checkpoints.folder(step))

    def answers(self, when: str, answers: list[dict[str, Any]]) -> None:
        lines = (json.dumps(answer, ensure_ascii=False) + "\n" for answer in answers)
        write_text(self._folder.answers[when], "".join(lines))

    def tracking_id(self, *, anew: bool) -> str:
        file = self._folder.tracking_file
        if anew or not file.is_file():
            write_text(file, secrets.token_hex(8))
        return file.read_text(encoding="utf-8")

    def report(self, page: str) -> None:
        write_text(self._folder.report, page)

    @contextmanager
    def result(self, target: Path) -> Iterator[Path]:
        with atomic_folder(target) as folder:
            yield folder
            discard(target)  # Only a damaged one can be there.


class RunDirLock:
    """Holds the folder, and has changed nothing in it yet."""

    def __init__(self, folder: RunDir) -> None:
        self._folder = folder

    def check_inputs(self, files: Iterable[Path]) -> None:
        """Refuse data that the run itself would replace or delete."""
        folder = self._folder
        own = [path.resolve() for path in (*folder.records(), *folder.progress())]
        for file in files:
            if any(map(file.resolve().is_relative_to, own)):
                raise ConfigError(
                    f"{file} is read as input, and a run in {folder.path} replaces it. Copy the "
                    "file elsewhere and name the copy, or choose another output_dir."
                )

    def check_replaceable(self, base: str, adapter: str | None) -> None:
        if foreign := [file for path in self._folder.progress() for file in foreign_files(path)]:
            raise ConfigError(
                f"overwrite_output_dir would delete {some_of(map(str, foreign))}, which erniekit "
                "did not write. Move that away, or choose another output_dir."
            )
        for needed in filter(None, (Path(base), adapter and hub.adapter_folder(adapter))):
            model = Path(needed).expanduser().resolve()
            if any(model.is_relative_to(path.resolve()) for path in self._folder.progress()):
                raise ConfigError(
                    f"overwrite_output_dir would delete {model}, which is the model to be tuned. "
                    "Choose another output_dir."
                )

    def go_on_from(self, step: int) -> None:
        self._folder.checkpoints.take_last_step(step)

    def set_result_aside(self) -> Path:
        """For a run that is made longer. With a result, it would count as finished."""
        result, step = self._folder.result, self._folder.metrics.step_of_the_result()
        assert result is not None
        discard(target := result.with_name(f"{result.name}-step-{step}"))
        return result.rename(target)

    def begin(
        self,
        settings: Mapping[str, Any],
        chosen: Iterable[str],
        reader_state: Mapping[str, Any],
        skipped: str,
        mark: Mapping[str, Any],
        *,
        anew: bool,
    ) -> RunDirWriter:
        """`chosen` are the keys that have defaults, and `mark` has more keys for the run's mark.

        With `anew`, an earlier run is removed.
        """
        folder, charts = self._folder, self._folder.own_charts()
        for path in folder.path.glob(".*"):
            if folder.writes(name := final_name(path.name)):
                remove_partials(folder.path / name)
        # The result goes last: after a kill midway, no old checkpoint may look like ours.
        if anew:
            for path in folder.progress():
                remove_folder(path)
            for path in charts:
                _remove_tracker_logs(path)
            for path in folder.findings():
                path.unlink()
        wanted = () if settings["logging_dir"] else settings["report_to"]
        own_charts = [
            name
            for name, path in folder.charts.items()
            if (path in charts if os.path.lexists(path) else name in wanted)
        ]
        write_json(folder.mark_file, {"format_version": MARK_VERSION, "charts": own_charts, **mark})
        # The file is a config too, and running it must not delete the run that it describes.
        settings = {**settings, "overwrite_output_dir": False}
        write_text(
            folder.settings_file, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
        )
        write_json(folder.defaults_file, {"format_version": RECORD_VERSION, "chosen": [*chosen]})
        write_json(folder.reader_file, reader_state)
        if skipped:
            write_text(folder.skipped_file, skipped)
        else:
            folder.skipped_file.unlink(missing_ok=True)
        return RunDirWriter(folder)


@contextmanager
def lock_run_dir(folder: RunDir) -> Iterator[RunDirLock]:
    with _locked(folder.path):
        strangers = [path for path in folder.records() if os.path.lexists(path)] + folder.progress()
        if _is_a_list_of_skipped_rows(folder.skipped_file):  # `prepare` has left it.
            strangers.remove(folder.skipped_file)
        if strangers and not folder.is_ours:
            raise ConfigError(
                f"{folder.path} holds {some_of(path.name for path in strangers)}, which erniekit "
                "did not write and will neither resume nor delete. Choose another output_dir."
            )
        yield RunDirLock(folder)


def skipped_rows(datasets: Iterable[Dataset]) -> str:
    """A JSON line for every row that is not trained whole."""
    rejects = dict.fromkeys(itertools.chain.from_iterable(d.rejects() for d in datasets))
    return "".join(json.dumps(reject._asdict(), ensure_ascii=False) + "\n" for reject in rejects)


def list_before_a_run(folder: RunDir, skipped: str) -> bool:
    """Write the list of skipped rows, unless the folder is some run's or the name is taken."""
    with suppress(RunDirBusy), _locked(folder.path):
        file = folder.skipped_file
        if not folder.is_ours and (_is_a_list_of_skipped_rows(file) or not os.path.lexists(file)):
            write_text(folder.skipped_file, skipped)
            return True
    return False


def _is_a_list_of_skipped_rows(file: Path) -> bool:
    with suppress(OSError, ValueError, TypeError), file.open(encoding="utf-8") as lines:
        return all(tuple(json.loads(line)) == Reject._fields for line in lines)
    return False


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            if not path.exists():
                path.mkdir(parents=True, exist_ok=True)
                stack.callback(_remove_if_empty, path)
            held = stack.enter_context(try_lock(path / ".erniekit.lock"))
        except OSError as error:
            raise ConfigError(
                f"Cannot write to {path}: {error.strerror}. Choose another output_dir."
            ) from None
        if held is False:
            raise RunDirBusy(
                f"Another run is writing to {path}. Wait for it, or choose another output_dir."
            )
        yield


def _remove_tracker_logs(folder: Path) -> None:
    """A user may have saved other files beside them, such as a screenshot."""
    for path in folder.glob("*"):
        if not _TRACKER_LOG.fullmatch(path.name):
            continue
        if path.is_dir() and not path.is_symlink():
            remove_folder(path)
        else:
            path.unlink()
    _remove_if_empty(folder)


def _remove_if_empty(path: Path) -> None:
    with suppress(OSError):
        path.rmdir()
