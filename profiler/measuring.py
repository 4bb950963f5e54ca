"""Running a workload's steps at a set pace: for a capture tool to record, or to time them without one."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from profile_run.kernels.stage import stage
from profile_run.profiler.pace import Pace
from profile_run.profiler.workloads import Step, Switches

WARM_UP_STEPS = 2

Runner = Callable[[], object]


def warm_up(steps: Mapping[str, Step], switches: Switches, times: int = WARM_UP_STEPS) -> None:
    for step in steps.values():
        for _ in range(times):
            step.run(switches)
    torch.cuda.synchronize()


def step_runners(steps: Mapping[str, Step], switches: Switches) -> dict[str, Runner]:
    """For each phase, what runs one step: eagerly, or as a graph that is captured here."""
    eager = {phase: functools.partial(step.run, switches) for phase, step in steps.items()}
    return {phase: Graph(run) if steps[phase].graph else run for phase, run in eager.items()}


class Graph:
    """Captures `run`; a call replays it. It holds on to `run`, since a graph knows only the addresses of its inputs."""

    def __init__(self, run: Runner, pool: Any = None) -> None:
        self._run, self._graph = run, torch.cuda.CUDAGraph()
        # `torch.cuda.graph` would empty the allocator's cache, and the next eager step would wait to fill it again.
        torch.cuda.synchronize()
        with torch.cuda.stream(_capture_stream()):
            self._graph.capture_begin(pool)
            try:
                run()
            finally:
                self._graph.capture_end()

    def __call__(self) -> None:
        self._graph.replay()


def record_steps(runners: Mapping[str, Runner], paces: Mapping[str, Pace]) -> None:
    for phase, run in runners.items():
        for _ in range(paces[phase].steps):
            with stage(phase):
                run()
            torch.cuda.synchronize()
            time.sleep(paces[phase].rest_s)


def time_step(run: Runner, pace: Pace) -> float:
    """The mean ms on the GPU's clock, from first launch to last kernel's end, as a trace's span is."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = []
    for _ in range(pace.steps):
        start.record()
        run()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
        time.sleep(pace.rest_s)
    return statistics.fmean(times)


@functools.cache
def _capture_stream() -> torch.cuda.Stream:
    """Graphs that share a pool have to be captured on one stream."""
    return torch.cuda.Stream()
