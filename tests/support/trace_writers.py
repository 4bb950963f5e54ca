"""A small GPU program, described once and written in each trace format. Times are in nanoseconds."""

import csv
import json
import random
import sqlite3
from collections import Counter, namedtuple
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
import pytest

PLANTED = Path(__file__).parents[1] / "analysis" / "traces"
SAMPLES = Path(__file__).parents[3] / "shared" / "traces"
needs_samples = pytest.mark.skipif(not SAMPLES.is_dir(), reason="the third-party sample traces are not here")

Record = namedtuple("Record", "pid start end name category stream correlation node", defaults=(0,))
Call = namedtuple("Call", "pid tid start name correlation")
Range = namedtuple("Range", "pid tid start end name domain", defaults=("",))
Node = namedtuple("Node", "pid tid start node parent")

CALL_NAMES = {"kernel": "cudaLaunchKernel", "memcpy": "cudaMemcpyAsync", "memset": "cudaMemsetAsync"}
COPY_BYTES = 4096


class Program:
    """The host's clock moves 10 ns with each event. The GPU runs far behind it, long after the ranges have closed."""

    def __init__(self):
        self.records, self.calls, self.ranges, self.nodes = [], [], [], []
        self.pid, self.tid = 100, 1
        self.host_time, self.gpu_time = 1000, 10_000_000
        self.calls_by_pid = Counter()

    def tick(self):
        self.host_time += 10
        return self.host_time

    @contextmanager
    def range(self, name, domain=""):
        start, pid, tid = self.tick(), self.pid, self.tid
        yield
        self.ranges.append(Range(pid, tid, start, self.tick(), name, domain))

    @contextmanager
    def thread(self, tid):
        self.tid, former = tid, self.tid
        yield
        self.tid = former

    def call(self, name):
        self.calls_by_pid[self.pid] += 1
        correlation = self.calls_by_pid[self.pid]
        self.calls.append(Call(self.pid, self.tid, self.tick(), name, correlation))
        return correlation

    def run(self, name, ns, correlation, category="kernel", stream=7, start=None, node=0):
        start = self.gpu_time if start is None else start
        self.records.append(Record(self.pid, start, start + ns, name, category, stream, correlation, node))
        self.gpu_time = max(self.gpu_time, start + ns)

    def launch(self, name, ns, category="kernel", **options):
        self.run(name, ns, self.call(CALL_NAMES[category]), category, **options)

    def stage(self, name, ns, kernel=None):
        with self.range(name):
            self.launch(kernel or f"{name}_kernel", ns)

    @contextmanager
    def capture(self):
        self.call("cudaStreamBeginCapture")
        yield
        self.call("cudaStreamEndCapture")

    def replay(self, *kernels, streams=None, nodes=None):
        correlation = self.call("cudaGraphLaunch")
        for index, (name, ns) in enumerate(kernels):
            self.run(name, ns, correlation, stream=streams[index] if streams else 7, node=nodes[index] if nodes else 0)

    def shuffled(self, seed):
        twin = Program()
        for table in ("records", "calls", "ranges", "nodes"):
            rows = getattr(self, table)
            setattr(twin, table, random.Random(seed).sample(rows, len(rows)))
        return twin


def write_database(path, tables):
    """`tables` maps "name(column, ...)" to rows."""
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("pragma synchronous = off")
        for schema, rows in tables.items():
            database.execute(f"create table {schema}")
            slots = ", ".join("?" * (schema.count(",") + 1))
            database.executemany(f"insert into {schema.partition('(')[0]} values ({slots})", rows)
    return path


def _numbered(texts):
    return {text: number for number, text in enumerate(dict.fromkeys(texts), 1)}


def write_nsys(program, folder, name="trace"):
    strings = _numbered(row.name for row in program.records + program.calls)
    domains = {"": 0, **_numbered(row.domain for row in program.ranges if row.domain)}

    def global_id(pid, tid=0):
        return 1 << 48 | pid << 24 | tid

    def records(category, *extra):
        return [
            (
                r.start,
                r.end,
                0,
                r.stream,
                r.correlation,
                global_id(r.pid),
                r.node or None,
                *(extra or [strings[r.name]]),
            )
            for r in program.records
            if r.category == category
        ]

    events = [(r.start, r.end, 59, r.name, global_id(r.pid, r.tid), domains[r.domain]) for r in program.ranges]
    events += {(0, None, 75, r.domain, global_id(r.pid), domains[r.domain]) for r in program.ranges if r.domain}
    shared = "start, end, deviceId, streamId, correlationId, globalPid, graphNodeId"
    tables = {
        "StringIds(value, id)": strings.items(),
        f"CUPTI_ACTIVITY_KIND_KERNEL({shared}, demangledName)": records("kernel"),
        f"CUPTI_ACTIVITY_KIND_MEMCPY({shared}, bytes, copyKind)": records("memcpy", COPY_BYTES, 8),
        f"CUPTI_ACTIVITY_KIND_MEMSET({shared}, bytes)": records("memset", COPY_BYTES),
        "CUPTI_ACTIVITY_KIND_RUNTIME(start, globalTid, correlationId, nameId)": [
            (call.start, global_id(call.pid, call.tid), call.correlation, strings[call.name]) for call in program.calls
        ],
        "NVTX_EVENTS(start, end, eventType, text, globalTid, domainId)": events,
        "CUDA_GRAPH_NODE_EVENTS(start, globalTid, graphNodeId, originalGraphNodeId)": [
            (node.start, global_id(node.pid, node.tid), node.node, node.parent or None) for node in program.nodes
        ],
    }
    return write_database(folder / f"{name}.sqlite", tables)


def kineto_events(program):
    def event(category, name, pid, tid, start, ns, **arguments):
        times = {"ts": start / 1000, "dur": ns / 1000}
        return {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, **times, "args": arguments}

    events = [event("user_annotation", r.name, r.pid, r.tid, r.start, r.end - r.start) for r in program.ranges]
    events += [
        event("cuda_runtime", c.name, c.pid, c.tid, c.start, 5, correlation=c.correlation) for c in program.calls
    ]
    for r in program.records:
        category = "kernel" if r.category == "kernel" else f"gpu_{r.category}"
        arguments = {"device": 0, "stream": r.stream, "correlation": r.correlation, "bytes": COPY_BYTES}
        events.append(event(category, r.name, 0, r.stream, r.start, r.end - r.start, **arguments))
    return events


def write_kineto(program, folder, name="trace"):
    path = folder / f"{name}.json"
    document = msgspec.json.encode({"schemaVersion": 1, "traceEvents": kineto_events(program)})
    path.write_bytes(msgspec.json.format(document, indent=1))
    return path


def _hip(name):
    return name.replace("cuda", "hip")


def _of(program, category):
    return [record for record in program.records if record.category == category]


def write_rocpd(program, folder, name="trace"):
    """With tables in place of the real file's views."""
    shared = "guid, pid, start, end, stack_id, name"
    regions = [
        ("g", c.pid, c.start, c.start + 5, c.correlation, _hip(c.name), c.tid, "HIP_RUNTIME_API_EXT", "{}")
        for c in program.calls
    ]
    for number, r in enumerate(program.ranges, 10**6):
        details = r.tid, "MARKER_CORE_RANGE_API", json.dumps({"message": r.name})
        regions.append(("g", r.pid, r.start, r.end, number, "roctxThreadRangeA", *details))
    agents = "dst_agent_type, dst_agent_type_index, src_agent_type_index"
    tables = {
        "rocpd_kernel_dispatch_g(id)": [],
        f"kernels({shared}, stream_id, queue_id, agent_type_index)": [
            ("g", r.pid, r.start, r.end, r.correlation, r.name, r.stream, 1, 0) for r in _of(program, "kernel")
        ],
        f"memory_copies({shared}, stream_id, queue_id, size, {agents})": [
            ("g", r.pid, r.start, r.end, r.correlation, r.name, r.stream, None, COPY_BYTES, "GPU", 0, 0)
            for r in _of(program, "memcpy")
        ],
        f"regions({shared}, tid, category, extdata)": regions,
    }
    return write_database(folder / f"{name}_results.db", tables)


def _write_csv(path, header, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows([header.split(), *rows])
    return path


def write_rocprof_csv(program, folder, name="trace"):
    times = "Correlation_Id Start_Timestamp End_Timestamp"
    host = f"Domain Function Process_Id Thread_Id {times}"
    files = {
        ("kernel", f"Kind Agent_Id Queue_Id Stream_Id Kernel_Name {times}"): [
            ("KERNEL_DISPATCH", "Agent 2", 1, r.stream, r.name, r.correlation, r.start, r.end)
            for r in _of(program, "kernel")
        ],
        ("memory_copy", f"Kind Direction Source_Agent_Id Destination_Agent_Id {times}"): [
            ("MEMORY_COPY", r.name, "Agent 0", "Agent 2", r.correlation, r.start, r.end) for r in _of(program, "memcpy")
        ],
        ("hip_api", host): [
            ("HIP_RUNTIME_API_EXT", _hip(c.name), c.pid, c.tid, c.correlation, c.start, c.start + 5)
            for c in program.calls
        ],
        ("marker_api", host): [
            ("MARKER_CORE_RANGE_API", r.name, r.pid, r.tid, number, r.start, r.end)
            for number, r in enumerate(program.ranges, 10**6)
        ],
    }
    (folder / name).mkdir(exist_ok=True)
    for (table, header), rows in files.items():
        _write_csv(folder / name / f"100_{table}_trace.csv", header, rows)
    return folder / name


def write_rocprof_json(program, folder, name="trace"):
    operations = list(_numbered(row.name for row in program.calls + program.records))
    gpu = {"handle": 77}

    def entry(start, end, correlation, operation=0, **more):
        times = {"start_timestamp": start, "end_timestamp": end}
        return {"kind": 0, "operation": operation, "correlation_id": {"internal": correlation}, **times, **more}

    markers = dict(enumerate(program.ranges, 10**6))
    process = {
        "metadata": {"pid": program.pid},
        "agents": [{"id": gpu, "type": 2, "gpu_index": 0, "product_name": "MI300X"}],
        "strings": {
            "buffer_records": [{"operations": list(map(_hip, operations))}],
            "marker_api": [{"key": number, "value": r.name} for number, r in markers.items()],
        },
        "kernel_symbols": [{"kernel_id": key, "formatted_kernel_name": text} for key, text in enumerate(operations)],
        "buffer_records": {
            "kernel_dispatch": [
                entry(
                    r.start,
                    r.end,
                    r.correlation,
                    dispatch_info={"kernel_id": operations.index(r.name), "agent_id": gpu},
                )
                for r in _of(program, "kernel")
            ],
            "memory_copy": [entry(r.start, r.end, r.correlation, bytes=COPY_BYTES) for r in _of(program, "memcpy")],
            "hip_api": [
                entry(c.start, c.start + 5, c.correlation, operations.index(c.name), thread_id=c.tid)
                for c in program.calls
            ],
            "marker_api": [entry(r.start, r.end, number, thread_id=r.tid) for number, r in markers.items()],
        },
    }
    path = folder / f"{name}_results.json"
    path.write_bytes(msgspec.json.encode({"rocprofiler-sdk-tool": [process]}))
    return path


def _operation(record):
    return {"kernel": "KernelExecution", "memcpy": "CopyHostToDevice", "memset": "FillBuffer"}[record.category]


def write_rpd(program, folder, name="trace"):
    texts = [row.name for row in program.records + program.ranges] + [_hip(call.name) for call in program.calls]
    strings = _numbered(["", "UserMarker", *texts, *map(_operation, program.records)])
    calls = [(c.correlation, c.pid, c.tid, c.start, c.start + 5, strings[_hip(c.name)], 1) for c in program.calls]
    calls += [(n, r.pid, r.tid, r.start, r.end, 2, strings[r.name]) for n, r in enumerate(program.ranges, 10**6)]
    tables = {
        "rocpd_string(string, id integer primary key)": strings.items(),
        "rocpd_api(id integer primary key, pid, tid, start, end, apiName_id, args_id)": calls,
        "rocpd_op(id integer primary key, gpuId, queueId, start, end, description_id, opType_id)": [
            (number, 2, r.stream, r.start, r.end, strings[r.name], strings[_operation(r)])
            for number, r in enumerate(program.records)
        ],
        "rocpd_api_ops(op_id, api_id)": [(number, r.correlation) for number, r in enumerate(program.records)],
    }
    return write_database(folder / f"{name}.rpd", tables)


def write_rocprof_v1(program, folder, name="trace"):
    columns = 'BeginNs, EndNs, pid, tid, Name, "Index"'
    tables = {
        f"HIP({columns})": [(c.start, c.start + 5, 2, c.tid, _hip(c.name), c.correlation) for c in program.calls],
        f"rocTX({columns})": [(r.start, r.end, 0, r.tid, f'"{r.name}"', 0) for r in program.ranges],
        f"OPS({columns})": [(r.start, r.end, 6, 1, r.name, r.correlation) for r in _of(program, "kernel")],
        f"COPY({columns})": [(r.start, r.end, 1, 0, _operation(r), r.correlation) for r in _of(program, "memcpy")],
    }
    return write_database(folder / f"{name}.db", tables)


def write_rocprof_v1_json(program, folder, name="trace"):
    """Numbers are strings, a process id is a lane in the viewer, and an arrow joins each call to its records."""
    lanes = {0: "Markers and Ranges", 1: "COPY", 2: "CPU HIP API", 6: "GPU0"}
    events = [{}, *({"args": {"name": lane}, "ph": "M", "pid": n, "name": "process_name"} for n, lane in lanes.items())]

    def add(name, lane, tid, start, end):
        place = {"pid": str(lane), "tid": str(tid)}
        arguments = {"BeginNs": str(start), "EndNs": str(end), **place, "Name": name}
        events.append({"ph": "X", "name": name, **place, "ts": str(start / 1000), "args": arguments})

    calls = {call.correlation: call for call in program.calls}
    for r in program.ranges:
        add(r.name, 0, r.tid, r.start, r.end)
    for call in program.calls:
        add(_hip(call.name), 2, call.tid, call.start, call.start + 5)
    for number, r in enumerate(program.records):
        lane, call = 6 if r.category == "kernel" else 1, calls[r.correlation]
        add(r.name if r.category == "kernel" else _operation(r), lane, 1, r.start, r.end)
        for ph, pid, tid, ns in (("s", 2, call.tid, call.start + 5), ("t", lane, 1, r.start)):
            events.append({"ts": ns / 1000, "ph": ph, "id": number, "pid": pid, "tid": tid, "name": "dep"})
    path = folder / f"{name}_v1.json"
    path.write_bytes(msgspec.json.encode({"traceEvents": events}))
    return path


def write_rocprof_v2_csv(program, folder, name="trace"):
    """Kernels only, so it is not among WRITERS."""
    header = "GPU_ID Queue_ID PID TID Kernel_Name Start_Timestamp End_Timestamp"
    rows = [(2, r.stream, r.pid, r.pid, r.name, r.start, r.end) for r in _of(program, "kernel")]
    return _write_csv(folder / f"{name}.csv", header, rows)


WRITERS = [write_nsys, write_kineto, write_rocpd, write_rocprof_csv, write_rocprof_json, write_rpd, write_rocprof_v1]


def stages_of(result, phase):
    """{"outer/inner": (calls, ns)}"""
    stages = result.to_dict()["phases"][phase]["stages"]
    return {"/".join(stage["path"]): (stage["calls"], stage["ns"]) for stage in stages}


def inferred_of(result, phase):
    return {"/".join(stage["path"]) for stage in result.to_dict()["phases"][phase]["stages"] if stage["inferred"]}
