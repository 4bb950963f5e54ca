"""MiniMax-M3 and paged attention under `torch.compile(fullgraph=True)` and on a stream of the caller's."""

import pytest
from kernel_checks import BF16, FP8, assert_works_as_a_library

from profile_run.kernels.attention import unified_attention
from profile_run.kernels.m3 import M3Config, M3SparseAttention, rope_table
from profile_run.profiler.workloads.attention_inputs import attention_arguments
from profile_run.profiler.workloads.m3_inputs import shuffled_batch
from profile_run.profiler.workloads.paged import random_values

PREFILLS = [([3, 9], [300, 9]), ([7, 2, 4], [7, 2, 500]), ([5, 2, 2, 6], [5, 700, 2, 6])]
DECODES = [([1] * len(lengths), lengths) for lengths in ([300, 9], [7, 2, 500], [5, 700, 2, 6])]


def test_unified_attention(device):
    calls = [attention_arguments(*lengths, device, heads=(8, 2), dtype=FP8) for lengths in PREFILLS]
    assert_works_as_a_library(unified_attention, *calls)


@pytest.mark.parametrize(("batches", "packed"), [(PREFILLS, True), (DECODES, False)], ids=["mixed", "decode"])
def test_the_m3_layer_and_so_all_its_kernels(device, batches, packed):
    layer = M3SparseAttention(M3Config(hidden_size=128, total_heads=4, total_kv_heads=2), device=device)
    caches = layer.allocate_caches(12)
    for cache in caches:
        cache.copy_(random_values(cache.shape, FP8, device))
    shared = {"caches": caches, "cos_sin": rope_table(768, 5e6, device), "producer_all_batches": packed}
    calls = [
        shared | {"hidden": random_values((sum(new), 128), BF16, device), "batch": shuffled_batch(new, lengths, device)}
        for new, lengths in batches
    ]
    assert_works_as_a_library(layer, *calls)
