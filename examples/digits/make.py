#!/usr/bin/env python3
"""Writes the model and the images beside this script. It needs TensorFlow."""

import gzip
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers

HERE = Path(__file__).parent
DIGITS = HERE / "../../crates/tapeflow/examples/train/digits"


def read(part: str) -> tuple[np.ndarray, np.ndarray]:
    images, labels = (
        np.frombuffer(gzip.decompress((DIGITS / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8)
        for name in ("images-idx3", "labels-idx1")
    )
    return images[16:].reshape(-1, 8, 8, 1) * 15, labels[8:]


if __name__ == "__main__":
    for index, (image, label) in enumerate(zip(*read("t10k"), strict=True)):
        tf.io.write_file(f"{HERE}/images/{label}/{index:03}.png", tf.io.encode_png(image))

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((8, 8, 1), name="image"),
            layers.Rescaling(1 / 255),
            layers.Conv2D(16, 3, padding="same", activation="relu"),
            layers.Conv2D(16, 3, strides=2, padding="same", activation="relu"),
            layers.Flatten(),
            layers.Dropout(0.2),
            layers.Dense(5, "softmax"),
        ],
        name="digits",
    )
    optimizer = keras.optimizers.Adam(0.005)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    x, y = read("train")
    model.fit(x[y < 5], y[y < 5], epochs=10, verbose=0)
    model.save(HERE / "model.keras")
