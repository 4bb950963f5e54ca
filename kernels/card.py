"""What a launcher needs to know about the GPU to choose a kernel and its tiles."""

import functools
import logging
from typing import NamedTuple

import torch
import triton

# Gluon is experimental: its names and its implicit barriers change from one release to the next.
GLUON_TRITON = "3.6"
HAS_GLUON = triton.__version__.startswith(f"{GLUON_TRITON}.")

logger = logging.getLogger(__name__)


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

    @property
    def gluon(self) -> bool:
        """Whether our Gluon kernels can run."""
        return self.hopper and HAS_GLUON


@functools.cache
def card_of(device: torch.device) -> Card:
    if device.type == "cpu":
        return Card("cpu", 2)
    properties = torch.cuda.get_device_properties(device)
    arch = properties.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{properties.major}{properties.minor}"
    card = Card(arch, properties.multi_processor_count)
    if card.hopper and not card.gluon:
        logger.warning("using the portable kernels; the faster Hopper ones need Triton %s", GLUON_TRITON)
    return card
