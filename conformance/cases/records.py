"""Examples, CSV, and the plain encodings of bytes."""

from __future__ import annotations

import gzip
import zlib
from functools import partial as p

import numpy as np
import tensorflow as tf
from numpy.random import Generator

from function_case import op
from media import example, in_base64, sentence, some_words
from spec import Input, made, normal, texts

IO, RAW = tf.io, tf.raw_ops
FEATURES = {
    "age": IO.FixedLenFeature([], tf.float32),
    "box": IO.FixedLenFeature([2, 2], tf.int64, [[1, 2], [3, 4]]),
    "città": IO.FixedLenFeature([1], tf.string, ["?"]),
    "pairs": IO.FixedLenSequenceFeature([2], tf.float32, True, -1.0),
    "tags": IO.VarLenFeature(tf.string),
    "absent": IO.VarLenFeature(tf.int64),
    "ids": IO.RaggedFeature(tf.int64),
    "words": IO.RaggedFeature(tf.string, "words", row_splits_dtype=tf.int64),
}
CONTEXT = {key: FEATURES[key] for key in ("age", "città", "tags", "ids")}
LISTS = {
    "xy": IO.FixedLenSequenceFeature([2], tf.float32),
    "name": IO.FixedLenSequenceFeature([], tf.string, allow_missing=True),
    "seen": IO.VarLenFeature(tf.int64),
    "said": IO.RaggedFeature(tf.string),
}


def features(rng: Generator) -> dict[str, object]:
    """Each but the age is missing now and then, and a list may be empty."""
    optional = {
        "box": rng.integers(-(2**62), 2**62, 4),
        "città": some_words(rng, 1),
        "pairs": rng.normal(size=2 * rng.integers(4)),
        "tags": some_words(rng, int(rng.integers(4))),
        "ids": rng.integers(-5, 300, rng.integers(4)),
        "words": some_words(rng, int(rng.integers(3))),
        "spare": [1.0],
    }
    return {"age": rng.normal(size=1)} | {k: v for k, v in optional.items() if rng.random() < 0.7}


def record(rng: Generator) -> bytes:
    return example(features(rng))


def sequence(rng: Generator) -> bytes:
    steps = range(rng.integers(4))
    lists: dict[str, object] = {
        "xy": [rng.normal(size=2) for _ in steps],
        "seen": [rng.integers(0, 9, rng.integers(3)) for _ in steps],
        "said": [some_words(rng, int(rng.integers(3))) for _ in steps],
    }
    names = {"name": [some_words(rng, 1) for _ in steps]} if rng.random() < 0.6 else {}
    return example(features(rng), lists | names)


def bad_records(*changes: dict[str, object]) -> list[list[Input]]:
    return [[made("2", lambda _, own=own: example({"age": [1.0]} | own))] for own in changes]  # type: ignore[misc]


def older_examples(x: tf.Tensor) -> list[object]:
    common = {
        "sparse_keys": ["tags", "ids"],
        "dense_keys": ["age", "box"],
        "dense_defaults": [tf.zeros([0]), tf.ones([4], tf.int64)],
        "sparse_types": [tf.string, tf.int64],
        "dense_shapes": [[], [4]],
    }
    single = RAW.ParseSingleExample(serialized=x[0], num_sparse=2, **common)
    return [RAW.ParseExample(serialized=x, names=tf.zeros([0], tf.string), **common), single]


def older_sequences(x: tf.Tensor) -> list[object]:
    x = IO.decode_base64(x)
    common = {
        "feature_list_dense_missing_assumed_empty": ["name"],
        "context_sparse_keys": ["tags"],
        "context_dense_keys": ["age"],
        "feature_list_sparse_keys": ["seen"],
        "feature_list_dense_keys": ["xy", "name"],
        "context_dense_defaults": [tf.zeros([0])],
        "context_sparse_types": [tf.string],
        "feature_list_dense_types": [tf.float32, tf.string],
        "context_dense_shapes": [[]],
        "feature_list_sparse_types": [tf.int64],
        "feature_list_dense_shapes": [[2], []],
    }
    counts = {"Ncontext_sparse": 1, "Ncontext_dense": 1, "Nfeature_list_sparse": 1, "Nfeature_list_dense": 2}  # fmt: skip
    batch = RAW.ParseSequenceExample(serialized=x, debug_name=tf.zeros([0], tf.string), **common, **counts)  # fmt: skip
    return [batch, RAW.ParseSingleSequenceExample(serialized=x[0], debug_name="", **common)]


def noise(count: int) -> p[bytes]:
    return p(Generator.bytes, length=count)


def raw(x: tf.Tensor) -> list[tf.Tensor]:
    x, dtypes = IO.decode_base64(x), (tf.uint8, tf.int16, tf.int32, tf.int64)
    fixed = [IO.decode_raw(x, dtype, fixed_length=n) for dtype in dtypes for n in (8, 24)]
    return fixed + [IO.decode_raw(x, dtype, end) for dtype in dtypes for end in (True, False)]


COLUMNS = [[0], tf.zeros([0]), ["?"], tf.constant([-1], tf.int64), tf.constant([0.5], tf.float64)]
LINES = ['1,2.5,"é, ""b""",4,1e3', ",-0,,,", ' 7 ,inf,東京,"8",', '3,.5,"a\nb",0,0']
# An unpacked float and an unpacked integer, and an age that a second message replaces.
UNUSUAL = b"\x0a\x1e\x0a\x0e\x0a\x03age\x12\x07\x12\x05\x0d\0\0\x80?\x0a\x0c\x0a\x03ids\x12\x05\x1a\x03\x08\xac\x02"  # fmt: skip

# fmt: off
CASES = [
    op("parse_example", p(IO.parse_example, features=FEATURES), made("A", record), also=[[texts([])], [made("700", record)], [texts([UNUSUAL, UNUSUAL + example({"age": [2.0]})])]], rejects=[[texts([""])], [texts(["not a record"])], [texts([example({"age": [0.1]})[:-5]])], *bad_records({"age": [1]}, {"age": [1.0, 2.0]}, {"box": [1, 2]}, {"pairs": [1.0]}, {"tags": [1.0]}, {"città": np.array([], "S")})]),
    op("parse_single_example", p(IO.parse_single_example, features=FEATURES), made("", record)),
    op("parse_example_partitions", p(IO.parse_example, features={"a": IO.RaggedFeature(tf.float32, "pairs", [IO.RaggedFeature.UniformRowLength(2)]), "b": IO.SparseFeature("at", "value", tf.float32, 9)}), made("a", lambda rng: example({"pairs": rng.normal(size=4), "at": rng.permutation(9)[:3], "value": rng.normal(size=3)}))),
    op("parse_example_older", older_examples, made("A", record)),
    op("parse_sequence_example", lambda x: IO.parse_sequence_example(IO.decode_base64(x), CONTEXT, LISTS), in_base64("A", sequence), rejects=[[in_base64("1", lambda _, own=own: example({"age": [1.0]}, own))] for own in ({}, {"xy": [[1.0]]}, {"xy": [[1, 2]]})]),  # type: ignore[misc]
    op("parse_single_sequence_example", lambda x: IO.parse_single_sequence_example(IO.decode_base64(x), CONTEXT, LISTS), in_base64("", sequence)),
    op("parse_sequence_example_older", older_sequences, in_base64("A", sequence)),
    op("decode_csv", p(IO.decode_csv, record_defaults=COLUMNS), texts(LINES), also=[[texts([])]], rejects=[[texts([bad])] for bad in ("", "1,2,a,4", "1,2,a,4,5,6", "1,,a,4,5", "1.5,2,a,4,5", '1,2,a"b,4,5', '1,2,"a"b",4,5', '1,2,"a,4,5', "1,2,a,4,5\n")], pointwise=True),
    op("decode_csv_options", p(IO.decode_csv, record_defaults=[["?"], [7.0]], field_delim=";", use_quote_delim=False, na_value="NA", select_cols=[0, 2]), texts([['"é";x;1', "NA;;NA;more"], ["a,b;;", ";;2"]])),
    op("base64", lambda x: [IO.encode_base64(x, pad) for pad in (False, True)] + [IO.decode_base64(IO.encode_base64(x, True))], made("A", sentence), also=[[texts([b"", b"\xff\xfe\xfd"])], [texts([])]]),
    op("base64_checks", IO.decode_base64, texts(["YQ", "YQ==", "YR", "-_-_"]), rejects=[[texts([bad])] for bad in ("Y", "a+/b", "YQ =", "é")]),
    op("decode_raw", raw, in_base64("a,b", noise(16)), also=[[in_base64("0,2", noise(8))]], rejects=[[in_base64("1,1", noise(7))], [texts([["AAAAAAAAAAA", "AAAAAAAAAAAAAAAAAAAAAA"]])]]),
    op("decode_raw_floats", lambda x: [IO.decode_raw(x, dtype, end) for dtype in (tf.float16, tf.float32, tf.float64, tf.complex64) for end in (True, False)], texts(["ABCDEFGH", "12345678"]), pointwise=True),
    op("decode_compressed", lambda x, y: [IO.decode_compressed(IO.decode_base64(own), kind) for own, kind in ((x, "GZIP"), (y, "ZLIB"))], in_base64("a", lambda rng: gzip.compress(sentence(rng))), in_base64("b", lambda rng: zlib.compress(sentence(rng))), rejects=[[texts(["YWJjZGVm"]), texts([])]]),
    op("tensor_messages", lambda x, y: [IO.parse_tensor(IO.serialize_tensor(own), own.dtype) for own in (x, y)], normal("a,b"), made("a", sentence), grad=False),
    op("parse_tensor", lambda x: IO.parse_tensor(IO.decode_base64(x), tf.int32), in_base64("", lambda rng: bytes(IO.serialize_tensor(rng.integers(9, size=(2, 3), dtype="i")).numpy())), rejects=[[texts("YWJjZGVm")], [in_base64("", lambda _: bytes(IO.serialize_tensor(1.0).numpy()))]]),
]
# fmt: on
