"""The slow and plain forms of K3's router, experts and quantisers."""

import torch

from profile_run.kernels.k3.activation import activation_reference
from profile_run.kernels.k3.mxfp4 import dequantize
from profile_run.kernels.k3.router import Routing


def choose_reference(logits, bias, num_choices, *, renormalize=True, scale=1.0):
    scores = logits.sigmoid()
    experts = (scores + bias).sort(descending=True, stable=True).indices[:, :num_choices]
    weights = scores.gather(1, experts)
    if renormalize and num_choices > 1:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return Routing(experts.int(), weights * scale)


def expert_matrix(weights, expert):
    values = weights.values[expert]
    return values.float() if weights.scales is None else dequantize(values, weights.scales[expert])


def experts_reference(x, routing, gate_up, down, activation, *, first_expert=0):
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(len(gate_up.values)):
        tokens, choices = torch.where(routing.experts == first_expert + expert)
        if len(tokens):
            hidden = activation_reference(x[tokens].float() @ expert_matrix(gate_up, expert).T, activation)
            out.index_add_(0, tokens, hidden @ expert_matrix(down, expert).T * routing.weights[tokens, choices, None])
    return out


def quantize_mxfp4(weight):
    """The checkpoint's `weight_packed` and `weight_scale` nearest to a matrix."""
    groups = weight.float().unflatten(-1, (-1, 32))
    exponents = (groups.abs().amax(-1, keepdim=True) / 6).log2().ceil().clamp(min=-127)
    steps = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], device=weight.device)
    codes = (torch.bucketize((groups / exponents.exp2()).abs().nan_to_num(), steps) + 8 * (groups < 0)).flatten(-2)
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte(), (exponents[..., 0] + 127).byte()


def fp8_linear_reference(x, values, scales):
    groups = x.float().unflatten(1, (-1, 128))
    x_scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
    rounded = ((groups * (1 / x_scales)).to(values.dtype).float() * x_scales).flatten(1)
    return rounded @ (values.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)).T
