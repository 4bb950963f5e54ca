"""Recorded traces against figures that were worked out independently."""

import json
import lzma
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from trace_writers import PLANTED, SAMPLES, inferred_of, needs_samples, stages_of

from profile_run.analysis import compare, report
from profile_run.analysis.nsys_tool import find_nsys

PLANTED_FIGURES = json.loads((PLANTED / "expected.json").read_text())
SAMPLE_FIGURES = json.loads((SAMPLES / "expected.json").read_text()) if SAMPLES.is_dir() else {}
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize("name", PLANTED_FIGURES)
def test_planted_stages_match_to_the_nanosecond(name):
    phases = report(PLANTED / name).to_dict()["phases"]
    for phase, expected in PLANTED_FIGURES[name].items():
        rows = {stage["path"][-1]: stage for stage in phases[phase]["stages"]} | {phase: phases[phase]}
        found = {key: {"calls": row["calls"], "ns": row["ns"]} for key, row in rows.items()}
        found.pop("cub::DeviceRadixSort", None)
        if len(expected["stages"]) == 1:
            assert found.pop("unattributed") == found[phase]
        assert (phases[phase]["steps"], found) == (expected["steps"], expected["stages"])


def test_another_threads_copies_are_not_prefills():
    assert stages_of(report(PLANTED / "whole_run.sqlite.xz"), "other")["kv_offload"][0] == 40


def test_every_kind_of_range_and_graphs_with_branches():
    result = report(PLANTED / "edges.sqlite.xz")
    outside = {stage: calls for stage, (calls, _) in stages_of(result, "other").items() if stage != "unattributed"}
    markup = '</script><b>=1+1, "größe" | 注意'
    assert outside == {"in_domain": 3, "start_end": 4, "ends_elsewhere": 5, markup: 6, "never_closed": 7}
    decode = {stage: calls for stage, (calls, _) in stages_of(result, "decode").items()}
    assert decode == {"shared_expert": 18, "routed_experts": 27, "combine": 6}


def test_kineto_replays_split_like_those_of_nsys():
    kineto, nsys = report(PLANTED / "before.pt.trace.json.gz"), report(PLANTED / "before.sqlite.xz")
    calls = [{stage: calls for stage, (calls, _) in stages_of(each, "decode").items()} for each in (kineto, nsys)]
    assert calls[0] == calls[1]
    assert inferred_of(kineto, "decode") == set(calls[0])
    assert not inferred_of(nsys, "decode") and not inferred_of(kineto, "prefill")
    assert kineto.warnings == nsys.warnings == []


@pytest.mark.parametrize(("name", "advice"), [("graph_level", "--cuda-graph-trace=node"), ("late_start", "before the")])
def test_replays_kept_whole_say_how_to_record_better(name, advice):
    (warning,) = report(PLANTED / f"{name}.sqlite.xz").warnings
    assert "8 graph replays kept whole" in warning and advice in warning


def test_an_identical_run_is_never_faster_or_slower():
    comparison = compare(PLANTED / "before.sqlite.xz", PLANTED / "before_again.sqlite.xz")
    verdicts = {*comparison.stages.verdict, *comparison.kinds.verdict, *comparison.phases.verdict}
    assert verdicts == {"same", "unclear"}


def test_the_planted_fusion_is_the_only_finding():
    comparison = compare(PLANTED / "before.sqlite.xz", PLANTED / "after.sqlite.xz")
    called = comparison.stages.query("verdict not in ('same', 'unclear')")
    assert called[["phase", "stage", "verdict"]].to_numpy().tolist() == [
        ["prefill", "k2q_handoff", "removed"],
        ["decode", "k2q_handoff", "removed"],
    ]
    assert all("6 copies gone" in sentence for sentence in comparison.headline())


def test_stages_are_not_called_removed_because_one_side_cannot_see_them():
    comparison = compare(PLANTED / "before.sqlite.xz", PLANTED / "graph_level.sqlite.xz")
    assert set(comparison.stages.query("phase == 'decode'").verdict) == {"unclear"}
    assert any("only one side splits" in warning for warning in comparison.warnings)
    assert "copies" not in " ".join(comparison.headline())


def test_the_pandas_example_runs():
    traces = [PLANTED / "before.sqlite.xz", PLANTED / "after.sqlite.xz"]
    output = subprocess.check_output([sys.executable, EXAMPLES / "analyse_in_pandas.py", *traces], text=True)
    assert output.count("removed") == 2 and "waited for the host" in output


def test_printing_a_report_imports_neither_pandas_nor_torch():
    program = "import sys, profile_run.analysis as a; a.render(a.report(sys.argv[1])); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program, PLANTED / "edges.sqlite.xz"], text=True).split()
    assert "numpy" in modules and not {"pandas", "torch", "plotly"} & set(modules)


@pytest.mark.skipif(find_nsys() is None, reason="needs nsys")
def test_an_nsys_report_is_exported_out_of_sight(tmp_path):
    program = "import nvtx; nvtx.push_range('stage'); nvtx.pop_range()"
    command = [
        find_nsys(),
        "profile",
        "-t",
        "nvtx",
        "-s",
        "none",
        "-o",
        tmp_path / "run",
        sys.executable,
        "-c",
        program,
    ]
    subprocess.run(command, check=True, capture_output=True)
    assert len(report(tmp_path / "run.nsys-rep").trace.ranges) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["run.nsys-rep"]


@needs_samples
@pytest.mark.parametrize("name", SAMPLE_FIGURES)
def test_sample_totals(name):
    expected, result = SAMPLE_FIGURES[name], report(SAMPLES / name)
    document = result.to_dict()
    for category, total in document["totals"].items():
        assert total == {"calls": expected.get(f"{category}_count", 0), "ns": expected.get(f"{category}_ns", 0)}
    top_level = [stage for phase in document["phases"].values() for stage in phase["stages"] if len(stage["path"]) == 1]
    assert sum(stage["ns"] for stage in top_level) == sum(total["ns"] for total in document["totals"].values())
    if "2021" not in name:  # whose annotations the expected figures count as operators
        assert len(result.trace.ranges) == expected["user_ranges"]


@needs_samples
@pytest.mark.parametrize(
    ("name", "phase"),
    [
        ("kineto-cuda/b200_inference_eager.json.gz", "prefill"),
        ("kineto-cuda/bert_h100.json.gz", "step"),
        ("kineto-rocm/bert_mi300x.json.gz", "step"),
        ("kineto-rocm/qwen_mi300x.json.gz", "step"),
        ("kineto-rocm/sglang_decode_graph.json.gz", "decode"),
        ("kineto-rocm/vllm_decode_graph.json.gz", "decode"),
        ("rocprofv3-csv/llm_decode", "all"),
        ("planted/qwen3_generate.sqlite.xz", "all"),
    ],
)
def test_inference_traces_have_a_phase_and_known_kinds(name, phase):
    result = report(SAMPLES / name)
    assert next(iter(result.breakdown)) == phase
    assert result.kinds.query("kind == 'other'").ns.sum() <= 0.1 * result.kinds.ns.sum()


@needs_samples
def test_backward_kernels_take_the_main_threads_range():
    result = report(SAMPLES / "nsys/train_fwd_bwd.sqlite.xz")
    backward = "Run Benchmark/Warm-up/Warm-up Step */Backward"
    assert stages_of(result, "all")[backward][0] > 7000 and backward in inferred_of(result, "all")


@needs_samples
def test_without_hip_calls_a_kernel_belongs_to_the_range_whose_id_it_carries():
    stages = stages_of(report(SAMPLES / "rocprofv3-csv/markers_and_kernels"), "all")
    assert stages == {"outer": (3, 18476), "outer/launch": (3, 18476)}


@needs_samples
def test_rocprof_v1_json_gives_the_stages_of_its_database():
    database, chrome = (report(SAMPLES / f"rocprof-legacy/kokkos_roctx_results.{suffix}") for suffix in ("db", "json"))
    assert stages_of(chrome, "all") == stages_of(database, "all")
    assert stages_of(database, "all")["Atomic Loop"][0] == 2


@needs_samples
def test_ranges_and_calls_come_through_rocpds_real_views(tmp_path):
    path = tmp_path / "results.db"
    path.write_bytes(lzma.decompress((SAMPLES / "rocpd/flydsl_kernels_results.db.xz").read_bytes()))
    with closing(sqlite3.connect(path)) as database, database:
        (suffix,) = database.execute("select value from rocpd_metadata where tag = 'uuid'").fetchone()
        owner = database.execute("select nid, pid, tid from rocpd_kernel_dispatch").fetchone()
        regions = [
            (9000, "MARKER_CORE_RANGE_API", "roctxThreadRangeA", 900, 10, 50, '{"message": "copy_in"}'),
            (9010, "HIP_RUNTIME_API_EXT", "hipMemcpy", 1, 20, 30, "{}"),
        ]
        for key, category, name, stack_id, start, end, details in regions:
            database.execute(f"delete from rocpd_string{suffix} where string in (?, ?)", (category, name))
            database.execute(
                f"insert into rocpd_string{suffix} (id, string) values (?, ?), (?, ?)", (key, category, key + 1, name)
            )
            database.execute(
                f"insert into rocpd_event{suffix} (id, category_id, stack_id, extdata) values (?, ?, ?, ?)",
                (key, key, stack_id, details),
            )
            columns = "nid, pid, tid, start, end, name_id, event_id"
            database.execute(
                f"insert into rocpd_region{suffix} ({columns}) values (?, ?, ?, ?, ?, ?, ?)",
                (*owner, start, end, key + 1, key),
            )
    assert stages_of(report(path), "all")["copy_in"] == (1, 26450)


@needs_samples
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("nsys/no_cuda.sqlite", "No CUDA events collected"),
        ("kineto-cuda/cpu_only.json.gz", "no CUDA or HIP calls"),
        ("rocprof-legacy/vcopy_mangled_timestamps.csv", "a spreadsheet rounded the timestamps"),
    ],
)
def test_a_trace_without_gpu_time_says_why(name, cause):
    assert cause in " ".join(report(SAMPLES / name).warnings)
