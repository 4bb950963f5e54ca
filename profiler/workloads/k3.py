"""The first layers of Kimi K3 on one rank, from the embedding to the logits. There are no collectives."""

import copy
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch

from profile_run.analysis.errors import InputError
from profile_run.kernels.k3 import KIMI_K3, Fusions, KimiBatch, KimiModel, Rank, Routing, load_model, make_kimi_batch
from profile_run.kernels.k3.model import Cache
from profile_run.kernels.k3.moe import Router
from profile_run.kernels.kda import Pools
from profile_run.kernels.stage import stage
from profile_run.profiler.catalog import Shape
from profile_run.profiler.workloads import Cost, Device, Request, Results, Stack, Step, Switches
from profile_run.profiler.workloads.k3_costs import k3_costs

DRAFTS = 2


class _Runner:
    """The switches are the fields of `Fusions`, which are all on by default, and `fp8_weights`, which is off."""

    def __init__(self, shape: Shape, device: Device) -> None:
        try:
            if shape.checkpoint:
                self.model = load_model(shape.checkpoint, device, rank=Rank(shape.tp), layers=shape.layers)
            else:
                with torch.device(device):
                    self.model = KimiModel(KIMI_K3.truncated(shape.layers), Rank(shape.tp))
                self.model.finalize()
        except ValueError as error:
            raise InputError(str(error)) from None
        most_tokens = shape.tokens + shape.batch * (1 + DRAFTS)
        self._tokens = torch.randint(self.model.config.vocab_size, (most_tokens,), device=device)

    @functools.cached_property
    def _fp8_model(self) -> KimiModel:
        twin = copy.deepcopy(self.model, {id(tensor): tensor for tensor in self.model.parameters()})
        twin.use_fp8_weights()
        return twin

    @property
    def costed_model(self) -> KimiModel:
        """The FP8 twin, if a step has made it, has the same kernels and one more."""
        return self._fp8_model if "_fp8_model" in vars(self) else self.model

    def random_caches(self, num_slots: int, max_length: int, max_drafts: int = 0) -> list[Cache]:
        caches = self.model.allocate_caches(num_slots, max_length, max_drafts=max_drafts)
        for cache in caches:
            for tensor in cache[:2] if isinstance(cache, Pools) else [cache]:
                tensor.normal_(0, 0.5)
        return caches

    def run(self, caches: list[Cache], batch: KimiBatch, sampled: torch.Tensor | slice, switches: Switches) -> Results:
        fusions = {"fused_prefill": True, **switches}
        model = self._fp8_model if fusions.pop("fp8_weights", False) else self.model
        hidden = model(self._tokens[: len(batch.positions)], caches, batch, Fusions(**fusions))
        with stage("lm_head"):
            return {"hidden": hidden, "logits": model.lm_head(hidden[sampled])}


@dataclass(frozen=True)
class _Inputs:
    batch: KimiBatch
    sampled: torch.Tensor | slice  # each request's last token
    # The batch's own tensors, named here so that `Stack.refresh` finds them.
    slots: torch.Tensor
    token_slots: torch.Tensor
    positions: torch.Tensor


def stack(shape: Shape, device: Device) -> Stack:
    runner = _Runner(shape, device)
    caches = runner.random_caches(shape.batch + 1, max(shape.context, shape.tokens))

    def prepare(requests: Sequence[Request]) -> _Inputs:
        ordered = sorted(requests, key=lambda request: request.new_tokens == 1)
        prefill_lens = [new for _, new, _ in ordered if new > 1]
        slots, contexts = [row for row, _, _ in ordered], [length - new for _, new, length in ordered]
        batch = make_kimi_batch(prefill_lens, slots, contexts, device)
        ends = accumulate(new for _, new, _ in ordered)
        sampled = torch.tensor([end - 1 for end in ends], device=device) if prefill_lens else slice(None)
        return _Inputs(batch, sampled, batch.kda.generating.slots, batch.slots, batch.positions)

    def forward(inputs: _Inputs, switches: Switches) -> Results:
        return runner.run(caches, inputs.batch, inputs.sampled, switches)

    return Stack(prepare, forward, costs=lambda requests: {})


def build(shape: Shape, device: Device) -> dict[str, Step]:
    """A whole prompt, a decode batch and a verify batch, each with caches of its own."""
    runner = _Runner(shape, device)
    pin_routing = _pin_routing(runner.model)

    def step(batch: KimiBatch, max_drafts: int = 0) -> Step:
        caches = runner.random_caches(batch.num_slots, batch.max_length, max_drafts)
        pools = [cache for cache in caches if isinstance(cache, Pools)]
        if max_drafts:
            runner.model.accept(caches, batch, batch.kda.generating.slots % (max_drafts + 1))
        saved = [(tensor, tensor.clone()) for cache in pools for tensor in cache.tensors()]
        routings: dict[str, Routing] = {}
        states = {f"state {number}": cache.recurrent for number, cache in enumerate(pools)}

        def run(switches: Switches) -> Results:
            pin_routing(routings)
            return runner.run(caches, batch, slice(-1 if batch.prefill else 0, None), switches) | states

        def costs() -> dict[str, Cost]:
            return k3_costs(
                runner.costed_model, routings, len(batch.positions), batch.num_slots, prefill=bool(batch.prefill)
            )

        def reset() -> None:
            for tensor, first in saved:
                tensor.copy_(first)

        return Step(run, graph=not batch.prefill, costs=costs, reset=reset)

    generating = range(shape.batch), [shape.context - 1] * shape.batch, device
    return {
        "prefill": step(make_kimi_batch([shape.tokens], [0], [0], device)),
        "decode": step(make_kimi_batch([], *generating)),
        "verify": step(make_kimi_batch([], *generating, rows=1 + DRAFTS), DRAFTS),
    }


def _pin_routing(model: KimiModel) -> Callable[[dict[str, Routing]], None]:
    """Let every router run, but keep to its first choices in each phase. Returns the function that says where they are.

    One changed bit can swap two experts that nearly tie. That is no fault of a fusion, but it would hide one.
    """
    first: list[dict[str, Routing]] = [{}]
    for path, module in model.named_modules():
        if isinstance(module, Router):
            module.register_forward_hook(lambda _, __, routing, path=path: first[0].setdefault(path, routing))
    return functools.partial(first.__setitem__, 0)
