"""Time `profile-run report` beside other trace tools: whole process, from the file to a finished stage table.

    python benchmarks/analysis_speed.py TRACE... [--times N] [--hta-python PYTHON] [--format markdown]

A TRACE is an uncompressed nsys SQLite export or PyTorch profiler trace. nsys is used if it is found. For
HolisticTraceAnalysis, install it in an environment of its own and name that environment's Python. Without a TRACE, the
benchmark writes traces in which every range name is distinct, at three sizes, to show how time and memory grow.
"""

import argparse
import os
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from profile_run.analysis.nsys_tool import find_nsys
from profile_run.analysis.tables import FORMATS, Column, Table, format_table

OURS = "profile-run report"
NSYS = "nsys stats -r nvtx_kern_sum"
HTA = "HolisticTraceAnalysis"
HTA_PROGRAM = """
import sys
from hta.trace_analysis import TraceAnalysis
print(TraceAnalysis(trace_files={0: sys.argv[1]}, trace_dir="/").get_gpu_kernel_breakdown(visualize=False))
"""
GROWTH_KERNELS = (250_000, 500_000, 1_000_000)


def target_ratios(peer: str, trace: Path) -> tuple[float, float | None]:
    """The least and the hoped-for ratio of the peer's time to ours."""
    if peer == HTA:
        return 8, None
    return (3, 6) if trace.stat().st_size > 200e6 else (1, 2)


def commands(trace: Path, hta_python: str | None) -> dict[str, list[str]]:
    found = {OURS: [str(Path(sys.executable).with_name("profile-run")), "report", str(trace)]}
    with trace.open("rb") as file:
        is_database = file.read(6) == b"SQLite"
    if is_database and (nsys := find_nsys()):
        found[NSYS] = [str(nsys), "stats", "-r", "nvtx_kern_sum", str(trace)]
    if not is_database and hta_python:
        found[HTA] = [hta_python, "-c", HTA_PROGRAM, str(trace)]
    return found


def run_once(command: list[str]) -> tuple[float, float]:
    """Seconds, and the peak resident memory in GB of the largest process."""
    with tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            errors.seek(0)
            sys.exit(f"{command[0]} failed:\n{errors.read().decode(errors='replace')[-2000:]}")
    return seconds, usage.ru_maxrss * 1024 / 1e9


def measure(trace: Path, tools: dict[str, list[str]], times: int) -> Iterator[dict[str, Any]]:
    """The tools take turns, after one untimed run of ours that brings the file into the page cache."""
    run_once(tools[OURS])
    rounds = [{tool: run_once(command) for tool, command in tools.items()} for _ in range(times)]
    seconds = {tool: statistics.median(each[tool][0] for each in rounds) for tool in tools}
    for tool in tools:
        row = {"trace": trace.name, "mb": trace.stat().st_size / 1e6, "tool": tool, "seconds": seconds[tool]}
        row["gb"] = max(each[tool][1] for each in rounds)
        if tool != OURS:
            row["ratio"] = seconds[tool] / seconds[OURS]
            row["must"], row["goal"] = target_ratios(tool, trace)
        yield row


def write_distinct_names(path: Path, kernels: int) -> None:
    """Each kernel in a range of its own, named as PyTorch's emit_nvtx does, in steps of 1,000 kernels."""
    numbers = f"with recursive n(i) as (select 1 union all select i + 1 from n where i < {kernels})"
    with closing(sqlite3.connect(path)) as database:
        database.executescript(f"""
            create table StringIds as select 1 id, 'cudaLaunchKernel' value union select 2, 'add_kernel';
            create table CUPTI_ACTIVITY_KIND_KERNEL as {numbers} select i * 10000 + 3000 start, i * 10000 + 8000 end,
                0 deviceId, 7 streamId, i correlationId, 0 globalPid, 2 demangledName from n;
            create table CUPTI_ACTIVITY_KIND_RUNTIME as {numbers}
                select i * 10000 + 1000 start, 1 globalTid, i correlationId, 1 nameId from n;
            create table NVTX_EVENTS as {numbers}
                select i * 10000 start, i * 10000 + 2000 end, 59 eventType, 1 globalTid,
                    'aten::add, op_id = ' || i text from n
                union all select i * 10000, (i + 1000) * 10000, 59, 1, 'decode' from n where i % 1000 = 1;
        """)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("traces", metavar="TRACE", nargs="*", type=Path)
    parser.add_argument("--times", type=int, default=3, help="runs of each tool, of which the median counts")
    parser.add_argument("--hta-python", metavar="PYTHON")
    parser.add_argument("--format", choices=FORMATS, default="table")
    arguments = parser.parse_args()

    rows = []
    for trace in arguments.traces:
        rows += measure(trace, commands(trace.absolute(), arguments.hta_python), arguments.times)
    for kernels in () if arguments.traces else GROWTH_KERNELS:
        with tempfile.TemporaryDirectory() as folder:
            trace = Path(folder, f"distinct-{kernels}.sqlite")
            write_distinct_names(trace, kernels)
            rows += measure(trace, {OURS: commands(trace, None)[OURS]}, arguments.times)

    columns = [
        Column("trace"),
        Column("mb", "MB", "{:,.0f}"),
        Column("tool"),
        Column("seconds", number_format="{:.2f}"),
        Column("gb", "peak GB", "{:.2f}"),
        Column("ratio", "its time over ours", "{:.1f}x"),
        *(Column(key, number_format="{:g}x") for key in ("must", "goal")),
    ]
    print(format_table(Table(columns, rows), arguments.format))


if __name__ == "__main__":
    main()
