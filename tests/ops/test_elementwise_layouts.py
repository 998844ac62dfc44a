"""Broadcasting, strides, alignment, tiling and `out`, whatever the op."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ops_support import assert_close, element_strides, sample, seeded, shapes, views

import dlbridge as db
from dlbridge.kernels.cuda import compiler
from dlbridge.kernels.cuda import index_space as iteration


@seeded(60)
@given(data=st.data(), shape=shapes, dtype=st.sampled_from(["float32", "int16"]), with_out=st.booleans())
def test_any_views(device, data, shape, dtype, with_out):
    other = tuple(data.draw(st.sampled_from([extent, extent, 1])) for extent in shape)
    a, b = data.draw(views(shape, dtype)), data.draw(views(other[data.draw(st.integers(0, 1)) :], dtype))
    out = device.put(data.draw(views(shape, dtype))) if with_out else None
    assert_close(device.call(db.subtract, a, b, out=out), a - b)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_every_tail_length(device, dtype):
    for length in [*range(19), 2047, 2048, 2049, 4096 + 15, 8193]:
        x = sample(length, dtype)
        assert_close(device.call(db.add, x, x), x + x)


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32"])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 80, 144),
        (3, 67, 131),
        (2, 3, 1104),
        (2, 1104, 3),
        (2, 3, 1101),
        (1, 1101, 3),
        (1, 7, 300),
        (9, 4, 5),
    ],
)
def test_transposing_copy(device, shape, dtype):
    x = sample(shape, dtype).transpose(0, 2, 1)
    assert_close(device.call(db.copy, x, layout="C"), x)


@pytest.mark.parametrize("shape", [(48, 80), (2, 1040), (1040, 4)], ids=str)
def test_transposed_inputs_of_different_widths(device, shape):
    a, b, c = sample(shape), sample(shape[::-1], "float64").T, sample(shape[::-1], "int8").T
    assert_close(device.call(db.fuse(lambda a, b, c: a < b + c), a, b, c), a < b + c)


def test_pitched_frames_to_normalized_planes(device):
    @db.fuse
    def normalize(frames, mean, scale):
        return db.copy(db.astype((frames / 255 - mean) * scale, "float16"), layout="C")

    frames = sample((2, 5, 128, 3), "uint8")[:, :, :112].transpose(0, 3, 1, 2)
    mean, scale = sample((3, 1, 1)), sample((3, 1, 1), seed=1)
    result = normalize(*map(device.put, (frames, mean, scale)))
    assert result.flags.c_contiguous
    assert_close(
        device.get(result), ((frames / np.float32(255) - mean) * scale).astype(np.float16), atol=1e-6
    )


def test_results_keep_the_axis_order_of_their_inputs(device):
    channels_last = device.put(sample((2, 4, 5, 3)).transpose(0, 3, 1, 2))
    bias = device.put(sample((3, 1, 1)))
    assert db.add(bias, channels_last).strides == channels_last.strides
    assert element_strides(db.negative(channels_last[:, :, ::2])) == (30, 1, 15, 3)


def test_empty_operands(device):
    assert device.call(db.add, sample((0, 3)), sample(3)).shape == (0, 3)


@pytest.mark.parametrize("op", [db.negative, db.gelu, db.sigmoid, db.softmax])
def test_out_may_overlap_an_operand(device, op):
    values = sample(3000)
    for source, target in [(slice(None), slice(None)), (slice(0, -4), slice(4, None))]:
        x = device.put(values.copy())
        op(x[source], out=x[target])
        assert_close(device.get(x)[target], op(values[source]), atol=1e-6)


def test_a_bad_out_is_refused_before_anything_is_written(device):
    x = device.put(sample((2, 3)))
    overlapping = np.lib.stride_tricks.as_strided(np.zeros(3, np.float32), (2, 3), (0, 4))
    for out, error, message in [
        (np.zeros((2, 3)), TypeError, "float64"),
        (np.zeros((4, 2, 3), np.float32), ValueError, r"\(4, 2, 3\)"),
        (overlapping, ValueError, "overlaps itself"),
    ]:
        out = device.put(out)
        for call in (db.exp, db.copy, db.softmax):
            with pytest.raises(error, match=message):
                call(x, out=out)
        assert not device.get(out).any()


def test_operand_errors():
    with pytest.raises(ValueError, match=r"\(2, 3\) and \(4,\)"):
        db.add(sample((2, 3)), sample(4))
    with pytest.raises(TypeError, match="x2, not None"):
        db.add(sample(2), None)


def test_a_new_shape_or_scalar_is_not_a_new_kernel(cuda, monkeypatch):
    sources, load = set(), compiler.load_kernel
    monkeypatch.setattr(
        compiler, "load_kernel", lambda source, *rest: sources.add(source) or load(source, *rest)
    )
    for shape in [(), (5,), (7, 11), (3, 1000, 2)]:
        db.hypot(cuda.cupy(sample(shape)), float(len(shape)))
    assert len(sources) == 1


def test_64_bit_indexing_on_small_arrays(cuda, monkeypatch):
    monkeypatch.setattr(iteration, "_INT32_LIMIT", 0)
    x = sample((3, 43, 47))[:, ::-1]
    on_device = cuda.cupy(x)
    assert_close(cuda.read(db.negative(on_device)), -x)
    assert_close(cuda.read(db.copy(on_device, layout="F")), x)
    assert_close(cuda.read(db.argmax(on_device)), x.argmax())
    assert_close(cuda.read(db.max(on_device, axis=1)), x.max(1))
    assert_close(cuda.read(db.softmax(on_device)), db.softmax(x))


@pytest.mark.device_only
def test_more_than_2_to_the_31_elements(cuda):
    import torch

    rows, columns = 46349, 46351
    x = torch.randint(0, 100, (rows, columns), dtype=torch.uint8, device="cuda")
    x[-1, -2] = 200
    assert torch.equal(db.add(x, x[0]), x + x[0])
    assert torch.equal(db.copy(x.T, layout="C"), x.T.contiguous())
    assert torch.equal(db.max(x, axis=0), x.amax(0))
    assert torch.equal(db.max(x, axis=1), x.amax(1))
    assert db.argmax(x).item() == rows * columns - 2
    assert db.sum(x).item() == sum(part.sum().item() for part in x.split(4096))
