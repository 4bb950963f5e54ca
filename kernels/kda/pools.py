"""What a KDA layer remembers about each request, and how a batch refers to it."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, Self

import torch

from profile_run.kernels.checks import BF16, FLOAT32, INT32, check_range, check_tensor
from profile_run.kernels.kda.gates import HEAD_DIMS

CONV_WIDTH = 4
MAX_DRAFTS = 7


class Drafts(NamedTuple):
    """The drafts of each slot's last verify. The next use of the slot first applies the `accepted` ones."""

    inputs: torch.Tensor  # BF16 [slots, drafts, 3 * heads * head_dim]: q, k and v before the convolution
    updates: torch.Tensor  # float32 [slots, heads, drafts, 3, head_dim]: decay, k and u of S <- S * decay + u k^T
    recorded: torch.Tensor  # int32 [slots, heads]: a count for each head, so that no two programs write the same one
    accepted: torch.Tensor  # int32 [slots]


class Pools(NamedTuple):
    conv: torch.Tensor  # BF16 [slots, 3 * heads * head_dim, 3]: the last raw inputs of q, k and v, oldest first
    recurrent: torch.Tensor  # float32 [slots, heads, value, key]
    drafts: Drafts | None = None

    @classmethod
    def allocate(
        cls, num_slots: int, num_heads: int, head_dim: int, device: torch.device | str, *, max_drafts: int = 0
    ) -> Self:
        check_range("max_drafts", max_drafts, 0, MAX_DRAFTS)
        channels = 3 * num_heads * head_dim

        def zeros(dtype: torch.dtype, *shape: int) -> torch.Tensor:
            return torch.zeros(num_slots, *shape, dtype=dtype, device=device)

        conv, recurrent = zeros(*BF16, channels, CONV_WIDTH - 1), zeros(*FLOAT32, num_heads, head_dim, head_dim)
        if not max_drafts:
            return cls(conv, recurrent)
        inputs, updates = zeros(*BF16, max_drafts, channels), zeros(*FLOAT32, num_heads, max_drafts, 3, head_dim)
        return cls(conv, recurrent, Drafts(inputs, updates, zeros(*INT32, num_heads), zeros(*INT32)))

    @property
    def max_drafts(self) -> int:
        return self.drafts.inputs.shape[1] if self.drafts else 0

    def tensors(self) -> list[torch.Tensor]:
        return [self.conv, self.recurrent, *(self.drafts or ())]

    def accept(self, slots: torch.Tensor, counts: torch.Tensor) -> None:
        """Say how many drafts the sampler kept for each of the slots. Every verify must be followed by this."""
        if self.drafts is None:
            raise ValueError("pools: expected room for drafts, got max_drafts=0")
        accepted = self.drafts.accepted
        check_tensor("slots", slots, ("requests",), INT32, accepted.device)
        check_tensor("counts", counts, slots.shape, INT32, accepted.device)
        # Padding goes to a spare entry: as an index, -1 would be the last slot.
        spare = len(accepted)
        padded = torch.nn.functional.pad(accepted, (0, 1))
        padded[torch.where(slots < 0, spare, slots.clamp(max=spare))] = counts
        accepted.copy_(padded[:spare])

    def check(self) -> tuple[int, int, int]:
        """Returns the number of slots, the number of heads and the head size."""
        num_slots, num_heads, head_dim = check_recurrent(self.recurrent)
        channels = 3 * num_heads * head_dim
        check_tensor("conv pool", self.conv, (num_slots, channels, CONV_WIDTH - 1), BF16, dense_axes=2)
        if self.drafts:
            inputs, updates, recorded, accepted = self.drafts
            check_tensor("draft inputs", inputs, (num_slots, "drafts", channels), BF16, dense_axes=3)
            shape = (num_slots, num_heads, inputs.shape[1], 3, head_dim)
            check_tensor("draft updates", updates, shape, FLOAT32, dense_axes=5)
            check_tensor("recorded drafts", recorded, (num_slots, num_heads), INT32, dense_axes=2)
            check_tensor("accepted drafts", accepted, (num_slots,), INT32, dense_axes=1)
        return num_slots, num_heads, head_dim


def check_recurrent(recurrent: torch.Tensor) -> tuple[int, int, int]:
    check_tensor("recurrent pool", recurrent, ("slots", "heads", "value", "key"), FLOAT32, dense_axes=3)
    num_slots, num_heads, value_dim, head_dim = recurrent.shape
    if head_dim not in HEAD_DIMS or value_dim != head_dim:
        raise ValueError(f"recurrent pool: expected states of 64 x 64 or 128 x 128, got {value_dim} x {head_dim}")
    return num_slots, num_heads, head_dim


class Requests(NamedTuple):
    """Requests with distinct slots. One whose slot is -1 is padding: it starts from zero and stores no state."""

    slots: torch.Tensor  # int32 [requests]
    has_state: torch.Tensor  # bool [requests]; where false, both states count as zero whatever the slot holds

    def check(self) -> int:
        """Returns the number of requests."""
        check_tensor("slots", self.slots, ("requests",), INT32, dense_axes=1)
        check_tensor("has_state", self.has_state, self.slots.shape, (torch.bool,), dense_axes=1)
        return self.slots.shape[0]


class Batch(NamedTuple):
    """The tokens of the prefill requests, followed by the same number of rows for each generating request."""

    prefill: Requests
    cu_seqlens: torch.Tensor  # int32 [prefill requests + 1]
    prefill_tokens: int
    generating: Requests


def make_batch(
    prefill_lens: Sequence[int], slots: Sequence[int], has_state: Sequence[bool], device: torch.device | str
) -> Batch:
    """`slots` and `has_state` list the prefill requests first; the requests after them generate."""
    count = len(prefill_lens)
    if len(slots) != len(has_state) or len(slots) < count:
        raise ValueError(f"expected as many slots as flags and at least {count}, got {len(slots)} and {len(has_state)}")
    if min(prefill_lens, default=0) < 0:
        raise ValueError(f"prefill_lens: expected no negative length, got {min(prefill_lens)}")
    used = [slot for slot in slots if slot >= 0]
    if len(set(used)) != len(used):
        raise ValueError(f"slots: expected a slot of its own for each request, got {list(slots)}")

    def requests(part: slice) -> Requests:
        return Requests(
            torch.tensor(slots[part], dtype=torch.int32, device=device),
            torch.tensor(has_state[part], dtype=torch.bool, device=device),
        )

    cu_seqlens = torch.tensor([0, *accumulate(prefill_lens)], dtype=torch.int32, device=device)
    return Batch(requests(slice(count)), cu_seqlens, sum(prefill_lens), requests(slice(count, None)))
