"""NumPy, JAX, TensorFlow and Arrow arrays whose raw memory is not what they show."""

import warnings

import numpy as np
import pytest
from fresh_interpreter import run_script

import dlbridge as db

every_copy_mode = pytest.mark.parametrize("copy", [False, None, True])


class Metres(np.ndarray):
    def __array_ufunc__(self, *args, **kwargs):
        return NotImplemented


@every_copy_mode
@pytest.mark.parametrize(
    ("array", "message"),
    [
        (np.ma.array([1, 2], mask=[0, 1]), "filled"),
        (np.ma.masked, "filled"),
        (np.ones(2).view(Metres), "units"),
    ],
    ids=["masked", "masked constant", "units"],
)
def test_numpy_subclass_with_a_meaning_of_its_own(array, message, copy):
    with pytest.raises(BufferError, match=message):
        db.to_torch(array, copy=copy)


def test_plain_numpy_subclasses_are_shared(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        matrix = np.matrix([[1, 2]])
    for array in (matrix, np.memmap(tmp_path / "values", np.int32, "w+", shape=2)):
        assert db.to_torch(array).data_ptr() == array.ctypes.data


def test_numpy_cannot_resize_what_is_shared():
    array = np.ones(3)
    _shared = db.to_torch(array)
    with pytest.raises(ValueError, match="cannot resize"):
        array.resize(1000)


@every_copy_mode
def test_jax_values_without_plain_memory(jax, copy):
    deleted = jax.numpy.ones(2) + 1
    deleted.delete()
    donated = jax.numpy.ones(2) + 1
    jax.jit(lambda x: x + 1, donate_argnums=0)(donated)
    for array, message in [
        (deleted, "deleted"),
        (donated, "donated"),
        (jax.random.key(0), "key_data"),
        (jax.numpy.ones(2, "int4"), "S4"),
    ]:
        with pytest.raises(BufferError, match=message):
            db.to_numpy(array, copy=copy)
    for transform in (jax.jit, jax.grad, jax.vmap):
        with pytest.raises(BufferError, match="traced"):
            transform(lambda x: db.to_numpy(x, copy=copy))(jax.numpy.ones(2))


def test_jax_result_is_waited_for(jax):
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 200, lambda _, total: total + jax.numpy.sign(total), x))
    assert (db.to_numpy(slow(jax.numpy.ones(1 << 18))) == 201).all()


def test_jax_arrays_that_are_deleted_or_on_several_devices():
    pytest.importorskip("jax")
    run_script(
        """
        import itertools, jax, numpy as np, pytest
        from jax.sharding import Mesh, NamedSharding, PartitionSpec
        import dlbridge as db

        values, mesh = np.arange(1 << 16, dtype=np.int32), Mesh(jax.devices(), "x")
        sharded = jax.device_put(values, NamedSharding(mesh, PartitionSpec("x")))
        with pytest.raises(BufferError, match="sharded"):
            db.to_numpy(sharded)
        assert np.array_equal(db.to_numpy(sharded, copy=None), values)

        places = (*jax.devices(), NamedSharding(mesh, PartitionSpec()))
        for place, dtype in itertools.product(places, ["int32", "bfloat16"]):
            values = np.ones(1 << 16, dtype)
            array = jax.device_put(values, place) + 1
            view = db.to_numpy(array)
            array.delete()
            reused = jax.block_until_ready([jax.device_put(values, place) * 0 for _ in range(4)])
            assert np.array_equal(view, values + 1)
        """,
        JAX_PLATFORMS="cpu",
        JAX_NUM_CPU_DEVICES="2",
    )


@every_copy_mode
def test_tensorflow_values_without_plain_memory(tf, copy):
    variant = tf.raw_ops.OptionalNone()
    for array in (tf.constant(["a"]), tf.Variable(1.0).handle, variant, tf.zeros(2, tf.qint8)):
        with pytest.raises(BufferError, match=f"cannot share {array.dtype.name} tensors"):
            db.to_numpy(array, copy=copy)
    for array in (tf.sparse.eye(2), tf.ragged.constant([[1], [2, 3]])):
        with pytest.raises(BufferError, match="dense tensor"):
            db.to_numpy(array, copy=copy)
    with pytest.raises(BufferError, match=r"outside tf\.function"):
        tf.function(lambda x: db.to_numpy(x, copy=copy), autograph=False)(tf.ones(2))


def arrow_tensors(pa, rows, dtype):
    storage = pa.array(rows, pa.list_(dtype, 2))
    return pa.ExtensionArray.from_storage(pa.fixed_shape_tensor(dtype, [2]), storage)


@every_copy_mode
def test_arrow_nulls(pa, copy):
    for array in (
        pa.array([1, None]),
        pa.array([True, None]),
        pa.chunked_array([[1, None]]),
        arrow_tensors(pa, [[1, 2], None], pa.int8()),
        arrow_tensors(pa, [[1, None]], pa.int8()),
    ):
        with pytest.raises(BufferError, match="1 nulls"):
            db.to_numpy(array, copy=copy)
    with pytest.raises(BufferError, match=r"nulls|chunks"):
        db.to_numpy(pa.chunked_array([[True], [None, False]]), copy=copy)


@every_copy_mode
def test_arrow_types_that_encode_their_values(pa, copy):
    for array in (
        pa.array([5, 7]).dictionary_encode(),
        pa.array([1], pa.timestamp("s")),
        pa.array([1], pa.decimal128(5, 2)),
        pa.array(["a"]),
        pa.RunEndEncodedArray.from_arrays([3], [7]),
        arrow_tensors(pa, [[True, False]], pa.bool_()),
    ):
        with pytest.raises(BufferError, match="not a plain number"):
            db.to_numpy(array, copy=copy)


def test_arrow_arrays_that_a_copy_puts_right(pa):
    for array in (
        pa.array([True, False, True])[1:],
        pa.chunked_array([[1], [2, 3]]),
        pa.chunked_array([[True], [False]]),
        pa.chunked_array([], pa.int8()),
    ):
        with pytest.raises(BufferError, match="copy=None"):
            db.to_numpy(array)
        assert db.to_torch(array, copy=None).tolist() == array.to_pylist()


def test_arrow_slices_are_shared(pa):
    for array in (
        pa.array([None, 1, 2, 3])[2:],
        pa.chunked_array([[1, 2, 3]])[1:],
        arrow_tensors(pa, [[1, None], [3, 4], [5, 6]], pa.int8())[1:],
    ):
        with db.trace() as events:
            view = db.to_numpy(array)
        assert (view.tolist(), view.flags.writeable) == (array.to_pylist(), False)
        assert [event.kind for event in events] == ["share"]
