"""Files as people save them give the clean file's samples, or a message with the line."""

import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest
from support.rows import chat, contents, trained_texts

from erniekit import ConfigError, DataError, SFTReader, TextReader
from erniekit.data.sources.records import MAX_RECORD_CHARS

PAIRS = [("007", "1e5"), ('two\nlines, "quoted"', "null"), ("é\u2028你", "NA; x")]
ROWS = [{"prompt": prompt, "completion": completion} for prompt, completion in PAIRS]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)


def table(separator=",", header=("prompt", "completion")):
    quoted = [['"' + cell.replace('"', '""') + '"' for cell in pair] for pair in PAIRS]
    return "\n".join(separator.join(cells) for cells in [header, *quoted])


VARIANTS = {
    "no-last-newline.jsonl": LINES.encode(),
    "windows.jsonl": ("\n" + LINES.replace("\n", "\n\n \n"))
    .replace("\n", "\r\n")
    .encode("utf-8-sig"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "lines.json": LINES.encode(),
    "array.jsonl": json.dumps(ROWS, indent=2).encode(),
    "one-line.json": json.dumps(ROWS).encode(),
    "indented-objects.json": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
    "zipped.csv.gz": gzip.compress(table().encode()),
    "excel.csv": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "semicolons.csv": ("sep=;\n" + table(";") + "\n;\n;\n").encode(),
    "title.CSV": ("Our data, May\n,\n" + table(",", (" Prompt", "COMPLETION "))).encode(),
    "known-title.csv": ("Messages\n" + table()).encode(),
    "typed.csv": table(", ").encode(),
    "commas.jsonl": LINES.replace("\n", ",\n").encode(),
    "unicode.tsv": table("\t").encode("utf-16"),
    "unicode.txt": table("\t").encode("utf-16"),
}


@pytest.fixture
def read(model):
    return lambda path, **options: contents(SFTReader(path, model, max_seq_len=128, **options))


@pytest.mark.parametrize("name", VARIANTS)
def test_variants_equal_the_clean_file(read, data, tmp_path, name):
    (tmp_path / name).write_bytes(VARIANTS[name])
    assert read(tmp_path / name) == read(data(ROWS))


def test_cells_stay_text(model, tokenizer, tmp_path):
    (tmp_path / "a.csv").write_text(table())
    answers = trained_texts(
        SFTReader(tmp_path / "a.csv", model, packing=False, shuffle=False), tokenizer
    )
    assert answers == [f"{answer}<|im_end|>" for _, answer in PAIRS]


def test_parquet_files_folders_and_globs_are_read(read, data, tmp_path):
    (tmp_path / "parts").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(ROWS[:2]), tmp_path / "parts/a.parquet")
    data(ROWS[2:], "parts/b.jsonl")
    assert read(tmp_path / "parts") == read(f"{tmp_path}/parts/*") == read(data(ROWS))
    (tmp_path / "parts/README.md").write_text("Not data.")
    assert read(tmp_path / "parts") == read(data(ROWS))


def test_links_in_a_folder_are_followed(read, data, tmp_path):
    for name in ("parts", "elsewhere"):
        (tmp_path / name).mkdir()
    data(ROWS[:1], "parts/a.jsonl")
    data(ROWS[1:], "elsewhere/b.jsonl")
    (tmp_path / "parts/more").symlink_to("../elsewhere")
    (tmp_path / "elsewhere/back").symlink_to("../parts")
    assert read(tmp_path / "parts") == read(data(ROWS))
    (tmp_path / "parts/gone.jsonl").symlink_to("nowhere")
    with pytest.raises(ConfigError, match="gone.jsonl is a link"):
        read(tmp_path / "parts")


def test_a_row_that_looks_like_a_header_stays_a_row(model, data, tmp_path):
    texts = ["one", "Media: images; text; audio", "two"]
    (tmp_path / "a.csv").write_text("\n".join(["text", *texts]))
    rows = data([{"text": text} for text in texts])
    assert contents(TextReader(tmp_path / "a.csv", model)) == contents(TextReader(rows, model))


def test_an_encoding_is_set_not_guessed(read, data, tmp_path):
    (tmp_path / "a.csv").write_bytes("问,答\n你好,再见\n".encode("gb18030"))
    columns = {"prompt": "问", "completion": "答"}
    with pytest.raises(DataError, match=r"a\.csv:2: .*encoding=gb18030"):
        read(tmp_path / "a.csv", columns=columns)
    clean = read(data([chat("你好", "再见")]))
    assert read(tmp_path / "a.csv", columns=columns, encoding="gb18030") == clean


def test_a_long_array_streams_with_its_lines(read, tmp_path):
    rows = [{"prompt": "x" * 90, "completion": str(n)} for n in range(1500)] + [{"prompt": "a"}]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    with pytest.raises(DataError, match=rf"1 row cannot be used:\n.*a\.json:{2 + 4 * 1500}: "):
        read(tmp_path / "a.json")


GOOD = '{"prompt": "a", "completion": "b"}'
FAULTS = {
    "syntax.jsonl": (f"\n{GOOD}\r\n\r\n{{'prompt': 1}}\n", ":4: .*not valid JSON"),
    "surrogate.jsonl": (GOOD + '\n{"prompt": "\\ud83d", "completion": "b"}', ":2: .*surrogate"),
    "deep.jsonl": (GOOD + '\n{"x": ' + "[" * 100 + "]" * 100 + "}", ":2: .*64 levels"),
    "deeper.jsonl": (GOOD + '\n{"x": ' + "[" * 100_000, ":2: .*64 levels"),
    "scalar.jsonl": (GOOD + "\n5", ":2: .*Give an object"),
    "broken.json": (f"[\n{GOOD},\n{{oops}}\n]", ":3: The JSON breaks off"),
    "cut.json": (f"[\n{GOOD},\n", ":3: .*cut short"),
    "blank.csv": ('prompt,completion\n"a\nb",c\nd,\n', ":4: An answer is empty"),
    "extra.csv": ("prompt,completion\na,b,c\n", ":2: .*3 cells"),
    "quote.csv": ('prompt,completion\na,"b\nc,d\n', ":2: A quoted cell"),
    "twice.csv": ("prompt,completion,Prompt\na,b,c\n", ":1: 2 columns"),
    "names.csv": ("ask,reply\na,b\n", ":2: .*'ask', 'reply'.*columns="),
    "lone.tsv": ("question\nWhy?\nMe, 12\n", ":2: .*'question'"),
    "book.xlsx": ("PK\x03\x04", " is an archive, but no readable"),
    "empty.jsonl": ("\n", " is empty"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_faults_name_the_file_and_line(read, tmp_path, name):
    content, message = FAULTS[name]
    (tmp_path / name).write_bytes(content.encode())
    with pytest.raises(DataError, match=name + message):
        read(tmp_path / name)


def test_a_huge_row_is_refused_and_the_next_is_read(read, data, tmp_path):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "{"x" * MAX_RECORD_CHARS}"}}\n{GOOD}')
    with pytest.raises(DataError, match=r"1 row .*\n.*a\.jsonl:1: .*16,000,000 characters"):
        read(tmp_path / "a.jsonl")
    assert read(tmp_path / "a.jsonl", on_error="skip") == read(data([chat("a", "b")]))


def test_a_cut_archive_is_never_skipped(read, tmp_path):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress((LINES + "\n").encode() * 50)[:-20])
    with pytest.raises(DataError, match="cut short"):
        read(tmp_path / "a.jsonl.gz", on_error="skip")


def test_a_text_file_is_one_document(model, data, tmp_path):
    (tmp_path / "a.txt").write_text("one\n\ntwo")
    rows = data([{"text": "one\n\ntwo"}])
    assert contents(TextReader(tmp_path / "a.txt", model)) == contents(TextReader(rows, model))


def test_a_wrong_path_suggests_its_neighbour(read, data, tmp_path):
    data(ROWS, "train.jsonl")
    with pytest.raises(ConfigError, match="Did you mean 'train.jsonl'"):
        read(tmp_path / "trian.jsonl")


def test_a_file_that_is_named_like_a_note_of_the_cache_is_read(model, data, tmp_path):
    (tmp_path / "news").mkdir()
    data([chat("q", "read")], "news/digest.jsonl")
    data([chat("q", "ours")], f"news/digest-{'0' * 32}.json")
    assert len(SFTReader(tmp_path / "news", model)._loader.dataset.sources[0]) == 1
