"""Attention over a paged cache."""

from profile_run.kernels.attention.unified import unified_attention

__all__ = ["unified_attention"]
