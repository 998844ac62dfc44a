"""The ops as module attributes, so that functions.pyi can give each its signature."""

from dlbridge.kernels.operations import OPS

globals().update(OPS)
__all__ = sorted(OPS)
