"""Kimi's layers and kernels under `torch.compile(fullgraph=True)` and on a stream of the caller's."""

import pytest
import torch
from k3_checkpoints import CONFIG
from kernel_checks import BF16, assert_works_as_a_library, relative_error

from profile_run.kernels.k3 import Fp8Linear, KimiConfig, Rank, attention_residual
from profile_run.kernels.k3.moe import Moe
from profile_run.kernels.kda import KdaConfig, KdaLayer, make_batch
from profile_run.profiler.workloads.k3_inputs import normal, random_pools

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def test_the_kda_layer_and_so_all_its_kernels(device):
    with torch.device(device):
        layer = KdaLayer(KdaConfig(128, 1, full_rank_gate=True, lower_bound=-5.0))
    layer.finalize()
    shared, calls = {"pools": random_pools(7, 1, 128, device, max_drafts=1), "fused_prefill": True}, []
    for lengths, generating in [([3, 9], 2), ([7, 2, 4], 3), ([5, 6], 2)]:
        requests = len(lengths) + generating
        batch = make_batch(lengths, range(requests), [True] * requests, device)
        calls.append(shared | {"x": normal(sum(lengths) + 2 * generating, 128, device=device), "batch": batch})
    assert_works_as_a_library(layer, *calls)


def test_the_moe_and_so_all_its_kernels(device):
    def close(actual, expected):  # Inductor rounds the latent norm in another place
        return relative_error(actual.view(BF16), expected.view(BF16)) < 0.01

    config = KimiConfig.from_json(CONFIG)
    with torch.device(device):
        moe = Moe(config, Rank(2))
    calls = [{"x": normal(tokens, config.hidden_size, device=device)} for tokens in (2, 3, 4)]
    assert_works_as_a_library(lambda x: moe(x, all_reduce=lambda part: part), *calls, compare=close)


def test_the_attention_residual_and_an_fp8_layer(device):
    linear, weight = Fp8Linear(normal(128, 512, device=device)), normal(512, device=device) / 16

    def block(running, snapshots, update):
        return linear(attention_residual(running, snapshots, weight, weight, 1e-5, update=update, norm_weight=weight))

    calls = []
    for tokens in (2, 5, 70 if device == "cuda" else 7):
        running, update = (normal(tokens, 512, device=device) for _ in range(2))
        calls.append({"running": running, "update": update, "snapshots": normal(2, tokens, 512, device=device)})
    assert_works_as_a_library(block, *calls)
