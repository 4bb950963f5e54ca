"""Kernels run on the GPU where there is one, and through Triton's interpreter elsewhere."""

import os
import signal

# Set before NumPy and torch load: their threads only get in the way of the interpreter's small arrays.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import memcheck
import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    import interpreter_floats
    import interpreter_speed

    interpreter_floats.install()
    interpreter_speed.install()

import operator_guard  # noqa: E402 (Triton reads TRITON_INTERPRET when it is imported)

from profile_run.kernels.operator import recipe_for  # noqa: E402

operator_guard.install()
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it, and some tests send it


def pytest_addoption(parser):
    parser.addoption("--memcheck", action="store_true", help="let compute-sanitizer see each tensor's bounds")


def pytest_configure(config):
    if config.getoption("--memcheck"):
        memcheck.install()


def pytest_collection_modifyitems(items):
    for item in items:
        if not HAS_GPU and "gpu" in item.keywords:
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture
def device():
    torch.manual_seed(0)
    recipe_for.cache_clear()  # a test may have patched what chooses the tiles
    torch.cuda.empty_cache()  # other test processes may share the card
    return "cuda" if HAS_GPU else "cpu"
