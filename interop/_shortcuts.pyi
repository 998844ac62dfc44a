from typing import Any

import cupy
import jax
import numpy as np
import tensorflow as tf
import torch

def to_torch(
    x: object,
    /,
    *,
    copy: bool | None = False,
    device: object = None,
    stream: object = None,
    allow_readonly: bool = False,
) -> torch.Tensor: ...
def to_cupy(
    x: object,
    /,
    *,
    copy: bool | None = False,
    device: object = None,
    stream: object = None,
    allow_readonly: bool = False,
) -> cupy.ndarray: ...
def to_numpy(
    x: object,
    /,
    *,
    copy: bool | None = False,
    device: object = None,
    stream: object = None,
    allow_readonly: bool = False,
) -> np.ndarray[Any, Any]: ...
def to_jax(
    x: object,
    /,
    *,
    copy: bool | None = False,
    device: object = None,
    stream: object = None,
    allow_readonly: bool = False,
) -> jax.Array: ...
def to_tensorflow(
    x: object,
    /,
    *,
    copy: bool | None = False,
    device: object = None,
    stream: object = None,
    allow_readonly: bool = False,
) -> tf.Tensor: ...
