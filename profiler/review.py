"""A review folder: one comparison as Markdown for a pull request, as JSON for scripts and as a dashboard."""

from collections.abc import Sequence
from pathlib import Path

from profile_run.analysis import Comparison, compare, render

from .output import check_new_file, write_new_file


def variant_names(fusions: Sequence[Sequence[str]]) -> list[str]:
    """What the saved runs of variants with these fusions are called: before, with-1-NAME, with-2-NAME..., after."""
    return ["before", *(f"with-{len(applied)}-{applied[-1]}" for applied in fusions[1:-1]), "after"]


def write_review(
    before: Sequence[Path], after: Sequence[Path], directory: Path, between: Sequence[Sequence[Path]] = ()
) -> Comparison:
    """Compare the runs, and write review.md, review.json and review.html. `directory` may already hold the runs."""
    from profile_run.dashboards import render_html

    directory.mkdir(parents=True, exist_ok=True)
    markdown, json, html = files = [directory / f"review.{suffix}" for suffix in ("md", "json", "html")]
    for file in files:
        check_new_file(file)
    comparison = compare(before, after, between=between)
    write_new_file(markdown, render(comparison, "markdown") + "\n")
    write_new_file(json, render(comparison, "json") + "\n")
    write_new_file(html, render_html(comparison))
    return comparison
