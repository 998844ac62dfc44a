"""Lowers a scheduled graph to CUDA kernels, and compiles them."""
