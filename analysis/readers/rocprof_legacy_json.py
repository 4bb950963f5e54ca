"""rocprof v1's results.json: the tables of results.db as Chrome events, with arrows in place of ids."""

from bisect import bisect_left
from collections import defaultdict
from typing import Any

import msgspec
import numpy as np

from ..arrays import Array
from ..model import Calls, Trace
from .builder import TraceBuilder
from .chrome_json import ChromeTrace
from .files import TraceFile, UnreadableError
from .rocprof_legacy import add_dispatches, add_operations, add_ranges


class _Event(msgspec.Struct, gc=False):
    ph: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float | str = 0
    id: int | str = 0
    args: dict[str, Any] = {}

    @property
    def point(self) -> tuple[str, str, float]:
        return str(self.pid), str(self.tid), float(self.ts)


def read(file: TraceFile) -> Trace:
    events = [event for batch in ChromeTrace(file, _Event) for event in batch]
    try:
        return _build(events)
    except (ValueError, TypeError, OverflowError) as error:
        raise UnreadableError(f"an event is malformed ({error})") from error


def _build(events: list[_Event]) -> Trace:
    builder = TraceBuilder("rocprof v1 JSON")
    lanes = {str(event.pid): str(event.args.get("name")) for event in events if event.name == "process_name"}
    tables = defaultdict(list)
    for event in events:
        if event.ph == "X" and "BeginNs" in event.args:
            tables[_table_of(event, lanes.get(str(event.pid), ""))].append(event)

    calls, operations = sorted(tables["calls"], key=lambda call: call.point), tables["operations"]
    rows = _columns(calls, thread="tid")
    builder.add(Calls, name=builder.name_ids(rows.pop("name")), correlation=np.arange(len(calls)) + 1, **rows)
    rows = _columns(operations, end="EndNs", device="dev-id", stream="queue-id")
    if not add_operations(builder, rows | {"correlation": _follow_arrows(events, calls, operations)}):
        place = {"end": "EndNs", "device": "gpu-id", "stream": "queue-id"}
        add_dispatches(builder, _columns(tables["dispatches"], thread="tid", launched="DispatchNs", **place))
    add_ranges(builder, _columns(tables["ranges"], thread="tid", end="EndNs"))
    return builder.finish()


def _table_of(event: _Event, lane: str) -> str:
    if "KernelName" in event.args or "DispatchNs" in event.args:
        return "dispatches"
    if lane.startswith("Markers"):
        return "ranges"
    return "operations" if lane.startswith(("GPU", "COPY")) or "dev-id" in event.args else "calls"


def _columns(events: list[_Event], **arguments: str) -> dict[str, Array]:
    columns = {
        key: np.array([int(event.args.get(argument) or 0) for event in events], np.int64)
        for key, argument in {"start": "BeginNs", **arguments}.items()
    }
    return columns | {"name": np.array([event.name for event in events], object), "process": np.zeros(len(events), int)}


def _follow_arrows(events: list[_Event], calls: list[_Event], operations: list[_Event]) -> Array:
    """An arrow leaves a call, at its end at the latest, and points at the microsecond in which its operation starts."""
    call_points = [call.point for call in calls]
    tails = {event.id: event.point for event in events if event.ph == "s"}
    calls_by_target = defaultdict(list)
    for event in events:
        if event.ph in ("t", "f") and (tail := tails.get(event.id)):
            position = bisect_left(call_points, tail)  # the call before it has this number, as they count from 1
            if position and call_points[position - 1][:2] == tail[:2]:
                calls_by_target[event.point].append(position)
    found = (calls_by_target.get(operation.point) for operation in operations)
    return np.array([numbers.pop(0) if numbers else 0 for numbers in found], np.int64)
