"""What a launcher needs to know about the GPU to choose a kernel and its tiles."""

import functools
from typing import NamedTuple

import torch


class Card(NamedTuple):
    arch: str  # "sm_90", "gfx950" and so on; "cpu" under Triton's interpreter
    multiprocessors: int

    @property
    def lanes(self) -> int:
        """The threads of a warp. The interpreter pays by the operation, whatever its width."""
        return 256 if self.arch == "cpu" else 64 if self.arch.startswith("gfx") else 32

    @property
    def hopper(self) -> bool:
        return self.arch == "sm_90"


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type == "cpu":
        return Card("cpu", 2)
    properties = torch.cuda.get_device_properties(device)
    arch = properties.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"
    return Card(arch, properties.multi_processor_count)
