"""Write one made-up program in every trace format, with the tests' writers.

    python benchmarks/made_up_traces.py FOLDER KERNELS

Each format goes into a subfolder that is named after it. Every kernel has a launch, and every two share a range.
"""

import gc
import gzip
import lzma
import sys
from pathlib import Path

from profile_run.analysis import read_trace, save_run

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))
import trace_writers as writers

LAYERS, STAGES = 50, ("norm", "qkv_proj", "attention", "o_proj", "all_reduce")
KERNELS_PER_STEP = 2 * LAYERS * len(STAGES)
RANKS = 8
_TEMPLATE = "<cutlass::bfloat16_t, cute::tuple<cute::C<128>, cute::C<128>, cute::C<64>>, true, false>(Params)"
WRITERS = {
    "Nsight Systems SQLite": writers.write_nsys,
    "Kineto JSON": writers.write_kineto,
    "rocprofv3 rocpd": writers.write_rocpd,
    "rocprofv3 CSV": writers.write_rocprof_csv,
    "rocprofv3 JSON": writers.write_rocprof_json,
    "rocprof v1 database": writers.write_rocprof_v1,
    "rocprof v1 JSON": writers.write_rocprof_v1_json,
    "rocprof v2 CSV": writers.write_rocprof_v2_csv,
    "rocmProfileData": writers.write_rpd,
}


def decode_steps(kernels: int, pid: int = 100) -> writers.Program:
    program = writers.Program()
    program.pid, program.gpu_time = pid, 10**9
    names = {stage: [f"void {stage}_kernel_{part}{_TEMPLATE}" for part in "ab"] for stage in STAGES}
    for _ in range(kernels // KERNELS_PER_STEP):
        with program.range("decode"):
            for layer in range(LAYERS):
                with program.range(f"layer_{layer}"):
                    for stage in STAGES:
                        with program.range(stage):
                            for name in names[stage]:
                                program.launch(name, 5000 + (len(program.records) * 7919 + pid) % 1009)
    return program


def write_all(root: Path, kernels: int) -> None:
    def folder(name: str) -> Path:
        (root / name).mkdir(parents=True)
        return root / name

    program = decode_steps(kernels)
    files = {name: write(program, folder(name)) for name, write in WRITERS.items()}
    (folder("Kineto JSON, gzip") / "trace.json.gz").write_bytes(gzip.compress(files["Kineto JSON"].read_bytes(), 1))
    run = folder("saved run") / "run.db"
    save_run(read_trace(files["Nsight Systems SQLite"]), run)
    (folder("saved run, xz") / "run.db.xz").write_bytes(lzma.compress(run.read_bytes(), preset=0))

    # As under PyTorch's emit_nvtx.
    program.ranges += [
        writers.Range(call.pid, call.tid, call.start - 1, call.start + 1, f"aten::add, op_id = {call.correlation}")
        for call in program.calls
    ]
    writers.write_nsys(program, folder("Nsight Systems SQLite, a range name for each kernel"))
    ranks = folder(f"Nsight Systems SQLite, {RANKS} ranks of that size")
    for rank in range(RANKS):
        writers.write_nsys(decode_steps(kernels, pid=100 + rank), ranks, f"rank-{rank}")


if __name__ == "__main__":
    gc.disable()  # it would search millions of rows for cycles again and again
    write_all(Path(sys.argv[1]), int(sys.argv[2]))
