"""Reviewing two commands of the user's, from repeated and interleaved captures."""

import logging
import tempfile
from collections.abc import Sequence
from pathlib import Path

from profile_run.analysis import Comparison, read_trace, save_run
from profile_run.analysis.conditions import SIDES

from .backends import CaptureError, Window, choose_backend
from .capture import capture, check_request
from .output import create_folder
from .review import write_review
from .schedule import DEFAULT_REPEATS, Progress, interleave, run_name
from .watch import watch_cards

logger = logging.getLogger(__name__)


def review_commands(
    before: list[str],
    after: list[str],
    directory: Path,
    *,
    repeats: int = DEFAULT_REPEATS,
    gpus: Sequence[str] = (),
    backend: str | None = None,
    marked: bool = False,
    delay_s: float | None = None,
    duration_s: float | None = None,
    progress: Progress = lambda message: None,
) -> Comparison:
    """Capture each command `repeats` times, and write the saved runs and the review to `directory`.

    Each of `gpus` is a value for CUDA_VISIBLE_DEVICES, and the commands cross over them. A run that fails or is
    interrupted ends the review, and is saved as far as it went, as `failed.db`.
    """
    commands = before, after
    for command in commands:
        check_request(command, Window(marked, delay_s, duration_s))
    turns = interleave(len(commands), repeats, len(gpus) or 1)
    tool = choose_backend(backend, marked=marked)
    create_folder(directory)

    paths: tuple[list[Path], list[Path]] = [], []
    for number, turn in enumerate(turns, 1):
        progress(f"run {number} of {len(turns)}: {SIDES[turn.variant]}")
        with tempfile.TemporaryDirectory(prefix="profile-run-") as scratch:
            with watch_cards() as watch:
                result = capture(
                    commands[turn.variant],
                    Path(scratch),
                    backend=tool,
                    marked=marked,
                    delay_s=delay_s,
                    duration_s=duration_s,
                    variables={"CUDA_VISIBLE_DEVICES": gpus[turn.card]} if gpus else {},
                )
            path = directory / f"{'failed' if result.returncode else run_name(SIDES[turn.variant], turn.repeat)}.db"
            save_run(read_trace(*result.traces), path, {"backend": tool.name, "cards": watch.of_program()})
        if result.interrupted:
            logger.warning("the runs so far are kept in %s", directory)
            raise KeyboardInterrupt
        if result.returncode:
            raise CaptureError(f"{SIDES[turn.variant]}: {result.warnings[0]}: {path}")
        paths[turn.variant].append(path)
    progress("writing the review")
    return write_review(*paths, directory)
