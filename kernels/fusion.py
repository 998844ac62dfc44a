"""Pickles of fused functions name this module, so it stays where it is."""

from dlbridge.kernels.frontend.fuse import fused_op

__all__ = ["fused_op"]
