import pytest
import torch
from kernel_checks import BF16, FP8, captured, compile_for, meta, relative_error

from profile_run.kernels.m3 import produce, produce_index, produce_main
from profile_run.kernels.m3.reference import produce_reference
from profile_run.profiler.workloads.m3_inputs import producer_arguments, shuffled_batch

CACHES = ("kv_cache", "index_cache")
# A last-bit difference in float32 moves a rare value to the neighbouring step of the narrow type.
TOLERANCE = {FP8: 3e-3, BF16: 3e-4}


def arguments_for(tokens, device, heads=8, kv_heads=2, dtype=FP8):
    """Scattered slots and positions, and caches that are every third and fifth page of their pools."""
    arguments = producer_arguments(shuffled_batch([tokens], [tokens + 400], device), heads, kv_heads, dtype)
    arguments["slots"] = torch.randperm(len(arguments["kv_cache"]) * 128, device=device)[: tokens + 3].int()
    arguments["positions"] = torch.randint_like(arguments["positions"], 400)
    for name, step in zip(CACHES, (3, 5), strict=True):
        arguments[name] = arguments[name].view(torch.uint8).repeat_interleave(step, 0).view(dtype)[1::step]
    return arguments


def pool(cache):
    return torch.empty(0, dtype=torch.uint8, device=cache.device).set_(cache.untyped_storage())


def results(function, arguments):
    """Q, index-Q and both caches, written to copies."""
    copies = {name: arguments[name].clone() for name in CACHES}
    return [*function(**arguments | copies), *copies.values()]


def separately(packed, norm_weights, index_norm_weights, kv_cache, index_cache, **tokens):
    index_width = (kv_cache.shape[2] + 1) * 128
    q = produce_main(packed[:, :-index_width].contiguous(), norm_weights, kv_cache, **tokens)
    return q, produce_index(packed[:, -index_width:].contiguous(), index_norm_weights, index_cache, **tokens)


def same_bytes(first, second):
    return torch.equal(first.view(torch.uint8), second.view(torch.uint8))


@pytest.mark.parametrize(
    ("tokens", "kv_heads", "dtype"),
    [(1, 1, FP8), (16, 4, FP8), (129, 2, FP8), (16, 2, BF16), pytest.param(8175, 4, FP8, marks=pytest.mark.gpu)],
)
def test_matches_the_reference_and_the_separate_producers(device, tokens, kv_heads, dtype):
    arguments = arguments_for(tokens, device, 64 if tokens > 1000 else 8, kv_heads, dtype)
    expected, separate = results(produce_reference, arguments), results(separately, arguments)
    packed = arguments["packed"].clone()
    actual = [*produce(**arguments), *(arguments[name] for name in CACHES)]
    assert all(relative_error(a, e) < TOLERANCE[dtype] for a, e in zip(actual, expected, strict=True))
    assert all(map(same_bytes, actual, separate))
    assert same_bytes(actual[2][:, 1], expected[2][:, 1])
    assert torch.equal(packed, arguments["packed"])


def test_slots_outside_the_cache_leave_every_byte_alone(device):
    arguments = arguments_for(5, device)
    end = len(arguments["kv_cache"]) * 128
    arguments["slots"][:5] = torch.tensor([-1, -128, end, 2**31 - 1, -(2**31)])
    before = [pool(arguments[name]).clone() for name in CACHES]
    q, _ = produce(**arguments)
    assert all(torch.equal(pool(arguments[name]), old) for name, old in zip(CACHES, before, strict=True))
    assert relative_error(q, results(produce_reference, arguments)[0]) < TOLERANCE[FP8]


def test_fp8_saturates_and_values_keep_their_specials(device):
    arguments = arguments_for(1, device, heads=2, kv_heads=1)
    arguments["norm_weights"][0].fill_(1e4)
    arguments["packed"][0, 384:389] = torch.tensor([1e3, -torch.inf, torch.nan, -0.0, 3.0])
    q, _ = produce(**arguments)
    page, offset = divmod(int(arguments["slots"][0]), 128)
    value = arguments["kv_cache"][page, 1, 0, offset].float()
    assert q.float().abs().max() == 448
    assert value[[0, 1, 3, 4]].tolist() == [448, -448, 0, 3]
    assert value.isnan().nonzero().tolist() == [[2]]
    assert value[3].signbit()


def test_no_tokens(device):
    q, index_q = produce(**arguments_for(0, device))
    assert (q.shape, index_q.shape) == ((0, 8, 128), (0, 2, 128))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("packed", lambda x: x[:, 128:].contiguous(), "with 2 KV heads, got width 1792"),
        ("packed", lambda x: x.half(), "packed: expected dtype"),
        ("norm_weights", lambda pair: (pair[0][None], pair[1]), r"expected shape \[128\], got \[1, 128\]"),
        ("kv_cache", lambda x: x[:, :, :, :64], r"kv_cache: expected shape \[pages, 2, heads, 128, 128\]"),
        ("kv_cache", lambda x: x.transpose(3, 4), "kv_cache: expected stride 1"),
        ("index_cache", lambda x: x[1:], r"index_cache: expected shape \[4, 1, 128, 128\]"),
        ("cos_sin", lambda x: x[..., :16], r"cos_sin: expected shape \[positions, 2, 32\]"),
        ("slots", lambda x: x[:2], "slots: expected at least 3, got 2"),
        ("eps", lambda _: 0.0, "eps: expected a finite positive number"),
    ],
)
def test_bad_arguments(device, name, change, message):
    arguments = arguments_for(3, device)
    with pytest.raises(ValueError, match=message):
        produce(**arguments | {name: change(arguments.get(name))})


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 16, 129])
def test_graph_replay_with_new_values_positions_and_slots(device, tokens):
    arguments = arguments_for(tokens, device, 64, 4)
    graph, queries = captured(lambda: produce(**arguments))
    fresh = arguments_for(tokens, device, 64, 4)
    fresh["slots"][tokens // 2] = -1
    for name in ("packed", "positions", "slots"):
        arguments[name].copy_(fresh[name])
    expected = results(separately, arguments)
    graph.replay()
    assert all(map(same_bytes, [*queries, *(arguments[name] for name in CACHES)], expected))


@pytest.mark.gpu
def test_cache_offsets_past_two_to_the_31(device):
    arguments = arguments_for(100, device)
    expected = results(produce, arguments)
    spread = torch.empty(4 * 2**14, 2, 2, 128, 128, dtype=FP8, device=device)[:: 2**14].copy_(arguments["kv_cache"])
    produce(**arguments | {"kv_cache": spread})
    assert same_bytes(spread, expected[2])


def launch_producer():
    norms, caches = (meta(128, dtype=BF16),) * 2, (meta(9, 2, 4, 128, 128, dtype=FP8), meta(9, 1, 128, 128, dtype=FP8))
    for tokens in (7, 1, 8192):
        rotation = meta(9, 2, 32, dtype=torch.float32), meta(tokens), meta(tokens)
        produce(meta(tokens, 9856, dtype=BF16), norms, norms, *caches, *rotation)
        yield


@pytest.mark.parametrize("arch", ["sm_90", "gfx950"])
def test_compiles_without_spills(arch):
    assert compile_for(arch, launch_producer) == {"m3_produce": 0}
