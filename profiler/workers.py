"""Fresh worker processes that take turns on the GPU.

Measuring is a small part of a worker's life. So workers come in waves, which import, build the workload and warm up
side by side. Then each measures while all the others are blocked, and at the end they write their traces side by side.
"""

import logging
import os
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from profile_run.analysis.errors import InputError

from .backends import Backend
from .job import Job
from .pace import LONGEST_REST_S
from .turns import NoRoomError
from .watch import watch_cards
from .worker_process import WorkerProcess

LARGEST_WAVE = 24
HOST_BYTES_PER_WORKER = 2**32  # a generous allowance for PyTorch, the GPU libraries and the capture tool
# -P keeps the working directory off the import path, where a user's `profiler.py` or `torch/` could shadow ours.
WORKER_COMMAND = [sys.executable, "-P", "-m", "profile_run.profiler.worker"]

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """A finished turn. Its traces last as long as the `Workers`."""

    reply: dict[str, Any]
    cards: list[dict[str, Any]]
    traces: list[Path]


class Workers:
    """A context in which about `expected` jobs are run, each in a process of its own, under `tool` if there is one.

    `module` is the workload's, which the processes import while they wait for their jobs.
    """

    def __init__(self, module: str, tool: Backend | None, expected: int) -> None:
        self._module, self._tool, self._expected = module, tool, expected
        self._waiting: deque[WorkerProcess] = deque()
        self._wave_size = _wave_size()

    def __enter__(self) -> Self:
        with ExitStack() as self._cleanup:
            self._scratch = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="profile-run-")))
            self._threads = self._cleanup.enter_context(ThreadPoolExecutor(2 * self._wave_size))
            self._start_workers(self._expected)
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def wait_until_quiet(self) -> None:
        """Imports would slow the host of whatever is being measured."""
        for worker in self._waiting:
            worker.wait_until_started()

    def run(
        self, jobs: Sequence[Job], room: int, announce: Callable[[int], None], keep: Callable[[int, Run], None]
    ) -> None:
        """Measure the jobs in order, with at most `room` workers on a card at once.

        `announce` gets a job's number before its turn. `keep` gets each run while nothing is being measured, and also
        if a later one fails.
        """
        done = 0
        while done < len(jobs):
            numbers = range(done, done + _fitting(jobs[done : done + self._wave_size], room))
            self._start_workers(len(jobs) - done)
            wave = {number: self._waiting.popleft() for number in numbers}
            try:
                _prepare(wave, jobs)
            except NoRoomError:
                if (room := min(room, len(wave)) // 2) == 0:
                    raise
                logger.warning("the card has no room for %d processes at once; going on with fewer", len(wave))
                continue
            self._measure(wave, jobs, announce, keep)
            done = numbers.stop

    def _measure(
        self,
        wave: dict[int, WorkerProcess],
        jobs: Sequence[Job],
        announce: Callable[[int], None],
        keep: Callable[[int, Run], None],
    ) -> None:
        on_card = Counter(jobs[number].device for number in wave)
        replies: dict[int, dict[str, Any]] = {}
        self.wait_until_quiet()
        time.sleep(LONGEST_REST_S)  # the warm-ups took the card to its power cap
        with ExitStack() as afterwards, watch_cards() as watch:

            @afterwards.callback
            def keep_runs() -> None:
                for number, reply in replies.items():
                    card, start, end = reply.pop("measured")
                    cards = watch.of_worker(card, start, end, ours=on_card[jobs[number].device])
                    keep(number, Run(reply, cards, wave[number].traces.result()))

            for worker in wave.values():
                afterwards.callback(worker.dismiss)
            for number, worker in wave.items():
                announce(number)
                worker.order(True)
                replies[number] = worker.answer()
            self._start_workers(len(jobs) - max(wave) - 1)

    def _start_workers(self, wanted: int) -> None:
        while len(self._waiting) < min(wanted, self._wave_size):
            folder = Path(tempfile.mkdtemp(dir=self._scratch))
            command = [*WORKER_COMMAND, str(folder), self._module]
            self._waiting.append(WorkerProcess(command, folder, self._tool, self._threads))
            self._cleanup.callback(self._waiting[-1].dismiss)


def _wave_size() -> int:
    host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):  # a container's, in either version of cgroups
        with suppress(OSError, ValueError):
            host_bytes = min(host_bytes, int(Path("/sys/fs/cgroup", limit).read_bytes()))
    return min(max(host_bytes // HOST_BYTES_PER_WORKER, 1), LARGEST_WAVE)


def _fitting(jobs: Sequence[Job], room: int) -> int:
    """How many of the first jobs can be on their cards at once."""
    on_card: Counter[int] = Counter()
    for count, job in enumerate(jobs):
        on_card[job.device] += 1
        if on_card[job.device] > room:
            return count
    return len(jobs)


def _prepare(wave: dict[int, WorkerProcess], jobs: Sequence[Job]) -> None:
    """If one fails, all have left their cards by the time that its error is raised."""
    try:
        for number, worker in wave.items():
            worker.wait_until_started()
            worker.order(jobs[number])
        for worker in wave.values():
            worker.answer()
    except InputError:
        for worker in wave.values():
            worker.dismiss()
        for worker in wave.values():
            worker.traces.exception()
        raise
