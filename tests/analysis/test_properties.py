"""Random programs, against a plain loop over their records."""

import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st
from trace_writers import CALL_NAMES, Call, Program, Range, Record, write_nsys

from profile_run.analysis import read_trace, report, save_run

PHASES = ("decode", "prefill")
seeded = settings(max_examples=120, derandomize=True, deadline=None, database=None)
# Few distinct values, so that ties, shared bounds and overlaps are common.
times, lengths = st.integers(1, 24), st.integers(0, 16)
pids, tids = st.sampled_from([100, 200]), st.sampled_from([1, 1, 2, 3])
range_names = st.sampled_from([*PHASES, "a", "b", "c", "cub::sort"])
kernel_names = st.sampled_from(["gemm", "ncclKernel", "x"])


@st.composite
def programs(draw):
    program = Program()
    for pid, tid, start, length, name in draw(
        st.lists(st.tuples(pids, tids, times, lengths, range_names), max_size=14)
    ):
        program.ranges.append(Range(pid, tid, start, start + length, name))
    launches = st.tuples(pids, tids, st.none() | times, times, lengths, kernel_names, st.sampled_from(list(CALL_NAMES)))
    correlations = Counter()
    for pid, tid, launched, start, length, name, category in draw(st.lists(launches, min_size=1, max_size=14)):
        correlations[pid] += 1
        program.records.append(Record(pid, start, start + length, name, category, 7, correlations[pid]))
        if launched is not None:
            program.calls.append(Call(pid, tid, launched, CALL_NAMES[category], correlations[pid]))
    return program


def analyse(program):
    with tempfile.TemporaryDirectory() as folder:
        return report(write_nsys(program, Path(folder)))


def place(program, record):
    """The step range (or None) and stage path of a record."""
    call = next((c for c in program.calls if (c.pid, c.correlation) == (record.pid, record.correlation)), None)
    if call is None:
        return None, ("unattributed",)
    active = [r for r in program.ranges if r.pid == call.pid and r.start <= call.start < r.end]
    active.sort(key=lambda r: (r.start, -r.end, r.name not in PHASES, r.name))

    def below_step(tid):
        own = [r for r in active if r.tid == tid]
        position = next((index for index, r in enumerate(own) if r.name in PHASES), -1)
        return own[position] if position >= 0 else None, [r.name for r in own[position + 1 :]]

    owners = {r.tid for r in active if r.name != "cub::sort"}
    step, names = below_step(min(owners) if len(owners) == 1 else call.tid)
    path = [name for name in names if name != "cub::sort"]
    path += [name for name in below_step(call.tid)[1] if name == "cub::sort"]
    return step, tuple(path) or ("unattributed",)


def covered(records):
    return {moment for record in records for moment in range(record.start, record.end)}


@seeded
@given(programs())
def test_every_record_is_counted_once_and_in_the_right_place(program):
    places = [place(program, record) for record in program.records]
    outside = "other" if any(step for step, _ in places) else "all"
    members = defaultdict(lambda: defaultdict(list))
    for record, (step, path) in zip(program.records, places, strict=True):
        for depth in range(len(path) + 1):
            members[step.name if step else outside, path[:depth]][step or record.pid].append(record)
    expected = {
        key: (
            sum(len(records) for records in steps.values()),
            sum(record.end - record.start for records in steps.values() for record in records),
            sum(len(covered(records)) for records in steps.values()),
        )
        for key, steps in members.items()
    }

    phases = analyse(program).to_dict()["phases"]
    found = {
        (name, tuple(row.get("path", ()))): (row["calls"], row["ns"], row["busy_ns"])
        for name, phase in phases.items()
        for row in (phase, *phase["stages"])
    }
    assert found == expected
    for name, phase in phases.items():
        steps = members[name, ()].values()
        assert phase["steps"] == len(steps)
        assert phase["span_ns"] == sum(max(r.end for r in step) - min(r.start for r in step) for step in steps)
        assert phase["busy_ns"] + phase["idle_ns"] == phase["span_ns"] and phase["host_wait_ns"] <= phase["idle_ns"]
        assert sum(stage["self_ns"] for stage in phase["stages"]) == phase["ns"]
        assert sum(kind["ns"] for kind in phase["kinds"].values()) == phase["ns"]
        assert phase["exposed_communication_ns"] == sum(len(exposed(program, step)) for step in steps)


def exposed(program, step):
    kernels = [record for record in program.records if record.category == "kernel" and record.pid == step[0].pid]
    collectives = [record for record in step if record in kernels and record.name == "ncclKernel"]
    return covered(collectives) - covered(record for record in kernels if record.name != "ncclKernel")


@seeded
@given(programs(), st.integers(0, 1000))
def test_the_order_of_rows_does_not_matter(program, seed):
    assert analyse(program).to_dict() == analyse(program.shuffled(seed)).to_dict()


@settings(seeded, max_examples=20)
@given(programs())
def test_a_saved_run_reports_what_its_trace_did(program):
    original = analyse(program)
    with tempfile.TemporaryDirectory() as folder:
        save_run(original.trace, Path(folder, "run.db"), {})
        reopened = report(read_trace(Path(folder, "run.db")))
    assert reopened.to_dict() | {"metadata": None} == original.to_dict() | {"metadata": None}
