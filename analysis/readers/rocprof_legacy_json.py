"""rocprof v1's results.json: the tables of results.db as Chrome events, with arrows in place of ids."""

import sys
from collections import defaultdict
from operator import attrgetter

import msgspec
import numpy as np

from ..arrays import Array, Numbering, run_lengths, run_starts
from ..model import Calls, Trace
from .builder import TraceBuilder
from .chrome_json import ChromeTrace
from .files import TraceFile, UnreadableError
from .rocprof_legacy import add_dispatches, add_operations, add_ranges

_Number = int | float | str | None  # most are written as strings
_Rows = dict[str, Array]
# The tables, with the columns that each takes from its events' arguments.
_COLUMNS = {
    "calls": ("start", "thread"),
    "ranges": ("start", "end", "thread"),
    "operations": ("start", "end", "device", "stream"),
    "dispatches": ("start", "end", "gpu", "stream", "thread", "launched"),
    "tails": (),
    "heads": (),
}


class _Arguments(msgspec.Struct, frozen=True, gc=False):
    name: _Number = None
    kernel: _Number = msgspec.field(name="KernelName", default=None)
    start: _Number = msgspec.field(name="BeginNs", default=None)
    end: _Number = msgspec.field(name="EndNs", default=None)
    launched: _Number = msgspec.field(name="DispatchNs", default=None)
    thread: _Number = msgspec.field(name="tid", default=None)
    device: _Number = msgspec.field(name="dev-id", default=None)
    gpu: _Number = msgspec.field(name="gpu-id", default=None)
    stream: _Number = msgspec.field(name="queue-id", default=None)


class _Event(msgspec.Struct, gc=False):
    ph: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float | str = 0
    id: int | str = 0
    args: _Arguments = _Arguments()


def read(file: TraceFile) -> Trace:
    builder = TraceBuilder("rocprof v1 JSON")
    try:
        tables = _read_tables(file)
    except (ValueError, OverflowError) as error:
        raise UnreadableError(f"an event is malformed ({error})") from error
    calls, operations, dispatches = tables["calls"], tables["operations"], tables["dispatches"]
    operations["correlation"] = _follow_arrows(tables)
    builder.add(Calls, name=builder.name_ids(calls.pop("name")), correlation=np.arange(len(calls["ts"])) + 1, **calls)
    if not add_operations(builder, operations):
        add_dispatches(builder, dispatches | {"device": dispatches["gpu"], "process": 0 * dispatches["start"]})
    add_ranges(builder, tables["ranges"])
    return builder.finish()


def _read_tables(file: TraceFile) -> dict[str, _Rows]:
    """Besides its columns, each table has its events' places in the viewer: a numbered `lane`, and `ts`."""
    titles: dict[str, str] = {}  # by pid; they come before the events
    lanes, arrows = Numbering(), Numbering()
    parts: dict[str, list[_Rows]] = defaultdict(list)
    for batch in ChromeTrace(file, _Event):
        titles |= {str(event.pid): str(event.args.name) for event in batch if event.name == "process_name"}
        by_table = defaultdict(list)
        for event in batch:
            by_table[_table_of(event, titles)].append(event)
        for table, columns in _COLUMNS.items():
            events = by_table[table]
            rows = {
                key: np.array([int(value or 0) for value in map(attrgetter(f"args.{key}"), events)], np.int64)
                for key in columns
            }
            rows["lane"] = lanes.of([(str(event.pid), str(event.tid)) for event in events])
            rows["ts"] = np.array([float(event.ts) for event in events])
            if columns:
                rows["name"] = np.array([sys.intern(event.name) for event in events], object)
            else:
                rows["arrow"] = arrows.of([event.id for event in events])
            parts[table].append(rows)
    return {table: {key: np.concatenate([rows[key] for rows in own]) for key in own[0]} for table, own in parts.items()}


def _table_of(event: _Event, titles: dict[str, str]) -> str | None:
    if event.ph != "X" or event.args.start is None:
        return "tails" if event.ph == "s" else "heads" if event.ph in ("t", "f") else None
    if event.args.kernel is not None or event.args.launched is not None:
        return "dispatches"
    title = titles.get(str(event.pid), "")
    if title.startswith("Markers"):
        return "ranges"
    return "operations" if title.startswith(("GPU", "COPY")) or event.args.device is not None else "calls"


def _follow_arrows(tables: dict[str, _Rows]) -> Array:
    """For each operation, the number of its call from 1, or 0.

    An arrow leaves a call, at its end at the latest, and points at the microsecond in which its operation starts. Where
    several operations start in one, they take its arrows in turn.
    """
    calls, tails, heads, _ = parts = [tables[key] for key in ("calls", "tails", "heads", "operations")]
    times, moment = np.unique(np.concatenate([rows["ts"] for rows in parts]), return_inverse=True)
    points = np.concatenate([rows["lane"] for rows in parts]).astype(np.int64) * len(times) + moment
    call_at, tail_at, head_at, operation_at = np.split(points, np.cumsum([len(rows["ts"]) for rows in parts[:-1]]))

    order = np.argsort(call_at, kind="stable")
    latest = np.append(0, order + 1)[np.searchsorted(call_at[order], tail_at)]
    call_of_arrow = np.zeros(len(tail_at) + len(head_at), np.int64)
    call_of_arrow[tails["arrow"]] = latest * (np.append(-1, calls["lane"])[latest] == tails["lane"])
    call = call_of_arrow[heads["arrow"]]
    call, head_at = call[call > 0], head_at[call > 0]

    order = np.argsort(head_at, kind="stable")
    position = np.minimum(np.searchsorted(head_at[order], operation_at) + _turns(operation_at), len(order))
    return np.append(call[order], 0)[position] * (np.append(head_at[order], -1)[position] == operation_at)


def _turns(keys: Array) -> Array:
    """For each key, how many equal ones come before it."""
    order = np.argsort(keys, kind="stable")
    firsts = run_starts(keys[order])
    turns = np.empty(len(keys), np.intp)
    turns[order] = np.arange(len(keys)) - np.repeat(firsts, run_lengths(firsts, len(keys)))
    return turns
