"""An operator's body runs on stand-ins, where PyTorch would silently drop a fill or a copy. In tests that raises."""

from torch.utils._python_dispatch import TorchDispatchMode

from profile_run.kernels.recipe import Recipe, being_written


class OnlyViewsAndAllocations(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if being_written.get(None) and not (function.is_view or "empty" in function.name()):
            raise AssertionError(f"{function} in an operator's body would be lost: use launch or defer")
        return function(*arguments, **(options or {}))


def install():
    write = Recipe.__init__

    def guarded(*arguments):
        with OnlyViewsAndAllocations():
            write(*arguments)

    Recipe.__init__ = guarded
