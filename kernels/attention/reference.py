"""Dense float32 attention, a request at a time."""

import itertools

import torch


def attention_reference(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    seqused_k: torch.Tensor,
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
) -> torch.Tensor:
    """What `unified_attention` writes, before its conversion to the output's dtype."""

    def real(stored: torch.Tensor, descale: torch.Tensor | None) -> torch.Tensor:
        return stored.float() * (1 if descale is None else descale.flatten()[0])

    page_size, num_kv_heads = k.shape[1:3]
    outputs = []
    for request, (first, end) in enumerate(itertools.pairwise(cu_seqlens_q.tolist())):
        length = int(seqused_k[request])
        context = length - (end - first)
        position = torch.arange(context, length, device=q.device)[:, None]
        oldest = max(context - window_size[0], 0) if window_size[0] >= 0 else 0
        key = torch.arange(oldest, length, device=q.device)
        page, slot = block_table[request, key // page_size], key % page_size

        queries = real(q[first:end], q_descale).unflatten(1, (num_kv_heads, -1))
        logits = torch.einsum("thgd,khd->hgtk", queries, real(k[page, slot], k_descale)).flatten(0, 1) * softmax_scale
        if softcap:
            logits = softcap * torch.tanh(logits / softcap)
        if alibi_slopes is not None:
            logits += alibi_slopes[:, None, None] * (key - context)
        if qq_bias is not None:
            logits[:, :, key >= context] += qq_bias[: end - first, key[key >= context] - context]
        if causal:
            logits.masked_fill_(key > position, -torch.inf)
        if window_size[0] >= 0:
            logits.masked_fill_(position - key > window_size[0], -torch.inf)

        sink = torch.full((len(logits),), -torch.inf, device=q.device) if sinks is None else sinks.float()
        logits = torch.cat([logits, sink[:, None, None].expand(-1, end - first, 1)], dim=-1)
        weights = logits.softmax(-1).masked_fill(logits == -torch.inf, 0)[..., :-1].unflatten(0, (num_kv_heads, -1))
        outputs.append(torch.einsum("hgtk,khd->thgd", weights, real(v[page, slot], v_descale)).flatten(1, 2))
    return torch.cat(outputs) / (1 if output_scale is None else output_scale.flatten()[0])
