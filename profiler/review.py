"""A review folder: one comparison as Markdown for a pull request, as JSON for scripts and as a dashboard."""

from collections.abc import Sequence
from pathlib import Path

from profile_run.analysis import Comparison, compare, render
from profile_run.dashboards import render_html

from .output import check_new_file, write_new_file


def write_review(before: Sequence[Path], after: Sequence[Path], directory: Path) -> Comparison:
    """Compare the runs, and write review.md, review.json and review.html. `directory` may already hold the runs."""
    directory.mkdir(parents=True, exist_ok=True)
    markdown, json, html = files = [directory / f"review.{suffix}" for suffix in ("md", "json", "html")]
    for file in files:
        check_new_file(file)
    comparison = compare(before, after)
    write_new_file(markdown, render(comparison, "markdown") + "\n")
    write_new_file(json, render(comparison, "json") + "\n")
    write_new_file(html, render_html(comparison))
    return comparison
