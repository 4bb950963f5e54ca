"""A CSV file as a profiler wrote it, or as a spreadsheet saved it again."""

import csv
import re
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow
import pyarrow.compute
import pyarrow.csv

from ..arrays import Array, from_arrow
from .files import TraceFile, UnreadableError

MOST_LINES_ABOVE_HEADER = 20
_LINE_END = re.compile(rb"\r\n|\r|\n")
_EMPTY_ROW = re.compile(rb'\n(?:[,;|\t ]|"")+(?=[\r\n]|\Z)')
_ROUNDED = r"^\d([.,]\d+)?[eE]\+?\d+$"  # 8.1097E+14


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str
    columns: list[str]  # in lower case


def find_header(file: TraceFile, telltales: Collection[str]) -> Header | None:
    """The first line that has one of the telltale columns. Titles and empty rows may stand above it."""
    lines = _LINE_END.split(file.head, maxsplit=MOST_LINES_ABOVE_HEADER)
    for number, line in enumerate(lines[:MOST_LINES_ABOVE_HEADER]):
        text = line[: 2**16].decode("utf-8-sig", errors="replace")
        for delimiter in ",;\t|":
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True), [])
            columns = [cell.strip().lower().replace(" ", "_") for cell in cells]
            if len(columns) > 1 and any(column in telltales for column in columns):
                return Header(number, delimiter, columns)
    return None


class CsvTable:
    def __init__(self, file: TraceFile, header: Header, wanted: Collection[str]) -> None:
        self.path = file.path
        names = [name if name in wanted else f"unused {index}" for index, name in enumerate(header.columns)]
        used = [name for name in names if name in wanted]
        if len(set(used)) < len(used):
            raise UnreadableError(f"has two columns named {max(used, key=used.count)}", self.path)
        try:
            self._table = pyarrow.csv.read_csv(
                pyarrow.BufferReader(_rows_below(file, header)),
                pyarrow.csv.ReadOptions(column_names=names, block_size=2**24),
                pyarrow.csv.ParseOptions(delimiter=header.delimiter, newlines_in_values=True),
                pyarrow.csv.ConvertOptions(
                    include_columns=used, column_types=dict.fromkeys(used, pyarrow.large_string())
                ),
            )
        except UnreadableError as error:
            raise UnreadableError(str(error), self.path) from error
        except pyarrow.ArrowInvalid as error:
            raise UnreadableError(f"cut short, or a row is broken ({str(error)[:160]})", self.path) from error

    def __len__(self) -> int:
        return len(self._table)

    def has(self, *candidates: str) -> bool:
        return any(name in self._table.column_names for name in candidates)

    def _column(self, candidates: tuple[str, ...]) -> tuple[str, pyarrow.Array] | None:
        name = next((name for name in candidates if name in self._table.column_names), None)
        return (
            None if name is None else (name, pyarrow.compute.ascii_trim_whitespace(self._table[name].combine_chunks()))
        )

    def texts(self, *candidates: str) -> Array:
        """The first of these columns that the file has, or empty strings."""
        if (found := self._column(candidates)) is None:
            return np.full(len(self), "", object)
        encoded = found[1].dictionary_encode()
        return np.array(encoded.dictionary.to_pylist(), object)[from_arrow(encoded.indices)]

    def integers(self, *candidates: str) -> Array:
        """The first of these columns that the file has, or zeros. `Agent 4` reads as 4, and `17.0` as 17."""
        if (found := self._column(candidates)) is None:
            return np.zeros(len(self), np.int64)
        name, column = found
        try:
            return from_arrow(column.cast(pyarrow.int64()))
        except pyarrow.ArrowInvalid:
            digits = pyarrow.compute.extract_regex(column, r"^(?:[A-Za-z]+[ -]|')?(?P<digits>\d{1,18})(?:[.,]0{1,2})?$")
        if digits.null_count:
            value = column.filter(digits.is_null())[0].as_py()
            cause = (
                "is in a spreadsheet's exponent form, which drops digits; use the profiler's own file"
                if re.match(_ROUNDED, value)
                else "is not a whole number"
            )
            raise UnreadableError(f"{value[:40]!r} under {name} {cause}", self.path)
        return from_arrow(digits.field("digits").cast(pyarrow.int64()))

    def is_rounded(self, *candidates: str) -> bool:
        found = self._column(candidates)
        return bool(found and pyarrow.compute.any(pyarrow.compute.match_substring_regex(found[1], _ROUNDED)).as_py())


def _rows_below(file: TraceFile, header: Header) -> bytes:
    """As valid UTF-8, without empty rows. Each step replaces the last one's copy, as the file may be large."""
    rows = b"\n".join([b"", *_LINE_END.split(file.read(), maxsplit=header.line + 1)[header.line + 1 :], b""])
    rows = _EMPTY_ROW.sub(b"", rows)
    text = rows.decode(errors="replace")
    del rows
    return text.encode()
