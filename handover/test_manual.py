"""Runs the Python in the manual."""

import re
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# A new block fails here, until it has a name and a test.
EXPORT, WAY_BACK, EXPORT_FOR_TRAINING = (
    block for page in PAGES for block in re.findall(r"```python\n(.*?)```", page.read_text(), re.S)
)
TRAIN = "train model --data data.npz --labels y --loss mse --output tuned"
X, Y = (np.random.default_rng(0).normal(size=(16, *row)).astype("f4") for row in [(4, 3), (2,)])


def follow(block, model):
    exec(block, {"model": model, "tf": tf})


def served():
    (y,) = tf.saved_model.load("tuned").signatures["serving_default"](tf.constant(X)).values()
    return y


def mixed_model(k):
    layers = k.layers
    frozen = k.Sequential([layers.Dense(3), layers.BatchNormalization()])
    middle = [layers.Dropout(0.5), layers.LSTM(5), layers.BatchNormalization()]
    model = k.Sequential([k.Input((4, 3)), frozen, *middle, layers.Dense(2)])
    frozen.trainable = False
    # Training gives a model more variables: those of its optimizer and its metrics.
    model.compile("adam", "mse", metrics=["mae"])
    model.fit(X, Y, verbose=0)
    return model


@pytest.mark.parametrize("is_reloaded", [False, True])
def test_tuned_weights_go_back_to_keras(tapeflow, k, is_reloaded):
    model = mixed_model(k)
    follow(EXPORT if k is keras else re.search(r"in Keras 2, (.*)", EXPORT)[1], model)
    np.savez("data.npz", x=X, y=Y)
    tapeflow(f"{TRAIN} --learning-rate 0.1")
    if is_reloaded:
        model.save("model.keras")
        model = k.models.load_model("model.keras")
    assert np.abs(model(X) - served()).max() > 1e-2
    follow(WAY_BACK, model)
    np.testing.assert_allclose(model(X), served(), atol=1e-5)


def test_keras_3_exports_its_training_mode(tapeflow):
    keras.utils.set_random_seed(0)
    layers = keras.layers
    dense = layers.Dense(3, kernel_regularizer="l2", activity_regularizer="l2")
    middle = [dense, layers.BatchNormalization(), layers.Dropout(0.5), layers.Flatten()]
    model = keras.Sequential([keras.Input((4, 3)), layers.Dense(3), *middle, layers.Dense(2)])
    model.layers[0].trainable = False
    follow(EXPORT_FOR_TRAINING, model)
    np.savez("data.npz", x=X, y=Y)
    done = tapeflow(f"{TRAIN} --optimizer sgd --epochs 3 --batch-size 8 --no-shuffle")
    assert "constraints and a mask" in done.stderr

    # Keras 3 keeps the state of its dropout in a variable, so even the masks are the same.
    model.compile("sgd", "mse")
    model.fit(X, Y, batch_size=8, epochs=3, shuffle=False, verbose=0)
    expected = model(X)
    np.testing.assert_allclose(served(), expected, atol=1e-5)
    model.set_weights([0 * weight for weight in model.get_weights()])
    follow(WAY_BACK, model)
    np.testing.assert_allclose(model(X), expected, atol=1e-5)


def test_the_first_screen_fine_tunes_the_example_for_keras_to_load(tapeflow):
    block = re.search(r"```sh\n(.*?)```", PAGES[0].read_text(), re.S)[1].replace("\\\n", "")
    train, run = re.findall(
        r"^tapeflow (.*)", block.replace(" examples", f" {ROOT}/examples"), re.M
    )
    assert float(tapeflow(train).stdout.split()[-1]) > 0.9
    tapeflow(run)
    images = keras.utils.image_dataset_from_directory(
        ROOT / "examples/digits/images", color_mode="grayscale", image_size=(8, 8), shuffle=False
    )
    scores = np.loadtxt("scores.csv", delimiter=",", skiprows=1, usecols=range(2, 12))
    tuned = keras.models.load_model("tuned.keras")
    np.testing.assert_allclose(scores, tuned.predict(images, verbose=0), atol=1e-5)
