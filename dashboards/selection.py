"""What the figures show: small tables, whose size does not depend on the size of the trace."""

import heapq
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from profile_run.analysis import KINDS, Comparison, Report
from profile_run.analysis.arrays import Array, Columns, groups, previous_reach, run_lengths, run_starts
from profile_run.analysis.changes import Change
from profile_run.analysis.evidence import fusions_of
from profile_run.analysis.labels import OUTSIDE_STEPS
from profile_run.analysis.model import NEVER
from profile_run.analysis.one_step import OneStep
from profile_run.analysis.rules import StagePath
from profile_run.analysis.wording import counted, distinct_name

MOST_PANELS = 3
MOST_ROWS = 10  # bars in a panel, and lanes in a timeline
MOST_SPANS = 1500  # in one side of a timeline
MOST_CAPTURES = 8  # of each side, in the distributions
MOST_POINTS = 60  # for each of those
MOST_NAMED = 3  # changes, in the overall verdict and in a waterfall without a clear one
OTHER_LANE = "other stages"
_VERDICT_WORDS = {"same": "the same", "unclear": "not clearly changed"}


@dataclass(frozen=True)
class Entry:
    """A stage or a kind: its ms per step on each side, and in a comparison how it changed."""

    name: str
    ms: tuple[float, ...]
    change: Change | None = None

    @property
    def moved_ms(self) -> float:
        """The size of the change, if there clearly was one."""
        return abs(self.change.change_ms) if self.change and self.change.moved else 0.0

    @property
    def interest(self) -> tuple[float, float]:
        return self.moved_ms, max(self.ms)


@dataclass(frozen=True)
class Panel:
    """The stages directly inside one parent. Each panel has its own scale, so small stages show beside GEMMs."""

    parent: StagePath
    entries: list[Entry]
    omitted: int

    @property
    def interest(self) -> tuple[float, float]:
        return max(entry.interest for entry in self.entries)


@dataclass(frozen=True, eq=False)
class Spans(Columns):
    """Stretches of a timeline's lanes, each with the number of its records, their time and the first one's name."""

    lane: Array
    start: Array
    end: Array
    records: Array
    ns: Array
    name: Array


@dataclass(frozen=True)
class Timeline:
    lanes: list[str]
    spans: dict[str, Spans]  # by side

    @property
    def merged(self) -> bool:
        return any((spans.records > 1).any() for spans in self.spans.values())


@dataclass(frozen=True)
class StepTimes:
    """One capture's steps, in ms. Of many, evenly spaced quantiles."""

    side: str
    label: str
    ms: list[float]


def sides_of(result: Report | Comparison) -> dict[str, Report]:
    return {"before": result.before, "after": result.after} if isinstance(result, Comparison) else {"trace": result}


def entries_of(result: Report | Comparison, phase: str) -> tuple[dict[StagePath, Entry], list[Entry]]:
    """A phase's stages in tree order, and its kinds."""
    if isinstance(result, Comparison):
        changes = result.changes[phase]
        stages = {path: changed_entry(path[-1], change) for path, change in changes.stages.items()}
        return stages, [changed_entry(kind, change) for kind, change in changes.kinds.items()]
    tallies = result.breakdown[phase]
    stages = {path: Entry(path[-1], (tallies.ms_per_step(tally.ns),)) for path, tally in tallies.stages.items()}
    return stages, [Entry(kind, (tallies.ms_per_step(tally.ns),)) for kind, tally in tallies.kinds.items()]


def changed_entry(name: str, change: Change) -> Entry:
    return Entry(name, (change.before_ms_per_step, change.after_ms_per_step), change)


def fusions_under_review(result: Report | Comparison) -> list[str]:
    before = fusions_of(result.before.metadata) if isinstance(result, Comparison) else []
    return [name for name in fusions_of(list(sides_of(result).values())[-1].metadata) if name not in before]


def overall_verdict(comparison: Comparison) -> str:
    """One line for all phases: the stages that moved most, then the whole steps."""
    if not comparison.screening.trusted:
        return "No verdict: the card was throttled or shared in every capture of a side."
    changes = {name: phase for name, phase in comparison.changes.items() if name != OUTSIDE_STEPS}
    found = [(finding, name) for name, phase in changes.items() for finding in phase.findings()]
    stages, steps = defaultdict(list), defaultdict(list)
    for (stage, change), name in sorted(found, key=lambda pair: -abs(pair[0].change.change_ms)):
        stages[f"{stage} {_VERDICT_WORDS.get(change.verdict, change.verdict)}"].append(name)
    for name, phase in changes.items():
        steps[_VERDICT_WORDS.get(phase.total.verdict, phase.total.verdict)].append(name)
    moved, whole = (
        [words + f" in {_listed(names)}" * (len(changes) > 1) for words, names in each.items()]
        for each in (stages, steps)
    )
    if len(moved) > MOST_NAMED:
        moved[MOST_NAMED:] = [f"{counted(len(moved) - MOST_NAMED, 'more change')} below"]
    return f"{'; '.join(moved) or 'No stage clearly changed'}. The whole step is {'; '.join(whole)}."


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def waterfall(comparison: Comparison, phase: str) -> list[Entry]:
    """Parts that add up to the change of the whole step: the fusions, or else stages and the rest.

    The stages are those that clearly moved. If none did, they are the few that differ most.
    """
    if comparison.increments:
        increments = comparison.increments.items()
        return [changed_entry(name, each.changes[phase].total) for name, each in increments if phase in each.changes]
    change = comparison.changes[phase]
    entries = [changed_entry(*finding) for finding in change.findings()[:MOST_ROWS]]
    if not entries:
        stages = innermost(entries_of(comparison, phase)[0]).values()
        entries = heapq.nlargest(MOST_NAMED, stages, key=lambda entry: abs(entry.ms[1] - entry.ms[0]))
    whole = changed_entry("", change.total)
    rest = tuple(whole.ms[side] - sum(entry.ms[side] for entry in entries) for side in (0, 1))
    return [*entries, Entry("everything else", rest)]


def step_times(result: Report | Comparison, phase: str) -> list[StepTimes]:
    captures = result.captures if isinstance(result, Comparison) else {"trace": [result]}
    rows = []
    for side, runs in captures.items():
        for place, run in enumerate(runs[:MOST_CAPTURES]):
            if phase in run.breakdown:
                ms = run.breakdown[phase].times.ns / 1e6
                points = np.quantile(ms, np.linspace(0, 1, min(len(ms), MOST_POINTS)), method="nearest")
                aside = isinstance(result, Comparison) and place not in result.screening.kept[side]
                label = f"{side} {place + 1}{' (set aside)' * aside}" if len(runs) > 1 else side
                rows.append(StepTimes(side, label, points.tolist()))
    return rows


def most_interesting(stages: Mapping[StagePath, Entry], count: int) -> dict[StagePath, Entry]:
    """Those that moved most and then the largest, in their original order."""
    kept = set(heapq.nlargest(count, stages, key=lambda path: stages[path].interest))
    return {path: entry for path, entry in stages.items() if path in kept}


def innermost(stages: Mapping[StagePath, Entry]) -> dict[StagePath, Entry]:
    parents = {path[:-1] for path in stages}
    return {path: entry for path, entry in stages.items() if path not in parents}


def choose_panels(stages: Mapping[StagePath, Entry]) -> list[Panel]:
    """The places where the tree branches that matter most, outermost first."""
    children: dict[StagePath, dict[StagePath, Entry]] = defaultdict(dict)
    for path, entry in stages.items():
        children[path[:-1]][path] = entry
    panels = [
        Panel(parent, list(most_interesting(siblings, MOST_ROWS).values()), max(0, len(siblings) - MOST_ROWS))
        for parent, siblings in children.items()
        if len(siblings) > 1
    ]
    return sorted(heapq.nlargest(MOST_PANELS, panels, key=lambda panel: panel.interest), key=lambda p: len(p.parent))


def choose_close_up(panels: list[Panel]) -> StagePath:
    """The deepest parent whose stages moved, or else the deepest. The empty path if there is none."""
    ranked = [(panel.interest[0] > 0, len(panel.parent), panel.interest, panel.parent) for panel in panels]
    return max(ranked)[-1] if ranked else ()


def one_visit(step: OneStep, stage: StagePath) -> OneStep:
    """Of the times that a step's records enter `stage`, the one of median length, timed from its start."""
    records = step.records
    inside = np.array([path[: len(stage)] == stage for path in step.paths])[records.path]
    if not inside.any():
        return replace(step, records=records.take(inside))
    starts, ends = [], []
    for _, rows in groups(records.stream):  # work on another stream may run in between without ending a visit
        own = inside[rows]
        firsts = run_starts(np.cumsum(~own)[own])
        starts.append(records.start[rows][own][firsts])
        ends.append(np.maximum.reduceat(records.end[rows][own], firsts))
    start, end = np.concatenate(starts), np.concatenate(ends)
    median = np.argsort(end - start, kind="stable")[(len(start) - 1) // 2]
    visit = records.take(inside & (records.start >= start[median]) & (records.start <= end[median]))
    return replace(step, records=replace(visit, start=visit.start - start[median], end=visit.end - start[median]))


def lay_out(steps: Mapping[str, OneStep], stages: Mapping[StagePath, Entry], most: int = MOST_SPANS) -> Timeline:
    """Give each side's records a lane: their innermost stage or, where there is only one stage, their kind."""
    present = {step.paths[path] for step in steps.values() for path in np.flatnonzero(np.bincount(step.records.path))}
    if len(present) > 1:
        shown = list(most_interesting({path: stages[path] for path in stages if path in present}, MOST_ROWS))
        names = [distinct_name(path, shown) for path in shown] + [OTHER_LANE] * (len(present) > len(shown))
        lanes = [_lanes(step.paths, shown)[step.records.path] for step in steps.values()]
    else:
        kinds = {int(kind) for step in steps.values() for kind in np.flatnonzero(np.bincount(step.records.kind))}
        names = [KINDS[kind] for kind in sorted(kinds)]
        lanes = [_lanes(KINDS, names)[step.records.kind] for step in steps.values()]
    spans = {side: _spans(step, lane, most) for (side, step), lane in zip(steps.items(), lanes, strict=True)}
    return Timeline(names, spans)


def _lanes(keys: Sequence[Hashable], shown: Sequence[Hashable]) -> Array:
    """Each key's place among those shown. All the others share the place after the last."""
    places = {key: place for place, key in enumerate(shown)}
    return np.array([places.get(key, len(shown)) for key in keys], np.int8)


def _spans(step: OneStep, lane: Array, most: int) -> Spans:
    """A span for each record. Past `most`, lanes get equal shares, and the closest neighbours in each are joined."""
    order = np.argsort(lane, kind="stable")
    lane, start, end = lane[order], step.records.start[order], step.records.end[order]
    spans_by_share = np.minimum.outer(np.arange(1, most + 1), np.bincount(lane)).sum(axis=1)
    share = max(1, int(np.count_nonzero(spans_by_share <= most)))
    gap = start - previous_reach(lane, start, end)
    gap[run_starts(lane)] = NEVER
    begins_span = np.zeros(len(lane), bool)
    for first, own in zip(run_starts(lane), np.split(gap, run_starts(lane)[1:]), strict=False):
        begins_span[first + np.argpartition(-own, min(share, len(own)) - 1)[:share]] = True
    firsts = np.flatnonzero(begins_span)
    return Spans(
        lane=lane[firsts],
        start=start[firsts],
        end=np.maximum.reduceat(end, firsts),
        records=run_lengths(firsts, len(order)),
        ns=np.add.reduceat(end - start, firsts),
        name=np.array([step.names[name] for name in step.records.name[order[firsts]]], object),
    )
