"""rocprofv3's sets of CSV files, and the single kernel CSV of rocprof v1 and v2."""

from typing import Any

import numpy as np

from ..arrays import Numbering, map_repeated
from ..model import Calls, Category, Records, Trace
from .builder import TraceBuilder
from .csv_table import CsvTable, Header, find_header
from .files import TraceFile, UnreadableError
from .rocm import add_markers, kernel_name_ids
from .rocprof_legacy import add_dispatches

_START, _END = ("start_timestamp", "beginns"), ("end_timestamp", "endns")
_KERNEL_NAME, _STREAM = ("kernel_name", "kernelname"), ("queue_id", "queue-id")
_LEGACY_DEVICE = ("gpu_id", "gpu-id")
_WANTED = {
    *(*_START, *_END, *_KERNEL_NAME, *_STREAM, *_LEGACY_DEVICE, "pid", "tid", "dispatchns"),
    *("guid", "agent_id", "stream_id", "thread_id", "correlation_id", "domain", "function"),
    *("direction", "source_agent_id", "destination_agent_id", "agent_type", "product_name"),
}
_SPREADSHEET_DIGITS = 15


def recognises(file: TraceFile) -> bool:
    return _classify(file) is not None


def _classify(file: TraceFile) -> tuple[str, Header] | None:
    if (header := find_header(file, (*_START, "agent_type"))) is None:
        return None
    columns = set(header.columns)
    if "counter_name" in columns:  # a row for each counter of each kernel
        return None
    if columns.intersection(_KERNEL_NAME):
        return "legacy" if columns.intersection(_LEGACY_DEVICE) else "kernels", header
    for content, telltale in (("copies", "direction"), ("calls", "function"), ("agents", "agent_type")):
        if telltale in columns:
            return content, header
    return None


def read(files: list[TraceFile]) -> list[Trace]:
    """Files that share a prefix are the tables of one process. But if a table comes twice, each file stands alone."""
    tables = [(found[0], CsvTable(file, found[1], _WANTED)) for file in files if (found := _classify(file))]
    events = [(content, table) for content, table in tables if content != "agents"]
    gpus = [
        name
        for content, table in tables
        if content == "agents"
        for name in table.texts("product_name")[table.texts("agent_type") == "GPU"]
    ]
    subjects = [(content, min(table.texts("domain"), default="")) for content, table in events if len(table)]
    is_one_set = len(set(subjects)) == len(subjects) and all(content != "legacy" for content, _ in events)
    return [_read_set(each, gpus) for each in ([events] if is_one_set else [[one] for one in events]) if each]


def _read_set(tables: list[tuple[str, CsvTable]], gpus: list[str]) -> Trace:
    builder = TraceBuilder("rocprof v1 or v2 CSV" if tables[0][0] == "legacy" else "rocprofv3 CSV")
    builder.set_gpus(gpus)
    processes = Numbering()  # files converted from a merged database tell processes apart by a Guid column
    for content, table in tables:
        times = _times(builder, table)
        if content == "legacy":
            _add_legacy_kernels(builder, table, times)
            continue
        rows = times | {"process": processes.of(table.texts("guid")), "correlation": table.integers("correlation_id")}
        {"kernels": _add_kernels, "copies": _add_copies, "calls": _add_calls}[content](builder, table, rows)
    return builder.finish()


def _times(builder: TraceBuilder, table: CsvTable) -> dict[str, Any]:
    for names in (_START, _END):
        if not table.has(*names):
            raise UnreadableError(f"has no column {names[0]}", table.path)
    if table.is_rounded(*_START) and (table.texts(*_START) == table.texts(*_END)).all():
        builder.warnings.append(
            "The durations are lost and count as 0: a spreadsheet rounded the timestamps, "
            f"as in {table.texts(*_START)[0]}. Use the profiler's own file."
        )
        return {"start": np.ones(len(table), np.int64), "end": np.ones(len(table), np.int64)}
    start, end = table.integers(*_START), table.integers(*_END)
    if len(start) > 3 and start.min() >= 10**_SPREADSHEET_DIGITS and not (start % 10).any() and not (end % 10).any():
        builder.warnings.append("Every timestamp ends in 0: a spreadsheet may have cut them to 15 digits.")
    return {"start": start, "end": end}


def _add_legacy_kernels(builder: TraceBuilder, table: CsvTable, times: dict[str, Any]) -> None:
    rows = {
        "name": table.texts(*_KERNEL_NAME),
        "process": table.integers("pid"),
        "thread": table.integers("tid"),
        "launched": table.integers("dispatchns"),
        "device": table.integers(*_LEGACY_DEVICE),
        "stream": table.integers(*_STREAM),
    }
    add_dispatches(builder, rows | times)


def _add_kernels(builder: TraceBuilder, table: CsvTable, rows: dict[str, Any]) -> None:
    stream = table.integers("stream_id")
    builder.add(
        Records,
        category=Category.KERNEL,
        name=kernel_name_ids(builder, table.texts(*_KERNEL_NAME)),
        device=table.integers("agent_id"),
        stream=np.where(stream != 0, stream, table.integers(*_STREAM)),
        **rows,
    )


def _add_copies(builder: TraceBuilder, table: CsvTable, rows: dict[str, Any]) -> None:
    directions = table.texts("direction")
    to_host = map_repeated(lambda direction: direction.endswith("TO_HOST"), directions, bool)
    builder.add(
        Records,
        category=Category.MEMCPY,
        name=builder.name_ids(directions),
        device=np.where(to_host, table.integers("source_agent_id"), table.integers("destination_agent_id")),
        stream=table.integers("stream_id"),
        **rows,
    )


def _add_calls(builder: TraceBuilder, table: CsvTable, rows: dict[str, Any]) -> None:
    names, rows = table.texts("function"), rows | {"thread": table.integers("thread_id")}
    is_marker = map_repeated(lambda domain: domain.startswith("MARKER"), table.texts("domain"), bool)
    add_markers(builder, names[is_marker], **{key: column[is_marker] for key, column in rows.items()})
    builder.add(
        Calls, name=builder.name_ids(names[~is_marker]), **{key: column[~is_marker] for key, column in rows.items()}
    )
