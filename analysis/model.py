"""The event model that every trace format is read into.

Times are integer nanoseconds on the clock of the event's own process. `name` and `domain` index `Trace.names`,
`process` indexes `Trace.processes`, and `thread` numbers the threads of the whole trace from 0.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any, Protocol

import numpy as np

from .arrays import Array, Columns, Numbering, dense_codes

NEVER = 2**62  # the end of a range that was not closed


class Category(IntEnum):
    KERNEL = 0
    MEMCPY = 1
    MEMSET = 2
    GRAPH = 3  # a whole replay, where the trace does not show its nodes


@dataclass(frozen=True, eq=False)
class Records(Columns):
    """Work on the GPU. `correlation`, `bytes` and `node` (of a graph) are 0 where the trace gives none."""

    process: Array
    start: Array
    end: Array
    name: Array
    category: Array
    device: Array
    stream: Array
    correlation: Array
    bytes: Array
    node: Array


@dataclass(frozen=True, eq=False)
class Calls(Columns):
    """Host calls into CUDA or HIP. A record was launched by the call with its process and correlation id."""

    process: Array
    thread: Array
    start: Array
    name: Array
    correlation: Array


@dataclass(frozen=True, eq=False)
class Ranges(Columns):
    """Named host ranges, on the thread that opened them. The default domain's name is empty."""

    process: Array
    thread: Array
    start: Array
    end: Array
    name: Array
    domain: Array


@dataclass(frozen=True, eq=False)
class GraphNodes(Columns):
    """The creation of graph nodes. A node made by instantiating or cloning has its original as `parent`, else 0."""

    process: Array
    thread: Array
    start: Array
    node: Array
    parent: Array


@dataclass(frozen=True, eq=False, repr=False)
class Trace:
    records: Records
    calls: Calls
    ranges: Ranges
    graph_nodes: GraphNodes
    names: list[str]
    processes: list[str]  # labels, such as "rank 3"
    metadata: dict[str, Any]
    warnings: list[str]  # about the recording; they hold no paths, because saved runs keep them

    def __repr__(self) -> str:
        return f"<Trace: {len(self.records):,} records, {len(self.ranges):,} ranges, {len(self.processes)} processes>"

    def map_names(self, name_ids: Array, function: Callable[[str], Any], dtype: type) -> Array:
        """`function` of each name, called once per distinct name."""
        distinct, codes = dense_codes(name_ids)
        return np.array([function(self.names[name]) for name in distinct.tolist()], dtype)[codes]


TABLES = ("records", "calls", "ranges", "graph_nodes")


def merge_traces(traces: Sequence[Trace]) -> Trace:
    """One trace holding the processes of all."""
    if len(traces) == 1:
        return traces[0]
    name_ids = Numbering()
    parts: dict[str, list[Any]] = {table: [] for table in TABLES}
    process_count = thread_count = 0
    for trace in traces:
        renamed = name_ids.of(trace.names)
        for table in TABLES:
            columns = vars(getattr(trace, table))
            changes = {key: renamed[columns[key]] for key in ("name", "domain") if key in columns}
            changes["process"] = columns["process"] + process_count
            if "thread" in columns:
                changes["thread"] = columns["thread"] + thread_count
            parts[table].append(replace(getattr(trace, table), **changes))
        process_count += len(trace.processes)
        thread_count += 1 + max(int(t.thread.max(initial=0)) for t in (trace.calls, trace.ranges, trace.graph_nodes))
    tables = {table: type(parts[table][0]).concatenate(parts[table]) for table in TABLES}
    return Trace(**tables, names=list(name_ids), **merge_descriptions(traces))


class Described(Protocol):
    @property
    def processes(self) -> list[str]: ...
    @property
    def metadata(self) -> dict[str, Any]: ...
    @property
    def warnings(self) -> list[str]: ...


def merge_descriptions(traces: Sequence[Described]) -> dict[str, Any]:
    """The processes, metadata and warnings of all. Where their metadata disagree, the first one's stands."""
    processes = [label for trace in traces for label in trace.processes]
    repeated = {label for label, count in Counter(processes).items() if count > 1}
    processes = [f"{label} ({number})" if label in repeated else label for number, label in enumerate(processes)]
    metadata = {key: value for trace in reversed(traces) for key, value in trace.metadata.items()}
    files_by_warning = Counter(warning for trace in traces for warning in trace.warnings)
    warnings = [f"In {files} of {len(traces)} files: {warning}" for warning, files in files_by_warning.items()]
    differing = [key for key, value in metadata.items() if any(t.metadata.get(key, value) != value for t in traces)]
    if differing:
        warnings.append(f"The files were read as ranks of one job, but they differ in: {', '.join(differing)}.")
    return {"processes": processes, "metadata": metadata, "warnings": warnings}
