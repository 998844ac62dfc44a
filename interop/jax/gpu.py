"""What lending GPU memory to JAX takes beyond DLPack: its compute stream, and a guard against donation."""

import functools
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np

from dlbridge.gpu._streams import Stream, as_stream


def _ask_a_computation(device: Any) -> int:
    from jax.experimental.buffer_callback import buffer_callback

    found: list[int] = []
    report = buffer_callback(
        lambda context, *_: found.append(context.stream),
        jax.ShapeDtypeStruct((1,), np.float32),
        has_side_effect=True,
    )
    jax.jit(report)(jax.device_put(np.zeros(1, np.float32), device)).block_until_ready()
    return found[0]


@functools.cache
def compute_stream(device: Any) -> Stream:
    """The stream that runs all of a device's computations. JAX lets go of a buffer once they are queued."""
    try:
        with ThreadPoolExecutor(1) as fresh_thread:  # outside any trace or mesh that the caller is in
            return as_stream(fresh_thread.submit(_ask_a_computation, device).result())
    except Exception as error:
        raise BufferError(
            f"JAX {jax.__version__} does not tell which stream computes on {device}, so memory lent to it "
            "could be reused too early; upgrade JAX, or wait for the GPU, pass stream=-1, and keep the "
            "source array until JAX's results are ready"
        ) from error


def _let_go(hold: list[object], shard: Any) -> None:
    hold.clear()
    shard.delete()  # JAX would otherwise keep it, and so the memory, until its next call


def refuse_donation(array: Any, export: Callable[[Any, int | None], object], stream: int | None) -> None:
    """XLA on a GPU writes into a donated buffer whoever owns it, unless the buffer has been exported.

    An export keeps its array alive, so it is made from a second array over the same buffer.
    """
    shard = array.addressable_data(0)
    weakref.finalize(array, _let_go, [export(shard, stream)], shard).atexit = False
