"""The plan alone at scale: when does rank 517 of 1,024 get its first batch of 10 million samples?

The index is made up: samples of 100 to 500 tokens, behind one 40-token prefix, that all point
into the same short run of tokens. Its tables are real files, mapped as a built index's are.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
from measure import measure

from erniekit import DataArguments
from erniekit.data.batching.loader import BatchLayout, BatchLoader, Position
from erniekit.data.batching.plan import Plan
from erniekit.data.index.dataset import Dataset, IndexedSource
from erniekit.data.index.format import MANIFEST, TABLES, Index
from erniekit.data.samples.preprocessor import Preprocessor

SAMPLES = 10_000_000


def write_index(folder):
    numbers = np.arange(SAMPLES)
    sizes = np.random.default_rng(0).integers(100, 500, SAMPLES)
    columns = {
        "spans": {"start": 41, "end": sizes - 1},
        "branches": {"first_span": numbers, "length": sizes, "span_count": 1},
        "pieces": {
            **{"first_branch": numbers, "branch_count": 1, "prefix": 40},
            **{"size": sizes, "unshared_size": sizes, "trained": sizes - 41},
        },
        "samples": {"first_piece": numbers, "piece_count": 1},
    }
    np.arange(500, dtype=TABLES["tokens"]).tofile(folder / "tokens.bin")
    for name in TABLES:
        (folder / f"{name}.bin").touch()
    for name, values in columns.items():
        table = np.zeros(SAMPLES, TABLES[name])
        for column, value in values.items():
            table[column] = value
        table.tofile(folder / f"{name}.bin")
    files = {file.name: file.stat().st_size for file in folder.iterdir()}
    (folder / MANIFEST).write_text(json.dumps({"pad_id": 0, "sizes": files}))


def plan(folder):
    start = time.perf_counter()
    source = IndexedSource("made up", None, Index.open(folder, []))
    processor = SimpleNamespace(image_inputs=None, image_processor=None)
    dataset = Dataset(
        [source], Preprocessor(DataArguments(), SimpleNamespace(side_names=()), processor)
    )
    batch_layout = BatchLayout(batch_size=1, packs_per_step=1024, rank=517, world_size=1024)
    feed = BatchLoader(Plan(dataset, seed=0, split="train"), batch_layout)
    next(feed.batches(Position()))
    first = time.perf_counter() - start
    steps = feed.step_count(0)
    counted = time.perf_counter() - start
    print(json.dumps({"first_batch_seconds": first, "steps": steps, "count_seconds": counted}))


def main():
    private = [0]

    def watch(process):
        memory = process.memory_info() if process.status() != psutil.STATUS_ZOMBIE else None
        private.append(memory.rss - memory.shared if memory else 0)

    with tempfile.TemporaryDirectory() as folder:
        write_index(Path(folder))
        run = measure(sys.executable, __file__, folder, watch=watch)
    print(json.dumps(run.reply | {"private_gb": max(private) / 1e9}))


if __name__ == "__main__":
    plan(Path(sys.argv[1])) if sys.argv[1:] else main()
