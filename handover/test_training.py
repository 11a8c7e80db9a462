"""Holds `tapeflow train` to Keras's own `fit`."""

import re

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

NO_TRAINING_MODE = "holds no training mode"
TRAIN = "train model --data data.npz --labels y --output tuned"


def rows(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def save(model):
    (model.export if isinstance(model, keras.Model) else model.save)("model")


def tuned_values():
    return [variable.numpy() for variable in tf.saved_model.load("tuned").variables]


def losses(done):
    """For each epoch, the loss and then that of the validation."""
    return np.float64([re.findall(r"loss (\S+\d)", line) for line in done.stdout.splitlines()])


def assert_trains_as_fit(tapeflow, model, x, y, loss, keras_loss, optimizer="SGD", rate=0.1):
    """Trains the saved `model` both ways, and compares the weights and each epoch's losses."""
    np.savez("data.npz", y=y, **(x if isinstance(x, dict) else {"examples": x}))
    options = f"--loss {loss} --optimizer {optimizer.lower()} --validation data.npz"
    options += f" --learning-rate {rate}" if rate else ""
    done = tapeflow(f"{TRAIN} --batch-size 8 --epochs 3 --no-shuffle {options}")

    k = keras if isinstance(model, keras.Model) else tf_keras
    before = [variable.numpy() for variable in model.variables]
    model.compile(getattr(k.optimizers, optimizer)(*[rate] if rate else []), keras_loss)
    fit = model.fit(x, y, 8, 3, validation_data=(x, y), shuffle=False, verbose=0).history
    moved = 0
    for found, expected, old in zip(tuned_values(), model.variables, before, strict=False):
        if np.array_equal(expected, old):
            np.testing.assert_array_equal(found, old)
        elif old.dtype.kind == "f":
            np.testing.assert_allclose(found, expected.numpy(), rtol=0, atol=1e-4)
            moved = max(moved, np.abs(found - old).max())
    assert moved > 1e-3
    expected = np.transpose([fit["loss"], fit["val_loss"]])
    np.testing.assert_allclose(losses(done), expected, rtol=1e-4, atol=1e-4)
    return done


@pytest.mark.parametrize(
    ("loss", "keras_loss", "activation"),
    [
        ("mse", "MeanSquaredError", None),
        ("sparse-cross-entropy", "SparseCategoricalCrossentropy", "softmax"),
        ("sparse-cross-entropy --from-logits", "SparseCategoricalCrossentropy", None),
        ("cross-entropy", "CategoricalCrossentropy", "softmax"),
        ("binary-cross-entropy", "BinaryCrossentropy", "sigmoid"),
    ],
)
def test_each_loss_gives_the_weights_that_keras_gives(tapeflow, k, loss, keras_loss, activation):
    layers = [k.layers.Conv2D(3, 3, activation="relu"), k.layers.Flatten()]
    model = k.Sequential([k.Input([5, 5, 2]), *layers, k.layers.Dense(4, activation)])
    save(model)
    labels = np.random.default_rng(0).integers(4, size=22)
    labels = labels if "sparse" in loss else np.eye(4)[labels]
    keras_loss = getattr(k.losses, keras_loss)(**{"from_logits": True} if "logits" in loss else {})
    x = np.float64(rows(22, 5, 5, 2))
    done = assert_trains_as_fit(tapeflow, model, x, labels, loss, keras_loss)
    assert (NO_TRAINING_MODE in done.stderr) == (k is keras)


@pytest.mark.parametrize("optimizer", ["SGD", "Adam", "AdamW", "RMSprop", "Adagrad"])
def test_each_optimizer_has_the_defaults_of_keras(tapeflow, optimizer):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([3]), keras.layers.Dense(2)])
    save(model)
    assert_trains_as_fit(tapeflow, model, rows(22, 3), rows(22, 2), "mse", "mse", optimizer, None)


@pytest.mark.parametrize(
    ("k", "method"), [(keras, "export"), (tf_keras, "export"), (tf_keras, "save")], indirect=["k"]
)
def test_frozen_layers_stay_frozen(tapeflow, k, method):
    layers = k.layers
    base = k.Sequential([k.Input([4, 4, 1]), layers.Conv2D(2, 2), layers.BatchNormalization()])
    base.trainable = False
    middle = layers.Dense(3, "tanh")
    head = [layers.Flatten(), middle, layers.Dense(3, trainable=False), layers.Dense(2)]
    model = k.Sequential([k.Input([4, 4, 1]), layers.Rescaling(1 / 255), base, *head])
    middle.trainable = False
    getattr(model, method)("model")
    x = np.random.default_rng(0).integers(256, size=(22, 4, 4, 1), dtype=np.uint8)
    assert_trains_as_fit(tapeflow, model, x, rows(22, 2), "mse", "mse")


@pytest.mark.parametrize("method", ["export", "save"])
def test_padded_token_ids_suit_the_float_input_of_a_keras_model(tapeflow, k, method):
    layers = k.layers
    model = k.Sequential([k.Input([3]), layers.Embedding(9, 2), layers.Flatten(), layers.Dense(2)])
    model.export("model") if method == "export" else tf.saved_model.save(model, "model")
    x = k.utils.pad_sequences([[1, 8], [3], [4, 5, 6]])
    np.savez("data.npz", x=x, y=rows(3, 2))
    tapeflow(f"{TRAIN} --loss mse")
    tapeflow("run model --inputs data.npz --output out.npz")
    (found,) = np.load("out.npz").values()
    np.testing.assert_allclose(found, model(x), rtol=0, atol=1e-6)


def test_the_states_of_a_stateful_layer_are_not_trained(tapeflow):
    layers = tf_keras.layers
    recurrent = [layers.LSTM(3, stateful=True, return_sequences=True), layers.GRU(2, stateful=True)]
    model = tf_keras.Sequential([tf_keras.Input([2, 3], 8), *recurrent])
    model.save("model")
    x, y = rows(16, 2, 3), rows(16, 2, seed=1)
    np.savez("data.npz", x=x, y=y)
    options = "--loss mse --optimizer sgd --learning-rate 0.5 --batch-size 8 --epochs 3"
    done = tapeflow(f"{TRAIN} {options} --no-shuffle")
    model.compile(tf_keras.optimizers.SGD(0.5), "mse")
    fit = model.fit(x, y, 8, 3, shuffle=False, verbose=0).history
    np.testing.assert_allclose(losses(done)[:, 0], fit["loss"], rtol=0, atol=1e-5)


# Unscaled, the gradients of the first round to 0 in f16. Scaled, those of the second overflow.
@pytest.mark.parametrize(("gain", "rate"), [(1e-8, 1e6), (8.0, 1e-3)])
def test_a_mixed_precision_model_has_its_loss_scaled(tapeflow, k, gain, rate):
    k.utils.set_random_seed(0)
    layers = [k.layers.Dense(2, dtype="mixed_float16"), k.layers.Rescaling(gain, dtype="float32")]
    model = k.Sequential([k.Input([3]), *layers])
    save(model)
    x, y, before = rows(8, 3), rows(8, 2, seed=1), model.get_weights()[0]
    np.savez("data.npz", x=x, y=y)
    options = f"--loss mse --optimizer sgd --learning-rate {rate} --no-shuffle --checkpoint-dir run"
    tapeflow(f"{TRAIN} {options} --epochs 3")
    tapeflow(f"{TRAIN} {options} --epochs 12 --force")

    model.compile(k.mixed_precision.LossScaleOptimizer(k.optimizers.SGD(rate)), "mse")
    model.fit(x, y, 8, 12, shuffle=False, verbose=0)
    expected = model.get_weights()[0] - before
    assert np.abs(expected).max() > 1e-2
    tolerance = 0.01 * np.abs(expected).max()
    np.testing.assert_allclose(tuned_values()[0] - before, expected, rtol=0, atol=tolerance)


def test_a_file_that_cannot_tell_of_frozen_layers_is_pointed_out(tapeflow, k):
    tf.saved_model.save(k.Sequential([k.Input([3]), k.layers.Dense(2)]), "model")
    np.savez("data.npz", x=rows(8, 3), y=rows(8, 2))
    assert ("`model.export`" in tapeflow(f"{TRAIN} --loss mse").stderr) == (k is keras)


@pytest.mark.parametrize(
    ("loss", "keras_loss", "activation", "y"),
    [
        ("sparse-cross-entropy", "sparse_categorical_crossentropy", "softmax", [1] * 4),
        ("cross-entropy", "categorical_crossentropy", "softmax", [[0.0, 1.0]] * 4),
        ("binary-cross-entropy", "binary_crossentropy", "sigmoid", [[0.0, 1.0]] * 4),
    ],
)
@pytest.mark.parametrize("steps", [(), (3,)], ids=["flat", "sequence"])
def test_a_saturated_output_moves(tapeflow, k, loss, keras_loss, activation, y, steps):
    model = k.Sequential([k.Input([*steps, 1]), k.layers.Dense(2, activation, use_bias=False)])
    model.set_weights([np.float32([[120, -120]])])
    save(model)
    y = np.stack([y] * steps[0], 1) if steps else np.array(y)
    x = np.ones((4, *steps, 1), np.float32)
    assert_trains_as_fit(tapeflow, model, x, y, loss, keras_loss, rate=1.0)


def regularized_layers(layers=tf_keras.layers):
    inner = layers.Dense(4, "tanh", bias_regularizer="l1", activity_regularizer="l2")
    return [
        layers.Dense(5, kernel_regularizer=tf_keras.regularizers.L2(0.1)),
        layers.BatchNormalization(momentum=0.7, name="norm"),
        tf_keras.Sequential(
            [tf_keras.Sequential([inner, layers.Dense(3, kernel_regularizer="l2")])]
        ),
        layers.Dense(2),
    ]


def sequential():
    return tf_keras.Sequential([tf_keras.Input([3]), *regularized_layers()]), rows(22, 3)


def two_inputs():
    a, b = tf_keras.Input([3], name="Z-first"), tf_keras.Input([3], name="second")
    y = a - 2 * b
    for layer in regularized_layers():
        y = layer(y)
    model = tf_keras.Model([a, b], y)
    model.add_loss(0.1 * tf.reduce_mean(y**2))
    return model, {"Z-first": rows(22, 3), "second": rows(22, 3, seed=1)}


def subclassed():
    class Own(tf_keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = regularized_layers()

        def call(self, x, training=False):
            for part in self.parts:
                x = part(x, training=training)
            return x

    model = Own()
    model(rows(22, 3))
    return model, rows(22, 3)


def recurrent():
    layers = tf_keras.layers
    memory = layers.LSTM(3, recurrent_regularizer="l2")
    embedding = layers.Embedding(7, 3, embeddings_regularizer="l2", mask_zero=True)
    front = [tf_keras.Input([4], dtype="int32"), embedding, memory]
    model = tf_keras.Sequential([*front, layers.BatchNormalization(), layers.Dense(2)])
    return model, np.random.default_rng(0).integers(7, size=(22, 4))


@pytest.mark.parametrize("make", [sequential, two_inputs, subclassed, recurrent])
def test_keras_2_trains_with_batch_statistics_and_regularizers(tapeflow, make):
    tf_keras.utils.set_random_seed(0)
    model, x = make()
    save(model)
    y = rows(22, 2, seed=2)
    done = assert_trains_as_fit(tapeflow, model, x, y, "mse", "mse", rate=0.02)
    assert done.stderr == ""


def test_keras_2_constrains_its_weights_after_each_step(tapeflow):
    tf_keras.utils.set_random_seed(0)
    layers, limits = tf_keras.layers, tf_keras.constraints
    between = limits.MinMaxNorm(2, np.inf, rate=0.5, axis=(0, 1))
    memory = layers.GRU(2, recurrent_constraint=limits.UnitNorm(None), return_sequences=True)
    model = tf_keras.Sequential(
        [
            tf_keras.Input([4], dtype="int32"),
            layers.Embedding(7, 3, embeddings_constraint=limits.MaxNorm(0.05, axis=1)),
            layers.SeparableConv1D(3, 2, depthwise_constraint=between, bias_constraint="non_neg"),
            layers.Bidirectional(memory),
            layers.TimeDistributed(layers.Dense(3, kernel_constraint="unit_norm", use_bias=False)),
            layers.Dense(3, kernel_constraint="non_neg", trainable=False),
            layers.Flatten(),
            layers.Dense(2, kernel_constraint="non_neg"),
        ]
    )
    save(model)
    x = np.random.default_rng(0).integers(7, size=(22, 4))
    assert_trains_as_fit(tapeflow, model, x, rows(22, 2), "mse", "mse", rate=0.02)


def test_a_constraint_in_python_is_refused_unless_its_weight_is_frozen(tapeflow):
    dense = tf_keras.layers.Dense(2, kernel_constraint=lambda w: w / 2, name="halved")
    save(tf_keras.Sequential([tf_keras.Input([3]), dense]))
    np.savez("data.npz", x=rows(8, 3), y=rows(8, 2))
    assert '"halved/kernel' in tapeflow(f"{TRAIN} --loss mse", code=1).stderr
    tapeflow(f"{TRAIN} --loss mse --freeze halved/kernel")


def test_a_loss_that_counts_padding_is_pointed_out(tapeflow, k):
    save(k.Sequential([k.Input([4, 3]), k.layers.Masking(), k.layers.Dense(2)]))
    np.savez("data.npz", x=rows(8, 4, 3), y=rows(8, 4, 2))
    assert "mask" in tapeflow(f"{TRAIN} --loss mse").stderr


def test_freezing_batch_statistics_is_as_freezing_their_layer(tapeflow):
    tf_keras.utils.set_random_seed(0)
    model, x = sequential()
    save(model)
    model.get_layer("norm").trainable = False
    assert_trains_as_fit(tapeflow, model, x, rows(22, 2), "mse --freeze norm/*", "mse")


def test_keras_2_drops_out_in_training_and_not_in_validation(tapeflow):
    layers = [tf_keras.layers.Dropout(0.75), tf_keras.layers.Dense(1, kernel_initializer="ones")]
    save(tf_keras.Sequential([tf_keras.Input([1]), *layers]))
    np.savez("data.npz", x=np.ones((4000, 1)), y=np.ones(4000))
    line = f"{TRAIN} --loss mse --learning-rate 0 --batch-size 500 --validation data.npz --force"
    # The output is 4 once in four times, and otherwise 0.
    ((trained, validated),) = losses(tapeflow(line))
    assert abs(trained - 3) < 0.25 and validated == 0
    assert losses(tapeflow(f"{line} --inference-mode")).tolist() == [[0, 0]]


def test_variables_that_the_loss_does_not_reach_are_named(tapeflow, k):
    x = k.Input([3])
    outputs = {name: k.layers.Dense(2, name=name)(x) for name in ("main", "side")}
    save(k.Model(x, outputs))
    np.savez("data.npz", x=rows(8, 3), y=rows(8, 2))
    assert '["side/kernel", "side/bias"]' in tapeflow(f"{TRAIN} --loss mse --of main").stderr
