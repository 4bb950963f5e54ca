"""Saved runs: the event model and the circumstances of a capture, in one SQLite file.

Format history. Every version listed here stays readable.
  1  tables run, names, processes, records, calls, ranges and graph_nodes
"""

import json
import os
import sqlite3
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from .errors import InputError
from .model import Calls, Category, GraphNodes, Ranges, Records, Trace
from .readers.builder import TraceBuilder
from .readers.files import UnreadableError

if TYPE_CHECKING:
    from .readers.database import Database

FORMAT_VERSION = 1
APPLICATION_ID = int.from_bytes(b"PRun")
ROWS_PER_INSERT = 2**16
_TEXT = "cast(ifnull(text, '') as text)"

# Spelled out, so that a change to the event model cannot change the format unnoticed. Rows hold a duration in place
# of an end, which halves the compressed size.
_COLUMNS = {
    "records": (
        Records,
        ("process", "start", "duration", "name", "category", "device", "stream", "correlation", "bytes", "node"),
    ),
    "calls": (Calls, ("process", "thread", "start", "name", "correlation")),
    "ranges": (Ranges, ("process", "thread", "start", "duration", "name", "domain")),
    "graph_nodes": (GraphNodes, ("process", "thread", "start", "node", "parent")),
}


def save_run(trace: Trace, path: str | os.PathLike[str], metadata: Mapping[str, Any] | None = None) -> None:
    """Write the trace to a new file, whole or not at all. `metadata` is any JSON object, added to the trace's own."""
    target = Path(path)
    run = {
        "format_version": json.dumps(FORMAT_VERSION),
        "metadata": json.dumps({**trace.metadata, **(metadata or {})}, allow_nan=False),
        "warnings": json.dumps(trace.warnings),
    }
    try:
        if target.exists():
            raise FileExistsError
        with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as folder:
            draft = Path(folder, "run.db")
            _write(trace, run, draft)
            target.touch(exist_ok=False)  # claims the name, should another process have come first
            draft.replace(target)
    except FileExistsError:
        raise InputError(f"{target}: already exists; a saved run is never overwritten") from None
    except (OSError, sqlite3.OperationalError) as error:
        raise InputError(f"{target}: cannot be written: {getattr(error, 'strerror', error)}") from error


def _write(trace: Trace, run: dict[str, str], path: Path) -> None:
    import sqlite_utils

    database = sqlite_utils.Database(path)
    try:
        database.execute(f"pragma application_id = {APPLICATION_ID}")
        database.table("run").insert_all(({"key": key, "value": value} for key, value in run.items()), pk="key")
        categories = [category.name.lower() for category in Category]
        for table, texts in {"names": trace.names, "processes": trace.processes, "categories": categories}.items():
            database.create_table(table, {"id": int, "text": str}, pk="id")
            database.table(table).insert_all({"id": number, "text": text} for number, text in enumerate(texts))
        for table, (_, names) in _COLUMNS.items():
            database.create_table(table, {_stored_name(name): int for name in names})
            events = getattr(trace, table)
            # `insert_all` builds a dict and a piece of SQL per row, which takes minutes on a large trace.
            with database.conn:
                for first in range(0, len(events), ROWS_PER_INSERT):
                    part = events.take(slice(first, first + ROWS_PER_INSERT))
                    columns = [part.end - part.start if name == "duration" else vars(part)[name] for name in names]
                    rows = zip(*(column.tolist() for column in columns), strict=True)
                    database.conn.executemany(f"insert into {table} values ({', '.join('?' * len(names))})", rows)
    finally:
        database.close()


def _stored_name(column: str) -> str:
    return f"{column}_ns" if column in ("start", "duration") else column


def recognises(database: "Database") -> bool:
    return database.rows("pragma application_id") == [(APPLICATION_ID,)]


def read(database: "Database") -> Trace:
    try:
        run = {key: json.loads(value) for key, value in database.rows("select key, value from run")}
        if (version := run["format_version"]) > FORMAT_VERSION:
            raise UnreadableError(
                f"saved in format {version}, and this profile-run reads up to format {FORMAT_VERSION}; upgrade it"
            )
        builder = TraceBuilder("saved run")
        builder.metadata, builder.warnings = {**run["metadata"], "saved_run_format": version}, list(run["warnings"])
        process_labels = dict(database.rows(f"select id, {_TEXT} from processes"))
        name_ids = builder.name_ids(text for (text,) in database.rows(f"select {_TEXT} from names order by id"))
        for table, (kind, names) in _COLUMNS.items():
            for rows in database.scan(table, **{name: _stored_name(name) for name in names}):
                rows |= {name: name_ids[rows[name]] for name in ("name", "domain") if name in rows}
                if "duration" in rows:
                    rows["end"] = rows["start"] + rows.pop("duration")
                if "category" in rows and not np.isin(rows["category"], list(Category)).all():
                    raise ValueError("a record of an unknown category")
                builder.add(kind, **rows)
        return builder.finish(process_labels.__getitem__)
    except (LookupError, TypeError, ValueError) as error:
        raise UnreadableError(f"the saved run is damaged ({error!r})") from error
