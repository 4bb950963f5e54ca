"""A choice between pointers that compiles for every GPU."""

import triton
import triton.language as tl


@triton.jit
def either(condition, first_ptr, second_ptr):
    if tl.target_info.is_hip():
        # Triton 3.6 cannot choose between pointers into different tensors on AMD. Integers lose their alignment.
        return tl.where(condition, first_ptr.to(tl.int64), second_ptr.to(tl.int64)).to(first_ptr.dtype)
    else:
        return tl.where(condition, first_ptr, second_ptr)
