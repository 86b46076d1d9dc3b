"""Figures as text for a terminal."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from wcwidth import wcswidth

from erniekit.messages import printable


def figures_in(result: Mapping[str, Any]) -> dict[str, float]:
    """By their names without `eval_`."""
    return {key[len("eval_") :]: v for key, v in result.items() if key.startswith("eval_")}


def compared(columns: Mapping[str, Mapping[str, Any]]) -> list[list[Any]]:
    """A row for each figure of the last result, and below it one for each line of its table."""
    *_, last = results = list(columns.values())
    rows: list[list[Any]] = [["", *columns]]
    for name in figures_in(last):
        rows.append([name, *(figures_in(result).get(name) for result in results)])
        tables = [result.get("tables", {}).get(name, {}) for result in results]
        for label in tables[-1]:
            rows.append([f"  {label}", *(t.get(label, {}).get("accuracy") for t in tables)])
    return rows


def tables_in(result: Mapping[str, Any]) -> Iterator[list[list[Any]]]:
    for name, table in result.get("tables", {}).items():
        rows = [[f"  {label}", *figures.values()] for label, figures in table.items()]
        yield [[name, *next(iter(table.values()))], *rows]


def cell_text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}"
    return "-" if value is None else printable(str(value)).replace("\n", "\\n").replace("\t", " ")


def aligned(rows: Sequence[Sequence[Any]]) -> str:
    texts = [list(map(cell_text, row)) for row in rows]
    first, *widths = (max(map(wcswidth, column)) for column in zip(*texts))
    return "\n".join(
        label
        + " " * (first - wcswidth(label))
        + "".join(c.rjust(w + 2) for c, w in zip(cells, widths))
        for label, *cells in texts
    )
