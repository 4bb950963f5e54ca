import random

import pytest
import torch
from kernel_checks import BF16, FP8, captured, ints, relative_error

from profile_run.kernels.m3 import block_scores
from profile_run.kernels.m3.reference import block_scores_reference
from profile_run.profiler.workloads.m3_inputs import index_inputs, shuffled_batch

# Hopper's FP8 tensor cores keep about 14 bits while they accumulate.
TOLERANCE = {BF16: 1e-5, FP8: 1e-3}


def arguments_for(batch, heads, dtype):
    return (*index_inputs(batch, heads, dtype), batch.block_table, batch.cu_seqlens_q, batch.seq_lens)


def assert_matches(scores, arguments, n_valid):
    expected = block_scores_reference(*arguments)[:, : scores.shape[1]]
    valid = torch.arange(scores.shape[1], device=scores.device)[:, None] < n_valid
    assert relative_error(scores[:, valid], expected[:, valid]) < TOLERANCE[arguments[0].dtype]
    torch.testing.assert_close(scores[:, valid], expected[:, valid], atol=0.1, rtol=0)


@pytest.mark.parametrize("dtype", [BF16, FP8])
@pytest.mark.parametrize(
    ("query_lens", "seq_lens", "heads"),
    [
        pytest.param([300], [300], 4, id="prefill"),
        pytest.param([70, 0, 1, 140], [1300, 0, 257, 140], 4, id="mixed-with-padding"),
        pytest.param([1, 1, 1], [128, 129, 1500], 4, id="decode"),
        pytest.param([3, 3], [258, 700], 1, id="drafts-across-a-block-edge"),
    ],
)
def test_matches_reference(device, dtype, query_lens, seq_lens, heads):
    batch = shuffled_batch(query_lens, seq_lens, device)
    arguments = arguments_for(batch, heads, dtype)
    assert_matches(block_scores(*arguments), arguments, batch.n_valid)


@pytest.mark.parametrize("seed", range(4))
def test_property_ragged_batches(device, seed):
    rng = random.Random(seed)
    query_lens = [rng.choice([1, 2, 31, 64, 129]) for _ in range(rng.randint(1, 5))]
    batch = shuffled_batch(query_lens, [n + rng.randint(130, 700) for n in query_lens], device)
    arguments = arguments_for(batch, rng.choice([1, 2, 4]), FP8)
    own_block = seed % 2 == 0
    assert_matches(block_scores(*arguments, own_block=own_block), arguments, batch.n_valid - int(not own_block))


def test_nan_past_the_last_key_and_a_strided_cache(device):
    batch = shuffled_batch([40], [150], device)
    index_q, cache, *rest = arguments_for(batch, 4, BF16)
    pooled = torch.full((10, 1, 128, 128), torch.nan, dtype=BF16, device=device)[::5].copy_(cache)
    pooled[batch.block_table[0, 1].item(), 0, 22:] = torch.nan
    assert_matches(block_scores(index_q, pooled, *rest), (index_q, cache, *rest), batch.n_valid)


def test_lengths_that_outgrow_the_buffer_are_clamped(device):
    batch = shuffled_batch([5], [900], device)
    arguments = arguments_for(batch, 4, BF16)
    scores = block_scores(*arguments, num_blocks=3)
    assert scores.shape == (4, 3, 5)
    assert_matches(scores, arguments, batch.n_valid)


def test_bad_arguments(device):
    index_q, cache, table, cu_seqlens_q, seq_lens = arguments_for(shuffled_batch([5], [200], device), 4, BF16)
    with pytest.raises(ValueError, match=r"index_cache: expected dtype torch\.bfloat16, got torch\.float8_e4m3fn"):
        block_scores(index_q, cache.to(FP8), table, cu_seqlens_q, seq_lens)
    with pytest.raises(ValueError, match=r"index_q: expected shape \[tokens, heads, 128\], got \[5, 4, 64\]"):
        block_scores(index_q[..., :64], cache, table, cu_seqlens_q, seq_lens)
    with pytest.raises(ValueError, match="index_cache: expected stride 1 on axis 3"):
        block_scores(index_q, cache.transpose(2, 3), table, cu_seqlens_q, seq_lens)
    with pytest.raises(ValueError, match=r"seq_lens: expected shape \[1\], got \[2\]"):
        block_scores(index_q, cache, table, cu_seqlens_q, ints([1, 2], device))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP8])
@pytest.mark.parametrize("own_block", [False, True])
@pytest.mark.parametrize(
    ("query_lens", "seq_lens"), [([8192], [8192]), ([2000, *[1] * 200], [9000, *[700] * 200]), ([1] * 16, [8192] * 16)]
)
def test_real_shapes_in_a_graph(device, dtype, own_block, query_lens, seq_lens):
    batch = shuffled_batch(query_lens, seq_lens, device)
    arguments = arguments_for(batch, 4, dtype)
    graph, scores = captured(lambda: block_scores(*arguments, own_block=own_block))
    for tensor, fresh in zip(arguments, index_inputs(batch, 4, dtype), strict=False):
        tensor.copy_(fresh)
    scores.fill_(torch.nan)
    graph.replay()
    assert_matches(scores, arguments, batch.n_valid - int(not own_block))


@pytest.mark.gpu
def test_cache_offsets_past_two_to_the_31(device):
    batch = shuffled_batch([200], [500], device)
    index_q, cache, *rest = arguments_for(batch, 4, FP8)
    spread = torch.empty(4 * 2**16, 1, 128, 128, dtype=FP8, device=device)[:: 2**16].copy_(cache)
    assert_matches(block_scores(index_q, spread, *rest), (index_q, cache, *rest), batch.n_valid)
