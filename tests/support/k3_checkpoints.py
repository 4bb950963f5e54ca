"""A small K3 checkpoint with the real key names, and the model's equations applied straight to its tensors."""

import json

import torch
from k3_reference import choose_reference, quantize_mxfp4
from safetensors.torch import save_file
from torch.nn import functional

from profile_run.kernels.k3.activation import Activation, activation_reference
from profile_run.kernels.k3.mxfp4 import by_runs, dequantize
from profile_run.kernels.kda import Decay, OutputNorm, Pools, Projected, make_batch
from profile_run.kernels.kda.reference import mixer_reference

PREFIX = "language_model."
WIDTH, HEADS, DIM, INNER, EXPERTS, VOCABULARY = 256, 2, 64, 256, 4, 64
CONFIG = {
    "model_type": "kimi_linear",
    "hidden_size": WIDTH,
    "num_hidden_layers": 3,
    "vocab_size": VOCABULARY,
    "intermediate_size": 256,
    "num_experts": EXPERTS,
    "num_experts_per_token": 2,
    "num_shared_experts": 1,
    "moe_intermediate_size": INNER,
    "routed_expert_hidden_size": WIDTH,
    "latent_moe_use_norm": True,
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "attn_res_block_size": 2,
    "num_attention_heads": HEADS,
    "q_lora_rank": 128,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 32,
    "qk_rope_head_dim": 32,
    "v_head_dim": DIM,
    "linear_attn_config": {
        "kda_layers": [1, 3],
        "full_attn_layers": [2],
        "num_heads": HEADS,
        "head_dim": DIM,
        "short_conv_kernel_size": 4,
        "use_full_rank_gate": True,
        "gate_lower_bound": -5.0,
    },
}


def small_tensors():
    tensors, both = {}, HEADS * DIM

    def add(prefix, **shapes):
        for name, shape in shapes.items():
            values = torch.randn(shape) * shape[-1] ** -0.5 if len(shape) > 1 else torch.rand(shape) + 0.5
            tensors[f"{prefix}{name}.weight"] = values.bfloat16()

    add("", lm_head=(VOCABULARY, WIDTH))
    add("model.", embed_tokens=(VOCABULARY, WIDTH), norm=(WIDTH,))
    add("model.output_attn_res_", norm=(WIDTH,), proj=(1, WIDTH))
    for number in range(3):
        layer = f"model.layers.{number}."
        attention, moe = f"{layer}self_attn.", f"{layer}block_sparse_moe."
        add(layer, input_layernorm=(WIDTH,), post_attention_layernorm=(WIDTH,))
        for mix in ("self_attention", "mlp"):
            add(f"{layer}{mix}_res_", norm=(WIDTH,), proj=(1, WIDTH))
        add(attention, g_proj=(both, WIDTH), o_proj=(WIDTH, both))
        if number == 1:
            add(attention, q_a_proj=(128, WIDTH), q_a_layernorm=(128,), q_b_proj=(both, 128))
            add(attention, kv_a_proj_with_mqa=(96, WIDTH), kv_a_layernorm=(64,), kv_b_proj=(HEADS * 96, 64))
        else:
            for part in "qkv":
                add(attention + part, _proj=(both, WIDTH), _conv1d=(both, 1, 4))
            add(attention, f_a_proj=(DIM, WIDTH), f_b_proj=(both, DIM), b_proj=(HEADS, WIDTH), o_norm=(DIM,))
            tensors[f"{attention}A_log"] = functional.pad(torch.rand(HEADS), (0, DIM - HEADS))
            tensors[f"{attention}dt_bias"] = torch.randn(both) - 2
        dense = f"{moe}shared_experts." if number else f"{layer}mlp."
        add(dense, gate_proj=(INNER, WIDTH), up_proj=(INNER, WIDTH), down_proj=(WIDTH, INNER))
        if number:
            add(moe, gate=(EXPERTS, WIDTH))
            add(f"{moe}routed_expert_", down_proj=(WIDTH, WIDTH), norm=(WIDTH,), up_proj=(WIDTH, WIDTH))
            # Far enough apart that rounding cannot change a choice, and against the order of the layer before.
            tensors[f"{moe}gate.e_score_correction_bias"] = torch.tensor([3.0, 0, 2, 0]).roll(number)
            for name in (f"{moe}experts.{expert}.w{matrix}" for expert in range(EXPERTS) for matrix in (1, 2, 3)):
                packed = quantize_mxfp4(torch.randn(INNER, WIDTH) / 16)
                tensors[f"{name}.weight_packed"], tensors[f"{name}.weight_scale"] = packed
    return tensors


def write_checkpoint(folder, tensors, config=CONFIG, shards=5, index=True):
    """Keys are dealt out in turn, so that every expert spans several files."""
    tensors = {PREFIX + key: tensor for key, tensor in tensors.items()} | {"vision_tower.weight": torch.ones(1)}
    files = {key: f"model-{number % shards}.safetensors" for number, key in enumerate(tensors)}
    for name in set(files.values()):
        save_file({key: tensors[key] for key in files if files[key] == name}, folder / name)
    if index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k3", "text_config": config}))
    return folder


class _Weights:
    def __init__(self, tensors, prefix):
        self.tensors, self.prefix = tensors, prefix

    def __getitem__(self, name):
        key = self.prefix + name
        if f"{key}.weight_packed" in self.tensors:
            return dequantize(*by_runs(self.tensors[f"{key}.weight_packed"], self.tensors[f"{key}.weight_scale"]))
        return self.tensors[key if key in self.tensors else f"{key}.weight"].float()

    def under(self, name):
        return _Weights(self.tensors, self.prefix + name)

    def project(self, x, *names):
        for name in names:
            x = x @ self[name].T
        return x

    def norm(self, x, name, eps=1e-5):
        return functional.rms_norm(x, x.shape[-1:], self[name], eps)

    def mlp(self, x, gate="gate_proj", up="up_proj", down="down_proj"):
        both = torch.cat([self.project(x, gate), self.project(x, up)], dim=1)
        return self.project(activation_reference(both, Activation(4.0, 25.0)), down)

    def mix(self, candidates):
        candidates = torch.stack(candidates)
        return (self.project(self.norm(candidates, "norm"), "proj").softmax(0) * candidates).sum(0)


def _kda(w, x):
    paths = ["q_proj"], ["k_proj"], ["v_proj"], ["f_a_proj", "f_b_proj"], ["g_proj"], ["b_proj"]
    conv = torch.cat([w[f"{part}_conv1d"][:, 0] for part in "qkv"]).T
    mixer = conv, Decay(w["A_log"][:HEADS], w["dt_bias"], -5.0), OutputNorm(w["o_norm"], 1e-5)
    state = Pools.allocate(1, HEADS, DIM, "cpu"), *make_batch([len(x)], [0], [False], "cpu")[:2]
    return w.project(mixer_reference(Projected(*(w.project(x, *path) for path in paths)), *mixer, *state), "o_proj")


def _mla(w, x):
    q = w.project(w.norm(w.project(x, "q_a_proj"), "q_a_layernorm", 1e-6), "q_b_proj").view(-1, HEADS, 64)
    latent, shared = w.project(x, "kv_a_proj_with_mqa").split([64, 32], dim=1)
    own, v = w.project(w.norm(latent, "kv_a_layernorm", 1e-6), "kv_b_proj").view(-1, HEADS, 96).split([32, 64], dim=2)
    scores = torch.einsum("thd,shd->hts", q[..., :32], own) + torch.einsum("thd,sd->hts", q[..., 32:], shared)
    scores = scores / 8 + torch.full((len(x), len(x)), -torch.inf).triu(1)
    mixed = torch.einsum("hts,shd->thd", scores.softmax(-1), v).flatten(1)
    return w.project(mixed * w.project(x, "g_proj").sigmoid(), "o_proj")


def _moe(w, x):
    experts, weights = choose_reference(w.project(x, "gate"), w["gate.e_score_correction_bias"], 2)
    narrow = w.project(x, "routed_expert_down_proj")
    total = sum(
        (weights * (experts == expert)).sum(1, keepdim=True)
        * w.under(f"experts.{expert}.").mlp(narrow, "w1", "w3", "w2")
        for expert in range(EXPERTS)
    )
    return w.project(w.norm(total, "routed_expert_norm"), "routed_expert_up_proj") + w.under("shared_experts.").mlp(x)


def logits_reference(tensors, tokens):
    model = _Weights(tensors, "model.")
    running, snapshots = model["embed_tokens"][tokens], []
    for number in range(3):
        w = model.under(f"layers.{number}.")
        x = w.norm(w.under("self_attention_res_").mix([*snapshots, running]), "input_layernorm")
        if number % 2 == 0:
            running, snapshots = 0, [*snapshots, running]
        running = running + (_mla if number == 1 else _kda)(w.under("self_attn."), x)
        x = w.norm(w.under("mlp_res_").mix([*snapshots, running]), "post_attention_layernorm")
        running = running + (_moe(w.under("block_sparse_moe."), x) if number else w.under("mlp.").mlp(x))
    return (
        model.norm(model.under("output_attn_res_").mix([*snapshots, running]), "norm")
        @ tensors["lm_head.weight"].float().T
    )
