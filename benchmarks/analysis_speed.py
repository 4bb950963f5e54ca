"""Time `profile-run report` beside other trace tools: whole process, from the file to a finished table.

    python benchmarks/analysis_speed.py TRACE... [--hta-python PYTHON] [--perfetto UI_FOLDER]

A TRACE is an uncompressed nsys SQLite export or PyTorch profiler trace. nsys is used if it is found. For
HolisticTraceAnalysis, install it in an environment of its own and name that environment's Python. For Perfetto, see
perfetto_query.js.
"""

import argparse
from collections.abc import Iterator
from pathlib import Path

from processes import PROFILE_RUN, Command, run_once, take_turns

from profile_run.analysis.nsys_tool import find_nsys
from profile_run.analysis.tables import Column, Row, Table, format_table

HTA_PROGRAM = """
import sys
from hta.trace_analysis import TraceAnalysis
print(TraceAnalysis(trace_files={0: sys.argv[1]}, trace_dir="/").get_gpu_kernel_breakdown(visualize=False))
"""
PERFETTO_QUERY = "select json_array(name, count(*), sum(dur)) from slice where category = 'kernel' group by name"
COLUMNS = [
    Column("trace", "Trace"),
    Column("tool", "Tool"),
    Column("seconds", "Seconds", "{:.2f}"),
    Column("gb", "Peak GB", "{:.2f}"),
    Column("ratio", "Its time over ours", "{:.1f}x"),
]


def commands(trace: Path, hta_python: Path | None, perfetto: Path | None) -> dict[str, Command]:
    """Ours comes first."""
    found: dict[str, Command] = {"profile-run report": [PROFILE_RUN, "report", trace]}
    with trace.open("rb") as file:
        is_database = file.read(6) == b"SQLite"
    if is_database and (nsys := find_nsys()):
        found["nsys stats -r nvtx_kern_sum"] = [nsys, "stats", "-r", "nvtx_kern_sum", trace]
    if not is_database and perfetto:
        script = Path(__file__).absolute().with_name("perfetto_query.js")
        found["Perfetto (WebAssembly)"] = ["node", script, perfetto.absolute(), trace, PERFETTO_QUERY]
    if not is_database and hta_python:
        found["HolisticTraceAnalysis"] = [hta_python.absolute(), "-c", HTA_PROGRAM, trace]
    return found


def measure(trace: Path, tools: dict[str, Command], times: int) -> Iterator[Row]:
    run_once(next(iter(tools.values())))  # brings the file into the page cache
    ours, *others = take_turns(list(tools.values()), times)
    yield {"trace": f"{trace.name}, {trace.stat().st_size / 1e6:,.0f} MB", "tool": next(iter(tools)), **ours._asdict()}
    for tool, cost in zip(list(tools)[1:], others, strict=True):
        yield {"tool": tool, "ratio": cost.seconds / ours.seconds, **cost._asdict()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", metavar="TRACE", nargs="+", type=Path)
    parser.add_argument("--times", type=int, default=3, help="runs of each tool, of which the median counts")
    parser.add_argument("--hta-python", metavar="PYTHON", type=Path)
    parser.add_argument("--perfetto", metavar="UI_FOLDER", type=Path)
    arguments = parser.parse_args()
    rows: list[Row] = []
    for trace in arguments.traces:
        rows += measure(trace, commands(trace.absolute(), arguments.hta_python, arguments.perfetto), arguments.times)
    print(format_table(Table(COLUMNS, rows), "markdown"))


if __name__ == "__main__":
    main()
