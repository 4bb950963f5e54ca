from dataclasses import replace

import pytest
import torch
from kda_checks import PREFILL_ERROR, assert_close, assert_same_pools, cloned
from kernel_checks import ints
from torch.utils._python_dispatch import TorchDispatchMode

from profile_run.kernels.kda import KdaConfig, KdaLayer, make_batch
from profile_run.kernels.kda.layer import FUSED_PREFILL_VARIABLE
from profile_run.kernels.kda.reference import mixer_reference
from profile_run.profiler.workloads.k3_inputs import normal, random_pools

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
K3 = KdaConfig(256, 2, full_rank_gate=True, lower_bound=-5.0)
BOTH = pytest.mark.parametrize("config", [K3, KdaConfig(256, 2)], ids=["k3", "kimi-linear"])
LAYER_ERROR = 2 * PREFILL_ERROR


def make_layer(config, device):
    with torch.device(device):
        return KdaLayer(config)


def layer_reference(layer, x, pools, lengths, slots):
    batch = make_batch(lengths, slots, [True] * len(slots), x.device)
    mixed = mixer_reference(layer.projections(x, fused=False), *layer.mixer, pools, batch.prefill, batch.cu_seqlens)
    return mixed @ layer.o_proj.weight.float().T


class Gemms(TorchDispatchMode):
    """The output widths of the matrix products that ran."""

    def __init__(self):
        super().__init__()
        self.widths = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function is torch.ops.aten.mm.default:
            self.widths.append(result.shape[1])
        return result


@BOTH
def test_mixed_batch_then_prefill_on_accepted_drafts(device, config):
    layer, pools = make_layer(config, device), random_pools(3, 2, 128, device, max_drafts=2)
    layer.finalize()
    expected, x = cloned(pools), normal(41, 256, device=device)
    out = layer(x, pools, make_batch([35], [1, 2, 0], [True] * 3, device))
    kept = out.clone()
    assert_close(out, layer_reference(layer, x, cloned(expected), [35, 3, 3], [1, 2, 0]), LAYER_ERROR)

    pools.accept(ints([2, 0], device), ints([2, 1], device))
    layer_reference(layer, x[:40], expected, [35, 3, 2], [1, 2, 0])
    later = layer(x[:6], pools, make_batch([1, 5], [2, 0], [True] * 2, device))
    assert_close(later, layer_reference(layer, x[:6], expected, [1, 5], [2, 0]), LAYER_ERROR)
    assert_close(pools.recurrent, expected.recurrent, LAYER_ERROR)
    assert torch.equal(out, kept)


@BOTH
def test_each_level_of_prefill_projection_equals_the_separate_path(device, config, monkeypatch):
    layer, start = make_layer(config, device), random_pools(1, 2, 128, device)
    x, batch = normal(12, 256, device=device), make_batch([12], [0], [True], device)

    def run(**switch):
        with Gemms() as gemms:
            out = layer(x, pools := cloned(start), batch, **switch)
        return out, pools, gemms.widths[: -2 if config.full_rank_gate else -3]

    def check(widths, **switch):
        out, pools, ran = run(**switch)
        assert ran == widths
        assert_close(out, expected, PREFILL_ERROR)
        assert_close(pools.conv, expected_pools.conv, PREFILL_ERROR)
        assert_close(pools.recurrent, expected_pools.recurrent, PREFILL_ERROR)

    monkeypatch.delenv(FUSED_PREFILL_VARIABLE, raising=False)
    wide, narrow = (1024, 144) if config.full_rank_gate else (768, 272)
    expected, expected_pools, separate = run(fused_prefill=True)  # there is no stack yet
    assert len(separate) == 6
    layer.finalize()
    check(separate)
    check([wide + narrow], fused_prefill=True)
    layer.projections.pack()
    check([wide, narrow])
    monkeypatch.setenv(FUSED_PREFILL_VARIABLE, "1")
    check([wide + narrow])
    check([wide, narrow], fused_prefill=False)


def test_verify_takes_the_stack_by_default_and_memory_does_not_grow(device):
    layer, pools = make_layer(K3, device), random_pools(1, 2, 128, device, max_drafts=2)
    before = sum(tensor.nbytes for tensor in layer.parameters())
    layer.finalize()
    storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in layer.parameters()}
    assert layer.projections.stack.data_ptr() in storages
    assert sum(storages.values()) == before + 14 * 256 * 2  # the padding
    x, batch = normal(3, 256, device=device), make_batch([], [0], [True], device)
    with Gemms() as fused:
        out = layer(x, cloned(pools), batch)
    with Gemms() as separate:
        assert_close(out, layer(x, pools, batch, fused_verify=False), PREFILL_ERROR)
    assert (len(fused.widths), len(separate.widths)) == (3, 8)


def test_a_stale_stack_and_ragged_rows_are_refused(device):
    layer, pools = make_layer(K3, device), random_pools(3, 2, 128, device, max_drafts=2)
    layer.finalize()
    x, untouched = normal(7, 256, device=device), cloned(pools)
    with pytest.raises(ValueError, match="each of 2 requests, got 3 rows"):
        layer(x, pools, make_batch([4], [0, 1, 2], [True] * 3, device))
    assert_same_pools(pools, untouched, 0)
    assert layer(x[:0], pools, make_batch([], [], [], device)).shape == (0, 256)
    layer.projections.k_proj.weight.data = normal(256, 256, device=device)
    with pytest.raises(ValueError, match="k_proj was moved or replaced"):
        layer(x[:1], pools, make_batch([], [0], [True], device))


@BOTH
def test_every_parameter_is_initialised(config):
    torch.use_deterministic_algorithms(True)  # which fills every new tensor with NaN
    try:
        layer = KdaLayer(config)
    finally:
        torch.use_deterministic_algorithms(False)
    assert [name for name, tensor in layer.named_parameters() if not tensor.isfinite().all()] == []


@pytest.mark.gpu
@BOTH
def test_real_shapes_on_a_delayed_stream_keep_no_scratch(device, config):
    layer = make_layer(replace(config, hidden_size=7168, num_heads=12), device)
    layer.finalize()
    pools, batch = random_pools(3, 12, 128, device), make_batch([300, 77], [2, 0, 1], [True] * 3, device)
    source, x = normal(378, 7168, device=device), normal(378, 7168, device=device)
    expected = layer_reference(layer, source, cloned(pools), [300, 77, 1], [2, 0, 1])
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        layer(x, cloned(pools), batch)
        held = torch.cuda.memory_allocated()
        torch.cuda._sleep(10**8)
        x.copy_(layer(x.copy_(source), pools, batch))
    stream.synchronize()
    assert torch.cuda.memory_allocated() == held
    assert_close(x, expected, LAYER_ERROR)
