"""The main job: capture a workload without and with some fusions, and write the review."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from profile_run.analysis import Comparison, read_trace, save_run
from profile_run.profiler.backends import Backend, choose_backend
from profile_run.profiler.catalog import FUSIONS, WORKLOADS, find_fusions
from profile_run.profiler.output import create_folder
from profile_run.profiler.review import write_review
from profile_run.profiler.schedule import DEFAULT_REPEATS, Progress, Turn, run_name
from profile_run.profiler.trial import Trial
from profile_run.profiler.workers import Run


def review_fusions(
    names: Sequence[str],
    directory: Path,
    *,
    in_turn: bool = False,
    repeats: int = DEFAULT_REPEATS,
    backend: str | None = None,
    progress: Progress = lambda message: None,
    **sizes: Any,
) -> Comparison:
    """Review the named fusions together; the workload's other fusions are on throughout.

    With `in_turn` they are also applied one after another, to show what each adds. Every variant is captured in
    `repeats` processes of its own. `sizes` are fields of `Shape`. The saved runs and the review go to `directory`.
    """
    workload, fusions = find_fusions(names)
    trial = Trial(workload, workload.shape(**sizes), fusions, in_turn, repeats, progress)
    paths = record_runs(trial, choose_backend(backend), directory)
    progress("writing the review")
    return write_review(paths[0], paths[-1], directory, between=paths[1:-1])


def review_every_fusion(
    directory: Path,
    *,
    repeats: int = DEFAULT_REPEATS,
    backend: str | None = None,
    progress: Progress = lambda message: None,
    **sizes: Any,
) -> dict[str, Comparison]:
    """For each workload, the review of all its fusions in turn, in a subfolder of its name."""
    for workload in WORKLOADS.values():
        workload.shape(**sizes)  # refuses a size now, not after the reviews before this one
    create_folder(directory)
    options: dict[str, Any] = {"in_turn": True, "repeats": repeats, "backend": backend, "progress": progress, **sizes}
    own = {name: [each.name for each in FUSIONS.values() if each.workload == name] for name in WORKLOADS}
    return {
        workload: review_fusions(names, directory / workload, **options) for workload, names in own.items() if names
    }


def record_runs(trial: Trial, tool: Backend, directory: Path) -> list[list[Path]]:
    """Save the trial's runs in a new or empty folder, and return each variant's."""
    create_folder(directory)
    paths: list[list[Path]] = [[] for _ in trial.variants]

    def save(turn: Turn, run: Run, metadata: dict[str, Any]) -> None:
        path = directory / f"{run_name(trial.names[turn.variant], turn.repeat)}.db"
        save_run(read_trace(*run.traces), path, metadata | {"backend": tool.name})
        paths[turn.variant].append(path)

    trial.run(tool, save)
    return paths
