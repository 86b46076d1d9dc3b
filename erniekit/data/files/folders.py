"""The files that a path means: one file, a folder's, or a glob's."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path

from erniekit.data.files.containers import data_suffix
from erniekit.errors import ConfigError
from erniekit.files import RUN_MARK
from erniekit.messages import did_you_mean

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx", ".txt")
#: What a cache holds, and the lock file of an open workbook.
_NEVER_DATA = re.compile(
    r"(index|digest|output|skipped-rows)-[0-9a-f]{32}(\.jsonl?)?|skipped-rows\.jsonl|~\$.*"
    f"|{re.escape(RUN_MARK)}"
)
_OF_A_RUN = re.compile(
    r"settings\.yaml|reader\.json|metrics\.jsonl|checkpoint-\d+|(model|adapter)(-step-\d+)?|export"
    r"|visualdl|tensorboard|wandb|swanlab|tracking-id|last-step|defaults\.json"
    r"|export-(checkpoint-\d+|last-step|\w+-step-\d+)|report\.html|answers-(before|after)\.jsonl"
)


def files_at(given: str | os.PathLike[str]) -> tuple[list[Path], list[Path]]:
    """The files to read, in an order that is the same on every machine, and those passed over."""
    path, others = Path(given).expanduser(), []
    if path.is_file():
        return [path], []
    if path.is_dir():
        every = list(_files_under(path))
        files = [file for file in every if data_suffix(file) in _SUFFIXES]
        others = [file for file in every if data_suffix(file) not in _SUFFIXES]
        problem = f"The folder {path} holds no data file ({', '.join(_SUFFIXES)})."
        problem += (
            f" To read others, name them, as in {path}/*{others[0].suffix}." if others else ""
        )
    elif path.exists():
        files, problem = [], f"{path} is a pipe or device. Save its content to a file first."
    else:
        fixed = next((n for n, part in enumerate(path.parts) if re.search(r"[*?[]", part)), 0)
        matches = map(Path, glob.glob(str(path), recursive=True))
        files = [
            f for f in matches if not any(map(_is_ours, [f, *f.parents][: len(f.parts) - fixed]))
        ]
        neighbours = [file.name for file in path.parent.glob("*")]
        hint = did_you_mean(path.name, neighbours) or f" Relative paths start at {Path.cwd()}."
        problem = f"There is no data file {path}.{hint}"
    if broken := [file for file in files if not file.exists()]:
        raise ConfigError(f"{broken[0]} is a link that leads nowhere. Mend it or remove it.")
    files = sorted(file for file in files if file.is_file())
    if not files:
        raise ConfigError(problem)
    return files, sorted(others)


def _files_under(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Follows links, which `rglob` does not, but never around a circle as `glob` does."""
    if (real := folder.resolve()) not in above:
        for path in folder.iterdir():
            if not path.name.startswith(".") and not _is_ours(path):
                yield from _files_under(path, (*above, real)) if path.is_dir() else [path]


def _is_ours(path: Path) -> bool:
    """`output_dir` and `cache_dir` may lie among the data."""
    if _OF_A_RUN.fullmatch(path.name):
        return all((path.parent / name).exists() for name in ("settings.yaml", "reader.json"))
    return bool(_NEVER_DATA.fullmatch(path.name))
