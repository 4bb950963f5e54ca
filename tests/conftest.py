"""Kernels run on the GPU where there is one, and through Triton's interpreter elsewhere."""

import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    import interpreter_floats

    interpreter_floats.install()


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and "gpu" in item.keywords:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def device():
    torch.manual_seed(0)
    return "cuda" if HAS_GPU else "cpu"
