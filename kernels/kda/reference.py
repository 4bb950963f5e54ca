"""KDA in plain PyTorch: float32, one token at a time. Each function takes the arguments of the kernel it checks."""

from collections.abc import Iterator

import torch
from torch.nn import functional

from profile_run.kernels.kda.gates import L2_EPS, Decay
from profile_run.kernels.kda.norm import OutputNorm
from profile_run.kernels.kda.pools import CONV_WIDTH, Pools, Requests
from profile_run.kernels.kda.step import Projected


def _each_request(
    pool: torch.Tensor, requests: Requests, cu_seqlens: torch.Tensor
) -> Iterator[tuple[range, torch.Tensor]]:
    """Each request's tokens, and its state to update in place."""
    bounds = cu_seqlens.tolist()
    for slot, has_state, start, end in zip(
        requests.slots.tolist(), requests.has_state.tolist(), bounds, bounds[1:], strict=False
    ):
        state = pool[slot] if slot >= 0 else torch.zeros_like(pool[0])
        yield range(start, end), state if has_state else state.zero_()


def conv_reference(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    conv_weight: torch.Tensor,
    conv_pool: torch.Tensor,
    requests: Requests,
    cu_seqlens: torch.Tensor,
) -> tuple[torch.Tensor, ...]:
    raw = torch.cat([q, k, v], dim=1).float()
    out = torch.zeros_like(raw)
    for tokens, window in _each_request(conv_pool, requests, cu_seqlens):
        history = torch.cat([window.T.float(), raw[tokens.start : tokens.stop]])
        out[tokens.start : tokens.stop] = sum(
            history[tap : tap + len(tokens)] * conv_weight[tap] for tap in range(CONV_WIDTH)
        )
        window.copy_(history[1 - CONV_WIDTH :].T)
    return functional.silu(out).chunk(3, dim=1)


def log_decay_reference(f: torch.Tensor, decay: Decay) -> torch.Tensor:
    """`[tokens, heads, head_dim]`"""
    z = (f.float() + decay.dt_bias).unflatten(1, (len(decay.a_log), -1))
    rate = decay.a_log.exp()[:, None]
    return -rate * functional.softplus(z) if decay.lower_bound is None else decay.lower_bound * torch.sigmoid(rate * z)


def recurrence_reference(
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
    alpha, beta = log_decay_reference(f, decay).exp(), beta.float().sigmoid()
    q, k, v = (x.float().reshape(alpha.shape) for x in (q, k, v))
    q, k = (x / (x.square().sum(-1, keepdim=True) + L2_EPS).sqrt() for x in (q, k))
    out = torch.zeros_like(v)
    for tokens, state in _each_request(recurrent, requests, cu_seqlens):
        for t in tokens:
            state *= alpha[t, :, None, :]
            u = beta[t, :, None] * (v[t] - (state * k[t, :, None, :]).sum(-1))
            state += u[:, :, None] * k[t, :, None, :]
            out[t] = (state * q[t, :, None, :]).sum(-1)
    return out.flatten(1) * q.shape[-1] ** -0.5


def output_norm_reference(o: torch.Tensor, gate: torch.Tensor, norm: OutputNorm) -> torch.Tensor:
    heads = o.float().unflatten(1, (-1, len(norm.weight)))
    return functional.rms_norm(heads, norm.weight.shape, *norm).flatten(1) * gate.float().sigmoid()


def mixer_reference(
    projected: Projected,
    conv_weight: torch.Tensor,
    decay: Decay,
    norm: OutputNorm,
    pools: Pools,
    requests: Requests,
    cu_seqlens: torch.Tensor,
) -> torch.Tensor:
    """All that lies between the projections, for prefill and decode alike. Every token advances the pools."""
    q, k, v = conv_reference(*projected[:3], conv_weight, pools.conv, requests, cu_seqlens)
    o = recurrence_reference(q, k, v, projected.f, projected.beta, decay, pools.recurrent, requests, cu_seqlens)
    return output_norm_reference(o, projected.gate, norm)
