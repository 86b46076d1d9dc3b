"""The cache of indices, each under a key made from content alone."""

import os
import re
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from tqdm import tqdm

from erniekit import distributed
from erniekit.data.files.origins import Found
from erniekit.data.index.builder import build_index
from erniekit.data.index.tables import INDEX_VERSION, Index, is_whole
from erniekit.data.samples.recipe import Recipe
from erniekit.errors import ConfigError, DataError, ErnieKitError
from erniekit.files import (
    file_digest,
    json_digest,
    read_json,
    remove_folder,
    write_json,
    write_text,
)

REMEMBERED_FROM_BYTES = 256 << 20
SETTLED_SECONDS = 3


def cache_folder(setting: str | None) -> Path:
    default = Path(os.getenv("XDG_CACHE_HOME") or "~/.cache") / "erniekit"
    return Path(setting or os.getenv("ERNIEKIT_CACHE") or default).expanduser()


def cached_indices(cache: Path) -> list[Path]:
    """The folders that are ours. A user may keep other things beside them."""
    return sorted(
        path for path in cache.glob("*") if re.fullmatch(r"index-[0-9a-f]{32}", path.name)
    )


def cache_list(cache: Path, skipped_rows: str) -> Path:
    """Keep a list of skipped rows that has no folder of its own."""
    path = cache / f"skipped-rows-{json_digest(skipped_rows)}.jsonl"
    write_text(path, skipped_rows)
    return path


def cached_notes(cache: Path) -> list[Path]:
    """The files that are ours: lists of skipped rows, and digests of large files."""
    pattern = r"skipped-rows-[0-9a-f]{32}\.jsonl|digest-[0-9a-f]{32}\.json"
    return [path for path in cache.glob("*") if re.fullmatch(pattern, path.name)]


def open_index(found: Found, row_format: str, recipe: Recipe) -> Index:
    """Open the source's index, building it first if this node has none."""
    cache, origins = cache_folder(recipe.settings.cache_dir), found.origins
    if blocker := next((path for path in (cache, *cache.parents) if path.is_file()), None):
        raise ConfigError(f"cache_dir: {blocker} is a file. Name a folder.")
    try:
        stamps = [origin.stamp() for origin in origins]
        content = [origin.identity(partial(_digest, cache)) for origin in origins]
    except OSError as error:
        raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.") from None
    key = json_digest([INDEX_VERSION, content, row_format, recipe.ingredients()])
    target = cache / f"index-{key}"

    def build(folder: Path) -> None:
        bar = tqdm(
            desc=f"Indexing {Path(found.name).name}",
            total=sum(origin.size for origin in origins),
            unit="B",
            unit_scale=True,
            leave=False,
            disable=None,
        )

        def progress(done: int) -> None:
            bar.update(done - bar.n)
            distributed.raise_if_another_rank_failed()

        with bar:
            build_index(folder, origins, row_format, recipe, progress)
        if [origin.stamp() for origin in origins] != stamps:
            raise DataError(f"{found.name} changed while it was read. Run again once it is whole.")

    try:
        if target.exists() and not is_whole(target):
            remove_folder(target)
        distributed.build_once(target, build)
        return Index.open(target, [origin.name for origin in origins])
    except OSError as error:
        raise ErnieKitError(
            f"Cannot write the index of {found.name} in {cache}: {error.strerror}. "
            "Free some space, or set cache_dir to a folder that you can write to."
        ) from None


def _digest(cache: Path, file: Path) -> str:
    """A large file is read once, so that a run on it starts as soon as one on a small file."""
    status = file.stat()
    # No write leaves the change time as it was, unless it falls into the same tick of the clock.
    if status.st_size < REMEMBERED_FROM_BYTES or time.time() - status.st_ctime < SETTLED_SECONDS:
        return file_digest(file)
    stamp = [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    note = cache / f"digest-{json_digest(str(file.resolve()))}.json"
    with suppress(OSError, ValueError, KeyError):
        if (known := read_json(note))["stamp"] == stamp:
            return known["digest"]
    digest = file_digest(file)
    with suppress(OSError):
        cache.mkdir(parents=True, exist_ok=True)
        write_json(note, {"stamp": stamp, "digest": digest})
    return digest
