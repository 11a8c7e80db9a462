"""Holds one of each family of `keras.applications` to Keras. It is slow, so CI leaves it out."""

import os

import keras
import numpy as np
import pytest
import tf_keras

FAMILIES = """ConvNeXtTiny DenseNet121 EfficientNetB0 EfficientNetV2B0 InceptionResNetV2 InceptionV3
MobileNet MobileNetV2 MobileNetV3Small NASNetMobile ResNet50 ResNet50V2 VGG16 Xception""".split()
CASES = [(k, name) for k in (keras, tf_keras) for name in FAMILIES]
CASES += [(tf_keras, "RegNetY002"), (tf_keras, "ResNetRS50")]


@pytest.mark.skipif("TAPEFLOW_SLOW" not in os.environ, reason="TAPEFLOW_SLOW is not set")
@pytest.mark.parametrize(("k", "name"), CASES, ids=lambda own: getattr(own, "__name__", own))
def test_an_application_runs_and_takes_a_step_as_in_keras(tapeflow, k, name):
    k.utils.set_random_seed(0)
    model = getattr(k.applications, name)(weights=None, input_shape=(96, 96, 3), classes=5)
    x = np.random.default_rng(0).uniform(0, 255, (4, 96, 96, 3)).astype(np.float32)
    # With its first statistics, a deep network loses the input, and gives the same for any.
    norms = [own for own in model.layers if isinstance(own, k.layers.BatchNormalization)]
    for norm in norms:
        norm.momentum = 0.0
    model(x, training=True)
    loss = k.losses.SparseCategoricalCrossentropy(from_logits=name.startswith("RegNet"))
    model.compile(k.optimizers.SGD(1e-6), loss)
    model.save("model.keras")
    np.savez("data.npz", x=x, y=np.arange(4))
    tapeflow("run model.keras --inputs data.npz --output out.npy")
    expected = model(x).numpy()
    assert np.ptp(expected, axis=0).max() > 1e-3
    np.testing.assert_allclose(np.load("out.npy"), expected, atol=2e-2 * np.ptp(expected, 0).max())

    tapeflow("train model.keras --data data.npz --labels y --output tuned.keras")
    # Keras 2 does not find the classes of its own ConvNeXt.
    classes = {
        type(own).__name__: type(own) for own in model.layers if "Scale" in type(own).__name__
    }
    tuned = k.models.load_model("tuned.keras", classes if k is tf_keras else None)
    tapeflow("run tuned.keras --inputs data.npz --output out.npy")
    assert not np.array_equal(tuned.get_weights()[-1], model.get_weights()[-1])
    np.testing.assert_allclose(np.load("out.npy"), tuned(x), atol=1e-3)
