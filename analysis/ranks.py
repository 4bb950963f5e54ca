"""The processes of one job side by side: their stage times, the time they wait in collectives, and stragglers."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from .arrays import Array, Numbering, groups, pair_codes, sum_by
from .attribution import Attribution
from .breakdown import Phase
from .kinds import KINDS
from .labels import OUTSIDE_STEPS
from .rules import StagePath
from .wording import milliseconds, signed_percent

NOTABLE_SHARE = 0.05
MOST_OF_THE_WAITING = 2 / 3


@dataclass(frozen=True, eq=False)
class RankWork:
    """One process's sums over the steps of one phase."""

    process: int
    steps: int
    ns: int
    span_ns: int
    stages: dict[StagePath, int]  # nested stages included
    collectives: tuple[tuple[str, int], ...]  # each collective kernel, by name, with its calls
    collective_ns: Array  # of each call, by name and then by time


@dataclass(frozen=True)
class Rank:
    """Milliseconds per step. `waiting_ms` is part of `collective_ms`, and None if no rank runs the same collectives."""

    rank: str
    steps: int
    total_ms: float
    span_ms: float
    compute_ms: float  # all but collectives
    collective_ms: float
    waiting_ms: float | None
    holds_up_ms: float | None  # what the others wait, on average, in the collectives that this rank joins last
    straggler: str | None  # why it is one
    stages: dict[StagePath, float]


@dataclass(frozen=True)
class StageSpread:
    median_ms: float
    slowest_ms: float
    slowest_rank: str


def rank_work(attribution: Attribution, breakdown: Mapping[str, Phase]) -> dict[str, list[RankWork]]:
    """For each phase, the work of each process that has steps in it."""
    work, paths, names = attribution.work, attribution.paths.paths, attribution.trace.names
    keys = Numbering()
    key_of_step = keys.of((step.label.phase, step.process) for step in attribution.steps)
    if not keys:
        return {}
    key, duration = key_of_step[work.step], work.end - work.start

    stages: list[Counter[StagePath]] = [Counter() for _ in keys]
    cell_keys, cell_paths, codes = pair_codes(key, work.path)
    for number, path, ns in zip(cell_keys, cell_paths, sum_by(codes, duration, len(cell_keys)).tolist(), strict=True):
        stages[number].update({paths[path][:length]: ns for length in range(1, len(paths[path]) + 1)})

    collective = np.flatnonzero(work.kind == KINDS.index("collective"))
    calls: list[dict[str, Array]] = [{} for _ in keys]
    for number, own in groups(key[collective]):
        rows = collective[own]
        for name_id, same in groups(work.name[rows]):
            calls[number][names[name_id]] = duration[rows[same]]

    result: dict[str, list[RankWork]] = {name: [] for name in breakdown}
    for name, phase in breakdown.items():
        for number, own in groups(key_of_step[phase.step_ids]):
            times, by_name = phase.times.take(own), sorted(calls[number].items())
            result[name].append(
                RankWork(
                    process=attribution.steps[phase.step_ids[own][0]].process,
                    steps=len(times),
                    ns=int(times.ns.sum()),
                    span_ns=int(times.span_ns.sum()),
                    stages=dict(stages[number]),
                    collectives=tuple((kernel, len(ns)) for kernel, ns in by_name),
                    collective_ns=np.concatenate([np.zeros(0, np.int64), *(ns for _, ns in by_name)]),
                )
            )
    return result


def compare_ranks(work: Mapping[str, Sequence[RankWork]], labels: Sequence[str]) -> dict[str, list[Rank]]:
    """The phases that more than one process runs, with their ranks in numerical order."""
    return {
        phase: sorted(_ranks(each, labels), key=lambda rank: (len(rank.rank), rank.rank))
        for phase, each in work.items()
        if len(each) > 1 and phase != OUTSIDE_STEPS
    }


def stage_spread(ranks: Sequence[Rank], path: StagePath) -> StageSpread:
    """Among the ranks that run the stage: under pipeline parallelism not all do."""
    times = {rank.rank: rank.stages[path] for rank in ranks if path in rank.stages}
    slowest = max(times, key=times.__getitem__)
    return StageSpread(statistics.median(times.values()), times[slowest], slowest)


def _ranks(work: Sequence[RankWork], labels: Sequence[str]) -> list[Rank]:
    compute = np.array([(each.ns - int(each.collective_ns.sum())) / each.steps / 1e6 for each in work])
    waits = _waits(work)
    ranks = []
    for number, each in enumerate(work):
        scale = 1e6 * each.steps
        waiting, holds_up, all_waiting = (ns / scale for ns in waits[number]) if number in waits else (None, None, 0)
        usual, straggler = float(np.median(np.delete(compute, number))), None
        if compute[number] > (1 + NOTABLE_SHARE) * usual > 0:
            straggler = f"computes {signed_percent(100 * (compute[number] / usual - 1))} against the others' median"
        elif holds_up and holds_up > max(
            MOST_OF_THE_WAITING * (all_waiting or 0), NOTABLE_SHARE * each.span_ns / scale
        ):
            straggler = f"joins collectives last, so the others wait {milliseconds(holds_up)} ms"
        ranks.append(
            Rank(
                rank=labels[each.process],
                steps=each.steps,
                total_ms=each.ns / scale,
                span_ms=each.span_ns / scale,
                compute_ms=float(compute[number]),
                collective_ms=int(each.collective_ns.sum()) / scale,
                waiting_ms=waiting,
                holds_up_ms=holds_up,
                straggler=straggler,
                stages={path: ns / scale for path, ns in each.stages.items()},
            )
        )
    return ranks


def _waits(work: Sequence[RankWork]) -> dict[int, tuple[float, float, float]]:
    """For each rank that has peers: the ns that it waits, that it makes a peer wait, and that all make a peer wait.

    A collective ends for all at about the same time, so the rank in which it is shortest came last and did not wait.
    That needs no common clock.
    """
    peers = defaultdict(list)
    for number, each in enumerate(work):
        peers[each.steps, each.collectives].append(number)
    waits = {}
    for (_, collectives), numbers in peers.items():
        if collectives and len(numbers) > 1:
            ns = np.stack([work[number].collective_ns for number in numbers])
            waiting = ns - ns.min(axis=0)
            caused = sum_by(ns.argmin(axis=0), waiting.sum(axis=0), len(numbers)) / (len(numbers) - 1)
            for number, own, others in zip(numbers, waiting.sum(axis=1).tolist(), caused.tolist(), strict=True):
                waits[number] = own, others, float(caused.sum())
    return waits
