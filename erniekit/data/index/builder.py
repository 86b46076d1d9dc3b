"""Building an index: records stream through worker processes into the tables."""

import gc
import json
import math
import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import xxhash

from erniekit.data.files.origins import Origin
from erniekit.data.files.record import Record, Remark
from erniekit.data.index import opened_files
from erniekit.data.index.chunks import Chunk, process
from erniekit.data.index.findings import Findings
from erniekit.data.index.tables import INDEX_VERSION, MANIFEST, REJECTS, TABLES, WATCHED
from erniekit.data.pictures.stamps import OPENS
from erniekit.data.samples.recipe import Recipe
from erniekit.data.text.stand_in import StandInDisagrees
from erniekit.errors import ErnieKitError
from erniekit.files import write_json
from erniekit.processes import exit_with, usable_cores

#: Below this, starting workers takes longer than the work.
PARALLEL_FROM_BYTES = 1 << 20
_MAX_WORKERS = 16
_CHUNK_RECORDS = 512
_CHUNK_CHARS = 1 << 20
_COLLECTED_AFTER = 50_000  # Objects: more than a chunk's, which are freed without the collector.
_OFFSET_COLUMNS = {
    "first_token": "tokens",
    "first_span": "spans",
    "first_branch": "branches",
    "first_piece": "pieces",
    "first_byte": "paths",
}

#: Told how many bytes of the source have been read.
Progress = Callable[[int], None]
_Task = tuple[list[Record | Remark], int, str, Path]
_worker_recipe: Recipe


def build_index(
    folder: Path,
    origins: list[Origin],
    files_digest: str,
    row_format: str,
    recipe: Recipe,
    progress: Progress,
) -> None:
    encoder = recipe.maker.encoder  # A wrong tokenizer or template fails here, not in a worker.
    encoder.encode("Loads the vocabulary before the workers are forked.")

    def build(stand_in: bool) -> None:
        opened_files.begin_index()
        tasks = _tasks(origins, row_format, recipe, progress)
        if sum(origin.size for origin in origins) < PARALLEL_FROM_BYTES:
            chunks = ((task[1], process(recipe, *task)) for task in tasks)
        else:
            chunks = _in_workers(tasks, recipe, stand_in)
        try:
            with closing(chunks):
                _write(folder, [origin.name for origin in origins], files_digest, recipe, chunks)
        finally:
            if gallery := recipe.maker.gallery:  # The next index must list its own files.
                gallery.finder.forget()

    try:
        build(stand_in=True)
    except StandInDisagrees:
        build(stand_in=False)


def _tasks(
    origins: list[Origin], row_format: str, recipe: Recipe, progress: Progress
) -> Iterator[_Task]:
    bytes_before, limit = 0, recipe.settings.max_samples
    rows_left = limit or math.inf
    for number, origin in enumerate(origins):
        records: list[Record | Remark] = []
        chars = 0
        for record in origin.records(recipe.reading):
            if isinstance(record, Record) and not record.repeats_header:
                if not rows_left:
                    rest = f"max_samples is {limit:,}, so this row and those after it are not read."
                    yield [*records, Remark(record.line, rest)], number, row_format, origin.folder
                    return
                rows_left -= 1
            records.append(record)
            if isinstance(record, Record):
                chars += len(record.json_text or "") or _size(record.value)
            if len(records) == _CHUNK_RECORDS or chars > _CHUNK_CHARS:
                yield records, number, row_format, origin.folder
                records, chars = [], 0
                progress(bytes_before + origin.bytes_read())
        yield records, number, row_format, origin.folder
        bytes_before += origin.size
        progress(bytes_before)


def _size(value: Any) -> int:
    """In characters, roughly."""
    cells = value.values() if isinstance(value, dict) else [value]
    return sum(len(cell if isinstance(cell, str) else str(cell)) for cell in cells)


def _in_workers(
    tasks: Iterator[_Task], recipe: Recipe, stand_in: bool
) -> Generator[tuple[int, Chunk], None, None]:
    """Process tasks in order, with few enough in flight that memory stays flat."""
    workers = min(usable_cores(), _MAX_WORKERS)
    # Forking needs no import guard in the user's script, and no pickling of their reader.
    pool = ProcessPoolExecutor(
        workers, multiprocessing.get_context("fork"), _start_worker, (recipe, stand_in, os.getpid())
    )
    pending: deque[tuple[int, Future[Chunk]]] = deque()
    try:
        for task in tasks:
            pending.append((task[1], pool.submit(_process, task)))
            if len(pending) > 3 * workers:
                file_number, result = pending.popleft()
                yield file_number, result.result()
        for file_number, result in pending:
            yield file_number, result.result()
    except BrokenProcessPool:
        raise ErnieKitError("An indexing process was killed. Is memory short? Run again.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(recipe: Recipe, stand_in: bool, parent: int) -> None:
    global _worker_recipe
    _worker_recipe = recipe
    exit_with(parent)
    gc.freeze()  # Or each collection would walk, and so copy, all of the parent's objects.
    gc.set_threshold(_COLLECTED_AFTER)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.update(RAYON_NUM_THREADS="1", FASTOKENS_BPE_THREADS="1")
    if stand_in:
        recipe.maker.encoder.use_stand_in()


def _process(task: _Task) -> Chunk:
    return process(_worker_recipe, *task)


def _write(
    folder: Path,
    files: list[str],
    files_digest: str,
    recipe: Recipe,
    chunks: Iterator[tuple[int, Chunk]],
) -> None:
    lengths = dict.fromkeys(TABLES, 0)
    digests = {name: xxhash.xxh3_128() for name in ("tokens", "spans", "branches")}
    findings, largest_id = Findings(files), 0
    short_names = [Path(file).name for file in files]
    with ExitStack() as stack:
        outputs = {
            name: stack.enter_context((folder / f"{name}.bin").open("wb")) for name in TABLES
        }
        rejects = stack.enter_context((folder / REJECTS).open("w", encoding="utf-8"))
        watched = stack.enter_context((folder / WATCHED).open("w", encoding="utf-8"))
        for file_number, chunk in chunks:
            watched.writelines(json.dumps(entry) + "\n" for entry in chunk.watched)
            for name, table in chunk.tables.items():
                for column in _OFFSET_COLUMNS.keys() & set(table.dtype.names or ()):
                    table[column] += lengths[_OFFSET_COLUMNS[column]]
                outputs[name].write(content := table.tobytes())
                if name in digests:
                    digests[name].update(content)
            for name, table in chunk.tables.items():
                lengths[name] += len(table)
            for line, reason, message in chunk.rejects:
                place = {"file": short_names[file_number], "file_number": file_number, "line": line}
                rejects.write(json.dumps(place | {"reason": reason, "message": message}) + "\n")
            findings.add(chunk, file_number)
            tokens = chunk.tables["tokens"]
            is_text = tokens < OPENS if len(chunk.tables["pictures"]) else True
            largest_id = int(tokens.max(initial=largest_id, where=is_text))

    tokenizer = recipe.maker.tokenizer
    pad_id = tokenizer.named_id("pad_token")
    manifest = {
        "format_version": INDEX_VERSION,
        "files": short_names,
        "files_digest": files_digest,
        "tokenizer": tokenizer.name,
        "ingredients": recipe.ingredients(),
        "content_digest": xxhash.xxh3_128_hexdigest(b"".join(d.digest() for d in digests.values())),
        "samples": lengths["samples"],
        **findings.described(),
        "largest_id": largest_id,
        "pad_id": tokenizer.stop_ids[0] if pad_id is None else pad_id,
        "sizes": {path.name: path.stat().st_size for path in sorted(folder.iterdir())},
    }
    write_json(folder / MANIFEST, manifest)
