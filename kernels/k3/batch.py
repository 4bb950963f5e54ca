"""One step's requests, as both kinds of attention layer need them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from profile_run.kernels.checks import check_range
from profile_run.kernels.kda import Batch, make_batch


class Span(NamedTuple):
    slot: int
    context: int  # the tokens that the slot already has
    tokens: int


class KimiBatch(NamedTuple):
    kda: Batch
    prefill: list[Span]
    slots: torch.Tensor  # int64 [tokens]
    positions: torch.Tensor  # int64 [tokens]
    num_slots: int  # no slot is as high
    max_length: int  # no request is longer; a graph replays with other slots and positions within these two


def make_kimi_batch(
    prefill_lens: Sequence[int],
    slots: Sequence[int],
    contexts: Sequence[int],
    device: torch.device | str,
    *,
    rows: int = 1,
) -> KimiBatch:
    """`slots` and `contexts` list the prefill requests first. Each request after them generates, with `rows` tokens.

    A context counts the tokens that the request has so far, accepted drafts included. With 0 it starts afresh.
    """
    check_range("rows", rows, 1)
    check_range("slots", min(slots, default=0), 0)
    check_range("contexts", min(contexts, default=0), 0)
    kda = make_batch(prefill_lens, slots, [context > 0 for context in contexts], device)
    lengths = [*prefill_lens, *[rows] * (len(slots) - len(prefill_lens))]
    spans = [Span(*each) for each in zip(slots, contexts, lengths, strict=True)]
    counts = torch.tensor(lengths, dtype=torch.int64, device="cpu")
    places = torch.tensor([list(slots), list(contexts)], dtype=torch.int64, device="cpu")
    places[1] -= counts.cumsum(0) - counts
    places = places.repeat_interleave(counts, dim=1)
    places[1] += torch.arange(sum(lengths), device="cpu")
    token_slots, positions = places.to(device)
    longest = max((span.context + span.tokens for span in spans), default=0)
    return KimiBatch(kda, spans[: len(prefill_lens)], token_slots, positions, max(slots, default=-1) + 1, longest)
