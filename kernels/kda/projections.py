"""The projections of a KDA layer's input, as one GEMM, two, or one for each matrix."""

import torch
from torch import nn

from profile_run.kernels.kda.step import Projected
from profile_run.kernels.operator import tracing

# Triton sees that a row is aligned only if its stride is a multiple of this, and cuBLAS wants at least half of it.
_ROW_MULTIPLE = 16


def linear(inputs: int, outputs: int) -> nn.Linear:
    """BF16, with no bias, and random weights that keep the size of the input."""
    layer = nn.Linear(inputs, outputs, bias=False, dtype=torch.bfloat16).requires_grad_(False)
    layer.weight.mul_(3**0.5)
    return layer


def frozen(tensor: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class InputProjections(nn.Module):
    """The wide matrices are q, k, v and a full-rank g. The narrow ones are f_a, a low-rank g_a, and b."""

    def __init__(self, hidden_size: int, num_heads: int, head_dim: int, full_rank_gate: bool) -> None:
        super().__init__()
        width = num_heads * head_dim
        self.wide = dict.fromkeys(["q_proj", "k_proj", "v_proj", *["g_proj"] * full_rank_gate], width)
        self.narrow = dict.fromkeys(["f_a_proj", *["g_a_proj"] * (not full_rank_gate)], head_dim)
        self.narrow["b_proj"] = num_heads
        for name, outputs in (self.wide | self.narrow).items():
            self.add_module(name, linear(hidden_size, outputs))
        self.f_b_proj = linear(head_dim, width)
        self.g_b_proj = None if full_rank_gate else linear(head_dim, width)
        self.qkvg_proj: nn.Module | None = None
        self.stack: torch.Tensor | None = None  # its rows end with the narrow matrices and zeros
        self._stacked: dict[str, int] = {}

    def finalize(self) -> None:
        """Stack the matrices that read the input. They become views of the stack, so memory does not grow."""
        sizes = (self.wide if hasattr(self, "q_proj") else {}) | self.narrow
        weights = [self._weight(name) for name in sizes]
        padding = weights[0].new_zeros(-sum(sizes.values()) % _ROW_MULTIPLE, weights[0].shape[1])
        self.stack, self._stacked = torch.cat([*weights, padding]), sizes
        for name, view in zip(sizes, self.stack.split([*sizes.values(), len(padding)]), strict=False):
            self.get_submodule(name).weight = frozen(view)
        if isinstance(self.qkvg_proj, nn.Linear) and "q_proj" in sizes:
            self.qkvg_proj.weight = frozen(self.stack[: sum(self.wide.values())])

    def pack(self) -> None:
        """Add `qkvg_proj`, a view of the wide matrices as one layer, to use where the whole stack is not."""
        if self.qkvg_proj is None:
            with torch.device("meta"):
                self.qkvg_proj = linear(self._weight("b_proj").shape[1], sum(self.wide.values()))
            self.finalize()

    def drop_wide(self) -> None:
        """Free the wide matrices once `qkvg_proj` has weights of its own. The whole stack would bypass those."""
        for name in self.wide:
            delattr(self, name)
        self.finalize()

    def first_level(self, x: torch.Tensor, fused: bool) -> dict[str, torch.Tensor]:
        """Takes the whole stack if `fused` and there is one, else `qkvg_proj` if there is one, else each matrix."""
        wide, narrow = self.wide, self.narrow
        if fused and "q_proj" in self._stacked:
            return _split(x @ self._current_stack().T, wide | narrow)
        if self.qkvg_proj is not None:
            rows = self._current_stack()[sum(wide.values()) if "q_proj" in self._stacked else 0 :]
            return _split(self.qkvg_proj(x), wide) | _split(x @ rows.T, narrow)
        return {name: getattr(self, name)(x) for name in wide | narrow}

    def forward(self, x: torch.Tensor, fused: bool) -> Projected:
        parts = self.first_level(x, fused)
        gate = parts["g_proj"] if self.g_b_proj is None else self.g_b_proj(parts["g_a_proj"])
        return Projected(
            parts["q_proj"], parts["k_proj"], parts["v_proj"], self.f_b_proj(parts["f_a_proj"]), gate, parts["b_proj"]
        )

    def _weight(self, name: str) -> torch.Tensor:
        return getattr(self, name).weight

    def _current_stack(self) -> torch.Tensor:
        assert self.stack is not None
        if tracing():  # a trace has no addresses to check
            return self.stack
        address, row_bytes = self.stack.data_ptr(), self.stack.shape[1] * self.stack.itemsize
        for name, rows in self._stacked.items():
            if self._weight(name).data_ptr() != address:
                raise ValueError(f"{name} was moved or replaced after it was stacked; call finalize() again")
            address += rows * row_bytes
        return self.stack


def _split(outputs: torch.Tensor, sizes: dict[str, int]) -> dict[str, torch.Tensor]:
    widths = list(sizes.values())
    return dict(zip(sizes, outputs.split([*widths, outputs.shape[1] - sum(widths)], dim=1), strict=False))
