import html
import json
import os
import re
import shutil
import subprocess

import pytest
from made_up_runs import AFTER, BEFORE, write_run

from profile_run.analysis import compare, report
from profile_run.dashboards import render_html, selection

MARKUP = "</script><b>x</b> &lt; %{y}"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")

# Appended to the page: once it has loaded, replaces the body by what the browser made of it.
PROBE = """<script>addEventListener("load", () => setTimeout(() => {
  const all = (selector, root = document) => [...root.querySelectorAll(selector)];
  document.body.textContent = JSON.stringify({
    bars: all(".plot").map(plot => all(".point path", plot).length),
    ticks: all(".ytick text").map(tick => tick.textContent),
    cells: all("td").map(cell => cell.textContent),
    bold: all("body b").length,
    requests: performance.getEntriesByType("resource").map(request => request.name),
    cardsEnd: Math.max(...all(".card").map(card => card.getBoundingClientRect().bottom)),
    tickColour: getComputedStyle(document.querySelector(".ytick text")).fill,
    textColour: getComputedStyle(document.body).color,
  });
}, 200));</script>"""


def figures_of(page):
    return [json.loads(text) for text in re.findall(r'<script type="application/json">(.*?)</script>', page)]


def rows_of(figure):
    return figure["layout"]["yaxis"]["ticktext"]


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return compare(write_run(folder / "before.db", BEFORE), write_run(folder / "after.db", AFTER, fusions=["fused"]))


def test_small_stages_get_a_scale_of_their_own(comparison):
    layer, planning, *_ = figures_of(render_html(comparison))
    assert rows_of(layer) == ["qkv_proj", "index_proj", "sparse_planning", "o_proj"]
    assert rows_of(planning) == ["block_scores", "selector", "k2q_handoff", "k2q"]
    before, after = planning["data"]
    assert before["x"] == pytest.approx([3 * us / 1000 for us in (36, 18, 4, 12)])
    assert after["x"] == pytest.approx([3 * us / 1000 for us in (36, 6, 0, 12)])
    assert "−66.7%" in after["text"][1]
    assert "removed" in after["text"][2]


def test_timelines_put_both_sides_on_one_axis(comparison):
    step, close_up = [figure for figure in figures_of(render_html(comparison)) if "base" in figure["data"][0]][:2]
    assert [len(side["x"]) for side in step["data"]] == [3 * 9, 3 * 8]
    assert rows_of(close_up) == ["block_scores", "selector", "k2q_handoff", "k2q"]
    assert close_up["layout"]["xaxis"]["title"]["text"] == "µs"
    assert [side["x"] for side in close_up["data"]] == [[36, 18, 4, 4, 3, 5], [36, 6, 4, 3, 5]]
    assert [side["base"][0] for side in close_up["data"]] == [0, 0]


def test_a_long_step_is_bounded_and_loses_no_time(tmp_path):
    names = [f"stage_{first}{second}" for first in "abcde" for second in "abcdef"]
    result = report(write_run(tmp_path / "run.db", {(name,): [2] * 40 for name in names}, steps=1))
    stages, _ = selection.entries_of(result, "prefill")
    timeline = selection.lay_out({"trace": result.timeline("prefill")}, stages)
    spans = timeline.spans["trace"]
    assert len(timeline.lanes) == selection.MOST_ROWS + 1
    assert len(spans) == selection.MOST_SPANS
    assert (spans.records.sum(), spans.ns.sum()) == (3 * 30 * 40, 3 * 30 * 40 * 2000)
    assert "Not drawn: 20 other stages" in render_html(result)


def test_a_trace_with_no_gpu_work_says_so(tmp_path):
    page = render_html(report(write_run(tmp_path / "run.db", {("idle",): []})))
    assert "The trace holds no GPU work" in page
    assert figures_of(page) == []


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")
@pytest.mark.parametrize("dark_comparison", [False, True], ids=["light-report", "dark-comparison"])
def test_in_a_browser(tmp_path, dark_comparison):
    hostile = {"kernel": MARKUP, "gpu": MARKUP, "fusions": [MARKUP]}
    before = write_run(tmp_path / "before.db", BEFORE | {(MARKUP,): [500]}, **hostile)
    after = write_run(tmp_path / "after.db", AFTER | {(MARKUP,): [100]}, **hostile)
    page = render_html(compare(before, after) if dark_comparison else report(before))
    (tmp_path / "page.html").write_text(page + PROBE, encoding="utf-8")

    flags = "--headless --disable-gpu --no-first-run --disable-background-networking --disable-component-update"
    flags += " --disable-quic --disable-sync --enable-logging=stderr --window-size=1280,800 --virtual-time-budget=5000"
    flags += " --no-sandbox" * (os.geteuid() == 0) + " --force-dark-mode" * dark_comparison
    browser = subprocess.run(
        [CHROMIUM, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", tmp_path / "page.html"],
        capture_output=True,
        encoding="utf-8",
        timeout=90,
        check=True,
    )
    seen = json.loads(html.unescape(re.search(r"<body>(\{.*\})\s*</body>", browser.stdout)[1]))

    # The page's security policy makes any attempt on the network a console error, too.
    assert [line for line in browser.stderr.splitlines() if "CONSOLE" in line] == []
    assert seen["requests"] == []
    assert seen["bars"] == [sum(len(side["x"]) for side in figure["data"]) for figure in figures_of(page)]
    assert len(seen["bars"]) == 10
    assert MARKUP in seen["ticks"]
    assert MARKUP in seen["cells"]
    assert seen["bold"] == 0
    assert seen["cardsEnd"] < 650
    assert seen["tickColour"] == seen["textColour"] == ("rgb(228, 233, 240)" if dark_comparison else "rgb(28, 36, 48)")
