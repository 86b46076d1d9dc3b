"""A file that a command is told to write, such as `--output`, and whether it may be replaced.

The cache has a note of each such file that erniekit wrote, with the digest of its content.
"""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from erniekit.checkpoint.run_dir import RunDir
from erniekit.checkpoint.side_files import is_model_file
from erniekit.config import DataArguments
from erniekit.data.images.files import UnusableImage, pixel_count, read_file
from erniekit.data.sources.discovery import matching_files
from erniekit.errors import ConfigError
from erniekit.utils.files import cache_folder, file_digest, json_digest, read_json, write_json


class OutputFile:
    """The file that the option `flag` names. Making one raises unless it may be written."""

    def __init__(
        self,
        flag: str,
        path: Path,
        data: DataArguments,
        others: Iterable[str | None] = (),
        *,
        overwrite: bool,
    ) -> None:
        """`data` and `others` name the command's inputs, which must not be replaced."""
        self._flag, self.path, self._overwrite = flag, path.expanduser(), overwrite
        name = f"output-{json_digest(os.path.abspath(self.path))}.json"
        self._note = cache_folder(data.cache_dir) / name
        check_outside_runs(flag, self.path)
        if self.path.is_dir():
            raise ConfigError(f"{flag}: {self.path} is a folder. Name a file.")
        if self.path.exists():
            for file in (*input_files(data), *matching_files(others)):
                if self.path.samefile(file):
                    raise ConfigError(
                        f"{flag} would replace {file} itself, which is read as input. Choose "
                        "another name."
                    )
        if self.path.is_file() and _may_be_an_input(self.path):
            raise ConfigError(
                f"{flag} would replace {self.path}, which is an image, Python code or a model's "
                "file. Choose another name."
            )
        self.check_replaceable()

    def check_replaceable(self) -> None:
        """Raise if the file has content that erniekit did not write.

        A long job calls this again before it writes, since the file may have been edited.
        """
        if self._overwrite or not self.path.exists():
            return
        with suppress(ConfigError, OSError, KeyError):
            is_empty = self.path.is_file() and not self.path.stat().st_size
            if is_empty or read_json(self._note)["digest"] == file_digest(self.path):
                return
        raise ConfigError(
            f"{self._flag}: {self.path} exists, and erniekit did not write it as it is now. Choose "
            "another name, or add --overwrite to replace it."
        )

    def note_written(self) -> None:
        """Record the file's digest in the cache, so that a later command may replace it."""
        with suppress(OSError):  # Without the note, the next command asks for --overwrite.
            self._note.parent.mkdir(parents=True, exist_ok=True)
            write_json(self._note, {"digest": file_digest(self.path)})


def _may_be_an_input(path: Path) -> bool:
    """Whether this is code, a model's file or an image: inputs that the settings do not list."""
    if any(file.suffix == ".py" or is_model_file(file) for file in (path, path.resolve())):
        return True
    with suppress(UnusableImage):
        return pixel_count(read_file(path)) > 0
    return False


def input_files(data: DataArguments) -> list[Path]:
    """Return the local files that these settings name."""
    reader_file = data.reader and data.reader.rpartition(":")[0]
    return matching_files(
        [*data.train_dataset_path, *data.eval_dataset_path, data.chat_template, reader_file]
    )


def check_outside_runs(flag: str, path: Path) -> None:
    """Refuse a path that a run reads, replaces or deletes, whether it exists yet or not."""
    for spelled in (Path(os.path.abspath(path)), path.resolve()):
        for part in (spelled, *spelled.parents):
            run_dir = RunDir(part.parent)
            if run_dir.writes(part.name) and run_dir.has_run:
                raise ConfigError(
                    f"{flag}: {part} belongs to the run in {run_dir.path}. Choose another name."
                )
