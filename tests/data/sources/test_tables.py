"""Finding a table's header without losing a row, and workbooks."""

import datetime
import json
import re
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from support.containers import write_workbook
from support.rows import chat, contents, trained_texts

from erniekit import DataError, SFTReader, TextReader

HEADER = ["prompt", "completion"]


class ByPosition(SFTReader):
    @classmethod
    def parse(cls, record):
        return dict(zip(HEADER, record.values()))


@pytest.fixture
def table(tmp_path):
    def write(text):
        (tmp_path / "a.csv").write_text(text.replace(" / ", "\n") + "\n")
        return tmp_path / "a.csv"

    return write


@pytest.fixture
def answers(model, tokenizer):
    def read(source, reader=SFTReader, **options):
        batches = reader(source, model, packing=False, shuffle=False, max_seq_len=64, **options)
        return [text.removesuffix("<|im_end|>") for text in trained_texts(batches, tokenizer)]

    return read


@pytest.mark.parametrize(
    "cells", ["q3,a3,text", "question,a3,answer", "messages,a3,", "text;label,a3,x"]
)
def test_a_cell_that_is_a_known_name_makes_no_header(answers, table, cells):
    rows = table(f"ask,reply,kind / q1,a1,mail / q2,a2,mail / {cells} / q4,a4,mail")
    assert answers(rows, ByPosition) == ["a1", "a2", "a3", "a4"]


@pytest.mark.parametrize(
    ("text", "rows", "faults", "others", "titles"),
    [
        ("text / red, green / blue, pink / text, image / last, row", 4, [2, 3, 4, 5], [], []),
        ("text / first / text / last", 3, [], [3], []),
        ("text,id / first,1 / \ufeffText,ID / last,2", 3, [], [3], []),
        ("```csv / text / first / ```", 1, [], [], [1]),
        ("Our texts / May / text / first", 1, [], [], [1, 2]),
        ("By,Ann / Date,May /  / prompt,completion / q,a", 1, [], [], [1, 2]),
        ("问,答 / prompt,completion / q,a", 1, [], [], [1]),
        ("q1,a1 / q2,a2 / prompt,completion / q3,a3", 3, [1, 2], [], []),
    ],
)
def test_every_row_of_a_table_is_reported(cli, model, table, text, rows, faults, others, titles):
    words = ["check", table(text), "--tokenizer", model, "stage=PT", "--json"]
    report = json.loads(cli(*words, exit_code=int(bool(faults))))
    assert [[entry["line"] for entry in report[kind]] for kind in ("faults", "warnings")] == [
        faults,
        others,
    ]
    note = next((note for note in report["notes"] if "title" in note), "")
    assert (
        report["rows"] == rows and [*map(int, re.findall(r"(?:csv:|line )(\d+)", note))] == titles
    )


def test_columns_that_are_not_read_are_named(answers, table, caplog):
    assert answers(table(",prompt,completion,Sort / 0,q,a,1")) == ["a"]
    assert "not used: Sort." in caplog.text and "Column 1 has no name" in caplog.text


def test_a_workbooks_cells_read_as_they_are_shown(answers, tmp_path):
    day = datetime.datetime(2024, 5, 1)
    cells = {
        7: "7",
        7.0 + 1e-15: "7",
        0.1 + 0.2: "0.3",
        1e21: "1" + "0" * 21,
        "007": "007",
        True: "TRUE",
        day: "2024-05-01",
        day.replace(hour=13, minute=5): "2024-05-01T13:05:00",
        datetime.time(9, 30): "09:30:00",
        "a_x000D_\nb": "a\nb",
        1 / 3: "33.3%",
        42: "00042",
    }
    path = write_workbook(tmp_path / "a.xlsx", Rows=[HEADER, *(["q", cell] for cell in cells)])
    book = openpyxl.load_workbook(path)
    book.active["B12"].number_format, book.active["B13"].number_format = "0.0%;-0.0%", "00000"
    book.save(path)
    assert answers(path) == list(cells.values())


def test_sheets_are_chosen_and_the_others_are_named(answers, cli, model, tmp_path, caplog):
    sheets = {name: [HEADER, ["q", name]] for name in ("May", "June, #2")}
    path = write_workbook(tmp_path / "a.xlsx", Empty=[], Cover=[["Our rows"]], **sheets)
    assert answers(path) == answers(tmp_path) == ["May"] and "also has 'June, #2'" in caplog.text
    assert answers(f"{path}#june, #2") == ["June, #2"]
    assert f"--- {path}#May:2 " in cli("preview", f"{path}#May", "--tokenizer", model)
    with pytest.raises(DataError, match="no sheet 'July'. Name one of 'Empty', 'Cover', 'May'"):
        answers(f"{path}#July")


def rewrite(path, old, new):
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    files = {name: content.replace(b"<v />", b"<v></v>") for name, content in files.items()}
    assert any(old in content for content in files.values())
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content.replace(old, new))


def test_formulas_error_cells_and_a_wrong_sheet_size_are_handled(answers, tmp_path):
    rows = [[*HEADER, "note"], ["q", "=1+1"], ["q", "a", "#N/A"], ["q", "#DIV/0!"], ["q", "=2+2"]]
    path = write_workbook(tmp_path / "a.xlsx", Rows=rows)
    rewrite(path, b"<f>1+1</f><v></v>", b"<f>1+1</f><v>2</v>")
    rewrite(path, b'ref="A1:C5"', b'ref="A1:A1"')
    with pytest.raises(
        DataError, match="xlsx:4: 'completion' is the error #DIV.*\n.*:5: .*never calc"
    ):
        answers(path)
    assert answers(path, on_error="skip") == ["2", "a"]


def test_a_merged_cell_belongs_to_each_of_its_rows(model, tmp_path):
    rows = [["system", *HEADER], ["s", "q", "a"], [None, "r", "b"], [None, "t", "c"]]
    book = openpyxl.load_workbook(path := write_workbook(tmp_path / "a.xlsx", Rows=rows))
    book.active.merge_cells("A2:A3")
    book.save(path)
    plain = [chat("q", "a", system="s"), chat("r", "b", system="s"), chat("t", "c")]
    assert contents(SFTReader(path, model)) == contents(SFTReader(plain, model))


def test_parquet_dates_are_read_as_text(answers, tmp_path):
    when = pyarrow.array([1_700_000_000_000, 86_400], pyarrow.timestamp("s"))
    table = pyarrow.table({"prompt": ["q", "r"], "completion": ["a", "b"], "when": when})
    pyarrow.parquet.write_table(table, path := tmp_path / "a.parquet")
    assert answers(path) == ["a", "b"]
    assert answers(path, columns={"completion": "when"}, on_error="skip") == ["1970-01-02"]


def test_a_folder_names_the_files_that_it_ignores(answers, tmp_path, caplog):
    (folder := tmp_path / "texts").mkdir()
    for name in ("a.txt", "b.md", "~$a.xlsx"):
        (folder / name).write_text("x" + name)
    assert answers(folder, TextReader) == ["a.txt"] and "also holds b.md," in caplog.text


@pytest.mark.parametrize("out", ["", "/out"])
@pytest.mark.parametrize("pattern", ["", "/**/*.json*"])
def test_a_run_and_a_cache_among_the_data_are_no_data(cli, config, data, tmp_path, out, pattern):
    (folder := tmp_path / "rows").mkdir()
    data([chat("q", "a"), chat("q")], "rows/a.jsonl")
    words = [f"train_dataset_path={folder}{pattern}", f"output_dir={folder}{out}", "on_error=skip"]
    words += [f"cache_dir={folder}/cache", "save_steps=1", "max_steps=1"]
    cli("prepare", config, *words)
    cli("train", config, *words)
    printed = cli("train", config, *words)
    assert "already finished" in printed and "also holds" not in cli("prepare", config, *words)


def test_a_users_own_events_file_is_data(model, data, tmp_path):
    (tmp_path / "rows").mkdir()
    file = data([chat("q", "a")], "rows/events.jsonl")
    assert contents(SFTReader(file.parent, model)) == contents(SFTReader(file, model))
