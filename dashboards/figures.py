"""Plotly figures. Their text and grid take their colours from the page's style sheet, which knows light from dark."""

import html
from collections.abc import Sequence

import plotly.graph_objects as go

from profile_run.analysis.tables import printable
from profile_run.analysis.wording import counted, milliseconds, signed_percent

from .selection import Entry, Timeline

# Orange and blue stay apart in every common colour blindness, and before is always drawn above after.
COLOURS = {"before": "#e0950b", "after": "#2f86d6", "trace": "#2f86d6"}
LABEL_LENGTH = 28
HOVER_LENGTH = 80
_PALEST = 0.25
_BAR_PIXELS = 17
_AXIS_PIXELS = 46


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
