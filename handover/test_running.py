"""Holds `tapeflow run` to Keras's own results."""

import json
from pathlib import Path

import numpy as np
import pytest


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
    assert sum(event["name"] == "While" for event in events) > 1
