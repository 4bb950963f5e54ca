"""Review a fusion of your own, on a GPU: python review_your_fusion.py NEW_FOLDER"""

import sys
from pathlib import Path

import torch

from profile_run.analysis import render
from profile_run.kernels.stage import stage
from profile_run.profiler.backends import recording
from profile_run.profiler.capture import capture
from profile_run.profiler.review import write_review

NORMS = {
    "before": lambda x: x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-6),
    "after": lambda x: torch.nn.functional.rms_norm(x, x.shape[-1:], eps=1e-6),
}


def run(side: str) -> None:
    norm, x = stage("norm")(NORMS[side]), torch.randn(8192, 4096, device="cuda")
    norm(x)  # warm up
    with recording():
        for _ in range(20):
            with stage("prefill"):
                norm(x)


if sys.argv[1] in NORMS:
    run(sys.argv[1])
else:
    folder = Path(sys.argv[1])
    before, after = (capture([sys.executable, __file__, side], folder / side, marked=True).traces for side in NORMS)
    print(render(write_review(before, after, folder), "table"))
