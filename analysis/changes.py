"""How one phase changed, per step: the whole step, every stage and every kind."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .breakdown import Phase, Tally, kind_union, stage_union
from .rules import StagePath
from .verdicts import Judgement, Sample, clock_drift, judge
from .wording import distinct_name, milliseconds, signed_percent

TIME_VERDICTS = frozenset({"faster", "slower", "same"})
PRESENCE_VERDICTS = frozenset({"added", "removed"})


class Capture(NamedTuple):
    """A phase of one capture, and its card if the sides crossed over several."""

    phase: Phase
    card: str


@dataclass(frozen=True)
class Change:
    """One row of a comparison. With repeats, each figure is the mean over the captures."""

    before_ms_per_step: float
    after_ms_per_step: float
    before_calls_per_step: float
    after_calls_per_step: float
    change_ms: float
    change_percent: float | None  # none where there was no time before
    low_percent: float | None  # the 95% interval, from repeats
    high_percent: float | None
    verdict: str

    def __str__(self) -> str:
        percent = "" if self.change_percent is None else f" ({signed_percent(self.change_percent)})"
        return f"{milliseconds(self.before_ms_per_step)} → {milliseconds(self.after_ms_per_step)} ms per step{percent}"

    @property
    def moved(self) -> bool:
        return self.verdict not in ("same", "unclear")

    @property
    def interval(self) -> str | None:
        if self.low_percent is None or self.high_percent is None:
            return None
        return f"{signed_percent(self.low_percent).removesuffix('%')} to {signed_percent(self.high_percent)}"

    def to_dict(self) -> dict[str, Any]:
        return {
            "before": {"calls_per_step": self.before_calls_per_step, "ms_per_step": self.before_ms_per_step},
            "after": {"calls_per_step": self.after_calls_per_step, "ms_per_step": self.after_ms_per_step},
            "change_percent": self.change_percent,
            "interval_percent": None if self.low_percent is None else [self.low_percent, self.high_percent],
            "verdict": self.verdict,
        }


@dataclass(frozen=True)
class Replacement:
    """The stages that appeared in one parent, against those that vanished from it.

    Records of the parent's own, outside its stages, take part under the parent's name.
    """

    parent: StagePath
    removed: list[str]
    added: list[str]
    change: Change

    @property
    def name(self) -> str:
        return f"{' + '.join(self.added)} in place of {' + '.join(self.removed)}"

    def to_dict(self) -> dict[str, Any]:
        return {"parent": list(self.parent), "removed": self.removed, "added": self.added, **self.change.to_dict()}


class Finding(NamedTuple):
    name: str
    change: Change


@dataclass(frozen=True)
class PhaseChange:
    before_steps: int  # over all captures
    after_steps: int
    total: Change  # the sum of the durations in a step
    busy: Change
    span: Change
    stages: dict[StagePath, Change]  # in tree order
    kinds: dict[str, Change]
    replacements: list[Replacement]
    parts_comparable: bool  # false if one side hides records in whole graph replays

    def findings(self) -> list[Finding]:
        """The innermost stages that moved, largest change first. A replacement stands for its stages."""
        replaced = {(*each.parent, name) for each in self.replacements for name in each.removed + each.added}
        moved = [path for path, change in self.stages.items() if change.moved]
        ancestors = {path[:length] for path in moved for length in range(len(path))}
        found = [Finding(each.name, each.change) for each in self.replacements]
        innermost = [
            path
            for path in moved
            if path not in ancestors and not any(path[: length + 1] in replaced for length in range(len(path)))
        ]
        found += [Finding(distinct_name(path, innermost), self.stages[path]) for path in innermost]
        return sorted(found, key=lambda finding: -abs(finding.change.change_ms))


def count_rows(phases: list[Phase]) -> int:
    """How many verdicts a phase gets."""
    return 3 + len(stage_union(phases)) + len(kind_union(phases))


def compare_phase(
    before: Sequence[Capture],
    after: Sequence[Capture],
    rows: int,
    withheld: frozenset[str],
    withheld_in_parts: frozenset[str],
) -> PhaseChange:
    """A verdict that is withheld, for the whole step or for its stages and kinds, becomes `unclear`."""
    drift = _drift(before, after)

    def change(tally_of: Callable[[Phase, Any], Tally], key: Any, withheld: frozenset[str]) -> Change:
        old, new = ([_sample(each, tally_of(each.phase, key)) for each in side] for side in (before, after))
        return change_between(old, new, rows, withheld, drift)

    phases = [each.phase for each in (*before, *after)]
    stages = {path: change(_of_stage, path, withheld_in_parts) for path in stage_union(phases)}
    by_parent: dict[StagePath, dict[str, list[str]]] = defaultdict(lambda: {"removed": [], "added": []})
    for path, each in stages.items():
        if each.verdict in PRESENCE_VERDICTS:
            by_parent[path[:-1]][each.verdict].append(path[-1])
    replacements = []
    for parent, names in by_parent.items():
        parts = [(_of_stage, (*parent, name)) for name in names["removed"] + names["added"]]
        if any(parent in phase.kernels for phase in phases):
            own = change(_of_own_records, parent, withheld_in_parts)
            if which := _side_of_own_records(own, *(_own_kernels(side, parent) for side in (before, after))):
                names[which].append(parent[-1] if own.verdict == which else f"part of {parent[-1]}")
                parts.append((_of_own_records, parent))
        if all(names.values()):
            replacements.append(Replacement(parent, **names, change=change(_of_parts, parts, withheld_in_parts)))
    return PhaseChange(
        before_steps=sum(each.phase.steps for each in before),
        after_steps=sum(each.phase.steps for each in after),
        total=change(Phase.whole_step, "ns", withheld),
        busy=change(Phase.whole_step, "busy_ns", withheld),
        span=change(Phase.whole_step, "span_ns", withheld),
        stages=stages,
        kinds={kind: change(_of_kind, kind, withheld_in_parts) for kind in kind_union(phases)},
        replacements=replacements,
        parts_comparable=not withheld_in_parts & PRESENCE_VERDICTS,
    )


def change_between(
    before: list[Sample], after: list[Sample], rows: int, withheld: frozenset[str], drift: float = 0
) -> Change:
    before, after = (side or [Sample(1, 0, 0, 0, 0)] for side in (before, after))
    judgement = judge(before, after, rows, drift)
    if judgement.verdict in withheld:
        judgement = Judgement("unclear")
    old, new = (statistics.fmean(sample.ns for sample in side) for side in (before, after))
    low, high = (100 * ns / old for ns in judgement.interval_ns) if judgement.interval_ns and old else (None, None)
    return Change(
        before_ms_per_step=old / 1e6,
        after_ms_per_step=new / 1e6,
        before_calls_per_step=statistics.fmean(sample.calls for sample in before),
        after_calls_per_step=statistics.fmean(sample.calls for sample in after),
        change_ms=(new - old) / 1e6,
        change_percent=100 * (new - old) / old if old else None,
        low_percent=low,
        high_percent=high,
        verdict=judgement.verdict,
    )


def _drift(before: Sequence[Capture], after: Sequence[Capture]) -> float:
    """How far the innermost stages moved together, where no repeats show how far captures differ."""
    if min(len(before), len(after)) != 1:
        return 0
    old, new = before[0].phase, after[0].phase
    parents = {path[:-1] for phase in (old, new) for path in phase.stages}
    return clock_drift(
        new.ms_per_step(new.stages[path].ns) / old.ms_per_step(tally.ns) - 1
        for path, tally in old.stages.items()
        if tally.ns and path in new.stages and path not in parents
    )


def _own_kernels(side: Sequence[Capture], path: StagePath) -> set[str]:
    return {kernel.name for each in side for kernel in each.phase.kernels.get(path, ())}


def _side_of_own_records(own: Change, old_kernels: set[str], new_kernels: set[str]) -> str | None:
    """Whether some or all of a parent's own records were "removed" or "added"."""
    if own.verdict in PRESENCE_VERDICTS:
        return own.verdict
    more_calls = own.after_calls_per_step - own.before_calls_per_step
    if own.verdict == "faster" and (more_calls < 0 or old_kernels - new_kernels):
        return "removed"
    return "added" if own.verdict == "slower" and (more_calls > 0 or new_kernels - old_kernels) else None


def _of_stage(phase: Phase, path: StagePath) -> Tally:
    return phase.stages.get(path, Tally())


def _of_own_records(phase: Phase, path: StagePath) -> Tally:
    """Their deviation is not kept, but those of the stage and its children together bound it."""
    kernels, whole = phase.kernels.get(path, ()), _of_stage(phase, path)
    if not kernels:
        return Tally()
    children = [tally for child, tally in phase.stages.items() if child[:-1] == path]
    ns = sum(kernel.ns for kernel in kernels)
    deviation_ns = sum(tally.step_deviation_ns for tally in (whole, *children))
    return Tally(sum(kernel.calls for kernel in kernels), ns, min(ns, whole.busy_ns), deviation_ns)


def _of_parts(phase: Phase, parts: list[tuple[Callable[[Phase, StagePath], Tally], StagePath]]) -> Tally:
    """The sum of the parts' deviations bounds that of their sum."""
    calls, ns, busy_ns, deviation_ns, _ = map(sum, zip(*(of(phase, path) for of, path in parts), strict=True))
    return Tally(calls, ns, busy_ns, deviation_ns)


def _of_kind(phase: Phase, kind: str) -> Tally:
    return phase.kinds.get(kind, Tally())


def _sample(capture: Capture, tally: Tally) -> Sample:
    steps = capture.phase.steps
    means = tally.calls / steps, tally.ns / steps, tally.busy_ns / steps
    return Sample(steps, *means, tally.step_deviation_ns, capture.card)
