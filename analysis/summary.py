"""What a report needs of a capture once its records are added up. It is all that a reading process sends back."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .arrays import sum_by
from .attribution import Attribution, Step
from .breakdown import KernelTally, Phase, StepSize, Tally, break_down, kind_union, phase_rank, stage_union
from .labels import OUTSIDE_STEPS, WITHOUT_STEPS
from .launches import ENCLOSING_RANGE
from .model import Category, Trace, merge_descriptions
from .ranks import RankWork, rank_work
from .step_times import StepTimes
from .wording import counted


@dataclass(frozen=True, eq=False)
class Summary:
    metadata: dict[str, Any]
    processes: list[str]
    warnings: list[str]  # about the recording
    attribution_warnings: list[str]
    totals: dict[str, dict[str, int]]
    first_start_ns: int
    without_launch: int
    steps: list[Step]
    breakdown: dict[str, Phase]
    rank_work: dict[str, list[RankWork]]
    why_no_work: str  # empty if there is work


def summarise(attribution: Attribution, among_others: bool = False) -> Summary:
    """`among_others` says that the summary will be merged with those of other ranks."""
    trace, breakdown = attribution.trace, break_down(attribution)
    calls = np.bincount(trace.records.category, minlength=len(Category))
    ns = sum_by(trace.records.category, trace.records.end - trace.records.start, len(Category))
    return Summary(
        metadata=trace.metadata,
        processes=trace.processes,
        warnings=trace.warnings,
        attribution_warnings=attribution.warnings,
        totals={each.name.lower(): {"calls": int(calls[each]), "ns": int(ns[each])} for each in Category},
        first_start_ns=int(trace.records.start.min()) if breakdown else 0,
        without_launch=attribution.without_launch,
        steps=attribution.steps,
        breakdown=breakdown,
        rank_work=rank_work(attribution, breakdown) if among_others or len(trace.processes) > 1 else {},
        why_no_work="" if breakdown else _why_no_work(trace),
    )


def merge_summaries(parts: Sequence[Summary]) -> Summary:
    """As if the parts' traces had been merged first. Steps and processes are numbered on from part to part."""
    any_steps = any(name != WITHOUT_STEPS for part in parts for name in part.breakdown)

    def renamed(phase: str) -> str:
        return OUTSIDE_STEPS if any_steps and phase == WITHOUT_STEPS else phase

    steps: list[Step] = []
    phases: dict[str, list[Phase]] = defaultdict(list)
    work: dict[str, list[RankWork]] = defaultdict(list)
    first_process = 0
    for part in parts:
        for name, phase in part.breakdown.items():
            phases[renamed(name)].append(replace(phase, step_ids=phase.step_ids + len(steps)))
            work[renamed(name)] += [replace(own, process=own.process + first_process) for own in part.rank_work[name]]
        for step in part.steps:
            label = replace(step.label, phase=renamed(step.label.phase))
            steps.append(replace(step, process=step.process + first_process, label=label))
        first_process += len(part.processes)

    names = sorted(phases, key=phase_rank)
    return Summary(
        **merge_descriptions(parts),
        attribution_warnings=_once_for_all_files(parts),
        totals={
            category: {key: sum(part.totals[category][key] for part in parts) for key in total}
            for category, total in parts[0].totals.items()
        },
        first_start_ns=min((part.first_start_ns for part in parts if part.breakdown), default=0),
        without_launch=sum(part.without_launch for part in parts),
        steps=steps,
        breakdown={name: _merge_phases(phases[name]) for name in names},
        rank_work={name: work[name] for name in names},
        why_no_work="" if names else parts[0].why_no_work,
    )


def _merge_phases(phases: list[Phase]) -> Phase:
    size_steps: Counter[tuple[int | None, int | None]] = Counter()
    size_ns: Counter[tuple[int | None, int | None]] = Counter()
    for size in (size for phase in phases for size in phase.sizes):
        size_steps[size.batch, size.tokens] += size.steps
        size_ns[size.batch, size.tokens] += size.ns
    sizes = [StepSize(*key, steps, size_ns[key]) for key, steps in size_steps.items()]
    paths = stage_union(phases)
    kernels = {path: _merge_kernels(each for phase in phases for each in phase.kernels.get(path, ())) for path in paths}
    return Phase(
        times=StepTimes.concatenate([phase.times for phase in phases]),
        step_ids=np.concatenate([phase.step_ids for phase in phases]),
        sizes=sorted(sizes, key=lambda size: (size.tokens or 0, size.batch or 0)),
        whole_replays=sum(phase.whole_replays for phase in phases),
        stages={path: _pool([(phase.steps, phase.stages.get(path, Tally())) for phase in phases]) for path in paths},
        kinds={
            kind: _pool([(phase.steps, phase.kinds.get(kind, Tally())) for phase in phases])
            for kind in kind_union(phases)
        },
        kernels={path: own for path, own in kernels.items() if own},
    )


def _pool(tallies: list[tuple[int, Tally]]) -> Tally:
    """Each tally comes with its number of steps."""
    counts, each = zip(*tallies, strict=True)
    calls, ns, busy_ns, _, inferred = map(sum, zip(*each, strict=True))
    mean = ns / sum(counts)
    squares = sum((n - 1) * tally.step_deviation_ns**2 + n * (tally.ns / n - mean) ** 2 for n, tally in tallies)
    return Tally(calls, ns, busy_ns, math.sqrt(squares / max(sum(counts) - 1, 1)), bool(inferred))


def _merge_kernels(kernels: Iterable[KernelTally]) -> list[KernelTally]:
    sums: dict[tuple[str, str], KernelTally] = {}
    for kernel in kernels:
        if seen := sums.get(kernel[:2]):
            kernel = kernel._replace(calls=seen.calls + kernel.calls, ns=seen.ns + kernel.ns)
        sums[kernel[:2]] = kernel
    return sorted(sums.values(), key=lambda kernel: (-kernel.ns, kernel.name, kernel.kind))


def _once_for_all_files(parts: Sequence[Summary]) -> list[str]:
    """Warnings that differ only in their figures are given once, with the first file's."""
    alike = defaultdict(list)
    for part in parts:
        for warning in part.attribution_warnings if part.breakdown else ():
            alike[re.sub(r"\d[\d,.]*", "", warning)].append(warning)
    return [
        f"In {len(each)} of {len(parts)} files{', the first of them' * (len(set(each)) > 1)}: {each[0]}"
        for each in alike.values()
    ]


def _why_no_work(trace: Trace) -> str:
    if calls := int(trace.map_names(trace.calls.name, ENCLOSING_RANGE.__ne__, bool).sum()):
        return f"It has {counted(calls, 'CUDA or HIP call')}, but no kernel, copy or memset was recorded."
    return "It has no CUDA or HIP calls either: the program did not use the GPU, or GPU tracing was off."
