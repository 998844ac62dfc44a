# pyright: reportUnnecessaryTypeIgnoreComment=true
"""A user's program, for `make typecheck`. mypy and pyright must find fault with just the ignored lines."""

from typing import Any, assert_type

import numpy as np
import polars as pl
import torch
import xarray as xr
from numpy.typing import NDArray

import dlbridge as db


@db.fuse
def swish(x: torch.Tensor, beta: float) -> torch.Tensor:
    return db.multiply(x, db.sigmoid(db.multiply(beta, x)))


@db.fuse(static=["axis"])
def centred(x: torch.Tensor, *, axis: int) -> torch.Tensor:
    return x - db.mean(x, axis=axis, keepdims=True)


def smooth(x: NDArray[np.float32], weights: NDArray[Any], *, mode: str = "same") -> NDArray[Any]:
    return db.multiply(x, weights if mode == "same" else 1)


def doubled(x: NDArray[Any], *, out: NDArray[Any]) -> None:
    np.multiply(x, 2, out=out)


def ops(t: torch.Tensor, p: torch.nn.Parameter, x: NDArray[np.float32], own: db.Tensor) -> None:
    assert_type(db.add(t, x), torch.Tensor)
    assert_type(db.add(p, x), torch.Tensor)
    assert_type(db.add(1.0, t), torch.Tensor)
    assert_type(db.add(own, t), db.Tensor)
    assert_type(db.less(x, t), NDArray[Any])
    assert_type(db.add(x, 1, out=t), torch.Tensor)
    assert_type(db.concat([t, t], axis=0), torch.Tensor)
    db.sum(t, dim=0)  # type: ignore
    db.add(t)  # type: ignore


def conversions(t: torch.Tensor, x: NDArray[np.float32]) -> None:
    assert_type(db.convert(x, like=t), torch.Tensor)
    assert_type(db.to_torch(x), torch.Tensor)
    assert_type(db.empty((2, 3), like=t), torch.Tensor)
    assert_type(db.empty(2, like=torch.nn.Parameter(t)), torch.Tensor)
    assert_type(db.empty(2, like=x), NDArray[np.float32])
    assert_type(db.empty(2, like=x, dtype="int8"), NDArray[Any])
    assert_type(db.from_dlpack(t), db.Tensor)
    assert_type(db.to_torch({"x": x}), dict[str, torch.Tensor])
    assert_type(db.to_torch([x]), list[torch.Tensor])
    assert_type(db.convert({"x": x}, like=t), dict[str, torch.Tensor])
    db.kernel("", "k").forall(np.prod(x.shape))(t)


def columns(series: pl.Series, labelled: xr.DataArray, dataset: xr.Dataset, t: torch.Tensor) -> None:
    assert_type(db.add(series, 1), db.Tensor)
    assert_type(db.exp(labelled), db.Tensor)
    assert_type(db.add(t, series), torch.Tensor)
    assert_type(db.empty(2, like=labelled), db.Tensor)
    assert_type(db.to_torch(labelled), torch.Tensor)
    assert_type(db.to_torch(dataset), Any)


def functions(t: torch.Tensor, x: NDArray[np.float32]) -> None:
    assert_type(swish(t, 1.5), torch.Tensor)
    assert_type(swish(t, 1.5, out=t), torch.Tensor)
    assert_type(centred(t, axis=0), torch.Tensor)
    swish(t, gamma=1.5)  # type: ignore
    centred(t, axis="rows")  # type: ignore

    wrapped = db.wrap(smooth, "numpy")
    wrapped(t, t, mode="full")
    wrapped(t, weights=x)
    wrapped(t)  # type: ignore
    wrapped(t, t, mode=3)  # type: ignore
    wrapped(t, t, width=3)  # type: ignore
    db.wrap(doubled, "numpy", result=lambda x: x)(t)
    db.wrap(np.unwrap, "numpy")(t, period=2.0)
    db.wrap(torch.nn.Linear(2, 2), "torch")(x)
