"""The process that runs one job on the GPU: `workers` starts it with a mailbox's folder and a workload's name."""

import importlib
import json
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from profile_run.analysis.errors import InputError
from profile_run.profiler.backends import recording
from profile_run.profiler.catalog import WORKLOADS
from profile_run.profiler.engine import Engine
from profile_run.profiler.gpu import card_address, describe_gpu, twin_cards
from profile_run.profiler.job import Check, Job, Mailbox, Record
from profile_run.profiler.measuring import check_variants, record_steps, warm_up
from profile_run.profiler.serving import serve

OUT_OF_MEMORY = "the workload does not fit in the GPU's memory; ask for fewer layers, tokens or requests"


@torch.inference_mode()
def do(job: Job) -> dict[str, Any]:
    if torch.cuda.is_available():
        torch.cuda.set_device(job.device)
    reply: dict[str, Any] = {"machine": describe_gpu()}

    @contextmanager
    def measuring() -> Iterator[None]:
        start = time.monotonic()
        yield
        reply["measured"] = card_address(job.device), start, time.monotonic()

    torch.manual_seed(0)
    module, task = importlib.import_module(WORKLOADS[job.workload].import_path), job.task
    if isinstance(task, Check):
        with measuring():
            reply["variants"] = check_variants(module.build(job.shape, "cuda"), task, job.shape.steps)
        reply["twin_cards"] = twin_cards()
    elif isinstance(task, Record):
        steps = module.build(job.shape, "cuda")
        warm_up(steps, task.variant.switches)
        with recording(), measuring():
            record_steps(steps, task.variant.switches, job.shape.steps)
    else:
        engine = Engine(module.stack(job.shape, "cuda"), task.variant.switches, task.pattern)
        with measuring():
            reply |= serve(task.pattern, engine.run)
        reply["counts"]["tokens_run"] = engine.tokens_run
    return reply


def main(mailbox: Mailbox, workload: str) -> None:
    importlib.import_module(WORKLOADS[workload].import_path)
    if (job := mailbox.wait_for_job()) is None:
        return
    try:
        reply = do(job)
    except InputError as error:
        reply = {"error": str(error)}
    except torch.OutOfMemoryError:
        reply = {"error": OUT_OF_MEMORY}
    mailbox.reply.write_text(json.dumps(reply), encoding="utf-8")


if __name__ == "__main__":
    main(Mailbox(Path(sys.argv[1])), sys.argv[2])
