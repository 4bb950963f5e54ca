"""What the commands print: results on standard output; progress, warnings and errors on standard error."""

import logging
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, Protocol, TextIO

from rich.console import Console

from profile_run import analysis
from profile_run.analysis.tables import Column, Table, format_json, format_table, printable


class Tabular(Protocol):
    def table(self) -> Table: ...
    def to_dict(self) -> dict[str, Any]: ...


class _Messages(Console):
    def on_broken_pipe(self) -> None:
        """Carry on unheard, where rich would exit: Ctrl-C also ends a `| tee`, and the trace is still to be saved."""
        _discard(sys.stderr)


_stderr = _Messages(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def put(result: str) -> None:
    """A reader that has had enough, such as `head`, does not change the exit status."""
    try:
        print(result, flush=True)
    except BrokenPipeError:
        _discard(sys.stdout)


def say(message: str, style: str | None = None) -> None:
    with suppress(OSError):  # the terminal has hung up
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
    put(analysis.render(result, format))
    warn(result.warnings)


def show_each(comparisons: Mapping[str, "analysis.Comparison"], format: str) -> None:
    """Several workloads' comparisons as one document: JSON is keyed by workload, and CSV gains a column for it."""
    if format == "json":
        put(format_json({name: comparison.to_dict() for name, comparison in comparisons.items()}))
    elif format == "csv":
        sheets = {name: analysis.render(comparison, format).split("\n") for name, comparison in comparisons.items()}
        put(f"workload,{next(iter(sheets.values()))[0]}")
        put("\n".join(f"{name},{line}" for name, lines in sheets.items() for line in lines[1:]))
    else:
        put("\n\n".join(f"## {name}\n\n{analysis.render(each, format)}" for name, each in comparisons.items()))
    warn(f"{name}: {warning}" for name, comparison in comparisons.items() for warning in comparison.warnings)


def show_table(result: Tabular, format: str) -> None:
    put(format_json(result.to_dict()) if format == "json" else format_table(result.table(), format))


def show_rows(rows: Sequence[Mapping[str, Any]], keys: Sequence[str], format: str) -> None:
    put(format_table(Table([Column(key) for key in keys], rows), format))


def _discard(stream: TextIO) -> None:
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
