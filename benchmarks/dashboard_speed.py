"""Time how dashboards open in headless Chromium. Prints Markdown.

python benchmarks/dashboard_speed.py PAGE.html...
"""

import argparse
import shutil
import statistics
from pathlib import Path

from playwright.sync_api import Browser, sync_playwright

from profile_run.analysis.tables import Column, Table, format_table

MOMENTS = {"screen": "First screen, s", "first": "First chart, s", "last": "Last chart, s"}
# In milliseconds since the browser was asked for the page.
WATCH = """
window.moments = new Promise((resolve) => {
  let first;
  new MutationObserver(() => {
    if (!first && document.querySelector(".plot .point")) first = performance.now();
    if (document.body?.dataset.drawn === undefined) return;
    const [paint] = performance.getEntriesByName("first-contentful-paint");
    resolve({ screen: paint.startTime, first, last: performance.now() });
  }).observe(document, { subtree: true, childList: true, attributeFilter: ["data-drawn"] });
});
"""


def open_once(browser: Browser, path: Path) -> dict[str, float]:
    """In a context of its own, so that nothing is cached."""
    with browser.new_context(viewport={"width": 1280, "height": 800}, offline=True) as context:
        page = context.new_page()
        page.add_init_script(WATCH)
        page.goto(path.absolute().as_uri())
        return page.evaluate("moments")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pages", metavar="PAGE", nargs="+", type=Path)
    parser.add_argument("--times", type=int, default=5, help="loads of each page, of which the median counts")
    arguments = parser.parse_args()

    rows = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for path in arguments.pages:
            loads = [open_once(browser, path) for _ in range(arguments.times)]
            seconds = {moment: statistics.median(load[moment] for load in loads) / 1e3 for moment in MOMENTS}
            rows.append({"page": path.name, "mb": path.stat().st_size / 1e6, **seconds})
    times = [Column(moment, title, "{:.1f}") for moment, title in MOMENTS.items()]
    print(format_table(Table([Column("page", "Page"), Column("mb", "MB", "{:.1f}"), *times], rows), "markdown"))


if __name__ == "__main__":
    main()
