"""Ops that real files hold beside those of the other tables: older spellings, fused updates,
stateless random numbers, channels-first layouts, and decompositions."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial as p
from math import inf, nan
from pathlib import Path

import tensorflow as tf
from numpy.random import Generator
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from cases.higher import derivative, second
from cases.nn import CHANNEL_STATS
from function_case import Function, op
from spec import Case, GradTarget, Input, definite, given, ints, normal, positive, uniform

la, nn, raw, v1 = tf.linalg, tf.nn, tf.raw_ops, tf.compat.v1
SEED, WEIGHTS, SQUARES = ints("2", -999, 999), normal("5,3"), uniform("5,3", 20, 30)
ADAM = {"beta1_power": 0.7, "beta2_power": 0.8, "lr": 0.1, "beta1": 0.9, "beta2": 0.95, "epsilon": 0.01}  # fmt: skip
RMS_PROP = {"lr": 0.1, "rho": 0.8, "momentum": 0.7, "epsilon": 0.01}
MOMENTUM = {"lr": 0.1, "momentum": 0.8}
# case: (op, its slots, its other arguments)
UPDATES: dict[str, tuple[str, dict[str, Input], dict[str, float]]] = {
    "descent": ("ApplyGradientDescent", {}, {"alpha": 0.1}),
    "momentum": ("ApplyMomentum", {"accum": WEIGHTS}, MOMENTUM),
    "nesterov": ("ApplyMomentum", {"accum": WEIGHTS}, MOMENTUM | {"use_nesterov": True}),
    "keras_momentum": ("ApplyKerasMomentum", {"accum": WEIGHTS}, MOMENTUM),
    "adam": ("ApplyAdam", {"m": WEIGHTS, "v": SQUARES}, ADAM),
    "nadam": ("ApplyAdam", {"m": WEIGHTS, "v": SQUARES}, ADAM | {"use_nesterov": True}),
    "amsgrad": ("ApplyAdamWithAmsgrad", {"m": WEIGHTS, "v": SQUARES, "vhat": SQUARES}, ADAM),
    "adagrad": ("ApplyAdagrad", {"accum": SQUARES}, {"lr": 0.1}),
    "adagrad_v2": ("ApplyAdagradV2", {"accum": SQUARES}, {"lr": 0.1, "epsilon": 0.5}),
    "adagrad_fixed": ("ApplyAdagrad", {"accum": SQUARES}, {"lr": 0.1, "update_slots": False}),
    "rms_prop": ("ApplyRMSProp", {"ms": SQUARES, "mom": WEIGHTS}, RMS_PROP),
    "centered": ("ApplyCenteredRMSProp", {"mg": WEIGHTS, "ms": SQUARES, "mom": WEIGHTS}, RMS_PROP),
}


def update(name: str, prefix: str = "", rows: list[int] | None = None) -> Case:
    """One step on resource variables, or on some of their rows."""
    kind, slots, arguments = UPDATES[name]
    some = {} if rows is None else {"indices": rows}

    def function(grad: tf.Tensor, *variables: tf.Variable) -> list[tf.Tensor]:
        handles = {key: v.handle for key, v in zip(("var", *slots), variables, strict=True)}
        getattr(raw, f"Resource{prefix}{kind}")(
            **handles, **arguments, **some, **{_slope(kind): grad}
        )
        return [variable.read_value() for variable in variables]

    grad = WEIGHTS if rows is None else normal(f"{len(rows)},3")
    variables = [WEIGHTS, *slots.values()]
    return op(f"{prefix.lower()}apply_{name}", function, grad, variables=variables, grad=False)


def update_of_references(name: str) -> Case:
    """The same step in a TensorFlow 1 model, whose session could not answer twice."""
    kind, slots, arguments = UPDATES[name]

    def export(path: Path, rng: Generator, sizes: Mapping[str, int]) -> None:
        with tf.Graph().as_default(), v1.Session() as session:
            recipes = {"var": WEIGHTS} | slots
            variables = {
                key: v1.Variable(x.draw(rng, sizes), use_resource=False)
                for key, x in recipes.items()
            }
            grad = v1.placeholder(tf.float32, WEIGHTS.dims(sizes))
            step = getattr(raw, kind)(**variables, **arguments, **{_slope(kind): grad})
            with tf.control_dependencies([step]):
                after = {f"y{i}": v.read_value() for i, v in enumerate(variables.values())}
            session.run(v1.global_variables_initializer())
            v1.saved_model.simple_save(session, str(path), {"x0": grad}, after)

    twin = update(name)
    return replace(twin, name=f"reference_{twin.name}", export=export, twin=twin.export)


def _slope(kind: str) -> str:
    return "delta" if kind == "ApplyGradientDescent" else "grad"


def first_top_k() -> Case:
    """TensorFlow no longer builds the op whose count is an attribute, so the file is rewritten."""
    twin = op("old_top_k", lambda x: list(raw.TopKV2(input=x, k=3)), normal("a,H"))

    def export(path: Path, rng: Generator, sizes: Mapping[str, int]) -> GradTarget | None:
        target, file = twin.export(path, rng, sizes), path / "saved_model.pb"
        model = SavedModel.FromString(file.read_bytes())
        functions = model.meta_graphs[0].graph_def.library.function
        nodes = [node for f in functions for node in f.node_def if node.op == "TopKV2"]
        assert nodes
        for node in nodes:
            node.op, node.attr["k"].i = "TopK", 3
            del node.input[1]
        file.write_bytes(model.SerializeToString())
        return target

    return replace(twin, export=export, twin=twin.export)


def channels_first(name: str, function: Function, *inputs: Input, slope: bool = False) -> Case:
    """`function(layout, order, x, ...)` on channels-first `x`. TensorFlow's CPU kernels refuse that
    layout, so it answers for the same op between two transpositions."""
    rank = inputs[0].shape.count(",") + 1
    axes = "DHW"[5 - rank :]

    def first(x: tf.Tensor, *rest: tf.Tensor) -> tf.Tensor:
        return function(f"NC{axes}", lambda *sizes: [1, 1, *sizes], x, *rest)

    def last(x: tf.Tensor, *rest: tf.Tensor) -> tf.Tensor:
        moved = tf.transpose(x, [0, *range(2, rank), 1])
        y = function(f"N{axes}C", lambda *sizes: [1, *sizes, 1], moved, *rest)
        return tf.transpose(y, [0, rank - 1, *range(1, rank - 1)])

    def case(form: Function) -> Case:
        if slope:
            return op(f"nchw_{name}_slope", derivative(form), *inputs, grad=False)
        return op(f"nchw_{name}", form, *inputs)

    return replace(case(first), twin=case(last).export)


def old_batch_norm(version: Function, training: bool) -> Function:
    def function(*tensors: tf.Tensor) -> tf.Tensor:
        named = dict(zip(("x", "scale", "offset", "mean", "variance"), tensors, strict=True))
        return version(**named, is_training=training, epsilon=0.05)[0]

    return function


# Signs and phases of the factors are free, so these give what does not depend on them.
def qr(x: tf.Tensor, full: bool = False) -> list[tf.Tensor]:
    q, r = la.qr(x, full_matrices=full)
    side = min(x.shape[-2:])
    return [tf.abs(q[..., :side]) ** 2, tf.abs(r) ** 2, q @ r, la.matmul(q, q, adjoint_a=True)]


def svd(x: tf.Tensor, full: bool = False) -> list[tf.Tensor]:
    s, u, v = la.svd(x, full_matrices=full)
    side = min(x.shape[-2:])
    bent = u[..., :side] * tf.cast(tf.sin(s), x.dtype)[..., None, :]
    return [
        la.matmul(bent, v[..., :side], adjoint_b=True),
        s,
        *(la.matmul(w, w, adjoint_a=True) for w in (u, v)),
    ]


def eigh(x: tf.Tensor) -> list[tf.Tensor]:
    e, v = la.eigh(x)
    return [la.matmul(v * tf.sin(e)[..., None, :], v, adjoint_b=True), e]


IMAGES, VOLUMES = normal("2,3,7,6", scale=0.4), normal("2,3,4,5,4", scale=0.4)
# name: (function of the layout, of what orders a list for it, and of tensors; those tensors)
# fmt: off
LAYOUTS: dict[str, tuple[Function, list[Input]]] = {
    "conv2d": (lambda f, at, x, w: raw.Conv2D(input=x, filter=w, strides=at(2, 1), padding="SAME", data_format=f), [IMAGES, normal("3,2,3,d")]),
    "depthwise": (lambda f, at, x, w: raw.DepthwiseConv2dNative(input=x, filter=w, strides=at(2, 2), padding="SAME", data_format=f), [IMAGES, normal("3,2,3,2")]),
    "conv3d": (lambda f, at, x, w: raw.Conv3D(input=x, filter=w, strides=at(1, 2, 1), padding="SAME", data_format=f), [VOLUMES, normal("2,3,2,3,d")]),
    "max_pool": (lambda f, at, x: raw.MaxPool(input=x, ksize=at(3, 2), strides=at(2, 1), padding="SAME", data_format=f), [IMAGES]),
    "avg_pool": (lambda f, at, x: raw.AvgPool(value=x, ksize=at(3, 2), strides=at(2, 1), padding="SAME", data_format=f), [IMAGES]),
    "max_pool3d": (lambda f, at, x: raw.MaxPool3D(input=x, ksize=at(2, 3, 2), strides=at(1, 2, 2), padding="SAME", data_format=f), [VOLUMES]),
    "avg_pool3d": (lambda f, at, x: raw.AvgPool3D(input=x, ksize=at(2, 3, 2), strides=at(1, 2, 2), padding="SAME", data_format=f), [VOLUMES]),
    "space_to_depth": (lambda f, _, x: raw.SpaceToDepth(input=x, block_size=2, data_format=f), [normal("2,3,4,6")]),
}
MATRICES = {"tall": "2,5,3", "square": "4,4", "wide": "2,3,5"}
ALIGNMENTS = ("LEFT_LEFT", "LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT")

CASES = [
    op("old_add", lambda x, y: raw.Add(x=x, y=y), normal("a,b"), normal("b")),
    op("old_div", lambda x, y: raw.Div(x=x, y=y), normal("a,b"), positive("b")),
    op("old_div_i32", lambda x, y: [raw.Div(x=x, y=y), raw.Mod(x=x, y=y)], ints("H,2", -99, 99), given([7, -4], "i32")),
    op("old_inv", lambda x: raw.Inv(x=x), positive("a,b")),
    op("old_gather", lambda x, i: raw.Gather(params=x, indices=i), normal("5,b"), ints("a,c", 0, 5)),
    op("old_batch_matmul", lambda x, y: raw.BatchMatMul(x=x, y=y, adj_y=True), normal("d,a,b"), normal("d,c,b")),
    op("old_concat", lambda x, y: raw.Concat(concat_dim=1, values=[x, y]), normal("a,b"), normal("a,c")),
    op("old_bias_add", lambda x, b: raw.BiasAddV1(value=x, bias=b), normal("a,b,c"), normal("c")),
    op("old_in_top_k", lambda x, i: raw.InTopK(predictions=x, targets=i, k=2), normal("H,5"), ints("H", 0, 5)),
    op("old_blocks", lambda x: raw.BatchToSpace(input=tf.sin(raw.SpaceToBatch(input=x, paddings=[[1, 0], [0, 2]], block_size=2)), crops=[[0, 1], [1, 0]], block_size=2), normal("2,5,4,c")),
    op("old_diag", lambda x: [raw.MatrixDiag(diagonal=x), raw.MatrixDiagPart(input=x), raw.Diag(diagonal=x), raw.DiagPart(input=x)], normal("a,a")),
    op("old_max_pool_v2", lambda x: raw.MaxPoolV2(input=x, ksize=[1, 2, 3, 1], strides=[1, 2, 1, 1], padding="SAME"), normal("2,H,W,c")),
    *(op(f"old_{version.__name__}_training{int(training)}", old_batch_norm(version, training), normal("2,a,b,c"), *CHANNEL_STATS)
      for version in (raw.FusedBatchNorm, raw.FusedBatchNormV2) for training in (False, True)),
    first_top_k(),

    *(update(name) for name in UPDATES),
    *(update(name, "Sparse", [3, 0]) for name in ("momentum", "nesterov", "keras_momentum", "adagrad", "adagrad_v2", "rms_prop", "centered")),
    *(update_of_references(name) for name in UPDATES if name not in ("keras_momentum", "amsgrad")),

    *(op(f"{f.__name__}_{dtype}", lambda seed, f=f, dtype=dtype: f([7, 19], seed, dtype=dtype), SEED)
      for f in (tf.random.stateless_uniform, tf.random.stateless_normal, tf.random.stateless_truncated_normal) for dtype in ("float16", "bfloat16", "float32", "float64")),
    *(op(f"stateless_uniform_{dtype}", lambda seed, dtype=dtype: tf.random.stateless_uniform([7, 19], seed, -5, 1000, dtype), SEED) for dtype in ("int32", "int64")),
    *(op(f"stateless_bits_{dtype}", lambda seed, dtype=dtype: tf.random.stateless_uniform([7, 3], seed, None, None, dtype), SEED) for dtype in ("int32", "uint32", "int64", "uint64")),
    *(op(f"old_{f.__name__}", lambda seed, f=f: f(shape=[7, 19], seed=seed), ints("2", 0, 2**40, "i64"))
      for f in (raw.StatelessRandomUniform, raw.StatelessRandomNormal, raw.StatelessTruncatedNormal)),
    op("old_stateless_uniform_int", lambda seed: raw.StatelessRandomUniformInt(shape=[9], seed=seed, minval=3, maxval=90), SEED),
    op("stateless_split", lambda seed: [tf.random.split(seed, 3), tf.random.fold_in(seed, 7)], SEED),
    op("stateless_dropout", lambda x, seed: nn.experimental.stateless_dropout(x, 0.3, seed), normal("H,W"), SEED),
    op("stateless_categorical", lambda x, seed: tf.random.stateless_categorical(x, 9, seed), normal("a,H"), SEED, grad=False),
    op("stateless_shuffle", tf.random.experimental.stateless_shuffle, normal("H,2"), SEED, grad=False),

    *(channels_first(name, function, *inputs, slope=slope) for name, (function, inputs) in LAYOUTS.items() for slope in (False, True)),

    *(op(f"qr_{name}_{dtype}", qr, normal(shape, dtype), tol=1e-9) for name, shape in MATRICES.items() for dtype in ("f64", "c128")),
    *(op(f"svd_{name}_{dtype}", svd, normal(shape, dtype), tol=1e-9) for name, shape in MATRICES.items() for dtype in ("f64", "c128")),
    *(op(f"{f.__name__}_f32", f, normal("2,5,3"), tol=1e-4) for f in (qr, svd)),
    *(op(f"{f.__name__}_full", p(f, full=True), normal("2,5,3", "f64"), grad=False, tol=1e-9) for f in (qr, svd)),
    op("svd_values", p(la.svd, compute_uv=False), normal("2,a,b", "f64"), tol=1e-9),
    op("eigh", eigh, definite("2,b,b", "f64"), tol=1e-9),
    op("eigh_c128", lambda x: eigh(x + la.adjoint(x)), normal("b,b", "c128", scale=0.4), tol=1e-9),
    op("eigh_reads_lower_triangle", eigh, given([[4, 99], [2, 5]], "f64"), tol=1e-9),
    op("eigvalsh", la.eigvalsh, definite("2,b,b"), tol=1e-4),
    op("det_singular", la.det, given([[[1, 2], [2, 4]], [[0, 0], [0, 0]], [[1, 0], [0, 1]]], "f64")),
    *(op(f"eigvalsh_{scale:g}", lambda x, scale=scale: la.eigvalsh(x * scale), definite("130,130", "f64"), grad=False) for scale in (1e-14, 1e10)),
    op("solve_one_for_many", la.triangular_solve, definite("1,b,b"), normal("a,d,b,c")),
    op("unique_nan", tf.unique_with_counts, given([nan, 1, nan, 1]), grad=False),
    op("segment_max_infinite", tf.math.segment_max, given([-inf, -inf, 2]), given([0, 0, 2], "i32"), of="y0"),
    op("cumulative_logsumexp_long", tf.math.cumulative_logsumexp, normal("20000"), grad=False),
    op("igamma_large", tf.math.igamma, uniform("H", 90, 130, "f64"), uniform("H", 90, 130, "f64"), tol=1e-9),
    op("bessel", lambda x: [tf.math.bessel_i0(x), tf.math.bessel_i1(x)], normal("a,b")),
    op("empty", lambda x: tf.parallel_stack([x, raw.Empty(shape=[3], dtype=x.dtype, init=True)]), normal("3"), grad=False),
    op("lrn_slope", derivative(p(nn.lrn, depth_radius=1, alpha=0.3)), normal("2,a,b,5"), grad=False),
    op("old_max_pool_v2_slope", derivative(lambda x: raw.MaxPoolV2(input=x, ksize=[1, 2, 3, 1], strides=[1, 2, 1, 1], padding="SAME")), normal("2,H,W,c")),
    *(op(f"sparse_{f.__name__}_{name}", form(p(f, indices=[3, 0, 3, 1], segment_ids=[0, 0, 0, 2], num_segments=4)), normal("5,b"), grad=name == "counted")
      for f in (tf.sparse.segment_sum, tf.sparse.segment_mean, tf.sparse.segment_sqrt_n) for name, form in (("counted", p), ("slope", derivative))),
    op("pinv", la.pinv, normal("2,5,3", "f64"), tol=1e-9),
    *(op(f"diag_band_{align.lower()}", lambda x, align=align: [
        band := la.diag_part(x, k=(-1, 2), padding_value=9, align=align),
        la.diag(band, k=(-1, 2), num_rows=4, num_cols=5, align=align),
        la.set_diag(x, tf.sin(band), k=(-1, 2), align=align)], normal("2,4,5")) for align in ALIGNMENTS),
]

HIGHER = [
    *(second(f"{f.__name__}_{name}", f, normal(shape, "f64")) for f in (qr, svd) for name, shape in MATRICES.items()),
    second("eigh", eigh, definite("b,b", "f64")),
]
