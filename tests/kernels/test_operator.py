import dataclasses

import pytest
import torch
import triton
import triton.language as tl
from kernel_checks import assert_works_as_a_library

from profile_run.kernels.checks import FLOAT32, check_tensor
from profile_run.kernels.operator import defer, launch, operator, recipe_for, substage, tracing


@dataclasses.dataclass(frozen=True)
class Terms:
    pair: tuple[torch.Tensor, torch.Tensor]
    factor: float


@triton.jit
def add(terms, out_ptr, size, factor, BLOCK: tl.constexpr = 64):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    first = tl.load(terms[0][0] + index * terms[0][1], mask=index < size)
    second = tl.load(terms[1][0] + index * terms[1][1], mask=index < size)
    tl.store(out_ptr + index, first + factor * second, mask=index < size)


@operator("add")
def add_terms(terms):
    first, second = terms.pair
    check_tensor("second", second, first.shape, FLOAT32)
    out = first.new_empty(first.shape)
    if not tracing():
        strided = (first, first.stride(0)), (second, second.stride(0))
        launch(add, (len(out) // 64 + 1,), strided, out, len(out), terms.factor)
    return out


@operator("outer", writes=("total",))
def accumulate(terms, total, *, skip=1):
    """Views, scratch, another operator and deferred work."""
    if tracing():
        return
    tails = Terms(tuple(term[skip:] for term in terms.pair), terms.factor)
    with substage("into_total"):
        defer(torch.Tensor.add_, total[skip:], add_terms(tails))


def terms_of(size, device):
    return Terms((torch.randn(size, device=device), torch.randn(2 * size + 1, device=device)[1::2]), 0.5)


def test_a_recipe_finds_the_memory_of_each_call(device):
    for _ in range(3):
        terms, total = terms_of(100, device), torch.ones(100, device=device)
        accumulate(terms, total, skip=3)
        assert torch.equal(total[:3], torch.ones_like(total[:3]))
        torch.testing.assert_close(total[3:], (1 + terms.pair[0] + 0.5 * terms.pair[1])[3:])
    assert recipe_for.cache_info().misses == 1


def test_arguments_that_shared_memory_in_one_call_need_not_in_the_next(device):
    x, y = torch.randn(2, 64, device=device)
    assert torch.equal(add_terms(Terms((x, x), 1.0)), x + x)
    assert torch.equal(add_terms(Terms((x, y), 1.0)), x + y)


def test_alignment_strides_and_plain_values_each_make_a_recipe(device):
    x = torch.randn(129, device=device)
    for first, factor in ((x[:64], 1.0), (x[1:65], 1.0), (x[:128:2], 1.0), (x[:64], 2.0)):
        assert torch.equal(add_terms(Terms((first, x[:64]), factor)), first + factor * x[:64])
    assert recipe_for.cache_info().misses == 4


def test_stages_nest_as_in_the_body_in_every_call(device):
    arguments = terms_of(8, device), torch.zeros(8, device=device)
    accumulate(*arguments)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        accumulate(*arguments)
    parents = {event.name: event.cpu_parent and event.cpu_parent.name for event in profile.events()}
    assert (parents["add"], parents["into_total"], parents["outer"]) == ("into_total", "outer", None)


@pytest.mark.gpu
def test_tritons_launch_hooks_see_each_call(device):
    terms, seen = terms_of(8, device), []
    add_terms(terms)
    triton.knobs.runtime.launch_enter_hook.add(seen.append)
    total = add_terms(terms)
    triton.knobs.runtime.launch_enter_hook.remove(seen.append)
    add_terms(terms)
    assert [launched.get()["name"] for launched in seen] == ["add"]
    torch.testing.assert_close(total, terms.pair[0] + 0.5 * terms.pair[1])


def test_errors_name_the_argument_in_every_call(device):
    x = torch.randn(4, device=device)
    for _ in range(2):
        with pytest.raises(ValueError, match=r"second: expected shape \[4\], got \[3\]"):
            add_terms(Terms((x, x[:3]), 1.0))
    with pytest.raises(ValueError, match=rf"terms\.pair\.1: expected device {x.device}, got meta"):
        add_terms(Terms((x, x.to("meta")), 1.0))
    with pytest.raises(ValueError, match=r"terms\.pair\.0: expected a tensor on a GPU, got one on meta"):
        add_terms(Terms((x.to("meta"), x), 1.0))
    with pytest.raises(TypeError, match="too many positional arguments"):
        accumulate(terms_of(4, device), x, 1)


def test_work_that_a_recipe_would_lose_fails_the_tests(device):
    with pytest.raises(AssertionError, match="would be lost"):
        operator("zeros")(lambda x: x.new_zeros(3))(torch.ones(1, device=device))


def test_compiled_code_keeps_writes_in_order(device):
    def twice(terms, total):
        before = total * 2
        accumulate(terms, total)
        accumulate(Terms((total * 1, add_terms(terms)), 2.0), total=total, skip=2)
        return before, total * 2

    calls = [{"terms": terms_of(size, device), "total": torch.randn(size, device=device)} for size in (9, 70, 200)]
    assert_works_as_a_library(twice, *calls)
