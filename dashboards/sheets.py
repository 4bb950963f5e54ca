"""The page's tables. A row's `depth` places it in a tree, and `is_kernel` marks one that starts folded away."""

import heapq
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from profile_run.analysis import Comparison, Report
from profile_run.analysis.comparison_tables import change_columns, change_row, clock_rows
from profile_run.analysis.conditions import card_states
from profile_run.analysis.evidence import ceilings_of, utilisation
from profile_run.analysis.kinds import short_name
from profile_run.analysis.report_tables import largest, stage_table, tally_columns, time_notes
from profile_run.analysis.rows import kernel_rows, kind_rows
from profile_run.analysis.rules import StagePath
from profile_run.analysis.tables import Column, Row, Table
from profile_run.analysis.wording import counted, milliseconds_format, number

from .selection import Entry

_SHOWN_ELSEWHERE = ("cards", "costs", "ceilings", "parity", "untraced_ms")


def stage_tree(result: Report | Comparison, phase: str, stages: Mapping[StagePath, Entry], most: int) -> Table:
    """The `most` largest stages, and under them the `most` largest kernels."""
    if isinstance(result, Comparison):
        change = result.changes[phase]
        shown = largest({path: max(entry.ms) for path, entry in stages.items()}, most)
        rows: list[Row] = [
            change_row(path[-1], len(path) - 1, each) | {"path": path}
            for path, each in change.stages.items()
            if path in shown
        ]
        columns, kernels = change_columns("stage", change, result.has_repeats), _kernel_changes(result, phase)
    else:
        tallies = result.breakdown[phase]
        table = stage_table(result, phase, most)
        rows, columns = [row for row in table.rows if "path" in row], list(table.columns)
        kernels = [row | {"weight": row["ns"], "full_name": row["name"]} for row in kernel_rows(tallies, 20 * most)]

    by_stage = defaultdict(list)
    for kernel in heapq.nlargest(most, kernels, key=lambda kernel: kernel["weight"]):
        names = {columns[0].key: short_name(kernel["full_name"])}
        by_stage[kernel["path"]].append(kernel | names | {"depth": len(kernel["path"]), "is_kernel": True})
    tree = [each for row in rows for each in (row, *by_stage[row["path"]])]
    notes = []
    if len(stages) > len(rows) or len(kernels) > len(tree) - len(rows):
        notes.append(f"Only the largest {counted(len(rows), 'stage')} and {len(tree) - len(rows):,} kernels are shown.")
    return Table(columns, tree, "Stages and their kernels", notes)


def _kernel_changes(comparison: Comparison, phase: str) -> list[dict[str, Any]]:
    """Means over each side's captures. Kernels get no verdict: each would be one more chance of a false alarm."""
    figures: dict[tuple[StagePath, str], list[float]] = defaultdict(lambda: [0.0] * 4)
    for side, runs in enumerate((comparison.before_runs, comparison.after_runs)):
        phases = [run.breakdown[phase] for run in runs if phase in run.breakdown]
        for each in phases:
            for path, kernels in each.kernels.items():
                for kernel in kernels:
                    figures[path, kernel.name][side] += each.ms_per_step(kernel.ns) / len(phases)
                    figures[path, kernel.name][2 + side] += kernel.calls / each.steps / len(phases)
    return [
        {
            "path": path,
            "full_name": name,
            "weight": max(before, after),
            "before_ms_per_step": before,
            "after_ms_per_step": after,
            "change_percent": 100 * (after / before - 1) if before and after else None,
            "calls": " → ".join(number(round(each, 6)) for each in calls),
        }
        for (path, name), (before, after, *calls) in figures.items()
    ]


def replacement_table(comparison: Comparison, phase: str) -> Table:
    change = comparison.changes[phase]
    rows = [change_row(each.name, 0, each.change) for each in change.replacements]
    return Table(change_columns("stages", change, comparison.has_repeats), rows, "Replaced stages")


def kind_table(result: Report | Comparison, phase: str) -> Table:
    if isinstance(result, Comparison):
        change = result.changes[phase]
        rows = [change_row(kind, 0, each) for kind, each in change.kinds.items()]
        return Table(change_columns("kind", change, result.has_repeats), rows, "Kinds")
    tallies = result.breakdown[phase]
    columns = [Column("kind"), *tally_columns(phase, tallies)]
    return Table(columns, list(kind_rows(tallies)), "Kinds", list(time_notes(phase, tallies)))


def clock_table(comparison: Comparison, phase: str) -> Table:
    change = comparison.changes[phase]
    rows = [change_row("sum of durations", 0, change.total), *clock_rows(comparison, phase)]
    columns = [column for column in change_columns("time", change, comparison.has_repeats) if column.key != "calls"]
    return Table(columns, [row | {"depth": 0} for row in rows], "The whole step")


def ceiling_table(report: Report, phase: str, stages: Mapping[StagePath, Entry]) -> Table:
    rows = utilisation(report.metadata, phase, {path: entry.ms[-1] for path, entry in stages.items()})
    columns = [
        Column("stage"),
        Column("ms_per_step", "ms/step", milliseconds_format(max((row.ms_per_step for row in rows), default=0))),
        Column("tb_s", "TB/s", "{:.2f}"),
        Column("bandwidth_percent", "of the bandwidth ceiling", "{:.0f}%"),
        Column("tflop_s", "TFLOP/s", "{:,.0f}"),
        Column("arithmetic_percent", "of the arithmetic ceiling", "{:.0f}%"),
    ]
    note = (
        "The least bytes and FLOPs that a stage needs, over its time. Measured on the card: {:.2f} TB/s in a copy, "
        "{:,.0f} TFLOP/s in a BF16 matrix product and {:,.0f} in FP8. "
        "A stage can pass 100% from the L2 cache, or at a higher clock."
    )
    notes = [note.format(*vars(ceilings).values())] if (ceilings := ceilings_of(report.metadata)) else []
    counted_rows = [{key: value or None for key, value in vars(row).items()} for row in rows]  # no FLOPs: a blank
    return Table(columns, counted_rows, "Our kernels against the card's ceilings", notes)


def card_table(captures: Mapping[str, Sequence[Report]], set_aside: Mapping[str, Mapping[int, str]]) -> Table:
    rows = [
        vars(state)
        | {
            "capture": f"{side} {place + 1}",
            "throttling": ", ".join(f"{reason} {share:.0%}" for reason, share in state.throttling.items()) or "none",
            "shared": {True: "yes", False: "no", None: "unknown"}[state.shared],
            "set_aside": set_aside.get(side, {}).get(place),
        }
        for side, runs in captures.items()
        for place, run in enumerate(runs)
        for state in card_states(run.metadata)
    ]
    titles = {"sm_mhz": "mean MHz", "lowest_sm_mhz": "lowest", "memory_mhz": "memory MHz", "temperature_c": "°C"}
    columns = [Column(key, title, "{:,.0f}") for key, title in (titles | {"power_w": "W"}).items()]
    words = [Column("throttling"), Column("shared"), *[Column("set_aside", "set aside")] * any(set_aside.values())]
    return Table([Column("capture"), Column("card"), *columns, *words], rows, "The card during each capture")


def fact_table(sides: Mapping[str, Report]) -> Table:
    """For each fact about the captures, its value on each side."""
    rows: dict[str, dict[str, str]] = {}
    for side, report in sides.items():
        for fact, value in _facts({key: each for key, each in report.metadata.items() if key not in _SHOWN_ELSEWHERE}):
            rows.setdefault(fact, {"fact": fact})[side] = value
    return Table([Column("fact"), *map(Column, sides)], list(rows.values()), "What was recorded, and with what")


def _facts(metadata: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in metadata.items():
        if isinstance(value, dict):
            yield from _facts(value, f"{prefix}{key}: ")
        elif value is not None:
            yield prefix + key, (", ".join(map(str, value)) or "none") if isinstance(value, list) else str(value)
