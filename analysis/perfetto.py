"""One step as a Chrome trace for Perfetto, with its stages drawn over the GPU's records."""

from dataclasses import dataclass, field
from functools import cache
from typing import Any

from .arrays import groups
from .errors import InputError
from .kinds import KINDS, short_name
from .one_step import OneStep, StepRecords
from .reporting import Report


@dataclass
class _Slice:
    name: str
    start: int
    end: int
    args: dict[str, Any] = field(default_factory=dict)


def perfetto_step(report: Report, phase: str | None = None, step: int | None = None) -> dict[str, Any]:
    """By default, the first phase's step of median length. Each stream has a track of stages above one of records."""
    if not report.breakdown:
        raise InputError("the trace holds no GPU work to export")
    phase = next(iter(report.breakdown)) if phase is None else phase
    chosen = report.one_step(phase, step)
    tracks: dict[str, list[_Slice]] = {}
    for device, on_device in groups(chosen.records.device):
        own = chosen.records.take(on_device)
        for stream, on_stream in groups(own.stream):
            records, lane = own.take(on_stream), f"GPU {device} stream {stream}"
            tracks[f"{lane}: stages"] = _stage_slices(chosen, records)
            for number, slices in enumerate(_record_tracks(chosen, records), 1):
                tracks[f"{lane}: records" + f" ({number})" * (number > 1)] = slices

    title = f"{phase} #{chosen.number} ({chosen.process})"
    events: list[dict[str, Any]] = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": title}}]
    for tid, (name, slices) in enumerate(tracks.items(), 2):  # Perfetto would call number 1 the main thread
        place = {"pid": 1, "tid": tid}
        events.append({"ph": "M", "name": "thread_name", **place, "args": {"name": name}})
        for each in slices:
            times = {"ts": each.start / 1e3, "dur": (each.end - each.start) / 1e3}
            events.append({"ph": "X", "name": each.name, **place, **times, "args": each.args})
    return {"displayTimeUnit": "ns", "traceEvents": events}


def _record_tracks(step: OneStep, records: StepRecords) -> list[list[_Slice]]:
    """Perfetto drops slices that overlap without nesting, as dependent launches do, so those get more tracks."""
    tracks: list[list[_Slice]] = []
    shorten = cache(short_name)
    columns = (records.start, records.end, records.name, records.path, records.kind, records.bytes)
    for start, end, name, path, kind, size in zip(*(column.tolist() for column in columns), strict=True):
        details = {"name": step.names[name], "stage": "/".join(step.paths[path]), "kind": KINDS[kind], "bytes": size}
        if (track := next((each for each in tracks if each[-1].end <= start), None)) is None:
            tracks.append(track := [])
        track.append(_Slice(shorten(step.names[name]), start, end, {"record": details}))
    return tracks


def _stage_slices(step: OneStep, records: StepRecords) -> list[_Slice]:
    """Each unbroken run of records in a stage, outer stages first. A slice ends no later than the next begins."""
    slices: list[_Slice] = []
    unfinished: list[_Slice] = []
    for start, end, path_id in zip(records.start.tolist(), records.end.tolist(), records.path.tolist(), strict=True):
        path = step.paths[path_id]
        while tuple(each.name for each in unfinished) != path[: len(unfinished)]:
            finished = unfinished.pop()
            finished.end = min(finished.end, start)
        for name in path[len(unfinished) :]:
            slices.append(_Slice(name, start, end))
            unfinished.append(slices[-1])
        for each in unfinished:
            each.end = max(each.end, end)
    return slices
