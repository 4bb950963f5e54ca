"""Laying a report, a comparison or a history out as one HTML page that needs no network."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import jinja2

from profile_run.analysis import Comparison, History, Report, render, wording
from profile_run.analysis.comparison_tables import closing_lines, fusion_table
from profile_run.analysis.labels import OUTSIDE_STEPS, WITHOUT_STEPS
from profile_run.analysis.one_step import OneStep
from profile_run.analysis.report_tables import phase_title, rank_table, straggler_lines, totals_line
from profile_run.analysis.rules import StagePath
from profile_run.analysis.tables import Table, printable

from . import figures, selection, sheets
from .plotly_bundle import plotly_js
from .selection import Entry

STAGES_ON_CARD = 4
MOST_RANKS = 128
# For the whole page, shared among its phases. They keep it under 10 MB, of which Plotly takes 5.
TREE_ROWS = 1200
TIMELINE_SPANS = 4500


@dataclass(frozen=True)
class Chart:
    title: str
    figure: figures.Figure
    note: str = ""
    legend: dict[str, str] = field(default_factory=dict)


@dataclass
class Section:
    """One phase: its card on the first screen, and rows of charts and tables below."""

    phase: str
    total: Entry
    highlights: list[Entry]
    rows: list[list[Chart | Table]] = field(default_factory=list)

    @property
    def is_step(self) -> bool:
        return self.phase not in (OUTSIDE_STEPS, WITHOUT_STEPS)

    @property
    def title(self) -> str:
        return self.phase if self.is_step else phase_title(self.phase, steps="")

    @property
    def unit(self) -> str:
        return "ms per step" if self.is_step else "ms per process"


def render_html(result: Report | Comparison | History) -> str:
    """The whole page, Plotly included."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    templates.filters |= {"printable": printable, "percent": wording.signed_percent}
    templates.filters["ms_format"] = wording.milliseconds_format
    templates.globals |= {"plotly_js": plotly_js(), "warnings": result.warnings}
    if isinstance(result, History):
        return templates.get_template("history.html").render(_history_page(result))
    return templates.get_template("page.html").render(_page(result))


def _history_page(history: History) -> dict[str, Any]:
    note = "Whiskers are one standard deviation from step to step; a cross marks a throttled or shared card."
    charts = [
        Chart(phase, figures.history_figure([point for point in history.points if point.phase == phase]), note)
        for phase in dict.fromkeys(point.phase for point in history.points)
    ]
    return {"stage": history.stage, "charts": charts, "points": replace(history.table(), title="")}


def _page(result: Report | Comparison) -> dict[str, Any]:
    sides = selection.sides_of(result)
    if isinstance(result, Comparison):
        phases = [phase for phase in result.changes if phase != OUTSIDE_STEPS]
        verdict, basis = selection.overall_verdict(result), closing_lines(result)
        cards = sheets.card_table(result.captures, result.screening.set_aside)
    else:
        phases, verdict, basis = list(result.breakdown), totals_line(result), []
        basis += [f"{phase}: {line}" for phase, ranks in result.by_rank.items() for line in straggler_lines(ranks)]
        cards = sheets.card_table({"capture": [result]}, {})
    return {
        "comparing": isinstance(result, Comparison),
        "fusions": selection.fusions_under_review(result),
        "overall": verdict,
        "basis": basis,
        "markdown": render(result, "markdown"),
        "sections": [_section(result, phase, share=1 / len(phases)) for phase in phases],
        "provenance": [table for table in (cards, sheets.fact_table(sides)) if table.rows],
    }


def _section(result: Report | Comparison, phase: str, share: float) -> Section:
    stages, kinds = selection.entries_of(result, phase)
    if isinstance(result, Comparison):
        total = selection.changed_entry(phase, result.changes[phase].total)
        highlights = [selection.changed_entry(*finding) for finding in result.changes[phase].findings()]
    else:
        total = Entry(phase, (sum(kind.ms[0] for kind in kinds),))
        highlights = sorted(selection.innermost(stages).values(), key=lambda entry: entry.ms, reverse=True)
    section = Section(phase, total, highlights[:STAGES_ON_CARD])
    for row in _rows(result, section, stages, kinds, share):
        if shown := [part for part in row if isinstance(part, Chart) or part.rows]:
            section.rows.append(shown)
    return section


def _rows(
    result: Report | Comparison, section: Section, stages: dict[StagePath, Entry], kinds: list[Entry], share: float
) -> Iterator[list[Chart | Table]]:
    phase, unit, sides = section.phase, section.unit, selection.sides_of(result)
    legend = {side: figures.COLOURS[side] for side in sides} if len(sides) > 1 else {}
    if isinstance(result, Comparison):
        title = f"What each {'fusion' if result.increments else 'stage'} changes"
        note = "Grey is not a clear change." + " Whiskers are 95% intervals." * result.has_repeats
        yield [Chart(title, figures.waterfall_figure(selection.waterfall(result, phase), section.total, unit), note)]
        if result.increments:
            yield [fusion_table(result, phase)]
        yield [sheets.replacement_table(result, phase)]

    panels = selection.choose_panels(stages)
    yield [
        Chart(
            f"Inside {panel.parent[-1]}" if panel.parent else "By stage",
            figures.bar_figure(panel.entries, list(sides), unit),
            f"Not drawn: {wording.counted(panel.omitted, 'other stage')}." if panel.omitted else "",
            legend,
        )
        for panel in panels
    ]
    yield [sheets.stage_tree(result, phase, stages, round(share * TREE_ROWS))]
    yield [Chart("By kind", figures.bar_figure(kinds, list(sides), unit), "", legend), sheets.kind_table(result, phase)]
    if phase == OUTSIDE_STEPS:
        return

    def timeline(title: str, steps: dict[str, OneStep]) -> Chart:
        laid_out = selection.lay_out(steps, stages, min(selection.MOST_SPANS, round(share * TIMELINE_SPANS)))
        note = "Neighbouring records are joined; the paler a bar, the more of it is gaps. " * laid_out.merged
        return Chart(title, figures.timeline_figure(laid_out), note + "Drag to zoom, double-click to go back.", legend)

    steps = {side: report.one_step(phase) for side, report in sides.items() if phase in report.breakdown}
    yield [timeline("One step, of median length" if section.is_step else "The whole run of one process", steps)]
    if stage := selection.choose_close_up(panels):
        visits = {side: selection.one_visit(step, stage) for side, step in steps.items()}
        if 0 < 2 * max(visit.span_ns for visit in visits.values()) < max(step.span_ns for step in steps.values()):
            yield [timeline(f"Close-up: one {stage[-1]}, of median length", visits)]

    spread = figures.distribution_figure(selection.step_times(result, phase), unit)
    clock = [sheets.clock_table(result, phase)] if isinstance(result, Comparison) else []
    yield [*[Chart("Step times in each capture", spread, "", legend)] * section.is_step, *clock]
    yield [sheets.ceiling_table(list(sides.values())[-1], phase, stages)]
    for side, report in sides.items():
        if ranks := report.by_rank.get(phase):
            title = f"Ranks {side}" if legend else "Ranks"
            yield [Chart(title, figures.rank_figure(ranks, unit), "", figures.RANK_COLOURS)]
            yield [rank_table(ranks, MOST_RANKS)]
