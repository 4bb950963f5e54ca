import math
import random

import pytest
import torch
from k3_reference import choose_reference, experts_reference, fp8_linear_reference, quantize_mxfp4
from kda_checks import assert_close
from kernel_checks import BF16, captured, compile_for, gpu_work, meta, relative_error

from profile_run.kernels.k3 import (
    Activation,
    ExpertWeights,
    Fp8Linear,
    attention_residual,
    choose_experts,
    grouped_gemm,
    routed_experts,
    swap_for_fp8,
)
from profile_run.kernels.k3.activation import activation_reference, gated_activation
from profile_run.kernels.k3.attn_res import attention_residual_reference
from profile_run.kernels.k3.fp8 import quantize_weight
from profile_run.kernels.k3.mxfp4 import by_runs, dequantize
from profile_run.kernels.kda import KdaConfig, KdaLayer, make_batch
from profile_run.profiler.workloads.k3_inputs import normal, random_mlps, random_routing

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SITU = Activation(4.0, 25.0)
ERROR = 6e-3  # up to three roundings to BF16
FORMATS = pytest.mark.parametrize("mxfp4", [True, False], ids=["mxfp4", "bf16"])


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


@pytest.mark.parametrize("whole", [False, True], ids=["mix", "add-mix-norm"])
@pytest.mark.parametrize(
    ("tokens", "snapshots", "width"),
    [
        (1, 0, 256),
        (9, 1, 256),
        (2, 3, 1100),
        (5, 11, 1100),
        on_gpu(64, 8, 7168),
        on_gpu(1000, 0, 7168),
        on_gpu(3001, 8, 7168),
    ],
)
def test_attention_residual(device, tokens, snapshots, width, whole):
    running, bank = normal(tokens, width, device=device), normal(12, tokens + 3, width, device=device)[:snapshots, 3:]
    bank *= torch.arange(1, snapshots + 1, device=device)[:, None, None]  # the scores must not see a snapshot's size
    weights = normal(width, device=device), normal(width, device=device) * 2 * width**-0.5, 1e-5
    extras = {"update": torch.randn_like(running), "norm_weight": normal(width, device=device)} if whole else {}
    expected = attention_residual_reference(summed := running.clone(), bank, *weights, **extras)
    assert_close(attention_residual(running, bank, *weights, **extras), expected, ERROR)
    assert torch.equal(running, summed)


def test_attention_residual_by_hand_and_beside_a_nan_token(device):
    running = torch.tensor([[torch.nan] * 4] * 4 + [[1, 1, 1, 1]], dtype=BF16, device=device)
    snapshot = torch.tensor([-3, -3, 3, 3], dtype=BF16, device=device).repeat(1, 5, 1)
    query = torch.tensor([0.5, 0, 0, 0], dtype=BF16, device=device)
    share = torch.tensor(1.0).sigmoid().item()  # the scores are 0.5 and -0.5
    expected = share * running[4].float() + (1 - share) * snapshot[0, 0].float()
    assert_close(attention_residual(running, snapshot, running[4], query, 1e-9)[4], expected, ERROR)


@pytest.mark.parametrize(("experts", "choices", "renormalize"), [(896, 16, True), (20, 3, False), (8, 1, True)])
def test_router(device, experts, choices, renormalize):
    logits, bias = torch.randn(5, experts, device=device), torch.randn(experts, device=device) - 2
    logits[0], bias[:6] = 0, 3  # ties
    routing = choose_experts(logits, bias, choices, renormalize=renormalize, scale=2.446)
    expected = choose_reference(logits, bias, choices, renormalize=renormalize, scale=2.446)
    assert torch.equal(routing.experts, expected.experts)
    torch.testing.assert_close(routing.weights, expected.weights)
    lost = choose_experts(logits * torch.nan, bias, choices, renormalize=renormalize, scale=2.446).experts
    assert all(len(set(row) & set(range(experts))) == choices for row in lost.tolist())


@pytest.mark.parametrize("activation", [SITU, Activation(2.5, 7.0), Activation(4.0), Activation()])
def test_activation(device, activation):
    gate_up = normal(3, 2200, device=device) * 10
    assert_close(gated_activation(gate_up, activation), activation_reference(gate_up.float(), activation), ERROR)


def test_mxfp4_layout():
    packed, scales = torch.zeros(1, 64, dtype=torch.uint8), torch.tensor([[127, 125, 0, 130]], dtype=torch.uint8)
    packed[0, 0], packed[0, 16], packed[0, 63] = 0x71, 0x0D, 0xA0
    values = dequantize(*by_runs(packed, scales))[0]
    assert {int(i): float(values[i]) for i in values.nonzero()} == {0: 0.5, 1: 6, 32: -0.75, 127: -8}


def moe_problem(device, tokens, mxfp4, local=2, experts=4, choices=2, width=256, inner=128):
    x = normal(tokens, width, device=device) * 4  # large enough for SiTU's caps to matter
    return x, random_routing(tokens, experts, choices, device), *random_mlps(local, width, inner, mxfp4, device)


@FORMATS
@pytest.mark.parametrize(("tokens", "fused"), [(1, True), (15, False), (190, True)])
def test_experts(device, tokens, mxfp4, fused):
    problem = moe_problem(device, tokens, mxfp4)
    problem[1].experts[:, 0] = 1  # a busy expert, which some tokens now choose twice
    out = routed_experts(*problem, SITU, first_expert=1, num_experts=4, fused=fused)
    assert_close(out, experts_reference(*problem, SITU, first_expert=1), ERROR)


@pytest.mark.parametrize("seed", range(3))
def test_property_quantised_experts_of_any_size(device, seed):
    rng = random.Random(seed)
    x, routing, gate_up, down = moe_problem(device, rng.choice([2, 5, 7]), False)
    size = 2.0 ** rng.randint(-40, 40)
    down.values[:, :, :32] = 0
    gate_up, down = (ExpertWeights(*by_runs(*quantize_mxfp4(each))) for each in (gate_up.values, down.values * size))
    out = routed_experts(x, routing, gate_up, down, SITU, num_experts=4)
    assert_close(out, experts_reference(x, routing, gate_up, down, SITU), ERROR)


def test_swapped_matrices_or_swiglu_would_fail(device):
    x, routing, gate_up, down = moe_problem(device, 6, False, experts=2)
    expected = experts_reference(x, routing, gate_up, down, SITU)
    swapped = ExpertWeights(gate_up.values.roll(128, 1))
    assert relative_error(routed_experts(x, routing, swapped, down, SITU), expected) > 20 * ERROR
    assert relative_error(routed_experts(x, routing, gate_up, down, Activation()), expected) > 20 * ERROR


def test_bad_arguments(device):
    x, routing, gate_up, down = moe_problem(device, 2, True)
    with pytest.raises(ValueError, match="scales for both gate_up and down"):
        routed_experts(x, routing, gate_up, ExpertWeights(down.values), SITU)
    with pytest.raises(ValueError, match="width: expected a multiple of 256, got 128"):
        routed_experts(x[:, :128].contiguous(), routing, gate_up, down, SITU)
    with pytest.raises(ValueError, match=r"snapshots: expected shape \[n, 2, 256\], got \[2, 256\]"):
        attention_residual(x, x, x[0], x[0], 1e-5)
    with pytest.raises(ValueError, match="SiTU beta: expected a positive number, got -4"):
        Activation(-4.0)
    with pytest.raises(ValueError, match="0: expected a linear layer without a bias"):
        swap_for_fp8(torch.nn.Sequential(torch.nn.Linear(128, 128)), "0")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "mxfp4"),
    [(8, True), (30, True), (90, True), (200, True), (350, True), (600, True), (8, False), (600, False)],
)
def test_real_experts_replay_with_another_routing(device, tokens, mxfp4):
    problem = moe_problem(device, tokens, mxfp4, local=8, experts=64, choices=16, width=3584, inner=3072)
    graph, out = captured(lambda: routed_experts(*problem, SITU, num_experts=64))
    problem[1].experts.copy_(random_routing(tokens, 60, 16, device).experts)
    graph.replay()
    assert_close(out, experts_reference(*problem, SITU), ERROR)
    assert sum("k3_grouped_gemm" in name for name in gpu_work(graph.replay)) == 2


@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs"),
    [(3, 128, 1024), (70, 256, 256), on_gpu(64, 6144, 7168), on_gpu(190, 1536, 7168), on_gpu(1001, 7168, 1536)],
)
def test_fp8_linear(device, tokens, outputs, inputs):
    weight, x = normal(outputs, inputs, device=device), normal(tokens, inputs, device=device)
    weight[:, :128] *= 0.01
    x[:, :128] *= 100
    out = Fp8Linear(weight)(x)
    assert_close(out, fp8_linear_reference(x, *quantize_weight(weight)), ERROR)
    assert_close(out, x.float() @ weight.float().T, 0.05)


def test_fp8_scales_are_powers_of_two_and_a_stack_equals_its_parts():
    weight = normal(256, 256, device="cpu")
    weight[:128, :128] = 0
    values, scales = quantize_weight(weight)
    assert torch.equal(scales.log2(), scales.log2().round())
    assert 224 <= values.float().abs().max() <= 448
    assert torch.equal(values[128:].float(), quantize_weight(weight[128:])[0].float())


def launch_everything():
    """Any other length or batch size then finds its kernels compiled."""
    # Two small classes of tile stand for the real ones, which take long to compile.
    tiles = {1: grouped_gemm.Tiles(16, 0, 64, 128, 4, 2), math.inf: grouped_gemm.Tiles(32, 0, 64, 128, 4, 2)}
    grouped_gemm._MXFP4_TILES = grouped_gemm._PORTABLE_TILES = tiles
    with torch.device("meta"):
        layer = KdaLayer(KdaConfig(256, 12, full_rank_gate=True, lower_bound=-5.0))
    pools, fp8 = layer.allocate_pools(40, max_drafts=2), Fp8Linear(meta(128, 1024, dtype=BF16))
    for lengths, generating in [([100], 1), ([1], 16), ([4096, 1], 1), ([7] * 16, 3)]:
        tokens, requests = sum(lengths), len(lengths) + generating
        batch = make_batch(lengths, range(requests), [True] * requests, "meta")
        layer(meta(tokens + 3 * generating, 256, dtype=BF16), pools, batch)
        routed_experts(*moe_problem("meta", tokens, True), SITU)
        x = meta(tokens, 1024, dtype=BF16)
        attention_residual(x, x[None], x[0], x[0], 1e-5, update=x, norm_weight=x[0])
        choose_experts(x.float(), x[0].float(), 16)
        gated_activation(x, SITU)
        fp8(x)
        yield


@pytest.mark.parametrize(
    ("arch", "chosen"),
    [("sm_90", {"kda_prefill_hopper", "kda_step_hopper"}), ("gfx950", {"kda_prepare_chunks", "kda_scan", "kda_step"})],
    ids=["sm_90", "gfx950"],
)
def test_kimi_kernels_compile(arch, chosen):
    assert chosen | {"kda_join_segments", "k3_fp8_gemm"} <= set(compile_for(arch, launch_everything))
