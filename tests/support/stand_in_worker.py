"""A worker with no GPU, which follows the real protocol. It logs what it does to $TURN_LOG.

$ROOM is how many it says fit on a card, and $TRUE_ROOM how many do. $FAULT spoils a turn.
"""

import fcntl
import itertools
import json
import os
import sys
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from profile_run.profiler.job import Check, Serve
from profile_run.profiler.serving import serve
from profile_run.profiler.turns import NoRoomError, take_turn

LOG = Path(os.environ["TURN_LOG"])


def log(event, job):
    fusions = None if isinstance(job.task, Check) else job.task.variant.fusions
    with LOG.open("a") as file:
        print(json.dumps([event, fusions, job.device]), file=file)


def take_a_place(job):
    """Held until the process ends, as a card's memory is."""
    for place in range(int(os.environ.get("TRUE_ROOM", 99))):
        with suppress(BlockingIOError):
            file = os.open(LOG.with_name(f"place-{job.device}-{place}"), os.O_CREAT)
            return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    raise NoRoomError("the workload does not fit")


def measure(job):
    task, turn = job.task, LOG.read_text().count('"measure"')
    if os.environ.get("FAULT") == f"crash {turn}":
        sys.exit(7)
    if os.environ.get("FAULT") == f"interrupt {turn}":
        os.kill(os.getppid(), 2)
        time.sleep(600)
    log("measure", job)
    reply = {"machine": {"gpu": "Made-up GPU"}, "measured": [f"card {job.device}", 0, 1]}
    if isinstance(task, Check):
        parity = [{"against": [], "results": 1, "cosine": 0.99999, "relative_l2": 0.004}]
        reply["variants"] = [{"parity": parity, "untraced_ms": {"prefill": 6.0}} for _ in task.variants]
        reply["twin_cards"] = [(device, f"card {device}") for device in range(int(os.environ.get("CARDS", 1)))]
        reply |= {"room": int(os.environ.get("ROOM", 99)), "paces": {"prefill": [2, 0.0]}}
    elif isinstance(task, Serve):
        step_s = (0.008 if all(task.variant.switches.values()) else 0.01) + turn * 1e-6
        reply |= serve(task.pattern, lambda steps: itertools.accumulate(step_s for _ in steps))
    else:
        from made_up_runs import BEFORE, write_trace

        stages = BEFORE | {("o_proj",): [840 - 100 * len(task.variant.fusions) + turn / 8]}
        path = Path(os.environ["PROFILE_RUN_SCRATCH"], "made-up.pt.trace.json")
        write_trace(path, stages, layers=1, steps=task.paces["prefill"].steps)
    log("measured", job)
    return reply


@contextmanager
def prepare(job):
    take_a_place(job)
    log("prepared", job)
    yield partial(measure, job)
    log("leave", job)


take_turn(Path(sys.argv[1]), prepare)
