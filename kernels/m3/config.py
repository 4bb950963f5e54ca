"""The sizes that MiniMax-M3's kernels are written for."""

import torch

HEAD_DIM = 128
BLOCK_SIZE = 128  # tokens in a block, which is also one cache page
TOPK = 16
CACHE_DTYPES = (torch.bfloat16, torch.float8_e4m3fn)
