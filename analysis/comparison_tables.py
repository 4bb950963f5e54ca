"""What is printed for a comparison: lines and tables, which every text format and the dashboard share."""

from collections.abc import Iterator, Sequence
from typing import Any

from .changes import Change, PhaseChange
from .comparison import Comparison
from .conditions import POWER_CAP, Metadata, card_states, mean_clock
from .labels import OUTSIDE_STEPS, WITHOUT_STEPS
from .report_tables import NAME_WIDTH, largest, omitted, phase_title, straggler_lines
from .tables import Column, Row, Table
from .wording import counted, milliseconds, milliseconds_format, number, signed_percent


def comparison_parts(comparison: Comparison) -> Iterator[Table | list[str]]:
    yield comparison.headline()
    for name in comparison.changes:
        if name != OUTSIDE_STEPS:
            yield _change_table(comparison, name)
            if comparison.increments:
                yield fusion_table(comparison, name)
    yield closing_lines(comparison)


def closing_lines(comparison: Comparison) -> list[str]:
    """What the comparison rests on."""
    lines = []
    gpu = f"{comparison.before.metadata['gpu']}. " if comparison.before.metadata.get("gpu") else ""
    captures = f"{counted(len(comparison.before_runs), 'capture')} before, {len(comparison.after_runs)} after"
    if aside := sum(map(len, comparison.captures.values())) - len(comparison.before_runs + comparison.after_runs):
        captures += f", {aside} set aside"
    if comparison.has_repeats:
        lines.append(f"{gpu}{captures}; the interval is from their spread.")
    else:
        lines.append(f"{gpu}{captures}; only what clears run-to-run noise is called.")
    if comparison.parity:
        lines.append(f"Parity of before and after: {comparison.parity}.")
    sides = ([run.metadata for run in runs] for runs in (comparison.before_runs, comparison.after_runs))
    lines += card_lines(*sides)
    if outside := comparison.changes.get(OUTSIDE_STEPS):
        before, after = milliseconds(outside.total.before_ms_per_step), milliseconds(outside.total.after_ms_per_step)
        lines.append(f"Outside every step, and not judged: {before} ms before, {after} ms after.")
    return lines


def card_lines(before: Sequence[Metadata], after: Sequence[Metadata]) -> list[str]:
    old, new = mean_clock(before), mean_clock(after)
    if not old or not new:
        return []
    states = [state for metadata in (*before, *after) for state in card_states(metadata)]
    facts = [f"Clock {old:,.0f} MHz before and {new:,.0f} after"]
    if hottest := max(state.temperature_c or 0 for state in states):
        facts.append(f"at most {hottest:.0f} °C")
    if capped := sum(state.throttling.get(POWER_CAP, 0) for state in states) / len(states):
        facts.append(f"at the power cap {capped:.0%} of the time")
    return ["; ".join(facts) + "."]


def fusion_table(comparison: Comparison, phase: str) -> Table:
    """What each fusion adds to those before it: to the whole step, and in the stage that it moved most."""
    rows = []
    for fusion, increment in comparison.increments.items():
        if change := increment.changes.get(phase):
            rows.append(change_row(fusion, 0, change.total))
            rows += [change_row(name, 1, each) for name, each in change.findings()[:2]]
    columns = change_columns("fusion, in turn", comparison.changes[phase], comparison.has_repeats)
    parities = [f"{fusion}: {each.parity}." for fusion, each in comparison.increments.items() if each.parity]
    return Table(columns, rows, notes=parities if phase == next(iter(comparison.changes)) else [])


def clock_rows(comparison: Comparison, name: str) -> list[dict[str, Any]]:
    phase = comparison.changes[name]
    spans = {"busy": phase.busy, "span (busy + idle)": phase.span}
    rows = [change_row(title, 1, change) | {"calls": None} for title, change in spans.items()]
    before, after = comparison.untraced_ms(name)
    if before and after:
        # One process is no ground for a verdict, or for a change in percent.
        times = {"before_ms_per_step": before, "after_ms_per_step": after}
        rows.append({"name": "span without the profiler", "depth": 1, **times})
    return rows


def change_row(name: str, depth: int, change: Change) -> dict[str, Any]:
    calls = f"{number(change.before_calls_per_step)} → {number(change.after_calls_per_step)}"
    return vars(change) | {"name": name, "depth": depth, "calls": calls, "interval": change.interval}


def _change_table(comparison: Comparison, name: str) -> Table:
    phase = comparison.changes[name]
    shown = largest({path: max(row.before_ms_per_step, row.after_ms_per_step) for path, row in phase.stages.items()})
    rows = [change_row("total" if name == WITHOUT_STEPS else "whole step", 0, phase.total)]
    rows += [change_row(path[-1], len(path), change) for path, change in phase.stages.items() if path in shown]
    if phase.replacements:
        rows.append({"name": "replaced"})
    for each in phase.replacements:
        rows += [change_row(" + ".join(each.added), 1, each.change)]
        rows += [{"name": f"{'and' if n else 'in place of'} {old}", "depth": 2} for n, old in enumerate(each.removed)]
    rows.append({"name": "by kind"})
    rows += [change_row(kind, 1, change) for kind, change in phase.kinds.items()]
    rows += [{"name": "on the clock"}, *clock_rows(comparison, name)]
    steps = f"per step, from {counted(phase.before_steps, 'step')} before and {phase.after_steps:,} after"
    notes = omitted(len(phase.stages) - len(shown), "smaller stage")
    for side, report in (("Before", comparison.before), ("After", comparison.after)):
        notes += [f"{side}: {line}" for line in straggler_lines(ranks)] if (ranks := report.by_rank.get(name)) else []
    return Table(change_columns("stage", phase, comparison.has_repeats), rows, phase_title(name, steps), notes)


def change_columns(subject: str, phase: PhaseChange, has_repeats: bool) -> list[Column]:
    time_format = milliseconds_format(max(phase.total.before_ms_per_step, phase.total.after_ms_per_step))
    return [
        Column("name", subject, indent_key="depth", max_width=NAME_WIDTH),
        Column("before_ms_per_step", "before ms", time_format),
        Column("after_ms_per_step", "after ms", time_format),
        Column("change_percent", "change", signed_percent),
        *([Column("interval", "95% interval", str)] if has_repeats else []),
        Column("calls", "calls", str),
        Column("verdict"),
    ]


def comparison_sheet(comparison: Comparison) -> Table:
    rows: list[Row] = []
    for fusion, each in {"": comparison, **comparison.increments}.items():
        for name, phase in each.changes.items():
            own = [{"row": key, **vars(getattr(phase, key))} for key in ("total", "busy", "span")]
            own += [{"row": "stage", "path": "/".join(path), **vars(change)} for path, change in phase.stages.items()]
            own += [
                {"row": "replacement", "path": "/".join((*group.parent, group.name)), **vars(group.change)}
                for group in phase.replacements
            ]
            own += [{"row": "kind", "kind": kind, **vars(change)} for kind, change in phase.kinds.items()]
            if all(untraced := each.untraced_ms(name)):
                own.append({"row": "untraced", "before_ms_per_step": untraced[0], "after_ms_per_step": untraced[1]})
            rows += [row | {"phase": name, "fusion": fusion} for row in own]
    keys = ("phase", "row", "path", "kind", *Change.__dataclass_fields__, "fusion")
    return Table([Column(key) for key in keys], rows)
