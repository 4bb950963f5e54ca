"""Laying a report or a comparison out as one HTML page that needs no network."""

from dataclasses import dataclass, field
from typing import Any

import jinja2
import pandas as pd
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from profile_run.analysis import Comparison, Report, wording
from profile_run.analysis.labels import OUTSIDE_STEPS, WITHOUT_STEPS
from profile_run.analysis.rendering import _comparison_parts, _report_parts
from profile_run.analysis.rules import StagePath
from profile_run.analysis.tables import Table, printable

from . import selection
from .figures import COLOURS, bar_figure, timeline_figure
from .selection import Entry

STAGES_ON_CARD = 4


@dataclass(frozen=True)
class Chart:
    title: str
    figure: go.Figure
    note: str = ""


@dataclass
class Section:
    """One phase: its card on the first screen, and its charts and tables below."""

    phase: str
    tables: list[Table]
    total: Entry
    highlights: list[Entry] = field(default_factory=list)
    bars: list[Chart] = field(default_factory=list)
    timelines: list[Chart] = field(default_factory=list)

    @property
    def is_step(self) -> bool:
        return self.phase not in (OUTSIDE_STEPS, WITHOUT_STEPS)

    @property
    def unit(self) -> str:
        return "ms per step" if self.is_step else "ms per process"


def render_html(result: Report | Comparison) -> str:
    """The whole page, Plotly included."""
    sides = selection.sides_of(result)
    lines, tables = _text_and_tables(result)
    phases = [p for p in result.changes if p != OUTSIDE_STEPS] if isinstance(result, Comparison) else result.breakdown
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters |= {"printable": printable, "ms": wording.milliseconds, "percent": wording.signed_percent}
    return templates.get_template("page.html").render(
        comparing=isinstance(result, Comparison),
        metadata=list(sides.values())[-1].metadata,
        headline=lines[0],
        closing_notes=[line for part in lines[1:] for line in part],
        warnings=result.warnings,
        sections=[_section(result, phase, own) for phase, own in zip(phases, tables, strict=True)],
        colours={side: COLOURS[side] for side in sides},
        provenance=_provenance(sides),
        plotly_js=get_plotlyjs(),
    )


def _text_and_tables(result: Report | Comparison) -> tuple[list[list[str]], list[list[Table]]]:
    """What the terminal and the Markdown show, with the tables grouped by phase: a titled one begins each."""
    lines: list[list[str]] = []
    tables: list[list[Table]] = []
    for part in _comparison_parts(result) if isinstance(result, Comparison) else _report_parts(result):
        if not isinstance(part, Table):
            lines.append(part)
        elif part.title:
            tables.append([part])
        else:
            tables[-1].append(part)
    return lines, tables


def _section(result: Report | Comparison, phase: str, tables: list[Table]) -> Section:
    sides = selection.sides_of(result)
    stages, kinds = selection.entries_of(result, phase)
    if isinstance(result, Comparison):
        total = selection.changed_entry(phase, result.changes[phase].total)
        notable = {path: entry for path, entry in stages.items() if entry.moved_ms}
    else:
        total = Entry(phase, (sum(kind.ms[0] for kind in kinds),))
        notable = selection.innermost(stages)
    section = Section(phase, tables, total, list(selection.most_interesting(notable, STAGES_ON_CARD).values()))

    panels = selection.choose_panels(stages)
    for panel in panels:
        title = f"Inside {panel.parent[-1]}" if panel.parent else "By stage"
        note = f"Not drawn: {wording.counted(panel.omitted, 'other stage')}." if panel.omitted else ""
        section.bars.append(Chart(title, bar_figure(panel.entries, list(sides), section.unit), note))
    section.bars.append(Chart("By kind", bar_figure(kinds, list(sides), section.unit)))

    if phase != OUTSIDE_STEPS:
        step = {side: report.timeline(phase) for side, report in sides.items() if phase in report.breakdown}
        title = "One step, of median length" if section.is_step else "The whole run of one process"
        section.timelines.append(_timeline(title, step, stages))
        if stage := selection.choose_close_up(panels):
            visit = {side: selection.one_visit(records, stage) for side, records in step.items()}
            if 0 < 2 * max(map(selection.span_ns, visit.values())) < max(map(selection.span_ns, step.values())):
                section.timelines.append(_timeline(f"Close-up: one {stage[-1]}, of median length", visit, stages))
    return section


def _timeline(title: str, records: dict[str, pd.DataFrame], stages: dict[StagePath, Entry]) -> Chart:
    timeline = selection.lay_out(records, stages)
    note = "Neighbouring records are joined; the paler a bar, the more of it is gaps. " if timeline.merged else ""
    return Chart(title, timeline_figure(timeline), note + "Drag to zoom, double-click to go back.")


def _provenance(sides: dict[str, Report]) -> dict[str, list[str]]:
    """For each fact about the captures, its value on each side."""
    facts = [pd.json_normalize(report.metadata, sep=": ").to_dict("records") or [{}] for report in sides.values()]
    keys = dict.fromkeys(key for (side,) in facts for key in side)
    return {key: [_spelled(side.get(key)) for (side,) in facts] for key in keys}


def _spelled(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(str, value)) or "none"
    return "" if value is None else str(value)
