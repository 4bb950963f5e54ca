"""Stages inside graph replays. Host ranges do not replay, so they are taken from the graph's capture."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from .arrays import Array, dense_codes, groups, pair_codes, run_starts, sort_order
from .launches import Launches, Role
from .model import NEVER, Category, Trace
from .open_ranges import NO_STEP, OpenRanges, Placement
from .range_meanings import RangeMeanings
from .stage_paths import ROOT, StagePaths

NO_CAPTURE = -1
_LAUNCH_ROLES = {Category.KERNEL: Role.KERNEL, Category.MEMCPY: Role.MEMCPY, Category.MEMSET: Role.MEMSET}
# Drivers run some copies and memsets as kernels.
_COPY_KERNEL = re.compile(r"memcpy\d*(_post)?$|__amd_rocclr_copyBuffer")
_MEMSET_KERNEL = re.compile(r"memset\d*$|__amd_rocclr_fillBuffer")


class Captures:
    """The stretches of host time in which a stream was being captured."""

    def __init__(self, launches: Launches) -> None:
        rows = np.flatnonzero((launches.role == Role.BEGIN_CAPTURE) | (launches.role == Role.END_CAPTURE))
        rows = rows[sort_order(launches.calls.thread[rows], launches.calls.start[rows])]
        calls, begins = launches.calls.take(rows), launches.role[rows] == Role.BEGIN_CAPTURE
        end = np.full(len(calls), NEVER)
        end[:-1] = np.where(calls.thread[1:] == calls.thread[:-1], calls.start[1:], NEVER)
        order = np.flatnonzero(begins)[sort_order(calls.process[begins], calls.start[begins])]
        self.process, self.start, self.end = calls.process[order], calls.start[order], end[order]

    def containing(self, process: Array, time: Array) -> Array:
        found = np.full(len(time), NO_CAPTURE)
        if len(self.start):
            for process_id, rows in groups(process):
                first, last = np.searchsorted(self.process, [process_id, process_id + 1])
                latest = first + np.searchsorted(self.start[first:last], time[rows], "right") - 1
                found[rows] = np.where((latest >= first) & (time[rows] < self.end[latest]), latest, NO_CAPTURE)
        return found


@dataclass(frozen=True, eq=False)
class Replayed:
    """For the records of graph replays: what the capture adds to the ranges around the replay's launch."""

    rows: Array  # of the trace's records
    step_name: Array  # of a step range opened during the capture, or NO_STEP
    path: Array
    inferred: Array
    resolved: Array  # false where the replay is kept whole


class ReplaySplitter:
    def __init__(
        self, trace: Trace, launches: Launches, captures: Captures, meanings: RangeMeanings, paths: StagePaths
    ) -> None:
        self._trace, self._launches, self._captures, self._paths = trace, launches, captures, paths
        capture = captures.containing(trace.ranges.process, trace.ranges.start)
        opened = trace.ranges.take(capture != NO_CAPTURE)
        opened = replace(opened, end=np.minimum(opened.end, captures.end[capture[capture != NO_CAPTURE]]))
        self._opened = OpenRanges(opened, meanings, paths)

    def split(self, rows: Array, at_launch: Placement) -> Replayed:
        """`rows` are the records that a graph launch started; `at_launch` places every record of the trace."""
        records = self._trace.records
        rows = rows[sort_order(self._launches.of_record[rows], records.start[rows], records.end[rows])]
        count = len(rows)
        result = Replayed(rows, np.full(count, NO_STEP), np.full(count, ROOT), *np.zeros((2, count), bool))
        self._follow_node_ids(result)
        if not result.resolved.all():
            self._match_sequences(result, at_launch)
        return result

    def _place(self, result: Replayed, where: Array | slice, placement: Placement) -> None:
        step_names = np.append(self._opened.ranges.name, NO_STEP)
        result.step_name[where], result.path[where] = step_names[placement.step], placement.path
        result.inferred[where], result.resolved[where] = placement.inferred, True

    def _follow_node_ids(self, result: Replayed) -> None:
        """Follow each node back through instantiation and cloning to the moment it was captured."""
        nodes, records = self._trace.graph_nodes, self._trace.records
        if len(nodes) == 0:
            return
        nodes = nodes.take(np.argsort(nodes.start, kind="stable"))
        ids = np.concatenate([nodes.node, nodes.parent, records.node[result.rows]])
        processes = np.concatenate([nodes.process, nodes.process, records.process[result.rows]])
        distinct, _, codes = pair_codes(processes, dense_codes(ids)[1])
        node, parent, replayed = np.split(codes, [len(nodes), 2 * len(nodes)])

        origin = np.arange(len(distinct))
        origin[node[nodes.parent != 0]] = parent[nodes.parent != 0]
        for _ in range(len(distinct).bit_length()):
            origin = origin[origin]
        created, first_rows = np.unique(node, return_index=True)
        creation = np.full(len(distinct), -1)
        captured = self._captures.containing(nodes.process[first_rows], nodes.start[first_rows]) != NO_CAPTURE
        creation[created[captured]] = first_rows[captured]

        row = creation[origin[replayed]]
        known = np.flatnonzero((row >= 0) & (records.node[result.rows] != 0))
        self._place(result, known, self._opened.at(nodes.process, nodes.thread, nodes.start).take(row[known]))

    def _match_sequences(self, result: Replayed, at_launch: Placement) -> None:
        """Without node ids: a replay on one stream keeps the order of its capture, and of an eager step."""
        records = self._trace.records.take(result.rows)
        roles = self._launch_roles(records.category, records.name)
        captured = self._captured_sequences()
        eager = _EagerSteps(self._trace, self._launches, at_launch, result.rows)
        firsts = run_starts(self._launches.of_record[result.rows]).tolist()
        for replay in map(slice, firsts, [*firsts[1:], len(records)]):
            first, streams = replay.start, records.stream[replay]
            if (
                result.resolved[replay].any()
                or records.category[first] == Category.GRAPH
                or (streams != streams[0]).any()
            ):
                continue
            process = int(records.process[first])
            launched = self._launches.calls.start[self._launches.of_record[result.rows[first]]]
            known = captured.get((process, roles[replay].tobytes()), {})
            candidates = [placement for end, placement in known.values() if end <= launched]
            if len(candidates) == 1 and candidates[0] is not None:
                self._place(result, replay, candidates[0])
                result.inferred[replay] = True
            elif (path := eager.match(process, records.name[replay])) is not None:
                # The eager step's path already holds the ranges that are also open around the replay's launch.
                outer = at_launch.path[result.rows[replay]]
                at_launch.path[result.rows[replay]] = self._paths.splice(outer, path)
                result.inferred[replay] = result.resolved[replay] = True

    def _launch_roles(self, category: Array, name: Array) -> Array:
        roles = np.array([_LAUNCH_ROLES.get(each, Role.OTHER) for each in Category], np.int8)[category]
        for pattern, role in ((_COPY_KERNEL, Role.MEMCPY), (_MEMSET_KERNEL, Role.MEMSET)):
            roles[self._trace.map_names(name, pattern.match, bool)] = role
        return roles

    def _captured_sequences(self) -> dict[tuple[int, bytes], dict[bytes, tuple[int, Placement | None]]]:
        """By process and sequence of launch roles, each distinct way of placing it and when it was first captured.

        A capture that forked has no placement: its branches may replay in any order.
        """
        launches = self._launches
        relevant = np.isin(launches.role, [*_LAUNCH_ROLES.values(), Role.WAIT_FOR_EVENT]) & ~launches.has_record
        calls, role = launches.calls.take(relevant), launches.role[relevant]
        capture = self._captures.containing(calls.process, calls.start)
        order = sort_order(capture, calls.start, calls.correlation)
        order = order[capture[order] != NO_CAPTURE]
        calls, role, capture = calls.take(order), role[order], capture[order]
        placements = self._opened.at(calls.process, calls.thread, calls.start)

        sequences: dict[tuple[int, bytes], dict[bytes, tuple[int, Placement | None]]] = {}
        for number, rows in groups(capture):
            is_launch = role[rows] != Role.WAIT_FOR_EVENT
            placement = placements.take(rows) if is_launch.all() else None
            variants = sequences.setdefault((int(self._captures.process[number]), role[rows][is_launch].tobytes()), {})
            variants.setdefault(placement.path.tobytes() if placement else b"", (self._captures.end[number], placement))
        return sequences


class _EagerSteps:
    """The distinct sequences of kernel names, with their stage paths, in the steps that ran without a graph."""

    def __init__(self, trace: Trace, launches: Launches, at_launch: Placement, replayed: Array) -> None:
        eager = at_launch.step != NO_STEP
        eager &= ~np.isin(at_launch.step, at_launch.step[replayed])
        rows = np.flatnonzero(eager)
        rows = rows[
            sort_order(at_launch.step[rows], launches.calls.start[launches.of_record[rows]], trace.records.start[rows])
        ]
        self._steps: dict[int, dict[tuple[bytes, bytes], Array]] = {}
        self._matches: dict[tuple[int, bytes], Array | None] = {}
        for _, positions in groups(at_launch.step[rows]):
            step = rows[positions]
            path = at_launch.path[step]
            known = self._steps.setdefault(int(trace.records.process[step[0]]), {})
            known[trace.records.name[step].tobytes(), path.tobytes()] = path

    def match(self, process: int, names: Array) -> Array | None:
        """The paths of these kernels, if they make up most of an eager step, and all such steps agree."""
        key = process, names.tobytes()
        if key not in self._matches:
            found = {path.tobytes(): path for path in self._occurrences(process, names)}
            only = next(iter(found.values())) if len(found) == 1 else None
            self._matches[key] = only if only is not None and only.any() else None
        return self._matches[key]

    def _occurrences(self, process: int, names: Array) -> Iterator[Array]:
        wanted = names.tobytes()
        for (sequence, _), path in self._steps.get(process, {}).items():
            position = sequence.find(wanted) if len(sequence) < 2 * len(wanted) else -1
            while position >= 0:
                if position % names.itemsize == 0:
                    yield path[position // names.itemsize :][: len(names)]
                position = sequence.find(wanted, position + 1)
