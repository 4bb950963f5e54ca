"""Workloads: stacks of layers at a real model's shapes, with random weights.

A workload's module has `build(shape, device) -> dict[str, Step]`, which gives a step for each phase. One that can
serve any mix of requests also has `stack(shape, device) -> Stack`.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

Device = torch.device | str
Switches = Mapping[str, bool]
Results = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Cost:
    """The least that some work has to move and compute."""

    bytes: int
    bf16_flops: int = 0
    fp8_flops: int = 0

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(self.bytes + other.bytes, self.bf16_flops + other.bf16_flops, self.fp8_flops + other.fp8_flops)

    def times(self, count: int) -> "Cost":
        return Cost(self.bytes * count, self.bf16_flops * count, self.fp8_flops * count)


@dataclass(frozen=True)
class Step:
    """One forward pass. `run` takes the switches that differ from the default, in which every fusion is on, and
    returns whatever a fusion could get wrong. After `reset`, running it again gives the same results.
    """

    run: Callable[[Switches], Results]
    graph: bool  # replayed as a CUDA graph, as an engine would
    costs: Callable[[], Mapping[str, Cost]] = dict  # by stage name, over all the layers; known once it has run
    reset: Callable[[], None] = lambda: None  # undoes what a run did to a recurrent state


class Request(NamedTuple):
    row: int  # whose pages it uses, from 0 to `shape.batch`; no two requests of a step share one
    new_tokens: int
    length: int  # the new tokens included


@dataclass(frozen=True)
class Stack:
    """Layers with paged caches for `shape.batch + 1` requests, each of up to `max(shape.context, shape.tokens)` tokens.

    `prepare` turns a step's requests, with at most `shape.tokens + shape.batch` new tokens, into the inputs of
    `forward`. It runs outside any graph. To replay a graph of decode requests, capture `forward` on inputs prepared at
    the greatest length, then `refresh` those with as many requests, each of one new token and a length of at least 2.
    """

    prepare: Callable[[Sequence[Request]], Any]
    forward: Callable[[Any, Switches], Results]
    costs: Callable[[Sequence[Request]], Mapping[str, Cost]]

    def refresh(self, inputs: Any, requests: Sequence[Request]) -> None:
        fresh = self.prepare(requests)
        for each in dataclasses.fields(inputs):
            if isinstance(tensor := getattr(inputs, each.name), torch.Tensor):
                tensor.copy_(getattr(fresh, each.name))

    def step(self, requests: Sequence[Request], *, graph: bool = False) -> Step:
        return Step(functools.partial(self.forward, self.prepare(requests)), graph, lambda: self.costs(requests))
