"""Before against after: which captures count, how each phase changed, and what that amounts to."""

import itertools
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import asdict
from functools import cached_property
from typing import TYPE_CHECKING, Any

from .changes import PRESENCE_VERDICTS, TIME_VERDICTS, Capture, Change, PhaseChange, compare_phase, count_rows
from .comparability import obstacle_to_comparing, side_warnings
from .conditions import SIDES, screen
from .errors import InputError
from .evidence import Utilisation, fusions_of, parity_between, untraced_ms, utilisation
from .frames import frame
from .labels import OUTSIDE_STEPS
from .model import Trace
from .reporting import SCHEMA, PathLike, Report, report
from .rows import stage_fields
from .rules import Rules
from .wording import counted, milliseconds

if TYPE_CHECKING:
    import pandas

Source = PathLike | Trace | Report
Side = Source | Sequence[Source]
HEADLINE_STAGES = 3
_CHANGE_COLUMNS = (
    *(f"{side}_{figure}_per_step" for figure in ("ms", "calls") for side in ("before", "after")),
    *("change_ms", "change_percent", "low_percent", "high_percent", "verdict"),
)


def compare(
    before: Side,
    after: Side,
    rules: PathLike | Rules | None = None,
    *,
    between: Sequence[Side] = (),
    executor: Executor | None = None,
) -> "Comparison":
    """Each side is one capture (a file, a folder of ranks, a `Trace` or a `Report`), or a list of repeated ones.

    `between` holds the variants on the way from before to after, each with one more fusion.
    """
    middle = [_reports("between", side, rules, executor) for side in between]
    return Comparison(_reports("before", before, rules, executor), _reports("after", after, rules, executor), middle)


def _reports(side: str, sources: Side, rules: PathLike | Rules | None, executor: Executor | None) -> list[Report]:
    reports = []
    for source in sources if isinstance(sources, Sequence) and not isinstance(sources, str) else [sources]:
        result = source if isinstance(source, Report) else report(source, rules=rules, executor=executor)
        if not any(total["ns"] for total in result.totals.values()):
            name = side if isinstance(source, Trace | Report) else source
            raise InputError(f"{name}: has no GPU time to compare. {' '.join(result.warnings[:2])}".strip())
        reports.append(result)
    if not reports:
        raise InputError(f"no capture was given for {side}")
    return reports


class Comparison:
    """`captures` holds each side's reports. Those that count are `before_runs` and `after_runs`, and the first of
    them `before` and `after`. `increments` has a comparison for each fusion, if they were applied in turn.
    """

    def __init__(self, before: Sequence[Report], after: Sequence[Report], between: Sequence[list[Report]] = ()) -> None:
        self.captures = {"before": _distinct(before), "after": _distinct(after)}
        self.screening = screen(*([run.metadata for run in runs] for runs in self.captures.values()))
        kept = [[self.captures[side][place] for place in self.screening.kept[side]] for side in SIDES]
        self.before_runs, self.after_runs = kept
        self.before, self.after = self.before_runs[0], self.after_runs[0]
        self.parity = parity_between(self.before.metadata, self.after.metadata)
        self.warnings = self.screening.warnings + side_warnings(*kept)
        if sum(map(len, self.captures.values())) < len(before) + len(after):
            self.warnings.append("A capture was given twice on one side. It counts once, as it is not a repeat.")

        runs = (*self.before_runs, *self.after_runs)
        names = sorted(dict.fromkeys(name for run in runs for name in run.breakdown), key=OUTSIDE_STEPS.__eq__)
        sides = {
            name: [
                [
                    Capture(run.breakdown[name], card)
                    for run, card in zip(runs, cards, strict=True)
                    if name in run.breakdown
                ]
                for runs, cards in zip(kept, self.screening.blocks.values(), strict=True)
            ]
            for name in names
        }
        if not any(all(pair) for name, pair in sides.items() if name != OUTSIDE_STEPS):
            before_names, after_names = (", ".join(side.breakdown) for side in (self.before, self.after))
            raise InputError(
                f"the two sides have no phase in common (before: {before_names}; after: {after_names}); "
                "mark their steps alike, or name the step range in a rule file"
            )
        rows = sum(
            count_rows([each.phase for each in old + new])
            for name, (old, new) in sides.items()
            if name != OUTSIDE_STEPS
        )
        self.changes = {name: self._compare_phase(name, old, new, rows) for name, (old, new) in sides.items()}

        self.increments: dict[str, Comparison] = {}
        for number, (old, new) in enumerate(itertools.pairwise([before, *between, after] if between else []), 1):
            added = [name for name in fusions_of(new[0].metadata) if name not in fusions_of(old[0].metadata)]
            name = " + ".join(added) or f"change {number}"
            increment = self.increments[name] = Comparison(old, new)
            self.warnings += [f"{name}: {warning}" for warning in increment.warnings if warning not in self.warnings]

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

    def untraced_ms(self, phase: str) -> list[float | None]:
        """Each side's step without a profiler, where the runs were saved with it. The traced span is its match."""
        return [untraced_ms([run.metadata for run in runs], phase) for runs in (self.before_runs, self.after_runs)]

    def utilisation(self, phase: str) -> list[Utilisation]:
        """Our kernels against the card's ceilings, after the change."""
        times = {path: change.after_ms_per_step for path, change in self.changes[phase].stages.items()}
        return utilisation(self.after.metadata, phase, times)

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema": SCHEMA,
            "warnings": self.warnings,
            "headline": self.headline(),
            "before": self._side_document("before", self.before_runs),
            "after": self._side_document("after", self.after_runs),
            "parity": self.parity and asdict(self.parity),
            "fusions": {name: increment.to_dict() for name, increment in self.increments.items()},
            "phases": {
                name: {
                    "steps": {"before": phase.before_steps, "after": phase.after_steps},
                    **{measure: getattr(phase, measure).to_dict() for measure in ("total", "busy", "span")},
                    "stages": [{"path": list(path), **change.to_dict()} for path, change in phase.stages.items()],
                    "kinds": {kind: change.to_dict() for kind, change in phase.kinds.items()},
                    "replacements": [replacement.to_dict() for replacement in phase.replacements],
                    "untraced_ms": dict(zip(SIDES, self.untraced_ms(name), strict=True)),
                    "utilisation": [asdict(row) for row in self.utilisation(name)],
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
        """A sentence for each whole step, stage and replacement that is confidently slower, by more than `percent`."""

        def fails(change: Change) -> bool:
            return change.verdict == "slower" and (change.change_percent is None or change.change_percent > percent)

        sentences = []
        for name, phase in self.changes.items():
            # Lost overlap lengthens a step although no kernel takes longer.
            whole = {("whole step",): phase.total} if fails(phase.total) else {("busy time",): phase.busy}
            rows = whole | phase.stages | {(*each.parent, each.name): each.change for each in phase.replacements}
            sentences += [f"{name}: {' / '.join(path)} {change}" for path, change in rows.items() if fails(change)]
        return sentences

    def _side_document(self, side: str, runs: list[Report]) -> dict[str, Any]:
        return {
            "captures": len(runs),
            "metadata": runs[0].metadata,
            "runs": [
                {"cards": run.metadata.get("cards"), "set_aside": self.screening.set_aside[side].get(place)}
                for place, run in enumerate(self.captures[side])
            ],
        }

    def _compare_phase(self, name: str, before: list[Capture], after: list[Capture], rows: int) -> PhaseChange:
        old, new = ([each.phase for each in side] for side in (before, after))
        if obstacle := obstacle_to_comparing(name, old, new):
            self.warnings.append(f"{name}: {obstacle}")
        withheld = TIME_VERDICTS if obstacle or name == OUTSIDE_STEPS or not self.screening.trusted else frozenset()
        withheld_in_parts = withheld
        if old and new and len({bool(phase.whole_replays) for phase in old + new}) > 1:
            self.warnings.append(f"{name}: only one side splits its graph replays, so only whole steps are judged.")
            withheld_in_parts = TIME_VERDICTS | PRESENCE_VERDICTS
        return compare_phase(before, after, rows, withheld, withheld_in_parts)


def _distinct(reports: Sequence[Report]) -> list[Report]:
    """Two real captures never agree to the nanosecond in both their sums and their first start."""
    return list({(str(each.totals), each.summary.first_start_ns): each for each in reports}.values())


def _findings(phase: PhaseChange) -> Iterator[str]:
    findings = phase.findings()
    for name, change in findings[:HEADLINE_STAGES]:
        if change.verdict in PRESENCE_VERDICTS:
            yield f"{name} {change.verdict} ({milliseconds(abs(change.change_ms))} ms per step)"
        else:
            yield f"{name} {change}" + f", {change.verdict}" * (not change.moved)
    if not findings:
        yield "no stage clearly changed"
    copies = phase.kinds.get("copy")
    more = copies.after_calls_per_step - copies.before_calls_per_step if copies else 0
    if abs(more) >= 1 and phase.parts_comparable:
        yield f"{counted(abs(more), 'copy', 'copies')} {'added' if more > 0 else 'gone'}"
    yield f"whole step {phase.total}, {phase.total.verdict}"
