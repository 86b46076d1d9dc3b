"""JSONL to packs from a cold cache, beside TRL: python benchmarks/prepare.py CHATS.jsonl"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile

import psutil
import tokenizers
from measure import ERNIEKIT, MODEL, TRL, measure

from erniekit import DataArguments, SFTReader, Source
from erniekit.data.batching.batch import branch_arrays
from erniekit.data.index.dataset import Dataset
from erniekit.readers.base import build_preprocessor

WARM_READER = """
import json, sys, time
from erniekit import SFTReader
from erniekit.device import import_paddle
import_paddle()
start = time.perf_counter()
reader = SFTReader(sys.argv[1], sys.argv[2], cache_dir=sys.argv[3])
batches = iter(reader)
next(batches)
first = time.perf_counter()
count = sum(1 for _ in zip(range(5000), batches))
speed = count * 2048 / (time.perf_counter() - first)
print(json.dumps({"first_batch_seconds": first - start, "reader_tokens_per_second": speed}))
"""


def ours(data, cache):
    """The whole command is timed, with Python's start and the planning of an epoch."""
    private = [0]

    def watch(process):
        with contextlib.suppress(psutil.Error):
            family = [member.memory_info() for member in (process, *process.children())]
            private.append(sum(memory.rss - memory.shared for memory in family))

    command = ["prepare", data, "--tokenizer", MODEL, f"cache_dir={cache}", "--json"]
    run = measure(*ERNIEKIT, *command, watch=watch)
    return {
        "rows_per_second": run.reply["sources"][0]["rows"] / run.seconds,
        "pack_fill": run.reply["pack_fill"],
        "private_gb": max(private) / 1e9,
    }


def rows_with_other_ids(data, cache):
    """Compare the index with `tokenizers` on each row's whole text."""
    preprocessor = build_preprocessor(SFTReader, MODEL, DataArguments(cache_dir=cache))
    index = Dataset.open([Source(data)], preprocessor, "train").sources[0].index
    reference = tokenizers.Tokenizer.from_file(
        str(preprocessor.processor.tokenizer.folder / "tokenizer.json")
    )
    with open(data, encoding="utf-8") as file:
        lines = file.readlines()
    different = 0
    for start in range(0, len(index.samples), 2000):
        samples = index.samples[start : start + 2000]
        chats = (json.loads(lines[line - 1])["messages"] for line in samples["line"])
        texts = [preprocessor.processor.template.render(chat, [], prompt=False) for chat in chats]
        for sample, expected in zip(samples, reference.encode_batch_fast(texts)):
            piece = index.pieces[sample["first_piece"] + sample["piece_count"] - 1]
            tokens, _ = branch_arrays(index, index.branches[piece["first_branch"]])
            different += tokens.tolist() != expected.ids[: len(tokens)]
    return different


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--alone", action="store_true", help="no TRL and no id check: for scale")
    options = parser.parse_args()
    runs = []
    for number in range(options.rounds):
        with tempfile.TemporaryDirectory() as cache:
            run = ours(options.data, cache)
            run |= measure(sys.executable, "-c", WARM_READER, options.data, MODEL, cache).reply
            if not options.alone:
                if number == 0:
                    print("rows with other ids:", rows_with_other_ids(options.data, cache))
                peer = measure(*TRL, "prepare", options.data, "--model", MODEL)
                run["trl_rows_per_second"] = peer.reply["rows_per_second"]
        print(json.dumps(run), flush=True)
        runs.append(run)
    medians = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
    if not options.alone:
        medians["times_trl"] = medians["rows_per_second"] / medians["trl_rows_per_second"]
    print("medians:", json.dumps(medians, indent=2))


if __name__ == "__main__":
    main()
