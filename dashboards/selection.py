"""What the figures show: small tables, whose size does not depend on the size of the trace."""

import heapq
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from profile_run.analysis import Comparison, Report
from profile_run.analysis.comparison import Change
from profile_run.analysis.rules import StagePath

MOST_PANELS = 3
MOST_ROWS = 10  # bars in a panel, and lanes in a timeline
MOST_SPANS = 1500  # in one side of a timeline
OTHER_LANE = "other stages"


@dataclass(frozen=True)
class Entry:
    """A stage or a kind: its ms per step on each side, and in a comparison how it changed."""

    name: str
    ms: tuple[float, ...]
    change: Change | None = None

    @property
    def moved_ms(self) -> float:
        """The size of the change, if there clearly was one."""
        return abs(self.change.change_ms) if self.change and self.change.verdict not in ("same", "unclear") else 0.0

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


def lay_out(records: Mapping[str, pd.DataFrame], stages: Mapping[StagePath, Entry]) -> Timeline:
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
        label: _spans(side, side[column].map(lambda key: numbers.get(key, len(keys))))
        for label, side in records.items()
    }
    return Timeline(lanes, spans)


def _distinct_name(path: StagePath, paths: list[StagePath]) -> str:
    return " / ".join(path[-2:]) if sum(other[-1] == path[-1] for other in paths) > 1 else path[-1]


def _spans(records: pd.DataFrame, lane: pd.Series) -> pd.DataFrame:
    """A span for each record. Past `MOST_SPANS`, the neighbours in a lane that are closest are joined."""
    spans = pd.DataFrame(
        {"lane": lane, "start": records.start_ns, "end": records.start_ns + records.duration_ns}
    ).assign(ns=records.duration_ns, name=records.short_name)
    spans = spans.sort_values(["lane", "start"])
    reach = spans.groupby("lane").end.cummax().groupby(spans.lane).shift()
    gap = (spans.start - reach).astype(float).fillna(np.inf)
    begins_span = gap.rank(method="first", ascending=False) <= MOST_SPANS
    return spans.groupby(begins_span.cumsum()).agg(
        lane=("lane", "first"),
        start=("start", "min"),
        end=("end", "max"),
        records=("start", "size"),
        ns=("ns", "sum"),
        name=("name", "first"),
    )
