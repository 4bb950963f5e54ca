"""Every format, compression and way of saving gives the same answer, or one line that says why not."""

import bz2
import gzip
import json
import lzma
import re
import shutil
import sqlite3
from contextlib import closing

import pyarrow
import pytest
from trace_writers import (
    PLANTED,
    WRITERS,
    Program,
    kineto_events,
    stages_of,
    write_database,
    write_kineto,
    write_nsys,
    write_rocpd,
    write_rocprof_csv,
    write_rocprof_json,
    write_rocprof_v1_json,
    write_rpd,
)

from profile_run.analysis import InputError, nsys_tool, read_trace, report
from profile_run.analysis.readers import chrome_json, database, files

STAGES = {"layer_*": (8, 4444), 'layer_*/größe, "x"': (4, 4004), "layer_*/handoff": (4, 440)}
COMPRESSORS = {
    "gzip": gzip.compress,
    "xz": lzma.compress,
    "bzip2": bz2.compress,
    "zstandard": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
}


@pytest.fixture
def program():
    program = Program()
    for _ in range(2):
        with program.range("prefill"):
            for layer in range(2):
                with program.range(f"layer_{layer}"):
                    program.stage('größe, "x"', 1001, kernel="void gemm<1, 2>(int, int)")
                    with program.range("handoff"):
                        program.launch("MEMORY_COPY_HOST_TO_DEVICE", 110, "memcpy")
    return program


def refusal(*paths):
    with pytest.raises(InputError) as caught:
        read_trace(*paths)
    message = str(caught.value)
    assert "\n" not in message and paths[0].name in message
    return message


@pytest.mark.parametrize("write", [*WRITERS, write_rocprof_v1_json])
def test_one_program_reads_the_same_in_every_format(program, tmp_path, write):
    result = report(write(program.shuffled(0), tmp_path))
    assert stages_of(result, "prefill") == STAGES
    assert result.breakdown["prefill"].steps == 2 and result.warnings == []


def test_rocprof_v1_operations_that_start_together_take_the_arrows_in_turn(tmp_path):
    program = Program()
    for stage, ns in (("a", 100), ("b", 200), ("c", 400)):
        with program.range(stage):
            program.launch("kernel", ns, start=10_000_000)
    path = write_rocprof_v1_json(program, tmp_path)
    document = json.loads(path.read_bytes())
    document["traceEvents"].pop()  # the head of the last arrow
    path.write_text(json.dumps(document))
    assert stages_of(report(path), "all") == {"a": (1, 100), "b": (1, 200), "unattributed": (1, 400)}


@pytest.mark.parametrize(
    ("microseconds", "ns"),
    [
        ("8796093022207.999", 8796093022207999),
        ("8796093022208.001", 8796093022208001),
        ("1695835535123456.789", 1695835535123456789),
        ("1.0005", 1000),
        ("1.0015", 1002),
        ("1.5e3", 1500000),
        ('"12.345"', 12345),
    ],
)
def test_kineto_times_are_exact(tmp_path, microseconds, ns):
    event = f'{{"ph": "X", "cat": "kernel", "name": "k", "ts": {microseconds}, "dur": 1}}'
    (tmp_path / "trace.json").write_text(f'{{"traceEvents": [{event}]}}')
    assert read_trace(tmp_path / "trace.json").records.start.tolist() == [ns]


@pytest.mark.parametrize("write", WRITERS)
def test_a_trace_without_events_has_no_work(tmp_path, write):
    result = report(write(Program(), tmp_path))
    assert "no GPU work" in result.warnings[0]
    assert result.stages.empty and result.steps.empty and result.records.empty


@pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)
@pytest.mark.parametrize("write", [write_nsys, write_kineto, write_rocprof_json])
def test_formats_are_recognised_by_content(program, tmp_path, write, compress):
    packed = tmp_path / "no suffix ?#%20"
    packed.write_bytes(compress(write(program, tmp_path).read_bytes()))
    assert stages_of(report(packed), "prefill") == STAGES
    packed.write_bytes(packed.read_bytes()[:-40])
    assert "cut short" in refusal(packed)


def test_inputs_are_left_untouched(program, tmp_path):
    path = write_nsys(program, tmp_path, name="it's 100%25 ?mode=rw#")
    content = path.read_bytes()
    assert stages_of(report(path), "prefill") == STAGES
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == content


def test_large_files_are_read_in_pieces(program, tmp_path, monkeypatch):
    monkeypatch.setattr(database, "ROWS_PER_TASK", 3)
    assert stages_of(report(write_nsys(program, tmp_path)), "prefill") == STAGES
    events = kineto_events(program)
    for event in events:  # places that look like the end of an event
        event["args"] |= {"text": '}, {"ph": "X"', "list": [{"name": 1}, {"name": 2}], "huge": 2**80}
    document = {"traceEvents": events, "deviceProperties": [{"name": "H200"}] * 300}
    (tmp_path / "pieces.json").write_text(json.dumps(document))
    for size in (97, 256, 1000):
        monkeypatch.setattr(chrome_json, "BLOCK_BYTES", size)
        result = report(tmp_path / "pieces.json")
        assert stages_of(result, "prefill") == STAGES and result.metadata["gpu"] == "H200"


@pytest.mark.parametrize("block_bytes", [300, 2**20])
@pytest.mark.parametrize(
    ("written", "read"),
    [
        (b"a\x01b\nc", "a b c"),
        (b"caf\xe9", "caf\ufffd"),
        (b'say "hi", twice', 'say "hi", twice'),
        (rb"C:\Users\me\model.py", r"C:\Users\me\model.py"),
    ],
)
def test_kinetos_invalid_json_is_mended(program, tmp_path, monkeypatch, written, read, block_bytes):
    monkeypatch.setattr(chrome_json, "BLOCK_BYTES", block_bytes)
    path = write_kineto(program, tmp_path)
    content = path.read_bytes().replace(b"handoff", written)
    path.write_bytes(content.replace(b'"device": 0', b'"blocks per SM": inf, "group": , "device": 0'))
    stages = stages_of(report(path), "prefill")
    assert stages[f"layer_*/{read}"] == (4, 440) and stages['layer_*/größe, "x"'] == (4, 4004)


def test_ids_that_another_tool_wrote_as_decimals_or_text(program, tmp_path):
    path = write_kineto(program, tmp_path)
    content = path.read_text()
    for spelling in (r"\1: \2.0", r'\1: "\2"'):
        path.write_text(re.sub(r'("correlation"|"tid"|"pid"): (\d+)', spelling, content))
        assert stages_of(report(path), "prefill") == STAGES


def test_nanoseconds_since_1970_survive(tmp_path):
    path = tmp_path / "epoch.json"
    events = (
        f'{{"ph": "X", "cat": "kernel", "name": "k", "ts": 1712345678901234.{ns}, "dur": 0.001}}' for ns in (101, 104)
    )
    path.write_text(f"\ufeff[{', '.join(events)}]", encoding="utf-8")
    assert report(path).steps[["ns", "span_ns"]].to_numpy().tolist() == [[2, 4]]


def test_merged_kineto_ranks_keep_their_own_correlation_ids(program, tmp_path):
    events = [event | {"pid": f"[TP0{rank}] {event['pid']}"} for rank in (0, 1) for event in kineto_events(program)]
    (tmp_path / "merged.json").write_text(json.dumps({"traceEvents": events}))
    result = report(tmp_path / "merged.json")
    assert result.steps.process.tolist() == ["TP00", "TP00", "TP01", "TP01"] and result.warnings == []


def test_a_folder_is_a_set_of_ranks(program, tmp_path):
    write_kineto(program, tmp_path, "rank-0")
    program.stage("only_here", 1)
    (tmp_path / "host").mkdir()
    write_kineto(program, tmp_path / "host", "rank-1")
    (tmp_path / "log.txt").write_text("done")
    (tmp_path / "rank-2.json").touch()
    result = report(tmp_path)
    assert result.breakdown["prefill"].steps == 4 and stages_of(result, "prefill")["layer_*"] == (16, 8888)
    assert result.warnings == ["Passed over rank-2.json: the file is empty."]


def test_renamed_csv_files_are_still_one_set(program, tmp_path):
    folder = write_rocprof_csv(program, tmp_path)
    for number, path in enumerate(list(folder.iterdir())):
        path.rename(folder / f"sheet{number}.txt")
    assert stages_of(report(folder), "prefill") == STAGES


def test_one_run_in_several_forms_counts_once(program, tmp_path):
    write_rocprof_csv(program, tmp_path)
    write_rocprof_json(program, tmp_path)
    path = write_rocpd(program, tmp_path)
    path.with_suffix(".db.gz").write_bytes(gzip.compress(path.read_bytes()))
    assert stages_of(report(tmp_path, path), "prefill") == STAGES


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: re.sub(r'(?<=["\d]),(?=["\d])', ";", text),
        lambda text: re.sub(r'(?<=["\d]),(?=["\d])', "\t", text),
        lambda text: "My trace,,\n\n" + text + ",,,\n\n",
        lambda text: re.sub(r",(\d+)", r",\1.0", text).rstrip(),
    ],
    ids=["windows", "semicolons", "tabs", "title-and-empty-rows", "decimals"],
)
def test_csv_files_saved_again_read_the_same(program, tmp_path, resave):
    folder = write_rocprof_csv(program, tmp_path)
    for path in folder.iterdir():
        path.write_bytes(resave(path.read_text(encoding="utf-8")).encode())
    assert stages_of(report(folder), "prefill") == STAGES


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text.encode("utf-16"), "UTF-16"),
        (lambda text: text.replace("10000000", "1.00E+07").encode(), "exponent form"),
        (lambda text: text.replace("10000000", '"10,000,000"').encode(), "not a whole number"),
        (lambda text: text[:-30].encode(), "cut short"),
    ],
)
def test_spoilt_csv_files_are_refused(program, tmp_path, spoil, cause):
    path = write_rocprof_csv(program, tmp_path) / "100_kernel_trace.csv"
    path.write_bytes(spoil(path.read_text(encoding="utf-8")))
    assert cause in refusal(path) and cause in refusal(path.parent)


@pytest.mark.parametrize("write", [write for write in WRITERS if write is not write_rocprof_csv])
@pytest.mark.parametrize("share", [0.02, 0.5, 0.99])
def test_a_cut_file_is_refused_even_in_a_folder(program, tmp_path, write, share):
    path = write(program, tmp_path)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    assert "cut short" in refusal(path) and "cut short" in refusal(tmp_path)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (gzip.compress(b"", mtime=0), "empty"),
        (b"\x89PNG\r\n\x1a\n\x00", "not a trace"),
        (b"name,price\ntea,3\n", "not a trace"),
        (b'{"hidden_size": 6144}', "not a trace"),
        (b'{"traceEvents": [{"ph": "X", "cat": "v8", "name": "compile"}]}', "no events of the PyTorch profiler"),
        (b'{"traceEvents": [1, 2]}', "malformed"),
        (b'{"traceEvents": [{"ph": "X", "cat": "kernel", "ts": "soon"}]}', "malformed"),
        (b"SQLite format 3\x00" + bytes(1000), "damaged"),
    ],
)
def test_foreign_files(tmp_path, content, cause):
    (tmp_path / "input").write_bytes(content)
    assert cause in refusal(tmp_path / "input")


def test_missing_files_other_databases_and_empty_folders(tmp_path):
    assert "No such file" in refusal(tmp_path / "absent.sqlite")
    assert "no trace found" in refusal(tmp_path)
    assert "not one written by" in refusal(write_database(tmp_path / "shop.db", {"prices(name, price)": []}))


def test_an_nsys_report_without_nsys(tmp_path, monkeypatch):
    monkeypatch.setattr(nsys_tool, "find_nsys", lambda: None)
    (tmp_path / "run.nsys-rep").write_bytes(b"NVIDIA Tegra Profiler Report 1.")
    assert "needs nsys" in refusal(tmp_path / "run.nsys-rep")
    shutil.copy(PLANTED / "edges.sqlite.xz", tmp_path / "run.sqlite.xz")
    assert len(read_trace(tmp_path).records) == 83


def test_size_limits(tmp_path, monkeypatch):
    with (tmp_path / "huge.json").open("wb") as file:
        file.truncate(files.SIZE_LIMIT + 1)
    assert "limit of 16 GiB" in refusal(tmp_path / "huge.json")

    padding = gzip.compress(b" " * 2**24)
    (tmp_path / "bomb.gz").write_bytes(gzip.compress(b'{"traceEvents": [') + padding * 100)
    assert "250 times its size" in refusal(tmp_path / "bomb.gz")

    monkeypatch.setattr(files, "SIZE_LIMIT", 100_000)
    assert "unpacks to more than the limit" in refusal(PLANTED / "before.sqlite.xz")


def test_an_rpd_operation_takes_its_first_call_or_has_none(tmp_path):
    program = Program()
    program.stage("a", 100)
    program.stage("b", 200)
    path = write_rpd(program, tmp_path)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.executescript("delete from rocpd_api_ops; insert into rocpd_api_ops values (0, 2), (0, 1)")
    assert stages_of(report(path), "all") == {"a": (1, 100), "unattributed": (1, 200)}
    assert read_trace(path).processes == ["process 100"]
