"""The KDA recurrence over packed requests of any lengths.

It is `chunks.py` and then `scan.py`, or on Hopper the two as one kernel. `segments.py` shares out long requests.
"""

import torch

from profile_run.kernels.checks import INT32, check_tensor, is_aligned
from profile_run.kernels.kda.chunks import CHUNK, kda_prepare_chunks
from profile_run.kernels.kda.gates import Decay, check_activations
from profile_run.kernels.kda.pools import Requests, check_recurrent
from profile_run.kernels.kda.prefill_hopper import WARPS, kda_prefill_hopper
from profile_run.kernels.kda.scan import ROWS, kda_scan
from profile_run.kernels.kda.segments import JOIN_ROWS, choose_cuts, kda_join_segments
from profile_run.kernels.operator import launch, operator, target_card, tracing
from profile_run.kernels.ragged import count_tiles


@operator("recurrence", writes=("recurrent",))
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
    num_slots, num_heads, head_dim = check_recurrent(recurrent)
    check_activations(("tokens", num_heads * head_dim), q=q)
    num_tokens, width = q.shape
    check_activations((num_tokens, width), k=k, v=v, f=f)
    check_activations((num_tokens, num_heads), beta=beta)
    decay.check(num_heads, head_dim)
    num_requests = requests.check()
    check_tensor("cu_seqlens", cu_seqlens, (num_requests + 1,), INT32, dense_axes=1)
    out = q.new_empty(num_tokens, width)
    if tracing() or num_requests == 0:
        return out

    card = target_card()
    cuts = choose_cuts(num_tokens, num_heads, card.multiprocessors)
    num_runs = num_requests + 2 * cuts.number
    reads = q.new_empty(num_tokens if cuts.number else 0, width)
    ends = recurrent.new_empty(3 * cuts.number, width, head_dim)
    tensors = out, reads, ends, recurrent, cu_seqlens, requests.slots
    runs = *tensors, num_requests, num_slots, cuts.length, recurrent.stride(0), num_heads
    weights = decay.a_log, decay.dt_bias
    if card.gluon and head_dim == 128 and all(map(is_aligned, (q, k, v, f))):
        inputs = q, k, v, f, beta
        arguments = *inputs, *weights, *(each.stride(0) for each in inputs), requests.has_state, *runs
        launch(kda_prefill_hopper, (num_runs * num_heads,), *arguments, decay.lower_bound, num_warps=WARPS)
    else:
        chunk = CHUNK.value
        num_chunks = count_tiles(num_tokens, num_requests, chunk)
        records = num_heads * num_chunks
        factors, mixes = q.new_empty(records, 3, chunk, head_dim), q.new_empty(records, 2, chunk, chunk)
        scratch = factors, mixes, recurrent.new_empty(records, head_dim)
        strides = q.stride(0), k.stride(0), f.stride(0), beta.stride(0)
        sizes = num_requests, num_chunks, *strides, num_heads, head_dim, decay.lower_bound
        launch(kda_prepare_chunks, (records,), q, k, f, beta, *weights, cu_seqlens, *scratch, *sizes, num_warps=8)
        arguments = *scratch, v, num_chunks, v.stride(0), requests.has_state, *runs, head_dim
        launch(kda_scan, (num_runs * width // ROWS.value,), *arguments)
    blocks = width // JOIN_ROWS.value
    spread = max(2 * card.multiprocessors // (blocks * max(cuts.number, 1)), 1)
    launch(kda_join_segments, (blocks, cuts.number, spread), *runs, head_dim)
    return out
