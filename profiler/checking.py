"""What is settled once for all the runs of a review, in a process with no profiler."""

import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

import torch

from profile_run.profiler.gpu import twin_cards
from profile_run.profiler.job import Check
from profile_run.profiler.measuring import Runner, step_runners, time_step, warm_up
from profile_run.profiler.pace import LONGEST_REST_S, Pace, choose_pace
from profile_run.profiler.parity import check_parity
from profile_run.profiler.turns import Measure
from profile_run.profiler.workloads import Step

CONTEXT_BYTES = 2**30  # what a process takes beside its tensors: the context, the kernels and the tool's buffers


def prepare_check(build: Callable[[], Mapping[str, Step]], check: Check, count: int | None) -> Measure:
    """The reply has each variant's metadata, the cards, how many workers fit on one, and each phase's pace."""
    free_bytes, _ = torch.cuda.mem_get_info()
    steps = build()
    for variant in check.variants:
        warm_up(steps, variant.switches)
    room = max(free_bytes // (torch.cuda.max_memory_reserved() + CONTEXT_BYTES), 1)
    metadata = [{"parity": _parities(steps, check, number)} for number in range(len(check.variants))]
    reply = {"variants": metadata, "room": room, "twin_cards": twin_cards()}
    return lambda: reply | (_time_variants(steps, check, count, metadata) if check.timed else {})


def _parities(steps: Mapping[str, Step], check: Check, number: int) -> list[dict[str, Any]]:
    """A variant against the one before it, and the last against the first too."""
    after, parities = check.variants[number], []
    for before in [check.variants[other] for other in range(number) if number - other in (1, len(check.variants) - 1)]:
        tolerance = max(check.tolerances[name] for name in after.fusions if name not in before.fusions)
        parities.append({"against": before.fusions, **check_parity(steps, before.switches, after.switches, tolerance)})
    return parities


def _time_variants(
    steps: Mapping[str, Step], check: Check, count: int | None, metadata: list[dict[str, Any]]
) -> dict[str, Any]:
    from profile_run.profiler.benchmarks.ceilings import measure_ceilings  # brings every benchmark's imports with it

    paces: dict[str, Pace] = {}
    timed = []
    for variant in check.variants:
        runners = step_runners(steps, variant.switches)
        for phase in (phase for phase, step in steps.items() if step.graph):
            runners[phase]()  # a graph's first replay uploads it
        paces = paces or _choose_paces(runners, count)
        timed.append({phase: time_step(run, paces[phase]) for phase, run in runners.items()})
    common = {
        "ceilings": asdict(measure_ceilings()),
        "costs": {phase: {key: asdict(cost) for key, cost in step.costs().items()} for phase, step in steps.items()},
    }
    variants = [each | common | {"untraced_ms": ms} for each, ms in zip(metadata, timed, strict=True)]
    return {"variants": variants, "paces": paces}


def _choose_paces(runners: Mapping[str, Runner], count: int | None) -> dict[str, Pace]:
    paces = {phase: choose_pace(time_step(run, Pace(1, 0)) / 1e3, count) for phase, run in runners.items()}
    time.sleep(LONGEST_REST_S)
    return paces
