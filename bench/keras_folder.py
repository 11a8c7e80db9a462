#!/usr/bin/env python3
"""Times `tapeflow train` beside Keras's `fit`, on Fashion-MNIST as a folder of PNG files.

Each side is a whole process, which loads one `.keras` file, trains it and saves it. Run this with a
Python that has TensorFlow.
"""

import argparse
import gzip
import os
import subprocess
import sys
import time
from pathlib import Path

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"


def prepare(source: Path, work: Path) -> None:
    """Writes the model, and the folders `photos`, `tenth` and `tenfold`."""
    import keras
    import numpy as np
    import tensorflow as tf
    from keras import layers

    images, labels = (
        np.frombuffer(gzip.decompress((source / f"train-{name}-ubyte.gz").read_bytes()), np.uint8)
        for name in ("images-idx3", "labels-idx1")
    )
    examples = zip(images[16:].reshape(-1, 28, 28, 1), labels[8:], strict=True)
    for index, (image, label) in enumerate(examples):
        file = work / f"photos/{label}/{index}.png"
        tf.io.write_file(str(file), tf.io.encode_png(image))
        copies = [f"tenfold/{label}/{copy}/{index}.png" for copy in range(10)]
        for name in copies + [f"tenth/{label}/{index}.png"] * (index % 10 == 0):
            (work / name).parent.mkdir(parents=True, exist_ok=True)
            (work / name).hardlink_to(file)

    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((28, 28, 1)), layers.Rescaling(1 / 255)])
    for filters in 32, 64:
        model.add(layers.Conv2D(filters, 3, activation="relu"))
        model.add(layers.MaxPooling2D())
    for layer in layers.Flatten(), layers.Dropout(0.5), layers.Dense(10, "softmax"):
        model.add(layer)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.save(work / "model.keras")


def fit(work: Path, epochs: int) -> None:
    import keras

    model = keras.models.load_model(work / "model.keras")
    training, validation = keras.utils.image_dataset_from_directory(
        work / "photos",
        color_mode="grayscale",
        image_size=(28, 28),
        validation_split=0.2,
        subset="both",
        seed=0,
    )
    history = model.fit(training, validation_data=validation, epochs=epochs, verbose=0).history
    model.save(work / "keras.keras")
    print(f"{history['val_accuracy'][-1]:.4f}")


def measure(name: str, command: list[str]) -> float:
    """Prints the time, the peak memory and the last word of a process, and gives the time."""
    start = time.perf_counter()
    process = subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    )
    assert process.stdout is not None
    words = process.stdout.read().split()
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - start
    if status != 0:
        sys.exit(f"{name} has failed")
    print(f"{name}: {seconds:.1f} s, {usage.ru_maxrss / 1024:.1f} MiB, accuracy {words[-1]}")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the folder of Fashion-MNIST's gzipped IDX files")
    parser.add_argument("work", type=Path, help="where to keep the images and the models")
    parser.add_argument("--bin", default="target/release/tapeflow")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--memory", action="store_true", help="an epoch on each size of folder")
    parser.add_argument("--part", choices=["prepare", "fit"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    work = options.work
    if options.part == "prepare":
        return prepare(options.source, work)
    if options.part == "fit":
        return fit(work, options.epochs)

    # This process stays small, since a child's peak memory starts from its parent's.
    again = [sys.executable, *sys.argv, "--part"]
    if not (work / "model.keras").exists():
        subprocess.run([*again, "prepare"], check=True)
    train = [options.bin, "train", f"{work}/model.keras", "--validation-split", "0.2"]
    train += ["--output", f"{work}/tuned.keras", "--force", "--data"]
    if options.memory:
        for folder in "tenth", "photos", "tenfold":
            measure(folder, [*train, f"{work}/{folder}"])
        return
    for _ in range(options.rounds):
        ours = measure("tapeflow", [*train, f"{work}/photos", "--epochs", str(options.epochs)])
        print(f"our time over Keras's: {ours / measure('Keras', [*again, 'fit']):.2f}", flush=True)


if __name__ == "__main__":
    main()
