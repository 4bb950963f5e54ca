"""How often a review calls a change that is not there, and how often it finds a small one that is.

    python benchmarks/review_rates.py capture DIR [--repeats N] [--layers N]    on a GPU
    python benchmarks/review_rates.py judge DIR                                 anywhere

`capture` is one long `fusion` of `planted_workload.py`. `judge` makes many short reviews out of its processes.
"""

import argparse
import itertools
import os
import random
import statistics
from collections.abc import Iterator, Mapping, Sequence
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

PLANTED = ("gemm_in_every_layer", "gemm_once", "copy_once")
REPEATS = (1, 2, 3, 4, 6)
RANDOM_REVIEWS = 500

Runs = Sequence[analysis.Report]
Review = Sequence[Runs]
Phases = dict[str, PhaseChange]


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
    generator, counts = random.Random(0), [count for count in REPEATS if 2 * count <= len(pools[0])]
    alarms, found = [], {}
    for repeats in counts:
        disjoint = [group for pool in pools for group in disjoint_groups(pool, 2 * repeats)]
        draws = [generator.sample(pool, 2 * repeats) for pool in pools for _ in range(RANDOM_REVIEWS // 2)]
        alarms.append({"repeats": str(repeats), "random": false_alarms(draws), "disjoint": false_alarms(disjoint)})
        planted = [compare_steps([generator.sample(pool, repeats) for pool in pools]) for _ in range(RANDOM_REVIEWS)]
        found[f"found at {repeats}"] = planted

    print(f"{len(pools[0])} plain and {len(pools[1])} planted processes. False alarms, and then the planted stages:\n")
    print(format_table(Table([Column(key) for key in alarms[0]], alarms), "markdown"), end="\n\n")
    columns = [Column("stage"), Column("phase"), Column("us", "µs", "{:.0f}"), Column("planted", "planted", "{:+.1f}%")]
    columns += [Column("spread", "spread", "{:.2%}"), *(Column(key, key, "{:.0%}") for key in found)]
    print(format_table(Table(columns, list(plants(pools, found))), "markdown"))


def false_alarms(groups: Sequence[Runs]) -> str:
    """Each group is of identical processes, and is reviewed as every other one against the rest."""
    reviews = (compare_steps([group[::2], group[1::2]]).values() for group in groups)
    verdicts = (
        {each.verdict for phase in phases for each in (phase.total, *phase.stages.values())} for phases in reviews
    )
    return f"{sum(bool(each & {'faster', 'slower'}) for each in verdicts)} of {len(groups)}"


def plants(pools: Review, reviews: Mapping[str, Sequence[Phases]]) -> Iterator[dict[str, Any]]:
    """What was planted, as all the processes together measure it, and the share of each set of reviews that find it."""
    layers, phases = pools[0][0].metadata["workload"]["layers"], compare_steps(pools)
    for stage, phase in itertools.product(PLANTED, phases):
        change = phases[phase].stages[stage,]
        sides = [[run.breakdown[phase].stages[stage,].ns for run in pool] for pool in pools]
        yield {
            "stage": stage,
            "phase": phase,
            "us": 1e3 * change.before_ms_per_step / (1 if stage.endswith("once") else layers),
            "planted": change.change_percent,
            "spread": statistics.fmean(statistics.stdev(ns) / statistics.fmean(ns) for ns in sides),
        } | {
            key: statistics.fmean(review[phase].stages[stage,].verdict == "slower" for review in each)
            for key, each in reviews.items()
        }


def disjoint_groups(runs: Runs, size: int) -> list[Runs]:
    return [runs[first : first + size] for first in range(0, len(runs) - size + 1, size)]


def compare_steps(review: Review) -> Phases:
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
