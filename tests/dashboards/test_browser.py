"""The page in headless Chromium. Every test also fails on a console error or a network request."""

import shutil

import pytest
from made_up_runs import AFTER, BEFORE, write_run, write_trace
from playwright.sync_api import sync_playwright

from profile_run.analysis import compare, render, report, stage_history
from profile_run.dashboards import render_html

MARKUP = "</script></textarea><b>x</b> &lt; %{y}"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
pytestmark = pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium")


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def show(browser, tmp_path):
    context = browser.new_context(viewport={"width": 1280, "height": 720}, offline=True)
    context.grant_permissions(["clipboard-read", "clipboard-write"])
    page, path, problems = context.new_page(), tmp_path / "page.html", []
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda request: request.url != path.as_uri() and problems.append(request.url))

    def show(result):
        path.write_text(render_html(result), encoding="utf-8")
        page.goto(path.as_uri())
        page.wait_for_selector("body[data-drawn]", timeout=90_000)
        assert page.locator(".plot").count() == page.locator(".plot:has(.point, .box)").count() > 0
        assert page.locator("body b").count() == 0
        return page

    yield show
    context.close()
    assert problems == []


def test_a_comparison_and_its_controls(show, tmp_path):
    saved = {
        "kernel": f"named{MARKUP}",
        "gpu": MARKUP,
        "cards": [{"card": MARKUP, "sm_mhz": 1980}],
        "ceilings": {"bandwidth_tb_s": 4, "bf16_tflop_s": 800, "fp8_tflop_s": 1600},
        "costs": {"prefill": {"selector": {"bytes": 36e6}}},
    }
    before = write_run(tmp_path / "before.db", BEFORE | {(MARKUP,): [500]}, **saved)
    after = write_run(tmp_path / "after.db", AFTER | {(MARKUP,): [100]}, fusions=[MARKUP], **saved)
    comparison = compare(before, after)
    page = show(comparison)

    assert page.inner_text(".headline").startswith(f"{MARKUP} faster in prefill and decode; selector faster in")
    assert max(card.bounding_box()["y"] + card.bounding_box()["height"] for card in page.locator(".card").all()) < 720
    assert MARKUP[:27] + "…" in page.locator(".ytick text").all_text_contents()
    assert page.locator("td:has(.meter)").all_inner_texts() == ["50%"]

    tree = page.locator(".sheet:has(.unfold)").first

    def names(depth):
        return tree.locator(f"tr[data-depth='{depth}']:visible .tree").all_inner_texts()

    in_order = ["qkv_proj", "index_proj", "sparse_planning", "o_proj", MARKUP]
    longest_first = ["qkv_proj", "o_proj", MARKUP, "index_proj", "sparse_planning"]
    for expected in (longest_first, longest_first[::-1], in_order):
        tree.get_by_text("after ms").click()
        assert names(1) == expected
        assert tree.locator("tr:has([title=sparse_planning]) + tr").get_attribute("data-depth") == "2"
    tree.locator("[title=selector] .toggle").click()
    assert names(3) == ["named"]
    tree.locator("[title=sparse_planning] .toggle").click()
    assert names(2) == names(3) == []
    tree.get_by_text("Show kernels").click()
    assert tree.locator(".kernel:visible").count() == 8
    tree.locator("input").fill("K2Q")
    assert (names(1), names(2)) == (["sparse_planning"], ["k2q_handoff", "k2q"])

    page.click("#copy")
    page.get_by_text("Copied").wait_for()
    assert page.evaluate("navigator.clipboard.readText()") == render(comparison, "markdown")

    colours = "['.ytick text', 'body'].map((s, n) => getComputedStyle(document.querySelector(s))[n ? 'color' : 'fill'])"
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(colours) == ["rgb(228, 233, 240)"] * 2
    page.click("#theme")
    assert page.evaluate(colours) == ["rgb(28, 36, 48)"] * 2


def test_a_timeline_names_its_records_and_zooms(show, tmp_path):
    page = show(report(write_run(tmp_path / "run.db", BEFORE)))
    plot = page.locator("figure:has-text('One step') .plot").first
    plot.scroll_into_view_if_needed()
    assert min(label.bounding_box()["x"] for label in plot.locator(".ytick text").all()) >= plot.bounding_box()["x"]
    bar = plot.locator(".point").first.bounding_box()
    x, y = bar["x"] + bar["width"] / 2, bar["y"] + bar["height"] / 2
    page.mouse.move(x, y)
    assert plot.locator(".hovertext").text_content() == "sm90_gemm950.0 µs"

    whole_ms = plot.evaluate("plot => plot.layout.xaxis.range[1]")
    page.mouse.down()
    page.mouse.move(x + 100, y, steps=3)
    page.mouse.up()
    assert plot.evaluate("plot => plot.layout.xaxis.range[1]") < whole_ms / 3


def test_a_report_of_ranks(show, tmp_path):
    traces = [write_trace(tmp_path / f"{n}.json", {("mlp",): [100 + 50 * (n == 2) + n]}, rank=n) for n in range(4)]
    page = show(report(*traces))
    assert page.locator(".note").get_by_text("Straggler: rank 2").first.is_visible()
    assert "rank 3" in page.locator(".xtick text").all_text_contents()


def test_a_history(show, tmp_path):
    runs = [write_run(tmp_path / f"{us}.db", {(MARKUP,): [us]}) for us in (30, 20, 10)]
    page = show(stage_history(MARKUP, runs))
    assert page.inner_text("h1") == f"{MARKUP} across runs"
    assert page.locator(".plot").first.locator(".point").count() == 3
