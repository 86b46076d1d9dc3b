"""The cache of indices, each under a key made from content alone."""

import os
import re
from pathlib import Path

from tqdm import tqdm

from erniekit import distributed
from erniekit.data.files.sources import Source, data_suffix, source_files
from erniekit.data.index.builder import build_index
from erniekit.data.index.tables import INDEX_VERSION, Index, is_whole
from erniekit.data.samples.recipe import Recipe
from erniekit.errors import ConfigError, DataError, ErnieKitError
from erniekit.files import file_digest, json_digest, remove_folder, write_text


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


def cached_lists(cache: Path) -> list[Path]:
    return list(cache.glob(f"skipped-rows-{'[0-9a-f]' * 32}.jsonl"))


def open_index(source: Source, recipe: Recipe) -> Index:
    """Open the source's index, building it first if this node has none."""
    files = source_files(source)
    row_format = source.format or "auto"
    try:
        stamps = _stamps(files)
        content = [(file_digest(file), data_suffix(file)) for file in files]
    except OSError as error:
        raise ConfigError(f"Cannot read {error.filename}: {error.strerror}.") from None
    key = json_digest([INDEX_VERSION, content, row_format, recipe.ingredients()])
    target = cache_folder(recipe.settings.cache_dir) / f"index-{key}"

    def build(folder: Path) -> None:
        bar = tqdm(
            desc=f"Indexing {Path(source.path).name}",
            total=sum(size for size, _ in stamps),
            unit="B",
            unit_scale=True,
            leave=False,
            disable=None,
        )

        def progress(done: int) -> None:
            bar.update(done - bar.n)
            distributed.raise_if_another_rank_failed()

        with bar:
            build_index(folder, files, row_format, recipe, progress)
        if _stamps(files) != stamps:
            raise DataError(f"{source.path} changed while it was read. Run again once it is whole.")

    try:
        if target.exists() and not is_whole(target):
            remove_folder(target)
        distributed.build_once(target, build)
        return Index.open(target, files)
    except OSError as error:
        raise ErnieKitError(
            f"Cannot write the index of {source.path} in {target.parent}: {error.strerror}. "
            "Free some space, or set cache_dir to a folder that you can write to."
        ) from None


def _stamps(files: list[Path]) -> list[tuple[int, int]]:
    return [(status.st_size, status.st_mtime_ns) for status in map(os.stat, files)]
