"""Holds the command's CSV files, folders of images and TFRecords to Keras's and TensorFlow's."""

import csv
import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

NAMES = ["Zebra", "ant", "bee"]
X = np.round(np.random.default_rng(0).normal(size=(40, 3)), 3)
Y = X.argmax(1)
TABLE = ["a,b,kind,c", *(f"{a},{b},{NAMES[y]},{c}" for (a, b, c), y in zip(X, Y, strict=True))]


def classifier(*shape):
    keras.utils.set_random_seed(0)
    scaled = [layers.Rescaling(1 / 255)] if len(shape) > 1 else []
    model = keras.Sequential(
        [keras.Input(shape), *scaled, layers.Flatten(), layers.Dense(3, "softmax")]
    )
    model.compile("sgd", "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.save("model.keras")
    return model


def assert_trained(model, *data):
    model.fit(*data, shuffle=False, verbose=0)
    tuned = keras.models.load_model("tuned.keras")
    for found, expected in zip(tuned.get_weights(), model.get_weights(), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def train(tapeflow, data, code=0):
    return tapeflow(f"train model.keras --data {data} --no-shuffle --output tuned.keras", code)


def read_table(path):
    with open(path, encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(
    "text",
    [
        "\n".join(TABLE),
        "\ufeff" + "\r\n".join(TABLE) + "\r\n\r\n",
        "\n\n".join(TABLE).replace(",", ";"),
        "\n,,,\n".join(TABLE).replace(",", "\t"),
        "Insects of 2026\n\n" + "\n".join(TABLE),
        "Insects,,,\n" + "\n".join([TABLE[0].upper(), *TABLE[1:]]).replace(",", ", "),
        "\n".join(f"{index or ''},{row}" for index, row in enumerate(TABLE)),
    ],
    ids=["clean", "windows", "semicolons", "tabs", "title", "capitals", "pandas"],
)
def test_a_table_trains_alike_however_it_was_saved(tapeflow, text):
    model = classifier(3)
    Path("data.csv").write_bytes(text.encode())
    train(tapeflow, "data.csv --labels kind")
    assert_trained(model, X, Y)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (b"1,x,ant,2", 'line 8: "b" is "x", and not a number'),
        (b"1,,ant,2", 'line 8: "b" is empty'),
        (b'"1,5",2,ant,2', "write it with a point"),
        (b"1,2,ant", "line 8 has 3 cells"),
        (b"1,2,fourmi\xe9,3", "line 8 is not UTF-8"),
        (b"1,nan,ant,2", "NaN in line 8"),
        (b"1,1e60,ant,2", "line 8"),
        (b"1,2,Ant,3", '"Ant" and "ant" differ only in their case'),
        (b"1,2,wasp,3", "--classes 4"),
    ],
)
@pytest.mark.parametrize("end", [b"\n", b"\r\n"])
def test_a_bad_row_is_named(tapeflow, row, cause, end):
    classifier(3)
    rows = [line.encode() for line in TABLE]
    Path("data.csv").write_bytes(end.join([*rows[:6], b"", row, *rows[6:]]))
    assert cause in train(tapeflow, "data.csv --labels kind", 1).stderr
    assert not Path("tuned.keras").exists()


def test_columns_go_to_the_inputs_of_their_names_and_text_stays_text(tapeflow):
    word, count = keras.Input((1,), dtype="string", name="word"), keras.Input((), name="count")
    words = ["=1+1", "007", 'a "b",\nç', "plain"]
    index = layers.StringLookup(vocabulary=["x", *words])(word)
    back = layers.StringLookup(vocabulary=["x", *words], invert=True)(index)
    keras.Model([word, count], {"same": back, "twice": count * 2}).save("model.keras")
    with open("in.csv", "w", encoding="utf-8", newline="") as file:
        rows = [[index - 1.5, "-", word] for index, word in enumerate(words)]
        csv.writer(file).writerows([["Count", "spare", "word"], *rows])
    assert '"spare"' in tapeflow("run model.keras --inputs in.csv --output out.csv").stderr
    rows = read_table("out.csv")
    assert [row["same"] for row in rows] == ["'=1+1", "'007", *words[2:]]
    assert [float(row["twice"]) for row in rows] == [-3, -1, 1, 3]


def test_later_tables_are_matched_to_the_first_by_their_columns_names(tapeflow):
    model = classifier(3)
    Path("data.csv").write_text("\n".join(f"{row},id{at}" for at, row in enumerate(TABLE)))
    Path("turned.csv").write_text("\n".join(",".join(row.split(",")[::-1]) for row in TABLE))
    assert "--columns" in train(tapeflow, "data.csv --labels kind", 1).stderr
    train(tapeflow, "data.csv --labels kind --columns a,b,c")
    assert_trained(model, X, Y)
    tapeflow("run tuned.keras --inputs turned.csv --output out.npy")
    np.testing.assert_allclose(np.load("out.npy"), model(X), atol=1e-5)

    Path("data.csv").write_text("\n".join(TABLE))
    done = train(tapeflow, "data.csv --labels kind --validation turned.csv --force")
    assert float(done.stdout.split()[-3][:-1]) == pytest.approx(model.evaluate(X, Y)[0], abs=1e-5)
    Path("turned.csv").write_text("a,b,d\n1,2,3")
    assert '"c"' in tapeflow("run tuned.keras --inputs turned.csv --output out.npy", 1).stderr


def test_a_table_without_a_header_loses_no_row(tapeflow):
    model = classifier(3)
    np.savetxt("bee.records.csv", X, delimiter=",")
    tapeflow("run model.keras --inputs bee.records.csv --output out.npy")
    np.testing.assert_allclose(np.load("out.npy"), model(X), atol=1e-6)


def test_rows_that_are_sorted_by_class_are_not_split_by_their_order(tapeflow):
    classifier(3)
    rows = sorted(TABLE[1:], key=lambda row: row.split(",")[2])
    Path("data.csv").write_text("\n".join([TABLE[0], *rows]))
    options = "--labels kind --validation-split 0.25 --learning-rate 0.5 --epochs 40"
    done = train(tapeflow, f"data.csv {options}")
    assert "sorted by class" in done.stderr
    assert float(done.stdout.split()[-1]) >= 0.7


def write_photos(folder, names=NAMES):
    rng = np.random.default_rng(0)
    for name in names:
        for index in range(13):
            size = (*rng.integers(5, 20, 2), [3, 1, 3, 4][index % 4])
            image = rng.integers(0, 256, size, np.uint8)
            is_jpeg = index % 4 == 2
            path = f"{folder}/{name}/{'more/' * (index > 10)}{index}.{'JPG' if is_jpeg else 'png'}"
            tf.io.write_file(path, (tf.io.encode_jpeg if is_jpeg else tf.io.encode_png)(image))


@pytest.mark.parametrize(("channels", "mode"), [(3, "rgb"), (1, "grayscale")])
def test_a_folder_of_images_is_read_as_keras_reads_it(tapeflow, channels, mode):
    model = classifier(9, 12, channels)
    write_photos("photos")
    options = {"image_size": (9, 12), "color_mode": mode, "shuffle": False}
    batches = list(keras.utils.image_dataset_from_directory("photos", **options))
    x, y = (np.concatenate(part) for part in zip(*batches, strict=True))
    for stray in ["Thumbs.db", "ant/notes.txt", "ant/._0.png", ".ipynb_checkpoints/0.png"]:
        tf.io.write_file(f"photos/{stray}", "no image")
    assert "left out: 2" in train(tapeflow, "photos").stderr
    assert_trained(model, x, y)

    tapeflow("run tuned.keras --inputs photos --output out.csv")
    rows, scores = read_table("out.csv"), model(x).numpy()
    assert [row["file"].split("/")[0] for row in rows] == [NAMES[own] for own in y]
    assert [row["class"] for row in rows] == [NAMES[own] for own in scores.argmax(1)]
    np.testing.assert_allclose([float(row["output_0_bee"]) for row in rows], scores[:, 2], 1e-3)

    # A class keeps its number in a folder that lacks the others.
    Path("some").mkdir()
    Path("photos/bee").rename("some/bee")
    measures = json.loads(tapeflow("evaluate tuned.keras --data some").stdout)
    assert measures["loss"] == pytest.approx(-np.log(scores[y == 2, 2]).mean(), rel=1e-4)
    Path("some/bee").rename("some/wasp")
    assert '"wasp"' in tapeflow("evaluate tuned.keras --data some", 1).stderr


def test_a_damaged_image_is_named_and_the_training_so_far_is_kept(tapeflow):
    classifier(9, 12, 3)
    write_photos("photos")
    Path("photos/bee/9.png").write_bytes(b"\x89PNG\r\n\x1a\n cut short")
    error = train(tapeflow, "photos", 1).stderr
    assert "bee/9.png" in error
    keras.models.load_model("tuned-interrupted.keras")


def write_records(path, examples, compression=None):
    def feature(value):
        if isinstance(value, bytes):
            return tf.train.Feature(bytes_list={"value": [value]})
        kind = "float_list" if np.asarray(value).dtype.kind == "f" else "int64_list"
        return tf.train.Feature(**{kind: {"value": np.ravel(value)}})

    with tf.io.TFRecordWriter(path, compression) as writer:
        for example in examples:
            features = {name: feature(value) for name, value in example.items()}
            writer.write(tf.train.Example(features={"feature": features}).SerializeToString())


def test_shards_of_records_are_read_in_order_compressed_or_not(tapeflow):
    model = classifier(3)
    examples = [
        {"values": x, "kind": NAMES[y].encode(), "id": 7} for x, y in zip(X, Y, strict=True)
    ]
    Path("shards").mkdir()
    for index, compression in enumerate(["GZIP", None, "ZLIB"]):
        write_records(f"shards/data.tfrecord-{index}", examples[index * 15 :][:15], compression)
    train(tapeflow, "shards --labels kind")
    assert_trained(model, X, Y)


def test_records_may_hold_encoded_images(tapeflow):
    model = classifier(4, 4, 3)
    images = np.random.default_rng(0).integers(0, 256, (40, 6, 5, 3), np.uint8)
    files = [tf.io.encode_png(image).numpy() for image in images]
    examples = [{"image": x, "name": b"n", "label": y} for x, y in zip(files, Y, strict=True)]
    write_records("data.tfrecord", examples)
    train(tapeflow, "data.tfrecord --labels label")
    assert_trained(model, tf.image.resize(images, (4, 4)), Y)


def test_a_savedmodel_takes_the_same_data_with_weights_and_a_split(tapeflow):
    model = classifier(3)
    model.export("exported", verbose=False)
    Path("data.csv").write_text("\n".join(TABLE))
    data = "--data data.csv --labels kind --loss sparse-cross-entropy"
    options = "--optimizer sgd --no-shuffle --validation-split 0.1 --class-weights ant=3"
    tapeflow(f"train exported {data} {options} --output tuned")
    weights = {0: 1, 1: 3, 2: 1}
    model.fit(X, Y, validation_split=0.1, class_weight=weights, shuffle=False, verbose=0)
    measures = json.loads(tapeflow(f"evaluate tuned {data}").stdout)
    assert measures == pytest.approx(model.evaluate(X, Y, verbose=0, return_dict=True), rel=1e-5)


def test_a_signature_that_parses_examples_takes_the_records_themselves(tapeflow):
    module = tf.Module()
    spec = {"values": tf.io.FixedLenFeature([3], tf.float32)}
    module.serve = tf.function(
        lambda examples: {"sum": tf.reduce_sum(tf.io.parse_example(examples, spec)["values"], 1)},
        input_signature=[tf.TensorSpec([None], tf.string)],
    )
    tf.saved_model.save(module, "model", module.serve)
    write_records("data.tfrecords", [{"values": x, "last": 0} for x in X])
    tapeflow("run model --inputs data.tfrecords --output out.npy")
    np.testing.assert_allclose(np.load("out.npy"), X.sum(1), atol=1e-6)
