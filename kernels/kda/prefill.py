"""The KDA recurrence over packed requests of any lengths, in two kernels: `chunks.py`, then `scan.py`."""

import torch

from profile_run.kernels.card import card_of
from profile_run.kernels.checks import INT32, check_tensor, is_aligned, launch_device
from profile_run.kernels.kda.chunks import CHUNK, kda_prepare_chunks
from profile_run.kernels.kda.chunks_hopper import kda_prepare_chunks_hopper
from profile_run.kernels.kda.gates import Decay, check_activations
from profile_run.kernels.kda.pools import Requests, check_recurrent
from profile_run.kernels.kda.scan import kda_scan
from profile_run.kernels.kda.scan_hopper import kda_scan_hopper
from profile_run.kernels.ragged import count_tiles
from profile_run.kernels.stage import stage


def chunked_recurrence(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    f: torch.Tensor,
    beta: torch.Tensor,
    decay: Decay,
    recurrent: torch.Tensor,
    requests: Requests,
    cu_seqlens: torch.Tensor,
) -> torch.Tensor:
    """Run the gated delta rule; returns BF16 `[tokens, heads * head_dim]` and leaves the final states in `recurrent`.

    `q`, `k` and `v` come from the convolution, and `f` holds the decay's logits; all four are BF16
    `[tokens, heads * head_dim]`. `beta[tokens, heads]` holds logits too. The L2 norms of q and k and both gates are
    applied here. Request `s` has the tokens `cu_seqlens[s]` to `cu_seqlens[s + 1]`, which may be none.
    """
    device = launch_device("q", q)
    num_slots, num_heads, head_dim = check_recurrent(recurrent, device)
    check_activations(("tokens", num_heads * head_dim), device, q=q)
    num_tokens, width = q.shape
    check_activations((num_tokens, width), device, k=k, v=v, f=f)
    check_activations((num_tokens, num_heads), device, beta=beta)
    decay.check(num_heads, head_dim, device)
    num_requests = requests.check(device)
    check_tensor("cu_seqlens", cu_seqlens, (num_requests + 1,), INT32, device, dense_axes=1)
    out = q.new_empty(num_tokens, width)
    if num_requests == 0:
        return out

    chunk = CHUNK.value
    num_chunks = count_tiles(num_tokens, num_requests, chunk)
    records = num_heads * num_chunks
    factors, mixes = q.new_empty(records, 3, chunk, head_dim), q.new_empty(records, 2, chunk, chunk)
    scratch = factors, mixes, recurrent.new_empty(records, head_dim)
    card = card_of(device)
    hopper = card.hopper and head_dim == 128 and all(map(is_aligned, (q, k, v, f)))
    with stage("prepare_chunks"):
        tensors = q, k, f, beta, decay.a_log, decay.dt_bias, cu_seqlens, *scratch
        sizes = num_requests, num_chunks, q.stride(0), k.stride(0), f.stride(0), beta.stride(0)
        kernel, warps = (kda_prepare_chunks_hopper, 1) if hopper else (kda_prepare_chunks, 8)
        kernel[(records,)](*tensors, *sizes, num_heads, head_dim, decay.lower_bound, num_warps=warps)
    with stage("scan"):
        # Half a state makes a shorter chain but fetches each chunk twice, so it is for a card with room.
        halved = max(num_requests, 2) * num_heads <= card.multiprocessors
        rows = 64 if halved else head_dim
        grid = (num_requests * width // rows,)
        arguments = *scratch, v, out, recurrent, cu_seqlens, *requests, num_slots, num_chunks
        layout = v.stride(0), width, recurrent.stride(0), num_heads, head_dim, rows
        if hopper:
            kda_scan_hopper[grid](*arguments, *layout, STAGES=4 if halved else 3, num_warps=rows // 16)
        else:
            kda_scan[grid](*arguments, *layout, num_warps=rows // 16)
    return out
