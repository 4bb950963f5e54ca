"""The runner's side of `turns.take_turn`: one worker process, from its start to its traces."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from profile_run.analysis.errors import InputError

from .backends import Backend, CaptureError
from .capture import capture
from .channel import REPLIES, Channel
from .turns import NoRoomError


class WorkerProcess:
    """One of `threads` runs the command, under `tool` if there is one; `traces` is done once the process is gone."""

    def __init__(self, command: list[str], folder: Path, tool: Backend | None, threads: ThreadPoolExecutor) -> None:
        self._channel = Channel.to_worker(folder)
        self._pid, self._busy = 0, False
        # Until the process has ended, so that one that is yet to open its end is not taken for one that has closed it.
        held_open = os.open(folder / REPLIES, os.O_RDWR)
        self.traces = threads.submit(_run_process, command, folder, tool)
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
