"""Holds `tapeflow run` to Keras's own results."""

import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf


@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
def test_a_recurrent_model_takes_many_rows_in_batches(tapeflow, k, cell):
    # The wide layer makes the rows too large for one batch.
    layers = [getattr(k.layers, cell)(3), k.layers.Dense(100_000), k.layers.Dense(2)]
    model = k.Sequential([k.Input([4, 2]), *layers])
    model.export("model")
    x = np.random.default_rng(0).normal(size=(100, 4, 2)).astype(np.float32)
    np.savez("x.npz", x=x)
    tapeflow("run model --inputs x.npz --output y.npz --profile trace.json")

    (found,) = np.load("y.npz").values()
    np.testing.assert_allclose(found, model(x), rtol=1e-3, atol=1e-6)
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    # Each call transposes its rows once, to put time first.
    assert sum(event["name"] == "Transpose" for event in events) > 1


@pytest.mark.parametrize(("steps", "is_rolled"), [(9, False), (5000, True)])
def test_a_recurrent_layer_is_unrolled_as_far_as_that_pays(tapeflow, steps, is_rolled):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.GRU(3, return_sequences=True), keras.layers.GlobalAveragePooling1D()]
    model = keras.Sequential([keras.Input([steps, 2]), *layers])
    model.export("model")
    x = tf.constant(np.random.default_rng(0).normal(size=(2, steps, 2)), tf.float32)
    np.savez("x.npz", x=x)
    tapeflow("run model --inputs x.npz --output y.npz --profile trace.json")
    tapeflow("grad model --inputs x.npz --output dx.npz")

    with tf.GradientTape() as tape:
        tape.watch(x)
        y = tf.function(model)(x)
    (found,) = np.load("y.npz").values()
    np.testing.assert_allclose(found, y, rtol=1e-3, atol=1e-6)
    (slopes,) = (array for array in np.load("dx.npz").values() if array.shape == x.shape)
    np.testing.assert_allclose(slopes * steps, tape.gradient(y, x) * steps, rtol=0, atol=1e-4)
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert any(event["name"] == "While" for event in events) == is_rolled


def test_a_loop_whose_step_holds_a_branch_is_not_unrolled(tapeflow):
    w = tf.constant([[0.5, -1.0], [1.0, 0.25]])

    def step(h):
        h = tf.tanh(h @ w)
        return tf.cond(tf.reduce_sum(h) > 0, lambda: h - 0.25, lambda: h + 0.5)

    @tf.function(input_signature=[tf.TensorSpec([1, 2])])
    def steps(x):
        return tf.while_loop(lambda i, _: i < 6, lambda i, h: (i + 1, step(h)), (0, x))[1]

    tf.saved_model.save(tf.Module(), "model", steps)
    x = np.array([[0.3, -0.8]], "float32")
    np.savez("x.npz", x=x)
    tapeflow("run model --inputs x.npz --output y.npz --profile trace.json")
    (found,) = np.load("y.npz").values()
    np.testing.assert_allclose(found, steps(x), rtol=1e-4)
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert any(event["name"] == "While" for event in events)
