"""The sizes that MiniMax-M3's kernels are written for."""

from dataclasses import dataclass

import torch

from profile_run.kernels.constants import FP8

HEAD_DIM = 128
BLOCK_SIZE = 128  # tokens in a block, which is also one cache page
TOPK = 16
ROTARY_DIM = 64
CACHE_DTYPES = (FP8, torch.bfloat16, torch.float32)  # float32 is for checking, not for speed


@dataclass(frozen=True)
class M3Config:
    """One tensor-parallel rank's view of a sparse layer. The defaults are the released model's."""

    hidden_size: int = 6144
    total_heads: int = 64
    total_kv_heads: int = 4
    tp_size: int = 1
    tp_rank: int = 0
    eps: float = 1e-6
    rope_theta: float = 5e6
    init_blocks: int = 0
    local_blocks: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.tp_rank < self.tp_size:
            raise ValueError(f"tp_rank: expected 0 to {self.tp_size - 1}, got {self.tp_rank}")
        smaller, larger = sorted((self.tp_size, self.total_kv_heads))
        if smaller < 1 or larger % smaller or self.total_heads % larger:
            raise ValueError(
                f"{self.total_heads} heads and {self.total_kv_heads} KV heads do not split {self.tp_size} ways"
            )

    @property
    def num_heads(self) -> int:
        return self.total_heads // self.tp_size

    @property
    def num_kv_heads(self) -> int:
        """Also the index heads. With more ranks than KV heads, neighbouring ranks hold the same one."""
        return max(self.total_kv_heads // self.tp_size, 1)

    @property
    def q_rows(self) -> slice:
        """This rank's rows of the query weight, and columns of the output weight."""
        return slice(self.tp_rank * self.num_heads * HEAD_DIM, (self.tp_rank + 1) * self.num_heads * HEAD_DIM)

    @property
    def kv_rows(self) -> slice:
        """This rank's rows of the key, value and index-query weights."""
        first = self.tp_rank * self.total_kv_heads // self.tp_size
        return slice(first * HEAD_DIM, (first + self.num_kv_heads) * HEAD_DIM)

    @property
    def qkv_width(self) -> int:
        return (self.num_heads + 2 * self.num_kv_heads) * HEAD_DIM

    @property
    def packed_width(self) -> int:
        return self.qkv_width + (self.num_kv_heads + 1) * HEAD_DIM
