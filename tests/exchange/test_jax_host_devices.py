"""JAX numbers its host devices, which DLPack does not."""

import pytest
from fresh_interpreter import run_script


def test_arrays_go_to_and_stay_on_their_device():
    pytest.importorskip("jax")
    run_script("""
        import os
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
        import jax, numpy as np
        import dlbridge as db

        first, second = jax.devices("cpu")
        host = db.to_numpy(np.arange(4, dtype="f"), copy=True)
        x = db.to_jax(host, device=second)
        assert x.unsafe_buffer_pointer() == host.ctypes.data
        for array, device in [
            (x, second),
            (db.to_jax(x, copy=True), second),
            (db.to_jax(x, device="cpu"), second),
            (db.to_jax(x, device=first), first),
            (db.to_jax(x, device=first, copy=True), first),
            (db.to_jax(host, device=second, copy=True), second),
            (db.abs(x), second),
            (db.fuse(lambda x: (-x, x * 1))(x)[1], second),
            (db.wrap(np.abs, "numpy")(x), second),
            (db.wrap(jax.numpy.abs, "jax", copy=True)(x), second),
        ]:
            assert (array.device, (array + 1).tolist()) == (device, [1, 2, 3, 4])
    """)
