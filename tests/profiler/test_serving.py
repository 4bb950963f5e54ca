import contextlib
from collections import Counter
from dataclasses import dataclass
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from profile_run.analysis import InputError
from profile_run.profiler import engine
from profile_run.profiler.serving import Pattern, plan_steps, serve, step_phase
from profile_run.profiler.serving_comparison import ServingReview
from profile_run.profiler.workloads import Stack

small = st.integers(1, 9)


def served(pattern):
    """Each step takes a second."""
    return serve(pattern, lambda steps: range(1, len(steps) + 1))


def test_a_pattern_worked_out_on_paper():
    pattern = Pattern(input_tokens=6, output_tokens=3, concurrency=2, requests=3, step_tokens=4)
    steps = list(plan_steps(pattern))
    assert [{entry.request: entry.new for entry in step} for step in steps] == [
        *({0: 4}, {0: 2, 1: 2}, {0: 1, 1: 3}, {0: 1, 1: 1}),
        *({1: 1, 2: 3}, {1: 1, 2: 3}, {2: 1}, {2: 1}),
    ]
    assert [step_phase(pattern, step) for step in steps] == ["prefill"] * 2 + ["mixed"] * 4 + ["decode"] * 2
    # Sent at 0, 0 and 4; first tokens at 2, 4 and 6; ended at 4, 6 and 8.
    assert served(pattern)["metrics"] == {
        "duration_s": 8,
        "output_tokens_per_s": 9 / 8,
        "total_tokens_per_s": 27 / 8,
        "ttft_ms": 2000,
        "tpot_ms": 1000,
        "latency_ms": 4000,
    }


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.integers(1, 40), small, small, small, st.integers(0, 30), st.booleans())
def test_every_token_runs_once_within_the_limits(prompt, output, concurrency, requests, spare, decode_only):
    pattern = Pattern(prompt, output, concurrency, requests, concurrency + spare, decode_only)
    lengths = Counter(dict.fromkeys(range(requests), prompt * decode_only))
    generating = set()
    for step in plan_steps(pattern):
        assert 0 < sum(entry.new for entry in step) <= pattern.step_tokens
        assert len({entry.client for entry in step}) == len(step) <= concurrency
        assert generating <= {entry.request for entry in step}, "a prompt never stalls a generating request"
        for entry in step:
            lengths[entry.request] += entry.new
            assert lengths[entry.request] == entry.length
        generating = {entry.request for entry in step if prompt <= entry.length < pattern.longest}
    assert set(lengths.values()) == {pattern.longest}
    counts = served(pattern)["counts"]
    assert (counts["requests"], counts["output_tokens"]) == (requests, requests * output)
    assert counts["input_tokens"] == (0 if decode_only else requests * prompt)


def test_the_engine_launches_a_step_ahead_and_leaves_a_running_steps_inputs_alone(monkeypatch):
    @dataclass
    class Inputs:
        requests: torch.Tensor

    queued, ran, depths, captures = [], [], [], []

    class Event:
        """A GPU that runs a step only when it is waited for, on what its inputs hold by then."""

        def __init__(self, enable_timing=False):
            self.record()

        def record(self):
            self.steps = len(ran) + len(queued)

        def synchronize(self):
            depths.append(len(queued))
            while len(ran) < self.steps:
                ran.append(queued.pop(0).requests.tolist())

        def elapsed_time(self, end):
            return 1e3 * (end.steps - self.steps)

    cuda = mock.Mock(Event=Event, stream=contextlib.nullcontext, synchronize=lambda: Event().synchronize())
    monkeypatch.setattr(engine, "torch", mock.Mock(cuda=cuda))
    monkeypatch.setattr(engine, "Graph", lambda run, pool: captures.append(run) or run)
    pattern = Pattern(6, 5, 2, 3, 4)
    plan = list(plan_steps(pattern))
    stack = Stack(lambda requests: Inputs(torch.tensor(requests)), lambda inputs, _: queued.append(inputs), dict)
    ready = engine.Engine(stack, {}, pattern)

    ran.clear()
    assert serve(pattern, ready.run) == served(pattern)
    assert ran == [[list(entry[1:]) for entry in step] for step in plan]
    assert depths[-len(plan) :] == [2] * (len(plan) - 1) + [1]
    assert len(captures) == 2 * 2


def test_runs_that_did_other_work_are_refused():
    pattern = Pattern(6, 3, 2, 3, 4)
    with pytest.raises(InputError, match="did not do the same work"):
        ServingReview(pattern, [served(pattern)], [served(Pattern(6, 2, 2, 3, 4))])
