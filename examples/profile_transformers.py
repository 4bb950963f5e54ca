"""Break a transformers model's generation down by module, on a GPU. The weights are random, so nothing is downloaded.

profile-run capture --marked -o run -- python profile_transformers.py
profile-run report run
"""

import torch
from transformers import Qwen3Config, Qwen3ForCausalLM

from profile_run.kernels.stage import stage, stage_modules
from profile_run.profiler.backends import recording

device = "cuda" if torch.cuda.is_available() else "cpu"
config = Qwen3Config(vocab_size=1024, hidden_size=256, intermediate_size=768, num_hidden_layers=4)
model = Qwen3ForCausalLM(config).to(device).eval()
stage_modules(model)


@torch.inference_mode()
def generate(tokens: torch.Tensor, count: int) -> None:
    cache = None
    for step in range(count):
        with stage("decode" if step else "prefill"):
            output = model(tokens, past_key_values=cache, use_cache=True)
            tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values


prompt = torch.randint(1024, (1, 64), device=device)
generate(prompt, 2)  # warm up
with recording():
    generate(prompt, 8)
