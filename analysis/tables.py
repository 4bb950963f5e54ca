"""Tables as aligned text, Markdown, CSV or JSON. Every format's escaping is here, and nowhere else.

    table = Table([Column("case"), Column("us", "µs", "{:.1f}")], [{"case": "plan-8k", "us": 41.27}])
    print(format_table(table, "markdown"))

The results are plain strings with no colour codes or markup: print them with `print`, not with a rich console.
"""

import csv
import io
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len, set_cell_size

from .errors import InputError

FORMATS = ("table", "markdown", "csv", "json")
Row = Mapping[str, Any]

# Control characters, line separators, direction overrides and the stand-ins for undecodable bytes in file names.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
# An underscore inside a word never starts emphasis, so `k2q_handoff` stays readable in the Markdown source.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])")
_MARKDOWN_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;"})
_FORMULA_STARTS = ("=", "+", "-", "@")


@dataclass(frozen=True)
class Column:
    """One column. `key` names it in the rows, in CSV and in JSON; the other fields shape text and Markdown."""

    key: str
    title: str | None = None
    number_format: str | Callable[[Any], str] | None = None  # "{:.1f}" or a function; also aligns to the right
    indent_key: str | None = None  # the row's entry that gives its depth in a tree
    max_width: int | None = None  # text only: longer cells are cut short

    @property
    def heading(self) -> str:
        return self.key if self.title is None else self.title

    def show(self, row: Row) -> str:
        value = row.get(self.key)
        if value is None:
            return ""
        if self.number_format is None or isinstance(value, str):
            return str(value)
        return self.number_format(value) if callable(self.number_format) else self.number_format.format(value)

    def depth(self, row: Row) -> int:
        return row.get(self.indent_key, 0) if self.indent_key else 0


@dataclass(frozen=True)
class Table:
    """Rows under columns. The title and the notes appear in text and Markdown only."""

    columns: Sequence[Column]
    rows: Sequence[Row]
    title: str = ""
    notes: Sequence[str] = ()


def format_table(table: Table, format: str) -> str:
    """The table in one of `FORMATS`, without a final newline."""
    if format not in FORMATS:
        raise InputError(f"unknown format {format!r}; choose from {', '.join(FORMATS)}")
    return {"table": _as_text, "markdown": _as_markdown, "csv": _as_csv, "json": _as_json}[format](table)


def format_json(document: Any) -> str:
    return json.dumps(document, indent=2, allow_nan=False)


def printable(text: str) -> str:
    """One line that is safe on a terminal: control characters are spelled out, as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", printable(text)).translate(_MARKDOWN_ENTITIES)


def _as_text(table: Table) -> str:
    columns = [_text_column(column, table.rows) for column in table.columns]
    lines = ["  ".join(cells).rstrip() for cells in zip(*columns, strict=True)]
    title = [printable(table.title)] if table.title else []
    return "\n".join([*title, *lines, *map(printable, table.notes)])


def _text_column(column: Column, rows: Sequence[Row]) -> list[str]:
    cells = [printable(column.heading), *("  " * column.depth(row) + printable(column.show(row)) for row in rows)]
    if limit := column.max_width:
        cells = [cell if cell_len(cell) <= limit else set_cell_size(cell, limit - 1) + "…" for cell in cells]
    width = max(map(cell_len, cells))
    cells.insert(1, "-" * width)
    if column.number_format is None:
        return [cell + " " * (width - cell_len(cell)) for cell in cells]
    return [" " * (width - cell_len(cell)) + cell for cell in cells]


def _as_markdown(table: Table) -> str:
    grid = [
        [escape_markdown(column.heading) for column in table.columns],
        ["---" if column.number_format is None else "---:" for column in table.columns],
    ]
    for row in table.rows:
        grid.append(["&emsp;" * column.depth(row) + escape_markdown(column.show(row)) for column in table.columns])
    title = [f"**{escape_markdown(table.title)}**"] if table.title else []
    body = "\n".join(f"| {' | '.join(cells)} |" for cells in grid)
    return "\n\n".join([*title, body, *map(escape_markdown, table.notes)])


def _as_csv(table: Table) -> str:
    output = io.StringIO()
    writer = csv.writer(output, lineterminator="\n")
    writer.writerow(_csv_cell(column.key) for column in table.columns)
    writer.writerows([_csv_cell(row.get(column.key)) for column in table.columns] for row in table.rows)
    return output.getvalue().removesuffix("\n")


def _csv_cell(value: Any) -> Any:
    """A leading apostrophe keeps a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value
    return "'" * value.lstrip().startswith(_FORMULA_STARTS) + printable(value)


def _as_json(table: Table) -> str:
    return format_json([{column.key: row.get(column.key) for column in table.columns} for row in table.rows])
