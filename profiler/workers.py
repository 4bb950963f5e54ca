"""Fresh worker processes that take turns on the GPU.

Most of a short run is spent importing PyTorch and exporting the trace. So workers start in waves and import side by
side; each then waits, without touching the GPU, until the one before it has exited.
"""

import fcntl
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import msgspec

from profile_run.analysis.errors import InputError

from .backends import Backend, CaptureError
from .capture import capture
from .job import Job, Mailbox
from .watch import watch_cards

WAVE = 12  # a waiting worker holds most of a gigabyte of host memory
# -P keeps the working directory off the import path, where a user's `profiler.py` or `torch/` could shadow ours.
WORKER_COMMAND = [sys.executable, "-P", "-m", "profile_run.profiler.worker"]


@dataclass(frozen=True)
class Run:
    """A finished turn. Its traces may still be being exported, and last as long as the `Workers`."""

    reply: dict[str, Any]
    cards: list[dict[str, Any]]
    traces: Future[list[Path]]


class Workers:
    """A context in which about `expected` jobs are run, each in a process of its own, under `tool` if there is one."""

    def __init__(self, workload: str, tool: Backend | None, expected: int) -> None:
        self._workload, self._tool, self._expected = workload, tool, expected
        self._waiting: deque[_Worker] = deque()

    def __enter__(self) -> Self:
        self._cleanup = ExitStack()
        self._scratch = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="profile-run-")))
        try:
            self._start_wave()
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        self._cleanup.close()

    def wait_until_ready(self) -> None:
        """Imports would slow the host of whatever is being measured."""
        for worker in self._waiting:
            worker.wait_until_ready()

    def run(self, job: Job) -> Run:
        if not self._waiting:
            self._start_wave()
        self.wait_until_ready()
        return self._waiting.popleft().run(job)

    def _start_wave(self) -> None:
        count = min(max(self._expected, 1), WAVE)
        self._expected -= count
        threads = self._cleanup.enter_context(ThreadPoolExecutor(count))
        for _ in range(count):
            self._waiting.append(
                _Worker(Path(tempfile.mkdtemp(dir=self._scratch)), self._workload, self._tool, threads)
            )
            self._cleanup.callback(self._waiting[-1].dismiss)


class _Worker:
    def __init__(self, folder: Path, workload: str, tool: Backend | None, threads: ThreadPoolExecutor) -> None:
        self._mailbox = Mailbox(folder)
        self._mailbox.alive.touch()
        self._gate = self._mailbox.gate.open("wb")
        fcntl.flock(self._gate, fcntl.LOCK_EX)
        self._traces = threads.submit(self._live, [*WORKER_COMMAND, str(folder), workload], tool)

    def _live(self, command: list[str], tool: Backend | None) -> list[Path]:
        if tool is None:
            status = subprocess.run(command, stdout=subprocess.DEVNULL, start_new_session=True).returncode
            traces = []
        else:
            result = capture(command, self._mailbox.folder / "traces", backend=tool, marked=True, quiet=True)
            status, traces = result.returncode, result.traces
        if status:
            raise CaptureError(f"the workload stopped with status {status}; its own messages are above")
        return traces

    def wait_until_ready(self) -> None:
        while not (self._mailbox.alive.stat().st_size or self._traces.done()):
            time.sleep(0.02)

    def run(self, job: Job) -> Run:
        self._mailbox.job.write_bytes(msgspec.json.encode(job))
        with watch_cards() as watch, self._mailbox.alive.open("rb") as alive:
            self._gate.close()
            fcntl.flock(alive, fcntl.LOCK_EX)
        if not self._mailbox.reply.exists():
            self._traces.result()
            raise CaptureError("the workload ended without a result; its own messages are above")
        reply = json.loads(self._mailbox.reply.read_bytes())
        if "error" in reply:
            raise InputError(reply["error"])
        return Run(reply, watch.of_worker(*reply.pop("measured")), self._traces)

    def dismiss(self) -> None:
        """A worker that has no job leaves by itself; one in the middle of its job is ended."""
        self._gate.close()
        if self._mailbox.job.exists():
            with self._mailbox.alive.open("rb") as alive, suppress(ProcessLookupError):
                try:
                    fcntl.flock(alive, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    os.kill(int(alive.read()), signal.SIGTERM)
