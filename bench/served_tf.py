"""Exports the models of served.py, whose inputs are strings, with inputs for each."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

L, RNG = keras.layers, np.random.default_rng(0)
LETTERS = np.array(list("abcdefghijklmnopqrstuvwxyzé"))
WORDS = sorted({"".join(RNG.choice(LETTERS, RNG.integers(3, 11))) for _ in range(110_000)})


def words(count: int) -> list[str]:
    """Common words are far commoner than rare ones, and some are in no vocabulary."""
    return [WORDS[int(len(WORDS) ** own) - 1] for own in RNG.random(count)]


def text() -> tuple[Any, list[bytes]]:
    """Reviews of about 200 words, with a vocabulary of 100,000."""
    vectorize = L.TextVectorization(vocabulary=WORDS[:100_000], output_sequence_length=250)
    layers = [L.Embedding(100_002, 64), L.GlobalAveragePooling1D(), L.Dense(64, "relu"), L.Dense(2)]
    model = keras.Sequential([keras.Input((1,), dtype="string"), vectorize, *layers])
    sentences = ([" ".join(words(10)).capitalize() for _ in range(20)] for _ in range(256))
    return (model, lambda x: model(x[:, None])), [". ".join(own).encode() for own in sentences]


def jpeg() -> tuple[Any, list[bytes]]:
    """MobileNetV2 on photos of 500 by 375."""
    model = keras.applications.MobileNetV2(weights=None)

    def decode(file: tf.Tensor) -> tf.Tensor:
        return tf.image.resize(tf.io.decode_jpeg(file, 3), [224, 224]) / 127.5 - 1

    def photo() -> bytes:
        smooth = tf.image.resize(RNG.uniform(20, 235, (24, 32, 3)), [375, 500], "bicubic").numpy()
        pixels = (smooth + RNG.normal(0, 6, smooth.shape)).clip(0, 255).astype(np.uint8)
        return bytes(tf.io.encode_jpeg(pixels, quality=90).numpy())

    def serve(x: tf.Tensor) -> tf.Tensor:
        return model(tf.map_fn(decode, x, fn_output_signature=tf.float32))

    return (model, serve), [photo() for _ in range(32)]


def examples() -> tuple[Any, list[bytes]]:
    """A ranking model: 13 numbers, 10 hashed categories, and a list of tags."""
    features = {f"n{i}": tf.io.FixedLenFeature([1], tf.float32, 0.0) for i in range(13)}
    features |= {f"c{i}": tf.io.FixedLenFeature([], tf.string, "") for i in range(10)}
    tables = [tf.Variable(RNG.normal(size=(10_000, 16)).astype("f")) for _ in range(11)]
    layers = [L.Dense(256, "relu"), L.Dense(128, "relu"), L.Dense(1)]
    model = keras.Sequential([keras.Input((13 + 11 * 16,)), *layers])

    def serve(x: tf.Tensor) -> tf.Tensor:
        own = tf.io.parse_example(x, features | {"tags": tf.io.VarLenFeature(tf.string)})
        ids = [tf.strings.to_hash_bucket_fast(own[f"c{i}"], 10_000) for i in range(10)]
        tags = own["tags"].with_values(tf.strings.to_hash_bucket_fast(own["tags"].values, 10_000))
        parts = [own[f"n{i}"] for i in range(13)] + list(map(tf.gather, tables, ids))
        return model(tf.concat([*parts, tf.nn.safe_embedding_lookup_sparse(tables[10], tags)], 1))

    def record() -> bytes:
        own = tf.train.Example()
        for i in range(13):
            own.features.feature[f"n{i}"].float_list.value.append(RNG.normal())
        for name, count in [*((f"c{i}", 1) for i in range(10)), ("tags", int(RNG.integers(9)))]:
            own.features.feature[name].bytes_list.value.extend(map(str.encode, words(count)))
        # NumPy drops the zero bytes that end a string, so a field that readers skip comes last.
        return bytes(own.SerializeToString()) + b"\x78\x01"

    return ([model, tables], serve), [record() for _ in range(256)]


def main() -> None:
    name, folder, *batches = sys.argv[1:]
    keras.utils.set_random_seed(0)
    (objects, serve), rows = {"text": text, "jpeg": jpeg, "examples": examples}[name]()
    root = tf.Module()
    root.objects = objects
    signature = tf.function(serve, [tf.TensorSpec([None], tf.string, "x")])
    tf.saved_model.save(root, str(Path(folder, "model")), signature)
    for batch in map(int, batches):
        np.savez(Path(folder, f"batch{batch}.npz"), x=np.resize(np.array(rows, "S"), batch))


if __name__ == "__main__":
    main()
