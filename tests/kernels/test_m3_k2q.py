import itertools
import random

import pytest
import torch
from kernel_checks import captured, ints

from profile_run.kernels.m3 import build_k2q, select_blocks
from profile_run.kernels.m3.reference import build_k2q_reference
from profile_run.profiler.workloads.m3_inputs import shuffled_batch


def check(q2k, query_lens, seq_lens, spare_rows=0):
    cu_q, cu_k = (ints([0, *itertools.accumulate(lens)], q2k.device) for lens in (query_lens, seq_lens))
    blocks = [-(-length // 128) for length in seq_lens]
    num_rows = sum(blocks) + spare_rows
    actual = build_k2q(q2k, cu_q, cu_k, num_rows=num_rows, max_blocks=max(blocks) + spare_rows)
    expected = build_k2q_reference(q2k, cu_q, cu_k, num_rows=num_rows)
    assert torch.equal(actual.row_ptr, expected.row_ptr)
    assert torch.equal(actual.q_indices, expected.q_indices)
    return actual


def test_worked_example(device):
    q2k = ints([[[0, 2, -1, -1], [1, 2, -1, -1], [0, -1, -1, -1], [0, 1, -1, -1]]], device)
    row_ptr, q_indices = check(q2k, [2, 2], [300, 129])
    assert row_ptr.tolist() == [[0, 1, 3, 4, 5, 7]]
    assert q_indices.tolist() == [[0, 0, 1, 1, 1, 0, 1, *[-1] * 9]]


@pytest.mark.parametrize("seed", range(8))
def test_property_ragged_batches(device, seed):
    """Unordered ids, some negative or too large; odd seeds repeat ids. Spare rows and tokens stand for padding."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    topk = (32, 4, 16, 8)[seed % 4]
    query_lens = [rng.choice([0, 1, 31, 32, 70]) for _ in range(rng.randint(1, 4))]
    seq_lens = [n + rng.choice([0, 100, 4100, 9000]) for n in query_lens]
    shape = (2, sum(query_lens) + seed, topk)
    ids = torch.randint(0, 80, shape) if seed % 2 else torch.rand(*shape[:2], 80).topk(topk).indices
    check((ids - 4).int().to(device), query_lens, seq_lens, spare_rows=seed * 5)


def test_many_requests_and_a_query_major_view(device):
    ids = torch.rand(70, 1, 6, device=device).topk(4).indices.int()
    check(ids.permute(1, 0, 2), [1] * 70, [128 * (1 + i % 5) for i in range(70)])


def test_one_block_named_by_every_entry(device):
    check(torch.full((1, 70, 16), 31, dtype=torch.int32, device=device), [70], [4096])


@pytest.mark.parametrize(("tokens", "keys"), [(0, 0), (0, 300), (3, 0)])
def test_empty_input(device, tokens, keys):
    row_ptr, q_indices = check(torch.zeros((2, tokens, 16), dtype=torch.int32, device=device), [tokens], [keys])
    assert not row_ptr.any()
    assert (q_indices == -1).all()


def test_bad_arguments(device):
    q2k, cu_seqlens = torch.zeros((1, 2, 16), dtype=torch.int32, device=device), ints([0, 2], device)
    sizes = {"num_rows": 1, "max_blocks": 1}
    with pytest.raises(ValueError, match="expected a last axis of 4, 8, 16 or 32, got 5"):
        build_k2q(q2k[..., :5], cu_seqlens, cu_seqlens, **sizes)
    with pytest.raises(ValueError, match=r"q2k: expected dtype torch\.int32, got torch\.int64"):
        build_k2q(q2k.long(), cu_seqlens, cu_seqlens, **sizes)
    with pytest.raises(ValueError, match=r"cu_seqlens_k: expected shape \[2\], got \[1\]"):
        build_k2q(q2k, cu_seqlens, cu_seqlens[:1], **sizes)


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[8192], [40000], [3000, 1, 5175, 129, 700]])
def test_real_shapes_replay_with_other_lengths(device, lengths):
    batch = shuffled_batch(lengths, lengths, device)
    q2k = torch.zeros((4, sum(lengths), 16), dtype=torch.int32, device=device)
    sizes = {"num_rows": batch.total_blocks, "max_blocks": batch.max_blocks}
    graph, actual = captured(lambda: build_k2q(q2k, batch.cu_seqlens_q, batch.cu_seqlens_k, **sizes))
    for replayed in (batch, shuffled_batch(lengths[::-1], lengths[::-1], device)):
        scores = torch.randn(4, batch.max_blocks, sum(lengths), device=device)
        q2k.copy_(select_blocks(scores, replayed.n_valid).permute(1, 0, 2))
        batch.cu_seqlens_q.copy_(replayed.cu_seqlens_q)
        batch.cu_seqlens_k.copy_(replayed.cu_seqlens_k)
        graph.replay()
        expected = build_k2q_reference(q2k, batch.cu_seqlens_q, batch.cu_seqlens_k, num_rows=batch.total_blocks)
        assert all(map(torch.equal, actual, expected))
