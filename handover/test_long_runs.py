"""Has TensorBoard read our event files, and TensorFlow our records. See `test_handover.py`."""

import os
import re
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

FILES = Path(os.environ["TAPEFLOW_HANDOVER"])


def loaded(folder):
    run = EventAccumulator(str(FILES / folder), tensor_size_guidance={"scalars": 0})
    run.Reload()
    return run


def series(run, tag, plugin):
    assert run.SummaryMetadata(tag).plugin_data.plugin_name == plugin
    return {event.step: tf.make_ndarray(event.tensor_proto) for event in run.Tensors(tag)}


def test_tensorboard_reads_each_kind_of_summary():
    run = loaded("events")
    assert series(run, "sum/é", "scalars") == {0: 1, 1: 1, 2: 1.5}

    counts, edges = np.histogram([0, 0.5, 2.5, 30], 30)
    expected = np.stack([edges[:-1], edges[1:], counts], 1)
    np.testing.assert_allclose(series(run, "values", "histograms")[7], expected)

    width, height, png = series(run, "picture", "images")[7]
    assert (width, height) == (b"2", b"1")
    expected = tf.image.convert_image_dtype([[[1, 0, 0.5], [2, -1, 0.25]]], tf.uint8, saturate=True)
    np.testing.assert_array_equal(tf.io.decode_png(png), expected)

    assert {"Placeholder", "Variable", "WriteSummary"} <= {node.op for node in run.Graph().node}


def test_tensorboard_shows_what_the_command_printed():
    train, validation = loaded("logs/train"), loaded("logs/validation")
    lines = (FILES / "logs/printed.txt").read_text().splitlines()
    assert len(lines) == 3
    for epoch, line in enumerate(lines, 1):
        tags = ["epoch_loss", "epoch_accuracy"]
        found = [series(run, tag, "scalars")[epoch] for run in (train, validation) for tag in tags]
        np.testing.assert_allclose(found, np.float64(re.findall(r"\d+\.\d+", line)), atol=1e-4)
    assert list(series(train, "batch_loss", "scalars")) == list(range(1, 16))
    assert series(train, "weights/kernel", "histograms")[3][:, 2].sum() == 12
    assert "MatMul" in {node.op for node in train.Graph().node}


def test_tensorboard_does_not_show_the_steps_that_a_crash_lost():
    losses = np.load(FILES / "resumed/history.npz")["loss"]
    train, validation = loaded("resumed/logs/train"), loaded("resumed/logs/validation")
    epochs = list(range(1, len(losses) + 1))
    for run in (train, validation):
        assert [event.step for event in run.Tensors("epoch_loss")] == epochs
    assert [event.step for event in train.Tensors("batch_loss")] == [*range(1, 3 * len(losses) + 1)]
    np.testing.assert_allclose(list(series(train, "epoch_loss", "scalars").values()), losses, 1e-6)


@pytest.mark.parametrize(("name", "compression"), [("plain", ""), ("gzip", "GZIP")])
def test_tensorflow_reads_our_records(name, compression):
    features = {
        "label": tf.io.FixedLenFeature([2], tf.int64),
        "pixels": tf.io.RaggedFeature(tf.float32),
        "word": tf.io.FixedLenFeature([2], tf.string),
    }
    (records,) = tf.data.TFRecordDataset(str(FILES / "records" / name), compression).batch(9)
    examples = tf.io.parse_example(records, features)
    assert examples["label"].numpy().tolist() == [[i, -(2**40)] for i in range(3)]
    assert examples["pixels"].to_list() == [[], [0.5], [0.5, 0.5]]
    assert examples["word"].numpy().tolist() == [["é".encode(), b""]] * 3


def test_tensorflow_reads_our_variables_roles():
    when, how = tf.VariableSynchronization, tf.VariableAggregation
    expected = [
        (when.AUTO, how.NONE),
        (when.NONE, how.ONLY_FIRST_REPLICA),
        (when.ON_WRITE, how.SUM),
        (when.ON_READ, how.MEAN),
    ]
    model = tf.saved_model.load(str(FILES / "roles"))
    found = [getattr(model, str(place)) for place in range(4)]
    assert [(v.synchronization, v.aggregation) for v in found] == expected
    assert model.signatures["add"](x=tf.constant(2.0))["y"] == 3
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        tf.compat.v1.saved_model.load(session, ["serve"], str(FILES / "roles"))
        found = tf.compat.v1.global_variables()
        assert [(v.synchronization, v.aggregation) for v in found] == expected
