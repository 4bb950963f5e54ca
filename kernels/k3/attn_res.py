"""K3's attention residual: each token takes a softmax mix of its snapshots and its running sum.

    score_n = <c_n, key_weight * query> / sqrt(mean(c_n^2) + eps)        mix = sum_n softmax(score)_n c_n

The addition before the mix and the RMSNorm after it come along. With many tokens, a running softmax reads each
candidate once, and a program streams the rows of all its tokens through one loop, so that the next token's are already
on their way. With a multiprocessor for each token that loop is all latency, so a second kernel takes the rows at once.
"""

import torch
import triton
import triton.language as tl
from torch.nn import functional
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from profile_run.kernels.checks import BF16, check_range, check_tensor
from profile_run.kernels.operator import launch, operator, target_card, tracing
from profile_run.kernels.pointers import either
from profile_run.kernels.ragged import next_power_of_2
from profile_run.kernels.stage import stage

MAX_WIDTH = 16384
_MAX_TILE = 8 * 8192  # elements that a program's registers hold


@triton.jit(do_not_specialize=["num_tokens", "num_snapshots"])
def k3_attention_residual(
    running_ptr,
    snapshots_ptr,
    key_weight_ptr,
    query_ptr,
    update_ptr,
    norm_weight_ptr,
    out_ptr,
    eps,
    num_tokens,
    num_snapshots,
    stride_snapshot,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    channel = tl.arange(0, BLOCK)
    live = channel < WIDTH
    query = tl.load(query_ptr + channel, mask=live, other=0.0).to(tl.float32)
    query *= tl.load(key_weight_ptr + channel, mask=live, other=0.0).to(tl.float32)
    # A token's rows are its update (-1), its running sum (0) and its snapshots (from 1).
    FIRST: tl.constexpr = 0 if update_ptr is None else -1
    rows_per_token = num_snapshots + 1 - FIRST
    mix, best, total = tl.zeros_like(query), -float("inf"), 0.0
    for step in tl.range(tl.cdiv(num_tokens - tl.program_id(0), tl.num_programs(0)) * rows_per_token, num_stages=4):
        start = (tl.program_id(0) + step // rows_per_token * tl.num_programs(0)).to(tl.int64) * WIDTH
        row = step % rows_per_token + FIRST
        snapshot = snapshots_ptr + (row - 1).to(tl.int64) * stride_snapshot
        source = either(row > 0, snapshot, running_ptr)
        if update_ptr is not None:
            source = either(row < 0, update_ptr, source)
        candidate = tl.load(source + start + channel, mask=live, other=0.0).to(tl.float32)
        if row < 0:
            mix = candidate
        else:
            if row == 0:
                if update_ptr is not None:
                    candidate = (candidate + mix).to(tl.bfloat16).to(tl.float32)
                mix, best, total = candidate, -float("inf"), 0.0
            product, squares = tl.split(tl.sum(tl.join(candidate * query, candidate * candidate), 0))
            if update_ptr is not None and row == 0:
                tl.store(running_ptr + start + channel, candidate, mask=live)
            score = product * tl.rsqrt(squares / WIDTH + eps)
            new_best = tl.maximum(best, score)
            kept, added = tl.exp(best - new_best), tl.exp(score - new_best)
            mix, total, best = mix * kept + candidate * added, total * kept + added, new_best
        if row == num_snapshots:
            scale = 1.0 / total
            if norm_weight_ptr is not None:
                weight = tl.load(norm_weight_ptr + channel, mask=live, other=0.0)
                scale *= tl.rsqrt(tl.sum(mix * mix) * (scale * scale / WIDTH) + eps)
                mix *= weight.to(tl.float32)
            tl.store(out_ptr + start + channel, mix * scale, mask=live)


@triton.jit
def _scores(candidates, query, eps, WIDTH: tl.constexpr):
    product, squares = tl.split(tl.sum(tl.join(candidates * query, candidates * candidates), 1, keep_dims=True))
    return product * tl.rsqrt(squares / WIDTH + eps)


@triton.jit(do_not_specialize=["num_snapshots"])
def k3_attention_residual_few(
    running_ptr,
    snapshots_ptr,
    key_weight_ptr,
    query_ptr,
    update_ptr,
    norm_weight_ptr,
    out_ptr,
    eps,
    num_snapshots,
    stride_snapshot,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    EARLY: tl.constexpr,
):
    if EARLY:  # it may start while the kernel before it drains, and lets the next do likewise
        gdc_wait()
        gdc_launch_dependents()
    row, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    live, place = channel < WIDTH, tl.program_id(0) * WIDTH + channel
    running = tl.load(running_ptr + place, mask=live, other=0.0).to(tl.float32)
    if update_ptr is not None:
        running = (running + tl.load(update_ptr + place, mask=live, other=0.0)).to(tl.bfloat16).to(tl.float32)
    query = tl.load(query_ptr + channel, mask=live, other=0.0).to(tl.float32)
    query *= tl.load(key_weight_ptr + channel, mask=live, other=0.0).to(tl.float32)
    snapshots_ptr += row.to(tl.int64) * stride_snapshot + place
    stored = live & (row < num_snapshots)
    snapshots = tl.load(snapshots_ptr, mask=stored, other=0.0)
    if norm_weight_ptr is not None:
        weight = tl.load(norm_weight_ptr + channel, mask=live, other=0.0)
    own = _scores(running, query, eps, WIDTH)
    if update_ptr is not None:
        tl.store(running_ptr + place, running, mask=live)
    scores = tl.where(row < num_snapshots, _scores(snapshots.to(tl.float32), query, eps, WIDTH), -float("inf"))
    best = tl.maximum(tl.max(scores, 0, keep_dims=True), own)
    shares, own = tl.exp(scores - best), tl.exp(own - best)
    if ROWS > 2:  # from the L1 cache; the compiler would otherwise keep them as float32, and spill
        snapshots = tl.load(snapshots_ptr, mask=stored, other=0.0, eviction_policy="evict_first")
    mix = tl.sum(snapshots.to(tl.float32) * shares, 0, keep_dims=True) + running * own
    scale = 1.0 / (tl.sum(shares, 0, keep_dims=True) + own)
    if norm_weight_ptr is not None:
        scale *= tl.rsqrt(tl.sum(mix * mix, 1, keep_dims=True) * (scale * scale / WIDTH) + eps)
        mix *= weight.to(tl.float32)
    tl.store(out_ptr + place, mix * scale, mask=live)


@operator("attn_res", writes=("running",))
def attention_residual(
    running: torch.Tensor,
    snapshots: torch.Tensor,
    key_weight: torch.Tensor,
    query: torch.Tensor,
    eps: float,
    *,
    update: torch.Tensor | None = None,
    norm_weight: torch.Tensor | None = None,
) -> torch.Tensor:
    """Mix `running[tokens, width]` with `snapshots[n, tokens, width]`, where `n` may be 0. Everything is BF16.

    `update` is first added to `running`, in place. With `norm_weight`, the result is the RMSNorm of the mix.
    """
    check_tensor("running", running, ("tokens", "width"), BF16, dense_axes=2)
    num_tokens, width = running.shape
    check_range("width", width, 1, MAX_WIDTH)
    check_tensor("snapshots", snapshots, ("n", num_tokens, width), BF16, dense_axes=2)
    for name, weight in (("key_weight", key_weight), ("query", query), ("norm_weight", norm_weight)):
        if weight is not None:
            check_tensor(name, weight, (width,), BF16, dense_axes=1)
    if update is not None:
        check_tensor("update", update, (num_tokens, width), BF16, dense_axes=2)
    out = running.new_empty(running.shape)
    if tracing() or not num_tokens:
        return out
    card, block = target_card(), next_power_of_2(width)
    tensors = running, snapshots, key_weight, query, update, norm_weight, out
    sizes = snapshots.shape[0], snapshots.stride(0), width, block
    rows = next_power_of_2(max(snapshots.shape[0], 2))
    few = False
    if rows * block <= _MAX_TILE:
        few = num_tokens <= card.multiprocessors
        options = {"num_warps": 8, "launch_pdl": True} if card.hopper else {"num_warps": 8}
        launch(k3_attention_residual_few, (num_tokens * few,), *tensors, eps, *sizes, rows, card.hopper, **options)
    grid = (0 if few else min(num_tokens, 2 * card.multiprocessors),)
    launch(k3_attention_residual, grid, *tensors, eps, num_tokens, *sizes, num_warps=max(block // 2048, 4))
    return out


@stage("attn_res")
def attention_residual_reference(
    running: torch.Tensor,
    snapshots: torch.Tensor,
    key_weight: torch.Tensor,
    query: torch.Tensor,
    eps: float,
    *,
    update: torch.Tensor | None = None,
    norm_weight: torch.Tensor | None = None,
) -> torch.Tensor:
    """The same in PyTorch, with one float32 copy of the candidates. It is also the model's unfused path."""
    if update is not None:
        running += update
    mix = running
    if len(snapshots):
        candidates = running.new_empty((len(snapshots) + 1, *running.shape), dtype=torch.float32)
        candidates[:-1], candidates[-1] = snapshots, running
        mean_squares = torch.linalg.vector_norm(candidates, dim=-1).square() / running.shape[1]
        scores = candidates @ (key_weight.float() * query) * torch.rsqrt(mean_squares + eps)
        mix = (scores.softmax(0).T[:, None, :] @ candidates.transpose(0, 1)).squeeze(1).to(running.dtype)
    return mix.clone() if norm_weight is None else functional.rms_norm(mix, norm_weight.shape, norm_weight, eps)
