"""Where each step's span goes: busy, idle, waiting for the host, and communication that compute does not hide."""

from dataclasses import dataclass

import numpy as np

from .arrays import Array, Columns, groups, pair_codes, previous_reach, run_lengths, run_starts, sum_by
from .attribution import Attribution
from .kinds import KINDS
from .model import Category


@dataclass(frozen=True, eq=False)
class StepTimes(Columns):
    """A row for each of `Attribution.steps`."""

    start_ns: Array
    calls: Array
    ns: Array  # the sum of the durations
    busy_ns: Array  # their union
    span_ns: Array  # from the first start to the last end
    idle_ns: Array
    host_wait_ns: Array  # the gaps that began before the record after them was launched
    copy_bytes: Array
    exposed_communication_ns: Array


def time_steps(attribution: Attribution) -> tuple[StepTimes, Array]:
    """The steps' times, and the rows of the work that overlap another row of their step."""
    work, records, count = attribution.work, attribution.trace.records, len(attribution.steps)
    firsts = run_starts(work.step)
    reach = previous_reach(work.step, work.start, work.end)
    gap = work.start - reach
    span = np.maximum.reduceat(work.end, firsts) - work.start[firsts]
    idle = np.add.reduceat(np.maximum(gap, 0), firsts)
    copies = np.flatnonzero(work.category == Category.MEMCPY)

    times = StepTimes(
        start_ns=work.start[firsts],
        calls=run_lengths(firsts, len(work)),
        ns=np.add.reduceat(work.end - work.start, firsts),
        busy_ns=span - idle,
        span_ns=span,
        idle_ns=idle,
        host_wait_ns=np.add.reduceat(gap * ((gap > 0) & (work.launched > reach)), firsts),
        copy_bytes=sum_by(work.step[copies], records.bytes[work.record[copies]], count),
        exposed_communication_ns=_exposed_communication(attribution),
    )
    overlapping = gap < 0  # with an earlier record; the record that opens such a cluster comes just before
    overlapping[:-1] |= overlapping[1:].copy()
    return times, np.flatnonzero(overlapping)


def _exposed_communication(attribution: Attribution) -> Array:
    """Time in a step's collectives during which their GPU runs no other kernel of the process, of whichever step."""
    work, records = attribution.work, attribution.trace.records
    exposed = np.zeros(len(attribution.steps), np.int64)
    is_collective = work.kind == KINDS.index("collective")
    if not is_collective.any():
        return exposed
    is_compute = ~is_collective & ((work.category == Category.KERNEL) | (work.category == Category.GRAPH))
    *_, lane = pair_codes(records.process, records.device - records.device.min())
    lane = lane[work.record]

    collectives, collective_lane = work.take(is_collective), lane[is_collective]
    start = np.maximum(collectives.start, previous_reach(collectives.step, collectives.start, collectives.end))
    end = np.maximum(collectives.end, start)
    uncovered = end - start
    compute = np.flatnonzero(is_compute)
    compute_by_lane = {key: compute[rows] for key, rows in groups(lane[compute])}
    for key, rows in groups(collective_lane):
        if (hiding := compute_by_lane.get(key)) is not None:
            uncovered[rows] -= _time_covered(work.start[hiding], work.end[hiding], start[rows], end[rows])
    return sum_by(collectives.step, uncovered, len(exposed))


def _time_covered(start: Array, end: Array, from_time: Array, to_time: Array) -> Array:
    """How much of each stretch `[from_time, to_time)` the intervals cover."""
    order = np.argsort(start, kind="stable")
    start, end = start[order], end[order]
    start = np.maximum(start, previous_reach(np.zeros(len(start), np.int8), start, end))
    length = np.maximum(end - start, 0)
    before = np.cumsum(length) - length

    def covered_until(time: Array) -> Array:
        piece = np.maximum(np.searchsorted(start, time, "right") - 1, 0)
        return before[piece] + np.clip(time - start[piece], 0, length[piece])

    return covered_until(to_time) - covered_until(from_time)
