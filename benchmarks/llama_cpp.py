"""`erniekit predict` beside llama.cpp's server, both greedy and with weights of one width.

python benchmarks/llama_cpp.py math.jsonl tutor.jsonl --llama-cpp FOLDER

FOLDER is llama.cpp's source, built in FOLDER/build with GGML_NATIVE=ON.
"""

import argparse
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import ml_dtypes  # noqa: F401  (NumPy then knows bfloat16.)
import psutil
import requests
from huggingface_hub import snapshot_download
from measure import MODEL, PEER_PYTHON, alternate, head_of, measure, predicted
from safetensors.numpy import load_file, save_file

#: Bits of a weight -> our `compute_type`, and llama.cpp's fastest types for many rows and for one.
WIDTHS = {32: ("fp32", "f32", "f32"), 16: ("fp32", "f16", "bf16"), 8: ("wint8", "q8_0", "q8_0")}
#: Its slots, and its other settings. These were the fastest of those tried.
FOR_MANY = {8: ["--flash-attn", "on"], 32: ["--flash-attn", "on", "--kv-unified"]}
FOR_ONE = {1: ["--flash-attn", "on"]}


def float32_copy(model, folder):
    """Weights that are stored in bfloat16 stay so in memory. A merged adapter's are float32."""
    copy = Path(shutil.copytree(model, folder / "float32"))
    weights = load_file(copy / "model.safetensors")
    save_file(
        {name: w.astype("float32") for name, w in weights.items()}, copy / "model.safetensors"
    )
    return copy


@contextlib.contextmanager
def serving(source, gguf, slots, settings):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [source / "build/bin/llama-server", "--model", gguf, "--port", port, *settings]
    command += "--threads", len(os.sched_getaffinity(0)), "--parallel", slots
    command += "--ctx-size", 640 * slots, "--host", "127.0.0.1"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), **quiet) as server:
        try:
            address = f"http://127.0.0.1:{port}"
            while not is_ready(address):
                if server.poll() is not None:
                    sys.exit(f"{command} failed.")
                time.sleep(0.2)
            yield address, psutil.Process(server.pid)
        finally:
            server.terminate()


def local_session():
    session = requests.Session()
    session.trust_env = False  # No proxy.
    return session


def is_ready(address):
    with contextlib.suppress(requests.ConnectionError):
        return local_session().get(f"{address}/health").ok
    return False


def their_answers(source, gguf, data, new_tokens, slots):
    def ask(address, line):
        request = {"messages": json.loads(line)["messages"][:-1], "temperature": 0}
        request["max_tokens"] = new_tokens
        reply = local_session().post(f"{address}/v1/chat/completions", json=request).json()
        return reply["choices"][0]["message"]["content"]

    lines = data.read_bytes().splitlines()
    with serving(source, gguf, slots, (FOR_MANY | FOR_ONE)[slots]) as (address, server):
        start = time.perf_counter()
        with ThreadPoolExecutor(len(lines)) as clients:
            answers = list(clients.map(partial(ask, address), lines))
        return answers, len(lines) / (time.perf_counter() - start), server.memory_info().rss / 1e9


def compare(name, model, compute_type, gguf, data, options):
    rows, answers = len(data.read_bytes().splitlines()), {}

    def ours():
        answers["ours"], *figures = predicted(model, data, options.max_new_tokens, compute_type)
        return figures

    def theirs(slots):
        given = options.llama_cpp, gguf, data, options.max_new_tokens, slots
        answers["theirs"], *figures = their_answers(*given)
        return figures

    counts = FOR_MANY if rows > 1 else FOR_ONE
    ways = {f"llama.cpp, {slots} slots": partial(theirs, slots) for slots in counts}
    alternate(name, ours, ways, options.rounds)
    same = sum(a.strip() == b.strip() for a, b in zip(*answers.values()))
    print(f"{same} of {rows} answers are equal", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--llama-cpp", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=3, help="runs of its fastest way")
    parser.add_argument("--bits", type=int, nargs="+", choices=WIDTHS, default=list(WIDTHS))
    parser.add_argument("--max-new-tokens", type=int, default=64)
    options = parser.parse_args()
    base = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    jobs = [*((file, 32) for file in options.files), (options.files[0], 1)]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for bits in options.bits:
            compute_type, for_many, for_one = WIDTHS[bits]
            model = float32_copy(base, folder) if bits == 32 else base
            for file, rows in jobs:
                kind = for_many if rows > 1 else for_one
                if not (gguf := folder / f"{kind}.gguf").exists():
                    converter = options.llama_cpp / "convert_hf_to_gguf.py"
                    measure(PEER_PYTHON, converter, base, "--outtype", kind, "--outfile", gguf)
                name = f"{rows} of {file.stem} in {bits} bits"
                compare(name, model, compute_type, gguf, head_of(file, rows, folder), options)


if __name__ == "__main__":
    main()
