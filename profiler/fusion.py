"""The main job: capture a workload without and with some fusions, and write the review."""

import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from profile_run.analysis import Comparison, InputError, read_trace, save_run
from profile_run.profiler.backends import CaptureError, choose_backend
from profile_run.profiler.capture import capture
from profile_run.profiler.catalog import find_fusions
from profile_run.profiler.job import Job
from profile_run.profiler.output import create_folder
from profile_run.profiler.review import write_review


def review_fusions(
    names: Sequence[str],
    directory: Path,
    *,
    tokens: int | None = None,
    batch: int | None = None,
    context: int | None = None,
    layers: int | None = None,
    tp: int | None = None,
    steps: int | None = None,
    repeats: int = 1,
    backend: str | None = None,
    progress: Callable[[str], None] = lambda message: None,
) -> Comparison:
    """Review the named fusions together; the workload's other fusions are on for both sides.

    Each side is captured in `repeats` processes of its own. The saved runs and the review go to `directory`.
    """
    workload, fusions = find_fusions(names)
    shape = workload.shape(tokens=tokens, batch=batch, context=context, layers=layers, tp=tp, steps=steps)
    if repeats < 1:
        raise InputError(f"repeats must be at least 1, not {repeats}")
    tool = choose_backend(backend)
    create_folder(directory)

    job = Job(workload.name, shape, {fusion.switch: False for fusion in fusions}, side=None)
    runs: dict[str, list[Path]] = {"before": [], "after": []}
    with tempfile.TemporaryDirectory(prefix="profile-run-") as folder:
        scratch = Path(folder)
        progress("compiling the kernels and checking that before and after agree")
        path = scratch / "parity.json"
        status = subprocess.run(_worker_command(job, path), stdout=subprocess.DEVNULL, check=False).returncode
        metadata = _read_reply(path, status) | {
            "workload": {"name": workload.name, **asdict(shape)},
            "backend": tool.name,
        }

        for repeat in range(1, repeats + 1):
            # Alternate which side goes first, so that a card that warms up favours neither.
            for side in ("before", "after") if repeat % 2 else ("after", "before"):
                progress(f"capturing {side} with {tool.name}" + (f", repeat {repeat} of {repeats}" * (repeats > 1)))
                name = side if repeat == 1 else f"{side}-{repeat}"
                path = scratch / f"{name}.json"
                result = capture(
                    _worker_command(replace(job, side=side), path), scratch / name, backend=tool, marked=True
                )
                if result.interrupted:
                    raise KeyboardInterrupt
                _read_reply(path, result.returncode)
                applied = [fusion.name for fusion in fusions if side == "after"]
                runs[side].append(directory / f"{name}.db")
                save_run(read_trace(*result.traces), runs[side][-1], metadata | {"fusions": applied})
    progress("writing the review")
    return write_review(runs["before"], runs["after"], directory)


def _worker_command(job: Job, path: Path) -> list[str]:
    job.write(path)
    # -P keeps the working directory off the import path, where a user's `profiler.py` or `torch/` could shadow ours.
    return [sys.executable, "-P", "-m", "profile_run.profiler.worker", str(path)]


def _read_reply(path: Path, status: int) -> dict[str, Any]:
    if status or not Job.reply_path(path).exists():
        raise CaptureError(f"the workload stopped with status {status}; its own messages are above")
    reply = json.loads(Job.reply_path(path).read_bytes())
    if "error" in reply:
        raise InputError(reply["error"])
    return reply
