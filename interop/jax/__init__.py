"""JAX: its adapter, and what lending it GPU memory takes."""
