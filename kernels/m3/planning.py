"""Sparse planning: from index queries to the blocks that each query attends to, and the inverse index."""

from typing import NamedTuple

import torch

from profile_run.kernels.m3.batch import Batch
from profile_run.kernels.m3.k2q import K2Q, build_k2q
from profile_run.kernels.m3.scores import block_scores
from profile_run.kernels.m3.selector import select_blocks
from profile_run.kernels.stage import stage


class Plan(NamedTuple):
    selected: torch.Tensor  # [tokens, heads, 16]
    k2q: K2Q | None  # decode never builds one


@stage("k2q_handoff")
def hand_off(selected: torch.Tensor) -> torch.Tensor:
    """The selection as contiguous `[heads, tokens, 16]`: the same storage if it is head-major, else a copy."""
    return selected.permute(1, 0, 2).contiguous()


@stage("sparse_planning")
def plan_blocks(
    index_q: torch.Tensor,
    index_cache: torch.Tensor,
    batch: Batch,
    *,
    init_blocks: int = 0,
    local_blocks: int = 1,
    specialised_selector: bool = True,
    zero_copy: bool = True,
) -> Plan:
    """Score, select and invert. The two switches change the time taken and the strides, never the values.

    Scores that cannot change the selection are not computed: those of a forced own block, and those of a query
    with at most 16 blocks. With `zero_copy`, a pure prefill's selection is head-major; mixed and decode
    batches stay query-major.
    """
    scores = block_scores(
        index_q,
        index_cache,
        batch.block_table,
        batch.cu_seqlens_q,
        batch.seq_lens,
        num_blocks=batch.max_blocks,
        own_block=local_blocks == 0,
        short_rows=False,
    )
    selected = select_blocks(
        scores,
        batch.n_valid,
        init_blocks=init_blocks,
        local_blocks=local_blocks,
        short_rows=False,
        head_major=zero_copy and batch.phase == "prefill",
        specialised=specialised_selector,
    )
    return plan_from(selected, batch)


def plan_from(selected: torch.Tensor, batch: Batch) -> Plan:
    """The plan for a selection made elsewhere, in any layout."""
    if batch.phase == "decode":
        return Plan(selected, None)
    k2q = build_k2q(
        hand_off(selected),
        batch.cu_seqlens_q,
        batch.cu_seqlens_k,
        num_rows=batch.total_blocks,
        max_blocks=batch.max_blocks,
    )
    return Plan(selected, k2q)
