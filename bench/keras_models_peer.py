"""The peers' side of keras_models.py: it exports the models, and times them."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import numpy as np

import workloads as w

BATCH, CLASSES, WORDS = 8, 10, 8000
APPLICATIONS = {
    "resnet50": "ResNet50",
    "mobilenet_v2": "MobileNetV2",
    "efficientnet_b0": "EfficientNetB0",
    "convnext_tiny": "ConvNeXtTiny",
}


def build(name: str) -> Any:
    import keras
    from keras import layers

    if name in APPLICATIONS:
        options = {"input_shape": (160, 160, 3), "classes": CLASSES, "classifier_activation": None}
        return getattr(keras.applications, APPLICATIONS[name])(weights=None, **options)
    if name == "unet":
        x = inputs = keras.Input((128, 128, 3))
        skips = []
        for width in (16, 32, 64):
            for _ in range(2):
                x = layers.Conv2D(width, 3, padding="same", activation="relu")(x)
            skips.append(x)
            x = layers.MaxPooling2D()(x)
        for width in (64, 32, 16):
            x = layers.Conv2DTranspose(width, 3, strides=2, padding="same")(x)
            x = layers.Conv2D(width, 3, padding="same")(layers.Concatenate()([x, skips.pop()]))
            x = layers.Activation("relu")(layers.BatchNormalization()(x))
        x = layers.GlobalAveragePooling2D()(x)
    elif name == "encoder":
        inputs = keras.Input((128,), dtype="int32")
        x = layers.Embedding(WORDS, 256)(inputs)
        for _ in range(4):
            x = layers.LayerNormalization()(x + layers.MultiHeadAttention(4, 64)(x, x))
            wide = layers.Dense(1024, activation="gelu")(x)
            x = layers.LayerNormalization()(x + layers.Dense(256)(wide))
        x = layers.GlobalAveragePooling1D()(x)
    else:
        inputs = keras.Input((128,), dtype="int32")
        x = layers.Embedding(WORDS, 128, mask_zero=True)(inputs)
        x = layers.Bidirectional(layers.LSTM(128))(x)
    return keras.Model(inputs, layers.Dense(CLASSES)(x))


def export(folder: Path) -> None:
    """Random weights, with the statistics that they give, so that no value vanishes or grows."""
    import keras

    keras.utils.set_random_seed(0)
    model, random = build(folder.name), np.random.default_rng(0)
    shape, takes_words = (BATCH, *model.input.shape[1:]), model.input.dtype == "int32"
    x = random.integers(1, WORDS, shape) if takes_words else random.uniform(-1, 1, shape)
    x = x.astype(model.input.dtype)
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(x, training=True)
    folder.mkdir(parents=True, exist_ok=True)
    model.export(str(folder / "model"), verbose=False)
    model.save(folder / "model.keras")
    np.savez(folder / "one.npz", x=x[:1])
    np.savez(folder / "batch.npz", x=x)
    np.savez(folder / "data.npz", x=x, labels=random.integers(0, CLASSES, BATCH))


def openvino_step(folder: Path, arrays: Path) -> w.Step:
    import openvino

    x = np.load(arrays)["x"]
    graph = openvino.convert_model(str(folder / "model"), input=[list(x.shape)])
    options = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    request = openvino.Core().compile_model(graph, "CPU", options).create_infer_request()
    return lambda: float(request.infer([x])[0][0, 0])


def tensorflow_step(folder: Path, arrays: Path) -> w.Step:
    import tensorflow as tf

    from saved_model_tf import step_of

    mode = "train" if "labels" in np.load(arrays) else "bench"
    return step_of(mode, tf.saved_model.load(str(folder / "model")), arrays)


def fit_step(folder: Path, arrays: Path) -> w.Step:
    """The compiled step that `fit` calls, without the work that `fit` does around an epoch."""
    import keras
    import tensorflow as tf

    model, data = keras.models.load_model(folder / "model.keras"), np.load(arrays)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.SGD(1e-7), loss)
    model.fit(data["x"], data["labels"], verbose=0)
    batches = iter(tf.data.Dataset.from_tensors((data["x"], data["labels"])).repeat())
    return lambda: float(model.train_function(batches)["loss"])


STEPS = {"openvino": openvino_step, "tensorflow": tensorflow_step, "fit": fit_step}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mode", choices=["export", *STEPS])
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    if args.mode == "export":
        return export(args.folder)
    # Each line of stdin names a file of arrays, and is answered with the time of a step on it.
    steps = {}
    for arrays in map(str.strip, sys.stdin):
        if arrays not in steps:
            steps[arrays] = STEPS[args.mode](args.folder, args.folder / arrays)
        print(w.timings(steps[arrays])["median_ms"], flush=True)


if __name__ == "__main__":
    main()
