"""Traces and saved runs shaped like a fusion review, with made-up times, for tests of what shows them."""

import json

from profile_run import analysis

# Microseconds for each record of a stage, in one layer.
BEFORE = {
    ("qkv_proj",): [950],
    ("index_proj",): [70],
    ("sparse_planning", "block_scores"): [36],
    ("sparse_planning", "selector"): [18],
    ("sparse_planning", "k2q_handoff"): [4],
    ("sparse_planning", "k2q"): [4, 3, 5],
    ("o_proj",): [840],
}
AFTER = BEFORE | {("sparse_planning", "selector"): [6], ("sparse_planning", "k2q_handoff"): []}


def write_trace(path, stages, *, layers=3, steps=3, kernel=None, rank=None):
    """Prefill and decode steps of `layers` layers; decode takes a twentieth of the time."""
    events, clock = [], 1000.0

    def event(category, name, start, duration, **args):
        events.append({"ph": "X", "cat": category, "name": name, "pid": 1, "tid": 1, "ts": start, "dur": duration})
        events[-1]["args"] = args

    def run(name, tree, scale):
        nonlocal clock
        start = clock
        for duration in tree.get((), []):
            gemm, copy = name.endswith("proj"), name.endswith("handoff")
            kernel_name = kernel or ("sm90_gemm" if gemm else "direct_copy_kernel_cuda" if copy else f"{name}_kernel")
            link = len(events) + 1
            event("cuda_runtime", "cudaLaunchKernel", clock + 0.125, 0.125, correlation=link)
            event("kernel", kernel_name, clock + 0.25, duration * scale, correlation=link, device=0, stream=7)
            clock += duration * scale + 0.5
        for child in dict.fromkeys(stage[0] for stage in tree if stage):
            clock += 0.125
            run(child, {stage[1:]: times for stage, times in tree.items() if stage[:1] == (child,)}, scale)
        clock += 0.125
        event("user_annotation", name, start, clock - start)
        clock += 0.125

    stack = {(f"layer_{layer}", *stage): times for layer in range(layers) for stage, times in stages.items()}
    for phase, scale in (("prefill", 1), ("decode", 0.05)):
        for _ in range(steps):
            run(phase, stack, scale)
    path.write_text(json.dumps({"traceEvents": events} | ({} if rank is None else {"distributedInfo": {"rank": rank}})))
    return path


def write_run(path, stages, *, layers=3, steps=3, kernel=None, **metadata):
    trace = write_trace(path.with_name(path.name + ".json"), stages, layers=layers, steps=steps, kernel=kernel)
    analysis.save_run(analysis.read_trace(trace), path, {"gpu": "Made-up GPU", **metadata})
    trace.unlink()
    return path
