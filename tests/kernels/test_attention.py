import random

import pytest
import torch
from kernel_checks import FP8, captured, compile_for, ints, relative_error

from profile_run.kernels.attention import launch, tiles, unified_attention
from profile_run.kernels.attention.reference import attention_reference
from profile_run.kernels.card import Card
from profile_run.profiler.workloads.attention_inputs import attention_arguments

gpu = pytest.mark.gpu
TOLERANCE = 6e-3  # the weights and the output are each rounded to 16 bits; FP8 inputs are exact in both
MIXED = [1, 5, 129], [1328, 18, 463]
DECODE = [1, 1, 1], [523, 37, 2011]
DTYPES = {"bf16": {}, "fp16": {"dtype": torch.float16}, "fp8": {"dtype": FP8}, "fp8-cache": {"cache_dtype": FP8}}


def arguments_for(lengths, device, *, heads=(8, 2), **options):
    """With NaN in every slot that no query may see, and in the output."""
    arguments = attention_arguments(*lengths, device, heads=heads, **options)
    page_size, window = arguments["k"].shape[1], options.get("window")
    unused = torch.ones(arguments["k"].shape[:2], dtype=torch.bool, device=device)
    for pages, new, length in zip(arguments["block_table"], *lengths, strict=True):
        key = torch.arange(max(length - new - window + 1, 0) if window else 0, length, device=device)
        unused[pages[key // page_size], key % page_size] = False
    for name in "kv":
        arguments[name].view(torch.uint8)[unused] = 0xFF
    arguments["out"].fill_(torch.nan)
    return arguments


def reference(arguments):
    return attention_reference(**{k: v for k, v in arguments.items() if k != "out" and not k.startswith("max_")})


def assert_matches(arguments, tolerance=TOLERANCE):
    """Token by token, so that a long request's small values cannot hide behind a short one's."""
    actual, expected = arguments["out"].float().flatten(1), reference(arguments).flatten(1)
    assert ((actual - expected).norm(dim=1) <= tolerance * expected.norm(dim=1)).all()


def check(arguments, **switches):
    unified_attention(**arguments, **switches)
    assert_matches(arguments)


@pytest.fixture(params=["whole", "split"])
def splits(request, monkeypatch):
    monkeypatch.setattr(launch, "choose_splits", lambda *_, **__: 1 if request.param == "whole" else 3)
    monkeypatch.setattr(launch, "choose_heads_per_program", lambda card, tiles, rows, num_kv_heads: num_kv_heads)


@pytest.mark.parametrize("lengths", [MIXED, DECODE], ids=["mixed", "decode"])
@pytest.mark.parametrize("dtypes", DTYPES)
def test_matches_reference(device, lengths, dtypes):
    check(arguments_for(lengths, device, **DTYPES[dtypes]))


@pytest.mark.parametrize(
    "shape",
    [
        {"heads": (4, 4), "head_dim": 64, "page_size": 64, "dtype": FP8},
        {"heads": (5, 1), "head_dim": 256, "window": 128},
        {"heads": (20, 1), "head_dim": 80, "page_size": 1},
        {"heads": (3, 1), "page_size": 24, "window": 1},
        pytest.param({"heads": (48, 2), "page_size": 128, "window": 300, "dtype": FP8}, marks=gpu),
        pytest.param({"head_dim": 256, "dtype": FP8}, marks=gpu),
        pytest.param({"head_dim": 256, "cache_dtype": FP8}, marks=gpu),
        pytest.param({"head_dim": 64}, marks=gpu),
        pytest.param({"head_dim": 64, "dtype": torch.float16, "cache_dtype": FP8}, marks=gpu),
    ],
    ids=str,
)
def test_awkward_shapes(device, splits, shape):
    check(arguments_for(([1, 5, 0, 40], [300, 18, 0, 463]), device, **shape))


@gpu
@pytest.mark.parametrize(
    ("lengths", "shape"),
    [
        (([512], [512]), {"heads": (8, 8), "head_dim": 64, "dtype": torch.float16}),
        (([777, 1, 567, 33, 1], [777, 15, 275, 1200, 4000]), {"heads": (8, 1), "page_size": 64, "window": 256}),
        (([1] * 32, [8192] * 32), {"heads": (64, 8), "head_dim": 64, "page_size": 128, "dtype": FP8}),
    ],
    ids=["square", "more-queries-than-keys", "long-decode"],
)
def test_shapes_that_aiter_tests(device, lengths, shape):
    check(arguments_for(lengths, device, **shape))


@pytest.mark.parametrize("option", ["softcap", "sinks", "alibi_slopes", "qq_bias", "all", "not-causal"])
def test_options(device, splits, option):
    arguments = arguments_for(([1, 5, 40], [300, 18, 200]), device)
    options = {
        "softcap": 2.0,
        "sinks": torch.randn(8, device=device) * 3 + 3,
        "alibi_slopes": torch.rand(8, device=device) / 8,
        "qq_bias": torch.randn(40, 40, device=device).T,
    }
    chosen = options if option == "all" else {"causal": False} if option == "not-causal" else {option: options[option]}
    check(arguments | chosen)


@pytest.mark.parametrize("seed", range(4))
def test_property_fusions_agree_on_ragged_batches(device, seed):
    rng = random.Random(seed)
    query_lens = [rng.choice([1, 2, 17, 64]) for _ in range(3)]
    lengths = query_lens, [n + rng.choice([0, 63, 64, 600]) for n in query_lens]
    arguments = arguments_for(lengths, device, dtype=FP8, window=300 * (seed % 2))
    check(arguments)
    arguments["out"].fill_(torch.nan)
    check(arguments, unmasked_tiles=False, fp8_config=False, single_launch_decode=False)


def test_rows_that_see_nothing_are_zero_and_padding_is_left_alone(device, splits):
    arguments = arguments_for(([40, 1, 2], [25, 0, 9]), device)
    arguments["cu_seqlens_q"][-1] = 41
    unified_attention(**arguments)
    assert arguments["out"][41:].isnan().all()
    assert not arguments["out"][[*range(15), 40]].any()
    assert_matches(arguments | {"out": arguments["out"][:41]})


def test_softcap_of_huge_logits(device):
    arguments = arguments_for(([3], [70]), device)
    arguments["q"] *= 1e4
    check(arguments | {"softcap": 5.0})


@pytest.mark.parametrize("tokens", [1, 70])
def test_very_negative_logits_behind_a_window(device, tokens):
    arguments = arguments_for(([tokens], [300]), device, window=20)
    arguments["k"][..., 0] += 64
    arguments["q"][..., 0] = -64
    check(arguments)


@pytest.mark.parametrize("dtypes", ["bf16", "fp16", "fp8"])
@pytest.mark.parametrize("jump", [8, 16, 448])
def test_early_keys_that_outscore_the_later_ones(device, monkeypatch, dtypes, jump):
    """Hopper's prefill walks backwards on an old maximum. The jumps fit float16, only BF16, and neither."""
    monkeypatch.setattr(launch, "choose_splits", lambda *_, **__: 1)
    monkeypatch.setattr(launch, "choose_heads_per_program", lambda *_: 2)
    arguments = arguments_for(([60], [900]), device, **DTYPES[dtypes])
    arguments["q"][::3, :, 0] = 12
    early = arguments["k"][arguments["block_table"][0, 10].item(), :3, 0]
    early.fill_(0)  # Hopper's FP8 product would drop the low bits of small terms beside so large a one
    early[:, 0] = jump
    check(arguments)


@pytest.mark.parametrize("scale", [2.0**-40, 2.0**30])
def test_queries_outside_the_range_of_float16(device, scale):
    arguments = arguments_for(DECODE, device, cache_dtype=FP8)
    arguments["q"] *= scale
    check(arguments | {"softmax_scale": 0.1 / scale})


@pytest.mark.parametrize("scale", [2.0**-40, 2.0**30])
def test_such_queries_beside_a_token_of_zeros_and_a_far_smaller_one(device, scale):
    arguments = arguments_for(([1, 20], [300, 150]), device, cache_dtype=FP8)
    arguments["q"] *= scale
    arguments["q"][3] = 0
    arguments["q"][4] *= 2.0**-40
    check(arguments | {"softmax_scale": 0.1 / scale})


def test_fp8_output_saturates(device, splits):
    arguments = arguments_for(([1, 9], [200, 9]), device)
    arguments |= {"out": arguments["out"].to(FP8), "output_scale": torch.tensor([0.004], device=device)}
    unified_attention(**arguments)
    assert arguments["out"].float().abs().max() == 448
    assert relative_error(arguments["out"], reference(arguments).clamp(-448, 448)) < 0.03


def test_strided_tensors(device):
    arguments = arguments_for(([1, 20], [100, 50]), device)
    arguments["k"] = arguments["k"].permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
    for name in ("q", "out"):
        arguments[name] = arguments[name].repeat(1, 2, 1)[:, ::2]
    check(arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"softmax_scale": -1.0}, "softmax_scale: expected a finite positive number"),
        ({"softcap": -1}, "softcap: expected 0 or"),
        ({"window_size": (5, 5)}, r"window_size: expected \(-1, -1\) or \(keys - 1, 0\)"),
        ({"causal": torch.ones(1)}, "causal: expected True or False, got a Tensor"),
        ({"shuffled_kv_cache": True}, "shuffled_kv_cache: not supported"),
        ({"seq_threshold_3D": 8}, "seq_threshold_3D: not supported"),
        ({"sinks": torch.ones(3)}, r"sinks: expected shape \[8\], got \[3\]"),
        ({"k_descale": torch.ones(1).double()}, "k_descale: expected dtype torch.float32"),
        ({"v": torch.ones(1, 16, 2, 64)}, r"v: expected shape \[1, 16, 2, 128\]"),
    ],
)
def test_unsupported_arguments(device, change, message):
    change = {name: value.to(device) if torch.is_tensor(value) else value for name, value in change.items()}
    with pytest.raises(ValueError, match=message):
        unified_attention(**arguments_for(([2], [9]), device) | {"q_scales": None, "skip_reduce": False} | change)


def test_the_tile_table_and_the_single_launch_boundary():
    amd, hopper = Card("gfx950", 256), Card("sm_90", 132)
    assert tiles.choose_tiles(amd, "prefill", 128, fp8=True, gluon=False) == tiles.Tiles(
        "portable", 256, 128, 8, 2, 1, 0
    )
    decode = tiles.choose_tiles(hopper, "decode", 128, fp8=False, gluon=True)
    boundary = tiles.MAX_SINGLE_LAUNCH_KEYS
    assert tiles.choose_splits(hopper, decode, 4, boundary) == 1
    assert tiles.choose_splits(hopper, decode, 4, boundary, single_launch=False) > 1
    assert tiles.choose_splits(hopper, decode, 4, boundary + 1) > 1
    assert tiles.choose_splits(hopper, decode, 1024, 2**20) <= 3
    prefill, sizes = tiles.TABLE["hopper", "prefill"], [(0, 4), (16 * 1024, 4), (16 * 8192, 4), (16 * 4096, 6)]
    assert [tiles.choose_heads_per_program(hopper, prefill, *each) for each in sizes] == [1, 1, 4, 3]


@gpu
@pytest.mark.parametrize("dtypes", ["bf16", "fp8"])
@pytest.mark.parametrize("captured_keys", [100, 61440])
def test_a_decode_graph_is_right_at_every_length(device, dtypes, captured_keys):
    arguments = attention_arguments([1] * 4, [61440] * 4, device, **DTYPES[dtypes]) | {"max_seqlen_k": captured_keys}
    graph, _ = captured(lambda: unified_attention(**arguments))
    for lengths in ([1, 17, 128, 129], [61440, 5000, 3, 40001]):
        arguments["seqused_k"].copy_(ints(lengths, device))
        graph.replay()
        assert_matches(arguments)


@gpu
@pytest.mark.parametrize("dtypes", ["bf16", "fp8", "fp8-cache"])
@pytest.mark.parametrize(
    "lengths",
    [([3001, 1, 777], [3001, 9000, 2000]), ([50], [61440]), ([4001], [4001])],
    ids=["mixed", "long", "prompt"],
)
def test_real_shapes_in_a_graph(device, dtypes, lengths):
    """Values far from zero show a running sum that drops late keys."""
    arguments = arguments_for(lengths, device, heads=(64, 4), **DTYPES[dtypes])
    graph, _ = captured(lambda: unified_attention(**arguments))
    arguments["v"].copy_(arguments["v"].float() + 2)
    graph.replay()
    assert_matches(arguments)


@gpu
@pytest.mark.parametrize("keys", [4300, 12001, 131072])
def test_one_long_decode_merges_many_splits(device, keys):
    arguments = arguments_for(([1], [keys]), device, heads=(8, 1))
    check(arguments | {"softmax_scale": 0.4, "sinks": torch.randn(8, device=device)})


@gpu
@pytest.mark.parametrize("dtypes", DTYPES)
@pytest.mark.parametrize("fp8_config", [False, True])
def test_peaked_logits_redo_many_tiles(device, monkeypatch, dtypes, fp8_config):
    monkeypatch.setattr(launch, "choose_heads_per_program", lambda *_: 2)
    arguments = arguments_for(([1501], [4000]), device, heads=(32, 2), **DTYPES[dtypes])
    check(arguments | {"softmax_scale": 0.4 if dtypes == "fp8" else 2.0}, fp8_config=fp8_config)


@gpu
@pytest.mark.parametrize("softcap", [0, 30])
def test_offsets_past_two_to_the_31(device, softcap):
    arguments = arguments_for(([1, 7], [40, 20]), device, dtype=FP8)
    for name in ("q", "k", "v"):
        tensor = arguments[name]
        spread = torch.empty_strided(
            tensor.shape, (2**32 // len(tensor) // 16 * 16, *tensor.stride()[1:]), dtype=FP8, device=device
        )
        arguments[name] = spread.copy_(tensor)
    check(arguments | {"softcap": softcap})


def launch_attention():
    unified_attention(**attention_arguments([300, 1], [300, 9000], "meta", dtype=FP8))
    unified_attention(**attention_arguments([1, 1], [300, 9000], "meta") | {"softcap": 30})
    yield
    for lengths in (([1], [1]), ([8192], [8192]), ([5] * 16, [61440] * 16), ([1] * 129, [700] * 129)):
        unified_attention(**attention_arguments(*lengths, "meta", dtype=FP8))


def test_compiles_for_hopper_with_few_spills():
    spills = compile_for("sm_90", launch_attention)
    assert spills.keys() == {"paged_attention", "paged_attention_prefill", "paged_attention_decode", "attention_merge"}
    assert max(spills.values()) <= 128, spills


def test_the_published_tiles_compile_for_gfx950():
    assert compile_for("gfx950", launch_attention).keys() == {"paged_attention", "attention_merge"}
