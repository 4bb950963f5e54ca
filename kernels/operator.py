"""`@operator` makes a launcher cheap to call, a stage, and opaque to `torch.compile`.

    @operator("scale", writes=("total",))
    def scale(x: Tensor, total: Tensor, factor: float) -> Tensor:
        check_tensor("x", x, ("rows", 128), FLOAT32)
        out = x.new_empty(x.shape)
        if x.numel() == 0 or tracing():
            return out
        launch(scale_kernel, (cdiv(len(x), 32),), x, out, total, factor, num_warps=4)
        return out

The body does not run in every call. It runs once for each form of the arguments (their shapes, strides, dtypes and
plain values), on stand-ins on the `meta` device, and leaves a recipe that later calls follow. So a body:

- depends on its arguments alone, which are tensors and hashable values, or tuples, lists and dataclasses of those;
- may check, take views, allocate with `empty` on its arguments' device, and call other operators;
- does all else through `launch`, `defer`, `substage` and `target_card`: a `zeros` or a `copy_` would be lost;
- returns None, a new tensor or a tuple of them, and names in `writes` the arguments that it changes;
- returns as soon as it has its results if `tracing()`, so that `torch.compile` never sees its choice of tiles.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch.compiler import is_dynamo_compiling as tracing

from profile_run.kernels.forms import Form, describe
from profile_run.kernels.recipe import Recipe, being_written, defer, launch, substage, target_card

__all__ = ["defer", "launch", "operator", "substage", "target_card", "tracing"]

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

OPERATORS: dict[str, tuple[str, Callable[..., Any], tuple[str, ...]]] = {}


@functools.lru_cache(maxsize=4096)
def recipe_for(key: str, keywords: tuple[str, ...], form: Form) -> Recipe:
    """`form` is that of a tuple of the positional arguments and then the keywords' values."""
    name, body, parameters = OPERATORS[key]
    names = name_arguments(key, parameters, keywords, len(form) - 1)
    return Recipe(name, body, dict(zip(names, form[1:], strict=True)))


def name_arguments(key: str, parameters: tuple[str, ...], keywords: tuple[str, ...], count: int) -> tuple[str, ...]:
    names = parameters[: count - len(keywords)] + keywords
    if len(set(names)) != count:
        raise TypeError(f"{key}() got too many positional arguments, or one argument twice")
    return names


def operator(
    name: str, *, writes: tuple[str, ...] = ()
) -> Callable[[Callable[Arguments, Result]], Callable[Arguments, Result]]:
    """`name` is the stage's."""

    def decorate(body: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
        key = f"{body.__module__}.{body.__qualname__}"
        declared = inspect.signature(body).parameters
        assert set(writes) <= declared.keys()
        parameters = tuple(each.name for each in declared.values() if each.kind is each.POSITIONAL_OR_KEYWORD)
        OPERATORS[key] = name, body, parameters

        def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
            values = (*args, *kwargs.values())
            if tracing():
                from profile_run.kernels.compiling import trace

                names = name_arguments(key, parameters, tuple(kwargs), len(values))
                return trace(key, names, values, writes, body(*args, **kwargs))
            if being_written.get(None):
                with substage(name):
                    return body(*args, **kwargs)
            tensors: list[torch.Tensor] = []
            return recipe_for(key, tuple(kwargs), describe(tuple, values, tensors)).call(tensors)

        # torch.compile counts recompilations by code object, so each operator gets its own.
        call.__code__ = call.__code__.replace(co_name=body.__name__)
        return functools.wraps(body)(call)

    return decorate
