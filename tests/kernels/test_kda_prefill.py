import random

import pytest
import torch
from kda_checks import PREFILL_ERROR, STEP_ERROR, assert_close
from kernel_checks import BF16, captured, ints

from profile_run.kernels.kda import chunked_recurrence, make_batch, output_norm_, prefill, short_conv
from profile_run.kernels.kda.reference import (
    conv_reference,
    log_decay_reference,
    output_norm_reference,
    recurrence_reference,
)
from profile_run.kernels.kda.segments import Cuts, choose_cuts
from profile_run.profiler.workloads.k3_inputs import normal, random_mixer, random_pools, random_projected

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy sees the overflow above the diagonal
GATES = pytest.mark.parametrize("lower_bound", [-5.0, None])


def problem(device, lengths, lower_bound=-5.0, heads=2, dim=128, slots=None, has_state=None):
    """The arguments of `chunked_recurrence` by name."""
    q, k, v, f, _, beta = random_projected(sum(lengths), heads, dim, device)
    batch = make_batch(lengths, slots or range(len(lengths)), has_state or [True] * len(lengths), device)
    return {
        **{"q": q, "k": k, "v": v, "f": f, "beta": beta},
        "decay": random_mixer(heads, dim, lower_bound, device)[1],
        "recurrent": random_pools(len(lengths) + 1, heads, dim, device).recurrent,
        "requests": batch.prefill,
        "cu_seqlens": batch.cu_seqlens,
    }


def check(arguments, run=None, bound=PREFILL_ERROR):
    states = arguments["recurrent"].clone()
    expected = recurrence_reference(**arguments | {"recurrent": states})
    assert_close(run() if run else chunked_recurrence(**arguments), expected, bound)
    for ours, theirs in zip(arguments["recurrent"], states, strict=True):
        assert_close(ours, theirs, bound)


@GATES
@pytest.mark.parametrize(
    "lengths", [[96], [1], [33, 0, 31, 70], [6, 12, 20, 25]], ids=["whole-chunks", "one", "partial-and-empty", "tiny"]
)
def test_matches_the_recurrence(device, lengths, lower_bound):
    check(problem(device, lengths, lower_bound))


@pytest.mark.parametrize("seed", range(5))
def test_property_ragged_batches_on_permuted_slots(device, seed):
    rng = random.Random(seed)
    lengths = [rng.choice([0, 1, 2, 31, 32, 33, 65]) for _ in range(rng.randint(1, 4))] + [5]
    slots, flags = rng.sample(range(-1, len(lengths) + 1), len(lengths)), [rng.random() < 0.5 for _ in lengths]
    check(problem(device, lengths, rng.choice([-5.0, None]), 2, rng.choice([64, 128]), slots, flags))


@pytest.mark.parametrize(("lower_bound", "logit"), [(-5.0, 30), (-20.0, 30), (None, 30), (None, 3e4)])
def test_steep_decay_does_not_overflow(device, lower_bound, logit):
    arguments = problem(device, [70], lower_bound)
    arguments["f"][:, ::2] = logit
    arguments["f"][10:20] = -30  # tokens that still see each other, after a steep stretch
    check(arguments)


@GATES
def test_weak_decay_carries_a_unit_state(device, lower_bound):
    arguments = problem(device, [130], lower_bound)
    arguments["decay"].dt_bias.fill_(-9)
    arguments["v"].mul_(0.01)
    check(arguments)


@pytest.mark.parametrize(
    ("lengths", "slots"), [([100], [0]), ([5, 70, 0, 32, 33], [4, -1, 2, 0, 1])], ids=["one-request", "ragged"]
)
def test_segments_carry_a_lasting_state(device, monkeypatch, lengths, slots):
    monkeypatch.setattr(prefill, "choose_cuts", lambda num_tokens, *_: Cuts(32, (num_tokens - 1) // 32))
    arguments = problem(device, lengths, heads=1, slots=slots)
    arguments["decay"].dt_bias.fill_(-9)
    check(arguments)


def test_cuts_fill_the_card_and_cover_the_batch():
    assert [choose_cuts(8192, heads, 132) for heads in (12, 48, 96)] == [(1376, 5), (5504, 1), (7136, 1)]
    assert [choose_cuts(tokens, 12, 132) for tokens in (0, 100, 333)] == [(32, 0), (128, 0), (96, 3)]


def test_property_no_segment_is_empty():
    rng = random.Random(0)
    for _ in range(500):
        tokens = rng.randint(1, 2 ** rng.randint(1, 18))
        length, cuts = choose_cuts(tokens, rng.randint(1, 200), rng.choice([2, 78, 132, 256]))
        assert length % 32 == 0 and cuts < 16 and cuts * length < tokens <= (cuts + 1) * length


def test_identical_keys_without_decay(device):
    """The powers of L reach thousands here, which ruins an inverse by series."""
    arguments = problem(device, [64])
    arguments["k"][:] = arguments["k"][0].clone()
    arguments["beta"].fill_(4.6)
    arguments["f"].fill_(-30)
    check(arguments, bound=2 * PREFILL_ERROR)


def test_zero_rows_and_saturated_beta(device):
    arguments = problem(device, [40])
    arguments["q"][3:9], arguments["k"][7:12] = 0, 0
    arguments["beta"][::2], arguments["beta"][1::2] = 20, -20
    check(arguments)


def test_nan_stays_in_its_request_and_out_of_the_scratch(device):
    """A partial chunk ends where the next request begins, and scratch is reused from a call full of NaN."""
    arguments = problem(device, [33, 40], has_state=[False, True])
    expected = recurrence_reference(**arguments | {"recurrent": (states := arguments["recurrent"].clone())})
    chunked_recurrence(**arguments | {name: arguments[name] * torch.nan for name in ("k", "recurrent")})
    for name in ("q", "k", "v", "f", "beta"):
        arguments[name][33:] = torch.nan
    arguments["recurrent"][0] = torch.nan
    assert_close(chunked_recurrence(**arguments)[:33], expected[:33], PREFILL_ERROR)
    assert_close(arguments["recurrent"][0], states[0], PREFILL_ERROR)


def test_lengths_are_read_on_every_call(device):
    """Nothing may be cached by a tensor's identity, whether it is reused or freed and made again."""
    arguments = problem(device, [35, 15])
    check(arguments)
    check(arguments)
    arguments["cu_seqlens"][1] = 3
    check(arguments)
    del arguments["cu_seqlens"]
    check(arguments | {"cu_seqlens": ints([0, 49, 50], device)})


def test_rows_that_are_not_aligned(device):
    arguments = problem(device, [40])
    check(arguments | {"v": normal(40, 259, device=device)[:, 3:]})


def test_matches_the_naive_recurrence_of_fla(device):
    naive = pytest.importorskip("fla.ops.kda.naive")
    arguments = problem(device, [50])
    q, k, v = (arguments[name].float().reshape(1, 50, 2, 128) for name in "qkv")
    q, k = (torch.nn.functional.normalize(x, dim=-1) for x in (q, k))
    gates = log_decay_reference(arguments["f"], arguments["decay"])[None], arguments["beta"].float().sigmoid()[None]
    initial = arguments["recurrent"][:1].mT.clone()
    out, state = naive.naive_recurrent_kda(q, k, v, *gates, initial_state=initial, output_final_state=True)
    assert_close(chunked_recurrence(**arguments), out[0].flatten(1), PREFILL_ERROR)
    assert_close(arguments["recurrent"][:1], state.mT, PREFILL_ERROR)


def test_conv_shifts_short_windows_and_leaves_other_slots(device):
    batch = make_batch([19, 2, 0, 1, 8], [4, 0, 2, 5, -1], [True, True, False, False, True], device)
    arguments = *random_projected(30, 2, 128, device)[:3], random_mixer(2, 128, None, device)[0]
    pool = random_pools(6, 2, 128, device).conv
    expected = conv_reference(*arguments, expected_pool := pool.clone(), *batch[:2])
    assert_close(torch.cat(short_conv(*arguments, pool, *batch[:2])), torch.cat(expected), STEP_ERROR)
    assert torch.equal(pool, expected_pool)


def test_output_norm(device):
    o, gate = normal(11, 256, device=device), random_projected(11, 2, 128, device).gate
    norm = random_mixer(2, 128, None, device)[2]
    expected = output_norm_reference(o, gate, norm)
    output_norm_(o, gate, norm)
    assert_close(o, expected, STEP_ERROR)


def test_bad_arguments(device):
    arguments = problem(device, [5])
    for change, message in [
        ({"k": arguments["k"][:4]}, r"k: expected shape \[5, 256\], got \[4, 256\]"),
        ({"recurrent": arguments["recurrent"].to(BF16)}, r"expected dtype torch\.float32, got torch\.bfloat16"),
        ({"recurrent": arguments["recurrent"].mT}, "recurrent pool: expected stride 1"),
        ({"cu_seqlens": ints([0, 2, 5], device)}, r"cu_seqlens: expected shape \[2\], got \[3\]"),
        ({"decay": arguments["decay"]._replace(lower_bound=5.0)}, "expected a negative number or None, got 5"),
    ]:
        with pytest.raises(ValueError, match=message):
            chunked_recurrence(**arguments | change)
    with pytest.raises(ValueError, match=r"a slot of its own for each request, got \[1, 1\]"):
        make_batch([3], [1, 1], [True, True], device)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("heads", "lengths", "other", "lower_bound"),
    [
        (96, [100, 257, 64], [1, 300, 120], -5.0),
        (48, [500, 524], [1, 1023], -5.0),
        (12, [1186, 30], [30, 1186], -5.0),
        (4, [300, 333], [633, 0], None),
    ],
)
def test_real_shapes_replay_with_other_lengths(device, heads, lengths, other, lower_bound):
    arguments = problem(device, lengths, lower_bound, heads)
    graph, out = captured(lambda: chunked_recurrence(**arguments))
    arguments["cu_seqlens"].copy_(ints([0, *other], device).cumsum(0))
    out.fill_(torch.nan)
    check(arguments, lambda: (graph.replay(), out)[1])


@pytest.mark.gpu
def test_offsets_past_two_to_the_31(device):
    arguments = problem(device, [70], slots=[1])
    rows = torch.empty(70, 2**25, dtype=BF16, device=device)
    for place, name in enumerate("qkvf"):
        arguments[name] = rows[:, 256 * place : 256 * place + 256].copy_(arguments[name])
    far = torch.empty(2**16 + 1, 2, 128, 128, device=device)[:: 2**16]
    check(arguments | {"recurrent": far.copy_(arguments["recurrent"])})
