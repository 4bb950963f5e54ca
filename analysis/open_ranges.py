"""Which ranges were open on a thread at a moment, for millions of moments at once.

The starts and ends of a thread's ranges cut its time into segments. Within a segment nothing opens or closes, so its
step and stage path are worked out once, and a moment only needs a binary search for its segment.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from .arrays import Array, Columns, groups, sort_order
from .model import Ranges
from .range_meanings import FALLBACK_STEP, NAMED_STEP, NOT_A_STEP, RangeMeanings
from .stage_paths import ROOT, StagePaths

NO_STEP = -1
DEEPEST_NESTING = 128


@dataclass(frozen=True, eq=False)
class Placement(Columns):
    step: Array  # a row of `OpenRanges.ranges`, or NO_STEP
    path: Array
    inferred: Array


class OpenRanges:
    def __init__(self, ranges: Ranges, meanings: RangeMeanings, paths: StagePaths) -> None:
        self.too_deep = False
        self._paths = paths
        first, last = self._cut_into_segments(ranges)
        stage, step_rank = meanings.stage[ranges.name], meanings.step_rank[ranges.name]
        order = sort_order(first, first, -last, -step_rank, stage)  # outer ranges before inner ones
        self.ranges = ranges = ranges.take(order)
        self._first, self._last, stage, step_rank = first[order], last[order], stage[order], step_rank[order]
        is_library = meanings.library_name[ranges.name] | meanings.library_domain[ranges.domain]
        is_library &= step_rank == NOT_A_STEP

        self._step = np.full(len(self._segment_start), NO_STEP)
        for rank in (FALLBACK_STEP, NAMED_STEP):
            self._mark_outermost(self._step, step_rank == rank)
        outermost_user_range = np.full(len(self._step), -1)
        self._mark_outermost(outermost_user_range, ~is_library)
        self._has_user_range = outermost_user_range >= 0
        self._user_path = self._paths_below_steps(stage, ~is_library)
        self._library_path = self._paths_below_steps(stage, is_library)
        self._whole_path = paths.nest(self._user_path, self._library_path)

    def at(self, process: Array, thread: Array, time: Array) -> Placement:
        segment = np.zeros(len(time), np.intp)
        for thread_id, rows in groups(thread):
            if thread_id in self._threads:
                offset, bounds = self._threads[thread_id]
                segment[rows] = np.searchsorted(bounds, time[rows], "right") + offset
        placement = Placement(self._step[segment], self._whole_path[segment], np.zeros(len(time), bool))

        bare = np.flatnonzero(~self._has_user_range[segment])
        lender = self._only_open_segment(process[bare], time[bare])
        borrowers, lender = bare[lender > 0], lender[lender > 0]
        placement.step[borrowers] = self._step[lender]
        placement.path[borrowers] = self._paths.nest(self._user_path[lender], self._library_path[segment[borrowers]])
        placement.inferred[borrowers] = True
        return placement

    def _cut_into_segments(self, ranges: Ranges) -> tuple[Array, Array]:
        """For each range, its first segment and the one after its last. Segment 0 is for threads without ranges."""
        first, last = np.zeros((2, len(ranges)), np.intp)
        self._threads: dict[int, tuple[int, Array]] = {}
        starts, processes = [np.zeros(1, np.int64)], [np.zeros(1, np.int32)]
        offset = 0
        for thread_id, rows in groups(ranges.thread):
            bounds, codes = np.unique(np.concatenate([ranges.start[rows], ranges.end[rows]]), return_inverse=True)
            # Before its first bound a thread is in the previous thread's last segment, where nothing is open either.
            first[rows], last[rows] = np.split(codes + offset + 1, 2)
            self._threads[thread_id] = offset, bounds
            starts.append(bounds)
            processes.append(np.full(len(bounds), ranges.process[rows][0]))
            offset += len(bounds)
        self._segment_start, self._segment_process = np.concatenate(starts), np.concatenate(processes)
        return first, last

    def _layers(self, selected: Array) -> Iterator[tuple[Array, Array]]:
        """Peel the selected ranges from the outside in: at each depth, the covered segments and the range over each.

        A range that only partly overlaps an earlier one lies deeper for that part, so ranges need not nest.
        """
        rows = np.flatnonzero(selected & (self._first < self._last))
        first, last = self._first[rows], self._last[rows]
        while len(rows):
            covered_until = np.concatenate([[0], np.maximum.accumulate(last)[:-1]])
            exposed_from = np.maximum(first, covered_until)
            counts = np.maximum(last - exposed_from, 0)
            segments = np.repeat(exposed_from - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())
            yield segments, np.repeat(rows, counts)
            deeper = first < covered_until
            rows, first, last = rows[deeper], first[deeper], np.minimum(last, covered_until)[deeper]

    def _mark_outermost(self, by_segment: Array, selected: Array) -> None:
        if outermost := next(self._layers(selected), None):
            segments, rows = outermost
            by_segment[segments] = rows

    def _paths_below_steps(self, stage: Array, selected: Array) -> Array:
        path = np.full(len(self._step), ROOT)
        for depth, (segments, rows) in enumerate(self._layers(selected & (stage != ROOT))):
            if depth == DEEPEST_NESTING:
                self.too_deep = True
                break
            below = rows > self._step[segments]
            segments = segments[below]
            path[segments] = self._paths.nest(path[segments], stage[rows[below]])
        return path

    def _only_open_segment(self, process: Array, time: Array) -> Array:
        """Where exactly one thread of the process has a user range open, that thread's segment; elsewhere 0."""
        found = np.zeros(len(time), np.intp)
        candidates = np.flatnonzero(self._has_user_range)
        by_process = {key: candidates[rows] for key, rows in groups(self._segment_process[candidates])}
        for process_id, rows in groups(process):
            if (segments := by_process.get(process_id)) is None:
                continue
            # Count the segments open at each moment, and add up their numbers: with one open, the sum is its number.
            moments = np.concatenate([self._segment_start[segments], self._segment_start[segments + 1]])
            order = np.argsort(moments, kind="stable")
            changes = np.concatenate([segments, -segments])[order]
            only = np.where(np.cumsum(np.sign(changes)) == 1, np.cumsum(changes), 0)
            found[rows] = np.concatenate([[0], only])[np.searchsorted(moments[order], time[rows], "right")]
        return found
