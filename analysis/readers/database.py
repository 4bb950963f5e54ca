"""Reading SQLite files: small queries through sqlite3, whole columns through ADBC and Arrow."""

import os
import sqlite3
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import adbc_driver_manager
import adbc_driver_sqlite
import numpy as np
import pyarrow

from ..arrays import Array, from_arrow
from .files import UnreadableError

ROWS_PER_TASK = 2**17
MOST_THREADS = 8


def text(expression: str) -> str:
    """SQL for a text column of `Database.select`."""
    return f"cast(coalesce({expression}, '') as text)"


def integer(expression: str, missing: int = 0) -> str:
    """SQL for an integer column of `Database.select` that may hold NULL or text."""
    return f"cast(coalesce({expression}, {missing}) as integer)"


@contextmanager
def open_database(path: Path) -> Iterator["Database"]:
    # `immutable` keeps SQLite from making lock or journal files beside the input, but would hide a write-ahead log.
    log = Path(f"{path}-wal")
    has_log = log.exists() and log.stat().st_size > 0
    if not has_log:
        _check_whole(path)
    uri = f"{path.absolute().as_uri()}?mode=ro{'' if has_log else '&immutable=1'}"
    try:
        with closing(sqlite3.connect(uri, uri=True)) as connection:
            yield Database(uri, connection)
    except (sqlite3.Error, adbc_driver_manager.Error, pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        reason = str(error).splitlines()[0]
        raise UnreadableError(f"the database is damaged or has an unknown layout ({reason})") from error


def _check_whole(path: Path) -> None:
    with path.open("rb") as file:
        header = file.read(100)
    page_size = int.from_bytes(header[16:18])
    expected = (65536 if page_size == 1 else page_size) * int.from_bytes(header[28:32])
    if (size := path.stat().st_size) < max(expected, 512):
        raise UnreadableError(f"the database is cut short: {size:,} of {max(expected, 512):,} bytes")


class Database:
    """Table and column names in queries come from the readers, never from the file or the user."""

    def __init__(self, uri: str, connection: sqlite3.Connection) -> None:
        self._uri = uri
        self._connection = connection
        connection.text_factory = lambda raw: raw.decode(errors="replace")
        self.tables = {name for (name,) in self.rows("select name from sqlite_master where type in ('table', 'view')")}

    def rows(self, query: str, *parameters: Any) -> list[Any]:
        return self._connection.execute(query, parameters).fetchall()

    def columns(self, table: str) -> set[str]:
        """Empty if there is no such table."""
        return {name for (name,) in self.rows("select name from pragma_table_info(?)", table)}

    def first_column(self, table: str, *candidates: str) -> str:
        """SQL for the first of these columns that the table has, or NULL."""
        present = self.columns(table)
        return next((f'"{name}"' for name in candidates if name in present), "null")

    def select(self, source: str, where: str = "1", **expressions: str) -> dict[str, Array]:
        """An array for each expression: int64, or `str` objects. No expression may give NULL."""
        query = f"select {', '.join(expressions.values())} from {source} where {where}"
        result = _run(self._uri, query)
        return {
            key: _texts(column) if expression.endswith(" as text)") else _integers(column)
            for (key, expression), column in zip(expressions.items(), result.columns, strict=True)
        }

    def scan(self, table: str, where: str = "1", **expressions: str) -> Iterator[dict[str, Array]]:
        """`select` over a large table, a stretch of rows at a time, on several threads."""
        ((first, last),) = self.rows(f"select (select min(rowid) from {table}), (select max(rowid) from {table})")
        if first is None:
            return
        stride = max(ROWS_PER_TASK, (last - first) // 1024)

        def read_stretch(start: int) -> dict[str, Array]:
            return self.select(table, f"rowid between {start} and {start + stride - 1} and {where}", **expressions)

        with ThreadPoolExecutor(min(MOST_THREADS, os.cpu_count() or 1)) as pool:
            yield from pool.map(read_stretch, range(first, last + 1, stride))


def _run(uri: str, query: str) -> pyarrow.Table:
    # The driver's DB-API wrapper would import pyarrow.dataset, and pandas with it.
    with (
        adbc_driver_sqlite.connect(uri) as database,
        adbc_driver_manager.AdbcConnection(database) as connection,
        adbc_driver_manager.AdbcStatement(connection) as statement,
    ):
        statement.set_options(**{adbc_driver_sqlite.StatementOptions.BATCH_ROWS.value: "8192"})
        statement.set_sql_query(query)
        stream, _ = statement.execute_query()
        return pyarrow.RecordBatchReader.from_stream(stream).read_all()


def _texts(column: pyarrow.ChunkedArray) -> Array:
    texts: list[str] = []
    for chunk in filter(len, column.chunks):  # kernel names are long and repeat, so equal ones share one string
        raw = chunk.view(pyarrow.binary()).to_pylist()
        decoded = {value: value.decode(errors="replace") for value in set(raw)}
        texts += map(decoded.__getitem__, raw)
    return np.array(texts, object)


def _integers(column: pyarrow.ChunkedArray) -> Array:
    if column.type != pyarrow.int64() or column.null_count:
        raise UnreadableError("the database is damaged: a column of whole numbers holds something else")
    return from_arrow(*column.chunks)
