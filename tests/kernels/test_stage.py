import pytest
import torch

from profile_run.kernels import stage as stage_module
from profile_run.kernels.stage import stage, stage_modules


@pytest.fixture
def calls(monkeypatch):
    """What an attached NVTX or ROCTx tool would be told."""
    calls = []
    monkeypatch.setattr(stage_module, "_tool_attached", True)
    monkeypatch.setattr(stage_module, "_push", calls.append)
    monkeypatch.setattr(stage_module, "_pop", lambda: calls.append("pop"))
    return calls


@stage("countdown")
def countdown(number, *, fail=False):
    """Recurses."""
    if fail:
        raise KeyError
    return countdown(number - 1) + 1 if number else 0


def test_ranges_nest_and_close_on_an_error(calls):
    with stage("outer"):
        assert countdown(1) == 1
    with pytest.raises(KeyError):
        countdown(0, fail=True)
    assert calls == ["outer", "countdown", "countdown", "pop", "pop", "pop", "countdown", "pop"]
    assert (countdown.__name__, countdown.__doc__) == ("countdown", "Recurses.")


def test_the_pytorch_profiler_sees_nested_stages():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile, stage("outer"):
        countdown(0)
    parents = [event.cpu_parent.name for event in profile.events() if event.name == "countdown"]
    assert parents == ["outer"]


def test_stage_modules_names_each_module_and_can_be_undone(calls):
    model = torch.nn.Sequential()
    model.add_module("layers", torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()))
    model.add_module("head", torch.nn.Linear(2, 1))
    inputs = torch.ones(2)
    remove = stage_modules(model)
    staged = model(inputs)
    remove()
    assert torch.equal(model(inputs), staged)
    assert calls == ["layers", "layers_0", "pop", "layers_1", "pop", "pop", "head", "pop"]
