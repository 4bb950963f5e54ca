"""The readers' benchmark must give every reader the same work."""

import runpy
from pathlib import Path

from trace_writers import stages_of

from profile_run.analysis import report

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "made_up_traces.py"


def test_every_input_holds_the_same_program(tmp_path):
    script = runpy.run_path(str(SCRIPT))
    script["write_all"](tmp_path, 1000)
    records = script["decode_steps"](1000).records
    calls, ns = len(records), sum(record.end - record.start for record in records)
    for folder in tmp_path.iterdir():
        result = report(folder)
        if "ranks" in folder.name:
            assert len(result.by_rank["decode"]) == script["RANKS"]
        elif "v2" in folder.name:  # it has no ranges
            assert stages_of(result, "all") == {"unattributed": (calls, ns)}
        else:
            assert stages_of(result, "decode")["layer_*"] == (calls, ns), folder.name
