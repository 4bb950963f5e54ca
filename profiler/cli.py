"""The command line. A command is one library call plus printing, and imports what it needs only when it runs."""

import logging
import math
import signal
import sys
from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer
from typer import Argument, Option

from profile_run import analysis
from profile_run.analysis import InputError
from profile_run.analysis.tables import format_json, format_table

from . import terminal
from .output import check_new_file, create_folder, fresh_folder_name, write_new_file

if TYPE_CHECKING:
    from profile_run.analysis import Comparison, Report

Result = TypeVar("Result", "Report", "Comparison")

GATE_FAILED = 1
BAD_INPUT = 2

app = typer.Typer(
    help="What a change did to GPU time, stage by stage.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # rich's help takes longer to import than everything else together
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)


class Format(StrEnum):
    table = "table"
    markdown = "markdown"
    csv = "csv"
    json = "json"


FormatOption = Annotated[Format, Option("--format", help="How to print the result.")]
Output = Annotated[Path | None, Option("--output", "-o", metavar="DIR", help="A new or empty folder for the results.")]
Html = Annotated[Path | None, Option(metavar="FILE", help="Also write the dashboard to this new file.")]
RuleFile = Annotated[Path | None, Option(metavar="FILE", help="TOML rules that map names to stages and steps.")]
BackendName = Annotated[str | None, Option(metavar="NAME", help="The capture tool; `doctor` lists them.")]


@app.command()
def demo(output: Output = None, format: FormatOption = Format.table) -> None:
    """Review our own fusions from recordings; needs no GPU."""
    directory = output or fresh_folder_name("demo")
    with terminal.working("Reading the recordings"):
        from .demo import run_demo

        comparison = run_demo(directory)
    terminal.say(
        f"These are recordings made on {comparison.before.metadata['gpu']}; nothing was measured on this machine."
    )
    terminal.show(comparison, format)
    _point_to_review(directory)


@app.command("list")
def list_catalog(format: FormatOption = Format.table) -> None:
    """List the workloads and their fusions."""
    from .catalog import FUSIONS, WORKLOADS

    rows = [{"type": "workload", "name": each.name, "summary": each.summary} for each in WORKLOADS.values()]
    rows += [
        {"type": "fusion", "name": each.name, "workload": each.workload, "summary": each.summary}
        for each in FUSIONS.values()
    ]
    terminal.show_rows(rows, ["type", "name", "workload", "summary"], format)


@app.command()
def fusion(
    names: Annotated[list[str] | None, Argument(metavar="NAME", help="Fusions to apply together.")] = None,
    each: Annotated[bool, Option("--all", help="Review every fusion in turn, each in a subfolder.")] = False,
    output: Output = None,
    tokens: Annotated[int | None, Option(min=1, help="Tokens in a prefill step.")] = None,
    batch: Annotated[int | None, Option(min=1, help="Sequences in a decode step.")] = None,
    context: Annotated[int | None, Option(min=1, help="Tokens that each decoded sequence already has.")] = None,
    layers: Annotated[int | None, Option(min=1, help="Layers in the stack.")] = None,
    tp: Annotated[int | None, Option(min=1, help="Run one shard of this tensor-parallel size.")] = None,
    steps: Annotated[int | None, Option(min=1, help="Steps to record in each phase.")] = None,
    repeats: Annotated[int, Option(min=1, help="Captures of each side; two or more give intervals.")] = 1,
    backend: BackendName = None,
    format: FormatOption = Format.table,
) -> None:
    """Capture before and after a fusion, and write the review.

    Sizes that are not given are the workload's own.
    """
    from .catalog import FUSIONS
    from .doctor import require_kernel_packages

    if bool(names) == each:
        raise InputError(f"give either --all or some of these fusions: {', '.join(FUSIONS)}")
    require_kernel_packages()
    from .fusion import review_fusions

    directory = output or fresh_folder_name("review")
    sizes = {"tokens": tokens, "batch": batch, "context": context, "layers": layers, "tp": tp, "steps": steps}
    progress = terminal.progress_lines()

    def review(names: list[str], folder: Path) -> "Comparison":
        return review_fusions(names, folder, **sizes, repeats=repeats, backend=backend, progress=progress)

    if names:
        terminal.show(review(names, directory), format)
        _point_to_review(directory)
    else:
        create_folder(directory)
        terminal.show_each({name: review([name], directory / name) for name in FUSIONS}, format)
        for name in FUSIONS:
            _point_to_review(directory / name)


@app.command(context_settings={"allow_interspersed_args": False})
def capture(
    command: Annotated[list[str], Argument(metavar="COMMAND", help="The program and its arguments.")],
    output: Output = None,
    backend: BackendName = None,
    delay: Annotated[float | None, Option(metavar="SECONDS", help="Skip this much of the start.")] = None,
    duration: Annotated[float | None, Option(metavar="SECONDS", help="Record for this long.")] = None,
    marked: Annotated[bool, Option("--marked", help="Record only inside the program's recording().")] = False,
) -> None:
    """Capture any program, and print the paths of its traces."""
    from .capture import capture

    directory = output or fresh_folder_name("capture")
    result = capture(command, directory, backend=backend, marked=marked, delay_s=delay, duration_s=duration)
    terminal.warn(result.warnings)
    terminal.put("\n".join(map(str, result.traces)))
    if result.returncode and not result.interrupted:
        raise typer.Exit(BAD_INPUT)


@app.command()
def report(
    traces: Annotated[list[Path], Argument(metavar="TRACE", help="A trace, the ranks of one job, or a saved run.")],
    rules: RuleFile = None,
    format: FormatOption = Format.table,
    html: Html = None,
) -> None:
    """Break a trace down by phase, stage and kind."""
    _analyse(lambda: analysis.report(*traces, rules=rules), format, html)


@app.command()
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
) -> None:
    """Compare before with after, per step."""
    if pair and len(pair) == 2 and not before and not after:
        before, after = pair[:1], pair[1:]
    elif pair or not before or not after:
        raise InputError("give either BEFORE and AFTER, or --before and --after for each repeated capture")
    if fail_if_slower is not None and not 0 <= fail_if_slower < math.inf:
        raise InputError(f"--fail-if-slower takes a percentage of 0 or more, not {fail_if_slower}")
    comparison = _analyse(lambda: analysis.compare(before, after, rules=rules), format, html)
    if fail_if_slower is not None and (regressions := comparison.regressions(fail_if_slower)):
        for regression in regressions:
            terminal.say(f"slower by more than {fail_if_slower:g}%: {regression}")
        raise typer.Exit(GATE_FAILED)


@app.command()
def bench(
    cases: Annotated[list[str] | None, Argument(metavar="CASE", help="By default, all; * ends a prefix.")] = None,
    format: FormatOption = Format.table,
) -> None:
    """Time our kernels beside their peers and the card's ceilings."""
    from .doctor import require_kernel_packages

    require_kernel_packages()
    from .benchmarks import run_benchmarks

    result = run_benchmarks(cases or [], terminal.progress_lines())
    terminal.put(format_json(result.to_dict()) if format == Format.json else format_table(result.table(), format))


@app.command()
def doctor(format: FormatOption = Format.table) -> None:
    """Say what can be captured here, and how to mend what cannot."""
    from .doctor import diagnose

    with terminal.working("Checking"):
        findings = diagnose()
    terminal.show_rows([vars(finding) for finding in findings], ["check", "status", "detail"], format)


def main() -> None:
    logging.getLogger("profile_run").addHandler(terminal.WarningHandler())
    for ending in (signal.SIGTERM, signal.SIGHUP):  # treated as Ctrl-C, so that a capture is stopped and kept
        if signal.getsignal(ending) != signal.SIG_IGN:
            signal.signal(ending, signal.default_int_handler)
    try:
        app(prog_name="profile-run")
    except (InputError, OSError) as error:
        cause = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else error
        terminal.say(f"error: {cause}", "red")
        sys.exit(BAD_INPUT)


def _analyse(analyse: Callable[[], Result], format: Format, html: Path | None) -> Result:
    if html:
        check_new_file(html)
    with terminal.working("Reading"):
        result = analyse()
        if html:
            from profile_run.dashboards import render_html

            write_new_file(html, render_html(result))
    terminal.show(result, format)
    return result


def _point_to_review(directory: Path) -> None:
    terminal.say(f"Dashboard: {directory / 'review.html'}. For a pull request: {directory / 'review.md'}.", "green")
