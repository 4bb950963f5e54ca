import itertools
import json
import random

import pytest
from trace_writers import Program, write_nsys

from profile_run.analysis import perfetto_step, report


def slices_by_track(document):
    events = json.loads(json.dumps(document))["traceEvents"]
    names = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    return {
        name.partition(": ")[2]: [
            (event["name"], round(1e3 * event["ts"]), round(1e3 * (event["ts"] + event["dur"])))
            for event in events
            if event["ph"] == "X" and event["tid"] == tid
        ]
        for tid, name in names.items()
    }


def test_stages_lie_over_their_records(tmp_path):
    program = Program()
    with program.range("decode"):
        with program.range("attention"):
            program.stage("qkv", 100)
            program.stage("core", 200)
        program.stage("mlp", 400)
    assert slices_by_track(perfetto_step(report(write_nsys(program, tmp_path)))) == {
        "stages": [("attention", 0, 300), ("qkv", 0, 100), ("core", 100, 300), ("mlp", 300, 700)],
        "records": [("qkv_kernel", 0, 100), ("core_kernel", 100, 300), ("mlp_kernel", 300, 700)],
    }


@pytest.mark.parametrize("seed", range(5))
def test_overlapping_records_all_show_and_every_track_nests(tmp_path, seed):
    generator, program, start = random.Random(seed), Program(), 10_000_000
    with program.range("decode"):
        for _ in range(30):
            start += generator.randrange(1, 100)
            with program.range(generator.choice("ab")), program.range(generator.choice("xy")):
                program.launch("kernel", generator.randrange(1, 300), start=start)
    tracks = slices_by_track(perfetto_step(report(write_nsys(program, tmp_path))))
    assert sum(len(slices) for name, slices in tracks.items() if name != "stages") == 30
    for slices in tracks.values():
        for (_, _, end), (_, later_start, later_end) in itertools.combinations(slices, 2):
            assert later_start >= end or later_end <= end
