"""Eager ops: one table, planned and rendered for CUDA, or run through NumPy."""
