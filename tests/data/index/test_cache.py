"""The index is built once, whole, and for exactly the inputs that decide it."""

import shutil
import sys

import psutil
import pytest
from support import tiny
from support.rows import chat, contents, random_chats
from support.running import ERNIEKIT, finish, run, start, wait_for

from erniekit import SFTReader

READER = """
import os, time
from erniekit import SFTReader

class Mine(SFTReader):
    @classmethod
    def parse(cls, record):
        if record["n"] == 0:
            with open(os.environ["BUILDS"], "a") as log:
                print("build", file=log)
            time.sleep(float(os.getenv("SECONDS_TO_BUILD", 0)))
        return {"prompt": "x" * 200, "completion": "one"}
"""
NO_LOCKS = """
import errno, fcntl, sys
def refuse(*_):
    raise OSError(errno.ENOLCK, "No locks available")
fcntl.flock = refuse
from erniekit.cli.main import main
sys.exit(main(sys.argv[1:]))
"""


def entries(cache):
    return sorted(path.name for path in cache.iterdir())


@pytest.fixture
def prepare(tmp_path, model, data, monkeypatch):
    (tmp_path / "mine.py").write_text(READER)
    monkeypatch.setenv("BUILDS", str(tmp_path / "builds"))
    rows = data({"n": n} for n in range(50))
    return ["prepare", rows, "--tokenizer", model, f"reader={tmp_path}/mine.py:Mine"]


def test_only_what_changes_samples_causes_a_rebuild(model, data, cache, tmp_path):
    rows = data([chat("q", "cat")])
    SFTReader(rows, model)
    moved = shutil.copy(rows, tmp_path / "moved.jsonl")
    SFTReader(moved, shutil.copytree(model, tmp_path / "copy"), seed=3, world_size=2, packing=False)
    assert len(entries(cache)) == 1

    rows.write_text(rows.read_text().replace("cat", "dog"))
    SFTReader(rows, model)
    SFTReader(rows, model, chat_template="chatml")
    SFTReader(rows, tiny.write_tokenizer(tmp_path / "other", specials=["<new>"]))
    SFTReader(rows, model, train_turns="last")
    assert len(entries(cache)) == 5
    assert sorted(path.name for path in tmp_path.glob("*.*")) == ["moved.jsonl", rows.name]


def test_editing_a_parser_rebuilds(cli, prepare, tmp_path):
    assert "⟦one<|im_end|>⟧" in cli("preview", *prepare[1:])
    cli(*prepare)
    (tmp_path / "mine.py").write_text(READER.replace('"one"', '"two"'))
    assert "⟦two<|im_end|>⟧" in cli("preview", *prepare[1:])
    assert (tmp_path / "builds").read_text().count("build") == 2


@pytest.mark.parametrize("locks", [True, False])
@pytest.mark.slow
def test_eight_processes_make_one_index(prepare, cache, tmp_path, locks):
    command = ERNIEKIT if locks else [sys.executable, "-c", NO_LOCKS]
    environment = {"PADDLE_LOCAL_RANK": "0", "SECONDS_TO_BUILD": "1.5"}
    outputs = map(finish, [start(*prepare, command=command, **environment) for _ in range(8)])
    assert len(set(outputs)) == 1
    assert len(entries(cache)) == 1
    assert ((tmp_path / "builds").read_text().count("build") == 1) == locks


def test_a_killed_builder_leaves_no_litter_and_no_workers(prepare, cache, tmp_path, data):
    prepare[1] = data({"n": n, "padding": "x" * 2000} for n in range(600))
    builder = start(*prepare, SECONDS_TO_BUILD="60")
    wait_for((tmp_path / "builds").exists, builder)
    workers = psutil.Process(builder.pid).children()
    builder.kill()
    builder.communicate(timeout=30)  # The pipe closes only when the workers are gone too.
    assert workers and not list(cache.glob("index-*"))
    assert "600 kept" in run(*prepare)
    assert len(entries(cache)) == 1


def test_a_full_disk_leaves_no_partial_index(prepare, cache):
    limited = ["bash", "-c", 'ulimit -f 8 && exec "$@"', "bash", *ERNIEKIT]
    assert "Cannot write the index" in run(*prepare, command=limited, exit_code=1)
    assert entries(cache) == []
    assert "50 kept" in run(*prepare)


def test_a_damaged_index_is_rebuilt(model, data, cache):
    rows = data(random_chats(5))
    expected = contents(SFTReader(rows, model))
    [tokens] = cache.glob("*/tokens.bin")
    tokens.write_bytes(tokens.read_bytes()[:40])
    assert contents(SFTReader(rows, model)) == expected


def test_the_index_is_mapped_shared(model, data, cache):
    reader = SFTReader(data(random_chats(5)), model)
    [mapping] = [
        m
        for m in psutil.Process().memory_maps(False)
        if str(cache) in m.path and "tokens" in m.path
    ]
    assert mapping.perms == "r--s" and len(reader) == 1


def test_the_cache_can_be_listed_and_cleared(cli, prepare, cache):
    cli(*prepare)
    (cache / "my-notes").mkdir()
    theirs = [cache / f"index-{'a' * 32}/vectors.faiss", cache / "pictures" / ("b" * 32)]
    for file in theirs:
        file.parent.mkdir()
        file.write_text("Mine.")
    assert "rows0.jsonl: 50 samples" in cli("cache")
    assert "Removed 1 index" in cli("cache", "--clear")
    assert entries(cache) == [f"index-{'a' * 32}", "my-notes", "pictures"]
    assert all(file.exists() for file in theirs)


LOOKING_UP = """
import functools, pathlib
from erniekit import SFTReader

@functools.cache
def answer():
    return pathlib.Path(__file__).with_name("answer.txt").read_text()

class Mine(SFTReader):
    @classmethod
    def parse(cls, record):
        return {"prompt": "q", "completion": answer()}
"""


def test_editing_a_file_that_parse_opens_rebuilds(prepare, cache, tmp_path):
    (tmp_path / "mine.py").write_text(LOOKING_UP)
    for answer in ("one", "one", "two"):
        (tmp_path / "answer.txt").write_text(answer)
        assert f"⟦{answer}<|im_end|>⟧" in run("preview", *prepare[1:])
    assert len(entries(cache)) == 2
