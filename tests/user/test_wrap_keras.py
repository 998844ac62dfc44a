"""A Keras variable is no tf.Variable, and is treated as one."""

import numpy as np
import pytest

import dlbridge as db

tf = pytest.importorskip("tensorflow")
keras = pytest.importorskip("keras")


@pytest.mark.parametrize(
    "multiply",
    [db.wrap(np.multiply, "numpy"), db.wrap(tf.multiply, "tensorflow", backward=lambda grad, a, b: (b, a))],
)
def test_it_is_refused_under_a_tape(multiply):
    x, variable = tf.constant([2.0]), keras.Variable([3.0])
    with tf.GradientTape():
        with pytest.raises(BufferError, match=r"tf\.stop_gradient"):
            multiply(x, variable)
        assert multiply(x, tf.stop_gradient(variable)).numpy() == 6
    assert multiply(x, variable).numpy() == 6


def test_a_tensorflow_function_keeps_its_gradient():
    variable = keras.Variable([3.0])
    with tf.GradientTape() as tape:
        square = db.wrap(tf.square, "tensorflow")(variable)
    assert tape.gradient(square, variable).numpy() == 6
