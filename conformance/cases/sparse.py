"""Sparse and ragged tensors. Each is made inside its model, from the numbers that are not small."""

from __future__ import annotations

from functools import partial as p
from typing import Any

import numpy as np
import tensorflow as tf

from function_case import Function, op
from media import sentence, word
from spec import Case, Input, given, ints, made, normal

SP, RAGGED, RAW = tf.sparse, tf.ragged, tf.raw_ops


def holes(shape: str) -> Input:
    """Most elements are 0, and so is the whole second row."""

    def sample(rng: np.random.Generator, dims: tuple[int, ...]) -> np.ndarray:
        values = rng.normal(0, 1, dims) * (rng.random(dims) < 0.5)
        values[1:2] = 0
        return values

    return Input(shape, "f32", sample)


def sparse(x: tf.Tensor) -> tf.SparseTensor:
    return SP.from_dense(x)


def reversed_sparse(x: tf.Tensor) -> tf.SparseTensor:
    own = sparse(x)
    return tf.SparseTensor(own.indices[::-1], own.values[::-1], own.dense_shape)


def ragged(x: tf.Tensor) -> tf.RaggedTensor:
    return RAGGED.boolean_mask(x, tf.not_equal(x, 0))


def on_holes(name: str, function: Function, *shapes: str, grad: bool = True) -> Case:
    """Also on tensors that have no entries at all."""
    empty = [Input(shape, "f32", lambda _, dims: np.zeros(dims)) for shape in shapes]
    return op(name, function, *map(holes, shapes), also=[empty], grad=grad)


def parts(x: tf.SparseTensor) -> dict[str, tf.Tensor]:
    return {"sp_indices": x.indices, "sp_values": x.values, "sp_shape": x.dense_shape}


def ids_of(x: tf.Tensor) -> tf.SparseTensor:
    return SP.map_values(lambda values: tf.cast(abs(values) * 4, tf.int64) % 6, sparse(x))


def crossed(x: tf.Tensor, words: tf.Tensor, dense: tf.Tensor) -> list[object]:
    tokens = tf.strings.split(words)
    columns = [ids_of(x), tokens.to_sparse(), dense, tf.strings.as_string(dense)]
    lists = [[own.indices, own.values, own.dense_shape] for own in columns[:2]]
    raw = dict(
        zip(("indices", "values", "shapes"), map(list, zip(*lists, strict=True)), strict=True)
    )
    salted = p(RAW.SparseCrossHashed, **raw, num_buckets=999, salt=[3, -4])
    mixed = [tokens, dense, columns[0], RAGGED.constant([[1, 2], [3], []], tf.int64)]
    return [
        SP.cross(columns, separator="·"),
        tf.compat.v1.sparse.cross_hashed(columns),
        SP.cross_hashed(columns[1:], 1000, 77),
        # With a strong hash, TensorFlow crashes on dense integers.
        [salted(strong_hash=own, dense_inputs=columns[2 + own :]) for own in (True, False)],
        RAW.SparseCross(**{key: own[1:] for key, own in raw.items()}, dense_inputs=[], hashed_output=False, num_buckets=0, hash_key=0, out_type=tf.string, internal_type=tf.string),
        RAGGED.cross(mixed),
        RAGGED.cross_hashed(mixed, 50),
    ]  # fmt: skip


def counted(x: tf.Tensor) -> list[object]:
    ids = ids_of(x)
    forms = [ids, ragged(x).with_values(ids.values), SP.to_dense(ids)]
    weighted = [sparse(x), ragged(x), x]
    return [
        [count(own, axis=-1, minlength=3), count(own, axis=-1, maxlength=4, binary_output=True), count(own, weights, axis=-1)]
        for own, weights in zip(forms, weighted, strict=True)
        for count in (tf.math.bincount, SP.bincount)
    ]  # fmt: skip


def looked_up(x: tf.Tensor, table: tf.Tensor) -> list[tf.Tensor]:
    ids, weights = ids_of(x), SP.map_values(abs, sparse(x))
    lookup = p(tf.nn.safe_embedding_lookup_sparse, table, ids)
    plain = tf.nn.embedding_lookup_sparse(table, SP.fill_empty_rows(ids, 0)[0], None)
    return [plain, *(lookup(own, combiner) for own in (None, weights) for combiner in ("sum", "mean", "sqrtn"))]  # fmt: skip


def with_gradient(function: Function) -> Function:
    """A model that holds TensorFlow's own gradient ops for `function`."""

    def gradient(*inputs: tf.Tensor) -> list[tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            loss = tf.reduce_sum(tf.sin(function(*inputs)))
        return [tf.convert_to_tensor(own) for own in tape.gradient(loss, inputs)]

    return gradient


def filled_rows(x: tf.Tensor, default: tf.Tensor) -> Any:
    own = ragged(x)
    return RAW.RaggedFillEmptyRows(
        value_rowids=own.value_rowids(), values=own.values, nrows=own.nrows(), default_value=default
    )


I64 = p(given, dtype="i64")
TO_DENSE = [I64([[0, 1], [1, 0]]), I64([2, 2]), normal("2"), normal("")]

# fmt: off
CASES = [
    on_holes("sparse_to_dense", lambda x: SP.to_dense(sparse(x), 7.0), "a,b,c"),
    op("sparse_to_dense_checks", lambda i, s, v, d: RAW.SparseToDense(sparse_indices=i, output_shape=s, sparse_values=v, default_value=d), *TO_DENSE, rejects=[[I64(bad), *TO_DENSE[1:]] for bad in ([[1, 0], [0, 1]], [[0, 1], [0, 1]], [[0, 1], [0, 2]], [[-1, 0], [0, 0]])]),
    op("sparse_to_dense_vector", lambda i, v: RAW.SparseToDense(sparse_indices=i, output_shape=[5], sparse_values=v, default_value="é", validate_indices=False), given([4, 1], "i32"), made("", word)),
    on_holes("sparse_reorder", lambda x: [SP.reorder(reversed_sparse(x)), SP.transpose(sparse(x), [2, 0, 1])], "a,b,c"),
    on_holes("sparse_reshape", lambda x: [SP.reshape(sparse(x), own) for own in ([-1], [2, -1, 3], [6, -1])] + [SP.expand_dims(sparse(x), 1)], "a,6"),
    op("sparse_reshape_checks", lambda x, shape: SP.reshape(sparse(x), shape), holes("4,3"), I64([2, -1]), rejects=[[holes("4,3"), I64(bad)] for bad in ([5, -1], [-1, -1], [2, 5], [-2, -6])]),
    on_holes("sparse_concat", lambda x, y: [SP.concat(axis, [sparse(x), sparse(y), sparse(x)]) for axis in (0, -1)], "a,b", "a,b"),
    on_holes("sparse_slice", lambda x: [SP.slice(sparse(x), [1, 2], [2, 99]), SP.slice(sparse(x), [99, 0], [1, 1])], "a,A"),
    on_holes("sparse_split", lambda x: SP.split(sparse(x), 4, axis=1), "a,A", grad=False),
    op("sparse_fill_empty_rows", lambda x, d: [SP.fill_empty_rows(own(x), d) for own in (sparse, reversed_sparse)], holes("A,3"), normal("")),
    op("sparse_fill_empty_rows_gradient", with_gradient(lambda x, d: SP.fill_empty_rows(sparse(x), d)[0].values), holes("A,3"), normal(""), grad=False),
    op("ragged_fill_empty_rows", filled_rows, holes("A,3"), normal("")),
    op("ragged_fill_empty_rows_gradient", with_gradient(lambda x, d: filled_rows(x, d)[1]), holes("A,3"), normal(""), grad=False),
    on_holes("sparse_retain", lambda x: SP.reset_shape(SP.retain(sparse(x), sparse(x).values > 0)), "a,b"),
    *(op(f"sparse_matmul_{a}_{b}", lambda x, y, a=a, b=b: SP.sparse_dense_matmul(sparse(x), y, a, b), holes("b,a" if a else "a,b"), normal("c,b" if b else "b,c"), rejects=[[holes("3,3"), normal("4,4")]]) for a in (False, True) for b in (False, True)),
    op("sparse_matmul_gradient", with_gradient(lambda x, y: SP.sparse_dense_matmul(sparse(x), y)), holes("a,b"), normal("b,c")),
    op("sparse_matmul_complex", lambda x, y: SP.sparse_dense_matmul(SP.map_values(lambda own: tf.complex(own, own * own), sparse(x)), y, True), holes("b,a"), normal("b,c", "c64"), grad=False),
    op("sparse_hinted_matmul", p(tf.matmul, a_is_sparse=True, transpose_b=True), holes("a,b"), normal("c,b")),
    on_holes("sparse_add", lambda x, y: [SP.add(sparse(x), y), SP.add(sparse(x), sparse(y)), SP.add(sparse(x), sparse(y), 0.7)], "A,b", "A,b"),
    op("sparse_add_gradient", with_gradient(lambda x, y: SP.add(sparse(x), sparse(y), 0.3).values), holes("A,b"), holes("A,b"), grad=False),
    op("sparse_slice_gradient", with_gradient(lambda x: SP.slice(sparse(x), [2, 1], [4, 2]).values), holes("A,B"), grad=False),
    on_holes("sparse_extremes", lambda x, y: [SP.maximum(sparse(x), sparse(y)), SP.minimum(sparse(x), sparse(y))], "A,b", "A,b", grad=False),
    op("sparse_dense_cwise", lambda x, y: [sparse(x) * y, sparse(x) / y[0]], holes("a,b,c"), normal("b,1")),
    op("sparse_dense_cwise_add", lambda x, y: RAW.SparseDenseCwiseAdd(**parts(sparse(x)), dense=y), holes("a,b"), normal("b"), grad=False),
    on_holes("sparse_reduce_sum", lambda x: [SP.reduce_sum(sparse(x), axis, keep) for axis in (None, 1, [0, -1]) for keep in (False, True)], "a,b,c"),
    op("sparse_reduce_others", lambda x: [f(sparse(x), axis, keep, own) for f, own in ((SP.reduce_max, False), (SP.reduce_max, True), (SP.reduce_sum, True)) for axis in (1, [0, -1]) for keep in (False, True)], holes("a,b,c"), grad=False),
    op("sparse_softmax", lambda x: SP.softmax(sparse(x)), holes("a,b,c")),
    op("sparse_embedding", looked_up, holes("A,b"), variables=[normal("6,3")]),
    *(op(f"sparse_segment_rows_{own}", with_gradient(lambda x, own=own: getattr(SP, f"segment_{own}")(x, [4, 0, 4, 2], [0, 0, 1, 3], sparse_gradient=True)), normal("5,b"), grad=False) for own in ("sum", "mean", "sqrt_n")),
    op("sparse_cross", crossed, holes("3,3"), made("3", sentence), ints("3,2", -(2**40), 2**40, "i64")),
    op("bincounts", counted, holes("A,B"), grad=False),
    op("bincount_weights", lambda x, weights: tf.math.bincount(x, weights, axis=-1), ints("a,B", 0, 5), normal("a,B"), twin=lambda x, weights: tf.einsum("ab,abn->an", weights, tf.one_hot(x, tf.reduce_max(x) + 1))),
    op("histogram", lambda x, ends: tf.histogram_fixed_width(x, ends, 7), normal("A,B"), given([-1, 1.5]), also=[[normal("0,2"), given([0, 1])]], rejects=[[normal("2,2"), given([1, 1])]]),

    on_holes("ragged_to_tensor", lambda x: [ragged(x).to_tensor(own, shape=shape) for own, shape in [(None, None), (9.0, [None, 2]), (None, [2, 20]), (1.0, [20, None])]], "a,A"),
    on_holes("ragged_to_tensor_nested", lambda x: [ragged(x).to_tensor(), ragged(x).to_tensor(2.0, shape=[None, 2, 3])], "a,b,c"),
    op("ragged_to_tensor_rows", lambda x, i, d: [tf.RaggedTensor.from_value_rowids(x, i, 5).to_tensor(own, shape=shape) for own, shape in [(d, None), (0.0, [4, 1, 3])]], normal("4,3"), I64([0, 0, 2, 3]), normal("3"), grad=False, rejects=[[normal("4,3"), I64([0, 2, 1, 3]), normal("3")]]),
    on_holes("ragged_to_sparse", lambda x: [ragged(x).to_sparse(), tf.RaggedTensor.from_row_lengths(x[0], [1, 0, tf.shape(x)[1] - 1]).to_sparse()], "a,b,c"),
    op("ragged_gather", lambda x, i: [tf.gather(ragged(x), i), tf.gather(ragged(x), i[0]), ragged(x)[:, :2], ragged(x)[::-1, :, 1:]], holes("5,b,c"), ints("a,2", 0, 5), rejects=[[holes("5,2,2"), given([[5, 0]], "i32")]]),
    op("ragged_gather_one", lambda x, i: tf.gather(ragged(x), i), holes("5,b,c"), ints("", 0, 5)),
    op("ragged_range", RAGGED.range, ints("A", -5, 5), ints("A", -5, 9), given(2, "i32"), also=[[given([9, 0], "i32"), given([0, 3], "i32"), given(-4, "i32")], [given([], "i32"), given([], "i32"), given(1, "i32")]], rejects=[[ints("1", 0, 1), ints("1", 2, 3), given(0, "i32")]]),
    op("ragged_range_wide", RAGGED.range, given([-(2**31), 2**31 - 1], "i32"), given([2**31 - 1, -(2**31)], "i32"), given([2**30, -(2**30)], "i32")),
    op("ragged_range_floats", p(RAGGED.range, row_splits_dtype=tf.int32), given([0, 1.5]), given(3.25), given([0.5, 0.25]), grad=False),
    on_holes("ragged_arithmetic", lambda x: [tf.reduce_sum(ragged(x), 1), tf.concat([ragged(x), ragged(-x)], 1), ragged(x) * x[:, :1], tf.tile(ragged(x), [1, 2])], "a,b"),
    op("ragged_map", lambda x: tf.map_fn(lambda row: tf.strings.split(row, "a"), tf.strings.split(x), fn_output_signature=tf.RaggedTensorSpec([None, None], tf.string)), made("a", sentence), also=[[made("0", sentence)]]),
    op("ragged_map_floats", lambda x: tf.map_fn(lambda row: tf.cumsum(row)[1:] * 2, ragged(x)), holes("a,A")),
]
# fmt: on
