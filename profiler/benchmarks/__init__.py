"""Kernel times beside peers and the card's measured ceilings.

`targets.csv` holds the best peer's time for a case, as recorded on an H200, and the ratios that we hold ourselves to.
Those figures are used on an H200 only; on any card, a case may also bring peers that are timed in the same run.
"""

import csv
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from importlib import resources
from typing import Any

import torch

from profile_run.analysis.errors import InputError
from profile_run.analysis.evidence import Ceilings
from profile_run.analysis.tables import Column, Table
from profile_run.profiler.benchmarks import attention, k3, m3_layer, m3_planning
from profile_run.profiler.benchmarks.case import Case, time_us
from profile_run.profiler.benchmarks.ceilings import floor_us, measure_ceilings
from profile_run.profiler.gpu import card_address, describe_gpu
from profile_run.profiler.watch import alone_on

CASES = {case.name: case for family in (m3_planning, m3_layer, attention, k3) for case in family.CASES}
RECORDED_ON = "NVIDIA H200"


@dataclass(frozen=True)
class Timing:
    case: str
    us: float
    floor_us: float
    peers: dict[str, float]
    recorded_peers: list[str]  # the peers whose time comes from `targets.csv`
    must: float | None
    goal: float | None

    def row(self) -> dict[str, Any]:
        peer = min(self.peers, key=self.peers.__getitem__, default=None)
        if peer is None:
            return asdict(self)
        name = f"{peer} (recorded)" if peer in self.recorded_peers else peer
        return asdict(self) | {"peer": name, "peer_us": self.peers[peer], "ratio": self.peers[peer] / self.us}


@dataclass(frozen=True)
class BenchResult:
    device: str
    versions: dict[str, str]
    ceilings: Ceilings
    cases: list[Timing]

    def to_dict(self) -> dict[str, Any]:
        return {"schema": 1, **asdict(self)}

    def table(self) -> Table:
        columns = [
            Column("case"),
            Column("us", "µs", "{:.1f}"),
            Column("floor_us", "floor µs", "{:.1f}"),
            Column("peer", "best peer"),
            Column("peer_us", "peer µs", "{:.1f}"),
            *(Column(name, name, "{:.2f}x") for name in ("ratio", "must", "goal")),
        ]
        ceilings = "Ceilings: {:.2f} TB/s, {:.0f} TFLOP/s in BF16, {:.0f} in FP8.".format(*vars(self.ceilings).values())
        return Table(columns, [timing.row() for timing in self.cases], self.device, [ceilings])


def find_cases(names: Sequence[str]) -> list[Case]:
    """All the cases if none is named. A name that ends in `*` stands for every case that starts with the rest."""
    found: dict[str, Case] = {}
    for name in names or ["*"]:
        matches = [other for other in CASES if other == name or (name.endswith("*") and other.startswith(name[:-1]))]
        if not matches:
            raise InputError(f"there is no case {name!r}; choose from {', '.join(CASES)}")
        found |= {match: CASES[match] for match in matches}
    return list(found.values())


def read_targets() -> dict[str, dict[str, str]]:
    lines = resources.files(__package__).joinpath("targets.csv").read_text(encoding="utf-8").splitlines()
    return {row["case"]: row for row in csv.DictReader(lines)}


@torch.inference_mode()
def run_benchmarks(cases: Sequence[str] = (), progress: Callable[[str], None] = lambda message: None) -> BenchResult:
    chosen = find_cases(cases)
    gpu = describe_gpu()
    targets = read_targets() if gpu["gpu"] == RECORDED_ON else {}
    torch.cuda.synchronize()  # so that the card lists this process
    timings = []
    with alone_on(card_address(torch.cuda.current_device())) as check_alone:
        progress("measuring the card's ceilings")
        ceilings = measure_ceilings()
        for case in chosen:
            progress(f"timing {case.name}")
            timings.append(_time_case(case, ceilings, targets.get(case.name, {})))
            check_alone()
    return BenchResult(gpu["gpu"], gpu["versions"], ceilings, timings)


def _time_case(case: Case, ceilings: Ceilings, target: dict[str, str]) -> Timing:
    torch.manual_seed(0)
    trial = case.build()
    us = time_us(trial.run, case.flush_cache)
    live = {name: time_us(call, case.flush_cache) for name, call in trial.peers.items()}
    recorded = {target["peer"]: float(target["h200_us"])} if target and target["peer"] not in live else {}
    must, goal = (float(target[name]) if target.get(name) else None for name in ("must", "goal"))
    return Timing(case.name, us, floor_us(trial, ceilings), recorded | live, list(recorded), must, goal)
