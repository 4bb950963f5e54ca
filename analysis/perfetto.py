"""One step as a Chrome trace for Perfetto, with its stages drawn over the GPU's records."""

from collections.abc import Iterator
from typing import Any

from .errors import InputError
from .labels import OUTSIDE_STEPS
from .reporting import Report

Event = dict[str, Any]


def perfetto_step(report: Report, phase: str | None = None, step: int | None = None) -> dict[str, Any]:
    """By default, the first phase's step of median length. Each stream has a track of stages above one of records."""
    if phase is None and (phase := next((name for name in report.breakdown if name != OUTSIDE_STEPS), None)) is None:
        raise InputError("the trace holds no GPU work to export")
    records = report.timeline(phase, step)
    title = f"{phase} step {records.step.iloc[0]}, {records.process.iloc[0]}"
    events = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": title}}]
    tracks: dict[str, int] = {}

    def add(track: str, name: str, start: int, end: int, **args: Any) -> None:
        if track not in tracks:
            tid = tracks[track] = len(tracks) + 1
            events.append({"ph": "M", "name": "thread_name", "pid": 1, "tid": tid, "args": {"name": track}})
        times = {"ts": start / 1e3, "dur": (end - start) / 1e3}
        events.append({"ph": "X", "name": name, "pid": 1, "tid": tracks[track], **times, "args": args})

    for (device, stream), own in records.groupby(["device", "stream"]):
        rows, lane = own.to_dict("records"), f"GPU {device} stream {stream}"
        for name, start, end in _stage_spans(rows):
            add(f"{lane}: stages", name, start, end)
        ends: list[int] = []
        for row in rows:
            # Perfetto drops slices that overlap without nesting, as dependent launches do, so those get more tracks.
            free = next((number for number, end in enumerate(ends) if end <= row["start_ns"]), len(ends))
            ends[free : free + 1] = [row["start_ns"] + row["duration_ns"]]
            details = {"name": row["name"], "stage": "/".join(row["path"]), "kind": row["kind"], "bytes": row["bytes"]}
            track = f"{lane}: records" + f" ({free + 1})" * (free > 0)
            add(track, row["short_name"], row["start_ns"], ends[free], record=details)
    return {"displayTimeUnit": "ns", "traceEvents": events}


def _stage_spans(rows: list[dict[str, Any]]) -> Iterator[tuple[str, int, int]]:
    """Each unbroken run of records in a stage, outer stages first. A span ends no later than the next begins."""
    spans: list[list[Any]] = []
    open_spans: list[list[Any]] = []
    for row in rows:
        path, start, end = row["path"], row["start_ns"], row["start_ns"] + row["duration_ns"]
        while open_spans and tuple(span[0] for span in open_spans) != path[: len(open_spans)]:
            closed = open_spans.pop()
            closed[2] = min(closed[2], start)
        for name in path[len(open_spans) :]:
            spans.append([name, start, end])
            open_spans.append(spans[-1])
        for span in open_spans:
            span[2] = max(span[2], end)
    return ((name, start, end) for name, start, end in spans)
