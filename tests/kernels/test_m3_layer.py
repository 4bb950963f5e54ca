import pytest
import torch
from kernel_checks import BF16, FP8, captured, relative_error

from profile_run.kernels.m3 import Caches, M3Config, M3SparseAttention, make_batch, rope_table
from profile_run.kernels.m3.reference import produce_reference
from profile_run.kernels.mxfp8 import quantise_mxfp8, widen_mxfp8
from profile_run.profiler.workloads.m3_inputs import shuffled_batch

SMALL = {"hidden_size": 128, "total_heads": 4, "total_kv_heads": 2}
LENGTH = 2600  # 21 blocks, so that five are left out


@pytest.fixture(scope="module")
def oracle():
    """A transformers layer's weights, an input, and its float32 output."""
    from transformers.models.minimax_m3_vl import configuration_minimax_m3_vl, modeling_minimax_m3_vl

    torch.manual_seed(0)
    config = configuration_minimax_m3_vl.MiniMaxM3VLTextConfig(
        vocab_size=8,
        bos_token_id=None,
        eos_token_id=None,
        hidden_size=128,
        intermediate_size=8,
        num_local_experts=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        index_n_heads=2,
        num_hidden_layers=1,
        layer_types=["minimax_m3_sparse"],
        rope_parameters={"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5},
        attn_implementation="eager",
    )
    model = modeling_minimax_m3_vl.MiniMaxM3VLTextModel(config).requires_grad_(False)
    layer, outputs = model.layers[0].self_attn, []
    for weight in layer.parameters():
        weight.copy_(torch.randn_like(weight).mul(0.1).bfloat16())
    hidden = torch.randn(1, LENGTH, 128).bfloat16().float()
    # The model calls the layer, whose own arguments differ between releases.
    model.layers[0].input_layernorm = torch.nn.Identity()
    layer.register_forward_hook(lambda _layer, _inputs, output: outputs.append(output[0][0]))
    model(inputs_embeds=hidden)
    return layer.state_dict(), hidden[0], outputs[0]


def run_steps(state, hidden, steps, device, dtype, cache_dtype, **sharding):
    """The output for the last `sum(steps)` tokens. The reference producer writes the keys before those."""
    layer = M3SparseAttention(M3Config(**SMALL, **sharding), dtype=dtype, device=device)
    layer.load_weights(state)
    hidden, cos_sin = hidden.to(device, dtype), rope_table(LENGTH, 5e6, device)
    table = torch.randperm(21, dtype=torch.int32, device=device)[None]
    caches = layer.allocate_caches(21, cache_dtype)
    for cache in caches:
        cache.fill_(torch.nan)
    done = LENGTH - sum(steps)
    if done:
        earlier = make_batch([done], [done], table)
        norms = (layer.q_norm, layer.k_norm), (layer.index_q_norm, layer.index_k_norm)
        packed = hidden[:done] @ layer.packed_weight.T
        produce_reference(packed, *norms, *caches, cos_sin, earlier.positions, earlier.slots)
    outputs = []
    for tokens in steps:
        outputs.append(
            layer(hidden[done : done + tokens], caches, make_batch([tokens], [done + tokens], table), cos_sin)
        )
        done += tokens
    return torch.cat(outputs).cpu()


# The narrow paths are bounded mostly by near-equal scores that swap a block, each a sixteenth of a row's keys.
@pytest.mark.parametrize(
    ("dtype", "cache_dtype", "tolerance"), [(torch.float32, torch.float32, 1e-5), (BF16, BF16, 0.05), (BF16, FP8, 0.15)]
)
def test_prefill_drafts_and_decode_match_transformers(device, oracle, dtype, cache_dtype, tolerance):
    state, hidden, expected = oracle
    steps = [LENGTH - 3, 2, 1] if device == "cuda" else [45, 2, 1]
    actual = run_steps(state, hidden, steps, device, dtype, cache_dtype)
    assert relative_error(actual[-500:], expected[-len(actual[-500:]) :]) < tolerance


@pytest.mark.parametrize("tp_size", [2, 4])
def test_the_ranks_add_up_to_the_whole_layer(device, oracle, tp_size):
    state, hidden, expected = oracle
    sharding = [{"tp_size": tp_size, "tp_rank": rank} for rank in range(tp_size)]
    terms = [run_steps(state, hidden, [2], device, torch.float32, torch.float32, **each) for each in sharding]
    assert relative_error(sum(terms), expected[-2:]) < 1e-5


@pytest.mark.parametrize(("tp_size", "width"), [(1, 9856), (2, 4992), (4, 2560), (8, 1536)])
def test_packed_widths(tp_size, width):
    assert M3Config(tp_size=tp_size).packed_width == width


def test_mxfp8_scales_and_exact_widening():
    weight = torch.randn(4, 64) * torch.tensor([0, 1e-20, 1, 1e20])[:, None]
    weight[2, :32] = torch.linspace(-448, 448, 32)
    values, scales = quantise_mxfp8(weight)
    assert (scales[0].tolist(), int(scales[2, 0])) == ([0, 0], 127)
    exact = values.double() * 2.0 ** (scales.double() - 127).repeat_interleave(32, 1)
    assert torch.equal(widen_mxfp8(values, scales).double(), exact)
    assert max(map(relative_error, exact[1:], weight[1:])) < 0.04


def test_loads_mxfp8_and_refuses_a_bad_checkpoint_whole(oracle):
    layer, state = M3SparseAttention(M3Config(**SMALL)), dict(oracle[0])
    values, scales = quantise_mxfp8(state["k_proj.weight"])
    before = layer.packed_weight.clone()
    with pytest.raises(ValueError, match=r"k_proj.weight: expected dtype .*, got torch\.float8_e4m3fn"):
        layer.load_weights(state | {"k_proj.weight": values})
    with pytest.raises(ValueError, match=r"indexer\.k_norm\.weight: expected in the checkpoint"):
        layer.load_weights({name: weight for name, weight in state.items() if name != "indexer.k_norm.weight"})
    assert torch.equal(layer.packed_weight, before)
    layer.load_weights(state | {"k_proj.weight": values, "k_proj.weight_scale_inv": scales})
    assert torch.equal(layer.packed_weight[512:768], widen_mxfp8(values, scales))
    with pytest.raises(ValueError, match="do not split 3 ways"):
        M3Config(tp_size=3)


@pytest.mark.parametrize(
    ("switch", "query_lens", "seq_lens"),
    [("packed_producer", [9], [9]), ("producer_all_batches", [4, 1], [4, 9]), ("producer_all_batches", [1], [9])],
)
def test_each_producer_switch_changes_its_own_batches(device, switch, query_lens, seq_lens):
    layer, batch = M3SparseAttention(M3Config(**SMALL), device=device), shuffled_batch(query_lens, seq_lens, device)
    caches = [cache.fill_(0) for cache in layer.allocate_caches(batch.total_blocks)]
    hidden = torch.randn(sum(query_lens), 128, dtype=BF16, device=device)

    def run(**switches):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            output = layer(hidden, Caches(*caches), batch, rope_table(9, 5e6, device), **switches)
        return output, {event.name for event in profile.events()}

    other = ({"packed_producer", "producer_all_batches"} - {switch}).pop()
    (fused, fused_stages), (separate, separate_stages) = run(**{other: False}), run(**{switch: False})
    assert relative_error(fused, separate) < 0.01
    assert {"layer_0", "qkv_proj", "producer", "selector", "sparse_attention", "o_proj"} <= fused_stages
    assert {"main_producer", "index_producer"} <= separate_stages - fused_stages


@pytest.mark.gpu
def test_decode_graph_replays_with_other_requests(device):
    layer, cos_sin = M3SparseAttention(M3Config(), device=device), rope_table(8192, 5e6, device)
    batch = shuffled_batch([1] * 4, [8192] * 4, device)
    caches = Caches(*(c.copy_(torch.randn(c.shape, device=device)) for c in layer.allocate_caches(batch.total_blocks)))
    hidden = torch.randn(4, 6144, dtype=BF16, device=device)
    graph, output = captured(lambda: layer(hidden, caches, batch, cos_sin))
    fresh = make_batch([1] * 4, [2, 129, 2500, 8000], batch.block_table.flip(0))
    for name, value in vars(fresh).items():
        if torch.is_tensor(value):
            getattr(batch, name).copy_(value)
    hidden.normal_()
    graph.replay()
    assert torch.equal(output, layer(hidden, caches, fresh, cos_sin))
