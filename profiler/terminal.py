"""What the commands print: results on standard output; progress, warnings and errors on standard error."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich.console import Console

from profile_run import analysis
from profile_run.analysis.tables import Column, Table, format_json, format_table, printable

if TYPE_CHECKING:
    import pandas

_stderr = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def say(message: str, style: str | None = None) -> None:
    sys.stdout.flush()  # keeps the order when both streams go to one pipe
    _stderr.print(printable(message), style=style)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        say(f"warning: {warning}", "yellow")


class WarningHandler(logging.Handler):
    """Shows what the library logs as the commands' own warnings."""

    def emit(self, record: logging.LogRecord) -> None:
        warn([record.getMessage()])


@contextmanager
def working(activity: str) -> Iterator[None]:
    """A spinner, on a terminal only."""
    with _stderr.status(activity):
        yield


def progress_lines() -> Callable[[str], None]:
    """Progress for work whose child processes write to the terminal too, which would tear a spinner."""
    start = time.monotonic()
    return lambda message: say(f"[{time.monotonic() - start:4.0f} s] {message}", "cyan")


def show(result: "analysis.Report | analysis.Comparison", format: str) -> None:
    print(analysis.render(result, format))
    warn(result.warnings)


def show_each(comparisons: Mapping[str, "analysis.Comparison"], format: str) -> None:
    """Several fusions' comparisons as one document: JSON is keyed by fusion, and CSV gains a column for it."""
    if format == "json":
        print(format_json({name: comparison.to_dict() for name, comparison in comparisons.items()}))
    elif format == "csv":
        sheets = {name: analysis.render(comparison, format).split("\n") for name, comparison in comparisons.items()}
        print(f"fusion,{next(iter(sheets.values()))[0]}")
        print("\n".join(f"{name},{line}" for name, lines in sheets.items() for line in lines[1:]))
    else:
        print("\n\n".join(f"## {name}\n\n{analysis.render(each, format)}" for name, each in comparisons.items()))
    warn(f"{name}: {warning}" for name, comparison in comparisons.items() for warning in comparison.warnings)


def show_rows(rows: Sequence[Mapping[str, Any]], keys: Sequence[str], format: str) -> None:
    print(format_table(Table([Column(key) for key in keys], rows), format))


def show_frame(frame: "pandas.DataFrame", title: str, format: str) -> None:
    numeric = frame.select_dtypes("number").columns
    columns = [Column(key, number_format=_figure if key in numeric else None) for key in frame.columns]
    rows = frame.astype(object).where(frame.notna(), None).to_dict("records")
    print(format_table(Table(columns, rows, title), format))


def _figure(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) else f"{value:,.2f}"
