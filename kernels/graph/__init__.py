"""The expression graph, and the scheduler that cuts it into kernels."""
