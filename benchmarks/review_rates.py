"""How often a review calls a change that is not there, and how often it finds a small one that is.

    python benchmarks/review_rates.py capture DIR [--repeats N] [--layers N]    on a GPU
    python benchmarks/review_rates.py judge DIR                                 anywhere

`capture` is one long `fusion` of `planted_workload.py`. `judge` makes many short reviews out of its processes.
"""

import argparse
import os
import random
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from profile_run import analysis
from profile_run.analysis.changes import PhaseChange
from profile_run.analysis.conditions import SIDES
from profile_run.analysis.tables import Column, Table, format_table
from profile_run.profiler.backends import choose_backend
from profile_run.profiler.catalog import WORKLOADS, Fusion, Workload
from profile_run.profiler.fusion import record_runs
from profile_run.profiler.terminal import progress_lines
from profile_run.profiler.trial import Trial

PLANTED = ("copy_once", "gemm_once", "gemm_in_every_layer")
RANDOM_REVIEWS = 500

Runs = Sequence[analysis.Report]
Review = Sequence[Runs]


class Planted(Workload):
    import_path = "planted_workload"


def capture(directory: Path, repeats: int, layers: int | None) -> None:
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(Path(__file__).parent), os.getenv("PYTHONPATH"))))
    workload = Planted(**vars(WORKLOADS["m3"]))
    plant = Fusion("planted", workload.name, "3% more time in three stages", "planted")
    trial = Trial(workload, workload.shape(layers=layers), [plant], False, repeats, progress_lines())
    record_runs(trial, choose_backend(), directory)


def judge(directory: Path) -> None:
    in_order = sorted(directory.glob("*.db"), key=lambda path: (len(path.name), path.name))
    pools = [[analysis.report(path) for path in in_order if path.name.startswith(side)] for side in SIDES]
    print(f"{len(pools[0])} plain and {len(pools[1])} planted processes\n")
    numbers = [Column("us", "µs a call", "{:.1f}"), Column("planted", "planted", "{:+.2f}%")]
    spread = Column("deviation", "from process to process", "{:.2%}")
    print(format_table(Table([Column("stage"), Column("phase"), *numbers, spread], list(plants(pools))), "markdown"))
    columns = [Column("repeats", number_format=str), Column("reviews"), Column("alarms", "false alarms", str)]
    found = [Column(stage, f"{stage} found", "{:.1%}") for stage in PLANTED]
    print("\n" + format_table(Table(columns + found, list(rates(pools))), "markdown"))


def plants(pools: Review) -> Iterator[dict[str, Any]]:
    """What was planted, as all the processes together measure it."""
    for name, phase in compare_steps(pools).items():
        for stage in PLANTED:
            change = phase.stages[stage,]
            sides = [[run.breakdown[name].stages[stage,].ns for run in pool] for pool in pools]
            yield {
                "stage": stage,
                "phase": name,
                "us": 1e3 * change.before_ms_per_step / change.before_calls_per_step,
                "planted": change.change_percent,
                "deviation": statistics.fmean(statistics.stdev(ns) / statistics.fmean(ns) for ns in sides),
            }


def rates(pools: Review) -> Iterator[dict[str, Any]]:
    generator = random.Random(0)
    for repeats in (1, 2, 3, 4, 6):
        if len(pools[0]) < 2 * repeats:
            return
        groups = [group for pool in pools for group in disjoint_groups(pool, 2 * repeats)]
        pairs = list(zip(*(disjoint_groups(pool, repeats) for pool in pools), strict=True))
        yield {"repeats": repeats, "reviews": "disjoint", **count([(each[::2], each[1::2]) for each in groups], pairs)}
        draws = [generator.sample(pool, 2 * repeats) for pool in pools for _ in range(RANDOM_REVIEWS // 2)]
        planted = [[generator.sample(pool, repeats) for pool in pools] for _ in range(RANDOM_REVIEWS)]
        yield {"repeats": repeats, "reviews": "random", **count([(each[::2], each[1::2]) for each in draws], planted)}


def count(identical: Sequence[Review], planted: Sequence[Review]) -> dict[str, Any]:
    alarms = sum(
        any(
            change.verdict in ("faster", "slower")
            for phase in compare_steps(review).values()
            for change in (phase.total, *phase.stages.values())
        )
        for review in identical
    )
    phases = [phase for review in planted for phase in compare_steps(review).values()]
    found = {stage: statistics.fmean(phase.stages[stage,].verdict == "slower" for phase in phases) for stage in PLANTED}
    return {"alarms": f"{alarms} of {len(identical):,}", **found}


def disjoint_groups(runs: Runs, size: int) -> list[Runs]:
    return [runs[first : first + size] for first in range(0, len(runs) - size + 1, size)]


def compare_steps(review: Review) -> dict[str, PhaseChange]:
    return {name: phase for name, phase in analysis.compare(*review).changes.items() if name != "other"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=("capture", "judge"))
    parser.add_argument("directory", metavar="DIR", type=Path)
    parser.add_argument("--repeats", type=int, default=24, help="processes for each side")
    parser.add_argument("--layers", type=int, help="by default, the workload's own")
    arguments = parser.parse_args()
    if arguments.action == "capture":
        capture(arguments.directory, arguments.repeats, arguments.layers)
    else:
        judge(arguments.directory)


if __name__ == "__main__":
    main()
