"""rocprofv3's JSON, which is not a Chrome trace."""

from typing import Any

import msgspec

from ..model import Calls, Category, Records, Trace
from .builder import TraceBuilder
from .files import TraceFile, UnreadableError
from .rocm import add_markers, kernel_name_ids

GPU_AGENT = 2


class _Handle(msgspec.Struct, frozen=True, gc=False):
    handle: int = 0


class _Correlation(msgspec.Struct, frozen=True, gc=False):
    internal: int = 0


class _Dispatch(msgspec.Struct, frozen=True, gc=False):
    kernel_id: int = 0
    agent_id: _Handle = _Handle()
    queue_id: _Handle = _Handle()


class _Record(msgspec.Struct, gc=False):
    start_timestamp: int
    end_timestamp: int
    kind: int = 0
    operation: int = 0
    thread_id: int = 0
    correlation_id: _Correlation = _Correlation()
    stream_id: _Handle = _Handle()
    dispatch_info: _Dispatch = _Dispatch()
    src_agent_id: _Handle = _Handle()
    dst_agent_id: _Handle = _Handle()
    bytes: int = 0


class _Buffers(msgspec.Struct):
    kernel_dispatch: list[_Record] = []
    memory_copy: list[_Record] = []
    hip_api: list[_Record] = []
    hsa_api: list[_Record] = []
    rccl_api: list[_Record] = []
    marker_api: list[_Record] = []


class _Process(msgspec.Struct):
    buffer_records: _Buffers
    metadata: dict[str, Any] = {}
    strings: dict[str, Any] = {}
    agents: list[dict[str, Any]] = []
    kernel_symbols: list[dict[str, Any]] = []


class _Document(msgspec.Struct):
    processes: list[_Process] = msgspec.field(name="rocprofiler-sdk-tool")


def read(file: TraceFile) -> Trace:
    builder = TraceBuilder("rocprofv3 JSON")
    try:
        document = msgspec.json.decode(file.read().decode("utf-8-sig", errors="replace"), type=_Document)
        for number, process in enumerate(document.processes):
            _add_process(builder, number, process)
        return builder.finish(lambda number: f"pid {document.processes[number].metadata.get('pid', number)}")
    except msgspec.DecodeError as error:
        raise UnreadableError(f"the JSON is cut short or damaged ({error})") from error
    except (LookupError, TypeError, OverflowError) as error:
        raise UnreadableError(f"rocprofv3 JSON of an unknown layout ({error!r})") from error


def _add_process(builder: TraceBuilder, number: int, process: _Process) -> None:
    agents = [agent for agent in process.agents if agent["type"] == GPU_AGENT]
    builder.set_gpus(agent.get("product_name", "") for agent in agents)
    gpus = {agent["id"]["handle"]: agent.get("gpu_index", index) for index, agent in enumerate(agents)}
    operations = {
        (kind, operation): name
        for kind, names in enumerate(process.strings.get("buffer_records", []))
        for operation, name in enumerate(names["operations"])
    }

    def operation_of(record: _Record) -> str:
        return operations.get((record.kind, record.operation), "")

    def shared(records: list[_Record]) -> dict[str, Any]:
        return {
            "process": number,
            "thread": [record.thread_id for record in records],
            "start": [record.start_timestamp for record in records],
            "end": [record.end_timestamp for record in records],
            "correlation": [record.correlation_id.internal for record in records],
        }

    buffers = process.buffer_records
    symbols = {
        each["kernel_id"]: each.get("formatted_kernel_name") or each["kernel_name"] for each in process.kernel_symbols
    }
    kernels = buffers.kernel_dispatch
    builder.add(
        Records,
        category=Category.KERNEL,
        name=kernel_name_ids(builder, (symbols.get(kernel.dispatch_info.kernel_id, "") for kernel in kernels)),
        device=[gpus.get(kernel.dispatch_info.agent_id.handle, 0) for kernel in kernels],
        stream=[kernel.stream_id.handle or kernel.dispatch_info.queue_id.handle for kernel in kernels],
        **shared(kernels),
    )
    copies = buffers.memory_copy
    builder.add(
        Records,
        category=Category.MEMCPY,
        name=builder.name_ids(map(operation_of, copies)),
        device=[gpus.get(copy.dst_agent_id.handle, gpus.get(copy.src_agent_id.handle, 0)) for copy in copies],
        stream=[copy.stream_id.handle for copy in copies],
        bytes=[copy.bytes for copy in copies],
        **shared(copies),
    )
    calls = buffers.hip_api + buffers.hsa_api + buffers.rccl_api
    builder.add(Calls, name=builder.name_ids(map(operation_of, calls)), **shared(calls))
    messages = {entry["key"]: entry["value"] for entry in process.strings.get("marker_api", [])}
    texts = (messages.get(marker.correlation_id.internal) or operation_of(marker) for marker in buffers.marker_api)
    add_markers(builder, texts, **shared(buffers.marker_api))
