"""Workloads: stacks of layers at a real model's shapes, with random weights.

A workload's module has `build(shape, device) -> dict[str, Step]`, which gives a step for each phase.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

Switches = Mapping[str, bool]
Results = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Step:
    """One forward pass. `run` takes the switches that differ from the default, in which every fusion is on, and
    returns whatever a fusion could get wrong. Running it again gives the same results.
    """

    run: Callable[[Switches], Results]
    graph: bool  # replayed as a CUDA graph, as an engine would
