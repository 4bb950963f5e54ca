"""MiniMax-M3 sparse attention."""

from profile_run.kernels.m3.attention import sparse_attention
from profile_run.kernels.m3.batch import Batch, make_batch
from profile_run.kernels.m3.config import M3Config
from profile_run.kernels.m3.k2q import K2Q, build_k2q
from profile_run.kernels.m3.layer import Caches, M3SparseAttention
from profile_run.kernels.m3.planning import Plan, hand_off, plan_blocks, plan_from
from profile_run.kernels.m3.producer import produce, produce_index, produce_main, rope_table
from profile_run.kernels.m3.scores import block_scores
from profile_run.kernels.m3.selector import select_blocks

__all__ = [
    "K2Q",
    "Batch",
    "Caches",
    "M3Config",
    "M3SparseAttention",
    "Plan",
    "block_scores",
    "build_k2q",
    "hand_off",
    "make_batch",
    "plan_blocks",
    "plan_from",
    "produce",
    "produce_index",
    "produce_main",
    "rope_table",
    "select_blocks",
    "sparse_attention",
]
