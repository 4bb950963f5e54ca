"""Timing whole processes, for the benchmarks of trace analysis."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

PROFILE_RUN = Path(sys.executable).with_name("profile-run")
Command = Sequence[str | Path]


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    gb: float  # the peak resident memory of the largest process


def run_once(command: Command) -> Cost:
    """In an empty working folder. Linux counts the caller's peak memory as the least of a child's, so keep it small."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode:
            errors.seek(0)
            sys.exit(f"{command[0]} failed:\n{errors.read().decode(errors='replace')[-2000:]}")
    return Cost(seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e9)


def take_turns(commands: Sequence[Command], times: int) -> list[Cost]:
    """For each command, its median times and its highest memory."""
    rounds = [[run_once(command) for command in commands] for _ in range(times)]
    figures = (zip(*costs, strict=True) for costs in zip(*rounds, strict=True))
    return [Cost(statistics.median(wall), statistics.median(cpu), max(gb)) for wall, cpu, gb in figures]
