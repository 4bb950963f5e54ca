"""Before against after, per step: for each phase the whole step, every stage and every kind."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from .breakdown import Phase, Tally
from .comparability import obstacle_to_comparing, side_warnings
from .errors import InputError
from .frames import frame
from .kinds import KINDS
from .labels import OUTSIDE_STEPS
from .model import Trace
from .reporting import SCHEMA, PathLike, Report, report, stage_fields
from .rules import Rules, StagePath
from .verdicts import Judgement, Sample, judge
from .wording import counted, milliseconds, signed_percent

if TYPE_CHECKING:
    import pandas

Source = PathLike | Trace | Report
Key = TypeVar("Key")
HEADLINE_STAGES = 3
_CHANGE_COLUMNS = (
    *(f"{side}_{figure}_per_step" for figure in ("ms", "calls") for side in ("before", "after")),
    *("change_ms", "change_percent", "low_percent", "high_percent", "verdict"),
)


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

    def to_dict(self) -> dict[str, Any]:
        return {
            "before": {"calls_per_step": self.before_calls_per_step, "ms_per_step": self.before_ms_per_step},
            "after": {"calls_per_step": self.after_calls_per_step, "ms_per_step": self.after_ms_per_step},
            "change_percent": self.change_percent,
            "interval_percent": None if self.low_percent is None else [self.low_percent, self.high_percent],
            "verdict": self.verdict,
        }


@dataclass(frozen=True)
class PhaseChange:
    before_steps: int  # over all captures
    after_steps: int
    total: Change  # the sum of the durations in a step
    busy: Change
    span: Change
    stages: dict[StagePath, Change]  # in tree order
    kinds: dict[str, Change]


def compare(
    before: Source | Sequence[Source], after: Source | Sequence[Source], rules: PathLike | Rules | None = None
) -> "Comparison":
    """Each side is one capture (a file, a folder of ranks, a `Trace` or a `Report`), or a list of repeated ones."""
    return Comparison(_reports("before", before, rules), _reports("after", after, rules))


def _reports(side: str, sources: Source | Sequence[Source], rules: PathLike | Rules | None) -> list[Report]:
    reports = []
    for source in sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]:
        result = source if isinstance(source, Report) else report(source, rules=rules)
        if not any(total["ns"] for total in result.totals.values()):
            name = side if isinstance(source, Trace | Report) else source
            raise InputError(f"{name}: has no GPU time to compare. {' '.join(result.warnings[:2])}".strip())
        reports.append(result)
    if not reports:
        raise InputError(f"no capture was given for {side}")
    return reports


class Comparison:
    """`before` and `after` are the first capture of each side; `before_runs` and `after_runs` hold all."""

    def __init__(self, before: Sequence[Report], after: Sequence[Report]) -> None:
        self.before_runs, self.after_runs = _distinct(before), _distinct(after)
        self.before, self.after = before[0], after[0]
        self.warnings = side_warnings(before, after)
        if len(self.before_runs) + len(self.after_runs) < len(before) + len(after):
            self.warnings.append("A capture was given twice on one side. It counts once, as it is not a repeat.")

        runs = (*self.before_runs, *self.after_runs)
        names = sorted(dict.fromkeys(name for run in runs for name in run.breakdown), key=OUTSIDE_STEPS.__eq__)
        sides = {
            name: [
                [run.breakdown[name] for run in side if name in run.breakdown]
                for side in (self.before_runs, self.after_runs)
            ]
            for name in names
        }
        if not any(all(pair) for name, pair in sides.items() if name != OUTSIDE_STEPS):
            before_names, after_names = (", ".join(side.breakdown) for side in (self.before, self.after))
            raise InputError(
                f"the two sides have no phase in common (before: {before_names}; after: {after_names}); "
                "mark their steps alike, or name the step range in a rule file"
            )
        rows = sum(3 + len(_stage_union(old + new)) + len(_kind_union(old + new)) for old, new in sides.values())
        self.changes = {name: self._compare_phase(name, old, new, rows) for name, (old, new) in sides.items()}

    def __repr__(self) -> str:
        return f"<Comparison: {' | '.join(self.headline())}>"

    @property
    def has_repeats(self) -> bool:
        return len(self.before_runs) > 1 and len(self.after_runs) > 1

    @cached_property
    def phases(self) -> "pandas.DataFrame":
        """The whole step: for each phase a row with the `measure` "total", "busy" and "span"."""
        rows = [
            {"phase": name, "measure": measure, **vars(getattr(phase, measure))}
            | {"before_steps": phase.before_steps, "after_steps": phase.after_steps}
            for name, phase in self.changes.items()
            for measure in ("total", "busy", "span")
        ]
        return frame(rows, ("phase", "measure", "before_steps", "after_steps", *_CHANGE_COLUMNS))

    @cached_property
    def stages(self) -> "pandas.DataFrame":
        rows = [
            {"phase": name, **stage_fields(path), **vars(change)}
            for name, phase in self.changes.items()
            for path, change in phase.stages.items()
        ]
        return frame(rows, ("phase", "path", "stage", "depth", *_CHANGE_COLUMNS))

    @cached_property
    def kinds(self) -> "pandas.DataFrame":
        rows = [
            {"phase": name, "kind": kind, **vars(change)}
            for name, phase in self.changes.items()
            for kind, change in phase.kinds.items()
        ]
        return frame(rows, ("phase", "kind", *_CHANGE_COLUMNS))

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "warnings": self.warnings,
            "headline": self.headline(),
            "before": {"captures": len(self.before_runs), "metadata": self.before.metadata},
            "after": {"captures": len(self.after_runs), "metadata": self.after.metadata},
            "phases": {
                name: {
                    "steps": {"before": phase.before_steps, "after": phase.after_steps},
                    **{measure: getattr(phase, measure).to_dict() for measure in ("total", "busy", "span")},
                    "stages": [{"path": list(path), **change.to_dict()} for path, change in phase.stages.items()],
                    "kinds": {kind: change.to_dict() for kind, change in phase.kinds.items()},
                }
                for name, phase in self.changes.items()
            },
        }

    def headline(self) -> list[str]:
        """A sentence for each phase: the innermost stages that moved most, the copies, and the whole step."""
        return [
            f"{name}: {'; '.join(_findings(phase))}" for name, phase in self.changes.items() if name != OUTSIDE_STEPS
        ]

    def regressions(self, percent: float) -> list[str]:
        """A sentence for each whole step and stage that is confidently slower, by more than `percent`."""

        def fails(change: Change) -> bool:
            return change.verdict == "slower" and (change.change_percent is None or change.change_percent > percent)

        sentences = []
        for name, phase in self.changes.items():
            # Lost overlap lengthens a step although no kernel takes longer.
            whole = {("whole step",): phase.total} if fails(phase.total) else {("busy time",): phase.busy}
            rows = (*whole.items(), *phase.stages.items())
            sentences += [f"{name}: {' / '.join(path)} {change}" for path, change in rows if fails(change)]
        return sentences

    def _compare_phase(self, name: str, before: list[Phase], after: list[Phase], rows: int) -> PhaseChange:
        withheld: set[str] = set()  # verdicts that the two sides cannot support
        if obstacle := obstacle_to_comparing(name, before, after):
            self.warnings.append(f"{name}: {obstacle}")
        if obstacle or name == OUTSIDE_STEPS:
            withheld = {"faster", "slower", "same"}
        withheld_in_parts = withheld
        if before and after and len({bool(phase.whole_replays) for phase in before + after}) > 1:
            self.warnings.append(f"{name}: only one side splits its graph replays, so only whole steps are judged.")
            withheld_in_parts = {"faster", "slower", "same", "added", "removed"}

        def changes(
            keys: Iterable[Key], tally_of: Callable[[Phase, Key], Tally | None], withheld: set[str]
        ) -> dict[Key, Change]:
            samples = {
                key: [[_sample(phase, tally_of(phase, key)) for phase in side] for side in (before, after)]
                for key in keys
            }
            return {key: _change(old, new, rows, withheld) for key, (old, new) in samples.items()}

        whole = changes(("ns", "busy_ns", "span_ns"), Phase.whole_step, withheld)
        return PhaseChange(
            before_steps=sum(phase.steps for phase in before),
            after_steps=sum(phase.steps for phase in after),
            total=whole["ns"],
            busy=whole["busy_ns"],
            span=whole["span_ns"],
            stages=changes(_stage_union(before + after), lambda phase, path: phase.stages.get(path), withheld_in_parts),
            kinds=changes(_kind_union(before + after), lambda phase, kind: phase.kinds.get(kind), withheld_in_parts),
        )


def _distinct(reports: Sequence[Report]) -> list[Report]:
    """Two real captures never agree to the nanosecond in both their sums and their first start."""
    return list({(str(each.totals), int(each.trace.records.start.min())): each for each in reports}.values())


def _sample(phase: Phase, tally: Tally | None) -> Sample:
    tally, steps = tally or Tally(), phase.steps
    return Sample(steps, tally.calls / steps, tally.ns / steps, tally.busy_ns / steps, tally.step_deviation_ns)


def _change(before: list[Sample], after: list[Sample], rows: int, withheld: set[str]) -> Change:
    before, after = (side or [Sample(1, 0, 0, 0, 0)] for side in (before, after))
    judgement = judge(before, after, rows)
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


def _stage_union(phases: list[Phase]) -> list[StagePath]:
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


def _kind_union(phases: list[Phase]) -> list[str]:
    return [kind for kind in KINDS if any(kind in phase.kinds for phase in phases)]


def _findings(phase: PhaseChange) -> Iterator[str]:
    called = {path: change for path, change in phase.stages.items() if change.verdict not in ("same", "unclear")}
    ancestors = {path[:length] for path in called for length in range(len(path))}
    innermost = sorted(called.keys() - ancestors, key=lambda path: (-abs(called[path].change_ms), path))
    for path in innermost[:HEADLINE_STAGES]:
        change = called[path]
        if change.verdict in ("added", "removed"):
            yield f"{path[-1]} {change.verdict} ({milliseconds(abs(change.change_ms))} ms per step)"
        else:
            yield f"{path[-1]} {change}"
    if not called:
        yield "no stage clearly changed"
    copies = phase.kinds.get("copy")
    more = copies.after_calls_per_step - copies.before_calls_per_step if copies else 0
    if abs(more) >= 1:
        yield f"{counted(abs(more), 'copy', 'copies')} {'added' if more > 0 else 'gone'}"
    yield f"whole step {phase.total}, {phase.total.verdict}"
