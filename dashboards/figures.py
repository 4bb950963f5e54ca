"""Plotly figures. Their text and grid take their colours from the page's style sheet, which knows light from dark.

They are dictionaries in Plotly's own schema. Building `graph_objects` takes longer than the analysis, so only the tests
validate them that way.
"""

import html
import itertools
from collections.abc import Sequence
from typing import Any

from profile_run.analysis.history import Point
from profile_run.analysis.kinds import short_name
from profile_run.analysis.ranks import Rank
from profile_run.analysis.tables import printable
from profile_run.analysis.wording import counted, milliseconds, milliseconds_format, signed_percent

from .selection import Entry, Spans, StepTimes, Timeline

Figure = dict[str, Any]
Trace = dict[str, Any]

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
_BARS = {"type": "bar", "orientation": "h", "hoverinfo": "text"}


def bar_figure(entries: Sequence[Entry], sides: Sequence[str], unit: str) -> Figure:
    """A bar for each entry and side, labelled with its value."""
    spell = milliseconds_format(max((max(entry.ms) for entry in entries), default=0)).format
    traces = [
        {
            **_BARS,
            "name": side,
            "x": [entry.ms[number] for entry in entries],
            "y": list(range(len(entries))),
            "marker": {"color": COLOURS[side], "cornerradius": 2},
            "text": [spell(entry.ms[number]) + (_change(entry) if side == "after" else "") for entry in entries],
            "textposition": "outside",
            "constraintext": "none",
            "cliponaxis": False,
            "hovertext": [_hover(entry.name, entry.ms[number]) for entry in entries],
        }
        for number, side in enumerate(sides)
    ]
    rows = [entry.name for entry in entries]
    return _rows_figure(traces, rows, unit, len(sides), right_margin=110, fixedrange=True, rangemode="tozero", nticks=5)


def timeline_figure(timeline: Timeline) -> Figure:
    """Every side on one time axis."""
    end_ns = max((int(spans.end.max(initial=0)) for spans in timeline.spans.values()), default=0)
    unit, ns_per_unit = ("s", 1e9) if end_ns >= 2e9 else ("ms", 1e6) if end_ns >= 2e6 else ("µs", 1e3)
    traces = [_span_bars(side, spans, ns_per_unit) for side, spans in timeline.spans.items()]
    end = end_ns / ns_per_unit
    return _rows_figure(traces, timeline.lanes, unit, len(traces), range=[-0.004 * end, 1.004 * end])


def _span_bars(side: str, spans: Spans, ns_per_unit: float) -> Trace:
    """An outline keeps a record visible when it is narrower than a pixel."""
    lengths = spans.end - spans.start
    filled = (spans.ns.clip(min=1) / lengths.clip(min=1)).clip(max=1)  # joined records have gaps between
    names = {name: _text(short_name(name), HOVER_LENGTH) for name in set(spans.name)}
    return {
        **_BARS,
        "name": side,
        "base": (spans.start / ns_per_unit).tolist(),
        "x": (lengths / ns_per_unit).tolist(),
        "y": spans.lane.tolist(),
        "offsetgroup": side,
        "marker": {
            "color": COLOURS[side],
            "opacity": (_PALEST + (1 - _PALEST) * filled).round(2).tolist(),
            "line": {"color": COLOURS[side], "width": 0.7},
        },
        "hovertext": [
            f"{names[name] if records == 1 else counted(records, 'record')}<br>{ns / 1e3:,.1f} µs"
            for name, records, ns in zip(spans.name, spans.records.tolist(), spans.ns.tolist(), strict=True)
        ],
    }


def waterfall_figure(parts: Sequence[Entry], total: Entry, unit: str) -> Figure:
    """Each part starts where the last one ended. The axis is the change, which a step's whole length would dwarf."""
    entries, names = [*parts, total], [*(part.name for part in parts), "whole step"]
    rows = list(range(len(entries)))
    changes = [entry.ms[1] - entry.ms[0] for entry in entries]
    starts = [*itertools.accumulate(changes[:-2], initial=0.0), 0.0] if parts else [0.0]
    ends = [start + ms for start, ms in zip(starts, changes, strict=True)]
    margins = [_margin_ms(entry) for entry in entries]
    colours = [
        (_SAVED if ms < 0 else _SPENT) if entry.moved_ms else _UNCLEAR
        for entry, ms in zip(entries, changes, strict=True)
    ]
    bars = {
        **_BARS,
        "base": starts,
        "x": changes,
        "y": rows,
        "marker": {"color": colours, "line": {"color": colours, "width": 1}},
        "hovertext": [_text(name, HOVER_LENGTH) for name in names],
    }
    points = {"type": "scatter", "y": rows, "hoverinfo": "skip"}
    whiskers = {"array": margins, "color": _UNCLEAR, "thickness": 1.2, "width": 3}
    rightmost = max(0.0, *(end + (margin or 0) for end, margin in zip(ends, margins, strict=True)))
    spell = milliseconds_format(max(map(abs, changes))).format
    amounts = {
        **points,
        "x": [rightmost] * len(rows),
        "mode": "text",
        "text": [f"   {'−' if ms < 0 else '+'}{spell(abs(ms))}" for ms in changes],
        "textposition": "middle right",
        "cliponaxis": False,
    }
    intervals = {**points, "x": ends, "mode": "markers", "marker": {"opacity": 0}, "error_x": whiskers}
    axis: dict[str, Any] = {"fixedrange": True, "zeroline": True, "zerolinecolor": _UNCLEAR}
    return _rows_figure([bars, intervals, amounts], names, f"change in {unit}", right_margin=70, **axis)


def distribution_figure(captures: Sequence[StepTimes], unit: str) -> Figure:
    traces = [
        {
            "type": "box",
            "x": capture.ms,
            "y0": row,
            "orientation": "h",
            "width": 0.6,
            "boxpoints": "all",
            "pointpos": 0,
            "jitter": 0,
            "marker": {"color": COLOURS[capture.side], "size": 5},
            "line": {"width": 1},
            "hoveron": "points",
            "hoverinfo": "x",
        }
        for row, capture in enumerate(captures)
    ]
    return _rows_figure(traces, [capture.label for capture in captures], unit, rangemode="nonnegative")


def rank_figure(ranks: Sequence[Rank], unit: str) -> Figure:
    waiting = [rank.waiting_ms or 0 for rank in ranks]
    moving = [rank.collective_ms - ms for rank, ms in zip(ranks, waiting, strict=True)]
    layers = zip(RANK_COLOURS.items(), ([rank.compute_ms for rank in ranks], moving, waiting), strict=True)
    traces = [
        {
            "type": "bar",
            "y": times,
            "marker": {"color": colour},
            "hoverinfo": "text",
            "hovertext": [_hover(f"{rank.rank}: {name}", ms) for rank, ms in zip(ranks, times, strict=True)],
        }
        for (name, colour), times in layers
    ]
    return _columns_figure(traces, [rank.rank for rank in ranks], unit)


def history_figure(points: Sequence[Point]) -> Figure:
    names = [point.run.rpartition("/")[2] for point in points]
    if len(set(names)) < len(names):  # as in monday/after.db, tuesday/after.db
        names = ["/".join(point.run.split("/")[-2:]) for point in points]
    line = {
        "type": "scatter",
        "y": [point.ms_per_step for point in points],
        "error_y": {"array": [point.deviation_ms for point in points], "thickness": 1.2},
        "mode": "lines+markers",
        "marker": {"color": COLOURS["trace"], "size": 9, "symbol": ["x" if p.fault else "circle" for p in points]},
        "hoverinfo": "text",
        "hovertext": [_hover(point.run, point.ms_per_step) for point in points],
    }
    return _columns_figure([line], names, "ms per step")


def _margin_ms(entry: Entry) -> float | None:
    if entry.change is None or entry.change.low_percent is None or entry.change.high_percent is None:
        return None
    return entry.ms[0] * (entry.change.high_percent - entry.change.low_percent) / 200


def _rows_figure(
    traces: list[Trace], rows: Sequence[str], unit: str, sides: int = 1, right_margin: int = 16, **x_axis: Any
) -> Figure:
    """Rows are numbered and then labelled, since Plotly would merge equal names and read some as dates.

    The page widens the left margin to fit the labels.
    """
    return _figure(
        traces,
        height=_AXIS_PIXELS + len(rows) * (sides * _BAR_PIXELS + 10),
        margin={"l": 14, "r": right_margin, "t": 4, "b": _AXIS_PIXELS - 4},
        barmode="group",
        xaxis={"title": _axis_title(unit), "zeroline": False, "showgrid": True, "tickangle": 0, **x_axis},
        yaxis={
            "tickvals": list(range(len(rows))),
            "ticktext": [_text(row, LABEL_LENGTH) for row in rows],
            "ticklabelstandoff": 8,
            "range": [len(rows) - 0.5, -0.5],
            "fixedrange": True,
            "showgrid": False,
            "zeroline": False,
        },
    )


def _columns_figure(traces: list[Trace], columns: Sequence[str], unit: str) -> Figure:
    """Labels go on no more than `_MOST_TICKS` of the columns."""
    ticks = list(range(0, len(columns), -(-len(columns) // _MOST_TICKS)))
    labels = {"tickvals": ticks, "ticktext": [_text(columns[tick], LABEL_LENGTH) for tick in ticks]}
    return _figure(
        traces,
        height=260,
        margin={"l": 8, "r": 16, "t": 4, "b": _AXIS_PIXELS - 4},
        barmode="stack",
        xaxis={**labels, "automargin": True, "showgrid": False, "zeroline": False, "ticklabeloverflow": "allow"},
        yaxis={"title": _axis_title(unit), "automargin": True, "rangemode": "tozero", "zeroline": False},
    )


def _figure(traces: list[Trace], **layout: Any) -> Figure:
    style = {
        "paper_bgcolor": "rgba(0,0,0,0)",
        "plot_bgcolor": "rgba(0,0,0,0)",
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "showlegend": False,
        "bargap": 0.25,
        "bargroupgap": 0.12,
        "hoverlabel": {"bgcolor": "#1c2430", "font": {"color": "#ffffff"}},
    }
    return {"data": traces, "layout": style | layout}


def _axis_title(unit: str) -> dict[str, Any]:
    return {"text": unit, "standoff": 6, "font": {"size": 12}}


def _change(entry: Entry) -> str:
    if entry.change is None or not entry.moved_ms:
        return ""
    percent = entry.change.change_percent
    sized = percent is not None and entry.change.verdict in ("faster", "slower")
    return f"  <b>{signed_percent(percent or 0) if sized else entry.change.verdict}</b>"


def _hover(name: str, ms: float) -> str:
    return f"{_text(name, HOVER_LENGTH)}<br>{milliseconds(ms)} ms"


def _text(name: str, length: int) -> str:
    """A name from the trace, cut to length and safe from Plotly, which reads tags in any text."""
    name = printable(name)
    return html.escape(name if len(name) <= length else name[: length - 1] + "…", quote=False)
