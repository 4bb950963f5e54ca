import csv
import io
import json

import pytest
from markdown_it import MarkdownIt
from trace_writers import PLANTED, Program, write_nsys

from profile_run.analysis import InputError, compare, render, report, stage_history
from profile_run.analysis.tables import FORMATS, Column, Table, format_table

AWKWARD = ["<b>a</b> | *b* _c_ `d` [e](f) &amp; \\ ~~g~~", "=cmd()", "@SUM(A1)", "[red]x[/red]", '"größe", 注意']


@pytest.fixture(scope="module")
def comparison():
    return compare(PLANTED / "before.sqlite.xz", PLANTED / "after.sqlite.xz")


def names_table(names):
    return Table([Column("name"), Column("ms", number_format="{:.1f}")], [{"name": name, "ms": -1.5} for name in names])


def test_markdown_shows_names_as_text():
    tokens = (
        MarkdownIt("commonmark")
        .enable(["table", "strikethrough"])
        .parse(format_table(names_table(AWKWARD), "markdown"))
    )
    cells = [token.children for token in tokens if token.type == "inline"]
    assert [[(part.type, part.content) for part in cell] for cell in cells[2::2]] == [
        [("text", name)] for name in AWKWARD
    ]


def test_csv_holds_no_formulas_and_keeps_numbers():
    rows = list(csv.reader(io.StringIO(format_table(names_table(AWKWARD), "csv"))))
    assert [row[0] for row in rows[1:]] == [AWKWARD[0], "'=cmd()", "'@SUM(A1)", *AWKWARD[3:]]
    assert {row[1] for row in rows[1:]} == {"-1.5"}


def test_text_aligns_wide_characters():
    assert format_table(names_table(["注意", "abcde"]), "table").splitlines() == [
        "name     ms",
        "-----  ----",
        "注意   -1.5",
        "abcde  -1.5",
    ]


@pytest.mark.parametrize("format", FORMATS)
def test_control_bytes_never_reach_the_terminal(tmp_path, format):
    program = Program()
    program.stage("\x1b[2Jwipe\r\x9b\u202e", 1000)
    result = report(write_nsys(program, tmp_path))
    for output in (render(result, format), render(compare(result, result), format)):
        assert "wipe" in output and all(character.isprintable() for character in output.replace("\n", ""))


def test_an_unknown_format_is_named(comparison):
    with pytest.raises(InputError, match="unknown format 'xml'"):
        render(comparison, "xml")


def test_the_comparison_table_fits_a_narrow_terminal(comparison):
    _, prefill, decode, _ = render(comparison).split("\n\n")
    assert max(map(len, (prefill + "\n" + decode).splitlines())) <= 80
    rows = [" ".join(line.split()) for line in prefill.splitlines()]
    assert "k2q_handoff 0.019 0.000 −100.0% 6 → 0 removed" in rows  # 149,150 ns in 8 steps
    assert "whole step 4.350 4.336 −0.3% 228 → 222 same" in rows


def test_csv_and_json_carry_unrounded_figures(comparison):
    rows = {(row["phase"], row["path"]): row for row in csv.DictReader(io.StringIO(render(comparison, "csv")))}
    assert float(rows["prefill", "layer_*/sparse_planning/selector"]["before_ms_per_step"]) == 4614983 / 8 / 1e6
    rows = list(csv.DictReader(io.StringIO(render(comparison.before, "csv"))))
    for section in ("total", "kind", "kernel"):
        assert sum(int(row["ns"]) for row in rows if (row["phase"], row["row"]) == ("decode", section)) == 2820623
    assert json.loads(render(comparison, "json")) == comparison.to_dict()


def test_a_long_table_says_what_it_leaves_out(tmp_path):
    program = Program()
    for number in range(100):
        program.stage(f"f{number}", 1000 + number)
    output = render(report(write_nsys(program, tmp_path)))
    assert "\nf99 " in output and "\nf39 " not in output and "Not shown: 40 smaller stages" in output


def test_a_trace_without_ranges_says_how_to_get_stages(tmp_path):
    program = Program()
    program.launch("kernel", 100)
    assert "For stages, open NVTX" in render(report(write_nsys(program, tmp_path, "bare")))
    program.stage("mlp", 100)
    assert "For stages" not in render(report(write_nsys(program, tmp_path, "marked")))


def test_a_history_names_the_runs_that_lack_a_phase(tmp_path):
    runs = []
    for phase in ("decode", "prefill"):
        program = Program()
        with program.range(phase):
            program.stage("mlp", 100)
        runs.append(write_nsys(program, tmp_path, phase))
    history = stage_history("decode", runs)
    assert [point.run for point in history.points] == [str(runs[0])]
    assert history.warnings == [f"{runs[1]} has no phase decode."]
