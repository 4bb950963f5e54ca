"""`unified_attention`: prefill, decode and mixed batches over a paged cache, with vLLM's and AITER's signature."""

import math

import torch

from profile_run.kernels.attention.launch import Call, attend
from profile_run.kernels.attention.paging import Pages, Queries
from profile_run.kernels.attention.portable import Biases
from profile_run.kernels.attention.softmax import Destination
from profile_run.kernels.checks import FLOAT32, INT32, check_range, check_tensor
from profile_run.kernels.constants import FP8
from profile_run.kernels.operator import operator, tracing

_DTYPES = (torch.bfloat16, torch.float16, FP8)
_BIAS_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@operator("attention", writes=("out",))
def unified_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    max_seqlen_q: int,
    seqused_k: torch.Tensor,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    window_size: tuple[int, int],
    block_table: torch.Tensor,
    softcap: float,
    q_descale: torch.Tensor | None,
    k_descale: torch.Tensor | None,
    v_descale: torch.Tensor | None,
    *,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    output_scale: torch.Tensor | None = None,
    qq_bias: torch.Tensor | None = None,
    unmasked_tiles: bool = True,
    fp8_config: bool = True,
    single_launch_decode: bool = True,
    **others: object,
) -> None:
    """Write attention of `q[tokens, heads, D]` over `k` and `v[pages, page_size, kv_heads, D]` to `out`.

    Request `s` has the tokens `cu_seqlens_q[s]` to `cu_seqlens_q[s + 1]`, which are the last of its `seqused_k[s]`
    keys; the cache already holds them, on the pages `block_table[s]`. The two maxima only choose the kernels: with
    `max_seqlen_q` bounding the queries, a CUDA graph is right at any key length. `window_size` is `(-1, -1)`, or
    `(w - 1, 0)` for w keys. A descale is positive, and its first element applies to the whole tensor. The logit is

        softcap · tanh(softmax_scale · q·k / softcap) + alibi_slopes[head] · j + qq_bias[query, j]

    with j counted from this step's first key, and the softmax's denominator also holds `exp(sinks[head])`. The result
    is divided by `output_scale`, and saturates if `out` is FP8. A row with no visible key is zero. Cache entries
    outside what a request can see may hold NaN.

    The three switches turn fusions off; they change the time taken and the order of additions.
    """
    check_tensor("q", q, ("tokens", "heads", "head_dim"), _DTYPES, dense_axes=1)
    num_tokens, num_heads, head_dim = q.shape
    check_range("head_dim", head_dim, 1, 256)
    check_tensor("k", k, ("pages", "page_size", "kv_heads", head_dim), (FP8,) if q.dtype == FP8 else (q.dtype, FP8))
    check_tensor("v", v, k.shape, (k.dtype,))
    check_tensor("out", out, q.shape, _DTYPES, dense_axes=1)
    if 0 in k.shape[1:] or num_heads % k.shape[2]:
        raise ValueError(f"k: expected pages of some size and KV heads that divide {num_heads}, got {list(k.shape)}")
    check_tensor("block_table", block_table, ("requests", "pages"), INT32, dense_axes=1)
    num_requests = block_table.shape[0]
    check_tensor("cu_seqlens_q", cu_seqlens_q, (num_requests + 1,), INT32, dense_axes=1)
    check_tensor("seqused_k", seqused_k, (num_requests,), INT32, dense_axes=1)
    _check_options(softmax_scale, causal, window_size, softcap, others)
    scales = {"q_descale": q_descale, "k_descale": k_descale, "v_descale": v_descale, "output_scale": output_scale}
    for name, scale in scales.items():
        if scale is not None:
            check_tensor(name, scale, scale.shape, FLOAT32)
            check_range(f"elements of {name}", scale.numel(), 1)
    for name, values in (("alibi_slopes", alibi_slopes), ("sinks", sinks)):
        if values is not None:
            check_tensor(name, values, (num_heads,), _BIAS_DTYPES, dense_axes=1)
    if qq_bias is not None:
        check_tensor("qq_bias", qq_bias, ("queries", "queries"), _BIAS_DTYPES)
        check_range("the side of qq_bias", min(qq_bias.shape), max_seqlen_q)
    if tracing() or num_tokens == 0 or num_requests == 0 or num_heads == 0:
        return

    biases = None
    if softcap or alibi_slopes is not None or qq_bias is not None:
        qq_strides = (None, None) if qq_bias is None else qq_bias.stride()
        biases = Biases(float(softcap) or None, alibi_slopes, qq_bias, *qq_strides)
    call = Call(
        Queries(q, q.stride(0), q.stride(1), cu_seqlens_q, float(softmax_scale), q_descale, k_descale),
        Pages(k, *k.stride()),
        Pages(v, *v.stride()),
        Destination(out, out.stride(0), out.stride(1), sinks=sinks, v_descale=v_descale, output_scale=output_scale),
        block_table,
        seqused_k,
        window=window_size[0] + 1,
        causal=causal,
        biases=biases,
        unmasked_tiles=unmasked_tiles,
    )
    attend(call, max_seqlen_q, max_seqlen_k, fp8_config=fp8_config, single_launch=single_launch_decode)


def _check_options(scale: float, causal: bool, window_size: tuple[int, int], softcap: float, others: dict) -> None:
    if not 0 < scale < math.inf:
        raise ValueError(f"softmax_scale: expected a finite positive number, got {scale}")
    if not 0 <= softcap < math.inf:
        raise ValueError(f"softcap: expected 0 or a finite positive number, got {softcap}")
    if not isinstance(causal, bool):
        raise ValueError(f"causal: expected True or False, got a {type(causal).__name__}")
    if len(window_size) != 2 or not -1 <= window_size[0] < 2**30 or window_size[1] not in (-1, 0 if causal else -1):
        raise ValueError(f"window_size: expected (-1, -1) or (keys - 1, {0 if causal else -1}), got {window_size}")
    for name, value in others.items():
        # Callers pass their library's other options even when these ask for nothing, or for what descales do anyway.
        if not (value is None or value is False or getattr(value, "name", None) in ("NONE", "FP8_PER_TENSOR")):
            raise ValueError(f"{name}: not supported, so expected None, got a {type(value).__name__}")
