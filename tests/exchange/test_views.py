"""Views against NumPy's answers."""

import math

import numpy as np
import pytest
import torch
from dlpack_structs import HandBuilt
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

import dlbridge as db

seeded = settings(max_examples=200, derandomize=True, deadline=None, database=None)
MEMORY = np.arange(1 << 15, dtype=np.int32)
shapes = st.lists(st.sampled_from([1, 2, 3, 4, 2, 3, 4, 0]), max_size=4).map(tuple)


@st.composite
def arrays(draw):
    """Mostly runs of compact axes, as that is where the answers differ, at any offset."""
    shape, strides, step = draw(shapes), [], 1
    for extent in reversed(shape):
        strides.insert(0, draw(st.sampled_from([step, step, step, -step, 2 * step, 0, 5])))
        step = strides[0] * extent
    offset = len(MEMORY) // 2 + draw(st.integers(0, 3))
    array = np.ndarray(shape, np.int32, MEMORY, 4 * offset, [4 * stride for stride in strides])
    return array.transpose(draw(st.permutations(range(len(shape))))) if draw(st.booleans()) else array


def assert_same_view(tensor, expected):
    found = db.to_numpy(tensor)
    assert (found.shape, found.dtype, found.tobytes()) == (expected.shape, expected.dtype, expected.tobytes())
    assert tensor.data_ptr == (expected.ctypes.data if expected.size else 0)
    assert tensor.is_compact_row_major == expected.flags.c_contiguous


def assert_agree(ours, numpys, refusal):
    try:
        expected = numpys()
    except ValueError:
        with pytest.raises(refusal):
            ours()
    else:
        assert_same_view(ours(), expected)


@seeded
@given(arrays())
def test_import_transpose_and_copy(array):
    tensor = db.from_dlpack(array)
    assert_same_view(tensor, array)
    assert_same_view(tensor.T, array.T)
    assert db.to_torch(array, copy=None).tolist() == array.tolist()


@seeded
@given(arrays(), st.data())
def test_indexing(array, data):
    index = data.draw(numpy_st.basic_indices(array.shape, allow_newaxis=True))
    items = index if isinstance(index, tuple) else (index,)
    assert_same_view(db.from_dlpack(array)[index], array[items if ... in items else (*items, ...)])


@pytest.mark.needs_numpy_2_1
@seeded
@given(arrays(), st.data())
def test_reshape(array, data):
    shape, rest = [], array.size
    for _ in range(data.draw(st.integers(0, 3))):
        shape.append(data.draw(st.sampled_from([factor for factor in range(1, 17) if rest % factor == 0])))
        rest //= shape[-1]
    shape.insert(data.draw(st.integers(0, len(shape))), data.draw(st.sampled_from([rest, -1])))
    assert_agree(
        lambda: db.from_dlpack(array).reshape(shape), lambda: array.reshape(shape, copy=False), BufferError
    )


@seeded
@given(arrays(), st.sampled_from(["uint8", "int16", "float32", "int64"]))
def test_view_as_another_dtype(array, dtype):
    def numpys():
        view = array.view(dtype)
        if view.size and any(
            stride % view.itemsize
            for stride, extent in zip(view.strides, view.shape, strict=True)
            if extent > 1
        ):
            raise ValueError("DLPack counts strides in elements")
        return view

    assert_agree(lambda: db.from_dlpack(array).view(dtype), numpys, ValueError)


@seeded
@given(arrays(), st.data())
def test_permute_dims(array, data):
    axes = [
        axis - data.draw(st.sampled_from([0, array.ndim]))
        for axis in data.draw(st.permutations(range(array.ndim)))
    ]
    assert_same_view(db.permute_dims(array, axes), array.transpose(axes))


@seeded
@given(arrays(), shapes, st.booleans())
def test_broadcast_to(array, shape, extend):
    if extend:
        shape = (*shape, *[3 if extent == 1 else extent for extent in array.shape])
    assert_agree(lambda: db.broadcast_to(array, shape), lambda: np.broadcast_to(array, shape), ValueError)


@seeded
@given(
    arrays().filter(np.ndim),
    st.integers(1, 4) | st.lists(st.integers(-5, 5), max_size=3),
    st.sampled_from([0, -1]),
)
def test_split(array, sections, axis):
    for part in range(sections if isinstance(sections, int) else len(sections) + 1):
        assert_agree(
            lambda part=part: db.split(array, sections, axis)[part],
            lambda part=part: np.split(array, sections, axis)[part],
            ValueError,
        )


def test_broadcast_is_read_only_if_elements_repeat():
    row = np.ones(3)
    assert [db.broadcast_to(row, shape).readonly for shape in [(1, 3), (2, 3)]] == [False, True]


@pytest.mark.parametrize(
    ("view", "error", "message"),
    [
        (lambda t: t[2], IndexError, "index 2 .* axis 0 of length 2"),
        (lambda t: t[:, -4], IndexError, "index -4 .* axis 1 of length 3"),
        (lambda t: t[2**70], IndexError, "out of range"),
        (lambda t: t[0, 0, 0], IndexError, "does not fit"),
        (lambda t: t[..., ...], IndexError, "does not fit"),
        (lambda t: t[::0], ValueError, "zero"),
        (lambda t: t[True], TypeError, "not bool"),
        (lambda t: t[torch.tensor(True)], TypeError, "mask"),
        (lambda t: t[torch.tensor([1])], TypeError, "not Tensor"),
        (lambda t: t[[0, 1]], TypeError, "not list"),
        (lambda t: t[0.0], TypeError, "not float"),
        (lambda t: t[(None,) * 63], ValueError, "at most 64"),
        (lambda t: t.reshape(4), ValueError, "cannot be reshaped"),
        (lambda t: t.reshape(0, 6), ValueError, "cannot be reshaped"),
        (lambda t: t.reshape(2**63 - 1, 2**63 - 1, 6), ValueError, "cannot be reshaped"),
        (lambda t: t[:0].reshape(3), ValueError, "cannot be reshaped"),
        (lambda t: t.reshape(-1, -1), ValueError, "cannot be reshaped"),
        (lambda t: t.reshape(-2, -3), ValueError, "cannot be reshaped"),
        (lambda t: t.reshape(2**64 + 6), ValueError, "overflows"),
        (lambda t: t.reshape(6, *[1] * 64), ValueError, "at most 64"),
        (lambda t: t[:0].reshape(0, -1), ValueError, "cannot be reshaped"),
        (lambda t: t[:0].reshape(0, 2**40, 2**40), BufferError, "overflows"),
        (lambda t: db.permute_dims(t, [0, 0]), ValueError, "once"),
        (lambda t: db.permute_dims(t, [0]), ValueError, "once"),
        (lambda t: db.permute_dims(t, [0, 2]), ValueError, "out of range"),
        (lambda t: db.broadcast_to(t, (-1, 2, 3)), ValueError, "cannot be broadcast"),
        (lambda t: db.broadcast_to(t, (2**61, 2, 3)), BufferError, "overflows"),
        (lambda t: db.split(t, 0), ValueError, "equal parts"),
        (lambda t: t.view("int4")[0], BufferError, "packed"),
        (lambda t: len(t[0, 0]), TypeError, "0-d"),
    ],
)
def test_refused(view, error, message):
    with pytest.raises(error, match=message):
        view(db.from_dlpack(np.ones((2, 3))))


def test_integers_of_other_frameworks_and_huge_slices():
    tensor = db.from_dlpack(np.arange(6).reshape(2, 3))
    assert tensor[np.int8(1), torch.tensor(-1)].item() == 5
    assert db.to_numpy(tensor[-(2**70) : 2**70 : 2**70]).tolist() == [[0, 1, 2]]
    assert [row[0].item() for row in tensor] == [0, 3]


def test_counts_near_the_limit_do_not_wrap():
    tensor = db.from_dlpack(HandBuilt((2, 2**58)))
    assert (tensor.view("uint8").shape, tensor.view("uint8").strides) == ((2, 2**60), (2**60, 1))
    assert math.prod(tensor[2:, 2**58 :].shape) == 0


def test_packed_view_of_torch_memory_stays_valid():
    x = torch.zeros(4, dtype=torch.uint8)
    nibbles = db.from_dlpack(x).view("int4")
    assert (nibbles.shape, nibbles.nbytes, nibbles.data_ptr) == ((8,), 4, x.data_ptr())


def test_views_of_device_memory(cuda):
    values = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    view = db.from_dlpack(cuda.torch(values)).reshape(6, 4)[::-2, 1:].T.view("int32")
    np.testing.assert_array_equal(cuda.read(db.to_cupy(view)), values.reshape(6, 4)[::-2, 1:].T.view("int32"))
