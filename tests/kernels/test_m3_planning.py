import pytest
import torch
from kernel_checks import BF16, FP8, captured, compile_for, gpu_work, meta

from profile_run.kernels.m3 import block_scores, build_k2q, hand_off, make_batch, plan_blocks, select_blocks
from profile_run.kernels.m3.reference import block_scores_reference, build_k2q_reference, select_blocks_reference
from profile_run.profiler.workloads.m3_inputs import index_inputs, shuffled_batch


def exact_inputs(batch):
    """Small integers, whose dot products are exact in any order and often tie."""
    return [tensor.float().round().to(FP8) for tensor in index_inputs(batch, 4, FP8)]


def assert_matches(plan, inputs, batch, local_blocks=1):
    scores = block_scores_reference(*inputs, batch.block_table, batch.cu_seqlens_q, batch.seq_lens)
    selected = select_blocks_reference(scores, batch.n_valid, local_blocks=local_blocks)
    assert torch.equal(plan.selected, selected)
    if batch.phase == "decode":
        assert plan.k2q is None
    else:
        q2k = selected.permute(1, 0, 2)
        expected = build_k2q_reference(q2k, batch.cu_seqlens_q, batch.cu_seqlens_k, num_rows=batch.total_blocks)
        assert all(map(torch.equal, plan.k2q, expected))


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    ("phase", "query_lens", "seq_lens"),
    [("prefill", [40, 5], [2450, 5]), ("mixed", [34, 1], [2200, 2600]), ("decode", [1, 3], [2600, 90])],
)
def test_only_a_fused_prefill_is_head_major(device, fused, phase, query_lens, seq_lens):
    batch = shuffled_batch(query_lens, seq_lens, device)
    assert batch.phase == phase
    inputs = exact_inputs(batch)
    plan = plan_blocks(*inputs, batch, specialised_selector=fused, zero_copy=fused)
    assert_matches(plan, inputs, batch)
    shared = hand_off(plan.selected).data_ptr() == plan.selected.data_ptr()
    assert shared == (fused and phase == "prefill")


def test_the_own_block_is_scored_when_it_is_not_forced(device):
    batch = shuffled_batch([3], [2600], device)
    inputs = exact_inputs(batch)
    assert_matches(plan_blocks(*inputs, batch, local_blocks=0), inputs, batch, local_blocks=0)


def test_batch_positions_and_slots(device):
    batch = make_batch([2, 0, 1], [129, 0, 5], torch.tensor([[7, 2], [0, 0], [4, 0]], dtype=torch.int32, device=device))
    assert batch.positions.tolist() == [127, 128, 4]
    assert batch.slots.tolist() == [7 * 128 + 127, 2 * 128, 4 * 128 + 4]
    assert batch.n_valid.tolist() == [1, 2, 1]
    with pytest.raises(ValueError, match="<= 256, got 1 and 257"):
        make_batch([1, 0, 0], [257, 0, 0], batch.block_table)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [6599, 7379, 8175])
def test_zero_copy_handoff_launches_nothing(device, tokens):
    batch = shuffled_batch([tokens], [tokens], device)
    inputs = exact_inputs(batch)
    fused, copied = (plan_blocks(*inputs, batch, zero_copy=flag) for flag in (True, False))
    assert_matches(fused, inputs, batch)
    assert hand_off(fused.selected).data_ptr() == fused.selected.data_ptr()
    assert gpu_work(lambda: hand_off(fused.selected)) == []
    assert len(gpu_work(lambda: hand_off(copied.selected))) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("query_lens", "seq_lens"), [([8192], [8192]), ([900, 1], [5000, 7000]), ([1] * 8, [8192] * 8)]
)
def test_graph_replay(device, query_lens, seq_lens):
    batch = shuffled_batch(query_lens, seq_lens, device)
    inputs = exact_inputs(batch)
    graph, plan = captured(lambda: plan_blocks(*inputs, batch))
    for tensor, fresh in zip(inputs, exact_inputs(batch), strict=True):
        tensor.copy_(fresh)
    graph.replay()
    assert_matches(plan, inputs, batch)


def plan_on_meta(requests, tokens, blocks, dtype=FP8):
    cache, table = meta(64, 1, 128, 128, dtype=dtype), meta(requests, blocks)
    scores = block_scores(meta(tokens, 4, 128, dtype=dtype), cache, table, meta(requests + 1), meta(requests))
    q2k = select_blocks(scores, meta(tokens), head_major=True).permute(1, 0, 2)
    build_k2q(q2k, meta(requests + 1), meta(requests + 1), num_rows=requests * blocks, max_blocks=blocks)


def launch_planning():
    plan_on_meta(1, 8192, 64)
    plan_on_meta(1, 8192, 64, BF16)
    yield
    for sizes in ((1, 1, 1), (64, 64, 64), (3, 3001, 29), (1, 1, 1024), (16, 65536, 1024)):
        plan_on_meta(*sizes)


@pytest.mark.parametrize("arch", ["sm_90", "gfx950"])
def test_compiles_without_spills(arch):
    spills = compile_for(arch, launch_planning)
    assert {"m3_select_narrow", "m3_select_general", "m3_k2q_scatter"} <= spills.keys()
    assert not any(spills.values()), spills
