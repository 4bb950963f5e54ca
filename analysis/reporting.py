"""The report: one capture's breakdown, as DataFrames and as JSON."""

import heapq
import os
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from .arrays import Array, sum_by
from .attribution import Attribution, attribute
from .breakdown import Phase, Tally, break_down
from .errors import InputError
from .frames import frame
from .kinds import KINDS, short_name
from .labels import OUTSIDE_STEPS, WITHOUT_STEPS
from .launches import ENCLOSING_RANGE
from .model import Category, Trace, merge_traces
from .readers import read_trace
from .rules import Rules, StagePath, load_rules
from .tables import printable
from .wording import counted, milliseconds

if TYPE_CHECKING:
    import pandas

PathLike = str | os.PathLike[str]
SCHEMA = 1
TOP_KERNELS = 5  # for each stage, in JSON
DIFFERENT_SIZE = 1.25
UNEVEN_STEPS = 2.0
NOTABLE_OVERLAP = 0.05

_STEP_SUMS = ("ns", "busy_ns", "span_ns", "idle_ns", "host_wait_ns", "exposed_communication_ns", "copy_bytes")
_TALLY_COLUMNS = ("calls", "ns", "busy_ns", "calls_per_step", "ms_per_step", "percent")
_PHASE_COLUMNS = ("phase", "steps", "calls", *_STEP_SUMS, "calls_per_step", "ms_per_step", "whole_replays")


def report(*sources: PathLike | Trace, rules: PathLike | Rules | None = None) -> "Report":
    """The breakdown of a trace. Several files, or a folder, are the ranks of one job."""
    if not isinstance(rules, Rules):
        rules = Rules() if rules is None else load_rules(rules)
    traces = [source for source in sources if isinstance(source, Trace)]
    paths = [source for source in sources if not isinstance(source, Trace)]
    if paths or not traces:
        traces.append(read_trace(*paths))
    return Report(attribute(merge_traces(traces), rules))


class Report:
    """docs/attribution.md lists the columns of each DataFrame."""

    def __init__(self, attribution: Attribution) -> None:
        self._attribution = attribution
        self.trace = attribution.trace
        self.metadata = self.trace.metadata
        self.breakdown: dict[str, Phase] = break_down(attribution)
        self.warnings = [*map(printable, self.trace.warnings), *attribution.warnings]
        if not self.breakdown:
            self.warnings.insert(0, f"The trace holds no GPU work. {_why_no_work(self.trace)}")
        for name, phase in self.breakdown.items():
            self.warnings += _phase_warnings(name, phase)

    def __repr__(self) -> str:
        phases = ", ".join(f"{name} ({counted(phase.steps, 'step')})" for name, phase in self.breakdown.items())
        return f"<Report: {phases or 'no GPU work'}>"

    @cached_property
    def totals(self) -> dict[str, dict[str, int]]:
        records = self.trace.records
        calls = np.bincount(records.category, minlength=len(Category))
        ns = sum_by(records.category, records.end - records.start, len(Category))
        return {each.name.lower(): {"calls": int(calls[each]), "ns": int(ns[each])} for each in Category}

    @cached_property
    def phases(self) -> "pandas.DataFrame":
        return frame(
            [{"phase": name, **phase_figures(phase)} for name, phase in self.breakdown.items()], _PHASE_COLUMNS
        )

    @cached_property
    def stages(self) -> "pandas.DataFrame":
        rows = [{"phase": name, **row} for name, phase in self.breakdown.items() for row in stage_rows(phase)]
        return frame(rows, ("phase", "path", "stage", "depth", *_TALLY_COLUMNS, "self_ns", "inferred"))

    @cached_property
    def kinds(self) -> "pandas.DataFrame":
        rows = [{"phase": name, **row} for name, phase in self.breakdown.items() for row in kind_rows(phase)]
        return frame(rows, ("phase", "kind", *_TALLY_COLUMNS))

    @cached_property
    def kernels(self) -> "pandas.DataFrame":
        rows = [{"phase": name, **row} for name, phase in self.breakdown.items() for row in kernel_rows(phase)]
        figures = [column for column in _TALLY_COLUMNS if column != "busy_ns"]
        return frame(rows, ("phase", "path", "stage", "name", "short_name", "kind", *figures))

    @cached_property
    def steps(self) -> "pandas.DataFrame":
        rows = [{"phase": name, **row} for name in self.breakdown for row in self._step_rows(name)]
        return frame(rows, ("phase", "step", "process", "label", "batch", "tokens", "start_ns", "calls", *_STEP_SUMS))

    @cached_property
    def records(self) -> "pandas.DataFrame":
        """Every record with its phase, step and stage."""
        return self._record_frame(slice(None), origin=0)

    def timeline(self, phase: str, step: int | None = None) -> "pandas.DataFrame":
        """The records of one step, timed from its start. By default, the step whose span is the phase's median."""
        if phase not in self.breakdown:
            raise InputError(f"no phase {phase!r}; the trace has: {', '.join(self.breakdown) or 'none'}")
        times, step_ids = self.breakdown[phase].times, self.breakdown[phase].step_ids
        if step is None:
            step = int(np.argsort(times.span_ns, kind="stable")[(len(times) - 1) // 2])
        elif not 0 <= step < len(times):
            raise InputError(f"no step {step} in {phase}, which has {counted(len(times), 'step')}, counted from 0")
        first, last = np.searchsorted(self._attribution.work.step, [step_ids[step], step_ids[step] + 1])
        return self._record_frame(slice(first, last), origin=int(times.start_ns[step]))

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "warnings": self.warnings,
            "metadata": self.metadata,
            "totals": self.totals,
            "records_without_launch": self._attribution.without_launch,
            "phases": {name: self._phase_document(name) for name in self.breakdown},
        }

    def _phase_document(self, name: str) -> dict[str, Any]:
        phase = self.breakdown[name]
        stages = []
        for row in stage_rows(phase):
            del row["stage"], row["depth"]
            kernels = [kernel._asdict() for kernel in phase.kernels.get(row["path"], [])[:TOP_KERNELS]]
            stages.append(row | {"path": list(row["path"]), "top_kernels": kernels})
        return {
            **phase_figures(phase),
            "stages": stages,
            "kinds": {row.pop("kind"): row for row in kind_rows(phase)},
            "sizes": [asdict(size) for size in phase.sizes if size.batch is not None or size.tokens is not None],
            "per_step": list(self._step_rows(name)),
        }

    def _step_rows(self, name: str) -> Iterator[dict[str, Any]]:
        phase = self.breakdown[name]
        columns = {key: column.tolist() for key, column in vars(phase.times).items()}
        for number, step_id in enumerate(phase.step_ids.tolist()):
            step = self._attribution.steps[step_id]
            yield {
                "step": number,
                "process": self.trace.processes[step.process],
                "label": step.name,
                "batch": step.label.batch,
                "tokens": step.label.tokens,
                **{key: column[number] for key, column in columns.items()},
            }

    def _record_frame(self, rows: slice, origin: int) -> "pandas.DataFrame":
        attribution = self._attribution
        work = attribution.work.take(rows)
        records = self.trace.records.take(work.record)
        number_in_phase = np.zeros(len(attribution.steps), np.int64)
        for phase in self.breakdown.values():
            number_in_phase[phase.step_ids] = np.arange(phase.steps)
        paths = attribution.paths.paths
        return frame(
            {
                "phase": _look_up([step.label.phase for step in attribution.steps], work.step),
                "step": number_in_phase[work.step],
                "start_ns": work.start - origin,
                "duration_ns": work.end - work.start,
                "name": _look_up(self.trace.names, work.name),
                "short_name": self.trace.map_names(work.name, short_name, object),
                "category": _look_up([category.name.lower() for category in Category], work.category),
                "kind": _look_up(list(KINDS), work.kind),
                "path": _look_up(paths, work.path),
                "stage": _look_up([path[-1] if path else "" for path in paths], work.path),
                "inferred": work.inferred,
                "process": _look_up(self.trace.processes, records.process),
                "device": records.device,
                "stream": records.stream,
                "bytes": records.bytes,
            }
        )


def _look_up(values: list[Any], codes: Array) -> Array:
    return np.fromiter(values, object, len(values))[codes]


def phase_figures(phase: Phase) -> dict[str, Any]:
    return {
        "steps": phase.steps,
        **{column: phase.total(column) for column in ("calls", *_STEP_SUMS)},
        "calls_per_step": phase.total("calls") / phase.steps,
        "ms_per_step": phase.ms_per_step(phase.total("ns")),
        "whole_replays": phase.whole_replays,
    }


def stage_rows(phase: Phase, paths: Iterable[StagePath] | None = None) -> Iterator[dict[str, Any]]:
    total_ns = phase.total("ns")
    for path in phase.stages if paths is None else paths:
        tally = phase.stages[path]
        self_ns = sum(kernel.ns for kernel in phase.kernels.get(path, ()))
        yield {
            **stage_fields(path),
            **tally_figures(phase, tally, total_ns),
            "self_ns": self_ns,
            "inferred": tally.inferred,
        }


def kind_rows(phase: Phase) -> Iterator[dict[str, Any]]:
    for kind, tally in phase.kinds.items():
        yield {"kind": kind, **tally_figures(phase, tally, phase.total("ns"))}


def kernel_rows(phase: Phase, longest: int | None = None) -> Iterator[dict[str, Any]]:
    """All kernels, stage by stage, or only the `longest` few of the phase."""
    total_ns = phase.total("ns")
    kernels = ((path, kernel) for path in phase.stages for kernel in phase.kernels.get(path, ()))
    for path, kernel in kernels if longest is None else heapq.nlargest(longest, kernels, key=lambda pair: pair[1].ns):
        figures = tally_figures(phase, Tally(kernel.calls, kernel.ns), total_ns)
        del figures["busy_ns"]
        names = {"name": kernel.name, "short_name": short_name(kernel.name), "kind": kernel.kind}
        yield {"path": path, "stage": path[-1], **names, **figures}


def stage_fields(path: StagePath) -> dict[str, Any]:
    return {"path": path, "stage": path[-1], "depth": len(path) - 1}


def tally_figures(phase: Phase, tally: Tally, total_ns: int) -> dict[str, Any]:
    return {
        "calls": tally.calls,
        "ns": tally.ns,
        "busy_ns": tally.busy_ns,
        "calls_per_step": tally.calls / phase.steps,
        "ms_per_step": phase.ms_per_step(tally.ns),
        "percent": 100 * tally.ns / total_ns if total_ns else 0.0,
    }


def _why_no_work(trace: Trace) -> str:
    if calls := int(trace.map_names(trace.calls.name, ENCLOSING_RANGE.__ne__, bool).sum()):
        return f"It has {counted(calls, 'CUDA or HIP call')}, but no kernel, copy or memset was recorded."
    return "It has no CUDA or HIP calls either: the program did not use the GPU, or GPU tracing was off."


def _phase_warnings(name: str, phase: Phase) -> Iterator[str]:
    if name == OUTSIDE_STEPS:
        return
    ns = phase.times.ns
    differing = [
        f"{min(values):,} to {max(values):,} {unit}"
        for unit, key in (("tokens", "tokens"), ("sequences", "batch"))
        if (values := [value for size in phase.sizes if (value := getattr(size, key)) is not None])
        and max(values) > DIFFERENT_SIZE * min(values)
    ]
    if differing:
        yield f"{name}: figures per step average steps of different size ({', '.join(differing)})."
    elif ns.max() > UNEVEN_STEPS * ns.min():
        what = "processes" if name == WITHOUT_STEPS else "steps"
        extremes = f"{milliseconds(ns.min() / 1e6)} to {milliseconds(ns.max() / 1e6)} ms"
        yield f"{name}: the figures average {what} of very different length ({extremes})."
    if (busy := phase.total("busy_ns")) and (overlap := phase.total("ns") / busy - 1) > NOTABLE_OVERLAP:
        yield f"{name}: records overlap, so their durations add up to {overlap:.0%} more than the busy time."
