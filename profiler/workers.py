"""Fresh worker processes that take turns on the GPU.

Measuring is a small part of a worker's life. So workers come in waves, which import, build the workload and warm up
side by side. Then each measures while all the others are blocked, and at the end they write their traces side by side.
"""

import logging
import os
import signal
import subprocess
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

from .backends import Backend, CaptureError
from .capture import capture
from .channel import REPLIES, Channel
from .job import Job
from .pace import LONGEST_REST_S
from .turns import NoRoomError
from .watch import watch_cards

LARGEST_WAVE = 24
HOST_BYTES_PER_WORKER = 2**32  # about twice what one holds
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
        self._waiting: deque[_Worker] = deque()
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
        wave: dict[int, "_Worker"],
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
            self._waiting.append(_Worker(folder, self._module, self._tool, self._threads))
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


def _prepare(wave: dict[int, "_Worker"], jobs: Sequence[Job]) -> None:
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


class _Worker:
    """The runner's side of `turns.take_turn`."""

    def __init__(self, folder: Path, module: str, tool: Backend | None, threads: ThreadPoolExecutor) -> None:
        self._channel = Channel.to_worker(folder)
        self._pid, self._busy = 0, False
        # Until the process has ended, so that one that is yet to open its end is not taken for one that has closed it.
        held_open = os.open(folder / REPLIES, os.O_RDWR)
        self.traces = threads.submit(_run_process, [*WORKER_COMMAND, str(folder), module], folder, tool)
        self.traces.add_done_callback(lambda _: os.close(held_open))

    def wait_until_started(self) -> None:
        self._pid = self._pid or self.answer()["pid"]

    def order(self, message: object) -> None:
        self._busy = True
        self._channel.send(message)

    def answer(self) -> dict[str, Any]:
        reply = self._channel.receive()
        self._busy = False
        if reply is None:
            self.traces.result()
            raise CaptureError("the workload ended without a result; its own messages are above")
        if "error" in reply:
            raise (NoRoomError if reply["no_room"] else InputError)(reply["error"])
        return reply

    def dismiss(self) -> None:
        """A worker that is waiting leaves by itself; one in the middle of an order is ended."""
        self._channel.close()
        if self._busy and not self.traces.done():
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGTERM)
        self._busy = False


def _run_process(command: list[str], folder: Path, tool: Backend | None) -> list[Path]:
    if tool is None:
        status = subprocess.run(command, stdout=subprocess.DEVNULL, start_new_session=True).returncode
        traces = []
    else:
        result = capture(command, folder / "traces", backend=tool, marked=True, quiet=True)
        status, traces = result.returncode, result.traces
    if status:
        raise CaptureError(f"the workload stopped with status {status}; its own messages are above")
    return traces
