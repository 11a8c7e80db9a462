"""Holds `tapeflow train` on Keras's own files to `fit`, and has Keras go on from what it writes."""

import json
import os
import re
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from keras import layers, optimizers
from keras.optimizers import schedules

ROWS = 80
TRAIN = "train model.keras --data data.npz --labels y --no-shuffle --output tuned.keras"


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)
    tf_keras.utils.set_random_seed(0)


def rows(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=(ROWS, *shape)).astype(np.float32)


def classes(count, *shape):
    return np.random.default_rng(1).integers(0, count, (ROWS, *shape))


def state(optimizer):
    variables = optimizer.variables
    return [np.asarray(own) for own in (variables() if type(variables) is not list else variables)]


def assert_alike(found, expected, tolerance=1e-3):
    """Each array is within the tolerance, which shrinks with values below 1."""
    assert len(found) == len(expected)
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        if np.asarray(theirs).dtype.kind in "fiu":
            scale = np.clip(np.abs(theirs).max(initial=0), 1e-3, 1)
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance * scale, err_msg=index)


def epochs(done):
    return [
        [float(value) for value in re.findall(r" (-?\d+\.\d+)", line)]
        for line in done.stdout.splitlines()
    ]


def assert_trains_as_fit(tapeflow, model, x, y, k=keras, extension="keras", tolerance=1e-3):
    """Trains from the start, and then from the file that Keras has half trained."""
    np.savez("data.npz", y=y, **(x if isinstance(x, dict) else {"x": x}))
    if isinstance(x, dict):
        x = {name: tf.constant(values) for name, values in x.items()}
    for _ in range(2):
        model.save(f"model.{extension}")
        for layer in model.layers:
            if getattr(layer, "stateful", False):
                layer.reset_states()
        done = tapeflow(TRAIN.replace(".keras", f".{extension}") + " --epochs 2 --force")
        fit = model.fit(x, y, epochs=2, shuffle=False, verbose=0).history
        tuned = k.models.load_model(f"tuned.{extension}")
        assert_alike(tuned.get_weights(), model.get_weights(), tolerance)
        assert_alike(state(tuned.optimizer), state(model.optimizer), tolerance)
        assert_alike([np.sort(epochs(done))], [np.sort(np.transpose([*fit.values()]))], tolerance)


def perceptron(k=keras, outputs=3, activation="softmax"):
    hidden = k.layers.Dense(8, "tanh", kernel_regularizer="l2")
    return k.Sequential([k.Input((5,)), hidden, k.layers.Dense(outputs, activation)])


def test_a_convolutional_network_with_batch_statistics(tapeflow, k):
    model = k.Sequential(
        [
            k.Input((8, 8, 1)),
            k.layers.Conv2D(4, 3, use_bias=False, kernel_constraint=k.constraints.MaxNorm(0.3)),
            k.layers.BatchNormalization(momentum=0.8),
            k.layers.ReLU(),
            k.layers.MaxPooling2D(),
            k.layers.Flatten(),
            k.layers.Dense(4, "softmax", activity_regularizer=k.regularizers.L2(0.01)),
        ]
    )
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    assert_trains_as_fit(tapeflow, model, rows(8, 8, 1), classes(4), k)


def test_a_new_head_on_a_frozen_base(tapeflow, k):
    base = k.Sequential([k.Input((6, 2)), k.layers.Conv1D(3, 2), k.layers.BatchNormalization()])
    base.trainable = False
    x = k.Input((6, 2))
    pooled = k.layers.GlobalAveragePooling1D()(base(x, training=False))
    model = k.Model(x, k.layers.Dense(1)(pooled))
    loss = k.losses.BinaryCrossentropy(from_logits=True, label_smoothing=0.1)
    model.compile(k.optimizers.RMSprop(0.01, momentum=0.5, centered=True), loss)
    assert_trains_as_fit(tapeflow, model, rows(6, 2), classes(2, 1), k)


def test_a_tagger_whose_loss_leaves_out_the_padding(tapeflow, k):
    model = k.Sequential(
        [
            k.Input((7,), dtype="int64"),
            k.layers.Embedding(12, 4, mask_zero=True),
            k.layers.Bidirectional(k.layers.LSTM(3, return_sequences=True)),
            k.layers.Dense(4, "softmax"),
        ]
    )
    model.compile(k.optimizers.SGD(0.3, 0.9, True), "sparse_categorical_crossentropy")
    x = classes(11, 7) + 1
    x[::2, 4:] = 0
    assert_trains_as_fit(tapeflow, model, x, classes(4, 7), k)


def test_an_encoder_with_a_schedule_and_clipping(tapeflow, k):
    x = k.Input((5, 8))
    h = k.layers.LayerNormalization()(x + k.layers.MultiHeadAttention(2, 4, use_bias=False)(x, x))
    h = k.layers.GlobalAveragePooling1D()(h + k.layers.Dense(8, "gelu")(h))
    model = k.Model(x, k.layers.Dense(3)(h))
    rate = k.optimizers.schedules.CosineDecay(0.001, 8, warmup_target=0.01, warmup_steps=3)
    optimizer = k.optimizers.AdamW(rate, 0.1, global_clipnorm=0.5)
    model.compile(optimizer, k.losses.CategoricalCrossentropy(from_logits=True))
    assert_trains_as_fit(tapeflow, model, rows(5, 8), np.eye(3)[classes(3)], k)


def test_two_inputs_through_a_shared_layer(tapeflow, k):
    left, right = k.Input((4,), name="left"), k.Input((4,), name="right")
    tower = k.layers.Dense(5, "elu")
    model = k.Model([left, right], k.layers.Dot(1, normalize=True)([tower(left), tower(right)]))
    model.compile(k.optimizers.Adagrad(0.1), k.losses.Huber(0.5), metrics=["mae"])
    assert_trains_as_fit(tapeflow, model, {"left": rows(4), "right": rows(4, seed=2)}, rows(1), k)


def test_text_through_its_vocabulary(tapeflow, k):
    texts = np.random.default_rng(0).choice(["a good film", "Bad!", "so so", "né good"], (ROWS, 1))
    tokens = k.layers.TextVectorization(output_mode="tf_idf")
    tokens.adapt(tf.constant(texts))
    x = k.Input((1,), dtype="string", name="text")
    model = k.Model({"text": x}, k.layers.Dense(1, "sigmoid")(tokens(x)))
    model.compile("adamax", "binary_crossentropy", metrics=[k.metrics.AUC(), k.metrics.Recall()])
    assert_trains_as_fit(tapeflow, model, {"text": texts}, classes(2, 1), k)


def test_a_stateful_layer_keeps_its_state_between_batches(tapeflow, k):
    model = k.Sequential([k.Input((4, 2), 32), k.layers.GRU(3, stateful=True), k.layers.Dense(1)])
    model.compile("adam", "mse")
    assert_trains_as_fit(tapeflow, model, rows(4, 2)[:64], rows(1)[:64], k)


def test_an_h5_file_of_keras_2(tapeflow):
    model = perceptron(tf_keras)
    metrics = ["sparse_categorical_accuracy"]
    model.compile("adam", "sparse_categorical_crossentropy", metrics=metrics)
    assert_trains_as_fit(tapeflow, model, rows(5), classes(3), tf_keras, "h5")


OPTIMIZERS = {
    "sgd": lambda: optimizers.SGD(schedules.ExponentialDecay(0.1, 2, 0.5, True), clipvalue=0.05),
    "amsgrad": lambda: optimizers.Adam(0.01, amsgrad=True, weight_decay=0.1, clipnorm=0.1),
    "averaged": lambda: optimizers.Adam(0.01, use_ema=True, ema_momentum=0.6),
    "accumulating": lambda: optimizers.SGD(0.1, 0.5, gradient_accumulation_steps=4),
    "nadam": lambda: optimizers.Nadam(schedules.PiecewiseConstantDecay([4], [0.01, 0.001])),
    "adadelta": lambda: optimizers.Adadelta(schedules.PolynomialDecay(1.0, 5, 0.1, 2, True)),
    "adafactor": lambda: optimizers.Adafactor(0.01),
    "ftrl": lambda: optimizers.Ftrl(0.1, l1_regularization_strength=0.01),
    "lamb": lambda: optimizers.Lamb(schedules.InverseTimeDecay(0.01, 2, 0.5)),
    "lion": lambda: optimizers.Lion(schedules.CosineDecayRestarts(0.01, 4)),
    "muon": lambda: optimizers.Muon(0.01),
    "scaled": lambda: optimizers.LossScaleOptimizer(optimizers.Adam(0.01), 8.0, 4),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_each_optimizer_goes_on_from_its_state(tapeflow, name):
    model = perceptron()
    model.compile(OPTIMIZERS[name](), "sparse_categorical_crossentropy")
    assert_trains_as_fit(tapeflow, model, rows(5), classes(3))


def test_several_outputs_take_their_labels_losses_and_weights(tapeflow, k):
    x = k.Input((5,))
    h = k.layers.Dense(6, "tanh")(x)
    heads = [k.layers.Dense(3, "softmax", name="kind")(h), k.layers.Dense(2, name="size")(h)]
    model = k.Model(x, heads)
    model.save("model.keras")
    data = {"x": rows(5), "kind": classes(3), "a": rows(seed=2), "b": rows(seed=3)}
    np.savez("data.npz", w=rows(seed=4) ** 2, **data)
    labels = "--labels kind --labels size=a --labels size=b --sample-weights w"
    losses = "--loss kind=sparse-cross-entropy --loss size=mae --loss-weight size=0.25"
    tapeflow(TRAIN.replace("--labels y", f"{labels} {losses} --optimizer sgd"))

    model.compile("sgd", ["sparse_categorical_crossentropy", "mae"], loss_weights=[1, 0.25])
    y, w = [data["kind"], np.stack([data["a"], data["b"]], 1)], rows(seed=4) ** 2
    model.fit(data["x"], y, sample_weight=[w, w], shuffle=False, verbose=0)
    tuned = k.models.load_model("tuned.keras")
    assert_alike(tuned.get_weights(), model.get_weights(), 1e-5)
    assert_alike(*[[own.evaluate(data["x"], y, verbose=0)] for own in (tuned, model)])


def test_a_split_class_weights_and_early_stopping_are_those_of_fit(tapeflow):
    model = perceptron()
    model.compile(optimizers.Adam(0.05), "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.save("model.keras")
    np.savez("data.npz", x=rows(5), y=classes(3))
    options = "--validation-split 0.3 --class-weights 0=2,2=0.5 --early-stopping 2 --epochs 50"
    done = tapeflow(f"{TRAIN} {options}")

    stopping = keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True)
    options = {"validation_split": 0.3, "class_weight": {0: 2, 1: 1, 2: 0.5}, "shuffle": False}
    fit = model.fit(rows(5), classes(3), 32, 50, 0, [stopping], **options).history
    names = ["loss", "accuracy", "val_loss", "val_accuracy"]
    assert len(fit["loss"]) < 50
    assert_alike([epochs(done)], [np.transpose([fit[name] for name in names])])
    assert_alike(keras.models.load_model("tuned.keras").get_weights(), model.get_weights())
    measures = json.loads(tapeflow("evaluate tuned.keras --data data.npz --labels y").stdout)
    expected = model.evaluate(rows(5), classes(3), verbose=0, return_dict=True)
    assert measures == pytest.approx(expected, rel=1e-4)


def test_with_dropout_the_accuracy_is_within_the_spread_of_fit(tapeflow):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(2000, 12)).astype(np.float32)
    y = (x[:, :3] * x[:, 3:6] + x[:, 6:9]).argmax(1)
    np.savez("data.npz", x=x[:1000], y=y[:1000])
    ours, theirs = [], []
    for seed in range(8):
        keras.utils.set_random_seed(seed)
        hidden = [layers.Dense(48, "relu"), layers.Dropout(0.6), layers.BatchNormalization()]
        model = keras.Sequential([keras.Input((12,)), *hidden, layers.Dense(3, "softmax")])
        model.compile(optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["acc"])
        model.save("model.keras")
        done = tapeflow(TRAIN.replace("--no-shuffle", f"--seed {seed} --epochs 6 --force"))
        tuned = keras.models.load_model("tuned.keras")
        fit = model.fit(x[:1000], y[:1000], epochs=6, verbose=0).history
        # The accuracy in training is far lower only if units are dropped.
        held_out = [np.mean(np.argmax(own(x[1000:]), 1) == y[1000:]) for own in (tuned, model)]
        ours.append([epochs(done)[-1][1], held_out[0]])
        theirs.append([fit["acc"][-1], held_out[1]])
    assert np.all(np.min(theirs, 0) <= np.mean(ours, 0))
    assert np.all(np.mean(ours, 0) <= np.max(theirs, 0))


@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_mixed_precision_keeps_its_policy_and_its_scale(tapeflow, policy):
    hidden = layers.Dense(8, "tanh", dtype=policy)
    model = keras.Sequential([keras.Input((5,)), hidden, layers.Dense(3, dtype="float32")])
    model.compile(optimizers.LossScaleOptimizer(optimizers.SGD(0.1), 256.0), "mse")
    assert_trains_as_fit(tapeflow, model, rows(5), rows(3, seed=2), tolerance=2e-2)
    assert keras.models.load_model("tuned.keras").layers[0].dtype_policy.name == policy


def test_new_classes_get_a_new_head_and_leave_the_rest(tapeflow, k):
    model = perceptron(k, 1, "sigmoid")
    model.compile("adam", "binary_crossentropy")
    model.fit(rows(5), classes(2), verbose=0)
    model.save("model.keras")
    np.savez("data.npz", x=rows(5), y=rows(5)[:, :4].argmax(1))
    frozen = model.layers[0].name
    tapeflow(f"{TRAIN} --classes 4 --freeze {frozen} --learning-rate 0.1 --epochs 30")
    tuned = k.models.load_model("tuned.keras")
    assert_alike(tuned.get_weights()[:2], model.get_weights()[:2], 0)
    assert not tuned.layers[0].trainable
    assert tuned.evaluate(rows(5), rows(5)[:, :4].argmax(1), verbose=0)[1] > 0.8
    tuned.fit(rows(5), classes(4), verbose=0)


@pytest.mark.parametrize(
    ("before", "end", "count", "after"),
    [
        (5, "sigmoid", 3, "sigmoid"),
        (5, "softmax", 1, "sigmoid"),
        (5, "layer", 1, "sigmoid"),
        (1, "sigmoid", 3, "softmax"),
        (5, "linear", 1, "linear"),
    ],
)
def test_a_new_head_has_the_activation_and_the_loss_that_suit_it(
    tapeflow, before, end, count, after
):
    last = {"layer": [layers.Softmax()], "linear": []}.get(end)
    last = [layers.Activation(end)] if last is None else last
    model = keras.Sequential([keras.Input((5,)), layers.Dense(before), *last])
    model.compile("adam", "binary_crossentropy" if end == "sigmoid" else "categorical_crossentropy")
    model.save("model.keras")
    # Scores between 0 and 1 must not pass for probabilities.
    x = np.abs(rows(5)) / 100
    y = classes(2, 3) if (count, after) == (3, "sigmoid") else classes(max(count, 2))
    np.savez("data.npz", x=x, y=y)
    for seed in range(3):
        tapeflow(f"{TRAIN} --classes {count} --seed {seed} --force")
        tuned = keras.models.load_model("tuned.keras")
        assert tuned.layers[-1].get_config()["activation"] == after
        assert getattr(tuned.loss, "from_logits", False) == (after == "linear")
        tuned.evaluate(x, y, verbose=0)


def test_an_h5_file_becomes_a_keras_3_file_unless_only_keras_2_computes_it(tapeflow):
    model = perceptron(tf_keras)
    model.compile("adam", "mse", metrics=["cosine_similarity"])
    model.fit(rows(5), rows(3), verbose=0)
    model.save("model.h5")
    tapeflow("convert model.h5 new.keras")
    np.savez("data.npz", x=rows(5), y=rows(3))
    new = keras.models.load_model("new.keras")
    measures = json.loads(tapeflow("evaluate new.keras --data data.npz --labels y").stdout)
    assert measures == pytest.approx(model.evaluate(rows(5), rows(3), return_dict=True), rel=1e-4)
    for own in new, model:
        own.fit(rows(5), rows(3), shuffle=False, verbose=0)
    assert_alike(new.get_weights(), model.get_weights(), 1e-5)

    perceptron(tf_keras, activation="hard_sigmoid").save("old.h5")
    assert "only Keras 2" in tapeflow("convert old.h5 old.keras", 1).stderr


def test_a_run_goes_on_from_its_checkpoint_to_the_same_bits(tapeflow):
    model = perceptron()
    model.add(layers.Dropout(0.1))
    model.compile("adam", "mse")
    model.save("model.keras")
    np.savez("data.npz", x=rows(5), y=rows(3))
    line = "train model.keras --data data.npz --labels y --validation-split 0.2 --force --output"
    tapeflow(f"{line} whole.keras --epochs 4")
    tapeflow(f"{line} tuned.keras --epochs 2 --checkpoint-dir run")
    assert "going on" in tapeflow(f"{line} tuned.keras --epochs 4 --checkpoint-dir run").stderr
    whole, tuned = (keras.models.load_model(f"{name}.keras") for name in ("whole", "tuned"))
    assert_alike(tuned.get_weights(), whole.get_weights(), 0)
    assert_alike(state(tuned.optimizer), state(whole.optimizer), 0)
    tapeflow(f"{line} tuned.keras --epochs 5 --checkpoint-dir run --loss mae", 1)


def test_weights_folders_and_savedmodels_are_read_and_written(tapeflow, k):
    model, other = perceptron(k), perceptron(k)
    model.save("model.keras")
    other.save_weights("other.weights.h5")
    with zipfile.ZipFile("model.keras") as archive:
        archive.extractall("folder")
    np.save("x.npy", rows(5))
    tapeflow("run folder --weights other.weights.h5 --inputs x.npy --output out.npy")
    assert_alike([np.load("out.npy")], [other(rows(5)).numpy()], 1e-5)
    tapeflow("convert model.keras own.weights.h5")
    other.load_weights("own.weights.h5")
    assert_alike(other.get_weights(), model.get_weights(), 0)
    tapeflow("convert model.keras exported")
    serve = tf.saved_model.load("exported").signatures["serving_default"]
    assert_alike([serve(tf.constant(rows(5)))["output_0"]], [model(rows(5)).numpy()], 1e-5)
    summary = tapeflow("show model.keras").stdout
    assert f"Total params: {model.count_params()}" in summary
    assert all(f"{layer.name} (Dense)" in summary for layer in model.layers)


def test_what_is_not_understood_is_kept(tapeflow):
    model = perceptron()
    model.compile("adam", "sparse_categorical_crossentropy", steps_per_execution=2)
    model.save("model.keras")
    with zipfile.ZipFile("model.keras", "a") as archive:
        archive.writestr("assets/notes.txt", "for the next owner")
    np.savez("data.npz", x=rows(5), y=classes(3))
    tapeflow(TRAIN)
    with zipfile.ZipFile("tuned.keras") as archive:
        assert archive.read("assets/notes.txt") == b"for the next owner"
    assert keras.models.load_model("tuned.keras").steps_per_execution == 2


def test_code_is_never_run_and_all_that_is_unknown_is_named_at_once(tapeflow):
    @keras.saving.register_keras_serializable("mine")
    class Dense(layers.Identity):
        pass

    spy = layers.Lambda(lambda x: (open("ran", "w").close(), x)[1], (5,), name="spy")
    odd = layers.Dense(2, activation=tf.math.erf, name="odd")
    keras.Sequential([keras.Input((5,)), spy, Dense(name="own"), odd]).save("model.keras")
    Path("ran").unlink(missing_ok=True)
    error = tapeflow("show model.keras", 1).stderr
    assert all(word in error for word in ['"spy"', "mine>Dense", '"erf"'])
    assert not Path("ran").exists()


def handed_over(name):
    """A file that `cargo test` has written, with the inputs and the outputs of its model."""
    folder = Path(os.environ["TAPEFLOW_HANDOVER"])
    return keras.models.load_model(folder / f"{name}.keras"), np.load(folder / f"{name}.npz")


@pytest.mark.parametrize("name", ["images", "sequences", "volumes", "cut", "headed"])
def test_keras_loads_what_rust_has_built(name):
    model, arrays = handed_over(name)
    np.testing.assert_allclose(model(arrays["x"]), arrays["y"], atol=1e-5)
    np.testing.assert_allclose(sum(model.losses), arrays["penalty"], rtol=1e-4)


@pytest.mark.parametrize("kind", ["soft", "external", "stored outside", "virtual"])
def test_no_link_is_followed_out_of_a_file(tapeflow, kind):
    model = perceptron()
    model.save("model.keras")
    model.save_weights("own.weights.h5")
    model.save_weights("other.weights.h5")
    Path("secret").write_bytes(bytes(12))
    path = "layers/dense_1/vars/1"
    with h5py.File("own.weights.h5", "a") as file:
        file.move(path, "elsewhere")
        if kind == "stored outside":
            file.create_dataset(path, (3,), "f4", external=[("secret", 0, 12)])
        elif kind == "virtual":
            layout = h5py.VirtualLayout((3,), "f4")
            layout[:] = h5py.VirtualSource("other.weights.h5", path, (3,))
            file.create_virtual_dataset(path, layout)
        else:
            external = h5py.ExternalLink("other.weights.h5", path)
            file[path] = h5py.SoftLink("/elsewhere") if kind == "soft" else external
    assert path in tapeflow("show model.keras --weights own.weights.h5", 1).stderr
