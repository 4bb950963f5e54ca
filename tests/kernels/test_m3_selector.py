import pytest
import torch
from kernel_checks import captured, ints

from profile_run.kernels.m3 import select_blocks, selector
from profile_run.kernels.m3.reference import select_blocks_reference

SPECIAL_BITS = [0x7FC00000, 0x7FFFFFFF, -1, -0x400000, 0x7F800000, -0x800000, 0, -(2**31)]  # ±NaN, ±inf, ±0


@pytest.fixture(params=["specialised", "thread-per-row", "shared-rows"])
def check(request, monkeypatch):
    """Compare one of the three schedules with the reference."""
    if request.param != "shared-rows":
        monkeypatch.setattr(selector, "_FEW_ROWS", 0)
        monkeypatch.setattr(selector, "_FULL_CARD_THREADS", 0)

    def check(scores, n_valid, **forcing):
        actual = select_blocks(scores, n_valid, specialised=request.param == "specialised", **forcing)
        assert torch.equal(actual, select_blocks_reference(scores, n_valid, **forcing))
        return actual

    return check


@pytest.mark.parametrize("blocks", [1, 16, 17, 32, 33, 64, 65, 128, 129, 300])
def test_random_scores_and_counts(device, check, blocks):
    n_valid = torch.randint(-2, blocks + 3, (7,), dtype=torch.int32, device=device)
    n_valid[0] = blocks
    check(torch.randn(2, blocks, 7, device=device), n_valid)


@pytest.mark.parametrize("blocks", [96, 130])
def test_forcing_is_only_a_score(device, check, blocks):
    ids = check(torch.zeros(1, blocks, 1, device=device), ints([blocks], device), init_blocks=8, local_blocks=12)
    assert ids.flatten().tolist() == [*range(8), *range(blocks - 12, blocks - 4)]


@pytest.mark.parametrize(("init", "local"), [(0, 0), (2, 3), (16, 1), (20, 0), (0, 20), (2**31 - 1, 2**31 - 1)])
def test_forced_blocks_survive_minus_infinity(device, check, init, local):
    scores = torch.randn(1, 24, 8, device=device)
    scores[:, ::3] = -torch.inf
    check(scores, ints([0, 1, 7, 16, 20, 25, -(2**31), 2**31 - 1], device), init_blocks=init, local_blocks=local)


@pytest.mark.parametrize("seed", range(6))
def test_property_few_distinct_values(device, check, seed):
    """Rows drawn from a handful of values, so that ties, NaNs and infinities sit at the sixteenth place."""
    torch.manual_seed(seed)
    blocks = (20, 50, 64, 100, 128, 200)[seed]
    values = torch.cat([ints(SPECIAL_BITS, "cpu").view(torch.float32), torch.tensor([1e29, 1e30, 1.5, -1.5])])
    weights = torch.rand(10, len(values)) ** 8
    scores = values[torch.multinomial(weights, blocks, replacement=True)].T[None].contiguous().to(device)
    n_valid = torch.randint(blocks // 2, blocks + 2, (10,), dtype=torch.int32, device=device)
    check(scores, n_valid, init_blocks=seed % 2, local_blocks=seed % 3)


def test_nan_beats_infinity_and_minus_infinity_is_dropped(device, check):
    scores = torch.full((1, 40, 2), torch.inf, device=device)
    scores[0, 24:, 0] = torch.nan
    scores[0, 3:, 1] = -torch.inf
    ids = check(scores, ints([40, 40], device))
    assert ids[0, 0].tolist() == [0, *range(24, 39)]
    assert ids[1, 0].tolist() == [0, 1, 2, 39, *[-1] * 12]


def test_neighbouring_floats_are_told_apart(device, check):
    scores = (torch.randperm(120, dtype=torch.int32, device=device) + 0x3F800000).view(torch.float32)
    check(scores[None, :, None], ints([120], device))


@pytest.mark.parametrize("view", ["sliced", "blocks-fastest", "broadcast"])
def test_any_strides(device, check, view):
    scores = {
        "sliced": torch.randn(4, 90, 15, device=device)[::2, 1::2, ::3],
        "blocks-fastest": torch.randn(2, 5, 45, device=device).transpose(1, 2),
        "broadcast": torch.randn(1, 45, 1, device=device).expand(2, 45, 5),
    }[view]
    check(scores, ints([45, 3, 17, 30, 44], device))


@pytest.mark.parametrize(("head_major", "strides"), [(False, (64, 16, 1)), (True, (16, 16 * 35, 1))])
def test_output_layout(device, head_major, strides):
    scores, n_valid = torch.randn(4, 20, 35, device=device), torch.full((35,), 20, dtype=torch.int32, device=device)
    ids = select_blocks(scores, n_valid, head_major=head_major)
    assert ids.stride() == strides
    assert torch.equal(ids, select_blocks_reference(scores, n_valid))


def test_empty_input(device):
    assert select_blocks(torch.empty(4, 8, 0, device=device), ints([], device)).shape == (0, 4, 16)
    assert select_blocks(torch.empty(1, 0, 1, device=device), ints([5], device)).flatten().tolist() == [-1] * 16


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s, n: {"scores": s[0]}, r"expected shape \[heads, blocks, queries\], got \[8, 3\]"),
        (lambda s, n: {"scores": s.half()}, "expected dtype torch.float32, got torch.float16"),
        (lambda s, n: {"scores": s[:, :1].expand(2, 65536, 3)}, "expected 0 to 65535, got 65536"),
        (lambda s, n: {"scores": s.to("meta")}, "expected a tensor on a GPU, got one on meta"),
        (lambda s, n: {"n_valid": n[:2]}, r"expected shape \[3\], got \[2\]"),
        (lambda s, n: {"n_valid": n.long()}, "expected dtype torch.int32, got torch.int64"),
        (lambda s, n: {"n_valid": n.to("meta")}, "expected device .*, got meta"),
        (lambda s, n: {"n_valid": n.repeat(2)[::2]}, r"expected stride 1 on axis 0, got strides \(2,\)"),
        (lambda s, n: {"topk": 8}, "expected 16, got 8"),
        (lambda s, n: {"init_blocks": -1}, "init_blocks: expected 0 to"),
        (lambda s, n: {"local_blocks": -1}, "local_blocks: expected 0 to"),
    ],
)
def test_bad_arguments(device, change, message):
    scores, n_valid = torch.randn(2, 8, 3, device=device), ints([1, 2, 3], device)
    with pytest.raises(ValueError, match=message):
        select_blocks(**{"scores": scores, "n_valid": n_valid} | change(scores, n_valid))


@pytest.mark.gpu
@pytest.mark.parametrize(("blocks", "queries"), [(64, 8175), (128, 16384), (256, 32768), (8192, 64), (65535, 3)])
@pytest.mark.parametrize("specialised", [False, True])
def test_real_shapes_in_a_graph(device, blocks, queries, specialised):
    scores = torch.randn(4, blocks, queries, device=device)
    n_valid = torch.ones(queries, dtype=torch.int32, device=device)
    graph, ids = captured(lambda: select_blocks(scores, n_valid, head_major=True, specialised=specialised))
    scores.copy_(torch.randn_like(scores).bfloat16())  # rounded, so that there are ties
    n_valid.copy_(torch.linspace(1, blocks, queries))
    graph.replay()
    assert torch.equal(ids, select_blocks_reference(scores, n_valid))


@pytest.mark.gpu
def test_offsets_past_two_to_the_31(device, check):
    pool = torch.empty(40, 2**26, device=device)
    scores = pool[None, :, :5].normal_()
    check(scores, ints([40] * 5, device))
