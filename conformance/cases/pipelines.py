"""Models with their preprocessing and postprocessing in the graph, as people export them.

Each has the output `y`, on which `train.py` takes a step.
"""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial as p
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
import tf_keras
from keras.src.backend.tensorflow import rnn
from numpy.random import Generator
from tensorflow.python.saved_model.loader_impl import parse_saved_model

from cases.records import FEATURES, LISTS, record, sequence
from function_case import tf_dtype
from keras_case import MODEL_TOL
from media import WORDS, image_file, in_base64, sentence, wav_file, word
from spec import Case, GradTarget, Input, given, ints, made, normal, uniform

Sizes = Mapping[str, int]
Build = Callable[..., Any]
PIXELS, SENTENCES, TOKENS = uniform("4,12,12,3", 0, 255), made("4", sentence), made("4,3", word)
CORPUS = [" ".join(WORDS[:12]), "the cat sat", "the dog", "a cat"]


def case(name: str, save: Callable[[Path, Generator, Sizes], None], **feed: Input) -> Case:
    def export(path: Path, rng: Generator, sizes: Sizes) -> GradTarget:
        for package in (keras, tf_keras):
            package.backend.clear_session()
            package.utils.set_random_seed(int(rng.integers(2**30)))
        save(path, rng, sizes)
        return GradTarget("y")

    return Case(name, export, (feed,), tol=MODEL_TOL)


def head(package: Any, x: Any) -> Any:
    """A small network on whatever numbers `x` holds."""
    if x.dtype not in ("float32", tf.float32):
        x = package.layers.Embedding(200, 3)(x)
        x = package.layers.GlobalAveragePooling1D()(x) if x.shape[1] is None else x
    hidden = package.layers.Dense(3, "tanh")(package.layers.Flatten()(x))
    return package.layers.Dense(2, name="y")(hidden)


def model(name: str, build: Build, package: Any = keras, **feed: Input) -> Case:
    """A Keras model of `build(layers, **inputs)` and a `head`."""

    def save(path: Path, _: Generator, sizes: Sizes) -> None:
        inputs = {
            key: package.Input(own.dims(sizes)[1:], dtype=tf_dtype(own), name=key)
            for key, own in feed.items()
        }
        whole = package.Model(inputs, {"y": head(package, build(package.layers, **inputs))})
        whole.export(str(path), verbose=False) if package is keras else whole.save(str(path))

    return case(name if package is keras else f"{name}_tf_keras", save, **feed)


def adapted(layer: Any, data: object) -> Any:
    layer.adapt(data)
    return layer


def vectorized(layers: Any, x: Any, **options: Any) -> Any:
    return adapted(layers.TextVectorization(**options), CORPUS)(x)


def on_images(name: str, package: Any = keras, **options: Any) -> Case:
    """A random layer is held in training, and draws from the state that is saved with it."""
    is_random = name.startswith(("Rand", "Aug", "Cut", "Mix", "Mosaic", "Solar"))

    def build(layers: Any, x: Any) -> Any:
        layer = getattr(layers, name)(**options, **({"seed": 7} if is_random else {}))
        return layers.Rescaling(1 / 255)(layer(x, training=True))

    return model(f"layer_{name}", build, package, x=PIXELS)


def module(name: str, build: Build, resources: Build = list, **feed: Input) -> Case:
    """A `tf.Module` whose signature is a dense layer on `build(*resources, **inputs)`, which gives
    a matrix, or a matrix and further outputs."""

    def save(path: Path, rng: Generator, sizes: Sizes) -> None:
        root = tf.Module()
        root.resources = resources()
        root.kernel = tf.Variable(rng.normal(0, 0.1, (900, 2)).astype("f"))

        def serve(**inputs: tf.Tensor) -> dict[str, tf.Tensor]:
            built = build(*root.resources, **inputs)
            x, others = built if isinstance(built, tuple) else (built, {})
            return {"y": tf.tanh(x @ root.kernel[: tf.shape(x)[1]]), **others}

        specs = {
            key: tf.TensorSpec([None, *own.dims(sizes)[1:]], tf_dtype(own), key)
            for key, own in feed.items()
        }
        tf.saved_model.save(root, str(path), tf.function(serve).get_concrete_function(**specs))

    return case(name, save, **feed)


def flat(x: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.cast(x, tf.float32), [tf.shape(x)[0], -1])


def table() -> list[object]:
    return [tf.Variable(np.random.default_rng(0).normal(size=(20, 3)).astype("f"))]


def hashed(table: tf.Variable, words: tf.SparseTensor) -> tf.Tensor:
    ids = words.with_values(tf.strings.to_hash_bucket_fast(words.values, 20))
    return tf.nn.safe_embedding_lookup_sparse(table, ids)


def feature_space(path: Path, rng: Generator, _: Sizes) -> None:
    space = keras.utils.FeatureSpace
    features = {
        "age": space.float_normalized(),
        "size": space.float_discretized(4),
        "price": space.float_rescaled(0.5),
        "city": space.string_categorical(),
        "user": space.string_hashed(8),
        "kind": space.integer_categorical(),
        "item": space.integer_hashed(8),
    }
    layer = space(features, crosses=[("city", "kind"), ("size", "item")], crossing_dim=8)
    rows = {key: own.draw(rng, {}) for key, own in TABLE.items()}
    layer.adapt(tf.data.Dataset.from_tensor_slices(rows).batch(4))
    keras.Model(layer.get_inputs(), {"y": head(keras, layer.get_encoded_features())}).export(str(path), verbose=False)  # fmt: skip


def feature_columns(path: Path, _: Generator, __: Sizes) -> None:
    columns = tf.feature_column
    age = columns.numeric_column("age")
    tags = columns.categorical_column_with_vocabulary_list("tags", WORDS[:6], num_oov_buckets=2)
    bands = columns.bucketized_column(age, [-0.5, 0.5])
    used = [
        age,
        columns.indicator_column(tags),
        columns.embedding_column(columns.categorical_column_with_hash_bucket("words", 9), 3),
        columns.embedding_column(columns.crossed_column([bands, tags], 30), 2, "sqrtn"),
        columns.indicator_column(columns.categorical_column_with_identity("ids", 300, 0)),
    ]
    root = tf_keras.Sequential(
        [tf_keras.layers.DenseFeatures(used), tf_keras.layers.Dense(2, "tanh")]
    )

    def serve(x: tf.Tensor) -> dict[str, tf.Tensor]:
        return {"y": root(tf.io.parse_example(x, columns.make_parse_example_spec(used)))}

    x = tf.TensorSpec([None], tf.string, "x")
    tf.saved_model.save(root, str(path), tf.function(serve).get_concrete_function(x))


def with_composite_input(kind: str) -> Callable[[Path, Generator, Sizes], None]:
    def save(path: Path, _: Generator, __: Sizes) -> None:
        root = tf.Module()
        (root.table,) = table()
        spec = tf.SparseTensorSpec if kind == "sparse" else tf.RaggedTensorSpec

        def serve(x: tf.SparseTensor | tf.RaggedTensor) -> dict[str, object]:
            words = x if kind == "sparse" else x.to_sparse()
            return {"y": hashed(root.table, words), "lengths": x.with_values(tf.strings.length(x.values))}  # fmt: skip

        tf.saved_model.save(root, str(path), tf.function(serve, [spec([None, None], tf.string)]))

    return save


def with_list_input(path: Path, _: Generator, __: Sizes) -> None:
    root = tf.Module()
    (root.table,) = table()

    def serve(x: list[tf.RaggedTensor]) -> dict[str, object]:
        return {"y": hashed(root.table, x[0].to_sparse()) - hashed(root.table, x[1].to_sparse())}

    specs = [tf.RaggedTensorSpec([None, None], tf.string)] * 2
    tf.saved_model.save(root, str(path), tf.function(serve, [specs]))


def of_tensorflow_1(path: Path, rng: Generator, _: Sizes) -> None:
    """A sparse input and a sparse output, and a mutable table that the saver restores."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.sparse_placeholder(tf.string, [None, None])
        known = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, 0, name="known")
        ids = x.with_values(known.lookup(x.values))
        y = tf.nn.safe_embedding_lookup_sparse(
            v1.Variable(rng.normal(size=(9, 2)).astype("f")), ids
        )
        session.run([v1.global_variables_initializer(), known.insert(WORDS[:8], np.arange(1, 9))])
        v1.saved_model.simple_save(session, str(path), {"x": x}, {"y": y, "ids": ids})


def with_first_tables(path: Path, rng: Generator, _: Sizes) -> None:
    """The first versions of the tables' ops, whose handles are references."""
    v1, raw = tf.compat.v1, tf.raw_ops
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.string, [None])
        ids = raw.MutableHashTable(key_dtype=tf.string, value_dtype=tf.int64)
        rows = raw.MutableHashTableOfTensors(key_dtype=tf.string, value_dtype=tf.float32, value_shape=[2])  # fmt: skip
        lengths = tf.cast(tf.strings.length(x), tf.int64)
        both = tf.cast(tf.stack([lengths, -lengths], 1), tf.float32) / 9
        fill = [raw.LookupTableInsert(table_handle=own, keys=x, values=values) for own, values in ((ids, lengths), (rows, both))]  # fmt: skip
        with tf.control_dependencies(fill):
            found = raw.LookupTableFind(table_handle=rows, keys=x, default_value=[0.0, 0.0])
            kept = raw.LookupTableExport(table_handle=ids, Tkeys=tf.string, Tvalues=tf.int64)
        y = found * v1.Variable(rng.normal(size=2).astype("f"))
        session.run(v1.global_variables_initializer())
        v1.saved_model.simple_save(session, str(path), {"x": x}, {"y": y, "kept": tf.sort(kept.values)})  # fmt: skip


def in_text(binary: Case) -> Case:
    def export(path: Path, rng: Generator, sizes: Sizes) -> GradTarget | None:
        target = binary.export(path, rng, sizes)
        (path / "saved_model.pbtxt").write_text(str(parse_saved_model(str(path))), "utf-8")
        (path / "saved_model.pb").unlink()
        return target

    return replace(binary, export=export)


def counting() -> list[object]:
    """Tables that hold something, and that each call adds to."""
    lookup = tf.lookup.experimental
    tables = [lookup.MutableHashTable(tf.string, tf.float32, 0), lookup.DenseHashTable(tf.string, tf.float32, 0, "-", "--", 4)]  # fmt: skip
    for own in tables:
        own.insert(WORDS[:3], [1.0, 2.0, 3.0])
    return list(tables)


def counted(*tables: Any, x: tf.Tensor) -> tf.Tensor:
    words = tf.reshape(x, [-1])
    seen = [own.lookup(words) + 1 for own in tables]
    for own, counts in zip(tables, seen, strict=True):
        own.insert(words, counts)
    return tf.reshape(tf.stack(seen, 1), [tf.shape(x)[0], -1])


def from_file(vocabulary: tf.lookup.StaticVocabularyTable, x: tf.Tensor) -> tf.Tensor:
    words = tf.strings.split(tf.strings.regex_replace(tf.strings.lower(x, "utf-8"), r"\pP", ""))
    return tf.math.bincount(vocabulary.lookup(words), minlength=12, axis=-1, dtype=tf.float32)


def vocabulary_file() -> list[object]:
    file = Path(tempfile.mkdtemp()) / "words.txt"
    file.write_text("\n".join(WORDS[:10]), "utf-8")
    lines = tf.lookup.TextFileInitializer(str(file), tf.string, -2, tf.int64, -1)
    return [tf.lookup.StaticVocabularyTable(lines, 2)]


def from_example(table: tf.Variable, x: tf.Tensor) -> tf.Tensor:
    own = tf.io.parse_example(x, FEATURES)
    rest = own["age"], tf.reduce_sum(own["pairs"], 1), own["ids"].to_tensor(shape=[None, 2]) / 300
    return tf.concat([hashed(table, own["tags"]), *map(flat, rest)], 1)


def from_sequence(x: tf.Tensor) -> tf.Tensor:
    _, lists, lengths = tf.io.parse_sequence_example(tf.io.decode_base64(x), {}, LISTS)
    return tf.concat([tf.reduce_sum(lists["xy"], 1), flat(lengths["name"])], 1)


def from_csv(x: tf.Tensor) -> tf.Tensor:
    size, name = tf.io.decode_csv(x, [[0.0], ["?"]])
    return tf.stack([size, tf.cast(tf.strings.length(name, unit="UTF8_CHAR"), tf.float32)], 1)


def from_files(decode: Build, x: tf.Tensor, **options: Any) -> tf.Tensor:
    def one(file: tf.Tensor) -> tf.Tensor:
        image = tf.image.convert_image_dtype(decode(file), tf.float32)
        return tf.image.resize(tf.ensure_shape(image, [None, None, 3]), [8, 8], **options)

    return flat(tf.map_fn(one, tf.io.decode_base64(x), fn_output_signature=tf.float32))


def detector(table: tf.Variable, x: tf.Tensor) -> object:
    levels = tf.sigmoid(tf.reshape(x / 99 - 1, [-1, 36, 4, 3]) * table[:4])
    boxes, scores = levels[..., 0], levels[..., 1, 1:]
    found = tf.image.combined_non_max_suppression(boxes[:, :, None], scores, 3, 4, 0.4, 0.2)
    crops = tf.image.crop_and_resize(x / 255, boxes[:, 0], tf.range(tf.shape(x)[0]), [3, 3])
    return flat(crops), {key: tf.stop_gradient(own) for key, own in found._asdict().items()}


def limited(x: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """The layer needs to know the size of the batch."""
    found = {"boxes": tf.ensure_shape(x, [4, 3, 4]), "labels": tf.ensure_shape(labels, [4, 3])}
    data = {"images": tf.zeros([4, 2, 2, 3]), "bounding_boxes": found}
    return flat(
        keras.layers.MaxNumBoundingBoxes(5, bounding_box_format="xyxy")(data)["bounding_boxes"][
            "boxes"
        ]
    )


def keywords(x: tf.Tensor) -> tf.Tensor:
    def one(file: tf.Tensor) -> tf.Tensor:
        sound, rate = tf.audio.decode_wav(file, 1, 800)
        power = tf.raw_ops.AudioSpectrogram(input=sound, window_size=256, stride=128, magnitude_squared=True)  # fmt: skip
        return tf.raw_ops.Mfcc(spectrogram=power, sample_rate=rate) / 20

    return flat(tf.map_fn(one, x, fn_output_signature=tf.float32))


def transcriber(table: tf.Variable, x: tf.Tensor, labels: tf.Tensor) -> object:
    logits, lengths = tf.transpose(x, [1, 0, 2]) * table[0], tf.fill([tf.shape(x)[0]], 8)
    loss = tf.nn.ctc_loss(tf.sparse.from_dense(labels), logits, None, lengths, blank_index=0)
    (path,), _ = tf.nn.ctc_beam_search_decoder(tf.stop_gradient(logits), lengths, 4)
    return loss[:, None], {"path": path}


def quantized(table: tf.Variable, x: tf.Tensor) -> tf.Tensor:
    fake = tf.quantization.fake_quant_with_min_max_vars
    return fake(x @ fake(table[1:], -1.0, 1.0, 4), table[0, 0] - 2, table[0, 1] + 2)


def on_a_gpu(name: str, layer: Build) -> Case:
    """What Keras exports where it finds a GPU. The answers are those of its export without one."""
    plain = model(name, lambda layers, x: layer(layers, layers.Embedding(9, 3, mask_zero=True)(x)), x=PADDED)  # fmt: skip

    def export(path: Path, rng: Generator, sizes: Sizes) -> GradTarget | None:
        with mock.patch.object(rnn, "_is_gpu_available", return_value=True):
            target = plain.export(path, rng, sizes)
        assert b"CudnnRNNV3" in (path / "saved_model.pb").read_bytes()
        return target

    return replace(plain, export=export, twin=plain.export)


TABLE = {
    "age": normal("4,1"), "size": normal("4,1"), "price": normal("4,1"), "city": made("4,1", word),
    "user": made("4,1", word), "kind": ints("4,1", 0, 4), "item": ints("4,1", 0, 99),
}  # fmt: skip
PADDED = given([[3, 1, 4, 1], [5, 2, 0, 0], [6, 0, 0, 0], [7, 7, 8, 0]], "i32")
SPARSE = {"x": given([[0, 0], [0, 1], [2, 0], [3, 0], [3, 1]], "i64"), "x_1": made("5", word), "x_2": given([4, 2], "i64")}  # fmt: skip
TEXT_MODES: dict[str, dict[str, Any]] = {
    "int": {"output_sequence_length": 6},
    "any_length": {},
    "count": {"output_mode": "count", "ngrams": 2},
    "multi_hot": {"output_mode": "multi_hot", "max_tokens": 9, "standardize": "lower"},
    "tf_idf": {"output_mode": "tf_idf", "ngrams": (1, 3)},
    "characters": {"split": "character", "output_sequence_length": 20},
}
IMAGE_LAYERS: dict[str, dict[str, Any]] = {
    "AugMix": {"num_chains": 1, "chain_depth": 1}, "AutoContrast": {}, "CenterCrop": {"height": 5, "width": 14},
    "ContrastLimitedAdaptiveHistogramEqualization": {"tile_grid_size": (2, 2)}, "CutMix": {},
    "MixUp": {}, "Mosaic": {}, "RandAugment": {"num_ops": 1}, "RandomBrightness": {"factor": 0.3},
    "RandomColorDegeneration": {"factor": 0.8}, "RandomColorJitter": {"brightness_factor": 0.2, "hue_factor": 0.2},
    "RandomContrast": {"factor": 0.4}, "RandomCrop": {"height": 7, "width": 9}, "RandomElasticTransform": {},
    "RandomErasing": {}, "RandomFlip": {}, "RandomGaussianBlur": {}, "RandomGrayscale": {},
    "RandomHue": {"factor": 0.4}, "RandomInvert": {"factor": 0.5}, "RandomPerspective": {},
    "RandomPosterization": {"factor": 4}, "RandomRotation": {"factor": 0.3}, "RandomSaturation": {"factor": 0.7},
    "RandomSharpness": {"factor": 0.7}, "RandomShear": {"x_factor": 0.3, "y_factor": 0.2},
    "RandomTranslation": {"height_factor": 0.3, "width_factor": 0.2, "fill_mode": "wrap"},
    "RandomZoom": {"height_factor": 0.3, "fill_mode": "constant"}, "Rescaling": {"scale": 2, "offset": -9},
    "Resizing": {"height": 5, "width": 7, "interpolation": "lanczos3", "antialias": True, "crop_to_aspect_ratio": True},
    "Solarization": {"addition_factor": 0.2, "threshold_factor": 0.6},
}  # fmt: skip
ENCODINGS = ("int", "one_hot", "multi_hot", "count")
IDS, BOTH = ints("4,3", 0, 7, "i64"), (keras, tf_keras)

# fmt: off
CASES = [
    *(model(f"layer_TextVectorization_{name}", p(vectorized, **options), package, x=made("4,1", sentence)) for name, options in TEXT_MODES.items() for package in BOTH),
    *(model(f"layer_StringLookup_{mode}", lambda layers, x, mode=mode: layers.StringLookup(vocabulary=WORDS[:9], num_oov_indices=2, output_mode=mode)(x) * (1 if mode == "int" else 1.0), x=TOKENS) for mode in ENCODINGS),
    model("layer_StringLookup_inverted", lambda layers, x: layers.Hashing(9)(layers.StringLookup(vocabulary=WORDS[:5], invert=True)(x)), x=IDS),
    *(model("layer_IntegerLookup", lambda layers, x: adapted(layers.IntegerLookup(mask_token=0), [2, 3, 3, 5])(x), package, x=IDS) for package in BOTH),
    *(model(f"layer_CategoryEncoding_{mode}", lambda layers, x, mode=mode: layers.CategoryEncoding(7, mode)(x), x=IDS) for mode in ENCODINGS[1:]),
    model("layer_CategoryEncoding_sparse", lambda layers, x: layers.Dense(3)(layers.CategoryEncoding(7, "count", sparse=True)(x)), tf_keras, x=IDS),
    *(model("layer_Hashing", lambda layers, x, n: layers.Concatenate()([layers.Hashing(50, "the", [3, 4])(x), layers.Hashing(50)(n)]), package, x=TOKENS, n=IDS) for package in BOTH),
    *(model("layer_HashedCrossing", lambda layers, x, n: layers.HashedCrossing(20, "one_hot")((x, n)), package, x=made("4,1", word), n=ints("4,1", 0, 9, "i64")) for package in BOTH),
    model("layer_Discretization", lambda layers, x: adapted(layers.Discretization(num_bins=5), np.linspace(-2, 2, 99))(x), x=normal("4,3")),
    model("layer_Normalization", lambda layers, x: adapted(layers.Normalization(), np.arange(12.0).reshape(4, 3))(x), x=normal("4,3")),
    model("layer_Pipeline", lambda layers, x: layers.Pipeline([layers.Resizing(5, 5, "area"), layers.RandomFlip(seed=1), layers.Rescaling(1 / 255)])(x), x=ints("4,12,12,3", 0, 256, "u8")),
    module("layer_Equalization", lambda x: flat(keras.layers.Equalization()(x)) / 255, x=ints("4,12,12,3", 0, 256, "f32")),
    module("layer_MaxNumBoundingBoxes", limited, x=uniform("4,3,4", 0, 1), labels=IDS),
    model("layer_MelSpectrogram", lambda layers, x: layers.MelSpectrogram(64, 32, num_mel_bins=6)(x) / 50, x=normal("4,200")),
    model("layer_STFTSpectrogram", lambda layers, x: layers.STFTSpectrogram("log", 16, 8, window=None)(x), x=normal("4,64,1")),
    *(on_images(name, **options) for name, options in IMAGE_LAYERS.items()),
    case("feature_space", feature_space, **TABLE),
    case("feature_columns", feature_columns, x=made("4", record)),
    case("signature_sparse", with_composite_input("sparse"), **SPARSE),
    case("signature_ragged", with_composite_input("ragged"), x=made("5", word), x_1=given([0, 2, 2, 3, 5], "i64")),
    case("signature_ragged_list", with_list_input, x=made("5", word), x_1=given([0, 2, 2, 5], "i64"), x_2=made("4", word), x_3=given([0, 1, 4, 4], "i64")),
    case("signature_sparse_unsorted", with_composite_input("sparse"), **SPARSE | {"x": given([[3, 0], [0, 1], [2, 0], [0, 0], [3, 1]], "i64")}),
    case("tables_tf1", with_first_tables, x=made("6", word)),
    case("signature_sparse_tf1", of_tensorflow_1, **SPARSE),
    in_text(case("saved_as_text_tf1", of_tensorflow_1, **SPARSE)),
    in_text(model("saved_as_text", vectorized, x=made("4,1", sentence))),
    module("text_vocabulary_file", from_file, vocabulary_file, x=SENTENCES),
    module("text_mutable_tables", counted, counting, x=TOKENS),
    module("records_example", from_example, table, x=made("4", record)),
    module("records_sequence", from_sequence, x=in_base64("4", sequence)),
    module("records_csv", from_csv, x=made("4", lambda rng: b'%.2f,"%s"' % (rng.normal(), word(rng)))),
    module("records_raw", lambda x: flat(tf.io.decode_raw(tf.io.decode_base64(x), tf.uint8)) / 255, x=in_base64("4", lambda rng: rng.bytes(12))),
    module("files_jpeg", p(from_files, p(tf.io.decode_jpeg, channels=3)), x=in_base64("4", image_file("JPEG"))),
    module("files_png", p(from_files, p(tf.io.decode_image, channels=3), antialias=True), x=in_base64("4", image_file("PNG", "RGBA"))),
    module("files_gif", p(from_files, lambda x: tf.io.decode_gif(x)[-1], method="gaussian"), x=in_base64("4", image_file("GIF", frames=2))),
    module("files_bmp", p(from_files, tf.io.decode_bmp, method="area"), x=in_base64("4", image_file("BMP"))),
    module("images_detector", detector, table, x=PIXELS),
    module("audio_keywords", keywords, x=made("4", wav_file(1, 700))),
    module("audio_ctc", transcriber, table, x=normal("4,8,3"), labels=ints("4,3", 1, 3)),
    module("quantization_aware", quantized, table, x=normal("4,19")),
    on_a_gpu("cudnn_lstm", lambda layers, x: layers.Bidirectional(layers.LSTM(4))(x)),
    on_a_gpu("cudnn_gru", lambda layers, x: layers.GRU(4)(x)),
]
# fmt: on
