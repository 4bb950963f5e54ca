"""rocprof v1's results.db."""

import numpy as np

from ..arrays import Array, map_repeated
from ..model import Calls, Category, Ranges, Records, Trace
from ..wording import counted
from .builder import TraceBuilder
from .database import Database, integer, text
from .rocm import kernel_name_ids, operation_categories, unquoted

_TRACE_TABLES = ("HIP", "HSA", "OPS", "COPY", "rocTX")
_HSA_IDS = 2**40  # HSA calls count from 0 as well, so their ids are moved past HIP's


def recognises(database: Database) -> bool:
    return any("BeginNs" in database.columns(table) for table in (*_TRACE_TABLES, "KERN", "A"))


def read(database: Database) -> Trace:
    builder = TraceBuilder("rocprof v1")
    tables = [table for table in _TRACE_TABLES if "BeginNs" in database.columns(table)]
    # Before `__section` came, `pid` was a lane in the viewer, and calls and ranges named no process.
    has_processes = all("__section" in database.columns(table) for table in tables)

    def select(table: str, where: str = "1", **columns: str) -> dict[str, Array]:
        process = integer(database.first_column(table, "proc-id", "pid")) if has_processes else "0"
        name = text(database.first_column(table, "KernelName", "Name"))
        return database.select(table, where, process=process, start=integer("BeginNs"), name=name, **columns)

    def column(table: str, *names: str) -> str:
        return integer(database.first_column(table, *names))

    def place(table: str) -> dict[str, str]:
        return {
            "end": integer("EndNs"),
            "device": column(table, "dev-id", "gpu-id"),
            "stream": column(table, "queue-id"),
        }

    kernel_count = 0
    for table in sorted({"OPS", "COPY"}.intersection(tables)):
        link = f"{column(table, 'Index')} + (Name = 'async-copy') * {_HSA_IDS}"
        kernel_count += add_operations(builder, select(table, correlation=link, **place(table)))
    for table in ("KERN", "A"):  # these repeat the kernels of OPS, where both were recorded
        if not kernel_count and "BeginNs" in database.columns(table):
            launch = {"thread": column(table, "tid"), "launched": column(table, "DispatchNs")}
            add_dispatches(builder, select(table, **launch, **place(table)))

    for table, where, offset in (("HIP", "1", 0), ("HSA", "Name like '%async_copy%'", _HSA_IDS)):
        if table in tables:
            calls = select(table, where, thread=integer("tid"), correlation=f"{column(table, 'Index')} + {offset}")
            builder.add(Calls, name=builder.name_ids(calls.pop("name")), **calls)
    if "rocTX" in tables:
        add_ranges(builder, select("rocTX", thread=integer("tid"), end=integer("EndNs")))
    return builder.finish()


def add_operations(builder: TraceBuilder, rows: dict[str, Array]) -> int:
    """Add the rows of OPS or COPY that are work, and return how many of them are kernels."""
    category = operation_categories(rows["name"])
    rows = rows | {"category": category, "name": kernel_name_ids(builder, rows["name"])}
    builder.add(Records, **{key: column[category >= 0] for key, column in rows.items()})
    if others := int(np.count_nonzero(category < 0)):
        builder.warnings.append(
            f"Left out {counted(others, 'GPU operation')} that rocprof lists as a barrier or as unknown."
        )
    return int(np.count_nonzero(category == Category.KERNEL))


def add_dispatches(builder: TraceBuilder, rows: dict[str, Array]) -> None:
    """Add kernels that carry the `thread` and the time (`launched`, or 0) of their own dispatch in place of a link."""
    thread, launched = rows.pop("thread"), rows.pop("launched")
    known = launched > 0
    correlation = (2 * _HSA_IDS + np.arange(len(launched))) * known
    name = kernel_name_ids(builder, rows.pop("name"))
    builder.add(Records, category=Category.KERNEL, name=name, correlation=correlation, **rows)
    launch = {"process": rows["process"], "thread": thread, "start": launched, "correlation": correlation}
    builder.add(Calls, name=builder.name_id("dispatch"), **{key: column[known] for key, column in launch.items()})


def add_ranges(builder: TraceBuilder, rows: dict[str, Array]) -> None:
    is_range = ~np.isin(rows["end"] - rows["start"], (0, 1))  # a mark lasts 1 ns
    rows = rows | {"name": map_repeated(lambda name: builder.name_id(unquoted(name)), rows["name"], np.int32)}
    builder.add(Ranges, **{key: column[is_range] for key, column in rows.items()})
