"""Fake quantisation, and ops that belong to no larger family."""

from __future__ import annotations

from functools import partial as p
from typing import Any

import tensorflow as tf

from cases.sparse import with_gradient
from function_case import op
from media import word
from spec import given, ints, invertible, made, normal, positive, uniform

RAW, QUANT, LINALG = tf.raw_ops, tf.quantization, tf.linalg
X, LOW, HIGH = normal("A,3", scale=2), given(-1.3), given(2.1)
LOWS, HIGHS = given([-1.3, 0.4, -3]), given([2.1, 3, -0.5])
BITS = [{}, {"num_bits": 4}, {"num_bits": 3, "narrow_range": True}]
SEED = ints("2", 0, 1000)


def spectrum(a: tf.Tensor) -> list[tf.Tensor]:
    """What depends neither on the order of the values nor on the vectors' phases."""
    values, vectors = LINALG.eig(a)
    rebuilt = (vectors * tf.exp(values)[..., None, :]) @ LINALG.inv(vectors)
    return [tf.sort(abs(LINALG.eigvals(a))), tf.reduce_sum(abs(vectors), -1), rebuilt]


def pooled(x: tf.Tensor, **options: object) -> Any:
    return tf.nn.max_pool_with_argmax(x, [1, 3, 2, 1], [1, 2, 1, 1], **options)


def gamma_moments(alpha: tf.Tensor) -> tf.Tensor:
    """The samples are not TensorFlow's, but their mean and variance round to the same."""
    samples = tf.random.gamma([200_000], alpha)
    return tf.round(tf.stack(tf.nn.moments(samples, 0)) / alpha * 5)


def in_place(x: tf.Tensor, rows: tf.Tensor) -> list[tf.Tensor]:
    ops = RAW.InplaceUpdate, RAW.InplaceAdd, RAW.InplaceSub
    return [own(x=RAW.DeepCopy(x=x), i=[2, 0], v=RAW.GuaranteeConst(input=rows)) for own in ops]


# fmt: off
CASES = [
    op("fake_quant_args", lambda x: [QUANT.fake_quant_with_min_max_args(x, -1.3, 2.1, **own) for own in BITS] + [QUANT.fake_quant_with_min_max_args(x)], X, also=[[normal("0,3")]]),
    op("fake_quant_vars", lambda *x: [QUANT.fake_quant_with_min_max_vars(*x, **own) for own in BITS], X, LOW, HIGH, also=[[X, given(0), given(0)], [X, given(0.5), HIGH]]),
    op("fake_quant_channels", lambda *x: [QUANT.fake_quant_with_min_max_vars_per_channel(*x, **own) for own in BITS], X, LOWS, HIGHS, rejects=[[normal("2,4"), LOWS, HIGHS]]),
    op("fake_quant_gradients", with_gradient(lambda x, a, b, c, d: QUANT.fake_quant_with_min_max_args(x, -1, 1) + QUANT.fake_quant_with_min_max_vars(x, a, b) + QUANT.fake_quant_with_min_max_vars_per_channel(x, c, d)), X, LOW, HIGH, LOWS, HIGHS, grad=False),
    op("quantize_and_dequantize", lambda x: [RAW.QuantizeAndDequantizeV2(input=x, input_min=0.0, input_max=0.0), RAW.QuantizeAndDequantizeV2(input=x, input_min=0.0, input_max=2.0, signed_input=False, range_given=True, num_bits=3, round_mode="HALF_UP"), RAW.QuantizeAndDequantizeV3(input=x, input_min=-1.0, input_max=2.0, num_bits=4, narrow_range=True), RAW.QuantizeAndDequantizeV2(input=x, input_min=[0.0] * 3, input_max=[0.0] * 3, axis=1, num_bits=5)], X),
    op("quantize_and_dequantize_gradient", with_gradient(lambda x: QUANT.quantize_and_dequantize_v2(x, -1.0, 2.0, range_given=True)), X, grad=False),
    op("quantize_and_dequantize_clipped", lambda x: QUANT.quantize_and_dequantize_v2(x, -1.0, 2.0, range_given=True), X),

    *(op(f"lu_{dtype}", LINALG.lu, invertible("2,a,a", dtype), also=[[normal("0,2,2", dtype)]], rejects=[[given([[[1, 2], [2, 4]]], dtype)], [normal("1,2,3", dtype)]], grad=False) for dtype in ("f32", "f64")),
    op("lu_solve", lambda a, b: LINALG.lu_solve(*LINALG.lu(a), b), invertible("a,a"), normal("a,b"), grad=False),
    *(op(f"eig_{dtype}", spectrum, normal("2,a,a", dtype), tol=tol) for dtype, tol in (("f32", 1e-3), ("f64", 1e-9), ("c128", 1e-9))),
    op("eig_special", lambda a: tf.sort(tf.math.real(LINALG.eigvals(a))), given([[0, 1, 0], [0, 0, 1], [1, 0, 0]], "f64"), also=[[given([[2, 1, 0], [0, 2, 1], [0, 0, 2]], "f64")], [given([[0, 0, 0]] * 3, "f64")], [normal("40,40", "f64")]], rejects=[[normal("2,3", "f64")]], grad=False, tol=1e-9),
    *(op(f"least_squares_{name}", lambda a, b: [RAW.MatrixSolveLs(matrix=a, rhs=b, l2_regularizer=own) for own in (0.0, 0.3)], normal(f"2,{rows},{columns}", "f64"), normal(f"2,{rows},3", "f64"), tol=1e-9) for name, rows, columns in (("tall", "A", "a"), ("wide", "a", "A"))),
    op("least_squares_any_rank", p(LINALG.lstsq, fast=False), normal("A,a", "f64"), normal("A,2", "f64"), also=[[given([[1, 2], [2, 4], [3, 6]], "f64"), normal("3,2", "f64")], [normal("a,A", "f64"), normal("a,2", "f64")]], rejects=[[normal("3,2", "f64"), normal("4,2", "f64")]], grad=False, tol=1e-9),

    *(op(f"max_pool_argmax_{padding.lower()}_{own}", p(pooled, padding=padding, include_batch_in_index=own), normal("2,A,a,3"), also=[[ints("2,5,4,3", 0, 2, "f32")]]) for padding in ("SAME", "VALID") for own in (False, True)),
    op("max_pool_argmax_gradient", with_gradient(lambda x: pooled(x, padding="SAME")[0]), normal("2,A,a,3"), grad=False),
    op("max_pool_argmax_second", lambda x, dy: RAW.MaxPoolGradGradWithArgmax(input=x, grad=dy, argmax=pooled(x, padding="VALID")[1], ksize=[1, 3, 2, 1], strides=[1, 2, 1, 1], padding="VALID"), normal("2,A,a,3"), normal("2,A,a,3"), twin=lambda x, dy: tf.gather(tf.reshape(dy, [2, -1]), pooled(x, padding="VALID")[1], batch_dims=1), grad=False),
    op("unique_slices", lambda x: [RAW.UniqueWithCountsV2(x=x, axis=[axis], out_idx=tf.int64) for axis in (0, -1)] + [RAW.UniqueV2(x=x[:, 0, 0], axis=tf.zeros([0], tf.int32))], ints("A,1,3", 0, 2, "f32"), also=[[ints("0,1,3", 0, 2, "f32")]], grad=False),
    op("unique_slices_strings", lambda x: RAW.UniqueV2(x=x, axis=[0]), made("60,1", word)),
    op("nth_element", lambda x: [RAW.NthElement(input=x, n=2, reverse=own) for own in (False, True)], normal("a,A")),
    op("in_place", in_place, normal("3,a"), normal("2,a"), grad=False),
    op("to_bool", lambda *all: [RAW.ToBool(input=x) for x in all], given(0), given(3, "i32"), normal("0"), given([0])),

    op("gamma_stateless", lambda seed, alpha: tf.random.stateless_gamma([50, 4], seed, alpha), SEED, given([0.3, 1, 2.5, 40]), tol=2e-4),
    op("gamma_stateless_v2", lambda seed, alpha: RAW.StatelessRandomGammaV2(shape=[7, 2, 3], seed=seed, alpha=alpha), SEED, uniform("2,3", 0.1, 3, "f64"), tol=1e-8),
    op("gamma_moments", gamma_moments, given([0.5, 1, 7]), grad=False),
    op("gamma_slope", lambda alpha, x: RAW.RandomGammaGrad(alpha=alpha, sample=x), positive("A"), positive("A"), grad=False),
]
# fmt: on
