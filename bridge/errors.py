"""dlbridge's own exceptions. Bad arguments raise BufferError, TypeError or ValueError."""


class CudaError(RuntimeError):
    """The CUDA driver is missing, or one of its calls failed."""


class CudaOutOfMemoryError(CudaError, MemoryError):
    """The driver has no memory left."""


class CompileError(RuntimeError):
    """NVRTC rejected the source; the message is its log."""
