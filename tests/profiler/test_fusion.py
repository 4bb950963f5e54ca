"""Repeated, interleaved runs, with real processes that stand in for the GPU's work."""

import itertools
import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from profile_run.analysis import InputError
from profile_run.profiler import trial, workers
from profile_run.profiler.fusion import review_fusions
from profile_run.profiler.parity import check_parity
from profile_run.profiler.repeats import review_commands
from profile_run.profiler.schedule import interleave
from profile_run.profiler.serving import Pattern
from profile_run.profiler.serving_review import review_serving
from profile_run.profiler.workloads import Step

SUPPORT = Path(__file__).parents[1] / "support"
BOTH = ["m3-selector", "m3-zero-copy"]


@pytest.fixture
def turns(tmp_path, monkeypatch):
    """Installs the stand-in worker, and gives a function that returns its log. No scratch folder may be left."""
    log, scratch = tmp_path / "turns", tmp_path / "scratch"
    log.touch()
    scratch.mkdir()
    monkeypatch.setenv("TURN_LOG", str(log))
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.setattr(workers, "WORKER_COMMAND", [sys.executable, str(SUPPORT / "stand_in_worker.py")])
    monkeypatch.setattr(workers, "LONGEST_REST_S", 0)
    monkeypatch.setattr(workers, "_wave_size", lambda: 4)
    yield lambda: [json.loads(line) for line in log.read_text().splitlines()]
    assert list(scratch.iterdir()) == []


def waves(*sizes):
    """The log of workers that do nothing while another one measures."""
    return [
        event for size in sizes for event in ["prepared"] * size + ["measure", "measured"] * size + ["leave"] * size
    ]


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.integers(2, 5), st.integers(1, 9), st.integers(1, 8))
def test_each_variant_runs_on_each_card_equally_often(variants, repeats, cards):
    schedule = interleave(variants, repeats, cards)
    rounds = len(schedule) // variants
    assert repeats <= rounds < repeats + cards
    expected = dict.fromkeys(itertools.product(range(variants), range(cards)), rounds // cards)
    assert Counter((turn.variant, turn.card) for turn in schedule) == expected
    if rounds % 2 == 0:  # so a steady drift weighs the same on every variant
        assert len({sum(at for at, turn in enumerate(schedule) if turn.variant == v) for v in range(variants)}) == 1


def test_fusions_in_turn_cross_over_the_free_cards_one_process_at_a_time(tmp_path, turns, monkeypatch):
    monkeypatch.setenv("CARDS", "3")
    monkeypatch.setenv("ROOM", "2")
    monkeypatch.setattr(trial, "cards_in_use", lambda: {"card 1"})
    comparison = review_fusions(BOTH, tmp_path / "out", in_turn=True, repeats=2, backend="torch", layers=2)

    _, applied, devices = zip(*(entry for entry in turns() if entry[0] == "measure"), strict=True)
    assert applied == (None, [], BOTH[:1], BOTH, BOTH, BOTH[:1], [])
    assert devices[1:] == (0, 2, 0, 2, 0, 2)
    assert [event for event, *_ in turns()] == waves(1, 4, 2)
    assert comparison.changes["prefill"].before_steps == 2 * 2
    gains = {name: each.changes["prefill"].stages["layer_*", "o_proj"] for name, each in comparison.increments.items()}
    assert {name: (round(gain.change_ms, 3), gain.verdict) for name, gain in gains.items()} == dict.fromkeys(
        BOTH, (-0.1, "faster")
    )
    assert (tmp_path / "out/with-1-m3-selector-2.db").exists()
    assert comparison.after.metadata["workload"]["layers"] == 2
    markdown = (tmp_path / "out/review.md").read_text(encoding="utf-8")
    assert "cosine 0.999990, relative L2 error 4.0e-03" in markdown
    assert "span without the profiler | 6.000 | 6.000" in markdown


@pytest.mark.parametrize(("fault", "error"), [("crash 2", InputError), ("interrupt 2", KeyboardInterrupt)])
def test_a_run_that_ends_early_stops_all_workers_and_keeps_the_earlier_runs(tmp_path, turns, monkeypatch, fault, error):
    monkeypatch.setenv("FAULT", fault)
    with pytest.raises(error, match="status 7" if error is InputError else None):
        review_fusions(BOTH, tmp_path / "out", repeats=2, backend="torch")
    assert [event for event, *_ in turns()].count("measure") == 2
    assert [file.name for file in (tmp_path / "out").iterdir()] == ["before.db"]


def test_a_wave_that_does_not_fit_is_made_smaller(tmp_path, turns, monkeypatch, caplog):
    monkeypatch.setenv("TRUE_ROOM", "1")
    review_serving(BOTH, Pattern(4, 2, 1, 1, 4), tmp_path / "out", repeats=1)
    assert [event for event, *_ in turns()][-8:] == waves(1, 1)
    assert "no room for 2 processes" in caplog.text
    monkeypatch.setenv("TRUE_ROOM", "0")
    with pytest.raises(InputError, match="does not fit"):
        review_serving(BOTH, Pattern(4, 2, 1, 1, 4), tmp_path / "none", repeats=1)


def test_serving_is_reviewed_from_repeated_processes(tmp_path, turns):
    review = review_serving(BOTH, Pattern(64, 9, 2, 4, 64), tmp_path / "out", repeats=2)
    changes = {change.metric: (round(change.change_percent), change.verdict) for change in review.changes}
    assert changes.pop("output_tokens_per_s") == changes.pop("total_tokens_per_s") == (25, "faster")
    assert changes == dict.fromkeys(["duration_s", "ttft_ms", "tpot_ms", "latency_ms"], (-20, "faster"))
    markdown = (tmp_path / "out/serving.md").read_text(encoding="utf-8")
    assert "4 requests, 256 tokens prefilled, 36 generated" in markdown
    assert "not a full server" in markdown
    assert len(json.loads((tmp_path / "out/serving.json").read_bytes())["runs"]["after"]) == 2


def user_command(log, microseconds, status=0):
    source = f"""
import os, pathlib, sys
sys.path.insert(0, {str(SUPPORT)!r})
from made_up_runs import write_trace
with open({str(log)!r}, "a") as log:
    print({microseconds}, os.environ.get("CUDA_VISIBLE_DEVICES"), file=log)
    jitter = log.tell() / 64
write_trace(pathlib.Path(os.environ["PROFILE_RUN_SCRATCH"], "a.pt.trace.json"), {{("mlp",): [{microseconds} + jitter]}})
sys.exit({status})
"""
    return [sys.executable, "-c", source]


def test_two_commands_are_interleaved_and_cross_over(tmp_path):
    commands = [user_command(tmp_path / "log", microseconds) for microseconds in (100, 80)]
    comparison = review_commands(
        *commands, tmp_path / "out", repeats=2, gpus=["0,1", "2,3"], backend="torch", marked=True
    )
    assert (tmp_path / "log").read_text().splitlines() == ["100 0,1", "80 2,3", "80 0,1", "100 2,3"]
    assert comparison.has_repeats
    assert comparison.changes["prefill"].total.verdict == "faster"


def test_a_failing_command_is_not_reviewed(tmp_path):
    commands = user_command(tmp_path / "log", 100), user_command(tmp_path / "log", 80, status=3)
    with pytest.raises(InputError, match=r"after: .* exited with status 3"):
        review_commands(*commands, tmp_path / "out", backend="torch", marked=True)
    assert {file.name for file in (tmp_path / "out").iterdir()} == {"before.db", "failed.db"}


def parity(before, after, tolerance=0.01):
    step = Step(lambda switches: {"result": torch.tensor(before if switches else after)}, graph=False)
    return check_parity({"prefill": step}, {"fused": False}, {}, tolerance)


def test_parity_gives_cosine_and_relative_error():
    assert parity([3.0, 4.0], [4.0, 3.0], 1) == pytest.approx({"results": 1, "cosine": 0.96, "relative_l2": 2**0.5 / 5})
    assert parity([0.0], [0.0], 0) == {"results": 1, "cosine": 1, "relative_l2": 0}


@pytest.mark.parametrize(
    ("before", "after"), [([1.0], [1.02]), ([1.0], [float("nan")]), ([0.0], [1e-9]), ([500], [501])]
)
def test_results_that_differ_are_refused(before, after):
    with pytest.raises(InputError, match="differ in prefill: result"):
        parity(before, after)


@pytest.mark.gpu
def test_on_a_gpu(tmp_path):
    sizes = {"layers": 2, "tokens": 4096, "batch": 4, "context": 4096}
    comparison = review_fusions(["m3-zero-copy"], tmp_path / "out", repeats=1, **sizes)
    assert any(change.verdict == "removed" for change in comparison.changes["prefill"].stages.values())
    assert comparison.parity.relative_l2 == 0
    assert all(comparison.untraced_ms("decode"))
    assert comparison.utilisation("prefill")
