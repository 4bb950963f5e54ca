"""The commands that read traces and saved runs."""

import json
import math
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer
from typer import Argument, Option

from profile_run import analysis
from profile_run.analysis import InputError

from . import terminal
from .options import GATE_FAILED, Dask, Format, FormatOption, Html, RuleFile
from .output import check_new_file, write_new_file

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from profile_run.analysis import Comparison, History, Report

Result = TypeVar("Result", "Report", "Comparison", "History")
Traces = Annotated[list[Path], Argument(metavar="TRACE", help="A trace, the ranks of one job, or a saved run.")]


def report(
    traces: Traces,
    rules: RuleFile = None,
    format: FormatOption = Format.table,
    html: Html = None,
    dask: Dask = None,
) -> None:
    """Break a trace down by phase, stage, kind and rank."""
    terminal.show(
        _analyse(lambda executor: analysis.report(*traces, rules=rules, executor=executor), html, dask), format
    )


def compare(
    pair: Annotated[list[Path] | None, Argument(metavar="BEFORE AFTER", help="One capture of each side.")] = None,
    before: Annotated[list[Path] | None, Option(metavar="TRACE", help="A capture before; may be repeated.")] = None,
    after: Annotated[list[Path] | None, Option(metavar="TRACE", help="A capture after; may be repeated.")] = None,
    fail_if_slower: Annotated[
        float | None, Option(metavar="PERCENT", help="Exit with 1 if a step or stage is clearly slower by more.")
    ] = None,
    rules: RuleFile = None,
    format: FormatOption = Format.table,
    html: Html = None,
    dask: Dask = None,
) -> None:
    """Compare before with after, per step."""
    if pair and len(pair) == 2 and not before and not after:
        before, after = pair[:1], pair[1:]
    elif pair or not before or not after:
        raise InputError("give either BEFORE and AFTER, or --before and --after for each repeated capture")
    if fail_if_slower is not None and not 0 <= fail_if_slower < math.inf:
        raise InputError(f"--fail-if-slower takes a percentage of 0 or more, not {fail_if_slower}")
    comparison = _analyse(lambda executor: analysis.compare(before, after, rules, executor=executor), html, dask)
    terminal.show(comparison, format)
    if fail_if_slower is not None and (regressions := comparison.regressions(fail_if_slower)):
        for regression in regressions:
            terminal.say(f"slower by more than {fail_if_slower:g}%: {regression}")
        raise typer.Exit(GATE_FAILED)


def history(
    stage: Annotated[str, Argument(metavar="STAGE", help="A stage, the end of its path, or a phase.")],
    runs: Annotated[list[Path], Argument(metavar="RUN", help="Saved runs or traces, in order.")],
    rules: RuleFile = None,
    format: FormatOption = Format.table,
    html: Html = None,
) -> None:
    """Follow one stage across saved runs."""
    result = _analyse(lambda _: analysis.stage_history(stage, runs, rules), html)
    terminal.show_table(result, format)
    terminal.warn(result.warnings)


def export(
    traces: Traces,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="A new JSON file.")] = Path("step.json"),
    phase: Annotated[str | None, Option(metavar="NAME", help="By default, the first.")] = None,
    step: Annotated[int | None, Option(help="Counted from 0; by default, the one of median length.")] = None,
    rules: RuleFile = None,
) -> None:
    """Write one step with its stages, to open in Perfetto."""
    check_new_file(output)
    with terminal.working("Reading"):
        write_new_file(output, json.dumps(analysis.perfetto_step(analysis.report(*traces, rules=rules), phase, step)))
    terminal.put(str(output))


def _analyse(analyse: Callable[["Executor | None"], Result], html: Path | None, dask: str | None = None) -> Result:
    if html:
        check_new_file(html)
    with terminal.working("Reading"), analysis.dask_cluster(dask) if dask else nullcontext() as executor:
        result = analyse(executor)
        if html:
            from profile_run.dashboards import render_html

            write_new_file(html, render_html(result))
    return result
