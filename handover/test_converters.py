"""Has tf2onnx and the converter to LiteRT take what tapeflow exported, with built-in ops alone."""

import os
import subprocess
import sys
from pathlib import Path

os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"

import numpy as np
import onnxruntime
import pytest
import tensorflow as tf

MODELS = Path(os.environ["TAPEFLOW_HANDOVER"]) / "models"
NAMES = ["cnn", "transformer", "lstm", "vision", "text"]


def assert_gives_our_values(name, run):
    for size in (1, 5):
        batch = np.load(MODELS / name / f"batch_{size}.npz")
        found, expected = run(batch["x"]), batch["y"]
        assert found.shape == expected.shape
        np.testing.assert_allclose(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", NAMES)
def test_onnx_gives_our_values(name, tmp_path):
    file = tmp_path / "model.onnx"
    options = ["--saved-model", MODELS / name / "model", "--output", file]
    subprocess.run([sys.executable, "-m", "tf2onnx.convert", *options], check=True)
    session = onnxruntime.InferenceSession(file)
    assert_gives_our_values(name, lambda x: session.run(["y"], {"x": x})[0])


@pytest.mark.parametrize("name", NAMES)
def test_litert_gives_our_values(name):
    converter = tf.lite.TFLiteConverter.from_saved_model(str(MODELS / name / "model"))
    run = tf.lite.Interpreter(model_content=converter.convert()).get_signature_runner()
    assert_gives_our_values(name, lambda x: run(x=x)["y"])
