"""TensorFlow's side of saved_models.py. `run` and `bench` do what tapeflow's commands do."""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import workloads as w

SIZE, CLASSES = 224, 1000
SEQUENCES, UNITS = (32, 100, 32), 128


def export_recurrent(name: str, folder: Path) -> None:
    """One recurrent layer and a dense one, as a SavedModel and as a Keras file."""
    import keras

    keras.utils.set_random_seed(0)
    inputs = keras.Input(SEQUENCES[1:])
    model = keras.Model(inputs, keras.layers.Dense(10)(getattr(keras.layers, name)(UNITS)(inputs)))
    model.export(str(folder / "model"), verbose=False)
    model.save(folder / "model.keras")
    source = w.Source()
    x, labels = source.uniform(*SEQUENCES), source.integers(10, SEQUENCES[0])
    np.savez(folder / "sequences.npz", x=x, labels=labels)


def export(name: str, folder: Path) -> None:
    """Random weights, with the statistics that they give, so that no value vanishes or grows."""
    import keras

    keras.utils.set_random_seed(0)
    model = getattr(keras.applications, name)(weights=None, classifier_activation=None)
    source = w.Source()
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(source.uniform(8, SIZE, SIZE, 3), training=True)
    model.export(str(folder / "model"), verbose=False)
    for batch in (1, 8):
        images = source.uniform(batch, SIZE, SIZE, 3)
        np.savez(folder / f"images{batch}.npz", x=images)
        np.savez(folder / f"data{batch}.npz", x=images, labels=source.integers(CLASSES, batch))


def step_of(mode: str, model: Any, arrays: Path) -> w.Step:
    data = {key: tf.constant(array) for key, array in np.load(arrays).items()}

    def logits() -> tf.Tensor:
        return next(iter(model.signatures["serving_default"](data["x"]).values()))

    def train() -> tf.Tensor:
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(data["labels"], logits())
            loss = tf.reduce_mean(losses)
        weights = model.signatures["serving_default"].trainable_variables
        for weight, gradient in zip(weights, tape.gradient(loss, weights), strict=True):
            if gradient is not None:
                delta = tf.convert_to_tensor(gradient)
                tf.raw_ops.ResourceApplyGradientDescent(var=weight.handle, alpha=1e-7, delta=delta)
        return loss

    if mode == "train":
        traced = tf.function(train, autograph=False).get_concrete_function()
        return lambda: float(traced())
    return lambda: float(logits().numpy()[0, 0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["export", "run", "bench", "train"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("argument", help="the architecture to export, or a file of arrays")
    args = parser.parse_args()
    if args.mode == "export" and args.argument in ("LSTM", "GRU"):
        return export_recurrent(args.argument, args.folder)
    if args.mode == "export":
        return export(args.argument, args.folder)
    model = tf.saved_model.load(str(args.folder / "model"))
    step = step_of(args.mode, model, Path(args.argument))
    if args.mode == "run":
        step()
    else:
        print(json.dumps(w.timings(step)))


if __name__ == "__main__":
    main()
