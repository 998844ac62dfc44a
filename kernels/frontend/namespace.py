"""The ops by name, for the code that the op table itself imports: gradient rules and operators."""

from dlbridge.registry import ops as xp

__all__ = ["xp"]
