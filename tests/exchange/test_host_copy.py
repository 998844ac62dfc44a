"""The host copy against NumPy's, on generated layouts. Guard pages catch any access past an array."""

import ctypes
import math
import mmap
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from fresh_interpreter import run_script

import dlbridge as db
from dlbridge._host_copy import copy_into

DTYPES = [np.uint8, np.uint8, np.uint16, np.uint32, np.uint64, np.complex128]
LENGTHS = [1, 2, 3, 3, 4, 4, 5, 7, 8, 15, 16, 17, 31, 33, 64, 100, 129, 260, 1001]
NOISE = np.random.default_rng(0).integers(0, 256, 1 << 24, np.uint8)


def guarded(nbytes, rng):
    """Random bytes that start or end at a page that may not be touched, or else are misaligned."""
    page = mmap.PAGESIZE
    inner = (nbytes // page + 2) * page
    pages = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for start in (0, page + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + start), page, 0) == 0
    memory = pages[page + rng.choice([0, inner - nbytes, inner - nbytes, rng.randrange(16)]) :][:nbytes]
    memory[:] = np.resize(NOISE[rng.randrange(999) :][: nbytes or 1], nbytes)
    return memory


def laid_out(shape, dtype, rng, oddness, may_repeat=False):
    """An array and the bytes that it spans. Its axes may be permuted, reversed, padded or broadcast."""
    order = list(range(len(shape)))
    if rng.random() < 2 * oddness:
        rng.shuffle(order)
    itemsize = step = np.dtype(dtype).itemsize
    strides = [0] * len(shape)
    for axis in reversed(order):
        if may_repeat and rng.random() < oddness / 4:
            continue
        if rng.random() < oddness / 2:
            step = rng.choice([2 * step, 3 * step, step + itemsize])
        strides[axis] = -step if rng.random() < oddness else step
        step *= shape[axis]
    reaches = [(length - 1) * stride for length, stride in zip(shape, strides, strict=True)]
    memory = guarded(sum(map(abs, reaches)) + itemsize, rng)
    return np.ndarray(shape, dtype, memory, -sum(min(reach, 0) for reach in reaches), strides), memory


def check(target, memory, source):
    expected = memory.copy()
    offset = target.ctypes.data - memory.ctypes.data
    np.ndarray(target.shape, target.dtype, expected, offset, target.strides)[...] = source
    copy_into(db.from_dlpack(target), db.from_dlpack(source))
    assert np.array_equal(memory, expected), (source.dtype, source.shape, source.strides, target.strides)


def check_generated(seed, count, fewest, most):
    rng = random.Random(seed)
    while count:
        shape, dtype = rng.choices(LENGTHS, k=rng.randrange(6)), rng.choice(DTYPES)
        if fewest <= math.prod(shape) * np.dtype(dtype).itemsize <= most:
            count -= 1
            source, _ = laid_out(shape, dtype, rng, 0.3, may_repeat=True)
            check(*laid_out(shape, dtype, rng, rng.choice([0, 0, 0.3])), source)


@pytest.mark.parametrize("seed", range(4))
def test_small_layouts(seed):
    check_generated(seed, 1500, 0, 40_000)


@pytest.mark.parametrize("threads", ["1", "2", "5"])
def test_large_layouts(threads, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    check_generated(threads, 80, 100_000, 2_000_000)


def test_several_threads_copy_at_once(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    with ThreadPoolExecutor(4) as callers:
        list(callers.map(lambda seed: check_generated(seed, 15, 600_000, 1_500_000), range(4)))


IMAGE_VIEWS = {
    "channels reversed": lambda x: x[..., ::-1],
    "last channel dropped": lambda x: x[..., :-1],
    "one channel": lambda x: x[..., -1],
    "mirrored": lambda x: x[:, ::-1],
    "all reversed": lambda x: x[::-1, ::-1, ::-1],
    "halved": lambda x: x[::2, ::2],
    "planes": lambda x: x.transpose(2, 0, 1),
    "reversed planes": lambda x: x[:, ::-1, ::-1].transpose(2, 0, 1),
    "from planes": lambda x: x.reshape(x.shape[::-1]).transpose(1, 2, 0),
    "rotated": np.rot90,
    "grey": lambda x: np.broadcast_to(x[..., :1], x.shape),
}


@pytest.mark.parametrize("view", IMAGE_VIEWS.values(), ids=IMAGE_VIEWS)
def test_images_of_every_width_and_depth(view):
    rng = random.Random(0)
    for dtype in DTYPES[1:5]:
        for channels in (2, 3, 4, 5, 9, 17):
            for width in range(30, 52, 3):
                source = view(laid_out((19, width, channels), dtype, rng, 0)[0])
                check(*laid_out(source.shape, dtype, rng, 0), source)


@pytest.mark.parametrize("dtype", DTYPES[1:5])
@pytest.mark.parametrize("channels", [2, 3, 4])
def test_pixels_and_planes_whose_last_tile_has_any_length(channels, dtype):
    rng = random.Random(0)
    tile, line = 16384 // channels // np.dtype(dtype).itemsize, 64 // np.dtype(dtype).itemsize
    for count in (line - 1, line, line + 1, tile, tile + 1, tile + line - 1, tile + line, 9 * tile + 70):
        pixels = laid_out((3, count, channels), dtype, rng, 0)[0].transpose(0, 2, 1)
        check(*laid_out(pixels.shape, dtype, rng, 0), pixels[::-1])
        planes = laid_out((3, channels, count), dtype, rng, 0)[0].transpose(0, 2, 1)
        check(*laid_out(planes.shape, dtype, rng, 0), planes[..., ::-1])


@pytest.mark.parametrize("lanes", [3, 5, 9, 33, 300, 5000])
def test_items_of_any_size(lanes):
    values = NOISE[: 35 * lanes * 8].reshape(5, 7, lanes * 8)
    items = db.from_dlpack(values).view(f"uint64_x{lanes}")[..., 0]
    copy = db.require(items.T[::-1], layout="C", copy=None)
    assert np.array_equal(copy[..., None].view("uint8"), values.transpose(1, 0, 2)[::-1])


def test_the_most_dimensions():
    source = NOISE[: 1 << 16].reshape((2,) * 16 + (1,) * 48).T[..., ::-1]
    assert np.array_equal(db.to_numpy(source, copy=True), source)


def test_copy_into_refuses_what_it_would_get_wrong():
    x = np.zeros(8, np.float32)
    frozen = np.broadcast_to(x[:4], 4)
    for target, source in [(x[:4], x[3:7]), (x[:4], x[5:]), (x[:2], x[4:].view(np.float64)), (frozen, x[4:])]:
        with pytest.raises(ValueError, match="cannot copy"):
            copy_into(db.from_dlpack(target), db.from_dlpack(source))


def test_only_a_large_copy_starts_threads_and_data_loader_workers_can_copy():
    run_script(
        """
        import numpy as np, torch, dlbridge as db
        from test_threads import pool_threads
        frame = np.random.default_rng(0).integers(0, 256, (720, 1280, 3), np.uint8)[..., ::-1]
        db.to_numpy(frame[:100], copy=True)
        assert pool_threads() == 0
        expected = db.to_torch(frame, copy=None)
        assert pool_threads() == 2 and np.array_equal(expected, frame)
        loader = torch.utils.data.DataLoader(
            [frame] * 4, None, num_workers=2, multiprocessing_context="fork",
            collate_fn=lambda x: db.to_torch(x, copy=None),
        )
        assert [torch.equal(each, expected) for each in loader] == [True] * 4
        """,
        OMP_NUM_THREADS="3",
    )
