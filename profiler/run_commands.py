"""The commands that run work on a GPU, and those that prepare for it or stand in for it."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from profile_run.analysis import InputError

from . import terminal
from .options import BAD_INPUT, BackendName, Format, FormatOption, Layers, Output, Repeats, Shard
from .output import fresh_folder_name
from .schedule import DEFAULT_REPEATS
from .serving import Pattern

if TYPE_CHECKING:
    from profile_run.analysis import Comparison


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


def list_catalog(format: FormatOption = Format.table) -> None:
    """List the workloads and their fusions."""
    from .catalog import FUSIONS, WORKLOADS

    rows = [{"type": "workload", "name": each.name, "summary": each.summary} for each in WORKLOADS.values()]
    rows += [
        {"type": "fusion", "name": each.name, "workload": each.workload, "summary": each.summary}
        for each in FUSIONS.values()
    ]
    terminal.show_rows(rows, ["type", "name", "workload", "summary"], format)


def fusion(
    names: Annotated[list[str] | None, Argument(metavar="NAME", help="Fusions to apply together.")] = None,
    each: Annotated[bool, Option("--all", help="Apply them, or every fusion, in turn; show what each adds.")] = False,
    output: Output = None,
    tokens: Annotated[int | None, Option(min=1, help="Tokens in a prefill step.")] = None,
    batch: Annotated[int | None, Option(min=1, help="Sequences in a decode step.")] = None,
    context: Annotated[int | None, Option(min=1, help="Tokens that each decoded sequence already has.")] = None,
    layers: Layers = None,
    tp: Shard = None,
    steps: Annotated[int | None, Option(min=1, help="Steps to record in each phase; by default 4 to 32.")] = None,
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
    from .fusion import review_every_fusion, review_fusions

    directory = output or fresh_folder_name("review")
    options: dict[str, Any] = {"tokens": tokens, "batch": batch, "context": context, "layers": layers, "tp": tp}
    options |= {"steps": steps, "checkpoint": checkpoint, "repeats": repeats, "backend": backend}
    options["progress"] = terminal.progress_lines()
    if names:
        _show_review(review_fusions(names, directory, in_turn=each, **options), directory, format)
        return
    reviews = review_every_fusion(directory, **options)
    terminal.show_each(reviews, format)
    for workload in reviews:
        _point_to_review(directory / workload)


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


def bench(
    cases: Annotated[list[str] | None, Argument(metavar="CASE", help="By default, all; * ends a prefix.")] = None,
    format: FormatOption = Format.table,
) -> None:
    """Time our kernels beside their peers and the card's ceilings."""
    from .doctor import require_kernel_packages

    require_kernel_packages()
    from .benchmarks import run_benchmarks

    terminal.show_table(run_benchmarks(cases or [], terminal.progress_lines()), format)


def doctor(format: FormatOption = Format.table) -> None:
    """Say what can be captured here, and how to mend what cannot."""
    from .doctor import diagnose

    with terminal.working("Checking"):
        findings = diagnose()
    terminal.show_rows([vars(finding) for finding in findings], ["check", "status", "detail"], format)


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
