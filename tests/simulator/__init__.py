"""A simulated CUDA driver with two devices, so that the CUDA tests run with no GPU."""
