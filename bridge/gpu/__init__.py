"""The CUDA driver, streams, release, and the policy that orders them."""
