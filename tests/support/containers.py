"""The same rows in every container. Each returns the source, and the line of its first row."""

import csv
import gzip
import json

import openpyxl
import pyarrow
import pyarrow.parquet
from support.rows import write_rows

_SCHEMAS = {"tools", "functions", "toolConfig"}


def cells(rows):
    """A header and its rows, with lists and objects as JSON text."""
    names = list(dict.fromkeys(name for row in rows for name in row))

    def cell(value):
        return value if isinstance(value, str) else json.dumps(value)

    return [names, *([cell(row.get(name, "")) for name in names] for row in rows)]


def write_workbook(path, **sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def json_lines(rows, stem):
    return write_rows(stem.with_suffix(".jsonl"), rows), 1


def json_array(rows, stem):
    stem.with_suffix(".json").write_text("[\n" + ",\n".join(map(json.dumps, rows)) + "\n]")
    return stem.with_suffix(".json"), 2


def zipped(rows, stem):
    stem.with_suffix(".gz").write_bytes(gzip.compress(json_lines(rows, stem)[0].read_bytes()))
    return stem.with_suffix(".gz"), 1


def semicolons(rows, stem):
    with stem.with_suffix(".csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["A title"], *cells(rows)])
    return stem.with_suffix(".csv"), 3


def workbook(rows, stem):
    return write_workbook(stem.with_suffix(".xlsx"), Rows=[["A title"], [], *cells(rows)]), 4


def _arrow(rows):
    """A column of several types becomes JSON text. So do schemas, whose keys Arrow would sort."""
    rows = [
        row | {n: cells([row])[1][[*row].index(n)] for n in _SCHEMAS & row.keys()} for row in rows
    ]
    names, *texts = cells(rows)
    columns = {}
    for number, name in enumerate(names):
        try:
            columns[name] = pyarrow.array([row.get(name) for row in rows])
        except pyarrow.ArrowException:
            columns[name] = pyarrow.array([row[number] or None for row in texts])
    return pyarrow.table(columns)


def parquet(rows, stem):
    pyarrow.parquet.write_table(_arrow(rows), stem.with_suffix(".parquet"), row_group_size=3)
    return stem.with_suffix(".parquet"), 1


def a_list(rows, stem):
    return rows, 1


def frame(rows, stem):
    return _arrow(rows).to_pandas(), 1


def dataset(rows, stem):
    import datasets

    return datasets.Dataset(_arrow(rows)), 1


CONTAINERS = [json_lines, json_array, zipped, semicolons, workbook, parquet, a_list, frame, dataset]
