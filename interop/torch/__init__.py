"""PyTorch. This package loads with dlbridge, so only its modules may import torch."""
