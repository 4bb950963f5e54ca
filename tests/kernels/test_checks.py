import torch

from profile_run.kernels.checks import is_aligned


def test_alignment_covers_the_address_and_only_the_outer_strides():
    pool = torch.empty(4, 2, 24, dtype=torch.uint8)
    assert is_aligned(pool)
    assert not is_aligned(pool, outer_axes=2)
    assert not is_aligned(pool[:, :, 8:], outer_axes=0)
    assert not is_aligned(pool.view(8, 24))
