"""A worker with no GPU, which follows the real protocol. It logs its turns to $TURN_LOG, and $FAULT spoils one."""

import json
import os
import sys
import time
from pathlib import Path

from profile_run.profiler.job import Check, Mailbox, Serve
from profile_run.profiler.serving import serve

mailbox = Mailbox(Path(sys.argv[1]))
if job := mailbox.wait_for_job():
    log, start, task = Path(os.environ["TURN_LOG"]), time.monotonic(), job.task
    turn = len(log.read_text().splitlines())
    reply = {"machine": {"gpu": "Made-up GPU"}, "measured": [f"card {job.device}", start, start + 1]}
    if os.environ.get("FAULT") == f"crash {turn}":
        sys.exit(7)
    if os.environ.get("FAULT") == f"interrupt {turn}":
        os.kill(os.getppid(), 2)
        time.sleep(60)
    if isinstance(task, Check):
        parity = [{"against": [], "results": 1, "cosine": 0.99999, "relative_l2": 0.004}]
        reply["variants"] = [{"parity": parity, "untraced_ms": {"prefill": 6.0}} for _ in task.variants]
        reply["twin_cards"] = [(device, f"card {device}") for device in range(int(os.environ.get("CARDS", 1)))]
    elif isinstance(task, Serve):
        now = [0.0]
        step_s = (0.008 if all(task.variant.switches.values()) else 0.01) + turn * 1e-6
        reply |= serve(task.pattern, lambda step: now.append(now[-1] + step_s), lambda: now[-1])
    else:
        from made_up_runs import BEFORE, write_trace

        stages = BEFORE | {("o_proj",): [840 - 100 * len(task.variant.fusions) + turn / 8]}
        write_trace(Path(os.environ["PROFILE_RUN_SCRATCH"], "made-up.pt.trace.json"), stages, layers=1)
    mailbox.reply.write_text(json.dumps(reply))
    time.sleep(0.03)  # as a process holds the GPU for a while after its reply
    fusions = None if isinstance(task, Check) else task.variant.fusions
    with log.open("a") as file:
        print(json.dumps([fusions, job.device, start, time.monotonic()]), file=file)
