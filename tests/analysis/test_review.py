"""What makes a comparison trustworthy: screening, cross-overs, drift and replaced stages."""

import itertools
import random

import pytest
from made_up_runs import write_run
from trace_writers import Program, write_nsys

from profile_run.analysis import compare, render, report
from profile_run.analysis.conditions import screen
from profile_run.analysis.verdicts import Sample, judge


def on_card(card="a", mhz=1700, shared=False, **throttling):
    reasons = {reason.replace("_", " "): share for reason, share in throttling.items()}
    return {"cards": [{"card": card, "sm_mhz": mhz, "shared": shared, "throttling": reasons}]}


@pytest.fixture
def capture(tmp_path):
    numbers = itertools.count()

    def make(stages, metadata=()):
        program, number = Program(), next(numbers)
        program.gpu_time += number
        for _ in range(3):
            with program.range("prefill"):
                for name, ns in stages.items():
                    program.stage(name, ns)
        result = report(write_nsys(program, tmp_path, name=str(number)))
        result.metadata.update(metadata)
        return result

    return make


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        (on_card(shared=True), "another process was using the card"),
        (on_card(heat=0.1), "the card was throttled (heat)"),
        (on_card(mhz=1300, power_cap=1), "the power cap held the clock at 1,300 MHz, against 1,700"),
    ],
)
def test_a_spoilt_capture_is_set_aside_visibly(capture, state, reason):
    capped = on_card(power_cap=1)
    before = [capture({"a": ns}, capped) for ns in (100_000, 100_100)]
    after = [capture({"a": 190_000}, state), *(capture({"a": ns}, capped) for ns in (90_000, 90_100))]
    comparison = compare(before, after)
    assert comparison.warnings == [f"Set aside: after, capture 1: {reason}."]
    assert comparison.changes["prefill"].total.after_ms_per_step == pytest.approx(0.09005)
    assert comparison.changes["prefill"].total.verdict == "faster"
    assert "2 captures before, 2 after, 1 set aside" in render(comparison)
    assert [run["set_aside"] for run in comparison.to_dict()["after"]["runs"]] == [reason, None, None]


def test_a_side_with_no_sound_capture_fails_no_gate(capture):
    comparison = compare(capture({"a": 100_000}, on_card()), capture({"a": 200_000}, on_card(shared=True)))
    assert comparison.regressions(1) == []
    assert "not judged" in comparison.warnings[-1]


def test_other_cards_and_clocks_are_flagged(capture):
    warnings = compare(capture({"a": 9}, on_card("a", 1980)), capture({"a": 9}, on_card("b", 1500))).warnings
    assert "different cards" in warnings[0] and "1,980 MHz before and 1,500 after" in warnings[1]


@pytest.mark.parametrize("value", [None, 3, "text", [1], {"prefill": "x"}, [{"card": 5}]])
def test_metadata_of_another_form_is_passed_over(capture, value):
    odd = dict.fromkeys(("cards", "parity", "untraced_ms", "costs", "ceilings", "fusions"), value)
    assert "faster" in render(compare(capture({"a": 90_000}, odd), capture({"a": 10_000}, odd)), "json")


def test_a_cross_over_takes_the_cards_out_of_the_interval(capture):
    speeds = {"a": 100_000, "b": 108_000}

    def side(share, known):
        runs = zip("abab", (0, 40, 100, 0) if share == 1 else (60, 0, 0, 90), strict=True)
        return [capture({"x": round(share * speeds[card]) + ns}, on_card(card) if known else {}) for card, ns in runs]

    assert compare(side(1, False), side(0.97, False)).changes["prefill"].total.verdict == "unclear"
    change = compare(side(1, True), side(0.97, True)).changes["prefill"].total
    assert change.verdict == "faster"
    assert -3.3 < change.low_percent < -3 < change.high_percent < -2.7


def test_a_lost_capture_takes_its_partner_on_that_card_with_it():
    screening = screen([on_card("a"), on_card("b")], [on_card("b", shared=True), on_card("a")])
    assert screening.kept == {"before": [0], "after": [1]}
    assert "no capture on card b" in screening.set_aside["before"][1]


@pytest.mark.parametrize("cards", [1, 2, 4])
def test_an_interval_holds_the_truth_19_times_in_20(cards):
    generator, held = random.Random(cards), 0
    for _ in range(600):
        offsets = [generator.gauss(0, 5000) for _ in range(cards)]
        before, after = (
            [
                Sample(5, 1, ns := generator.gauss(mean + offsets[n % cards], 500), ns, 0, str(n % cards))
                for n in range(4)
            ]
            for mean in (100_000, 103_000)
        )
        low, high = judge(before, after, rows=1).interval_ns
        held += low < 3000 < high
    assert 0.925 < held / 600 < 0.975


def test_one_capture_at_a_slower_clock_is_no_regression(capture):
    before = capture(dict.fromkeys("abcdef", 100_000))
    slow = {"a": 108_000, "b": 106_000, "c": 106_000, "d": 105_000, "e": 100_000, "f": 100_000}
    assert compare(before, capture(slow)).regressions(0) == []
    alone = dict.fromkeys("abcdef", 100_000) | {"a": 108_000}
    assert [line.split()[1] for line in compare(before, capture(alone)).regressions(0)] == ["a"]


def test_a_stage_is_shown_against_those_it_replaced(capture):
    before = capture({"q": 30_000, "norm": 5000, "kv": 20_000, "mlp": 900_000})
    comparison = compare(before, capture({"packed": 40_000, "norm": 5000, "mlp": 900_000}))
    assert comparison.headline()[0].startswith(
        "prefill: packed in place of q + kv 0.0500 → 0.0400 ms per step (−20.0%);"
    )
    (replacement,) = comparison.to_dict()["phases"]["prefill"]["replacements"]
    assert (replacement["before"]["calls_per_step"], replacement["verdict"]) == (2, "faster")
    worse = compare(before, capture({"packed": 60_000, "norm": 5000, "mlp": 900_000}))
    assert [line.split(" 0")[0] for line in worse.regressions(10)] == ["prefill: packed in place of q + kv"]


def test_a_stage_that_takes_over_its_childrens_work_is_shown_against_them(tmp_path):
    stays, goes = {("producer", "rope"): [7], ("plan", "select"): [5]}, {("plan", "copy"): [4]}
    split = write_run(tmp_path / "a.db", {("producer", "main"): [80], ("producer", "index"): [20], **stays, **goes})
    fused = write_run(tmp_path / "b.db", {("producer",): [90], **stays})
    headlines = [compare(*sides).headline()[0].split(";")[0] for sides in ((split, fused), (fused, split))]
    assert headlines == [
        "prefill: producer in place of main + index 0.3000 → 0.2700 ms per step (−10.0%)",
        "prefill: main + index in place of producer 0.2700 → 0.3000 ms per step (+11.1%)",
    ]
    assert [each.parent[-1] for each in compare(split, fused).changes["prefill"].replacements] == ["producer"]


def test_a_new_stage_that_takes_some_of_its_parents_kernels_is_not_called_a_cost(tmp_path):
    stays = {("mlp",): [50], ("norm",): [5]}
    plain = write_run(tmp_path / "a.db", {("in_proj",): [90, 10], **stays})
    narrow = write_run(tmp_path / "b.db", {("in_proj",): [10], ("in_proj", "fp8"): [60], **stays})
    headlines = [compare(*sides).headline()[0].split(";")[0] for sides in ((plain, narrow), (narrow, plain))]
    assert headlines == [
        "prefill: fp8 in place of part of in_proj 0.3000 → 0.2100 ms per step (−30.0%)",
        "prefill: part of in_proj in place of fp8 0.2100 → 0.3000 ms per step (+42.9%)",
    ]


def test_stages_of_one_name_are_told_apart_in_the_headline(tmp_path):
    stays = {(name,): [50] for name in "abcdefgh"}
    before = write_run(tmp_path / "a.db", {("layer", "norm"): [90], ("head", "norm"): [40], **stays})
    after = write_run(tmp_path / "b.db", {("layer", "norm"): [30], ("head", "norm"): [20], **stays})
    assert [each.name for each in compare(before, after).changes["prefill"].findings()] == [
        "layer / norm",
        "head / norm",
    ]


def test_namesakes_are_told_apart_by_the_nearest_parent_that_differs(tmp_path):
    stays = {(name,): [50] for name in "abcdefgh"}
    before = write_run(tmp_path / "a.db", {("text", "mlp", "norm"): [90], ("image", "mlp", "norm"): [40], **stays})
    after = write_run(tmp_path / "b.db", {("text", "mlp", "norm"): [30], ("image", "mlp", "norm"): [20], **stays})
    found = compare(before, after).changes["prefill"].findings()
    assert [each.name for each in found] == ["text / norm", "image / norm"]


def test_a_stage_is_set_against_the_ceilings(capture):
    saved = {
        "ceilings": {"bandwidth_tb_s": 4, "bf16_tflop_s": 800, "fp8_tflop_s": 1600},
        "costs": {"prefill": {"a": {"bytes": 2e8, "bf16_flops": 2e10, "fp8_flops": 8e10}, "absent": {"bytes": 1}}},
    }
    (row,) = compare(capture({"a": 500_000}), capture({"a": 100_000}, saved)).utilisation("prefill")
    assert (row.tb_s, row.bandwidth_percent, row.tflop_s, row.arithmetic_percent) == pytest.approx((2, 50, 1000, 75))
