"""Running any program under a capture tool."""

import logging
import math
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from profile_run.analysis.errors import InputError

from .backends import Backend, CaptureError, Window, choose_backend, marking_environment
from .output import create_folder

_STDERR = 2
_KILLED = 128  # shells and nsys report death by a signal as this plus the signal's number

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Capture:
    """What a capture left. `returncode` is the program's exit status as a shell shows it, and 130 after Ctrl-C."""

    backend: str
    traces: list[Path]
    returncode: int
    interrupted: bool
    warnings: list[str]


def capture(
    command: list[str],
    directory: Path,
    *,
    backend: Backend | str | None = None,
    marked: bool = False,
    delay_s: float | None = None,
    duration_s: float | None = None,
    variables: Mapping[str, str] | None = None,
    quiet: bool = False,
) -> Capture:
    """Run `command` and leave its traces in `directory`, which must be new or empty.

    With `marked`, only the body of the program's `recording()` is recorded. Otherwise `delay_s` skips the start of
    the run and `duration_s` limits what follows. The program's output goes to standard error. After Ctrl-C or a
    crash, what was recorded is returned with a warning; `CaptureError` means that there is no trace. `variables`
    are added to the program's environment, and `quiet` drops its standard output and the tool's.
    """
    window = Window(marked, delay_s, duration_s)
    check_request(command, window)
    tool = backend if isinstance(backend, Backend) else choose_backend(backend, marked=marked)
    create_folder(directory)

    # Raw recordings hold environment variables, so they stay in a folder that only this user can read.
    scratch = Path(tempfile.mkdtemp(prefix="profile-run-"))
    try:
        environment = {**os.environ, **(variables or {}), **(marking_environment(tool, scratch) if marked else {})}
        returncode, interrupted = _run(
            tool.wrap(command, scratch, window), environment, quiet, lambda: tool.stop(scratch)
        )
    except OSError as error:
        shutil.rmtree(scratch)
        raise CaptureError(f"{command[0]}: cannot be started under {tool.name}: {error.strerror}") from error
    try:
        traces = tool.collect(scratch, directory)
    except (InputError, OSError, KeyboardInterrupt) as error:
        raise CaptureError(
            f"{str(error) or 'interrupted'}; the raw recording, environment variables included, is kept in {scratch}"
        ) from error
    shutil.rmtree(scratch)

    if duration_s and returncode == _KILLED + signal.SIGTERM:
        returncode = 0  # how the tool ends a program whose time is up
    ending = _describe_ending(command[0], returncode, interrupted)
    if not traces:
        raise CaptureError(f"{tool.name} recorded nothing: {ending or _why_nothing(window)}")
    warnings = [f"{ending}; what was recorded until then is kept, and may lack its last moments"] if ending else []
    if returncode > _KILLED and not interrupted and tool.lost_in_a_crash:
        warnings.append(tool.lost_in_a_crash)
    return Capture(tool.name, traces, returncode, interrupted, warnings)


def check_request(command: list[str], window: Window) -> None:
    if not command:
        raise CaptureError("there is no command to capture")
    if shutil.which(command[0]) is None:
        raise CaptureError(f"{command[0]}: no such program, or it is not executable")
    if window.marked and (window.delay_s or window.duration_s):
        raise CaptureError("a marked capture records what the program marks, so it takes no delay or duration")
    if window.delay_s is not None and not 0 <= window.delay_s < math.inf:
        raise CaptureError(f"the delay must be 0 or more seconds, not {window.delay_s}")
    if window.duration_s is not None and not 0 < window.duration_s < math.inf:
        raise CaptureError(f"the duration must be more than 0 seconds, not {window.duration_s}")


def _run(
    command: list[str], environment: dict[str, str], quiet: bool, stop_recording: Callable[[], None]
) -> tuple[int, bool]:
    """Wait for the command through Ctrl-C, which it needs time to answer. Returns its status and whether one came."""
    # In a session of its own the tool gets each interrupt once, from here, whether a terminal or a notebook sent it.
    process = subprocess.Popen(
        command, env=environment, stdout=subprocess.DEVNULL if quiet else _STDERR, start_new_session=True
    )
    interrupts = 0
    while process.returncode is None:
        try:
            if interrupts == 1:
                logger.warning("saving the trace and stopping the program; another Ctrl-C may lose the trace")
                stop_recording()
            if interrupts:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, {1: signal.SIGINT, 2: signal.SIGTERM}.get(interrupts, signal.SIGKILL))
            process.wait()
        except KeyboardInterrupt:
            interrupts += 1
    if interrupts:
        return _KILLED + signal.SIGINT, True
    return (process.returncode if process.returncode >= 0 else _KILLED - process.returncode), False


def _describe_ending(program: str, returncode: int, interrupted: bool) -> str | None:
    if interrupted:
        return f"{program} was interrupted"
    if returncode - _KILLED in set(signal.Signals):
        return f"{program} was killed by {signal.Signals(returncode - _KILLED).name}"
    return f"{program} exited with status {returncode}" if returncode else None


def _why_nothing(window: Window) -> str:
    if window.marked:
        return "the program never entered recording()"
    if window.delay_s:
        return f"the program did no GPU work after the delay of {window.delay_s:g} s"
    return "the program did no GPU work"
