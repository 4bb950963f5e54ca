"""The real worker's jobs, on a made-up workload and a stand-in for `torch.cuda`."""

import contextlib
import types
import weakref
from unittest import mock

import msgspec
import pytest
import torch

from profile_run.analysis import InputError
from profile_run.profiler import checking, gpu, measuring, worker
from profile_run.profiler.benchmarks import ceilings
from profile_run.profiler.catalog import WORKLOADS
from profile_run.profiler.job import Check, Job, Record, Serve, Variant
from profile_run.profiler.pace import Pace, choose_pace
from profile_run.profiler.serving import Pattern
from profile_run.profiler.turns import NoRoomError
from profile_run.profiler.workloads import Step

SHAPE = WORKLOADS["m3"].shape()
BEFORE, AFTER = Variant([], {"fused": False}), Variant(["fusion"], {"fused": True})


@pytest.fixture
def events(monkeypatch):
    """What ran and what rests were taken. Every step takes 30 ms, and a fifth of the card's memory is needed."""
    log = []
    cuda = mock.Mock(stream=contextlib.nullcontext, mem_get_info=lambda: (5 * 2**33, 0), device_count=lambda: 1)
    cuda.max_memory_reserved.return_value = 2**33 - checking.CONTEXT_BYTES
    cuda.get_device_name.return_value = "Made-up GPU"
    cuda.get_device_properties.return_value = mock.Mock(pci_domain_id=0, pci_bus_id=27, pci_device_id=0)
    cuda.Event.return_value.elapsed_time.return_value = 30.0
    cuda.CUDAGraph.return_value.replay = lambda: log.append("replay")
    for module in (checking, gpu, measuring, worker):
        monkeypatch.setattr(module, "torch", types.SimpleNamespace(**vars(torch) | {"cuda": cuda}))
    for module in (checking, measuring):
        monkeypatch.setattr(module, "time", types.SimpleNamespace(sleep=log.append))
    monkeypatch.setattr(ceilings, "measure_ceilings", lambda: ceilings.Ceilings(4, 800, 1600))
    return log


def workload(log, inputs):
    def step(phase):
        tensor = torch.ones(2)
        inputs.append(weakref.ref(tensor))
        return Step(lambda switches: log.append(phase) or {"output": tensor}, graph=phase == "decode")

    return types.SimpleNamespace(build=lambda shape, device: {phase: step(phase) for phase in ("prefill", "decode")})


def test_a_recording_rests_after_each_step_and_keeps_its_graphs_inputs(events):
    inputs, paces = [], {"prefill": Pace(2, 0.5), "decode": Pace(3, 0.1)}
    with worker.prepare(workload(events, inputs), Job(SHAPE, Record(AFTER, paces))) as measure:
        events.clear()
        assert all(tensor() is not None for tensor in inputs)
        measure()
    assert events == ["prefill", 0.5] * 2 + ["replay", 0.1] * 3


def test_both_sides_start_by_running_every_variant(events):
    def runs_of(variant):
        log = []
        step = Step(lambda switches: log.append(switches["fused"]), graph=False)
        logging = types.SimpleNamespace(build=lambda shape, device: {"prefill": step})
        with worker.prepare(logging, Job(SHAPE, Record(variant, {"prefill": Pace(1, 0)}, [BEFORE, AFTER]))) as measure:
            measure()
        return log

    assert runs_of(BEFORE) == [False, True, False, False, False]
    assert runs_of(AFTER) == [False, True, True, True, True]


def test_a_check_settles_the_room_and_the_pace(events):
    with worker.prepare(workload(events, []), Job(SHAPE, Check([BEFORE, AFTER], {"fusion": 0}, True))) as measure:
        reply = msgspec.json.decode(msgspec.json.encode(measure()))
    assert (reply["room"], reply["twin_cards"], reply["paces"]["prefill"]) == (5, [[0, "0000:1b:00"]], [8, 0.06])
    assert reply["machine"]["versions"]["torch"] == torch.__version__
    assert reply["variants"][1]["untraced_ms"] == {"prefill": 30, "decode": 30}
    assert reply["variants"][1]["parity"] == [{"against": [], "results": 2, "cosine": 1, "relative_l2": 0}]


def test_the_pace_has_limits_and_yields_to_a_given_count():
    assert [choose_pace(1e-4), choose_pace(9), choose_pace(9, 2)] == [(32, 2e-4), (4, 0.25), (2, 0.25)]


def test_what_cannot_run_is_one_line(events):
    with pytest.raises(InputError, match="runs only fixed steps"):
        worker.prepare(workload(events, []), Job(SHAPE, Serve(AFTER, Pattern()))).__enter__()
    too_large = mock.Mock(**{"build.side_effect": torch.OutOfMemoryError("CUDA out of memory. Tried to allocate")})
    with pytest.raises(NoRoomError, match="does not fit"):
        worker.prepare(too_large, Job(SHAPE, Record(AFTER, {}))).__enter__()
