"""A worker's side of taking turns. It does nothing between an answer and the next order, so it disturbs nobody."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from profile_run.analysis.errors import InputError

from .channel import Channel
from .job import Job

Measure = Callable[[], dict[str, Any]]


class NoRoomError(InputError):
    """The card could not take the job, perhaps because other workers are on it."""


def take_turn(folder: Path, prepare: Callable[[Job], AbstractContextManager[Measure]]) -> None:
    """Prepare a job, measure it and clean up, each when the runner says so. It may hang up at any point."""
    runner = Channel.to_runner(folder)
    runner.send({"pid": os.getpid()})
    if (job := runner.receive(Job)) is None:
        return
    try:
        with prepare(job) as measure:
            runner.send({})
            if runner.receive():
                runner.send(measure())
                runner.receive()
    except InputError as error:
        runner.send({"error": str(error), "no_room": isinstance(error, NoRoomError)})
