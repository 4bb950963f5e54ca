"""Giving every record exactly one step, one innermost stage and one kind. docs/attribution.md states the rules."""

from dataclasses import dataclass

import numpy as np

from .arrays import Array, Columns, dense_codes, min_by, sort_order
from .graphs import NO_CAPTURE, Captures, ReplaySplitter
from .kinds import KINDS, kernel_kind
from .labels import OUTSIDE_STEPS, WITHOUT_STEPS, StepLabel
from .launches import NO_LAUNCH, Launches, Role, find_launches
from .model import NEVER, Category, Trace
from .open_ranges import DEEPEST_NESTING, NO_STEP, OpenRanges, Placement
from .range_meanings import RangeMeanings
from .rules import Rules, first_match
from .stage_paths import ROOT, UNATTRIBUTED, StagePaths
from .wording import counted

UNKNOWN_LAUNCH_TIME = -NEVER
_CATEGORY_KINDS = {Category.MEMCPY: "copy", Category.MEMSET: "elementwise", Category.GRAPH: "other"}


@dataclass(frozen=True, eq=False)
class Work(Columns):
    """The trace's records, sorted by step and start."""

    record: Array  # the row in `Trace.records`
    step: Array
    start: Array
    end: Array
    launched: Array  # when the launch call began, or UNKNOWN_LAUNCH_TIME
    name: Array
    category: Array
    path: Array
    kind: Array  # indexes KINDS
    inferred: Array


@dataclass(frozen=True)
class Step:
    """A step that has GPU work. What a process does outside every step counts as one step, of its own phase."""

    process: int
    name: str
    label: StepLabel
    whole_replays: int  # graph replays that could not be split into stages


@dataclass(frozen=True, eq=False)
class Attribution:
    trace: Trace
    work: Work
    steps: list[Step]
    paths: StagePaths
    without_launch: int
    warnings: list[str]


def attribute(trace: Trace, rules: Rules) -> Attribution:
    records, paths = trace.records, StagePaths()
    launches = find_launches(trace)
    captures = Captures(launches)
    meanings = RangeMeanings(trace, rules, paths)
    open_ranges = OpenRanges(trace.ranges, meanings, paths)
    placed = _place_at_launch(launches, open_ranges)

    # A step is a row of `step_names`: first the ranges, then replays that are steps by their capture.
    step_names = open_ranges.ranges.name
    whole = np.zeros(0, np.intp)
    launch_role = np.append(launches.role, np.int8(Role.OTHER))[launches.of_record]
    replay_rows = np.flatnonzero((launch_role == Role.GRAPH_LAUNCH) | ((records.node != 0) & (launches.of_record >= 0)))
    if len(replay_rows):
        splitter = ReplaySplitter(trace, launches, captures, meanings, paths)
        step_names, whole = _add_capture_ranges(splitter, replay_rows, launches, placed, step_names, paths)

    step, steps = _number_steps(trace, placed.step, step_names, meanings, whole)
    path = _apply_kernel_rules(trace, rules, placed.path, paths)
    path[path == ROOT] = paths.id((UNATTRIBUTED,))
    launched = np.append(launches.calls.start, UNKNOWN_LAUNCH_TIME)[launches.of_record]
    launched[launch_role == Role.INDIRECT] = UNKNOWN_LAUNCH_TIME

    kind = _kinds(trace, rules)
    order = sort_order(step, records.start, launched, records.end, records.stream)
    columns = (step, records.start, records.end, launched, records.name, records.category, path, kind, placed.inferred)
    without_launch = int(np.count_nonzero(launches.of_record == NO_LAUNCH))
    warnings = [
        *_launch_warnings(trace, launches, captures),
        *_replay_warnings(trace, whole),
        *_rule_warnings(trace, rules),
    ]
    if open_ranges.too_deep:
        warnings.append(
            f"Ranges nest more than {DEEPEST_NESTING} deep, so some were never closed; the deeper ones are not shown."
        )
    work = Work(order, *(column[order] for column in columns))
    return Attribution(trace, work, steps, paths, without_launch, warnings)


def _place_at_launch(launches: Launches, open_ranges: OpenRanges) -> Placement:
    calls = launches.calls
    placed = open_ranges.at(calls.process, calls.thread, calls.start)
    nowhere = Placement(np.array([NO_STEP]), np.array([ROOT]), np.array([False]))  # the row that NO_LAUNCH indexes
    return Placement.concatenate([placed, nowhere]).take(launches.of_record)


def _add_capture_ranges(
    splitter: ReplaySplitter, rows: Array, launches: Launches, placed: Placement, step_names: Array, paths: StagePaths
) -> tuple[Array, Array]:
    """Update `placed`. Returns the step names, extended, and one record of each replay that is kept whole."""
    replayed = splitter.split(rows, placed)
    rows = replayed.rows
    placed.path[rows] = paths.nest(placed.path[rows], replayed.path)
    placed.inferred[rows] |= replayed.inferred

    # Where the step range was opened inside the capture and none is open at the launch, each replay is a step.
    own_step = (placed.step[rows] == NO_STEP) & (replayed.step_name != NO_STEP)
    _, firsts, codes = np.unique(launches.of_record[rows[own_step]], return_index=True, return_inverse=True)
    placed.step[rows[own_step]] = len(step_names) + codes
    placed.path[rows[own_step]] = replayed.path[own_step]
    step_names = np.concatenate([step_names, replayed.step_name[own_step][firsts]])

    unresolved = rows[~np.isin(launches.of_record[rows], launches.of_record[rows[replayed.resolved]])]
    return step_names, unresolved[np.unique(launches.of_record[unresolved], return_index=True)[1]]


def _number_steps(
    trace: Trace, step: Array, step_names: Array, meanings: RangeMeanings, whole: Array
) -> tuple[Array, list[Step]]:
    """Number the steps that have work, by process and time."""
    records = trace.records
    keys, codes = dense_codes(np.where(step == NO_STEP, -1 - records.process, step))
    process = np.zeros(len(keys), np.intp)
    process[codes] = records.process
    order = np.lexsort([keys, min_by(codes, records.start, len(keys)), process])
    whole_replays = np.bincount(codes[whole], minlength=len(keys))

    outside = StepLabel(OUTSIDE_STEPS if keys.max(initial=-1) >= 0 else WITHOUT_STEPS)
    steps = []
    for key, process_id, replays in zip(
        *(array[order].tolist() for array in (keys, process, whole_replays)), strict=True
    ):
        name, label = ("", None) if key < 0 else (trace.names[step_names[key]], meanings.step(step_names[key]))
        steps.append(Step(process_id, name, label or outside, replays))
    return np.argsort(order)[codes], steps


def _apply_kernel_rules(trace: Trace, rules: Rules, path: Array, paths: StagePaths) -> Array:
    if not rules.kernels:
        return path
    stage = trace.map_names(trace.records.name, lambda name: paths.id(first_match(rules.kernels, name) or ()), np.intp)
    return paths.splice(path, stage)


def _kinds(trace: Trace, rules: Rules) -> Array:
    def kind_of(name: str) -> int:
        return KINDS.index(first_match(rules.kinds, name) or kernel_kind(name))

    kinds = trace.map_names(trace.records.name, kind_of, np.int8)
    for category, kind in _CATEGORY_KINDS.items():
        kinds[trace.records.category == category] = KINDS.index(kind)
    return kinds


def _launch_warnings(trace: Trace, launches: Launches, captures: Captures) -> list[str]:
    records, calls, warnings = trace.records, launches.calls, []
    if len(orphans := np.flatnonzero(launches.of_record == NO_LAUNCH)):
        milliseconds = (records.end[orphans] - records.start[orphans]).sum() / 1e6
        advice = "" if len(calls) else " Record the CUDA or HIP calls too; for a set of CSV files, name their folder."
        warnings.append(
            f"No launch call was found for {len(orphans):,} of {counted(len(records), 'record')} "
            f"({milliseconds:,.3f} ms), which are {UNATTRIBUTED} and in no step.{advice}"
        )
    # Under HSA tracing a kernel carries the id of an inner call, and its launch only seems to have no record.
    if not (launches.has_record & (launches.role == Role.INDIRECT)).any():
        unanswered = calls.take(
            ~launches.has_record & ((launches.role == Role.KERNEL) | (launches.role == Role.GRAPH_LAUNCH))
        )
        if count := int(np.count_nonzero(captures.containing(unanswered.process, unanswered.start) == NO_CAPTURE)):
            warnings.append(
                f"The trace is incomplete: no GPU record was found for {counted(count, 'launch', 'launches')}. "
                "The missing work looks like idle time; synchronise before the profiler stops."
            )
    return warnings


def _replay_warnings(trace: Trace, whole: Array) -> list[str]:
    opaque = int(np.count_nonzero(trace.records.category[whole] == Category.GRAPH))
    warnings = []
    if opaque:
        warnings.append(
            f"{counted(opaque, 'graph replay')} kept whole: the trace does not show the kernels inside. "
            "Record with nsys --cuda-graph-trace=node, starting before the graph is captured."
        )
    if unmatched := len(whole) - opaque:
        warnings.append(
            f"{counted(unmatched, 'graph replay')} kept whole: no capture or eager step matches for certain. "
            "Start recording before the graph is captured; parallel branches need nsys --cuda-graph-trace=node."
        )
    return warnings


def _rule_warnings(trace: Trace, rules: Rules) -> list[str]:
    sections = (
        ("steps", rules.steps, trace.ranges.name),
        ("ranges", rules.ranges, trace.ranges.name),
        ("kernels", rules.kernels, trace.records.name),
        ("kinds", rules.kinds, trace.records.name),
    )
    return [
        f"No rule under [{section}] matches a name in the trace."
        for section, patterns, names in sections
        if patterns
        and not any(pattern.search(trace.names[name]) for name in dense_codes(names)[0] for pattern, _ in patterns)
    ]
