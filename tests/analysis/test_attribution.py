"""The five rules, on programs small enough to work out on paper."""

import pytest
from trace_writers import Call, Node, Program, Range, inferred_of, stages_of, write_kineto, write_nsys

from profile_run.analysis import report
from profile_run.analysis.kinds import kernel_kind, short_name
from profile_run.analysis.labels import fold, step_label


@pytest.fixture
def program():
    return Program()


@pytest.fixture
def analyse(program, tmp_path):
    return lambda write=write_nsys: report(write(program, tmp_path))


def test_equal_correlation_ids_in_two_processes_stay_apart(program, analyse):
    program.stage("first", 100)
    program.pid, program.host_time = 200, 1000
    program.stage("second", 7)
    assert program.records[0].correlation == program.records[1].correlation
    assert stages_of(analyse(), "all") == {"first": (1, 100), "second": (1, 7)}


def test_nested_calls_with_one_id_count_once(program, analyse):
    program.stage("saxpy", 100)
    program.calls.append(program.calls[0]._replace(start=program.calls[0].start + 1, name="cudaLaunchKernel_v7000"))
    assert stages_of(analyse(), "all") == {"saxpy": (1, 100)}


def test_an_id_that_is_zero_unknown_or_ambiguous_is_unattributed(program, analyse):
    with program.range("stage"):
        program.calls.append(Call(100, 1, program.tick(), "cudaGetSymbolAddress", 0))
        program.launch("known", 1)
        program.launch("ambiguous", 10)
    program.calls.append(program.calls[-1]._replace(tid=2))
    program.run("rccl", 100, correlation=0)
    program.run("stray", 1000, correlation=999)
    result = analyse()
    assert stages_of(result, "all") == {"stage": (1, 1), "unattributed": (3, 1110)}
    assert "No launch call was found for 3 of 4 records" in result.warnings[0]


def test_a_bare_thread_borrows_the_only_open_ranges(program, analyse):
    with program.range("ProfilerStep#3"), program.range("backward"), program.thread(2):
        program.launch("dgrad", 10)
        with program.range("gemm", domain="cuBLAS"):
            program.launch("sgemm", 5)
        with program.range("aten::mul, seq = 4, op_id = 91"):
            program.launch("mul", 1)
    result = analyse()
    assert stages_of(result, "step") == {"backward": (3, 16), "backward/gemm": (1, 5), "backward/aten::mul": (1, 1)}
    assert inferred_of(result, "step") == {"backward", "backward/gemm", "backward/aten::mul"}


def test_nothing_is_borrowed_from_one_of_two_threads(program, analyse):
    with program.range("a"), program.thread(2), program.range("b"), program.thread(3):
        program.launch("kernel", 10)
    assert stages_of(analyse(), "all") == {"unattributed": (1, 10)}


def test_library_ranges_nest_under_the_users(program, analyse):
    with program.range("ncclAllReduce", domain="NCCL"), program.range("mine", domain="engine"):
        program.launch("kernel", 10)
    assert list(stages_of(analyse(), "all")) == ["mine", "mine/ncclAllReduce"]


def test_ranges_that_overlap_without_nesting(program, analyse):
    for ns in (1, 10, 100):
        program.launch("kernel", ns)
    first, second, _ = (call.start for call in program.calls)
    program.ranges += [Range(100, 1, first, second + 1, "a"), Range(100, 1, second, None, "never_closed")]
    assert stages_of(analyse(), "all") == {"a": (2, 11), "a/never_closed": (1, 10), "never_closed": (1, 100)}


def test_ranges_that_were_never_popped_lose_no_work(program, analyse):
    for _ in range(300):
        program.ranges.append(Range(100, 1, program.tick(), None, "leak"))
        program.launch("kernel", 1)
    result = analyse()
    assert stages_of(result, "all")["leak"] == (300, 300) and "never closed" in result.warnings[0]


def test_the_outermost_phase_wins_and_profiler_steps_come_last(program, analyse):
    with program.range("benchmark"), program.range("ProfilerStep#1"):
        with program.range("mixed"), program.range("decode"):
            program.launch("kernel", 1)
        program.stage("sample", 10)
    with program.range("ProfilerStep#2"):
        pass
    program.stage("teardown", 100)
    result = analyse()
    assert {phase: stages_of(result, phase) for phase in result.breakdown} == {
        "mixed": {"decode": (1, 1)},
        "step": {"sample": (1, 10)},
        "other": {"teardown": (1, 100)},
    }
    assert result.breakdown["step"].steps == 1


def test_steps_of_different_size_are_told_apart(program, analyse):
    for tokens in (128, 8192, 8192):
        with program.range(f"step[EXTEND bs=1 toks={tokens}]"):
            program.launch("kernel", tokens)
    result = analyse()
    assert result.warnings == ["prefill: figures per step average steps of different size (128 to 8,192 tokens)."]
    assert result.to_dict()["phases"]["prefill"]["sizes"] == [
        {"batch": 1, "tokens": 128, "steps": 1, "ns": 128},
        {"batch": 1, "tokens": 8192, "steps": 2, "ns": 16384},
    ]


def test_where_a_steps_time_goes(program, analyse):
    with program.range("decode"), program.range("layer"):
        program.launch("gemm", 100, start=2000)
        program.launch("ncclDevKernel_AllReduce", 100, start=2070, stream=8)  # 30 hidden, 70 not
        program.launch("Memcpy", 10, "memcpy", start=2200)  # after a gap of 30, though long since launched
        program.host_time = 3000
        program.launch("gemm", 50, start=3100)  # after a gap of 890, launched late
    result = analyse()
    (step,) = result.steps.to_dict("records")
    assert (step["ns"], step["busy_ns"], step["idle_ns"], step["span_ns"]) == (260, 230, 920, 1150)
    assert (step["host_wait_ns"], step["exposed_communication_ns"], step["copy_bytes"]) == (890, 70, 4096)
    assert result.stages[["ns", "busy_ns"]].to_numpy().tolist() == [[260, 230]]
    assert result.timeline("decode").start_ns.tolist() == [0, 70, 200, 1100]
    assert "records overlap" in result.warnings[0]


def test_launches_without_records_are_reported(program, analyse):
    program.launch("kernel", 1)
    program.call("cudaLaunchKernel")
    assert "no GPU record was found for 1 launch." in analyse().warnings[0]


def test_impossible_times_are_left_out_and_counted(program, analyse):
    program.gpu_time = epoch = 10**18
    program.launch("good", 100)
    program.launch("instant", 0)
    program.launch("unset", 0, start=0)
    program.launch("backwards", -5, start=epoch)
    program.launch("years", 10**17, start=epoch)
    program.launch("in_1970", 5, start=17)
    result = analyse()
    assert result.totals["kernel"] == {"calls": 2, "ns": 100}
    assert result.warnings[0] == "Left out 4 GPU records with impossible times."


def capture_stages(program, *stages, fork=False):
    with program.range("warm_up"), program.capture():
        if fork:
            program.call("cudaStreamWaitEvent")
        for stage in stages:
            with program.range(stage):
                program.call("cuLaunchKernelEx")


def test_a_node_is_followed_through_clones_to_its_capture(program, analyse):
    with program.range("warm_up"), program.capture():
        for node, stage in ((1, "a"), (2, "b")):
            with program.range(stage):
                program.nodes.append(Node(100, 1, program.tick(), node, 0))
    for node, parent in ((11, 1), (12, 2), (21, 11), (22, 12)):
        program.nodes += [Node(100, 1, program.tick(), node, 0), Node(100, 1, program.tick(), node, parent)]
    with program.range("decode"), program.range("model"):
        program.replay(("x", 10), ("x", 1), nodes=(22, 21), streams=(7, 8))
    result = analyse()
    assert stages_of(result, "decode") == {"model": (2, 11), "model/b": (1, 10), "model/a": (1, 1)}
    assert not inferred_of(result, "decode")


def test_a_step_range_inside_the_capture_makes_each_replay_a_step(program, analyse):
    with program.capture(), program.range("decode"), program.range("a"):
        program.call("cudaLaunchKernel")
    program.replay(("x", 10))
    program.replay(("x", 20))
    result = analyse(write_kineto)
    assert result.breakdown["decode"].steps == 2 and stages_of(result, "decode") == {"a": (2, 30)}


@pytest.mark.parametrize("doubt", ["none", "other length", "two captures", "forked", "two streams", "captured later"])
def test_a_replay_without_node_ids_is_split_only_when_certain(program, analyse, doubt):
    if doubt != "captured later":
        capture_stages(program, "a", "b", *["c"] * (doubt == "other length"), fork=doubt == "forked")
    capture_stages(program, *("c", "d") if doubt == "two captures" else ["e"])
    with program.range("decode"):
        program.replay(("x", 10), ("y", 1), streams=(7, 8 if doubt == "two streams" else 7))
    capture_stages(program, "a", "b", *["c"] * (doubt == "other length"), fork=doubt == "forked")
    result = analyse(write_kineto)
    if doubt == "none":
        assert stages_of(result, "decode") == {"a": (1, 10), "b": (1, 1)} and inferred_of(result, "decode") == {
            "a",
            "b",
        }
    else:
        assert stages_of(result, "decode") == {"unattributed": (2, 11)} and "kept whole" in result.warnings[0]


@pytest.mark.parametrize(("last_kernel", "expected"), [("y", ["model", "model/a", "model/b"]), ("z", ["model"])])
def test_a_replay_is_matched_against_an_eager_step(program, analyse, last_kernel, expected):
    with program.range("prefill"):
        with program.range("model"):
            program.stage("a", 100, kernel="x")
            program.stage("b", 100, kernel="y")
        program.stage("sample", 100)
    with program.range("decode"), program.range("model"):
        program.replay(("x", 10), (last_kernel, 1))
    assert list(stages_of(analyse(write_kineto), "decode")) == expected


@pytest.mark.parametrize(
    ("name", "folded"),
    [
        ("layer_7", "layer_*"),
        ("layer12.moe", "layer*.moe"),
        ("model.layers.10.self_attn", "model.layers.*.self_attn"),
        ("Warm-up Step 3", "Warm-up Step *"),
        ("experts[41]", "experts[*]"),
        ("buffer 0x7f3a", "buffer *"),
        *((name, name) for name in ("k2q", "fp8", "fc1", "w13_proj", "conv_3x3", "moe_4bit", "=1+1")),
    ],
)
def test_folding(name, folded):
    assert fold(name) == folded


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Decode", ("decode", None, None)),
        ("verify_3", ("verify", None, None)),
        ("prefill[batch=2 tokens=8192]", ("prefill", 2, 8192)),
        ("execute_context_1(888_788544)_generation_0(0)", ("prefill", 1, 888)),
        ("execute_context_2(6144)_generation_3(3)", ("mixed", 5, 6147)),
        ("execute_32_context_0(sq0sk0sqsq0sqsk0)_generation_32(sq32sk55086sqsq32sqsk55086)", ("decode", 32, 32)),
        ("step[TARGET_VERIFY bs=4]", ("verify", 4, None)),
        ("[Executor] _forward_step 65: 1 ctx reqs, 0 gen reqs", ("prefill", 1, None)),
        ("[Executor] _forward_step 9: 1 ctx reqs, 100 ctx tokens, 32 gen reqs", ("mixed", 33, 132)),
        ("ProfilerStep#12", ("step", None, None)),
        ("decode_attention", None),
        ("decoder", None),
        ("execute_context_0(0)_generation_0(0)", None),
    ],
)
def test_step_labels(name, expected):
    label = step_label(name)
    assert (label and (label.phase, label.batch, label.tokens)) == expected


TORCH_COPY = (
    "void at::native::elementwise_kernel<128, 4, at::native::gpu_kernel_impl<at::native::direct_copy_kernel_cuda()>>()"
)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("nvjet_sm90_tst_64x8_64x16_4x1_v_bz_TNT", "GEMM"),
        ("void cutlass::Kernel2<cutlass_80_tensorop_bf16_s16816gemm_relu_bf16>(Params)", "GEMM"),
        ("Cijk_Alik_Bljk_BBS_BH_Bias_HA_S_SAV_UserArgs_MT256x32x64", "GEMM"),
        ("void ck::kernel_gemm_xdl_cshuffle_v3<ck::GridwiseGemm>(Argument)", "GEMM"),
        ("aiter::fmoe_bf16_blockscaleFp8_g1u1_vs_silu_1tg_ps_32x256", "GEMM"),
        ("void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<int>>>(Params)", "attention"),
        ("_ZN7ck_tile6kentryILi256ELi2ENS_13FmhaFwdKernelIEEEv", "attention"),
        ("aiter::pa_bf16_pertokenFp8_gqa8_2tg_4w", "attention"),
        ("ncclDevKernel_Generic(ncclDevComm*)", "collective"),
        ("void aiter::cross_device_reduce_2stage<bf16, 8>(RankData*)", "collective"),
        ("_ZN5aiter24add_rmsnorm_quant_kernelIDF16bEEv", "norm"),
        ("k3_attention_residual_few", "norm"),
        (TORCH_COPY, "copy"),
        ("triton_poi_fused_mm_attention_0", "elementwise"),
        ("void my::histogram<cutlass::gemm::Shape>(int*)", "other"),
        ("void at::native::sbtopk::gatherTopK<float>(float*)", "other"),
    ],
)
def test_kinds(name, kind):
    assert kernel_kind(name) == kind


def test_short_names_say_what_a_generic_kernel_runs():
    assert short_name(TORCH_COPY) == "elementwise: direct_copy_kernel_cuda"
    assert short_name("void cutlass::Kernel2<cutlass_80_sgemm>(Params)") == "cutlass_80_sgemm"
    assert short_name("void (anonymous namespace)::store<int>(int*)") == "store"
