"""What holds for the tree as a whole."""

import ast
import re
import tomllib
from pathlib import Path

import pytest

from profile_run.analysis import render
from profile_run.profiler.demo import run_demo

ROOT = Path(__file__).parents[1]
FORBIDDEN = {
    "kernels": ("profile_run.analysis", "profile_run.dashboards", "profile_run.profiler", "pandas"),
    "analysis": ("profile_run.kernels", "profile_run.dashboards", "profile_run.profiler", "torch", "triton"),
    "dashboards": ("profile_run.kernels", "profile_run.profiler", "torch", "triton"),
}


def imported_names(path):
    package = ("profile_run", *path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            yield from (".".join(filter(None, (*base, node.module, alias.name))) for alias in node.names)


@pytest.mark.parametrize("folder", FORBIDDEN)
def test_imports_go_one_way(folder):
    imports = [(path.name, name) for path in (ROOT / folder).rglob("*.py") for name in imported_names(path)]
    assert imports
    assert [pair for pair in imports if pair[1].startswith(FORBIDDEN[folder])] == []


def test_every_package_is_installed():
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["tool"]["setuptools"]["packages"]
    sources = [path for folder in (*FORBIDDEN, "profiler") for path in (ROOT / folder).rglob("*.py")]
    assert set(listed) == {".".join(("profile_run", *path.relative_to(ROOT).parts[:-1])) for path in sources}


def test_links_in_the_manual_lead_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").glob("*.md")):
        for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8").lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings], page.name


def test_the_readme_shows_what_the_demo_prints(tmp_path):
    printed = {tuple(line.split()) for line in render(run_demo(tmp_path), "table").splitlines()}
    shown = re.search(r"```text\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    assert "selector" in shown
    assert [line for line in shown.splitlines() if tuple(line.split()) not in printed] == []
