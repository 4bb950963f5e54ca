"""What a worker does with a workload's steps: check them, time them, or run them for a capture tool."""

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from profile_run.kernels.stage import stage
from profile_run.profiler.benchmarks.ceilings import measure_ceilings
from profile_run.profiler.catalog import FUSIONS
from profile_run.profiler.job import Check, Variant
from profile_run.profiler.parity import check_parity
from profile_run.profiler.workloads import Step, Switches

WARM_UP_STEPS = 2
REST_S = 0.2


def warm_up(steps: Mapping[str, Step], switches: Switches) -> None:
    for step in steps.values():
        for _ in range(WARM_UP_STEPS):
            step.run(switches)
    torch.cuda.synchronize()


def as_graph(run: Callable[[], object], pool: Any = None) -> Callable[[], object]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        run()
    return graph.replay


def record_steps(steps: Mapping[str, Step], switches: Switches, count: int) -> None:
    for phase, run in _phases(steps, switches):
        for _ in range(count):
            with stage(phase):
                run()
            torch.cuda.synchronize()


def check_variants(steps: Mapping[str, Step], check: Check, count: int) -> list[dict[str, Any]]:
    """The metadata for each variant's runs."""
    common: dict[str, Any] = {}
    if check.timed:
        common["ceilings"] = asdict(measure_ceilings())  # first, before any steps push the card to its power cap
        common["costs"] = {
            phase: {key: asdict(cost) for key, cost in step.costs.items()} for phase, step in steps.items()
        }
    metadata = [common | {"parity": _parities(steps, check.variants, number)} for number in range(len(check.variants))]
    if check.timed:
        for each, variant in zip(metadata, check.variants, strict=True):
            each["untraced_ms"] = _time_steps(steps, variant.switches, count)
    return metadata


def _phases(steps: Mapping[str, Step], switches: Switches) -> Iterator[tuple[str, Callable[[], object]]]:
    """Each phase starts from rest, so that its clock does not depend on where the last one left the power limiter."""
    for phase, step in steps.items():
        run: Callable[[], object] = partial(step.run, switches)
        run = as_graph(run) if step.graph else run
        time.sleep(REST_S)
        yield phase, run


def _parities(steps: Mapping[str, Step], variants: Sequence[Variant], number: int) -> list[dict[str, Any]]:
    """A variant against the one before it, and the last against the first too."""
    after, parities = variants[number], []
    for before in [variants[other] for other in range(number) if number - other in (1, len(variants) - 1)]:
        tolerance = max(FUSIONS[name].tolerance for name in after.fusions if name not in before.fusions)
        parities.append({"against": before.fusions, **check_parity(steps, before.switches, after.switches, tolerance)})
    return parities


def _time_steps(steps: Mapping[str, Step], switches: Switches, count: int) -> dict[str, float]:
    """Each phase's mean ms on the GPU's clock, from first launch to last kernel's end, as a trace's span is.

    The steps run just as in a recording. Under a power cap the clock swings in a cycle of several steps,
    and alternating the variants step by step can give one of them all the slow ones.
    """
    warm_up(steps, switches)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    means = {}
    for phase, run in _phases(steps, switches):
        times = []
        for _ in range(count):
            start.record()
            run()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end))
        means[phase] = statistics.fmean(times[steps[phase].graph and count > 1 :])  # a graph's first replay uploads it
    return means
