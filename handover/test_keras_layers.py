"""Holds each of Keras's layers, read from each of its formats, to Keras itself."""

import inspect
import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tensorflow.compat.v2 as tf_of_keras_2
import tf_keras

ROWS = 6
ADAPTED = re.compile(r"\b(mean|variance|count|summary)\b")
WORDS = ["a", "dog", "The dog, a cat!", "é b", "cat sat", "Mat", "dog dog a"]
# Bases of other classes, and layers whose work is code or files that a model's file does not hold.
NOT_DATA = {"Layer", "Wrapper", "AbstractRNNCell", "Lambda", "DenseFeatures", "TFSMLayer"}
NOT_DATA |= {"FlaxLayer", "JaxLayer", "TorchModuleWrapper"}


@pytest.fixture(autouse=True)
def keras_2_finds_itself(monkeypatch):
    """Its `SpectralNormalization` asks for `tf.keras`, which is Keras 3."""
    monkeypatch.setattr(tf_of_keras_2, "keras", tf_keras)


def cases():
    for line in Path(__file__).with_name("keras_layers.txt").read_text("utf-8").splitlines():
        if line and not line.startswith("#"):
            marks, inputs, source = (part.strip() for part in line.split("|"))
            for k, other in (keras, "2"), (tf_keras, "3"):
                if other not in marks:
                    yield pytest.param(k, marks, inputs, source, id=f"{k.__name__}-{source[:60]}")


def array(spec, rng):
    kind, _, sizes = spec.rpartition(":")
    shape = (ROWS, *map(int, sizes.split(",")))
    if kind == "text":
        return rng.choice(WORDS, shape)
    if kind == "ids":
        ids = rng.integers(1, 9, shape)
        ids[::2, max(shape[1] - 2, 1) :] = 0
        return ids
    x = rng.uniform(0, 255, shape) if kind == "pixels" else rng.normal(size=shape)
    for row in x if kind == "padded" else []:
        row[rng.integers(2, 6) :] = 0
    return x.astype(np.float32)


def build(k, inputs, source):
    """The case's model, which ends in a random projection of all that the case makes."""
    rng = np.random.default_rng(0)
    k.utils.set_random_seed(0)
    arrays = {name: array(spec, rng) for name, spec in zip("xyz", inputs.split(), strict=False)}
    symbols = {
        name: k.Input(x.shape[1:], name=name, dtype=tf.constant(x).dtype.name)
        for name, x in arrays.items()
    }

    def adapted(layer):
        layer.adapt(tf.constant(arrays["x"][:4]))
        return layer

    def frozen(layer):
        layer.trainable = False
        return layer

    names = {"k": k, "tf": tf, "ops": keras.ops, "adapted": adapted, "frozen": frozen}
    made = tf.nest.flatten(eval(source, vars(k.layers) | names | symbols))
    flat = [k.layers.Flatten()(part) for part in made]
    joined = k.layers.Concatenate()(flat) if len(flat) > 1 else flat[0]
    model = k.Model(list(symbols.values()), k.layers.Dense(3)(joined))
    # Biases of zero and scales of one would hide much.
    for weight in model.weights:
        if isinstance(weight, keras.Variable | tf.Variable) and not ADAPTED.search(weight.name):
            value = np.asarray(weight)
            weight.assign(value + rng.uniform(0, 0.2, value.shape).astype(value.dtype))
    return model, arrays


def assert_close(found, expected, what):
    expected = np.asarray(tf.convert_to_tensor(expected))
    tolerance = 1e-4 * np.abs(expected).max(initial=0.1)
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance, err_msg=what)


def load(k, path):
    return k.models.load_model(path, compile=False)


def assert_agrees(tapeflow, model, arrays, path):
    inputs = [tf.constant(x) for x in arrays.values()]
    floats = {name: x for name, x in zip(arrays, inputs, strict=True) if x.dtype.is_floating}
    with tf.GradientTape() as tape:
        tape.watch(floats)
        output = model(inputs, training=False)
    of_inputs, of_weights = tape.gradient(output, (floats, model.trainable_weights))
    tapeflow(f"run {path} --inputs data.npz --output out.npz")
    assert_close(np.load("out.npz")["output_0"], output, "the output")
    tapeflow(f"grad {path} --inputs data.npz --output out.npz")
    found = dict(np.load("out.npz"))
    for name, expected in of_inputs.items():
        if expected is not None:
            assert_close(found[f"input/{name}"], expected, name)
    # Keras's own names of weights are not unique, so each gradient must be among ours.
    ours = [value for key, value in found.items() if key.startswith("variable/")]
    for weight, expected in zip(model.trainable_weights, of_weights, strict=True):
        if expected is not None:
            expected = np.asarray(tf.convert_to_tensor(expected))
            alike = [own for own in ours if own.shape == expected.shape]
            assert_close(
                min(alike, key=lambda x: np.abs(x - expected).max()), expected, weight.name
            )


@pytest.mark.parametrize(("version", "marks", "inputs", "source"), list(cases()))
def test_outputs_gradients_and_a_step_are_those_of_keras(tapeflow, version, marks, inputs, source):
    model, arrays = build(version, inputs, source)
    labels = np.random.default_rng(1).normal(size=(ROWS, 3)).astype(np.float32)
    np.savez("data.npz", labels=labels, **arrays)
    rate = 1e-7 if "pixels" in inputs else 0.02
    has_h5 = "-" not in marks and not (version is keras and "_" in marks)
    for extension in ["keras", "h5"][: 1 + has_h5]:
        model.save(f"model.{extension}")
        if "?" in marks if version is tf_keras else "!" in marks and extension == "h5":
            assert_agrees(tapeflow, model, arrays, f"model.{extension}")
            continue
        loaded = load(version, f"model.{extension}")
        assert_agrees(tapeflow, loaded, arrays, f"model.{extension}")

        options = f"--loss mse --optimizer sgd --learning-rate {rate} --no-shuffle"
        data = "--data data.npz --labels labels"
        tapeflow(f"train model.{extension} {data} {options} --output tuned.{extension}")
        tuned, before = load(version, f"tuned.{extension}"), loaded.get_weights()
        assert not np.array_equal(tuned.get_weights()[-1], before[-1])
        if "~" not in marks:
            loaded.compile(version.optimizers.SGD(rate), "mse", run_eagerly=True)
            loaded.train_on_batch([tf.constant(x) for x in arrays.values()], labels)
            for found, expected in zip(tuned.get_weights(), loaded.get_weights(), strict=True):
                if np.asarray(expected).dtype.kind == "f":
                    assert_close(found, expected, f"a weight from .{extension}")


def test_every_class_of_layers_has_a_case(k):
    classes = {
        own
        for own in vars(k.layers).values()
        if inspect.isclass(own) and issubclass(own, k.layers.Layer)
    }
    covered = set()
    for version, _, inputs, source in (case.values for case in cases()):
        if version is k:
            covered |= {type(layer) for layer in build(k, inputs, source)[0]._flatten_layers()}
    assert {own.__name__ for own in classes - covered} - NOT_DATA == set()
