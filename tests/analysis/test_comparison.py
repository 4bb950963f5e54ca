import itertools
import random

import pytest
from trace_writers import Program, write_nsys

from profile_run.analysis import InputError, compare, report
from profile_run.analysis.verdicts import Sample, judge, student_t


@pytest.fixture
def capture(tmp_path):
    """A report of `steps` steps, each with a kernel for each of `stages`, which maps names to nanoseconds."""
    numbers = itertools.count()

    def make(stages, steps=8, label="prefill"):
        program, number = Program(), next(numbers)
        program.gpu_time += number
        for _ in range(steps):
            with program.range(label):
                for name, ns in stages.items():
                    program.stage(name, ns)
        return report(write_nsys(program, tmp_path, name=str(number)))

    return make


def verdicts(comparison):
    return dict(zip(comparison.stages.stage, comparison.stages.verdict, strict=True))


def test_figures_are_per_step_however_many_steps_a_side_has(capture):
    before = capture({"gemm": 100_000, "selector": 6_264_000, "copy": 3000, "k2q": 6000}, steps=4)
    after = capture({"gemm": 100_100, "selector": 3_951_000, "fused": 1000, "k2q": 6360}, steps=6)
    comparison = compare(before, after)
    assert list(verdicts(comparison).items()) == [
        ("gemm", "same"),
        ("selector", "faster"),
        ("fused", "added"),
        ("copy", "removed"),
        ("k2q", "unclear"),
    ]
    assert comparison.to_dict()["phases"]["prefill"]["stages"][1] == {
        "path": ["selector"],
        "before": {"calls_per_step": 1, "ms_per_step": 6.264},
        "after": {"calls_per_step": 1, "ms_per_step": 3.951},
        "change_percent": pytest.approx(100 * (3951 / 6264 - 1)),
        "interval_percent": None,
        "verdict": "faster",
    }
    (headline,) = comparison.headline()
    assert headline.startswith("prefill: selector 6.264 → 3.951 ms per step (−36.9%)") and "1 copy gone" in headline


def test_the_gate_needs_a_confident_regression_past_its_limit(capture):
    comparison = compare(capture({"a": 100_000, "b": 6000}), capture({"a": 120_000, "b": 6400}))
    assert [line.split()[1] for line in comparison.regressions(5)] == ["whole", "a"]
    assert comparison.regressions(25) == []


def test_the_gate_sees_lost_overlap(capture, tmp_path):
    program = Program()
    for _ in range(4):
        with program.range("prefill"), program.range("a"):
            program.launch("kernel", 100_000)
            program.launch("kernel", 100_000, start=program.gpu_time - 100_000, stream=8)
    comparison = compare(write_nsys(program, tmp_path), capture({"a": 100_000, "b": 100_000}))
    assert comparison.regressions(5) == ["prefill: busy time 0.1000 → 0.2000 ms per step (+100.0%)"]


def test_repeats_find_what_one_capture_cannot(capture):
    before = [capture({"a": ns}) for ns in (100_000, 100_200, 99_800)]
    after = [capture({"a": ns}) for ns in (103_000, 103_200, 102_800)]
    assert verdicts(compare(before[0], after[0])) == {"a": "unclear"}
    (row,) = compare(before, after).stages.to_dict("records")
    margin = 2.776 * 0.2 * (2 / 3) ** 0.5  # Student's t for 4 degrees of freedom, times the standard error
    assert (row["low_percent"], row["high_percent"]) == pytest.approx((3 - margin, 3 + margin), abs=1e-3)
    assert row["verdict"] == "slower"


def test_one_capture_given_twice_is_not_a_repeat(capture):
    before, after = capture({"a": 100_000}), capture({"a": 102_000})
    comparison = compare([before, before], [after, after])
    assert verdicts(comparison) == {"a": "unclear"} and "given twice" in comparison.warnings[0]


@pytest.mark.parametrize(("after_steps", "verdict"), [(4, "faster"), (6, "unclear")])
def test_totals_without_steps_are_judged_only_for_equal_repetitions(capture, after_steps, verdict):
    comparison = compare(capture({"a": 100_000}, 4, "loop"), capture({"a": 50_000}, after_steps, "loop"))
    assert verdicts(comparison)["a"] == verdict
    assert bool(comparison.warnings) == (verdict == "unclear")


def test_steps_of_another_size_are_not_judged(capture):
    comparison = compare(
        capture({"a": 100_000}, 2, "step[DECODE bs=32]"), capture({"a": 50_000}, 2, "step[DECODE bs=8]")
    )
    assert verdicts(comparison) == {"a": "unclear"} and "32 sequences before and 8 after" in comparison.warnings[0]


def test_other_circumstances_are_flagged(capture):
    before, after = capture({"a": 1}), capture({"a": 1})
    before.metadata.update(gpu="H200", versions={"torch": "2.11", "triton": "3.6"}, fusions=[])
    after.metadata.update(gpu="H100", versions={"torch": "2.12", "triton": "3.6"}, fusions=["x"])
    assert compare(before, after).warnings == [
        "The captures differ in gpu: H200 against H100.",
        "The captures differ in versions torch: 2.11 against 2.12.",
    ]


def test_sides_that_cannot_be_compared(capture):
    with pytest.raises(InputError, match="no phase in common"):
        compare(capture({"a": 1}), capture({"a": 1}, label="decode"))
    with pytest.raises(InputError, match="after: has no GPU time"):
        compare(capture({"a": 1}), capture({}))


def test_longer_kernels_that_overlap_more_are_not_called_slower():
    assert judge([Sample(8, 2, 100_000, 100_000, 0)], [Sample(8, 2, 150_000, 90_000, 0)], rows=1).verdict == "unclear"


def test_unsteady_steps_widen_the_noise():
    assert (
        judge([Sample(4, 1, 100_000, 100_000, 30_000)], [Sample(4, 1, 80_000, 80_000, 30_000)], 1).verdict == "unclear"
    )


def test_repeats_rarely_call_pure_noise_in_any_of_many_rows():
    generator, rows, reviews = random.Random(0), 20, 200

    def side():
        return [Sample(8, 1, ns, ns, 0) for ns in (generator.gauss(100_000, 1500) for _ in range(4))]

    def calls_something():
        return any(judge(side(), side(), rows).verdict in ("faster", "slower") for _ in range(rows))

    assert sum(calls_something() for _ in range(reviews)) <= 0.05 * reviews


@pytest.mark.parametrize(("freedom", "expected"), [(1, 12.706), (2, 4.303), (3, 3.182), (10, 2.228), (120, 1.980)])
def test_students_t_matches_its_table(freedom, expected):
    assert student_t(0.05, freedom) == pytest.approx(expected, abs=1e-3)
