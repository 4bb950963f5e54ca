"""MiniMax-M3 sparse attention."""

from profile_run.kernels.m3.batch import Batch, make_batch
from profile_run.kernels.m3.k2q import K2Q, build_k2q
from profile_run.kernels.m3.planning import Plan, hand_off, plan_blocks
from profile_run.kernels.m3.scores import block_scores
from profile_run.kernels.m3.selector import select_blocks

__all__ = ["K2Q", "Batch", "Plan", "block_scores", "build_k2q", "hand_off", "make_batch", "plan_blocks", "select_blocks"]
