"""Adding up attributed work: for each phase its steps, its tree of stages, its kinds and its kernels."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from .arrays import Array, Columns, dense_codes, min_by, pair_codes, previous_reach, sum_by
from .attribution import Attribution, Work
from .kinds import KINDS
from .labels import OUTSIDE_STEPS, PHASE_ORDER
from .rules import StagePath
from .step_times import StepTimes, time_steps


class Tally(NamedTuple):
    """Sums over all steps of a phase."""

    calls: int = 0
    ns: int = 0
    busy_ns: int = 0  # overlap within a step counted once
    step_deviation_ns: float = 0.0  # the standard deviation of `ns` from step to step
    inferred: bool = False


class KernelTally(NamedTuple):
    name: str
    kind: str
    calls: int
    ns: int


@dataclass(frozen=True)
class StepSize:
    """The steps of a phase whose labels give one batch size and token count."""

    batch: int | None
    tokens: int | None
    steps: int
    ns: int


@dataclass(frozen=True, eq=False)
class Phase:
    """Small enough to send between processes: it holds figures by step, stage and kernel, but no records."""

    times: StepTimes
    step_ids: Array  # into `Attribution.steps`
    sizes: list[StepSize]
    whole_replays: int
    stages: dict[StagePath, Tally] = field(default_factory=dict)  # nested stages included; in tree order
    kinds: dict[str, Tally] = field(default_factory=dict)
    kernels: dict[StagePath, list[KernelTally]] = field(default_factory=dict)  # by innermost stage; longest first

    @property
    def steps(self) -> int:
        return len(self.step_ids)

    def total(self, column: str) -> int:
        """The sum over all steps of a column of `StepTimes`."""
        return int(getattr(self.times, column).sum())

    def whole_step(self, column: str = "ns") -> Tally:
        deviation = float(np.std(getattr(self.times, column), ddof=1)) if self.steps > 1 else 0.0
        busy = self.total("busy_ns" if column == "ns" else column)
        return Tally(self.total("calls"), self.total(column), busy, deviation)

    def ms_per_step(self, ns: int) -> float:
        return ns / self.steps / 1e6


@dataclass(frozen=True, eq=False)
class _Cells(Columns):
    """The work summed by step, innermost stage and name. Everything but overlap can be added up from these."""

    step: Array
    path: Array
    name: Array
    kind: Array
    calls: Array
    ns: Array
    inferred: Array
    first_row: Array


def break_down(attribution: Attribution) -> dict[str, Phase]:
    if not attribution.steps:
        return {}
    times, overlapping_rows = time_steps(attribution)
    names = sorted({step.label.phase for step in attribution.steps}, key=phase_rank)
    phase_of_step = np.array([names.index(step.label.phase) for step in attribution.steps])
    phases = [_new_phase(attribution, times, np.flatnonzero(phase_of_step == number)) for number in range(len(names))]

    cells, overlapping = _sum_into_cells(attribution.work), attribution.work.take(overlapping_rows)
    for phase, kind, tally, _ in _tallies(phase_of_step, cells, cells.kind, overlapping, overlapping.kind):
        phases[phase].kinds[KINDS[kind]] = tally
    _add_stages(phases, attribution, phase_of_step, cells, overlapping)
    _add_kernels(phases, attribution, phase_of_step, cells)
    return dict(zip(names, phases, strict=True))


def stage_union(phases: list[Phase]) -> list[StagePath]:
    """The stages of all in tree order. One that only a later capture has follows the sibling that it ran after."""
    places: dict[StagePath, tuple[tuple[int, ...], ...]] = {(): ()}
    for number, phase in enumerate(phases):
        last_child: dict[StagePath, tuple[int, ...]] = {}
        for position, path in enumerate(phase.stages):
            if path in places:
                last_child[path[:-1]] = places[path][-1]
            else:
                places[path] = (*places[path[:-1]], (*last_child.get(path[:-1], ()), -number, position))
    return sorted(places, key=places.__getitem__)[1:]


def kind_union(phases: list[Phase]) -> list[str]:
    return [kind for kind in KINDS if any(kind in phase.kinds for phase in phases)]


def phase_rank(name: str) -> tuple[bool, int, str]:
    return name == OUTSIDE_STEPS, PHASE_ORDER.index(name) if name in PHASE_ORDER else len(PHASE_ORDER), name


def _new_phase(attribution: Attribution, times: StepTimes, step_ids: Array) -> Phase:
    steps = [attribution.steps[number] for number in step_ids.tolist()]
    by_size = defaultdict(list)
    for step, ns in zip(steps, times.ns[step_ids].tolist(), strict=True):
        by_size[step.label.batch, step.label.tokens].append(ns)
    sizes = [StepSize(batch, tokens, len(ns), sum(ns)) for (batch, tokens), ns in by_size.items()]
    sizes.sort(key=lambda size: (size.tokens or 0, size.batch or 0))
    return Phase(times.take(step_ids), step_ids, sizes, sum(step.whole_replays for step in steps))


def _sum_into_cells(work: Work) -> _Cells:
    *_, identity = pair_codes(work.name * len(KINDS) + work.kind, work.path)
    steps, _, codes = pair_codes(work.step, identity)
    first_row = min_by(codes, np.arange(len(work)), len(steps))
    return _Cells(
        step=steps,
        path=work.path[first_row],
        name=work.name[first_row],
        kind=work.kind[first_row],
        calls=np.bincount(codes),
        ns=sum_by(codes, work.end - work.start, len(steps)),
        inferred=np.bincount(codes[work.inferred], minlength=len(steps)),
        first_row=first_row,
    )


def _tallies(
    phase_of_step: Array, cells: _Cells, cell_group: Array, overlapping: Work, overlapping_group: Array
) -> Iterator[tuple[int, int, Tally, int]]:
    """For each phase and group: the phase, the group, its tally and its first row of work."""
    both = np.concatenate([cell_group, overlapping_group])
    step, group, codes = pair_codes(np.concatenate([cells.step, overlapping.step]), both)
    cell_codes, overlapping_codes = np.split(codes, [len(cells)])
    step_ns = sum_by(cell_codes, cells.ns, len(step))

    order = np.argsort(overlapping_codes, kind="stable")
    lane, start, end = overlapping_codes[order], overlapping.start[order], overlapping.end[order]
    counted_twice = np.clip(previous_reach(lane, start, end), start, end) - start
    step_busy = step_ns - sum_by(lane, counted_twice, len(step))

    phase, group, total_codes = pair_codes(phase_of_step[step], group)
    count, cell_codes = len(phase), total_codes[cell_codes]
    ns = sum_by(total_codes, step_ns, count)
    steps = np.bincount(phase_of_step)[phase]
    mean = ns / steps
    absent_steps = steps - np.bincount(total_codes)
    squares = np.bincount(total_codes, (step_ns - mean[total_codes]) ** 2) + absent_steps * mean**2
    columns = (
        sum_by(cell_codes, cells.calls, count),
        ns,
        sum_by(total_codes, step_busy, count),
        np.sqrt(squares / np.maximum(steps - 1, 1)),
        sum_by(cell_codes, cells.inferred, count) > 0,
    )
    tallies = map(Tally, *(column.tolist() for column in columns))
    return zip(
        phase.tolist(), group.tolist(), tallies, min_by(cell_codes, cells.first_row, count).tolist(), strict=True
    )


def _add_stages(
    phases: list[Phase], attribution: Attribution, phase_of_step: Array, cells: _Cells, overlapping: Work
) -> None:
    paths = attribution.paths.paths
    parent, depth = np.array(attribution.paths.parents), np.array([len(path) for path in paths])
    ancestor = np.arange(len(paths))
    children: dict[tuple[int, int], list[tuple[int, int, Tally]]] = defaultdict(list)
    for level in range(int(depth[cells.path].max()), 0, -1):
        while (too_deep := depth[ancestor] > level).any():
            ancestor[too_deep] = parent[ancestor[too_deep]]
        some, others = cells.take(depth[cells.path] >= level), overlapping.take(depth[overlapping.path] >= level)
        for phase, stage, tally, first_row in _tallies(
            phase_of_step, some, ancestor[some.path], others, ancestor[others.path]
        ):
            children[phase, attribution.paths.parents[stage]].append((first_row, stage, tally))

    def add_subtree(phase: int, root: int) -> None:
        for _, stage, tally in sorted(children.get((phase, root), ())):  # in the order in which they first ran
            phases[phase].stages[paths[stage]] = tally
            add_subtree(phase, stage)

    for phase in range(len(phases)):
        add_subtree(phase, attribution.paths.id(()))


def _add_kernels(phases: list[Phase], attribution: Attribution, phase_of_step: Array, cells: _Cells) -> None:
    *_, stage = pair_codes(phase_of_step[cells.step], cells.path)
    stages, _, codes = pair_codes(stage, dense_codes(cells.name * len(KINDS) + cells.kind)[1])
    sample = cells.take(min_by(codes, np.arange(len(cells)), len(stages)))
    sums = (sum_by(codes, column, len(stages)) for column in (cells.calls, cells.ns))
    columns = (phase_of_step[sample.step], sample.path, sample.name, sample.kind, *sums)
    for phase, path, name, kind, calls, ns in zip(*(column.tolist() for column in columns), strict=True):
        kernel = KernelTally(attribution.trace.names[name], KINDS[kind], calls, ns)
        phases[phase].kernels.setdefault(attribution.paths.paths[path], []).append(kernel)
    for each in phases:
        for kernels in each.kernels.values():
            kernels.sort(key=lambda kernel: (-kernel.ns, kernel.name, kernel.kind))
