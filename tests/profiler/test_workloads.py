import dataclasses
import importlib

import pytest
import torch

from profile_run.profiler.catalog import FUSIONS, WORKLOADS
from profile_run.profiler.parity import check_parity
from profile_run.profiler.workloads import Request


@pytest.fixture(params=["m3", "qwen3-vl"])
def small(request):
    """A workload's name, its module, and one layer of one TP8 rank."""
    workload = WORKLOADS[request.param]
    shape = workload.shape(layers=1, tp=8, tokens=8, context=40, batch=2)
    return workload.name, importlib.import_module(workload.import_path), shape


def test_every_fusion_off_gives_the_same_results(small, device):
    name, module, shape = small
    fusions = [fusion for fusion in FUSIONS.values() if fusion.workload == name]
    steps = module.build(shape, device)
    before = {fusion.switch: False for fusion in fusions}
    assert check_parity(steps, before, {}, max(fusion.tolerance for fusion in fusions))["results"] >= len(steps)
    assert [phase for phase, step in steps.items() if step.graph] == ["decode"]
    assert all(step.costs()["qkv_proj"].bf16_flops > 0 for step in steps.values())


def test_refreshed_inputs_act_like_new_ones(small, device):
    _, module, shape = small
    stack = module.stack(shape, device)
    inputs, requests = stack.prepare([Request(0, 1, 40), Request(1, 1, 40)]), [Request(2, 1, 17), Request(0, 1, 2)]
    stack.refresh(inputs, requests)
    assert torch.equal(stack.forward(inputs, {})["output 0"], stack.forward(stack.prepare(requests), {})["output 0"])


def test_layers_that_reuse_weights_keep_their_own_stage(small, device, monkeypatch):
    _, module, shape = small
    monkeypatch.setattr(module, "DISTINCT_LAYERS", 1)
    step = module.stack(dataclasses.replace(shape, layers=2), device).step([Request(0, 1, 9)])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = step.run({})
    assert {"layer_0", "layer_1"} <= {event.name for event in profile.events()}
    assert torch.equal(results["output 0"], results["output 1"])
