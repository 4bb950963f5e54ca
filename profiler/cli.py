"""The command line. A command is one library call plus printing, and imports what it needs only when it runs."""

import json
import logging
import math
import shlex
import signal
import sys
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer
from typer import Argument, Option

from profile_run import analysis
from profile_run.analysis import InputError

from . import terminal
from .options import BackendName, Dask, Format, FormatOption, Html, Layers, Output, Repeats, RuleFile, Shard
from .output import check_new_file, create_folder, fresh_folder_name, write_new_file
from .schedule import DEFAULT_REPEATS
from .serving import Pattern

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from profile_run.analysis import Comparison, History, Report

Result = TypeVar("Result", "Report", "Comparison", "History")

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
    _show_review(comparison, directory, format)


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
    each: Annotated[bool, Option("--all", help="Apply them, or every fusion, in turn; show what each adds.")] = False,
    output: Output = None,
    tokens: Annotated[int | None, Option(min=1, help="Tokens in a prefill step.")] = None,
    batch: Annotated[int | None, Option(min=1, help="Sequences in a decode step.")] = None,
    context: Annotated[int | None, Option(min=1, help="Tokens that each decoded sequence already has.")] = None,
    layers: Layers = None,
    tp: Shard = None,
    steps: Annotated[int | None, Option(min=1, help="Steps to record in each phase.")] = None,
    checkpoint: Annotated[str | None, Option(metavar="DIR", help="Use these weights, not random ones (k3).")] = None,
    repeats: Repeats = DEFAULT_REPEATS,
    backend: BackendName = None,
    format: FormatOption = Format.table,
) -> None:
    """Capture before and after a fusion, and write the review.

    Sizes that are not given are the workload's own.
    """
    from .catalog import FUSIONS
    from .doctor import require_kernel_packages

    if not names and not each:
        raise InputError(f"give either --all or some of these fusions: {', '.join(FUSIONS)}")
    require_kernel_packages()
    from .fusion import review_fusions

    directory = output or fresh_folder_name("review")
    sizes: dict[str, Any] = {"tokens": tokens, "batch": batch, "context": context, "layers": layers, "steps": steps}
    progress = terminal.progress_lines()

    def review(names: list[str], folder: Path) -> "Comparison":
        options: dict[str, Any] = {"in_turn": each, "repeats": repeats, "backend": backend, "progress": progress}
        return review_fusions(names, folder, tp=tp, checkpoint=checkpoint, **options, **sizes)

    if names:
        _show_review(review(names, directory), directory, format)
        return
    create_folder(directory)
    reviews = {}
    for workload in dict.fromkeys(each.workload for each in FUSIONS.values()):
        own = [name for name in FUSIONS if FUSIONS[name].workload == workload]
        reviews[workload] = review(own, directory / workload)
        _point_to_review(directory / workload)
    terminal.show_each(reviews, format)


@app.command()
def serve(
    names: Annotated[list[str], Argument(metavar="NAME", help="Fusions to apply together.")],
    output: Output = None,
    input_tokens: Annotated[int, Option(help="Tokens in each prompt.")] = Pattern.input_tokens,
    output_tokens: Annotated[int, Option(help="Tokens that each request generates.")] = Pattern.output_tokens,
    concurrency: Annotated[int, Option(help="Requests in flight.")] = Pattern.concurrency,
    requests: Annotated[int, Option(help="Requests in all.")] = Pattern.requests,
    step_tokens: Annotated[int, Option(help="The most tokens in a step; prompts are chunked.")] = Pattern.step_tokens,
    decode_only: Annotated[bool, Option("--decode-only", help="Prompts arrive already in the cache.")] = False,
    layers: Layers = None,
    tp: Shard = None,
    repeats: Repeats = DEFAULT_REPEATS,
    format: FormatOption = Format.table,
) -> None:
    """Throughput and latency of a layer stack under continuous batching, before and after a fusion."""
    from .doctor import require_kernel_packages

    pattern = Pattern(input_tokens, output_tokens, concurrency, requests, step_tokens, decode_only)
    require_kernel_packages()
    from .serving_review import review_serving

    directory = output or fresh_folder_name("serving")
    progress = terminal.progress_lines()
    result = review_serving(names, pattern, directory, layers=layers, tp=tp, repeats=repeats, progress=progress)
    terminal.show_table(result, format)
    terminal.warn(result.warnings)
    terminal.say(f"For a pull request: {directory / 'serving.md'}.", "green")


@app.command(context_settings={"allow_interspersed_args": False})
def capture(
    command: Annotated[list[str] | None, Argument(metavar="COMMAND", help="The program and its arguments.")] = None,
    output: Output = None,
    backend: BackendName = None,
    delay: Annotated[float | None, Option(metavar="SECONDS", help="Skip this much of the start.")] = None,
    duration: Annotated[float | None, Option(metavar="SECONDS", help="Record for this long.")] = None,
    marked: Annotated[bool, Option("--marked", help="Record only inside the program's recording().")] = False,
    before: Annotated[str | None, Option(metavar="'COMMAND'", help="Review this command against --after.")] = None,
    after: Annotated[str | None, Option(metavar="'COMMAND'", help="The command with the change.")] = None,
    repeats: Repeats = DEFAULT_REPEATS,
    gpu: Annotated[
        list[str] | None, Option(metavar="DEVICES", help="CUDA_VISIBLE_DEVICES; repeat it to cross over cards.")
    ] = None,
    format: FormatOption = Format.table,
) -> None:
    """Capture any program and print the paths of its traces, or review two commands."""
    from .capture import capture

    options: dict[str, Any] = {"backend": backend, "marked": marked, "delay_s": delay, "duration_s": duration}
    if before is not None and after is not None and not command:
        from .repeats import review_commands

        directory = output or fresh_folder_name("review")
        options |= {"repeats": repeats, "gpus": gpu or (), "progress": terminal.progress_lines()}
        _show_review(review_commands(_words(before), _words(after), directory, **options), directory, format)
        return
    if not command or before is not None or after is not None or gpu or repeats != DEFAULT_REPEATS:
        raise InputError("give either a command, or --before and --after; only those take --repeats and --gpu")
    result = capture(command, output or fresh_folder_name("capture"), **options)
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
    dask: Dask = None,
) -> None:
    """Break a trace down by phase, stage, kind and rank."""
    terminal.show(
        _analyse(lambda executor: analysis.report(*traces, rules=rules, executor=executor), html, dask), format
    )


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


@app.command()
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


@app.command()
def export(
    traces: Annotated[list[Path], Argument(metavar="TRACE", help="A trace, the ranks of one job, or a saved run.")],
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


@app.command()
def bench(
    cases: Annotated[list[str] | None, Argument(metavar="CASE", help="By default, all; * ends a prefix.")] = None,
    format: FormatOption = Format.table,
) -> None:
    """Time our kernels beside their peers and the card's ceilings."""
    from .doctor import require_kernel_packages

    require_kernel_packages()
    from .benchmarks import run_benchmarks

    terminal.show_table(run_benchmarks(cases or [], terminal.progress_lines()), format)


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


def _analyse(analyse: Callable[["Executor | None"], Result], html: Path | None, dask: str | None = None) -> Result:
    if html:
        check_new_file(html)
    with terminal.working("Reading"), analysis.dask_cluster(dask) if dask else nullcontext() as executor:
        result = analyse(executor)
        if html:
            from profile_run.dashboards import render_html

            write_new_file(html, render_html(result))
    return result


def _words(command: str) -> list[str]:
    """Split as a shell would, but nothing is expanded."""
    try:
        return shlex.split(command)
    except ValueError as error:
        raise InputError(f"{command}: {str(error).lower()}") from None


def _show_review(comparison: "Comparison", directory: Path, format: Format) -> None:
    terminal.show(comparison, format)
    _point_to_review(directory)


def _point_to_review(directory: Path) -> None:
    terminal.say(f"Dashboard: {directory / 'review.html'}. For a pull request: {directory / 'review.md'}.", "green")
