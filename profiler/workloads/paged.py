"""Random inputs for workloads with paged caches."""

from collections.abc import Sequence

import torch

from profile_run.kernels.ragged import cdiv
from profile_run.profiler.catalog import Shape
from profile_run.profiler.workloads import Device, Request

# Later layers reuse the weights of the first ones. That many are far more than any L2 holds, so each layer still reads
# its own from memory, and all the processes of a review fit on one card.
DISTINCT_LAYERS = 8


def random_values(shape: Sequence[int], dtype: torch.dtype, device: Device) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16 if dtype.itemsize == 1 else dtype, device=device).to(dtype)


def shuffled_table(seq_lens: Sequence[int], page_size: int, device: Device) -> tuple[torch.Tensor, int]:
    """A block table whose requests use each page once, in random order, and the number of pages."""
    counts = [cdiv(length, page_size) for length in seq_lens]
    pages = torch.randperm(sum(counts), dtype=torch.int32).split(counts)
    return torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True).to(device), sum(counts)


def page_pool(shape: Shape, page_size: int, device: Device) -> torch.Tensor:
    """The pages of each row of a `Stack`."""
    return shuffled_table([max(shape.context, shape.tokens)] * (shape.batch + 1), page_size, device)[0]


def unzip(requests: Sequence[Request]) -> tuple[list[int], list[int], list[int]]:
    """The requests' rows, new tokens and lengths."""
    return [r.row for r in requests], [r.new_tokens for r in requests], [r.length for r in requests]
