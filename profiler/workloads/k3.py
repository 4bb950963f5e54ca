"""The first layers of Kimi K3 on one rank, from the embedding to the logits. There are no collectives."""

import copy
import functools
from collections.abc import Callable

import torch

from profile_run.analysis.errors import InputError
from profile_run.kernels.k3 import KIMI_K3, Fusions, KimiBatch, KimiModel, Rank, Routing, load_model, make_kimi_batch
from profile_run.kernels.k3.moe import Router
from profile_run.kernels.kda import Pools
from profile_run.kernels.stage import stage
from profile_run.profiler.catalog import Shape
from profile_run.profiler.workloads import Device, Results, Step, Switches

DRAFTS = 2


def build(shape: Shape, device: Device) -> dict[str, Step]:
    try:
        if shape.checkpoint:
            model = load_model(shape.checkpoint, device, rank=Rank(shape.tp), layers=shape.layers)
        else:
            with torch.device(device):
                model = KimiModel(KIMI_K3.truncated(shape.layers), Rank(shape.tp))
            model.finalize()
    except ValueError as error:
        raise InputError(str(error)) from None
    return model_steps(model, shape, device)


def model_steps(model: KimiModel, shape: Shape, device: Device) -> dict[str, Step]:
    """The switches are the fields of `Fusions`, which are all on by default, and `fp8_weights`, which is off."""

    @functools.cache
    def fp8_model() -> KimiModel:
        twin = copy.deepcopy(model, {id(tensor): tensor for tensor in model.parameters()})
        twin.use_fp8_weights()
        return twin

    pin_routing = _pin_routing(model)

    def step(phase: str, batch: KimiBatch, max_drafts: int = 0) -> Step:
        tokens = torch.randint(model.config.vocab_size, batch.positions.shape, device=device)
        caches = model.allocate_caches(batch.num_slots, batch.max_length, max_drafts=max_drafts)
        pools = [cache for cache in caches if isinstance(cache, Pools)]
        for cache in caches:
            for tensor in cache[:2] if isinstance(cache, Pools) else [cache]:
                tensor.normal_(0, 0.5)
        if max_drafts:
            model.accept(caches, batch, batch.kda.generating.slots % (max_drafts + 1))
        saved = [(tensor, tensor.clone()) for cache in pools for tensor in cache.tensors()]

        def run(switches: Switches) -> Results:
            fusions = {"fused_prefill": True, **switches}
            chosen = fp8_model() if fusions.pop("fp8_weights", False) else model
            pin_routing(phase)
            hidden = chosen(tokens, caches, batch, Fusions(**fusions))
            with stage("lm_head"):
                logits = chosen.lm_head(hidden[-1:] if batch.prefill else hidden)
            states = {f"state {number}": cache.recurrent for number, cache in enumerate(pools)}
            return {"hidden": hidden, "logits": logits, **states}

        def reset() -> None:
            for tensor, first in saved:
                tensor.copy_(first)

        return Step(run, graph=not batch.prefill, reset=reset)

    generating = range(shape.batch), [shape.context - 1] * shape.batch, device
    return {
        "prefill": step("prefill", make_kimi_batch([shape.tokens], [0], [0], device)),
        "decode": step("decode", make_kimi_batch([], *generating)),
        "verify": step("verify", make_kimi_batch([], *generating, rows=1 + DRAFTS), DRAFTS),
    }


def _pin_routing(model: KimiModel) -> Callable[[str], None]:
    """Let every router run, but keep to its first choices in each phase. Returns the function that names the phase.

    One changed bit can swap two experts that nearly tie. That is no fault of a fusion, but it would hide one.
    """
    first: dict[tuple[str, str], Routing] = {}
    phase = [""]
    for path, module in model.named_modules():
        if isinstance(module, Router):
            module.register_forward_hook(lambda _, __, routing, path=path: first.setdefault((phase[0], path), routing))
    return functools.partial(phase.__setitem__, 0)
