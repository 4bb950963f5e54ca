"""Nsight Systems SQLite exports."""

import re

import numpy as np

from ..arrays import Array, dense_codes
from ..model import NEVER, Calls, Category, GraphNodes, Ranges, Records, Trace
from .builder import TraceBuilder
from .database import Database, integer, text

THREAD_BITS = 24  # a global id is machine, pid and thread id, the last two in 24 bits each
RANGE_EVENTS = "59, 60, 70, 71"  # push/pop and start/end, live and imported
DOMAIN_EVENT = 75
LOW_HALF = 2**32 - 1

_RECORD_TABLES = {
    "CUPTI_ACTIVITY_KIND_KERNEL": Category.KERNEL,
    "CUPTI_ACTIVITY_KIND_MEMCPY": Category.MEMCPY,
    "CUPTI_ACTIVITY_KIND_MEMSET": Category.MEMSET,
    "CUPTI_ACTIVITY_KIND_GRAPH_TRACE": Category.GRAPH,
}
_COPY_KINDS = {1: "HtoD", 2: "DtoH", 8: "DtoD", 9: "HtoH", 10: "PtoP", 11: "UVM HtoD", 12: "UVM DtoH", 13: "UVM DtoD"}
# Half of a PyTorch trace's calls only ask a question. Leaving them in the file saves time and memory.
_QUESTION = re.compile(
    r"cu(da)?(KernelGet(Name|Attribute)|KernelSetAttribute|StreamIsCapturing|StreamGetCaptureInfo|GetDevice|"
    r"GetLastError|PeekAtLastError|EventQuery|CtxGet|GetProcAddress|DeviceGet|PointerGet)"
)


def recognises(database: Database) -> bool:
    markers = {"META_DATA_EXPORT", "EXPORT_META_DATA", "ANALYSIS_DETAILS", "NVTX_EVENTS", *_RECORD_TABLES}
    return bool(markers & database.tables)


def read(database: Database) -> Trace:
    builder = TraceBuilder("nsys")
    strings: dict[int, str] = {}
    if "StringIds" in database.tables:
        table = database.select("StringIds", id="id", value=text("value"))
        strings = dict(zip(table["id"].tolist(), table["value"], strict=True))

    for table_name, category in _RECORD_TABLES.items():
        if table_name in database.tables:
            _add_records(builder, database, strings, table_name, category)
    _add_calls(builder, database, strings)
    _add_ranges(builder, database, strings)
    _add_graph_nodes(builder, database)
    _add_metadata(builder, database)
    trace = builder.finish(lambda process: f"pid {process % 2**THREAD_BITS}")
    trace.warnings.extend(_diagnostics(database, found_work=len(trace.records) > 0))
    return trace


def _names(builder: TraceBuilder, ids: Array, texts: dict[int, str], missing: str = "") -> Array:
    """Only the strings in use enter the trace: the others hold paths and command lines."""
    distinct, codes = dense_codes(ids)
    return builder.name_ids(texts.get(key, missing) for key in distinct.tolist())[codes]


def _packed(high: str, low: str) -> str:
    """Two 32-bit columns as one. Reading costs by the cell, so this saves a third of the time."""
    return f"ifnull({high}, 0) << 32 | ifnull({low}, 0)"


def _add_records(
    builder: TraceBuilder, database: Database, strings: dict[int, str], table: str, category: Category
) -> None:
    label, texts, missing = {
        Category.KERNEL: (database.first_column(table, "demangledName", "shortName"), strings, ""),
        Category.MEMCPY: ("copyKind", {kind: f"Memcpy {name}" for kind, name in _COPY_KINDS.items()}, "Memcpy"),
        Category.MEMSET: ("0", {}, "Memset"),
        Category.GRAPH: ("0", {}, "Graph replay"),
    }[category]
    present = database.columns(table)
    optional = {"bytes": "bytes", "node": "graphNodeId"}
    if not database.tables & {"CUDA_GRAPH_NODE_EVENTS", "CUDA_GRAPH_EVENTS"}:
        del optional["node"]  # of no use without the nodes' creation
    for rows in database.scan(
        table,
        start="start",
        end="end",
        process=f"ifnull(globalPid, 0) >> {THREAD_BITS}",
        place=_packed("deviceId", "streamId"),
        identity=_packed(label, "correlationId"),
        **{key: f"ifnull({column}, 0)" for key, column in optional.items() if column in present},
    ):
        place, identity = rows.pop("place"), rows.pop("identity")
        builder.add(
            Records,
            category=category,
            device=(place >> 32).astype(np.int32),
            stream=place.astype(np.uint32),
            name=_names(builder, identity >> 32 & LOW_HALF, texts, missing),
            correlation=identity.astype(np.uint32),
            **rows,
        )


def _add_calls(builder: TraceBuilder, database: Database, strings: dict[int, str]) -> None:
    if "CUPTI_ACTIVITY_KIND_RUNTIME" not in database.tables:
        return
    questions = ", ".join(str(key) for key, name in strings.items() if _QUESTION.match(name))
    for rows in database.scan(
        "CUPTI_ACTIVITY_KIND_RUNTIME",
        f"ifnull(nameId, 0) not in ({questions})",
        start="start",
        thread="ifnull(globalTid, 0)",
        identity=_packed("nameId", "correlationId"),
    ):
        identity = rows.pop("identity")
        name = _names(builder, identity >> 32 & LOW_HALF, strings)
        builder.add(
            Calls, process=rows["thread"] >> THREAD_BITS, name=name, correlation=identity.astype(np.uint32), **rows
        )


def _add_ranges(builder: TraceBuilder, database: Database, strings: dict[int, str]) -> None:
    if "NVTX_EVENTS" not in database.tables:
        return
    text_id, domain_id = (integer(database.first_column("NVTX_EVENTS", name)) for name in ("textId", "domainId"))
    domain_key = f"ifnull(globalTid, 0) >> {THREAD_BITS} << 16 | {domain_id}"  # domain ids count from 0 in each process
    query = f"select {domain_key}, text, {text_id} from NVTX_EVENTS where eventType = {DOMAIN_EVENT}"
    domains = {key: name or strings.get(name_id, "") for key, name, name_id in database.rows(query)}
    for rows in database.scan(
        "NVTX_EVENTS",
        f"eventType in ({RANGE_EVENTS})",
        start="start",
        end=f"ifnull(end, {NEVER})",
        thread="ifnull(globalTid, 0)",
        domain=domain_key,
        text=text("text"),
        text_id=text_id,
    ):
        registered = zip(rows.pop("text"), rows.pop("text_id").tolist(), strict=True)
        name = builder.name_ids(literal or strings.get(key, "") for literal, key in registered)
        domain = _names(builder, rows.pop("domain"), domains)
        builder.add(Ranges, process=rows["thread"] >> THREAD_BITS, name=name, domain=domain, **rows)


def _add_graph_nodes(builder: TraceBuilder, database: Database) -> None:
    for table in ("CUDA_GRAPH_NODE_EVENTS", "CUDA_GRAPH_EVENTS"):  # the second held the nodes in 2022
        if "originalGraphNodeId" in database.columns(table):
            rows = database.select(
                table,
                start="start",
                thread=integer("globalTid"),
                node=integer("graphNodeId"),
                parent=integer("originalGraphNodeId"),
            )
            builder.add(GraphNodes, process=rows["thread"] >> THREAD_BITS, **rows)


def _add_metadata(builder: TraceBuilder, database: Database) -> None:
    if "name" in database.columns("TARGET_INFO_GPU"):
        builder.set_gpus(name for (name,) in database.rows("select name from TARGET_INFO_GPU"))
    for table in sorted(database.tables & {"META_DATA_EXPORT", "EXPORT_META_DATA"}):
        for (version,) in database.rows(f"select value from {table} where name = 'EXPORT_PRODUCT_VERSION'"):
            builder.metadata["tool"] = f"nsys {version}"


def _diagnostics(database: Database, found_work: bool) -> list[str]:
    """What nsys noted about lost events, or, if there is no GPU work, about CUDA at all."""
    if "DIAGNOSTIC_EVENT" not in database.tables:
        return []
    relevant = r"(CUDA|CUPTI|NVTX).*(dropped|lost|overflow)|(dropped|lost).*(CUDA|CUPTI|NVTX)"
    notes = database.rows(f"select distinct {text('text')} from DIAGNOSTIC_EVENT where severity in (2, 3) order by 1")
    return [
        "nsys noted: " + re.sub(r"(?<!\w)/\S+", "<path>", " ".join(note.split()))
        for (note,) in notes
        if re.search(relevant if found_work else r"\b(CUDA|CUPTI)\b", note)
    ]
