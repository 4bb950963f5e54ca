"""How often a review calls a change that is not there, and how often it finds a small one that is.

    python benchmarks/review_rates.py capture DIR [--processes N]    on a GPU
    python benchmarks/review_rates.py judge DIR                      anywhere

Every process records 8 layers of the `m3` workload and two more stages of about 100 µs, one bound by memory and one by
arithmetic. In every other process those two have 3% more work. Processes start and export side by side, but one that
is measuring has the GPU to itself.
"""

import argparse
import fcntl
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from profile_run import analysis
from profile_run.analysis.tables import Column, Table, format_table

VARIANTS = ("plain", "planted")
PLANTED = ("planted_copy", "planted_gemm")
COPY_ELEMENTS = {"plain": 52_000_000, "planted": 53_560_000}
GEMM_DEPTH = {"plain": 2112, "planted": 2176}
SIDE_BY_SIDE = 14
RANDOM_REVIEWS = 500

Review = Sequence[Sequence[Any]]


def record(variant: str, lock: Path) -> None:
    import torch

    from profile_run.kernels.stage import stage
    from profile_run.profiler.backends import recording
    from profile_run.profiler.catalog import WORKLOADS
    from profile_run.profiler.measuring import record_steps, warm_up
    from profile_run.profiler.workloads import m3

    def with_planted_stages(run: Any, switches: Any) -> Any:
        with stage("planted_copy"):
            torch.mul(source, 2, out=target)
        with stage("planted_gemm"):
            matrix @ matrix.T
        return run(switches)

    gpu = lock.open("rb")
    fcntl.flock(gpu, fcntl.LOCK_SH)
    torch.manual_seed(0)
    shape = WORKLOADS["m3"].shape(layers=8)
    with torch.inference_mode():
        source, target = (torch.randn(COPY_ELEMENTS[variant], device="cuda") for _ in range(2))
        matrix = torch.randn(4096, GEMM_DEPTH[variant], dtype=torch.bfloat16, device="cuda")
        steps = m3.build(shape, "cuda")
        steps = {phase: replace(step, run=partial(with_planted_stages, step.run)) for phase, step in steps.items()}
        warm_up(steps, {})
        torch.cuda.synchronize()
        fcntl.flock(gpu, fcntl.LOCK_UN)
        with recording():
            fcntl.flock(gpu, fcntl.LOCK_EX)
            record_steps(steps, {}, shape.steps)
            fcntl.flock(gpu, fcntl.LOCK_UN)


def capture_all(directory: Path, processes: int, seconds: float) -> None:
    from profile_run.profiler.backends import choose_backend
    from profile_run.profiler.capture import capture
    from profile_run.profiler.output import create_folder

    tool, deadline = choose_backend(), time.monotonic() + seconds
    create_folder(directory)

    def capture_one(lock: str, number: int) -> None:
        if time.monotonic() < deadline:
            variant = VARIANTS[number % 2]
            with tempfile.TemporaryDirectory() as folder:
                result = capture([sys.executable, __file__, variant, lock], Path(folder), backend=tool, marked=True)
                if result.returncode:
                    sys.exit(result.warnings[0])
                analysis.save_run(analysis.read_trace(*result.traces), directory / f"{variant}-{number:04}.db")

    with tempfile.NamedTemporaryFile() as lock, ThreadPoolExecutor(SIDE_BY_SIDE) as threads:
        list(threads.map(partial(capture_one, lock.name), range(processes)))


def disjoint_groups(runs: Sequence[Any], size: int) -> list[Sequence[Any]]:
    return [runs[first : first + size] for first in range(0, len(runs) - size + 1, size)]


def compare_steps(review: Review) -> list[Any]:
    return [phase for name, phase in analysis.compare(*review).changes.items() if name != "other"]


def rates(directory: Path) -> Iterator[dict[str, Any]]:
    pools = [[analysis.report(path) for path in sorted(directory.glob(f"{variant}-*.db"))] for variant in VARIANTS]
    generator = random.Random(0)
    everything = compare_steps(pools)
    for stage in PLANTED:
        sizes = [phase.stages[stage,] for phase in everything]
        print(f"{stage}:", ", ".join(f"{1e3 * s.before_ms_per_step:.0f} µs {s.change_percent:+.1f}%" for s in sizes))
    print(f"{len(pools[0])} plain and {len(pools[1])} planted processes")

    def row(repeats: int, kind: str, identical: list[Review], planted: list[Review]) -> dict[str, Any]:
        alarms = sum(
            any(
                change.verdict in ("faster", "slower")
                for phase in compare_steps(review)
                for change in (phase.total, *phase.stages.values())
            )
            for review in identical
        )
        phases = [phase for review in planted for phase in compare_steps(review)]
        found = {stage: statistics.fmean(p.stages[stage,].verdict == "slower" for p in phases) for stage in PLANTED}
        return {"repeats": repeats, "reviews": kind, "alarms": f"{alarms} of {len(identical):,}", **found}

    for repeats in (1, 2, 3, 4, 6, 8, 12):
        groups = [group for pool in pools for group in disjoint_groups(pool, 2 * repeats)]
        pairs = list(zip(*(disjoint_groups(pool, repeats) for pool in pools), strict=False))
        if not pairs:
            return
        yield row(repeats, "disjoint", [(group[::2], group[1::2]) for group in groups], pairs)
        large = [pool for pool in pools if len(pool) >= 2 * repeats]
        draws = [generator.sample(pool, 2 * repeats) for pool in large for _ in range(RANDOM_REVIEWS // len(large))]
        planted = [[generator.sample(pool, repeats) for pool in pools] for _ in range(RANDOM_REVIEWS)]
        yield row(repeats, "random", [(draw[:repeats], draw[repeats:]) for draw in draws], planted)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("capture", "judge", *VARIANTS), metavar="capture|judge")
    parser.add_argument("path", metavar="DIR", type=Path)
    parser.add_argument("--processes", type=int, default=96)
    parser.add_argument("--seconds", type=float, default=3600, help="start no process after this long")
    arguments = parser.parse_args()
    if arguments.action == "capture":
        capture_all(arguments.path, arguments.processes, arguments.seconds)
    elif arguments.action == "judge":
        columns = [Column("repeats", number_format=str), Column("reviews"), Column("alarms", "false alarms", str)]
        found = [Column(stage, f"{stage} found", "{:.1%}") for stage in PLANTED]
        print(format_table(Table(columns + found, list(rates(arguments.path))), "markdown"))
    else:
        record(arguments.action, arguments.path)


if __name__ == "__main__":
    main()
