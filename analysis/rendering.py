"""Reports and comparisons as text, Markdown, CSV or JSON."""

import heapq
from collections.abc import Iterator, Mapping
from typing import Any

from .breakdown import Phase
from .comparison import Change, Comparison, PhaseChange
from .labels import OUTSIDE_STEPS, WITHOUT_STEPS
from .reporting import Report, kernel_rows, kind_rows, phase_figures, stage_rows, tally_figures
from .rules import StagePath
from .tables import Column, Row, Table, escape_markdown, format_json, format_table, printable
from .wording import counted, milliseconds, milliseconds_format, number, signed_percent

MOST_STAGES = 60  # for each phase, in text and Markdown
MOST_KERNELS = 10
MOST_SIZES = 12
NAME_WIDTH = 48


def render(result: Report | Comparison, format: str = "table") -> str:
    """Plain text without a final newline. Only Markdown and JSON, which travel alone, include the warnings."""
    if format == "json":
        return format_json(result.to_dict())
    if format == "csv":
        return format_table(_report_sheet(result) if isinstance(result, Report) else _comparison_sheet(result), format)
    escape = escape_markdown if format == "markdown" else printable
    bullet = "- " if format == "markdown" else ""
    parts = []
    for part in _report_parts(result) if isinstance(result, Report) else _comparison_parts(result):
        if isinstance(part, Table):
            parts.append(format_table(part, format))
        else:
            parts.append("\n".join(bullet + escape(line) for line in part))
    if format == "markdown" and result.warnings:
        parts.append("\n".join(["**Warnings**\n", *(bullet + escape(warning) for warning in result.warnings)]))
    return "\n\n".join(parts)


def _largest(weights: Mapping[StagePath, float]) -> set[StagePath]:
    """The stages to show. A stage never outweighs its parent, so these still form a tree."""
    return set(heapq.nsmallest(MOST_STAGES, weights, key=lambda path: (-weights[path], len(path), path)))


def _omitted(count: int, noun: str) -> list[str]:
    return [f"Not shown: {counted(count, noun)}; --format json has all."] if count > 0 else []


def _report_parts(report: Report) -> Iterator[Table | list[str]]:
    totals = [
        f"{counted(total['calls'], *nouns)} ({milliseconds(total['ns'] / 1e6)} ms)"
        for total, nouns in zip(
            report.totals.values(), (["kernel"], ["copy", "copies"], ["memset"], ["graph replay"]), strict=True
        )
        if total["calls"]
    ]
    gpu = f"{report.metadata['gpu']}: " if report.metadata.get("gpu") else ""
    yield [gpu + (", ".join(totals) or "no GPU work")]
    for name, phase in report.breakdown.items():
        unit = "" if name in (OUTSIDE_STEPS, WITHOUT_STEPS) and phase.steps == 1 else "/step"
        unit = "/process" if name in (OUTSIDE_STEPS, WITHOUT_STEPS) and unit else unit
        figures = [
            Column("ms_per_step", f"ms{unit}", _time_format(phase)),
            Column("percent", "share", "{:.1f}%"),
            Column("calls_per_step", f"calls{unit}", number),
        ]
        yield _stage_table(name, phase, figures)
        yield Table([Column("kind"), *figures], list(kind_rows(phase)))
        kernels = list(kernel_rows(phase, MOST_KERNELS))
        names = [Column("short_name", "top kernels", max_width=NAME_WIDTH - 10), Column("stage", max_width=24)]
        yield Table([*names, *figures], kernels)
        if len(phase.sizes) > 1:
            yield _size_table(phase)


def _time_format(phase: Phase) -> str:
    return milliseconds_format(phase.ms_per_step(phase.total("ns")))


def _stage_table(name: str, phase: Phase, figures: list[Column]) -> Table:
    shown = _largest({path: tally.ns for path, tally in phase.stages.items()})
    rows = list(stage_rows(phase, filter(shown.__contains__, phase.stages)))
    rows.append({"stage": "total", **tally_figures(phase, phase.whole_step(), phase.total("ns"))})
    for row in rows:
        row["busy_ms"] = phase.ms_per_step(row["busy_ns"])
        row["note"] = "inferred" if row.get("inferred") else None
    columns = [Column("stage", indent_key="depth", max_width=NAME_WIDTH), *figures]
    if any(row["busy_ns"] < 0.99 * row["ns"] for row in rows):
        columns.append(Column("busy_ms", "busy ms", _time_format(phase)))
    if any(row["note"] for row in rows):
        columns.append(Column("note", ""))
    notes = _omitted(len(phase.stages) - len(shown), "smaller stage")
    return Table(columns, rows, _phase_title(name, counted(phase.steps, "step")), [*notes, *_time_notes(name, phase)])


def _phase_title(name: str, steps: str) -> str:
    return f"{name}: " + {OUTSIDE_STEPS: "work outside every step", WITHOUT_STEPS: "no steps are marked"}.get(
        name, steps
    )


def _time_notes(name: str, phase: Phase) -> Iterator[str]:
    def ms(column: str) -> str:
        return _time_format(phase).format(phase.ms_per_step(phase.total(column)))

    if name != OUTSIDE_STEPS:  # whose gaps are filled by the steps
        idle = f"idle {ms('idle_ns')} ({ms('host_wait_ns')} waiting for the host)"
        yield f"Span {ms('span_ns')} ms = busy {ms('busy_ns')} + {idle}."
    if copied := phase.total("copy_bytes") / phase.steps:
        yield f"Copied: {copied / 1e6:,.1f} MB." if copied >= 1e5 else f"Copied: {copied:,.0f} bytes."
    if "collective" in phase.kinds:
        yield f"Communication not hidden by compute: {ms('exposed_communication_ns')} ms."


def _size_table(phase: Phase) -> Table:
    commonest = set(heapq.nlargest(MOST_SIZES, phase.sizes, key=lambda size: size.steps))
    rows = [vars(size) | {"ms": size.ns / size.steps / 1e6} for size in phase.sizes if size in commonest]
    columns = [Column(key, number_format=number) for key in ("tokens", "batch", "steps")]
    return Table(
        [*columns, Column("ms", "ms/step", _time_format(phase))],
        rows,
        notes=_omitted(len(phase.sizes) - len(rows), "rarer size"),
    )


def _report_sheet(report: Report) -> Table:
    rows: list[Row] = []
    for name, phase in report.breakdown.items():
        sections = {
            "total": [phase_figures(phase)],
            "stage": stage_rows(phase),
            "kind": kind_rows(phase),
            "kernel": kernel_rows(phase),
        }
        for section, figures in sections.items():
            rows += [
                row | {"phase": name, "row": section, "steps": phase.steps, "path": _joined(row)} for row in figures
            ]
    keys = "phase row path kind name steps calls ns busy_ns calls_per_step ms_per_step inferred"
    keys += " span_ns idle_ns host_wait_ns exposed_communication_ns copy_bytes"
    return Table([Column(key) for key in keys.split()], rows)


def _joined(row: Row) -> str:
    return "/".join(row.get("path", ()))


def _comparison_parts(comparison: Comparison) -> Iterator[Table | list[str]]:
    yield comparison.headline()
    for name, phase in comparison.changes.items():
        if name != OUTSIDE_STEPS:
            yield _change_table(name, phase, comparison.has_repeats)

    notes = []
    if outside := comparison.changes.get(OUTSIDE_STEPS):
        before, after = milliseconds(outside.total.before_ms_per_step), milliseconds(outside.total.after_ms_per_step)
        notes.append(f"Outside every step, and not judged: {before} ms before, {after} ms after.")
    gpu = f"{comparison.before.metadata['gpu']}. " if comparison.before.metadata.get("gpu") else ""
    captures = f"{counted(len(comparison.before_runs), 'capture')} before, {len(comparison.after_runs)} after"
    if comparison.has_repeats:
        notes.append(f"{gpu}{captures}; the interval is from their spread.")
    else:
        notes.append(f"{gpu}{captures}; only what clears run-to-run noise is called.")
    yield notes


def _change_table(name: str, phase: PhaseChange, has_repeats: bool) -> Table:
    shown = _largest({path: max(row.before_ms_per_step, row.after_ms_per_step) for path, row in phase.stages.items()})
    rows = [_change_row(path[-1], len(path), change) for path, change in phase.stages.items() if path in shown]
    rows.insert(0, _change_row("total" if name == WITHOUT_STEPS else "whole step", 0, phase.total))
    rows.append({"name": "by kind"})
    rows += [_change_row(kind, 1, change) for kind, change in phase.kinds.items()]
    rows.append({"name": "on the clock"})
    for title, change in (("busy", phase.busy), ("span (busy + idle)", phase.span)):
        rows.append(_change_row(title, 1, change) | {"calls": None})
    time_format = milliseconds_format(max(phase.total.before_ms_per_step, phase.total.after_ms_per_step))
    columns = [
        Column("name", "stage", indent_key="depth", max_width=NAME_WIDTH),
        Column("before_ms_per_step", "before ms", time_format),
        Column("after_ms_per_step", "after ms", time_format),
        Column("change_percent", "change", signed_percent),
        *([Column("interval", "95% interval", str)] if has_repeats else []),
        Column("calls", "calls", str),
        Column("verdict"),
    ]
    title = _phase_title(
        name, f"per step, from {counted(phase.before_steps, 'step')} before and {phase.after_steps:,} after"
    )
    return Table(columns, rows, title, _omitted(len(phase.stages) - len(shown), "smaller stage"))


def _change_row(name: str, depth: int, change: Change) -> dict[str, Any]:
    row = vars(change) | {"name": name, "depth": depth}
    row["calls"] = f"{number(change.before_calls_per_step)} → {number(change.after_calls_per_step)}"
    if change.low_percent is not None and change.high_percent is not None:
        row["interval"] = (
            f"{signed_percent(change.low_percent).removesuffix('%')} to {signed_percent(change.high_percent)}"
        )
    return row


def _comparison_sheet(comparison: Comparison) -> Table:
    rows: list[Row] = []
    for name, phase in comparison.changes.items():
        rows += [{"phase": name, "row": key, **vars(getattr(phase, key))} for key in ("total", "busy", "span")]
        rows += [
            {"phase": name, "row": "stage", "path": "/".join(path), **vars(change)}
            for path, change in phase.stages.items()
        ]
        rows += [{"phase": name, "row": "kind", "kind": kind, **vars(change)} for kind, change in phase.kinds.items()]
    return Table([Column(key) for key in ("phase", "row", "path", "kind", *Change.__dataclass_fields__)], rows)
