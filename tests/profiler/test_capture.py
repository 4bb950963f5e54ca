"""Captures under the real nsys if it is installed (NVTX needs no GPU), the PyTorch profiler and a fake rocprofv3."""

import json
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import textwrap
from contextlib import closing

import pytest

from profile_run.analysis import InputError, read_trace
from profile_run.analysis.nsys_tool import find_nsys
from profile_run.profiler.backends import BACKENDS, CaptureError, choose_backend, nsys, recording
from profile_run.profiler.capture import capture

needs_nsys = pytest.mark.skipif(find_nsys() is None, reason="needs nsys")
SECRET = "planted-secret-4711"
ROCPROFV3_FILES = {
    "agent_info": "Node_Id,Logical_Node_Id,Agent_Type,Name,Product_Name\n1,1,GPU,gfx942,Made-up GPU\n",
    "kernel_trace": "Agent_Id,Queue_Id,Thread_Id,Kernel_Name,Correlation_Id,Start_Timestamp,End_Timestamp\n"
    "1,1,PID,add,1,300,400\n",
    "hip_api_trace": "Domain,Function,Process_Id,Thread_Id,Correlation_Id,Start_Timestamp,End_Timestamp\n"
    "HIP_RUNTIME_API,hipLaunchKernel,PID,PID,1,100,200\n",
}


def python(source):
    return [sys.executable, "-c", textwrap.dedent(source)]


def executable(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(source).lstrip())
    path.chmod(0o755)
    return path


def range_names(trace):
    with closing(sqlite3.connect(trace)) as database:
        query = "SELECT coalesce(text, value) FROM NVTX_EVENTS LEFT JOIN StringIds ON id = textId ORDER BY start"
        return [name for (name,) in database.execute(query)]


def holds_secret(directory):
    return any(SECRET.encode() in file.read_bytes() for file in directory.iterdir())


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """Plants the secret, and gives the folder in which captures make their scratch folders."""
    monkeypatch.setenv("API_TOKEN", SECRET)
    folder = tmp_path / "scratch folder"
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@needs_nsys
def test_nsys_follows_child_processes_and_leaves_no_environment(tmp_path, scratch, capfd):
    program = python("""
        import os, subprocess, sys, nvtx
        print(os.environ["API_TOKEN"])
        nvtx.mark("parent")
        subprocess.run([sys.executable, "-c", "import nvtx; nvtx.mark('spawned')"])
    """)
    result = capture([*program, f"--token={SECRET}"], tmp_path / "out", backend="nsys")

    assert (result.returncode, result.warnings) == (0, [])
    assert range_names(result.traces[0]) == ["parent", "spawned"]
    assert not holds_secret(tmp_path / "out")
    assert list(scratch.iterdir()) == []
    out, err = capfd.readouterr()
    assert out == ""
    assert SECRET in err


@needs_nsys
def test_nsys_keeps_the_trace_of_a_crash(tmp_path):
    program = python("""
        import nvtx, os, time
        for name in ["early"] + ["late"] * 25:  # the last of which may never leave the program's memory
            nvtx.mark(name)
            time.sleep(0.1)
        os.abort()
    """)
    result = capture(program, tmp_path / "out", backend="nsys")
    assert result.returncode == 134
    assert "killed by SIGABRT" in result.warnings[0]
    assert "full buffers" in result.warnings[1]
    assert range_names(result.traces[0])[0] == "early"


@needs_nsys
def test_nsys_skips_the_delay_and_stops_after_the_duration(tmp_path):
    program = python("""
        import nvtx, time
        nvtx.mark("warm-up")
        for _ in range(600):
            time.sleep(0.1)
            nvtx.mark("step")
    """)
    result = capture(program, tmp_path / "out", backend="nsys", delay_s=2, duration_s=1)
    names = range_names(result.traces[0])
    assert (result.returncode, result.warnings) == (0, [])
    assert set(names) == {"step"}
    assert len(names) < 50


@needs_nsys
@pytest.mark.parametrize("heard", [True, False], ids=["terminal", "tee-ended-too"])
def test_ctrl_c_keeps_the_trace(tmp_path, heard):
    program = python("import nvtx, time; nvtx.mark('running'); print('ready', flush=True); time.sleep(60)")
    command = [sys.executable, "-m", "profile_run.profiler", "capture", "--backend", "nsys", "-o", tmp_path / "out"]
    with subprocess.Popen([*command, "--", *program], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as cli:
        next(line for line in cli.stderr if "ready" in line)
        if not heard:
            cli.stderr.close()
        cli.send_signal(signal.SIGINT)
        if heard:
            assert "was interrupted; what was recorded until then is kept" in cli.stderr.read()
        out = cli.stdout.read()
    assert cli.returncode == 0
    assert range_names(out.strip()) == ["running"]


@pytest.fixture
def fake_nsys(tmp_path, monkeypatch):
    program = executable(tmp_path / "nsight/target-linux-x64/nsys", "#!/bin/sh\necho no licence; exit 1\n")
    monkeypatch.setenv("PATH", f"{program.parent}:{os.environ['PATH']}")
    monkeypatch.setattr(nsys.Nsys, "device_file", program)
    return program


def test_an_importer_that_cannot_start_is_refused_before_the_program_runs(tmp_path, fake_nsys, caplog):
    executable(
        tmp_path / "nsight/linux-desktop/QdstrmImporter",
        """
        #!/bin/sh
        echo "$0: error while loading shared libraries: libdw.so.1: cannot open shared object file" >&2
        exit 127
        """,
    )
    for backend in ("nsys", None):
        with pytest.raises(CaptureError, match=r"cannot load libdw\.so\.1 .*libdw1.*LD_LIBRARY_PATH"):
            capture(["touch", str(tmp_path / "ran")], tmp_path / "out", backend=backend)
    assert not (tmp_path / "ran").exists()
    assert not (tmp_path / "out").exists()

    assert choose_backend(None).name == "torch"
    assert "libdw.so.1" in caplog.text


def test_an_nsys_with_no_visible_importer_is_tried_out(fake_nsys):
    with pytest.raises(CaptureError, match="no report in a trial capture: no licence"):
        choose_backend("nsys")


def test_a_recording_that_cannot_be_exported_is_kept(tmp_path, fake_nsys, scratch):
    executable(tmp_path / "nsight/linux-desktop/QdstrmImporter", "#!/bin/sh\n")
    executable(fake_nsys, f"#!/bin/sh\n[ $1 = profile ] && cd '{scratch}'/* && echo raw > trace.nsys-rep\n")
    with pytest.raises(CaptureError, match=r"could not export.* is kept in") as raised:
        capture(["true"], tmp_path / "out", backend="nsys")
    (report,) = scratch.glob("*/trace.nsys-rep")
    assert str(report.parent) in str(raised.value)
    assert report.parent.stat().st_mode & 0o077 == 0


def test_torch_records_only_the_marked_body_and_survives_an_exception(tmp_path):
    program = python("""
        from torch.profiler import record_function
        from profile_run.profiler.backends import recording
        with record_function("warm-up"): pass
        with recording():
            with record_function("step"): pass
            raise SystemExit(3)
    """)
    result = capture(program, tmp_path / "out", backend="torch", marked=True)
    events = json.loads(result.traces[0].read_text())["traceEvents"]
    assert [event["name"] for event in events if event.get("cat") == "user_annotation"] == ["step"]
    assert result.returncode == 3
    assert "exited with status 3" in result.warnings[0]
    assert not holds_secret(tmp_path / "out")


def test_recording_outside_a_capture_only_runs_its_body(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)  # importing it would fail
    with pytest.raises(ZeroDivisionError), recording():
        1 / 0  # noqa: B018


@pytest.fixture
def rocprofv3_arguments(tmp_path, monkeypatch):
    """Installs a rocprofv3 that acts out a launcher and two ranks. Returns a function that gives its last arguments."""
    executable(
        tmp_path / "rocm/bin/rocprofv3",
        f"""
        #!{sys.executable}
        import os, pathlib, sys
        arguments = sys.argv[1:]
        pathlib.Path({str(tmp_path / "arguments")!r}).write_text(" ".join(arguments))
        folder, name = (arguments[arguments.index(flag) + 1] for flag in ("--output-directory", "--output-file"))
        for pid in ("10", "11", "110"):
            for kind in ["agent_info"] if pid == "10" else {list(ROCPROFV3_FILES)}:
                text = {ROCPROFV3_FILES!r}[kind].replace("PID", pid)
                pathlib.Path(folder, name.replace("%pid%", pid) + f"_{{kind}}.csv").write_text(text)
        os.environ["LD_PRELOAD"] = os.environ.get("FAKE_ROCTX", "")
        command = arguments[arguments.index("--") + 1 :]
        os.execvp(command[0], command)
        """,
    )
    monkeypatch.setenv("PATH", f"{tmp_path / 'rocm/bin'}:{os.environ['PATH']}")
    return (tmp_path / "arguments").read_text


@pytest.mark.parametrize(
    ("window", "period"),
    [({"delay_s": 0.5, "duration_s": 2}, "500:2000:1"), ({"duration_s": 2}, "0:2000:1"), ({"delay_s": 3}, "3000:")],
)
def test_rocprofv3_keeps_each_rank_and_gets_the_period(tmp_path, rocprofv3_arguments, window, period):
    result = capture(["true", "--flag"], tmp_path / "out", backend="rocprofv3", **window)
    trace = read_trace(*result.traces)
    assert (len(trace.processes), len(trace.records), len(trace.calls)) == (2, 2, 2)
    assert len(list((tmp_path / "out").iterdir())) == 6
    assert f"--collection-period {period}" in rocprofv3_arguments()
    assert rocprofv3_arguments().endswith("--collection-period-unit msec -- true --flag")


@pytest.mark.skipif(shutil.which("cc") is None, reason="needs a C compiler")
def test_rocprofv3_is_resumed_and_paused_around_the_body(tmp_path, rocprofv3_arguments, monkeypatch, capfd):
    source = r"""
        #include <stdio.h>
        int roctxProfilerResume(unsigned long thread) { return dprintf(1, "resume %lu\n", thread); }
        int roctxProfilerPause(unsigned long thread) { return dprintf(1, "pause %lu\n", thread); }
    """
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "roctx.so"], input=source, text=True, check=True
    )
    monkeypatch.setenv("FAKE_ROCTX", str(tmp_path / "roctx.so"))
    program = python("""
        from profile_run.profiler.backends import recording
        with recording(): print("body", flush=True)
    """)
    capture(program, tmp_path / "out", backend="rocprofv3", marked=True)
    assert "--selected-regions" in rocprofv3_arguments()
    assert "resume 0\nbody\npause 0\n" in capfd.readouterr().err


def test_the_default_follows_the_gpu_vendor(tmp_path, fake_nsys, rocprofv3_arguments, monkeypatch):
    monkeypatch.setattr(BACKENDS["nsys"], "device_file", tmp_path / "absent")
    monkeypatch.setattr(BACKENDS["nsys"], "check", lambda: "installed")
    monkeypatch.setattr(BACKENDS["rocprofv3"], "device_file", tmp_path)
    assert choose_backend(None).name == "rocprofv3"


@pytest.mark.parametrize(
    ("command", "options", "message"),
    [
        ([], {}, "no command"),
        (["no-such-program"], {}, "no-such-program: no such program"),
        (["true"], {"backend": "vtune"}, "no back end 'vtune'; choose from nsys, rocprofv3, torch"),
        (["true"], {"backend": "torch"}, "only inside recording"),
        (["true"], {"marked": True, "delay_s": 1}, "takes no delay"),
        (["true"], {"delay_s": -1}, "delay must be"),
        (["true"], {"duration_s": float("nan")}, "duration must be"),
        (["true"], {"backend": "torch", "marked": True}, "recorded nothing: the program never entered recording"),
        (["false"], {"backend": "torch", "marked": True}, "recorded nothing: false exited with status 1"),
    ],
)
def test_bad_requests_are_named(tmp_path, scratch, command, options, message):
    with pytest.raises(CaptureError, match=message):
        capture(command, tmp_path / "out", **options)
    assert list(scratch.iterdir()) == []


def test_a_folder_in_use_is_refused_before_the_program_runs(tmp_path):
    with pytest.raises(InputError, match="already exists"):
        capture(["touch", str(tmp_path / "ran")], tmp_path, backend="torch", marked=True)
    assert not (tmp_path / "ran").exists()
