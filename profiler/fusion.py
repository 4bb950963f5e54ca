"""The main job: capture a workload without and with some fusions, and write the review."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from profile_run.analysis import Comparison, read_trace, save_run
from profile_run.profiler.backends import Backend, choose_backend
from profile_run.profiler.catalog import Fusion, Shape, find_fusions
from profile_run.profiler.job import Check, Job, Record, Serve, Variant
from profile_run.profiler.output import create_folder
from profile_run.profiler.review import variant_names, write_review
from profile_run.profiler.schedule import DEFAULT_REPEATS, Turn, interleave, run_name
from profile_run.profiler.watch import cards_in_use
from profile_run.profiler.workers import Run, Workers

Progress = Callable[[str], None]

logger = logging.getLogger(__name__)


def review_fusions(
    names: Sequence[str],
    directory: Path,
    *,
    in_turn: bool = False,
    repeats: int = DEFAULT_REPEATS,
    backend: str | None = None,
    progress: Progress = lambda message: None,
    **sizes: Any,
) -> Comparison:
    """Review the named fusions together; the workload's other fusions are on throughout.

    With `in_turn` they are also applied one after another, to show what each adds. Every variant is captured in
    `repeats` processes of its own. `sizes` are fields of `Shape`. The saved runs and the review go to `directory`.
    """
    workload, fusions = find_fusions(names)
    trial = Trial(workload.name, workload.shape(**sizes), fusions, in_turn, repeats, progress)
    tool = choose_backend(backend)
    create_folder(directory)

    paths: list[list[Path]] = [[] for _ in trial.variants]

    def save(turn: Turn, run: Run, metadata: dict[str, Any]) -> None:
        path = directory / f"{run_name(trial.names[turn.variant], turn.repeat)}.db"
        save_run(read_trace(*run.traces.result()), path, metadata | {"backend": tool.name})
        paths[turn.variant].append(path)

    trial.run(Record, tool, save)
    progress("writing the review")
    return write_review(paths[0], paths[-1], directory, between=paths[1:-1])


class Trial:
    """The variants of a workload, checked against each other and then run in repeated, interleaved processes."""

    def __init__(
        self, workload: str, shape: Shape, fusions: Sequence[Fusion], in_turn: bool, repeats: int, progress: Progress
    ) -> None:
        self._workload, self._shape, self._repeats, self._progress = workload, shape, repeats, progress
        self.variants = [
            Variant([each.name for each in fusions[:count]], {each.switch: each in fusions[:count] for each in fusions})
            for count in (range(len(fusions) + 1) if in_turn else (0, len(fusions)))
        ]
        self.names = variant_names([variant.fusions for variant in self.variants])
        self._expected = len(interleave(len(self.variants), repeats))

    def run(
        self,
        task: Callable[[Variant], Record | Serve],
        tool: Backend | None,
        keep: Callable[[Turn, Run, dict[str, Any]], None],
    ) -> None:
        """`keep` gets each run with its metadata, once nothing is being measured: also if a later run fails."""
        done = []
        with Workers(self._workload, None, 1) as checker, Workers(self._workload, tool, self._expected) as workers:
            self._progress("compiling the kernels and checking that before and after agree")
            workers.wait_until_ready()
            check = checker.run(Job(self._workload, self._shape, Check(self.variants, timed=bool(tool))))
            if not check.cards:
                logger.warning("NVML and amd-smi cannot read the card, so throttled or shared runs go unnoticed")
            try:
                for turn, run in self._take_turns(workers, task, _free_devices(check.reply["twin_cards"])):
                    done.append((turn, run))
            finally:
                for turn, run in done:
                    facts = {
                        "workload": {"name": self._workload, **asdict(self._shape)},
                        "fusions": self.variants[turn.variant].fusions,
                        "cards": run.cards,
                    }
                    keep(turn, run, run.reply["machine"] | facts | check.reply["variants"][turn.variant])

    def _take_turns(
        self, workers: Workers, task: Callable[[Variant], Record | Serve], devices: list[int]
    ) -> Iterator[tuple[Turn, Run]]:
        devices = devices[: self._repeats]
        turns = interleave(len(self.variants), self._repeats, len(devices))
        for number, turn in enumerate(turns, 1):
            device = devices[turn.card]
            place = f" on GPU {device}" * (len(devices) > 1)
            self._progress(f"run {number} of {len(turns)}: {self.names[turn.variant]}{place}")
            yield turn, workers.run(Job(self._workload, self._shape, task(self.variants[turn.variant]), device))


def _free_devices(twins: list[tuple[int, str]]) -> list[int]:
    """The devices that nobody else is using, or else the first."""
    taken = cards_in_use()
    return [device for device, card in twins if card not in taken] or [0]
