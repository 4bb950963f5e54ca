"""Launch the kernels that serve one checked attention call."""

from typing import NamedTuple

import torch

from profile_run.kernels.attention.decode_hopper import paged_attention_decode
from profile_run.kernels.attention.merge import allocate_partials, merge_partials
from profile_run.kernels.attention.paging import Pages, Queries
from profile_run.kernels.attention.portable import Biases, paged_attention
from profile_run.kernels.attention.prefill_hopper import paged_attention_prefill
from profile_run.kernels.attention.softmax import Destination
from profile_run.kernels.attention.tiles import Job, Tiles, choose_heads_per_program, choose_splits, choose_tiles
from profile_run.kernels.checks import is_aligned
from profile_run.kernels.constants import FP8
from profile_run.kernels.operator import launch, target_card
from profile_run.kernels.ragged import cdiv, count_tiles, next_power_of_2

_MAX_DECODE_ROWS = 32  # a request with more (token, head) pairs to a KV head is worth a prefill tile


class Call(NamedTuple):
    queries: Queries
    keys: Pages
    values: Pages
    to: Destination
    block_table: torch.Tensor
    seq_lens: torch.Tensor
    window: int = 0  # keys that a query sees, its own included; 0 for all
    causal: bool = True
    biases: Biases | None = None
    unmasked_tiles: bool = True


def suits_gluon(call: Call) -> bool:
    """The Hopper kernels copy 16 aligned bytes at a time, and find keys and values at the same offsets."""
    keys, values = call.keys, call.values
    _, page_size, _, head_dim = keys.data.shape
    return (
        call.biases is None
        and head_dim in (64, 128, 256)
        and page_size % 8 == 0
        and keys[1:] == values[1:]
        and keys.stride_channel == 1
        and is_aligned(keys.data, outer_axes=3)
        and is_aligned(values.data, outer_axes=3)
    )


def attend(call: Call, max_queries: int, max_keys: int, *, fp8_config: bool, single_launch: bool) -> None:
    num_tokens, num_heads, head_dim = call.queries.q.shape
    num_requests, num_kv_heads = call.block_table.shape[0], call.keys.data.shape[2]
    group = num_heads // num_kv_heads
    card = target_card()
    gluon = card.gluon and suits_gluon(call)
    whole_prompt = num_requests == 1 and max_keys <= num_tokens and call.causal and not call.window
    prompt_tokens = num_tokens if whole_prompt else 0
    if call.window:
        max_keys = min(max_keys, call.window + max_queries)

    if gluon:
        # The requests of one token have a kernel of their own, also in a mixed batch.
        prefills, decodes = max_queries > 1, max_queries == 1 or num_tokens < num_requests * max_queries
    else:
        prefills = max_queries * group > _MAX_DECODE_ROWS
        decodes = not prefills
    # Decode goes second, because the prefill kernel's merge writes to every token.
    jobs: dict[Job, bool] = {"prefill": prefills, "decode": decodes}
    for job, wanted in jobs.items():
        if not wanted and max_queries == 1:
            continue
        if gluon and job == "decode":
            tiles = choose_tiles(card, job, head_dim, fp8=call.keys.data.dtype == FP8, gluon=True)
            programs = num_requests * cdiv(group, tiles.rows)
        else:
            tiles = choose_tiles(card, job, head_dim, fp8=fp8_config and call.queries.q.dtype == FP8, gluon=gluon)
            programs = max(cdiv(num_tokens * group, tiles.rows), 1 if gluon and decodes else num_requests)
        splits = choose_splits(card, tiles, programs * num_kv_heads, max_keys, single_launch=single_launch)
        launch_tiles(call, tiles, splits if wanted else 0, prompt_tokens=prompt_tokens, min_tokens=2 if decodes else 1)


def launch_tiles(
    call: Call,
    tiles: Tiles,
    num_splits: int,
    *,
    prompt_tokens: int,
    min_tokens: int = 1,
    selection: tuple | None = None,
) -> None:
    """One kernel and the merge of its splits; no splits only compiles.

    `prompt_tokens` is 0 unless the work is one whole prompt. The other options are `paged_attention_prefill`'s.
    """
    num_tokens, num_heads, head_dim = call.queries.q.shape
    _, page_size, num_kv_heads, _ = call.keys.data.shape
    num_requests = call.block_table.shape[0]
    group = num_heads // num_kv_heads
    by_request = tiles.kernel == "decode"
    partials = allocate_partials(call.to.out, num_requests if by_request else num_tokens, num_splits)

    tensors = (call.queries, call.keys, call.values, call.to, partials, call.block_table, call.seq_lens)
    shape = (num_splits, call.block_table.stride(0), num_kv_heads, group, head_dim, page_size, call.window)
    if by_request:
        grid = (num_requests * num_kv_heads * cdiv(group, tiles.rows), num_splits)
        ring = (tiles.keys // tiles.warps, tiles.stages)
        launch(paged_attention_decode, grid, *tensors, *shape, *ring, num_warps=tiles.warps)
    else:
        grid = (count_tiles(num_tokens * group, num_requests, tiles.rows) * num_kv_heads, num_splits)
        arguments = (*tensors, num_requests, *shape, call.causal, call.unmasked_tiles, tiles.rows, tiles.keys)
        if tiles.kernel == "prefill":
            registers = 512 // (tiles.rows // 64 + 1) // 8 * 8  # the warpgroups then trade them among themselves
            ring = (tiles.stages, call.keys.stride_token)
            heads = choose_heads_per_program(target_card(), tiles, prompt_tokens * group, num_kv_heads)
            grid = (grid[0] // heads, num_splits)
            launch(paged_attention_prefill, grid, *arguments, *ring, min_tokens, heads, selection, maxnreg=registers)
        else:
            options = {"num_warps": tiles.warps, "num_stages": tiles.stages}
            if tiles.waves_per_eu is not None:
                options["waves_per_eu"] = tiles.waves_per_eu
            channels = max(next_power_of_2(head_dim), 32)
            launch(paged_attention, grid, *arguments, channels, call.biases, call.biases is not None, **options)
    if selection is None:
        merge_partials(partials, call.to, cu_seqlens_q=call.queries.cu_seqlens, by_request=by_request)
