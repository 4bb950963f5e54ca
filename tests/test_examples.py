import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from profile_run.analysis import report
from profile_run.profiler.capture import capture

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_transformers_example_marks_steps_and_modules():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        runpy.run_path(str(EXAMPLES / "profile_transformers.py"))
    assert {"prefill", "decode", "layers_3", "self_attn", "lm_head"} <= {event.name for event in profile.events()}


@pytest.mark.gpu
def test_a_captured_transformers_model_splits_by_module(tmp_path):
    traces = capture([sys.executable, str(EXAMPLES / "profile_transformers.py")], tmp_path, marked=True).traces
    decode = report(*traces).to_dict()["phases"]["decode"]
    assert decode["steps"] == 7
    assert ["model", "layers_*", "mlp", "up_proj"] in [stage["path"] for stage in decode["stages"]]


@pytest.mark.gpu
def test_the_fusion_example_shows_its_kernels_going(tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "review_your_fusion.py", tmp_path], check=True)
    (norm,) = json.loads((tmp_path / "review.json").read_bytes())["phases"]["prefill"]["stages"]
    assert norm["path"] == ["norm"]
    assert norm["after"]["calls_per_step"] < norm["before"]["calls_per_step"]
