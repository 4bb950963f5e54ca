"""The process that runs a workload on the GPU: `python -m profile_run.profiler.worker JOB.json`.

It either checks that the two sides of a review agree, or runs one side for a capture tool to record.
"""

import importlib
import json
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from profile_run.analysis.errors import InputError
from profile_run.kernels.stage import stage
from profile_run.profiler.backends import recording
from profile_run.profiler.catalog import WORKLOADS
from profile_run.profiler.gpu import describe_gpu
from profile_run.profiler.job import Job
from profile_run.profiler.parity import check_parity
from profile_run.profiler.workloads import Step, Switches

WARM_UP_STEPS = 3


def build_steps(job: Job) -> dict[str, Step]:
    torch.manual_seed(0)
    module = importlib.import_module(f"profile_run.profiler.workloads.{WORKLOADS[job.workload].module}")
    return module.build(job.shape, "cuda")


def record(steps: dict[str, Step], switches: Switches, count: int) -> None:
    for step in steps.values():
        for _ in range(WARM_UP_STEPS):
            step.run(switches)
    with recording():
        for phase, step in steps.items():
            run = _as_graph(step, switches) if step.graph else lambda step=step: step.run(switches)
            for _ in range(count):
                with stage(phase):
                    run()
                torch.cuda.synchronize()


def _as_graph(step: Step, switches: Switches) -> Callable[[], object]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step.run(switches)
    return graph.replay


@torch.inference_mode()
def main(path: Path) -> None:
    job = Job.read(path)
    try:
        reply = describe_gpu()
        steps = build_steps(job)
        if job.side is None:
            reply["parity"] = check_parity(steps, job.before)
        else:
            record(steps, job.before if job.side == "before" else {}, job.shape.steps)
    except InputError as error:
        reply = {"error": str(error)}
    except torch.OutOfMemoryError:
        reply = {
            "error": "the workload does not fit in the GPU's memory; lower --layers, --tokens, --batch or --context"
        }
    Job.reply_path(path).write_text(json.dumps(reply), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
