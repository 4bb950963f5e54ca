"""Plain PyTorch versions of MiniMax-M3's kernels. They take the launchers' arguments and favour clarity."""

import itertools
from collections.abc import Sequence

import torch

from profile_run.kernels.constants import FP8_MAX
from profile_run.kernels.m3.batch import Batch
from profile_run.kernels.m3.config import BLOCK_SIZE, HEAD_DIM, TOPK
from profile_run.kernels.m3.k2q import K2Q
from profile_run.kernels.m3.selector import INIT_SCORE, LOCAL_SCORE


def produce_reference(
    packed: torch.Tensor,
    norm_weights: tuple[torch.Tensor, torch.Tensor],
    index_norm_weights: tuple[torch.Tensor, torch.Tensor],
    kv_cache: torch.Tensor,
    index_cache: torch.Tensor,
    cos_sin: torch.Tensor,
    positions: torch.Tensor,
    slots: torch.Tensor,
    *,
    eps: float = 1e-6,
) -> tuple[torch.Tensor, torch.Tensor]:
    num_pages, _, num_kv_heads = kv_cache.shape[:3]
    heads = packed.float().unflatten(1, (-1, HEAD_DIM))
    q, k, v, index_q, index_k = heads.split([heads.shape[1] - 3 * num_kv_heads - 1, *[num_kv_heads] * 3, 1], dim=1)
    cos, sin = cos_sin[positions, :, None].unbind(1)

    def convert(x: torch.Tensor) -> torch.Tensor:
        return (x.clamp(-FP8_MAX.value, FP8_MAX.value) if kv_cache.element_size() == 1 else x).to(kv_cache.dtype)

    def transform(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        y = x * (torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * (1 + weight.float()))
        low, high, rest = y.split([32, 32, 64], dim=-1)
        return convert(torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1))

    slots = slots[: len(packed)]
    kept = (slots >= 0) & (slots < num_pages * BLOCK_SIZE)
    page, offset = slots[kept] // BLOCK_SIZE, slots[kept] % BLOCK_SIZE
    for cache, values in (
        (kv_cache[:, 0], transform(k, norm_weights[1])),
        (kv_cache[:, 1], convert(v)),
        (index_cache, transform(index_k, index_norm_weights[1])),
    ):
        cache.view(torch.uint8)[page, :, offset] = values.contiguous().view(torch.uint8)[kept]
    return transform(q, norm_weights[0]), transform(index_q, index_norm_weights[0])


def block_scores_reference(
    index_q: torch.Tensor,
    index_cache: torch.Tensor,
    block_table: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    seq_lens: torch.Tensor,
) -> torch.Tensor:
    """Scores for every column of the table, with −inf past each query's own block."""
    num_tokens, num_heads, _ = index_q.shape
    scores = torch.full((num_heads, block_table.shape[1], num_tokens), -torch.inf, device=index_q.device)
    for request, (first, end) in enumerate(itertools.pairwise(cu_seqlens_q.tolist())):
        length = int(seq_lens[request])
        queries = index_q[first:end].float()
        positions = torch.arange(length - (end - first), length, device=index_q.device)
        for block, page in enumerate(block_table[request, : -(-length // BLOCK_SIZE)].tolist()):
            products = torch.einsum("thd,kd->htk", queries, index_cache[page, 0].float())
            keys = block * BLOCK_SIZE + torch.arange(BLOCK_SIZE, device=index_q.device)
            scores[:, block, first:end] = products.masked_fill(keys > positions[:, None], -torch.inf).amax(-1)
    return scores


def select_blocks_reference(
    scores: torch.Tensor, n_valid: torch.Tensor, *, init_blocks: int = 0, local_blocks: int = 1
) -> torch.Tensor:
    num_blocks = scores.shape[1]
    block = torch.arange(num_blocks + TOPK, device=scores.device)
    count = n_valid.long()[:, None, None]
    effective = torch.nn.functional.pad(scores.permute(2, 0, 1), (0, TOPK))
    effective = torch.where(block < init_blocks, INIT_SCORE, effective)
    effective = torch.where(block >= count - local_blocks, LOCAL_SCORE, effective)
    candidate = (block < count.clamp(max=num_blocks)).expand_as(effective)

    bits = effective.view(torch.int32).long()
    rank = torch.where(bits < 0, -1 - (bits & 0x7FFFFFFF), bits).masked_fill(~candidate, -(2**32))
    best = rank.sort(dim=-1, descending=True, stable=True).indices[..., :TOPK]
    kept = (candidate & (effective != -torch.inf)).gather(-1, best)
    ids = best.masked_fill(~kept, num_blocks).sort(dim=-1).values
    return ids.masked_fill(ids == num_blocks, -1).int()


def build_k2q_reference(
    q2k: torch.Tensor, cu_seqlens_q: torch.Tensor, cu_seqlens_k: torch.Tensor, *, num_rows: int
) -> K2Q:
    num_heads, num_tokens, topk = q2k.shape
    spans = list(itertools.pairwise(cu_seqlens_q.tolist()))
    blocks = [-(-length // BLOCK_SIZE) for length in cu_seqlens_k.diff().tolist()]
    rows = sorted((block, request) for request, count in enumerate(blocks) for block in range(count))
    row_ptr = torch.zeros((num_heads, num_rows + 1), dtype=torch.int32, device=q2k.device)
    q_indices = torch.full((num_heads, num_tokens * topk), -1, dtype=torch.int32, device=q2k.device)
    for head in range(num_heads):
        filled = 0
        for row, (block, request) in enumerate(rows):
            queries = (q2k[head, slice(*spans[request])] == block).nonzero()[:, 0]
            q_indices[head, filled : filled + len(queries)] = queries
            filled += len(queries)
            row_ptr[head, row + 1 :] = filled
    return K2Q(row_ptr, q_indices)


def sparse_attention_reference(
    q: torch.Tensor, kv_cache: torch.Tensor, selected: torch.Tensor, batch: Batch, tokens: Sequence[int] | None = None
) -> torch.Tensor:
    """In float32, a token at a time: all of them, or only those listed."""
    num_kv_heads = kv_cache.shape[2]
    rows = []
    for token in range(len(q)) if tokens is None else tokens:
        position, table = int(batch.positions[token]), batch.block_table[batch.requests[token]].tolist()
        for kv_head, queries in enumerate(q[token].float().chunk(num_kv_heads)):
            pages = [
                kv_cache[table[block], :, kv_head, : position + 1 - block * BLOCK_SIZE].float()
                for block in selected[token, kv_head].tolist()
                if 0 <= block * BLOCK_SIZE <= position
            ]
            k, v = torch.cat([queries.new_empty(2, 0, HEAD_DIM), *pages], dim=1)
            rows.append((queries @ k.T / HEAD_DIM**0.5).softmax(-1) @ v)
    return torch.cat(rows).view(-1, *q.shape[1:])
