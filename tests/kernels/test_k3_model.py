import json
import re
import sys
from collections import Counter
from dataclasses import FrozenInstanceError, replace
from functools import partial
from pathlib import Path

import pytest
import torch
from k3_checkpoints import CONFIG, logits_reference, small_tensors, write_checkpoint
from kda_checks import assert_close
from kernel_checks import captured, ints
from safetensors.torch import load_file, save_file

from profile_run.analysis import InputError
from profile_run.kernels.k3 import (
    KIMI_K3,
    KIMI_LINEAR,
    CheckpointError,
    Fp8Linear,
    Fusions,
    KimiConfig,
    KimiModel,
    Rank,
    attention_residual,
    checkpoint,
    load_model,
    make_kimi_batch,
    routed_experts,
)
from profile_run.kernels.k3.checkpoint_keys import trunk_views
from profile_run.profiler.catalog import FUSIONS, WORKLOADS
from profile_run.profiler.engine import Engine
from profile_run.profiler.parity import check_parity
from profile_run.profiler.serving import Pattern, serve
from profile_run.profiler.workloads import Request, k3
from profile_run.profiler.workloads.k3_inputs import normal

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
MODEL_ERROR = 0.06  # each layer with random weights enlarges the BF16 roundings before it
TOKENS = [5, 60, 17, 3, 41, 8, 29, 12, 50]
EXPERT = "model.layers.1.block_sparse_moe.experts.3.w2"


@pytest.fixture(scope="module")
def tensors():
    torch.manual_seed(0)
    return small_tensors()


@pytest.fixture(scope="module")
def folder(tensors, tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("k3"), tensors)


def feed(model, caches, tokens, context, *, prefill, fusions=None):
    """Logits for the next tokens of the request in slot 1."""
    device = model.norm.weight.device
    batch = make_kimi_batch([len(tokens)] * prefill, [1], [context], device, rows=len(tokens))
    return model.lm_head(model(ints(tokens, device), caches, batch, fusions or Fusions())).cpu(), batch


def test_prefill_verify_and_decode_follow_the_equations(device, tensors, folder):
    model, expected = load_model(folder, device), logits_reference(tensors, TOKENS)
    caches = model.allocate_caches(2, 12, max_drafts=2)
    caches[1].fill_(torch.nan)  # what an earlier request left
    assert_close(feed(model, caches, TOKENS[:4], 0, prefill=True)[0], expected[:4], MODEL_ERROR)
    logits, batch = feed(model, caches, [*TOKENS[4:6], 0], 4, prefill=False)
    assert_close(logits[:2], expected[4:6], MODEL_ERROR)
    model.accept(caches, batch, ints([1], device))
    assert_close(feed(model, caches, TOKENS[6:7], 6, prefill=False)[0], expected[6:7], MODEL_ERROR)
    assert_close(feed(model, caches, TOKENS[7:], 7, prefill=True)[0], expected[7:], MODEL_ERROR)
    with pytest.raises(ValueError, match="longest request: expected 0 to 12, got 13"):
        feed(model, caches, [1], 12, prefill=False)


def test_mla_generates_what_it_prefills(device, folder):
    mla, x = load_model(folder, device, layers=2).layers[1].self_attn, normal(14, 256, device=device)
    cache = mla.allocate_cache(3, 9)
    expected = mla(x, cache, make_kimi_batch([9, 5], [2, 0], [0, 0], device))[[6, 7, 8, 11, 12, 13]]
    out = mla(x[[6, 7, 8, 11, 12, 13]], cache, make_kimi_batch([], [2, 0], [6, 2], device, rows=3))
    assert_close(out, expected, 0.01)


def test_the_same_tokens_with_the_fusions_on_and_off(device, folder):
    model = load_model(folder, device)

    def generate(fusions):
        caches, tokens, context = model.allocate_caches(2, 8), TOKENS[:2], 0
        for _ in range(3):
            logits, _ = feed(model, caches, tokens[context:], context, prefill=not context, fusions=fusions)
            tokens, context = [*tokens, int(logits[-1].argmax())], len(tokens)
        return tokens

    assert generate(Fusions(*[True] * 4)) == generate(Fusions(*[False] * 4))


def test_kimi_linear_matches_transformers(device, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "fla", None)  # so that the oracle is transformers' own PyTorch code, on the CPU
    transformers = pytest.importorskip("transformers")
    sizes = {name: CONFIG[name] for name in ("hidden_size", "vocab_size", "intermediate_size", "num_attention_heads")}
    sizes |= {"num_hidden_layers": 2, "moe_intermediate_size": 128, "kv_lora_rank": 64, "num_key_value_heads": 2}
    config = transformers.KimiLinearConfig(
        **sizes,
        **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"]),
        num_local_experts=2,
        num_experts_per_tok=2,
        linear_num_heads=2,
        layer_types=["linear_attention", "full_attention"],
        initializer_range=0.06,
    )
    theirs = transformers.KimiLinearForCausalLM(config).bfloat16()
    theirs.save_pretrained(tmp_path / "saved")
    # It saves the dense layer's MLP under the MoE's name, which the released checkpoints do not.
    saved = load_file(tmp_path / "saved" / "model.safetensors")
    save_file({key.replace("s.0.block_sparse_moe", "s.0.mlp"): saved[key] for key in saved}, tmp_path / "0.safetensors")
    layers = {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 2, "head_dim": 128}
    sizes |= {"num_experts": 2, "num_experts_per_token": 2, "num_shared_experts": 1, "routed_scaling_factor": 2.446}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"linear_attn_config": layers}))
    model, x = load_model(tmp_path, device), normal(40, 256, device=device)
    with torch.no_grad():
        expected = theirs.float()(torch.tensor([TOKENS]), use_cache=False).logits[0]
        expected_layer = theirs.model.layers[0].self_attn(x[None].float().cpu())[0].to(device)
    caches = model.allocate_caches(2, 9)
    assert_close(feed(model, caches, TOKENS, 0, prefill=True)[0], expected, MODEL_ERROR)
    batch = make_kimi_batch([40], [0], [0], device)
    assert_close(model.layers[0].self_attn(x, caches[0], batch.kda), expected_layer, 0.015)


@pytest.mark.parametrize("expert_tp", [1, 2], ids=["whole-experts", "cut-experts"])
def test_the_ranks_parts_sum_to_the_whole(device, folder, expert_tp):
    x, batch = normal(2, 256, device=device), make_kimi_batch([2], [0], [0], device)

    def parts(rank):
        model, reduced = load_model(folder, device, rank=rank, layers=2), []
        (kda, mla), caches = model.layers, model.allocate_caches(1, 2)
        mla.block_sparse_moe(x, lambda part: reduced.append(part.clone()) or part)
        layers = kda.self_attn(x, caches[0], batch.kda), mla.self_attn(x, caches[1], batch), kda.mlp(x)
        return torch.stack([*layers, *reduced]).float(), model.lm_head.weight

    (first, top), (second, bottom) = (parts(Rank(2, index, expert_tp)) for index in range(2))
    whole, head = parts(Rank())
    for total, expected in zip(first + second, whole, strict=True):
        assert_close(total, expected, 0.01)
    assert torch.equal(torch.cat([top, bottom]), head)


def test_fp8_weights_replace_the_large_layers(device, tensors, folder):
    model = load_model(folder, device, fp8_weights=True)
    swapped = {path.split(".")[-1] for path, module in model.named_modules() if isinstance(module, Fp8Linear)}
    names = "qkvg", "o", "q_a", "q_b", "g", "routed_expert_down", "routed_expert_up", "gate_up", "down"
    assert swapped == {f"{name}_proj" for name in names}
    projections = model.layers[0].self_attn.projections
    assert not hasattr(projections, "q_proj")
    assert projections.stack.untyped_storage().nbytes() == 80 * 256 * 2  # f_a, b and the padding
    logits, _ = feed(model, model.allocate_caches(2, 2), TOKENS[:2], 0, prefill=True)
    assert_close(logits, logits_reference(tensors, TOKENS[:2]), 0.25)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (f"{EXPERT}.weight_scale", None, "lacks language_model."),
        ("model.layers.2.self_attn.dt_bias", None, "lacks language_model."),
        ("model.norm.weight", torch.ones(255), r"expected shape \[256\], got \[255\]"),
        (f"{EXPERT}.weight_packed", torch.ones(256, 128), "expected dtype U8, got F32"),
        (f"{EXPERT}.weight_scale", torch.full((256, 8), 255, dtype=torch.uint8), "at most 192, got 255"),
        ("model.layers.0.self_attn.A_log", torch.ones(64), "expected 2 values and then zeros"),
    ],
)
def test_a_bad_tensor_is_named(tensors, tmp_path, key, value, message):
    changed = {name: tensor for name, tensor in (tensors | {key: value}).items() if tensor is not None}
    with pytest.raises(CheckpointError, match=message) as error:
        load_model(write_checkpoint(tmp_path, changed), "cpu")
    assert key in str(error.value)


@pytest.mark.parametrize("damage", [lambda path: path.write_bytes(path.read_bytes()[:-9]), Path.unlink])
def test_a_cut_or_missing_shard_is_named_before_anything_is_allocated(tensors, tmp_path, monkeypatch, damage):
    damage(write_checkpoint(tmp_path, tensors) / "model-4.safetensors")
    monkeypatch.setattr(KimiModel, "to_empty", None)
    with pytest.raises(CheckpointError, match=r"cannot read .*model-4\.safetensors"):
        load_model(tmp_path, "cpu")


def test_a_truncated_checkpoint_without_an_index(tensors, tmp_path):
    kept = {key: tensor for key, tensor in tensors.items() if "layers.2." not in key}
    write_checkpoint(tmp_path, kept | {"stray": torch.ones(1)}, index=False)
    with pytest.warns(UserWarning, match=r"does not use: language_model\.stray$"):
        loaded = dict(trunk_views(load_model(tmp_path, "cpu", layers=2)))
    assert set(loaded) == {key for key in kept if ".experts." not in key}
    assert all(torch.equal(view, kept[key][: len(view)].to(view.dtype)) for key, view in loaded.items())
    with pytest.raises(CheckpointError, match=r"layers\.2\..* and \d+ more$"):
        load_model(tmp_path, "cpu")


def test_one_shard_is_in_memory_at_a_time(tensors, tmp_path, monkeypatch):
    write_checkpoint(tmp_path, tensors)
    resident, evicted, copy = [], set(), checkpoint._copy

    def resident_bytes():
        maps = re.findall(rf"{tmp_path}/model-\d.*?Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.DOTALL)
        return 1024 * sum(map(int, maps))

    def watched_copy(key, *rest):
        copy(key, *rest)
        if key.endswith("w2.weight_packed"):
            resident.append(resident_bytes())

    monkeypatch.setattr(checkpoint, "_copy", watched_copy)
    monkeypatch.setattr("os.posix_fadvise", lambda file, *_: evicted.add(Path(f"/proc/self/fd/{file}").resolve()))
    model, shards = load_model(tmp_path, "cpu"), set(tmp_path.glob("*.safetensors"))
    assert 0 < max(resident) <= max(path.stat().st_size for path in shards) + 4096
    assert (evicted, resident_bytes(), len(model.layers)) == (shards, 0, 3)


def test_configs():
    assert [config.num_hidden_layers - len(config.full_attn_layers) for config in (KIMI_LINEAR, KIMI_K3)] == [20, 69]
    assert (KIMI_K3.kda(Rank(8)).num_heads, Rank(8, 3).experts(896), Rank(8, 3, 8).experts(896)) == (
        12,
        range(336, 448),
        range(896),
    )
    with pytest.raises(FrozenInstanceError):
        KIMI_K3.hidden_size = 1
    overlapping = CONFIG["linear_attn_config"] | {"kda_layers": [1, 2, 3]}
    for make, message in [
        (lambda: replace(KIMI_K3, latent_moe_use_norm=False), "latent MoE needs both"),
        (lambda: replace(KIMI_K3, activation_situ_beta=-4.0), "expected a positive number, got -4"),
        (lambda: replace(KIMI_K3, num_experts=8), "num_experts_per_token: expected 1 to 8, got 16"),
        (lambda: KIMI_K3.kda(Rank(5)), "num_heads: expected a multiple of 5"),
        (lambda: Rank(8, 0, 3), "expert_tp: expected a divisor of 8, got 3"),
        (lambda: KimiConfig.from_json(CONFIG | {"linear_attn_config": overlapping}), "in exactly one of"),
        (lambda: KimiConfig.from_json(CONFIG | {"num_expert_group": 8}), "num_expert_group: expected 1, got 8"),
        (lambda: KimiConfig.from_json(CONFIG | {"hidden_size": "wide"}), "hidden_size"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()


def test_the_workload_runs_a_checkpoint_with_each_fusion(device, folder):
    shape = WORKLOADS["k3"].shape(tokens=2, batch=1, context=3, layers=2, tp=2, checkpoint=str(folder))
    steps = k3.build(shape, device)
    assert list(steps) == ["prefill", "decode", "verify"]
    lossless = {each.switch: False for each in FUSIONS.values() if each.workload == "k3" and "fp8" not in each.name}
    assert check_parity(steps, lossless, {}, 0.03)["results"] == 9
    assert check_parity({"verify": steps["verify"]}, {}, {"fp8_weights": True}, 0.25)["relative_l2"] > 0.01
    with pytest.raises(InputError, match="layers: expected 1 to 3, got 4"):
        k3.build(replace(shape, layers=4), device)
    with pytest.raises(InputError, match="the m3 workload takes no checkpoint"):
        WORKLOADS["m3"].shape(checkpoint=str(folder))


def test_the_workload_costs_what_its_kernels_are_given(device, folder, monkeypatch):
    given = Counter()

    def mix(running, snapshots, *weights, update, norm_weight):
        given["attn_res"] += snapshots.nbytes + 2 * running.nbytes + (0 if update is None else 2 * update.nbytes)
        return attention_residual(running, snapshots, *weights, update=update, norm_weight=norm_weight)

    def experts(x, routing, gate_up, down, *rest, first_expert, **options):
        chosen = [each for each in (routing.experts.flatten() - first_expert).tolist() if 0 <= each < len(down.values)]
        weights = sum(tensor[expert].nbytes for tensor in (*gate_up, *down) for expert in set(chosen))
        given["experts"] += weights + 2 * x.nbytes
        given["flops"] += len(chosen) * 2 * 2 * (gate_up.values[0].numel() + down.values[0].numel())  # two to a byte
        return routed_experts(x, routing, gate_up, down, *rest, first_expert=first_expert, **options)

    monkeypatch.setattr("profile_run.kernels.k3.model.attention_residual", mix)
    monkeypatch.setattr("profile_run.kernels.k3.moe.routed_experts", experts)
    shape = WORKLOADS["k3"].shape(tokens=2, batch=1, context=3, layers=3, tp=2, checkpoint=str(folder))
    for phase, step in k3.build(shape, device).items():
        given.clear()
        step.run({"fp8_weights": phase == "verify"})
        costs = step.costs()
        assert (costs["attn_res"].bytes, costs["experts"].bytes) == (given["attn_res"], given["experts"])
        assert costs["experts"].bf16_flops == given["flops"] > 0
        assert (
            set(costs) - {"attn_res", "choose_experts", "experts"}
            == {
                "prefill": {"conv", "recurrence", "output_norm"},
                "decode": {"fused_step"},
                "verify": {"fused_step", "fp8_linear"},
            }[phase]
        )


def test_a_refreshed_decode_continues_a_chunked_prompt(device, folder):
    shape = WORKLOADS["k3"].shape(tokens=4, batch=1, context=6, layers=2, tp=2, checkpoint=str(folder))
    stack = k3.stack(shape, device)
    inputs = stack.prepare([Request(0, 1, 6)])
    decode = partial(stack.forward, inputs, {})
    if device == "cuda":
        graph, results = captured(decode)
        decode = lambda: (graph.replay(), results)[1]  # noqa: E731
    stack.forward(stack.prepare([Request(0, 2, 2), Request(1, 2, 2)]), {})
    mixed = stack.forward(stack.prepare([Request(1, 1, 3), Request(0, 2, 4)]), {})
    assert (len(mixed["hidden"]), len(mixed["logits"])) == (3, 2)
    stack.refresh(inputs, [Request(1, 1, 4)])
    logits = decode()["logits"].clone()
    for step in ([Request(1, 2, 2), Request(0, 2, 2)], [Request(0, 1, 3), Request(1, 2, 4)]):  # the other way round
        stack.forward(stack.prepare(step), {})
    assert_close(logits, stack.forward(stack.prepare([Request(0, 1, 4)]), {})["logits"], 0.02)


@pytest.mark.gpu
def test_the_workload_serves(device, folder):
    pattern = Pattern(input_tokens=50, output_tokens=3, concurrency=2, requests=3, step_tokens=40)
    shape = WORKLOADS["k3"].shape(tokens=40, batch=2, context=pattern.longest, layers=2, tp=2, checkpoint=str(folder))
    counts = serve(pattern, Engine(k3.stack(shape, device), {}, pattern).run)["counts"]
    assert (counts["output_tokens"], counts["mixed_steps"] > 0, counts["decode_steps"] > 0) == (9, True, True)


@pytest.mark.gpu
def test_real_shapes_agree_and_replay_as_a_graph(device):
    steps = k3.build(WORKLOADS["k3"].shape(tokens=700, batch=8, context=300, layers=4), device)
    for fusion in FUSIONS.values():
        if fusion.workload == "k3":
            check_parity(steps, {fusion.switch: False}, {fusion.switch: True}, fusion.tolerance)
    verify = steps["verify"]
    graph, results = captured(lambda: verify.run({}))
    verify.reset()
    expected = verify.run({})["logits"]
    verify.reset()
    graph.replay()
    assert_close(results["logits"], expected, 0.01)
