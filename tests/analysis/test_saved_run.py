import json
import lzma
import sqlite3
from contextlib import closing

import pytest
from trace_writers import PLANTED, Program, write_database, write_nsys

from profile_run.analysis import InputError, read_trace, render, report, save_run, saved_run


@pytest.fixture(scope="module")
def trace():
    return read_trace(PLANTED / "edges.sqlite.xz")


def test_format_1_still_opens_whole(trace):
    """format-1.db.xz was saved from edges.sqlite.xz. Never write it again: it stands for the runs that users keep."""
    saved = report(PLANTED / "format-1.db.xz")
    assert saved.records.equals(report(trace).records)
    assert saved.metadata["versions"] == {"torch": "2.11"} and saved.metadata["saved_run_format"] == 1


def test_metadata_joins_the_traces_own(trace, tmp_path):
    metadata = {"driver": "580.1'; drop table run; --", "workload": {"tokens": 8192}, "fusions": ["m3-selector"]}
    save_run(trace, tmp_path / "run.db", metadata)
    assert read_trace(tmp_path / "run.db").metadata == {**trace.metadata, **metadata, "saved_run_format": 1}
    assert trace.metadata["gpu"] == "NVIDIA H200"


def test_nothing_is_overwritten(trace, tmp_path):
    (tmp_path / "run.db").write_text("mine")
    with pytest.raises(InputError, match="already exists"):
        save_run(trace, tmp_path / "run.db", {})
    assert (tmp_path / "run.db").read_text() == "mine"


def test_a_failed_save_leaves_nothing(trace, tmp_path, monkeypatch):
    def interrupt(column):
        raise KeyboardInterrupt

    monkeypatch.setattr(saved_run, "_stored_name", interrupt)
    with pytest.raises(KeyboardInterrupt):
        save_run(trace, tmp_path / "run.db", {})
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match="cannot be written: No such file"):
        save_run(trace, tmp_path / "absent" / "run.db", {})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("update run set value = '2' where key = 'format_version'", "saved in format 2"),
        ("delete from names where id > 2", "damaged"),
        ("drop table calls", "damaged"),
    ],
)
def test_newer_and_damaged_runs_are_refused(tmp_path, change, cause):
    path = tmp_path / "run.db"
    path.write_bytes(lzma.decompress((PLANTED / "format-1.db.xz").read_bytes()))
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(change)
    with pytest.raises(InputError, match=cause):
        read_trace(path)


def test_the_recorded_environment_stays_behind(tmp_path):
    path = write_nsys(Program(), tmp_path)
    extra = {
        "TARGET_INFO_SYSTEM_ENV(name, value)": [("Environment", "HF_TOKEN=private"), ("Hostname", "private-host")],
        "META_DATA_EXPORT(name, value)": [("EXPORT_PARAM_INPUT_PATH", "/home/private/run.nsys-rep")],
        "DIAGNOSTIC_EVENT(severity, text)": [(2, "CUDA injection failed: cannot load '/home/private/lib.so'")],
    }
    write_database(path, extra)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("insert into StringIds values ('python /home/private/serve.py', 999)")
    result = report(path)
    save_run(result.trace, tmp_path / "run.db", {})
    assert "CUDA injection failed" in json.dumps(result.warnings)
    assert b"private" not in (tmp_path / "run.db").read_bytes() and "private" not in render(result, "json")
