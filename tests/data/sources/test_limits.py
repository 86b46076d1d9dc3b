"""Input beyond a stated limit is refused in little memory. Below it, work stays in proportion."""

import gzip
import json
import os
import random
import sys
from functools import partial

import pyarrow
import pyarrow.parquet
import pytest
from support import tiny
from support.rows import chat, contents, sentence, targets
from support.running import ERNIEKIT, run
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from erniekit import ConfigError, DataError, SFTReader, TextReader
from erniekit.data.index import builder
from erniekit.data.index import cache as index_cache
from erniekit.data.sources.records import MAX_RECORD_CHARS
from erniekit.data.tokenization import chat_template, encoder, vocabulary

GOOD = {"prompt": "a", "completion": "b"}
PEAK = """
import resource, sys
from erniekit.cli.main import main
code = main(sys.argv[1:])
peak = int(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
print(max(peak, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss) // 1000)
sys.exit(code)
"""


def within(megabytes, *words, exit_code):
    printed = run("-c", PEAK, *words, command=[sys.executable], exit_code=exit_code)
    assert int(printed.split()[-1]) < megabytes
    return printed


LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
DOUBLING = (
    "{% set n = namespace(x='ab') %}{% for a in range(60) %}{% set n.x = n.x ~ n.x %}{% endfor %}"
)


@pytest.mark.parametrize(
    ("start", "cause"),
    [
        (LOOPS.replace("BODY", ""), "takes longer"),
        (
            "{% macro m(n) %}{{ m(n - 1) ~ m(n - 1) if n else '' }}{% endmacro %}{{ m(60) }}",
            "takes longer",
        ),
        (LOOPS.replace("BODY", "{{ messages[0].content * 100 }}"), "writes more"),
        (LOOPS.replace("BODY", "x" * 9999), "writes more"),
        (DOUBLING, "writes more"),
        ("{{ 'x' * 10 ** 11 }}", "writes more"),
        ("{{ 'x' | center(10 ** 11) }}", "writes more"),
        ("{{ 'x'.ljust(10 ** 11) }}", "writes more"),
        ("{{ 9 ** (9 ** 9) }}", "writes more"),
    ],
)
def test_a_runaway_template_is_stopped(tmp_path, monkeypatch, start, cause):
    monkeypatch.setattr(chat_template, "MAX_SECONDS", 0.1 if cause == "takes longer" else 3)
    with pytest.raises(ConfigError, match=cause):
        SFTReader([GOOD], tiny.write_tokenizer(tmp_path, start + tiny.CHATML))


@pytest.mark.parametrize("is_nested", [False, True])
def test_parquet_rows_are_measured_before_they_are_decoded(model, tmp_path, is_nested):
    texts = pyarrow.DictionaryArray.from_arrays([0] * 256 + [1], ["x" * 17_000_000, "q"])
    if is_nested:
        messages = pyarrow.StructArray.from_arrays([["user"] * 257, texts], ["role", "content"])
        texts = pyarrow.ListArray.from_arrays(list(range(258)), messages)
    table, path = (
        pyarrow.table({"prompt": texts, "completion": ["a"] * 257}),
        tmp_path / "a.parquet",
    )
    pyarrow.parquet.write_table(
        table, path, compression="zstd", store_schema=False, dictionary_pagesize_limit=1 << 30
    )
    printed = within(500, "check", path, "--tokenizer", model, exit_code=1)
    assert "16,000,000 characters" in printed and "257 rows: 256 faults" in printed


LONG = "x" * MAX_RECORD_CHARS
OVERSIZED = {
    "string.json": lambda: json.dumps([{"prompt": LONG + '\\"]' * 400_000}, GOOD], indent=1),
    "list.json": lambda: json.dumps([{"prompt": ["x" * 999] * 34_000}, GOOD]),
    "deep.json": lambda: f"[\n{'[' * 100_000}{']' * 100_000},\n{json.dumps(GOOD)}]",
    "line.csv": lambda: f"prompt,completion\n{LONG},a\na,b\n",
    "lines.csv": lambda: 'prompt,completion\n"' + ("x" * 999 + '""\n') * 17_000 + '",a\na,b\n',
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_a_row_over_a_limit_is_one_fault_in_any_container(model, tmp_path, name):
    (tmp_path / name).write_text(OVERSIZED[name]())
    with pytest.raises(
        DataError, match=rf"1 row .*\n.*{name}:[12]: The row (is over|nests deeper)"
    ):
        SFTReader(tmp_path / name, model)
    assert contents(SFTReader(tmp_path / name, model, on_error="skip")) == contents(
        SFTReader([GOOD], model)
    )


def test_rows_in_memory_have_the_same_limits(model):
    endless = {"prompt": "q"}
    endless["completion"] = endless
    with pytest.raises(DataError, match=r":1: .*64 levels.*\n.*:2: .*16,000,000"):
        SFTReader([endless, {"prompt": [LONG[:9999]] * 99_999}, GOOD], model)


def test_an_archive_that_expands_too_far_is_refused(model, tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b"\n" * (1 << 24)) * 64)
    with pytest.raises(DataError, match="more than 300 times its size"):
        SFTReader(tmp_path / "a.jsonl.gz", model)


def test_a_file_that_is_mostly_faults_is_not_read_to_its_end(model, data, tmp_path, monkeypatch):
    monkeypatch.setattr(builder, "MAX_FAULTS", 600)
    (tmp_path / "a.jsonl").write_text("x\n" * 99_999)
    with pytest.raises(DataError, match=r"1,024 of the first 1,024 rows .*\n.*a.jsonl:1: .*JSON"):
        SFTReader(tmp_path / "a.jsonl", model, on_error="skip")
    assert len(SFTReader(data([GOOD, GOOD, {}] * 700), model, on_error="skip"))


@pytest.mark.parametrize(
    ("words", "blamed"),
    [
        (["max_steps=-1", "num_train_epochs=1e9"], "num_train_epochs: It is over the limit"),
        (
            [
                "train_dataset_path=train.jsonl,eval.jsonl",
                "train_dataset_prob=1e8,1",
                "mix_strategy=interleave_over",
            ],
            "These weights",
        ),
        (["batch_size=99999999999999999999"], "batch_size"),
        (["gradient_accumulation_steps=99999999999999999999"], "gradient_accumulation_steps"),
        (["encoding=utf-16"], "encoding: train.jsonl is not in utf-16"),
        (["columns=7"], "columns: Give pairs"),
        (["cache_dir=train.jsonl/sub"], "cache_dir: train.jsonl is a file"),
    ],
)
def test_an_error_that_a_setting_causes_names_the_setting(
    cli, config, tmp_path, monkeypatch, words, blamed
):
    monkeypatch.chdir(tmp_path)
    assert blamed in cli("prepare", config, "train_dataset_path=train.jsonl", *words, exit_code=2)


def test_sources_hold_no_descriptors(model, data):
    files = [data([chat("q", str(number))], f"{number}.jsonl") for number in range(40)]
    limited = ["bash", "-c", 'ulimit -n 32 && exec "$@"', "bash", *ERNIEKIT]
    assert run("prepare", *files, "--tokenizer", model, command=limited).count("1 kept") == 40


def test_a_large_file_is_digested_once_until_it_changes(model, data, monkeypatch):
    monkeypatch.setattr(index_cache, "REMEMBERED_FROM_BYTES", 0)
    monkeypatch.setattr("erniekit.utils.files.SETTLED_SECONDS", 0)
    digested, digest = [], index_cache.file_digest
    monkeypatch.setattr(index_cache, "file_digest", lambda f: digested.append(f) or digest(f))
    rows = data([chat("q", "cat")])
    before = contents(SFTReader(rows, model))
    assert contents(SFTReader(rows, model)) == before and len(digested) == 1
    status = rows.stat()
    rows.write_text(rows.read_text().replace("cat", "dog"))
    os.utime(rows, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert contents(SFTReader(rows, model)) != before


@pytest.mark.parametrize("as_rows", [False, True])
def test_the_turns_of_a_long_conversation_share_their_history(cli, data, tmp_path, as_rows):
    folder = tiny.write_tokenizer(tmp_path / "model", tiny.FORGETFUL)

    def long_conversation(count):
        turns = [t for n in range(count) for t in (f"the cat {n}", f"<think>{n}</think>dog {n}")]
        return [chat(*turns[: 2 * n]) for n in range(1 if as_rows else count, count + 1)]

    def positions(count):
        words = [
            data(long_conversation(count)),
            "--tokenizer",
            folder,
            "max_seq_len=65536",
            *options,
            "--json",
        ]
        return json.loads(cli("prepare", *words))["computed_tokens"]

    options = ["batch_size=1", *["train_turns=last"] * as_rows]
    assert positions(200) < 11 * positions(20)
    for limit in (500, 2000):
        read = partial(
            SFTReader,
            long_conversation(20),
            folder,
            max_seq_len=limit,
            train_turns="last" if as_rows else "all",
        )
        assert targets(read()) == targets(read(packing=False))


def trained_tokenizer(folder, text, kind):
    """Kinds whose ids depend on more than a word: a leading space, merges over spaces, digits."""
    tokenizer = Tokenizer(models.BPE(byte_fallback=False))
    if kind == "metaspace":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    elif kind == "prepend":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        tokenizer.normalizer = normalizers.Sequence(steps)
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    trainer = trainers.BpeTrainer(
        vocab_size=300, special_tokens=["<|im_end|>"], show_progress=False
    )
    tokenizer.train_from_iterator([text[:9000], text[-9000:]], trainer)
    tokenizer.save(str(tiny.write_tokenizer(folder) / "tokenizer.json"))
    return tokenizer


@pytest.mark.parametrize("kind", ["metaspace", "prepend", "bytes"])
def test_a_long_text_in_parts_has_the_ids_of_the_whole(tmp_path, monkeypatch, kind):
    for module in (encoder, vocabulary):
        monkeypatch.setattr(module, "PART_CHARS", 9000)
    generator = random.Random(0)
    text = "".join(
        sentence(generator) + generator.choice([" ", "\n\n", "  ", "."]) for _ in range(3000)
    )
    text += "".join(generator.choices("你好世界，", k=30_000))
    expected = trained_tokenizer(tmp_path, text, kind).encode(text).ids
    [batch] = TextReader([{"text": text}], tmp_path, max_seq_len=len(expected))
    assert batch["input_ids"][0].tolist() == expected


def test_a_long_text_needs_little_memory(model, tmp_path):
    (tmp_path / "a.txt").write_text("the cat sat on the red dog, 7 times.\n" * 80_000)
    within(250, "check", tmp_path / "a.txt", "--tokenizer", model, "stage=PT", exit_code=0)
