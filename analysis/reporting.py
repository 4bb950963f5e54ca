"""The report: one capture's breakdown, as DataFrames and as JSON."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import asdict, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from .arrays import Array
from .attribution import Attribution
from .breakdown import Phase
from .errors import InputError
from .frames import frame
from .kinds import KINDS, short_name
from .labels import OUTSIDE_STEPS, WITHOUT_STEPS
from .model import Category, Trace, merge_traces
from .one_step import OneStep, StepRecords
from .ranks import Rank, compare_ranks, stage_spread
from .readers import PathLike
from .reading import Part, read_summary
from .rows import STEP_SUMS, kernel_rows, kind_rows, phase_figures, rank_stage_rows, stage_rows
from .rules import Rules, load_rules
from .summary import Summary
from .tables import printable
from .wording import counted, milliseconds

if TYPE_CHECKING:
    import pandas

SCHEMA = 1
TOP_KERNELS = 5  # for each stage, in JSON
DIFFERENT_SIZE = 1.25
UNEVEN_STEPS = 2.0
NOTABLE_OVERLAP = 0.05

_TALLY_COLUMNS = ("calls", "ns", "busy_ns", "calls_per_step", "ms_per_step", "percent")
_PHASE_COLUMNS = ("phase", "steps", "calls", *STEP_SUMS, "calls_per_step", "ms_per_step", "whole_replays")


def report(
    *sources: PathLike | Trace, rules: PathLike | Rules | None = None, executor: Executor | None = None
) -> "Report":
    """The breakdown of a trace. Several files, or a folder, are the ranks of one job.

    They are read on `executor`; by default in local processes, where they are large enough to repay starting those.
    """
    if not isinstance(rules, Rules):
        rules = Rules() if rules is None else load_rules(rules)
    return Report(*read_summary(sources, rules, executor))


class Report:
    """docs/attribution.md lists the columns of each DataFrame."""

    def __init__(self, summary: Summary, parts: Sequence[Part]) -> None:
        self.summary, self._parts = summary, parts
        self._first_steps = np.cumsum([0, *(part.steps for part in parts)])
        self.metadata, self.totals = summary.metadata, summary.totals
        self.breakdown: dict[str, Phase] = summary.breakdown
        self.by_rank: dict[str, list[Rank]] = compare_ranks(summary.rank_work, summary.processes)
        self.warnings = [*map(printable, summary.warnings), *summary.attribution_warnings]
        if not self.breakdown:
            self.warnings.insert(0, f"The trace holds no GPU work. {summary.why_no_work}")
        for name, phase in self.breakdown.items():
            self.warnings += _phase_warnings(name, phase)

    def __repr__(self) -> str:
        phases = ", ".join(f"{name} ({counted(phase.steps, 'step')})" for name, phase in self.breakdown.items())
        return f"<Report: {phases or 'no GPU work'}>"

    @cached_property
    def trace(self) -> Trace:
        return merge_traces([part.load().trace for part in self._parts])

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
        return frame(rows, ("phase", "step", "process", "label", "batch", "tokens", "start_ns", "calls", *STEP_SUMS))

    @cached_property
    def ranks(self) -> "pandas.DataFrame":
        rows = [{"phase": name, **vars(rank)} for name, ranks in self.by_rank.items() for rank in ranks]
        return frame(rows, ("phase", *(column for column in Rank.__dataclass_fields__ if column != "stages")))

    @cached_property
    def rank_stages(self) -> "pandas.DataFrame":
        rows = [{"phase": name, **row} for name, ranks in self.by_rank.items() for row in rank_stage_rows(ranks)]
        return frame(rows, ("phase", "rank", "path", "stage", "depth", "ms_per_step"))

    @cached_property
    def records(self) -> "pandas.DataFrame":
        """Every record with its phase, step and stage."""
        parts = [self._record_columns(number, part.load()) for number, part in enumerate(self._parts)]
        return frame({key: np.concatenate([part[key] for part in parts]) for key in parts[0]})

    def timeline(self, phase: str, step: int | None = None) -> "pandas.DataFrame":
        """The records of one step, timed from its start. By default, the step whose span is the phase's median."""
        _, part, attribution = self._find_step(phase, step)
        return frame(self._record_columns(part, attribution))

    def one_step(self, phase: str, step: int | None = None) -> OneStep:
        """What `timeline` gives, as arrays of integers: a step may have millions of records."""
        number, part, attribution = self._find_step(phase, step)
        trace, work = attribution.trace, attribution.work
        place = (column[work.record] for column in (trace.records.device, trace.records.stream, trace.records.bytes))
        records = StepRecords(work.start, work.end, work.name, work.path, work.kind, *place)
        process = self.summary.steps[self._first_steps[part] + work.step[0]].process
        return OneStep(number, self.summary.processes[process], records, trace.names, attribution.paths.paths)

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "warnings": self.warnings,
            "metadata": self.metadata,
            "totals": self.totals,
            "records_without_launch": self.summary.without_launch,
            "phases": {name: self._phase_document(name) for name in self.breakdown},
        }

    def _phase_document(self, name: str) -> dict[str, Any]:
        phase, ranks = self.breakdown[name], self.by_rank.get(name, [])
        stages = []
        for row in stage_rows(phase):
            del row["stage"], row["depth"]
            kernels = [kernel._asdict() for kernel in phase.kernels.get(row["path"], [])[:TOP_KERNELS]]
            spread = asdict(stage_spread(ranks, row["path"])) if ranks else {}
            stages.append(row | spread | {"path": list(row["path"]), "top_kernels": kernels})
        return {
            **phase_figures(phase),
            "stages": stages,
            "kinds": {row.pop("kind"): row for row in kind_rows(phase)},
            "sizes": [asdict(size) for size in phase.sizes if size.batch is not None or size.tokens is not None],
            "per_step": list(self._step_rows(name)),
            "ranks": [
                vars(rank) | {"stages": [{"path": list(path), "ms_per_step": ms} for path, ms in rank.stages.items()]}
                for rank in ranks
            ],
        }

    def _step_rows(self, name: str) -> Iterator[dict[str, Any]]:
        phase = self.breakdown[name]
        columns = {key: column.tolist() for key, column in vars(phase.times).items()}
        for number, step_id in enumerate(phase.step_ids.tolist()):
            step = self.summary.steps[step_id]
            yield {
                "step": number,
                "process": self.summary.processes[step.process],
                "label": step.name,
                "batch": step.label.batch,
                "tokens": step.label.tokens,
                **{key: column[number] for key, column in columns.items()},
            }

    def _find_step(self, phase: str, step: int | None) -> tuple[int, int, Attribution]:
        """The step's number in its phase, the part that holds it, and that part with only the step's work."""
        if phase not in self.breakdown:
            raise InputError(f"no phase {phase!r}; the trace has: {', '.join(self.breakdown) or 'none'}")
        times, step_ids = self.breakdown[phase].times, self.breakdown[phase].step_ids
        if step is None:
            step = int(np.argsort(times.span_ns, kind="stable")[(len(times) - 1) // 2])
        elif not 0 <= step < len(times):
            raise InputError(f"no step {step} in {phase}, which has {counted(len(times), 'step')}, counted from 0")
        part = int(np.searchsorted(self._first_steps, step_ids[step], "right")) - 1
        attribution, own_id = self._parts[part].load(), step_ids[step] - self._first_steps[part]
        work = attribution.work.take(slice(*np.searchsorted(attribution.work.step, [own_id, own_id + 1])))
        work = replace(work, start=work.start - times.start_ns[step], end=work.end - times.start_ns[step])
        return step, part, replace(attribution, work=work)

    def _record_columns(self, part: int, attribution: Attribution) -> dict[str, Array]:
        trace, work, paths, steps = attribution.trace, attribution.work, attribution.paths.paths, self.summary.steps
        records, step = trace.records.take(work.record), work.step + self._first_steps[part]
        number_in_phase = np.zeros(len(steps), np.int64)
        for phase in self.breakdown.values():
            number_in_phase[phase.step_ids] = np.arange(phase.steps)
        return {
            "phase": _look_up([each.label.phase for each in steps], step),
            "step": number_in_phase[step],
            "start_ns": work.start,
            "duration_ns": work.end - work.start,
            "name": _look_up(trace.names, work.name),
            "short_name": trace.map_names(work.name, short_name, object),
            "category": _look_up([category.name.lower() for category in Category], work.category),
            "kind": _look_up(list(KINDS), work.kind),
            "path": _look_up(paths, work.path),
            "stage": _look_up([path[-1] if path else "" for path in paths], work.path),
            "inferred": work.inferred,
            "process": _look_up([self.summary.processes[each.process] for each in steps], step),
            "device": records.device,
            "stream": records.stream,
            "bytes": records.bytes,
        }


def _look_up(values: list[Any], codes: Array) -> Array:
    return np.fromiter(values, object, len(values))[codes]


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
