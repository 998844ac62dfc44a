"""Pickles of users' kernels name this module, so it stays where it is."""

from dlbridge.kernels.user._kernel import Kernel

__all__ = ["Kernel"]
