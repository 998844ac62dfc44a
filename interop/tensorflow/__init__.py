"""TensorFlow: its adapter, and its GPUs."""
