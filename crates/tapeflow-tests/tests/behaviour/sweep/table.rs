//! The functions that are swept. Ops that only move or compare elements are left out.

use tapeflow::image::{ResizeMethod, extract_patches, resize};
use tapeflow::layers::*;
use tapeflow::linalg::{self, cross, global_norm, matvec, trace};
use tapeflow::losses::{self, Scores};
use tapeflow::math::*;
use tapeflow::nn::*;
use tapeflow::*;

use super::inputs::Input::{self, Any, Grid, Labels, Ordinary, Positive, PositiveGrid};
use super::inputs::weights;
use super::{Entry, Promise};

const ALL: Promise = Promise {
    value_floor: 0.0,
    gradient_floor: 0.0,
    floor_grows: false,
    has_limit: true,
    has_gradient_limit: true,
    reaches_the_end: true,
};
/// The slope is worked out from a value that nears 1.
const SATURATING: Promise = Promise { gradient_floor: 1e-6, ..ALL };
/// The value is the logarithm of a share that nears 1.
const LOGARITHMIC: Promise = Promise { value_floor: 1e-6, ..SATURATING };
/// The gradient at an infinity is one infinity over another.
const UNBOUNDED: Promise = Promise { has_gradient_limit: false, ..ALL };
/// There is no limit, or it is one infinity over another. That NaN tells that training has diverged.
const FINITE: Promise = Promise { has_limit: false, ..ALL };
/// The terms are added in order in `f32`, as `a + b + c` adds them.
const SUMS: Promise = Promise { reaches_the_end: false, ..ALL };
/// Products of the inputs pass through saturating functions.
const GATED: Promise = Promise {
    value_floor: 1e-6,
    gradient_floor: 1e-5,
    floor_grows: true,
    reaches_the_end: false,
    ..FINITE
};

const ROWS: Input = Any(&[3, 6]);
const ROW: Input = Ordinary(&[6]);
const LABELS: Input = Labels(&[3, 6]);
const SQUARE: Input = Any(&[3, 3]);
const SCALAR: Input = Any(&[]);
const STEPS: Input = Any(&[2, 3, 4]);
const IMAGES: Input = Any(&[1, 4, 4, 2]);
const VOLUMES: Input = Any(&[1, 3, 3, 3, 1]);
const IDS: [i32; 3] = [0, 0, 0];

/// `layer`, with weights that are the same in every dtype.
fn seeded<L: Module>(layer: Result<L>) -> Result<L> {
    let layer = layer?;
    for variable in layer.trainable_variables() {
        let dims = variable.value().dims()?.to_vec();
        let values = Tensor::from_vec(weights(dims.iter().product()), dims)?;
        variable.assign(cast(values - 0.609375, variable.dtype()))?;
    }
    Ok(layer)
}

/// Flags that hide some keys from each of three queries.
fn some_keys() -> Mask {
    Mask::Keep(constant([[[true, false, true], [false, false, false], [true, true, false]]]))
}

fn wide(x: &Tensor) -> Tensor {
    cast(x, if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 })
}

fn training_norm(x: &Tensor, w: &Tensor) -> [Tensor; 3] {
    let w = wide(w);
    fused_batch_norm(x, &w, &w, &w, &w, BatchNormOptions::default()).map(|y| cast(y, x.dtype()))
}

macro_rules! table {
    ($($promise:ident { $(($($name:ident: $input:expr),+) => $body:expr;)* })*) => {
        vec![$($(Entry {
            source: stringify!($body),
            inputs: vec![$($input),+],
            function: |inputs| {
                let [$($name),+] = inputs else { unreachable!("an input for each name") };
                Ok($body)
            },
            promise: $promise,
        },)*)*]
    };
}

/// Entries for element-wise functions.
macro_rules! grids {
    ($($promise:ident $inputs:tt: $($function:ident)+;)*) => {
        vec![$($(Entry {
            source: stringify!($function),
            inputs: $inputs.to_vec(),
            function: |x| Ok(grids!(@call $function x $inputs)),
            promise: $promise,
        },)+)*]
    };
    (@call $function:ident $x:ident [$a:expr]) => { $function(&$x[0]) };
    (@call $function:ident $x:ident [$a:expr, $b:expr]) => { $function(&$x[0], &$x[1]) };
}

pub(super) fn entries() -> impl Iterator<Item = Entry> {
    let grids = grids! {
        ALL [Grid]: negative square abs sign reciprocal exp expm1 asin acos atan;
        ALL [Grid]: sinh cosh asinh atanh erf erfc erfinv relu relu6 elu selu softplus softsign;
        ALL [Grid]: log_sigmoid gelu approximate_gelu silu;
        ALL [PositiveGrid]: sqrt rsqrt log log1p acosh ndtri lgamma digamma;
        SATURATING [Grid]: tanh sigmoid bessel_i0e bessel_i1e;
        ALL [Grid, Grid]: add subtract multiply multiply_no_nan divide divide_no_nan xdivy;
        ALL [Grid, Grid]: maximum minimum squared_difference atan2 leaky_relu;
        ALL [Grid, PositiveGrid]: xlogy xlog1py;
        FINITE [Grid]: sin cos tan;
        FINITE [PositiveGrid, Grid]: pow;
    };
    grids.into_iter().chain(table! {
        ALL {
            (x: Grid) => pow(x, 3);
            (x: Grid) => pow(0.5, x);
            (x: Grid) => clip_by_value(x, -2, 2);
            (x: PositiveGrid) => polygamma(2, x);
            (x: PositiveGrid) => zeta(2.5, x);
            (x: PositiveGrid) => igamma(2.5, x);
            (x: PositiveGrid) => igammac(2.5, x);
            (x: PositiveGrid) => betainc(2.5, 30, x);

            (x: ROWS) => reduce_sum(x, 1);
            (x: ROWS) => reduce_mean(x, 0);
            (x: ROWS) => reduce_mean(x, ..);
            (x: ROWS) => reduce_prod(x, 1);
            (x: ROWS) => reduce_max(x, 1);
            (x: ROWS) => reduce_min(x, 0);
            (x: ROWS) => cumsum(x, 1);
            (x: ROWS) => cumprod(x, 1);
            (x: ROWS) => l2_loss(x);
            (x: Any(&[6, 6])) => trace(x);
            (x: ROWS, b: Any(&[6])) => bias_add(x, b);
            (x: ROWS) => segment_sum(x, IDS);
            (x: ROWS) => segment_mean(x, IDS);
            (x: ROWS) => segment_prod(x, IDS);
            (x: ROWS) => segment_max(x, IDS);
            (x: ROWS) => unsorted_segment_sqrt_n(x, IDS, 2);
            (x: IMAGES) => avg_pool2d(x, [3, 3], [1, 1], Padding::Same);
            (x: IMAGES) => max_pool2d(x, [3, 3], [1, 1], Padding::Same);
            (x: VOLUMES) => avg_pool3d(x, [2; 3], [1; 3], Padding::Same);
            (x: IMAGES) => resize(x, [7, 5], ResizeMethod::Bilinear);
            (x: IMAGES) => resize(x, [7, 5], ResizeMethod::Bicubic);
            (x: ROWS) => extract_patches(reshape(x, [1, 3, 6, 1]), [2; 2], [1; 2], [1; 2], Padding::Same);

            (y: ROWS, p: ROWS) => losses::mean_squared_error(y, p);
            (y: ROWS, p: ROWS) => losses::mean_absolute_error(y, p);
            (y: ROWS, p: ROWS) => losses::huber(y, p, 1.5);
            (y: ROWS, p: ROWS) => losses::log_cosh(y, p);
            (p: ROWS) => losses::hinge([[0, 1, 1, 0, 1, 0]; 3], p);
        }
        LOGARITHMIC {
            (x: ROWS) => softmax(x, 1);
            (x: ROWS) => log_softmax(x, 0);
            (x: ROWS) => reduce_logsumexp(x, 1);
            (x: ROWS) => cumulative_logsumexp(x, 1);
            (x: ROWS) => sparse_softmax_cross_entropy_with_logits([0, 3, 5], x);
            (x: ROWS, y: LABELS) => softmax_cross_entropy_with_logits(y, x);
            (x: ROWS, y: LABELS) => sigmoid_cross_entropy_with_logits(y, x);
            (x: ROWS, y: LABELS) => weighted_cross_entropy_with_logits(y, x, 3);
            (x: ROWS, y: LABELS) => losses::binary_crossentropy(y, x, Scores::Logits);
            (x: ROWS, y: LABELS) => losses::categorical_crossentropy(y, x, Scores::Logits);
            (x: ROWS) => losses::sparse_categorical_crossentropy([0, 3, 5], x, Scores::Logits);
        }
        UNBOUNDED {
            (x: ROWS) => norm(x, 1);
            (x: ROWS, y: Any(&[4])) => cast(global_norm([x, y]), x.dtype());
        }
        FINITE {
            (a: SCALAR, b: SCALAR) => linspace(a, b, 5);
            (a: SQUARE) => linalg::svdvals(a);
            (a: SQUARE) => linalg::eigvalsh(a);
            (x: ROWS) => reduce_variance(x, 1);
            (x: ROWS) => reduce_std(x, 1);
            (x: ROWS) => l2_normalize(x, 1);
            (x: ROWS) => clip_by_norm(x, 1.5, 1);
            (x: ROWS, y: Any(&[4])) => clip_by_global_norm([x, y], 1.5).0.remove(0);
            (y: ROWS, p: ROWS) => losses::cosine_similarity(y, p);
            (x: ROWS, w: ROW, b: ROW) => layer_norm(x, w, b, 1e-5);
            (x: ROWS, w: ROW) => training_norm(x, w)[0].clone();
            (x: ROWS, w: ROW) => training_norm(x, w)[1].clone();
            (x: ROWS, w: ROW) => training_norm(x, w)[2].clone();
            (x: ROWS) => local_response_normalization(x, 2, 1.0, 0.5, 0.5);
            (x: ROWS) => seeded(LayerNorm::builder(6).dtype(x.dtype()).build())?.call(x);
            (x: ROWS) => seeded(BatchNorm::builder(6).dtype(x.dtype()).build())?.call(x, true);
            (x: ROWS) => seeded(BatchNorm::builder(6).dtype(x.dtype()).build())?.call(x, false);
        }
        SUMS {
            (x: ROWS, mean: Any(&[6]), variance: Positive(&[6]), w: ROW, b: ROW) =>
                batch_normalization(x, mean, variance, b, w, 1e-3);
            (x: ROWS) => scatter_nd([[1], [1], [1]], x, [2, 6]);
            (x: ROWS) => add_n(unstack(x, 6, 1));
            (a: ROWS, b: Any(&[6, 2])) => matmul(a, b);
            (a: ROWS, b: Any(&[6])) => matvec(a, b);
            (a: ROWS, b: ROWS) => einsum("ik,jk->ij", [a, b]);
            (a: Any(&[2, 3]), b: Any(&[2, 3])) => cross(a, b);
            (x: IMAGES, w: Any(&[2, 2, 2, 3])) => conv2d(x, w, [1, 1], Padding::Valid);
            (x: IMAGES, w: Any(&[2, 2, 2, 2])) => depthwise_conv2d(x, w, [1, 1], Padding::Valid);
            (x: IMAGES, w: Ordinary(&[2, 2, 2, 1]), u: Ordinary(&[1, 1, 2, 2])) =>
                separable_conv2d(x, w, u, [1, 1], Padding::Same);
            (x: VOLUMES, w: Ordinary(&[2, 2, 2, 1, 2])) => conv3d(x, w, [1; 3], Padding::Same);
            (x: ROWS) => seeded(Dense::builder(6, 2).dtype(x.dtype()).build())?.call(x);
            (x: STEPS) => seeded(Conv1D::builder(4, 2, [2]).dtype(x.dtype()).build())?.call(x);
            (x: IMAGES) => seeded(Conv2D::builder(2, 2, [2; 2]).dtype(x.dtype()).build())?.call(x);
            (x: IMAGES) =>
                seeded(Conv2DTranspose::builder(2, 2, [2; 2]).dtype(x.dtype()).build())?.call(x);
            (x: IMAGES) =>
                seeded(DepthwiseConv2D::builder(2, 2, [2; 2]).dtype(x.dtype()).build())?.call(x);
        }
        GATED {
            (a: ROWS, b: ROWS, c: Ordinary(&[3, 3])) => einsum("ik,jk,ij->i", [a, b, c]);
            (a: ROWS, b: Ordinary(&[3])) => einsum("ik,i->i", [a, &stop_gradient(b / 128)]);
            (q: STEPS, k: STEPS, v: STEPS) => attention(q, k, v, Mask::None);
            (q: STEPS, k: STEPS, v: STEPS) => attention(q, k, v, Mask::Causal);
            (q: STEPS, k: STEPS, v: STEPS) => attention(q, k, v, some_keys());
            (x: STEPS) => seeded(MultiHeadAttention::builder(4, 2, 2).dtype(x.dtype()).build())?
                .call(x, x, some_keys());
            (x: STEPS) => seeded(LSTM::builder(4, 2).dtype(x.dtype()).build())?.call(x);
            (x: STEPS) => seeded(GRU::builder(4, 2).dtype(x.dtype()).build())?.call(x);
        }
    })
}
