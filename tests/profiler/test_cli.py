import csv
import json
import lzma
import re
import signal
import subprocess
import sys
import types
from pathlib import Path

import pytest
import typer
from made_up_runs import AFTER, BEFORE, write_run

from profile_run.analysis import InputError, compare
from profile_run.analysis.tables import Column, Table
from profile_run.profiler import cli, demo, fusion
from profile_run.profiler.backends import BACKENDS, CaptureError
from profile_run.profiler.catalog import FUSIONS, WORKLOADS
from profile_run.profiler.review import write_review

DOCS = Path(__file__).parents[2] / "docs"
COMMANDS = typer.main.get_command(cli.app).commands


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command line in this process and in an empty folder. Returns the status and both streams."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(cli.logging.getLogger("profile_run"), "handlers", [])

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["profile-run", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code, *capsys.readouterr()

    return run


@pytest.fixture(scope="module")
def before(tmp_path_factory):
    return write_run(tmp_path_factory.mktemp("runs") / "before.db", BEFORE)


@pytest.fixture(scope="module")
def after(before):
    return write_run(before.with_name("after.db"), AFTER)


def test_report_prints_only_its_result_and_writes_the_dashboard(run, before):
    status, out, err = run("report", before, "--format", "json", "--html", "report.html")
    assert (status, err) == (0, "")
    assert json.loads(out)["phases"]["prefill"]["calls"] == 3 * 3 * 9
    assert "sparse_planning" in Path("report.html").read_text(encoding="utf-8")


def test_rules_reach_both_commands(run, before, after):
    Path("rules.toml").write_text("not toml")
    for arguments in (["report", before], ["compare", before, after]):
        status, _, err = run(*arguments, "--rules", "rules.toml")
        assert status == 2
        assert "rules.toml" in err


def test_compare_takes_repeats(run, tmp_path, before, after):
    again = [
        write_run(tmp_path / f"{number}.db", stages | {("o_proj",): [841]})
        for number, stages in enumerate((BEFORE, AFTER))
    ]
    sides = ["--before", before, "--before", again[0], "--after", after, "--after", again[1]]
    document = json.loads(run("compare", *sides, "--format", "json")[1])
    assert (document["before"]["captures"], document["after"]["captures"]) == (2, 2)


def test_the_gate_fails_only_past_its_threshold(run, before, after):
    assert run("compare", before, after, "--fail-if-slower", 0)[0] == 0
    assert run("compare", after, before, "--fail-if-slower", 250)[0] == 0
    status, out, err = run("compare", after, before, "--fail-if-slower", 150)
    assert status == 1
    assert "selector" in out
    assert re.search(r"slower by more than 150%: prefill: .*selector .*\+200\.0%", err)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("report [red]gone[/red]", "[red]gone[/red]"),
        ("report gone --html mine.txt", "mine.txt: already exists"),
        ("report gone --html nowhere/page.html", "there is no folder nowhere"),
        ("compare one", "give either BEFORE and AFTER"),
        ("compare one two --after three", "give either BEFORE and AFTER"),
        ("compare --before one", "give either BEFORE and AFTER"),
        ("compare one two --fail-if-slower nan", "percentage of 0 or more"),
        ("fusion", "give either --all or some of these fusions: m3-selector"),
        ("serve m3-selector --requests 0", "requests must be at least 1"),
        ("serve m3-selector --step-tokens 4", "cannot decode 16 requests at once"),
        ("export gone -o mine.txt", "mine.txt: already exists"),
        ("capture --before true", "give either a command, or --before and --after"),
        ("capture --repeats 2 true", "only those take --repeats"),
        ("capture --before true --after 'open", "no closing quotation"),
        ("capture --before true --after no-such-program", "no-such-program: no such program"),
        ("fusion m4", "no fusion 'm4'"),
        ("fusion m3-selector -o .", "already exists"),
        ("fusion --all --tokens 200000", "tokens must be from 1 to 131072"),
        ("fusion --all -o mine.txt", "already exists"),
        ("capture --backend torch --marked -o mine.txt/below -- true", "mine.txt/below: Not a directory"),
        ("capture -- no-such-program --help", "no-such-program: no such program"),
    ],
)
def test_bad_input_is_one_line_and_changes_nothing(run, tmp_path, arguments, message):
    Path("mine.txt").write_text("mine")
    status, out, err = run(*arguments.split())
    assert (status, out) == (2, "")
    assert err.startswith("error: ")
    assert err.count("\n") == 1
    assert message in err
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("mine.txt", "mine")]


def test_a_capture_of_a_failing_program_prints_its_trace_and_fails(run):
    program = "touch $PROFILE_RUN_SCRATCH/rank.pt.trace.json; exit 5"
    status, out, err = run("capture", "--backend", "torch", "--marked", "sh", "-c", program)
    assert (status, out) == (2, "capture/rank.pt.trace.json\n")
    assert "warning: sh exited with status 5" in err


def test_demo_runs_twice_and_says_where_it_was_recorded(run, tmp_path, monkeypatch, before, after):
    monkeypatch.setattr(demo, "RECORDINGS", tmp_path)
    for saved in (before, after):
        Path(f"{saved.name}.xz").write_bytes(lzma.compress(saved.read_bytes()))
    for folder in (Path("demo"), Path("demo-2")):
        status, out, err = run("demo", "--format", "markdown")
        assert status == 0
        assert "recordings made on Made-up GPU" in err
        assert (folder / "review.md").read_text(encoding="utf-8") == out
        assert "3 copies gone" in json.loads((folder / "review.json").read_bytes())["headline"][0]
        assert "3 copies gone" in (folder / "review.html").read_text(encoding="utf-8")
    assert run("demo", "-o", "demo")[0] == 2


def test_a_review_is_not_written_over_any_part_of_another(tmp_path, before, after):
    (tmp_path / "review.html").write_text("mine")
    with pytest.raises(InputError, match=r"review\.html: already exists"):
        write_review([before], [after], tmp_path)
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("review.html", "mine")]


def test_all_fusions_are_one_document_with_a_folder_for_each_workload(run, monkeypatch, before, after):
    calls, comparison = [], compare(before, after)

    def review_fusions(names, directory, **options):
        calls.append((names, directory, options["tokens"], options["in_turn"], options["repeats"]))
        options["progress"]("capturing")
        return comparison

    monkeypatch.setattr(fusion, "review_fusions", review_fusions)
    status, out, err = run("fusion", "--all", "--tokens", 512, "--repeats", 2, "--format", "json")
    own = {name: [each for each in FUSIONS if FUSIONS[each].workload == name] for name in WORKLOADS}
    assert status == 0
    assert set(json.loads(out)) == set(WORKLOADS)
    assert sorted(calls) == sorted((names, Path("review", name), 512, True, 2) for name, names in own.items())
    assert "capturing" in err
    rows = list(csv.DictReader(run("fusion", "--all", "--format", "csv")[1].splitlines()))
    assert {(row["workload"], row["phase"]) for row in rows} == {(w, p) for w in own for p in ("prefill", "decode")}


def test_history_follows_a_stage_until_it_is_gone(run, before, after):
    status, out, _ = run(
        "history", "sparse_planning/k2q_handoff", before, after, "--format", "json", "--html", "h.html"
    )
    points = [(point["phase"], point["ms_per_step"], point["change_percent"]) for point in json.loads(out)["points"]]
    assert (status, points) == (
        0,
        [("prefill", 0.012, None), ("prefill", 0, -100), ("decode", 0.0006, None), ("decode", 0, -100)],
    )
    assert "across runs" in Path("h.html").read_text(encoding="utf-8")
    assert "none of the runs has a stage or phase 'handoff'" in run("history", "handoff", before)[2]


def test_export_writes_a_step(run, before):
    assert run("export", before, "--phase", "decode", "--step", 1)[:2] == (0, "step.json\n")
    assert "decode #1" in json.loads(Path("step.json").read_bytes())["traceEvents"][0]["args"]["name"]
    assert "no step 3 in prefill" in run("export", before, "--step", 3, "-o", "other.json")[2]
    assert not Path("other.json").exists()


def test_bench_prints_the_cases_asked_for(run, monkeypatch):
    def run_benchmarks(cases, progress):
        rows = [{"case": case} for case in cases]
        return types.SimpleNamespace(table=lambda: Table([Column("case")], rows), to_dict=lambda: {"cases": rows})

    monkeypatch.setattr("profile_run.profiler.benchmarks.run_benchmarks", run_benchmarks)
    assert run("bench", "a", "b", "--format", "csv")[1] == "case\na\nb\n"
    assert json.loads(run("bench", "a", "--format", "json")[1]) == {"cases": [{"case": "a"}]}


def test_list_names_the_catalog(run):
    assert [row["name"] for row in json.loads(run("list", "--format", "json")[1])] == [*WORKLOADS, *FUSIONS]


def test_doctor_tells_broken_from_missing(run, tmp_path, monkeypatch):
    def check():
        raise CaptureError("cannot load libdw.so.1")

    monkeypatch.setattr(BACKENDS["nsys"], "check", check)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("ROCM_PATH", str(tmp_path))
    status, out, _ = run("doctor", "--format", "json")
    findings = {row["check"]: (row["status"], row["detail"]) for row in json.loads(out)}
    assert status == 0
    assert findings["nsys back end"] == ("broken", "cannot load libdw.so.1")
    assert [findings[f"{name} back end"][0] for name in ("rocprofv3", "torch")] == ["missing", "ok"]
    assert findings["capture command"][0] == "missing"


def run_without(modules, *arguments):
    start = f"import sys; sys.modules.update(dict.fromkeys({modules})); from profile_run.profiler import __main__"
    return subprocess.run([sys.executable, "-c", start, *arguments], capture_output=True, text=True)


def test_help_imports_nothing_heavy():
    result = run_without(["numpy", "pandas", "plotly", "torch"], "--help")
    assert result.returncode == 0
    assert all(name in result.stdout for name in COMMANDS)


def test_a_plain_install_analyses_and_names_the_extra_for_the_rest(tmp_path, before, after):
    extra = ["torch", "triton", "nvtx"]
    for arguments in (["list"], ["doctor"], ["compare", before, after, "--html", tmp_path / "page.html"]):
        assert run_without(extra, *arguments).returncode == 0
    for arguments in (["fusion", "m3-selector"], ["bench"]):
        result = run_without(extra, *arguments)
        assert result.returncode == 2
        assert result.stderr == "error: running kernels needs torch, triton, nvtx: pip install 'profile-run[kernels]'\n"


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_and_option_is_documented(name):
    common, *sections = (DOCS / "commands.md").read_text(encoding="utf-8").split("\n## `")
    (section,) = [section for section in sections if section.startswith(f"{name}`")]
    options = [parameter.opts[0] for parameter in COMMANDS[name].params if parameter.opts[0].startswith("--")]
    assert [option for option in options if option not in common + section] == []


def test_output_that_the_terminal_cannot_encode_is_escaped(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    runs = write_run(tmp_path / "a.db", BEFORE), write_run(tmp_path / "b.db", AFTER)
    assert "\\u2192" in subprocess.check_output(
        [sys.executable, "-m", "profile_run.profiler", "compare", *runs], text=True
    )
