"""`erniekit cache`: what the cache of indices holds, and clearing it."""

import argparse

from erniekit.cli import options as shared
from erniekit.config import load_config
from erniekit.data.index.cache import cached_images, cached_indices, cached_notes
from erniekit.data.index.format import MANIFEST, is_whole
from erniekit.distributed import remove_abandoned_builds
from erniekit.errors import ConfigError
from erniekit.utils.files import cache_folder, read_json, remove_folder
from erniekit.utils.text import counted, printable, some_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_config(parser, " that sets cache_dir")
    parser.add_argument(
        "--clear", action="store_true", help="delete them; they are rebuilt on need"
    )


def run(options: argparse.Namespace) -> None:
    file, others, overrides = shared.sorted_words(options)
    if others:
        raise ConfigError(f"'{others[0]}' is not understood. Use --clear, or cache_dir=DIR.")
    config = load_config(file, [("model_name_or_path", "unused"), *overrides])
    cache = cache_folder(config.data.cache_dir)
    indices, total = cached_indices(cache), 0
    for index in indices:
        size = sum(path.stat().st_size for path in index.iterdir())
        total += size
        if options.clear:
            remove_folder(index)
        elif is_whole(index):
            manifest = read_json(index / MANIFEST)
            print(
                printable(
                    f"{size / 1e6:9,.1f} MB  {some_of(manifest['files'], 3)}: "
                    f"{counted(manifest['samples'], 'sample')} for {manifest['tokenizer']}, "
                    f"max_seq_len {manifest['ingredients']['max_seq_len']}"
                )
            )
    images = cached_images(cache)
    total += sum(path.stat().st_size for path in images)
    if options.clear:
        remove_abandoned_builds(cache)
        for path in (*cached_notes(cache), *images):
            path.unlink(missing_ok=True)
    amount = f"{len(indices)} {'index' if len(indices) == 1 else 'indices'}"
    amount += f" and {counted(len(images), 'image')}" * bool(images) + f", {total / 1e6:,.1f} MB"
    print(f"Removed {amount} from {cache}." if options.clear else f"{cache} holds {amount}.")
