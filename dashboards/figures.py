"""Plotly figures. Their text and grid take their colours from the page's style sheet, which knows light from dark."""

import html
import itertools
from collections.abc import Sequence

import plotly.graph_objects as go

from profile_run.analysis.history import Point
from profile_run.analysis.ranks import Rank
from profile_run.analysis.tables import printable
from profile_run.analysis.wording import counted, milliseconds, signed_percent

from .selection import Entry, StepTimes, Timeline

# Orange and blue stay apart in every common colour blindness, and before is always drawn above after.
COLOURS = {"before": "#e0950b", "after": "#2f86d6", "trace": "#2f86d6"}
RANK_COLOURS = {"compute": "#2f86d6", "collectives, not waiting": "#8b95a5", "waiting": "#e0950b"}
_SAVED, _SPENT, _UNCLEAR = "#2f86d6", "#d55e00", "#8b95a5"
LABEL_LENGTH = 28
HOVER_LENGTH = 80
_PALEST = 0.25
_BAR_PIXELS = 17
_AXIS_PIXELS = 46
_MOST_TICKS = 16


def bar_figure(entries: Sequence[Entry], sides: Sequence[str], unit: str) -> go.Figure:
    """A bar for each entry and side, labelled with its value."""
    figure = _figure([entry.name for entry in entries], len(sides), unit)
    for number, side in enumerate(sides):
        labels = [milliseconds(entry.ms[number]) + (_change(entry) if side == "after" else "") for entry in entries]
        figure.add_bar(
            name=side,
            orientation="h",
            x=[entry.ms[number] for entry in entries],
            y=list(range(len(entries))),
            marker={"color": COLOURS[side], "cornerradius": 2},
            text=labels,
            textposition="outside",
            constraintext="none",
            cliponaxis=False,
            hoverinfo="text",
            hovertext=[
                f"{_text(entry.name, HOVER_LENGTH)}<br>{milliseconds(entry.ms[number])} ms" for entry in entries
            ],
        )
    figure.update_layout(margin_r=100, xaxis={"fixedrange": True, "rangemode": "tozero", "nticks": 5})
    return figure


def timeline_figure(timeline: Timeline) -> go.Figure:
    """Every side on one time axis. An outline keeps a record visible when it is narrower than a pixel."""
    end_ns = max((int(spans.end.max()) for spans in timeline.spans.values() if len(spans)), default=0)
    unit, ns_per_unit = ("s", 1e9) if end_ns >= 2e9 else ("ms", 1e6) if end_ns >= 2e6 else ("µs", 1e3)
    figure = _figure(timeline.lanes, len(timeline.spans), unit)
    for side, spans in timeline.spans.items():
        lengths = spans.end - spans.start
        filled = (spans.ns.clip(lower=1) / lengths.clip(lower=1)).clip(upper=1)  # joined records have gaps between
        figure.add_bar(
            name=side,
            orientation="h",
            base=(spans.start / ns_per_unit).tolist(),
            x=(lengths / ns_per_unit).tolist(),
            y=spans.lane.tolist(),
            offsetgroup=side,
            marker={
                "color": COLOURS[side],
                "opacity": (_PALEST + (1 - _PALEST) * filled).round(2).tolist(),
                "line": {"color": COLOURS[side], "width": 0.7},
            },
            hoverinfo="text",
            hovertext=[
                f"{_text(name, HOVER_LENGTH) if records == 1 else counted(records, 'record')}<br>{ns / 1e3:,.1f} µs"
                for name, records, ns in zip(spans.name, spans.records, spans.ns, strict=True)
            ],
        )
    figure.update_layout(margin_r=16, xaxis_range=[-0.004 * end_ns / ns_per_unit, 1.004 * end_ns / ns_per_unit])
    return figure


def waterfall_figure(parts: Sequence[Entry], total: Entry, unit: str) -> go.Figure:
    """Each part starts where the last one ended. The axis is the change, which a step's whole length would dwarf."""
    entries = [*parts, total]
    changes = [entry.ms[1] - entry.ms[0] for entry in entries]
    starts = [*itertools.accumulate(changes[:-2], initial=0.0), 0.0] if parts else [0.0]
    margins = [_margin_ms(entry) for entry in entries]
    figure = _figure([*(part.name for part in parts), "whole step"], 1, f"change in {unit}")
    rows = list(range(len(entries)))
    colours = [
        (_SAVED if ms < 0 else _SPENT) if entry.moved_ms else _UNCLEAR
        for entry, ms in zip(entries, changes, strict=True)
    ]
    figure.add_bar(
        orientation="h",
        base=starts,
        x=changes,
        y=rows,
        marker={"color": colours, "line": {"color": colours, "width": 1}},
        hoverinfo="text",
        hovertext=[_text(entry.name, HOVER_LENGTH) for entry in entries],
    )
    ends = [start + ms for start, ms in zip(starts, changes, strict=True)]
    whiskers = {"array": margins, "color": _UNCLEAR, "thickness": 1.2, "width": 3}
    figure.add_scatter(x=ends, y=rows, mode="markers", marker_opacity=0, error_x=whiskers, hoverinfo="skip")
    figure.add_scatter(
        x=[max(start, end + (margin or 0)) for start, end, margin in zip(starts, ends, margins, strict=True)],
        y=rows,
        mode="text",
        text=[f"  {'−' if ms < 0 else '+'}{milliseconds(abs(ms))}" for ms in changes],
        textposition="middle right",
        cliponaxis=False,
        hoverinfo="skip",
    )
    figure.update_layout(margin_r=70, xaxis={"fixedrange": True, "zeroline": True, "zerolinecolor": _UNCLEAR})
    return figure


def distribution_figure(captures: Sequence[StepTimes], unit: str) -> go.Figure:
    figure = _figure([capture.label for capture in captures], 1, unit)
    for row, capture in enumerate(captures):
        figure.add_box(
            x=capture.ms,
            y0=row,
            orientation="h",
            width=0.6,
            boxpoints="all",
            pointpos=0,
            jitter=0,
            marker={"color": COLOURS[capture.side], "size": 5},
            line_width=1,
            hoveron="points",
            hoverinfo="x",
        )
    figure.update_layout(margin_r=16, xaxis_rangemode="nonnegative")
    return figure


def rank_figure(ranks: Sequence[Rank], unit: str) -> go.Figure:
    figure = _columns_figure([rank.rank for rank in ranks], unit)
    waiting = [rank.waiting_ms or 0 for rank in ranks]
    moving = [rank.collective_ms - ms for rank, ms in zip(ranks, waiting, strict=True)]
    layers = zip(RANK_COLOURS.items(), ([rank.compute_ms for rank in ranks], moving, waiting), strict=True)
    for (name, colour), times in layers:
        labels = [_text(rank.rank, LABEL_LENGTH) for rank in ranks]
        hover = f"%{{hovertext}}<br>{name}: %{{y:,.3f}} ms<extra></extra>"
        figure.add_bar(y=times, marker_color=colour, hovertext=labels, hovertemplate=hover)
    figure.update_layout(barmode="stack")
    return figure


def history_figure(points: Sequence[Point]) -> go.Figure:
    names = [point.run.rpartition("/")[2] for point in points]
    if len(set(names)) < len(names):  # as in monday/after.db, tuesday/after.db
        names = ["/".join(point.run.split("/")[-2:]) for point in points]
    figure = _columns_figure(names, "ms per step")
    figure.add_scatter(
        y=[point.ms_per_step for point in points],
        error_y={"array": [point.deviation_ms for point in points], "thickness": 1.2},
        mode="lines+markers",
        marker={"color": COLOURS["trace"], "size": 9, "symbol": ["x" if point.fault else "circle" for point in points]},
        hoverinfo="text",
        hovertext=[f"{_text(point.run, HOVER_LENGTH)}<br>{milliseconds(point.ms_per_step)} ms" for point in points],
    )
    return figure


def _margin_ms(entry: Entry) -> float | None:
    if entry.change is None or entry.change.low_percent is None or entry.change.high_percent is None:
        return None
    return entry.ms[0] * (entry.change.high_percent - entry.change.low_percent) / 200


def _columns_figure(columns: Sequence[str], unit: str) -> go.Figure:
    """The frame of `_figure` on its side, with labels on no more than `_MOST_TICKS` of the columns."""
    ticks = list(range(0, len(columns), -(-len(columns) // _MOST_TICKS)))
    labels = [_text(columns[tick], LABEL_LENGTH) for tick in ticks]
    figure = _figure([], 0, unit)
    figure.layout.xaxis = {"tickvals": ticks, "ticktext": labels, "automargin": True, "showgrid": False}
    figure.layout.yaxis = {"title": {"text": unit, "font": {"size": 12}}, "automargin": True, "rangemode": "tozero"}
    figure.update_layout(
        height=260, margin_r=16, xaxis_ticklabeloverflow="allow", xaxis_zeroline=False, yaxis_zeroline=False
    )
    return figure


def _figure(rows: Sequence[str], sides: int, unit: str) -> go.Figure:
    """Rows are numbered and then labelled, since Plotly would merge equal names and read some as dates."""
    return go.Figure(
        layout={
            "template": {},
            "height": _AXIS_PIXELS + len(rows) * (sides * _BAR_PIXELS + 10),
            "margin": {"l": 8, "t": 4, "b": _AXIS_PIXELS - 4},
            "paper_bgcolor": "rgba(0,0,0,0)",
            "plot_bgcolor": "rgba(0,0,0,0)",
            "font": {"family": "system-ui, sans-serif", "size": 12},
            "showlegend": False,
            "barmode": "group",
            "bargap": 0.25,
            "bargroupgap": 0.12,
            "hoverlabel": {"bgcolor": "#1c2430", "font": {"color": "#ffffff"}},
            "xaxis": {
                "title": {"text": unit, "standoff": 6, "font": {"size": 12}},
                "zeroline": False,
                "showgrid": True,
                "tickangle": 0,
            },
            "yaxis": {
                "tickvals": list(range(len(rows))),
                "ticktext": [_text(row, LABEL_LENGTH) for row in rows],
                "ticklabelstandoff": 8,
                "range": [len(rows) - 0.5, -0.5],
                "automargin": True,
                "fixedrange": True,
                "showgrid": False,
                "zeroline": False,
            },
        }
    )


def _change(entry: Entry) -> str:
    if entry.change is None or not entry.moved_ms:
        return ""
    percent = entry.change.change_percent
    sized = percent is not None and entry.change.verdict in ("faster", "slower")
    return f"  <b>{signed_percent(percent or 0) if sized else entry.change.verdict}</b>"


def _text(name: str, length: int) -> str:
    """A name from the trace, cut to length and safe from Plotly, which reads tags in any text."""
    name = printable(name)
    return html.escape(name if len(name) <= length else name[: length - 1] + "…", quote=False)
