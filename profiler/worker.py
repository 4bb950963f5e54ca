"""The process that runs one job on the GPU: `workers` starts it with a folder and the name of a workload's module."""

import importlib
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from profile_run.analysis.errors import InputError
from profile_run.profiler.backends import recording
from profile_run.profiler.checking import prepare_check
from profile_run.profiler.engine import Engine
from profile_run.profiler.gpu import card_address, describe_gpu
from profile_run.profiler.job import Check, Job, Record
from profile_run.profiler.measuring import record_steps, step_runners, warm_up
from profile_run.profiler.serving import serve
from profile_run.profiler.turns import Measure, NoRoomError, take_turn

# PyTorch, cuBLAS and Triton each have their own words for it.
_OUT_OF_MEMORY = ("out of memory", "ALLOC_FAILED")
_CARD_TAKEN = "busy or unavailable"  # in the exclusive compute mode


@contextmanager
def prepare(workload: ModuleType, job: Job) -> Iterator[Measure]:
    def measure() -> dict[str, Any]:
        start = time.monotonic()
        return task() | {"machine": machine, "measured": (card, start, time.monotonic())}

    with _explaining_no_room(), torch.inference_mode(), ExitStack() as until_dismissed:
        if torch.cuda.is_available():
            torch.cuda.set_device(job.device)
        machine, card = describe_gpu(), card_address(job.device)
        torch.manual_seed(0)
        task = _prepare_task(workload, job, until_dismissed)
        torch.cuda.synchronize()
        yield measure


def _prepare_task(workload: ModuleType, job: Job, until_dismissed: ExitStack) -> Measure:
    task = job.task
    if isinstance(task, Check):
        return prepare_check(partial(workload.build, job.shape, "cuda"), task, job.shape.steps)
    if isinstance(task, Record):
        steps = workload.build(job.shape, "cuda")
        for variant in task.rehearsed:
            warm_up(steps, variant.switches, 1)
        warm_up(steps, task.variant.switches)
        until_dismissed.enter_context(recording())
        runners = step_runners(steps, task.variant.switches)

        def record() -> dict[str, Any]:
            record_steps(runners, task.paces)
            return {}

        return record
    if not hasattr(workload, "stack"):
        raise InputError("this workload runs only fixed steps, so it cannot serve requests")
    engine = Engine(workload.stack(job.shape, "cuda"), task.variant.switches, task.pattern)
    return partial(serve, task.pattern, engine.run)


@contextmanager
def _explaining_no_room() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if any(words in str(error) for words in _OUT_OF_MEMORY):
            advice = "ask for fewer layers, tokens or requests"
            raise NoRoomError(f"the workload does not fit in the GPU's memory; {advice}") from error
        if _CARD_TAKEN in str(error):
            raise NoRoomError("the GPU takes one process at a time, and another has it") from error
        raise


if __name__ == "__main__":
    take_turn(Path(sys.argv[1]), partial(prepare, importlib.import_module(sys.argv[2])))
