"""One stage across saved runs, in the order given."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from .breakdown import Phase, Tally
from .comparability import differing_circumstances
from .conditions import screen
from .errors import InputError
from .labels import OUTSIDE_STEPS
from .reporting import SCHEMA, PathLike, report
from .rules import Rules, StagePath
from .tables import Column, Table, printable
from .wording import milliseconds_format, number, signed_percent


@dataclass(frozen=True)
class Point:
    phase: str
    run: str
    place: int  # of the run, from 0
    steps: int
    calls_per_step: float
    ms_per_step: float
    deviation_ms: float  # from step to step
    change_percent: float | None  # against the first run that has the stage
    fault: str | None  # why a comparison would set the run aside


@dataclass(frozen=True)
class History:
    stage: str
    points: list[Point]
    warnings: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {"schema": SCHEMA, **asdict(self)}

    def table(self) -> Table:
        time_format = milliseconds_format(max(point.ms_per_step for point in self.points))
        columns = [
            Column("phase"),
            Column("run"),
            Column("ms_per_step", "ms/step", time_format),
            Column("deviation_ms", "± over steps", time_format),
            Column("change_percent", "since first", signed_percent),
            Column("calls_per_step", "calls/step", number),
            *[Column("fault")] * any(point.fault for point in self.points),
        ]
        return Table(columns, [asdict(point) for point in self.points], self.stage)


def stage_history(stage: str, runs: Sequence[PathLike], rules: PathLike | Rules | None = None) -> History:
    """`stage` is a stage's name or the end of its path (`attention/qkv_proj`), or a phase's name for its whole step."""
    # A report at a time, since each holds its trace.
    breakdowns, metadata = [], []
    for run in runs:
        each = report(run, rules=rules)
        breakdowns.append({name: phase for name, phase in each.breakdown.items() if name != OUTSIDE_STEPS})
        metadata.append(each.metadata)
        del each
    faults = screen(metadata, []).set_aside["before"]

    points, warnings = [], differing_circumstances(metadata)
    for name in dict.fromkeys(name for breakdown in breakdowns for name in breakdown):
        phases = {place: breakdown[name] for place, breakdown in enumerate(breakdowns) if name in breakdown}
        tallies = {place: _find(stage, name, phase) for place, phase in phases.items()}
        times = {place: phases[place].ms_per_step(tally.ns) for place, tally in tallies.items()}
        if (first := next((place for place, tally in tallies.items() if tally.calls), None)) is None:
            continue
        warnings += [printable(f"{run} has no phase {name}.") for place, run in enumerate(runs) if place not in phases]
        for place, tally in tallies.items():
            steps, ms = phases[place].steps, times[place]
            change = 100 * (ms / times[first] - 1) if place > first and times[first] else None
            figures = tally.calls / steps, ms, tally.step_deviation_ns / 1e6, change
            points.append(Point(name, os.fspath(runs[place]), place, steps, *figures, faults.get(place)))
    if not points:
        raise InputError(f"none of the runs has a stage or phase {stage!r}; `report` lists them")
    return History(stage, points, warnings)


def _find(stage: str, phase_name: str, phase: Phase) -> Tally:
    if stage == phase_name:
        return phase.whole_step()
    paths: list[StagePath] = [path for path in phase.stages if "/".join(path) == stage]
    paths = paths or [path for path in phase.stages if "/".join(path).endswith(f"/{stage}")]
    if len(paths) > 1:
        raise InputError(f"{stage!r} could be {' or '.join('/'.join(path) for path in paths[:4])}; give more of it")
    return phase.stages[paths[0]] if paths else Tally()
