"""rocprofv3's rocpd databases, through the views that every schema version provides."""

from typing import Any

from ..arrays import Numbering
from ..model import Calls, Category, Records, Trace
from .builder import TraceBuilder
from .database import Database, integer, text
from .files import UnreadableError
from .rocm import add_markers, kernel_name_ids

_RANGE_TEXT = "coalesce(case when json_valid(extdata) then json_extract(extdata, '$.message') end, name)"


def recognises(database: Database) -> bool:
    return any(table.startswith("rocpd_kernel_dispatch") for table in database.tables)


def read(database: Database) -> Trace:
    if missing := {"kernels", "memory_copies", "regions"} - database.tables:
        raise UnreadableError(f"a rocpd database without its view {min(missing)!r}; rocprofv3 may not have finished")
    builder = TraceBuilder("rocpd")
    processes = Numbering()  # by guid and pid: a merged database holds several runs

    def select(view: str, where: str = "1", **columns: str) -> dict[str, Any]:
        shared = {key: integer(f'"{key}"') for key in ("pid", "start", "end")}
        rows = database.select(view, where, guid=text("guid"), correlation=integer("stack_id"), **shared, **columns)
        keys = zip(rows.pop("guid"), rows.pop("pid").tolist(), strict=True)
        return rows | {"process": processes.of(keys)}

    # All of a program's streams can be stream 0 when HIP is not traced; its queues still differ.
    stream = integer("nullif(stream_id, 0), queue_id")
    kernels = select("kernels", name=text("name"), device=integer("agent_type_index"), stream=stream)
    builder.add(Records, category=Category.KERNEL, name=kernel_name_ids(builder, kernels.pop("name")), **kernels)

    gpu = "case when dst_agent_type = 'GPU' then dst_agent_type_index else src_agent_type_index end"
    copies = select("memory_copies", name=text("name"), device=integer(gpu), stream=stream, bytes=integer("size"))
    builder.add(Records, category=Category.MEMCPY, name=builder.name_ids(copies.pop("name")), **copies)

    calls = select("regions", "category not like '%marker%'", name=text("name"), thread=integer("tid"))
    del calls["end"]
    builder.add(Calls, name=builder.name_ids(calls.pop("name")), **calls)
    markers = select("regions", "category like '%marker%'", name=text(_RANGE_TEXT), thread=integer("tid"))
    add_markers(builder, markers.pop("name"), **markers)

    if "product_name" in database.columns("rocpd_info_agent"):
        builder.set_gpus(
            name for (name,) in database.rows("select product_name from rocpd_info_agent where type = 'GPU'")
        )
    pids = [pid for _, pid in processes]
    return builder.finish(lambda process: f"pid {pids[process]}")
