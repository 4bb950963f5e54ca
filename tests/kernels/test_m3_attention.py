import random

import pytest
import torch
from kernel_checks import BF16, FP8, captured, compile_for, meta, relative_error

from profile_run.kernels.m3 import K2Q, Batch, Plan, plan_from, sparse_attention
from profile_run.kernels.m3.reference import sparse_attention_reference
from profile_run.profiler.workloads.m3_inputs import attention_inputs, shuffled_batch

TOLERANCE = 6e-3  # weights, partial results and the output are each rounded to 16 bits


def inputs_for(query_lens, seq_lens, device, heads=(4, 2), dtypes=(BF16,)):
    """With NaN wherever the cache holds no key."""
    batch = shuffled_batch(query_lens, seq_lens, device)
    q, cache, selected = attention_inputs(batch, *heads, *dtypes)
    for pages, length in zip(batch.block_table.tolist(), seq_lens, strict=True):
        if length % 128:
            cache[pages[length // 128], :, :, length % 128 :] = torch.nan
    return q, cache, selected, batch


def assert_matches(actual, q, cache, selected, batch):
    tokens = sorted({*range(0, len(q), len(q) // 40 + 1), len(q) - 1})
    expected = sparse_attention_reference(q, cache, selected, batch, tokens)
    assert not actual.isnan().any()
    assert max(map(relative_error, actual[tokens], expected)) < TOLERANCE


def check(q, cache, selected, batch, **options):
    actual = sparse_attention(q, cache, plan_from(selected, batch), batch, **options)
    assert_matches(actual, q, cache, selected, batch)
    return actual


@pytest.mark.parametrize("dtypes", [(BF16,), (FP8,), (BF16, FP8)], ids=["bf16", "fp8", "fp8-cache"])
@pytest.mark.parametrize(
    ("query_lens", "seq_lens"),
    [
        pytest.param([33], [4625 if torch.cuda.is_available() else 2190], id="prefill-across-a-block-edge"),
        pytest.param([35, 0, 1], [35, 0, 300], id="mixed-with-padding"),
        pytest.param([1, 2], [2500, 129], id="decode-and-drafts"),
    ],
)
def test_matches_reference(device, dtypes, query_lens, seq_lens):
    check(*inputs_for(query_lens, seq_lens, device, dtypes=dtypes))


@pytest.mark.parametrize("seed", range(2))
def test_property_chunks_do_not_change_the_result(device, seed):
    rng = random.Random(seed)
    query_lens = [33, *(rng.choice([1, 5, 20]) for _ in range(2))]
    context = 5000 if device == "cuda" else 100
    inputs = inputs_for(query_lens, [n + context + rng.randint(0, 200) for n in query_lens], device, heads=(16, 1))
    # NumPy's products depend in their last bit on where a row lies in the tile. A GPU's do not.
    assert relative_error(check(*inputs, scratch_bytes=2**20), check(*inputs)) <= (0 if device == "cuda" else 1e-4)


@pytest.mark.parametrize(("tokens", "length"), [(2, 300), (34, 300), (34, 4800)])
def test_gaps_empty_selections_and_blocks_in_the_future(device, tokens, length):
    q, cache, selected, batch = inputs_for([tokens], [length], device, heads=(2, 1))
    selected[:] = -1
    selected[1:, :, 3], selected[1:, :, 9] = 1, 50
    actual = sparse_attention(q, cache, plan_from(selected, batch), batch)
    assert not actual[0].any()
    assert relative_error(actual, sparse_attention_reference(q, cache, selected, batch)) < TOLERANCE


@pytest.mark.parametrize("dtypes", [(BF16,), (BF16, FP8)], ids=["bf16", "fp8-cache"])
def test_logits_far_from_zero(device, dtypes):
    q, cache, selected, batch = inputs_for([40], [4800 if device == "cuda" else 700], device, (4, 1), dtypes)
    keys = cache[:, 0, :, :, 0]
    keys.copy_(keys.float() * 0 + 32)  # which keeps the NaN
    q[:, :, 0] = 0
    calm = check(q, cache, selected, batch)
    q[1::2, :, 0] = torch.linspace(-50, 50, 20, device=device)[:, None]  # logits of up to ±140
    actual = check(q, cache, selected, batch)
    assert torch.equal(actual[::2], calm[::2])


def test_bad_arguments(device):
    q, cache, selected, batch = inputs_for([2], [300], device)
    plan = Plan(selected, None)
    with pytest.raises(ValueError, match=r"q: expected dtype torch\.bfloat16, got torch\.float8_e4m3fn"):
        sparse_attention(q.to(FP8), cache, plan, batch)
    with pytest.raises(ValueError, match="for each of 2 KV heads, got 3 in all"):
        sparse_attention(q[:, :3].contiguous(), cache, plan, batch)
    with pytest.raises(ValueError, match=r"plan.selected: expected shape \[2, 2, 16\], got \[2, 1, 16\]"):
        sparse_attention(q, cache, Plan(selected[:, :1], None), batch)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("query_lens", "seq_lens", "heads", "dtypes"),
    [
        ([8175], [8175], (64, 4), (BF16,)),
        ([8175], [8175], (64, 4), (FP8,)),
        ([8175], [8175], (8, 1), (FP8,)),
        ([3000, 700, *[1] * 40], [9000, 700, *range(1000, 9000, 200)], (64, 4), (BF16, FP8)),
        ([1] * 64, list(range(100, 8292, 128)), (64, 4), (FP8,)),
        ([4] * 3, [130, 8194, 131000], (64, 4), (BF16,)),
    ],
)
def test_real_shapes_in_a_graph(device, query_lens, seq_lens, heads, dtypes):
    q, cache, selected, batch = inputs_for(query_lens, seq_lens, device, heads, dtypes)
    graph, actual = captured(lambda: sparse_attention(q, cache, plan_from(selected, batch), batch))
    fresh_q, _, fresh_selection = attention_inputs(batch, *heads, *dtypes)
    q.copy_(fresh_q)
    selected.copy_(fresh_selection)
    actual.fill_(torch.nan)
    graph.replay()
    assert_matches(actual, q, cache, selected, batch)


@pytest.mark.gpu
def test_a_128k_prefill_stays_within_its_scratch(device):
    q, cache, selected, batch = inputs_for([131072], [131072], device, (64, 4), (FP8,))
    plan = plan_from(selected, batch)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    actual = sparse_attention(q, cache, plan, batch, scratch_bytes=2**30)
    assert torch.cuda.max_memory_allocated() - before - actual.nbytes < 1.05 * 2**30
    assert_matches(actual, q, cache, selected, batch)


def attend_on_meta(phase, requests, tokens, blocks):
    lists = [meta(requests + 1)] * 2 + [meta(requests)] + [meta(tokens)] * 4
    batch = Batch(phase, blocks, blocks, meta(requests, blocks), *lists)
    k2q = None if phase == "decode" else K2Q(meta(4, blocks + 1), meta(4, 16 * tokens))
    q, cache = meta(tokens, 64, 128, dtype=FP8), meta(blocks, 2, 4, 128, 128, dtype=FP8)
    sparse_attention(q, cache, Plan(meta(tokens, 4, 16), k2q), batch)


def launch_attention():
    attend_on_meta("prefill", 1, 256, 2)
    attend_on_meta("decode", 64, 64, 64)
    yield
    for sizes in ((1, 1, 1), (3, 3001, 29), (16, 4096, 1024)):
        attend_on_meta("prefill", *sizes)
        attend_on_meta("decode", *sizes)


@pytest.mark.parametrize(("arch", "suffix"), [("sm_90", "_hopper"), ("gfx950", "")])
def test_compiles_with_few_spills(arch, suffix):
    spills = compile_for(arch, launch_attention)
    assert {f"m3_attention_by_block{suffix}", f"m3_attention_by_token{suffix}"} <= spills.keys()
    assert max(spills.values()) <= 128, spills
