"""The variants of a workload, checked against each other and then run in repeated, interleaved processes."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from .backends import Backend
from .catalog import Fusion, Shape, Workload
from .job import Check, Job, Record, Serve, Variant
from .review import variant_names
from .schedule import Progress, Turn, interleave
from .serving import Pattern
from .watch import cards_in_use
from .workers import Run, Workers

Keep = Callable[[Turn, Run, dict[str, Any]], None]

logger = logging.getLogger(__name__)


class Trial:
    def __init__(
        self,
        workload: Workload,
        shape: Shape,
        fusions: Sequence[Fusion],
        in_turn: bool,
        repeats: int,
        progress: Progress,
    ) -> None:
        self._workload, self._shape, self._repeats, self._progress = workload, shape, repeats, progress
        self._tolerances = {each.name: each.tolerance for each in fusions}
        self.variants = [
            Variant([each.name for each in fusions[:count]], {each.switch: each in fusions[:count] for each in fusions})
            for count in (range(len(fusions) + 1) if in_turn else (0, len(fusions)))
        ]
        self.names = variant_names([variant.fusions for variant in self.variants])
        self._expected = len(interleave(len(self.variants), repeats))

    def run(self, how: Backend | Pattern, keep: Keep) -> None:
        """Record the steps with a tool, or serve a pattern. `keep` gets each run and its metadata, as in `Workers`."""
        tool = how if isinstance(how, Backend) else None
        module = self._workload.import_path
        with Workers(module, None, 1) as checker, Workers(module, tool, self._expected) as workers:
            check = self._check(checker, workers, timed=tool is not None)
            devices = _free_devices(check["twin_cards"])[: self._repeats]
            turns = interleave(len(self.variants), self._repeats, len(devices))
            tasks = [
                Serve(variant, how) if isinstance(how, Pattern) else Record(variant, check["paces"], self.variants)
                for variant in self.variants
            ]
            sizes = {name: size for name, size in asdict(self._shape).items() if name != "steps"}

            def announce(number: int) -> None:
                place = f" on GPU {devices[turns[number].card]}" * (len(devices) > 1)
                self._progress(f"run {number + 1} of {len(turns)}: {self.names[turns[number].variant]}{place}")

            def keep_with_metadata(number: int, run: Run) -> None:
                variant = turns[number].variant
                facts = {
                    "workload": {"name": self._workload.name, **sizes},
                    "fusions": self.variants[variant].fusions,
                    "cards": run.cards,
                }
                keep(turns[number], run, run.reply["machine"] | facts | check["variants"][variant])

            self._progress("warming up a process for each run")
            jobs = [Job(self._shape, tasks[turn.variant], devices[turn.card]) for turn in turns]
            workers.run(jobs, check["room"], announce, keep_with_metadata)

    def _check(self, checker: Workers, others: Workers, timed: bool) -> dict[str, Any]:
        def announce(_: int) -> None:
            others.wait_until_quiet()
            if timed:
                self._progress("timing the steps without a profiler")

        self._progress("compiling the kernels and checking that before and after agree")
        runs: dict[int, Run] = {}
        checker.run([Job(self._shape, Check(self.variants, self._tolerances, timed))], 1, announce, runs.__setitem__)
        if not runs[0].cards:
            logger.warning("NVML and amd-smi cannot read the card, so throttled or shared runs go unnoticed")
        return runs[0].reply


def _free_devices(twins: list[tuple[int, str]]) -> list[int]:
    """The devices that nobody else is using, or else the first."""
    taken = cards_in_use()
    return [device for device, card in twins if card not in taken] or [0]
