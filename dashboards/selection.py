"""What the figures show: small tables, whose size does not depend on the size of the trace."""

import heapq
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from profile_run.analysis import Comparison, Report
from profile_run.analysis.changes import Change
from profile_run.analysis.evidence import fusions_of
from profile_run.analysis.labels import OUTSIDE_STEPS
from profile_run.analysis.rules import StagePath
from profile_run.analysis.wording import counted

MOST_PANELS = 3
MOST_ROWS = 10  # bars in a panel, and lanes in a timeline
MOST_SPANS = 1500  # in one side of a timeline
MOST_CAPTURES = 8  # of each side, in the distributions
MOST_POINTS = 60  # for each of those
MOST_NAMED = 3  # changes, in the overall verdict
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


@dataclass(frozen=True)
class Timeline:
    """A frame for each side: `lane` (indexes `lanes`), `start`, `end`, and the `records`, `ns` and `name` within."""

    lanes: list[str]
    spans: dict[str, pd.DataFrame]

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
    moved, whole = ([f"{words} in {' and '.join(names)}" for words, names in each.items()] for each in (stages, steps))
    if len(moved) > MOST_NAMED:
        moved[MOST_NAMED:] = [f"{counted(len(moved) - MOST_NAMED, 'more change')} below"]
    return f"{'; '.join(moved) or 'No stage clearly changed'}. The whole step is {'; '.join(whole)}."


def waterfall(comparison: Comparison, phase: str) -> list[Entry]:
    """Parts that add up to the change of the whole step: the fusions, or else the stages that moved and the rest."""
    if comparison.increments:
        increments = comparison.increments.items()
        return [changed_entry(name, each.changes[phase].total) for name, each in increments if phase in each.changes]
    change = comparison.changes[phase]
    entries = [changed_entry(*finding) for finding in change.findings()[:MOST_ROWS]]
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


def one_visit(records: pd.DataFrame, stage: StagePath) -> pd.DataFrame:
    """Of the times that a step's records enter `stage`, the one of median length, timed from its start."""
    inside = records.path.map(lambda path: path[: len(stage)] == stage).astype(bool)
    # Work on another stream may run in between without ending the visit.
    visit = (~inside).groupby(records.stream).cumsum()[inside]
    visits = records[inside].assign(end_ns=records.start_ns + records.duration_ns).groupby([records.stream, visit])
    if not visits.ngroups:
        return records[inside]
    bounds = visits.agg(start=("start_ns", "min"), end=("end_ns", "max"))
    start, end = bounds.loc[(bounds.end - bounds.start).sort_values(kind="stable").index[(len(bounds) - 1) // 2]]
    chosen = records[inside & records.start_ns.between(start, end)]
    return chosen.assign(start_ns=chosen.start_ns - start)


def span_ns(records: pd.DataFrame) -> int:
    return int((records.start_ns + records.duration_ns).max()) if len(records) else 0


def lay_out(records: Mapping[str, pd.DataFrame], stages: Mapping[StagePath, Entry], most: int = MOST_SPANS) -> Timeline:
    """Give each side's records a lane: their innermost stage or, where there is only one stage, their kind."""
    present = {path for side in records.values() for path in side.path.unique()}
    if len(present) > 1:
        column = "path"
        keys: list = list(most_interesting({path: stages[path] for path in stages if path in present}, MOST_ROWS))
        lanes = [_distinct_name(path, keys) for path in keys] + [OTHER_LANE] * (len(present) > len(keys))
    else:
        column = "kind"
        keys = lanes = sorted({kind for side in records.values() for kind in side.kind.unique()})
    numbers = {key: number for number, key in enumerate(keys)}
    spans = {
        label: _spans(side, side[column].map(lambda key: numbers.get(key, len(keys))), most)
        for label, side in records.items()
    }
    return Timeline(lanes, spans)


def _distinct_name(path: StagePath, paths: list[StagePath]) -> str:
    return " / ".join(path[-2:]) if sum(other[-1] == path[-1] for other in paths) > 1 else path[-1]


def _spans(records: pd.DataFrame, lane: pd.Series, most: int) -> pd.DataFrame:
    """A span for each record. Past `most`, the neighbours in a lane that are closest are joined."""
    spans = pd.DataFrame(
        {"lane": lane, "start": records.start_ns, "end": records.start_ns + records.duration_ns}
    ).assign(ns=records.duration_ns, name=records.short_name)
    spans = spans.sort_values(["lane", "start"])
    reach = spans.groupby("lane").end.cummax().groupby(spans.lane).shift()
    gap = (spans.start - reach).astype(float).fillna(np.inf)
    begins_span = gap.rank(method="first", ascending=False) <= most
    return spans.groupby(begins_span.cumsum()).agg(
        lane=("lane", "first"),
        start=("start", "min"),
        end=("end", "max"),
        records=("start", "size"),
        ns=("ns", "sum"),
        name=("name", "first"),
    )
