import itertools
import json
import re

import plotly.graph_objects as go
import pytest
from made_up_runs import AFTER, BEFORE, write_run, write_trace

from profile_run.analysis import compare, report, stage_history
from profile_run.dashboards import render_html, selection
from profile_run.dashboards.plotly_bundle import plotly_js


def figures_of(page):
    figures = [json.loads(text) for text in re.findall(r'<script type="application/json">(.*?)</script>', page)]
    for figure in figures:
        go.Figure(figure)  # raises on anything that Plotly's schema does not have
    return figures


def rows_of(figure):
    return figure["layout"]["yaxis"]["ticktext"]


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return compare(write_run(folder / "before.db", BEFORE), write_run(folder / "after.db", AFTER, fusions=["fused"]))


def test_small_stages_get_a_scale_of_their_own(comparison):
    _, layer, planning, *_ = figures_of(render_html(comparison))
    assert rows_of(layer) == ["qkv_proj", "index_proj", "sparse_planning", "o_proj"]
    assert rows_of(planning) == ["block_scores", "selector", "k2q_handoff", "k2q"]
    before, after = planning["data"]
    assert before["x"] == pytest.approx([3 * us / 1000 for us in (36, 18, 4, 12)])
    assert after["x"] == pytest.approx([3 * us / 1000 for us in (36, 6, 0, 12)])
    assert "−66.7%" in after["text"][1]
    assert "removed" in after["text"][2]


def test_timelines_put_both_sides_on_one_axis(comparison):
    step, close_up = [figure for figure in figures_of(render_html(comparison)) if "offsetgroup" in figure["data"][0]][
        :2
    ]
    assert [len(side["x"]) for side in step["data"]] == [3 * 9, 3 * 8]
    assert rows_of(close_up) == ["block_scores", "selector", "k2q_handoff", "k2q"]
    assert close_up["layout"]["xaxis"]["title"]["text"] == "µs"
    assert [side["x"] for side in close_up["data"]] == [[36, 18, 4, 4, 3, 5], [36, 6, 4, 3, 5]]
    assert [side["base"][0] for side in close_up["data"]] == [0, 0]


def test_a_long_step_is_bounded_and_loses_no_time(tmp_path):
    names = [f"stage_{first}{second}" for first in "abcde" for second in "abcdef"]
    result = report(write_run(tmp_path / "run.db", {(name,): [2] * 40 for name in names}, steps=1))
    stages, _ = selection.entries_of(result, "prefill")
    timeline = selection.lay_out({"trace": result.one_step("prefill")}, stages)
    spans = timeline.spans["trace"]
    assert len(timeline.lanes) == selection.MOST_ROWS + 1
    assert selection.MOST_SPANS - len(timeline.lanes) < len(spans) <= selection.MOST_SPANS
    assert (spans.records.sum(), spans.ns.sum()) == (3 * 30 * 40, 3 * 30 * 40 * 2000)
    assert "Not drawn: 20 other stages" in render_html(result)


def test_lanes_of_one_name_are_told_apart(tmp_path):
    tree = {("send", "clone", "copy"): [2], ("receive", "clone", "copy"): [2], ("mlp",): [5]}
    result = report(write_run(tmp_path / "run.db", tree))
    timeline = selection.lay_out({"trace": result.one_step("prefill")}, selection.entries_of(result, "prefill")[0])
    assert timeline.lanes == ["send / copy", "receive / copy", "mlp"]


def test_a_trace_with_no_gpu_work_says_so(tmp_path):
    page = render_html(report(write_run(tmp_path / "run.db", {("idle",): []})))
    assert "The trace holds no GPU work" in page
    assert figures_of(page) == []


def test_the_waterfall_adds_up_to_the_whole_step(comparison):
    waterfall = figures_of(render_html(comparison))[0]
    assert rows_of(waterfall) == ["selector", "k2q_handoff", "everything else", "whole step"]
    assert waterfall["data"][0]["x"] == pytest.approx([-0.036, -0.012, 0, -0.048], abs=1e-9)
    assert waterfall["data"][0]["base"] == pytest.approx([0, -0.036, -0.048, 0])


def test_without_a_clear_change_the_waterfall_has_the_stages_that_differ_most(comparison, tmp_path):
    after = write_run(tmp_path / "after.db", BEFORE | {("o_proj",): [838], ("qkv_proj",): [951]})
    waterfall = figures_of(render_html(compare(comparison.before, after)))[0]
    assert rows_of(waterfall)[:2] == ["o_proj", "qkv_proj"]
    assert waterfall["data"][0]["x"] == pytest.approx([-0.006, 0.003, 0, 0, -0.003], abs=1e-9)
    assert len(set(waterfall["data"][0]["marker"]["color"])) == 1


def test_ranks_and_histories_draw_their_times(tmp_path):
    traces = [write_trace(tmp_path / f"{n}.json", {("mlp",): [100 * (n + 1)]}, rank=n) for n in range(2)]
    assert figures_of(render_html(report(*traces)))[-1]["data"][0]["y"] == pytest.approx([0.015, 0.03])
    assert figures_of(render_html(stage_history("mlp", traces)))[0]["data"][0]["y"] == pytest.approx([0.3, 0.6])


def test_both_edits_that_speed_up_plotly_apply():
    assert "this, (function () {" in plotly_js()
    assert ".register(loadTraceTypes([" in plotly_js()


def test_the_waterfall_is_by_fusion_where_they_were_applied_in_turn(comparison, tmp_path):
    middle = write_run(tmp_path / "middle.db", BEFORE | {("sparse_planning", "selector"): [6]}, fusions=["first"])
    after = write_run(tmp_path / "after.db", AFTER, fusions=["first", "second"])
    waterfall = figures_of(render_html(compare(comparison.before, after, between=[middle])))[0]
    assert rows_of(waterfall) == ["first", "second", "whole step"]
    assert waterfall["data"][0]["x"] == pytest.approx([-0.036, -0.012, -0.048])


def test_thousands_of_stages_with_long_names_stay_under_10_mb(tmp_path):
    names = ["".join(letters) + "x" * 200 for letters in itertools.product("abcdefghijkl", repeat=3)]
    run = write_run(tmp_path / "run.db", {(name,): [2] for name in names}, layers=1, steps=1)
    page = render_html(compare(run, run))
    assert len(page.encode()) < 10e6
    assert "Only the largest 600 stages" in page
