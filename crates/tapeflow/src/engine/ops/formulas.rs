//! Short formulas that have names of their own in TensorFlow.

use super::cast::{compose_in_full_precision, in_full_precision, largest_float};
use super::require::{require, require_like};
use super::rescale::{from_units, in_units, peak, unit_for};
use super::softmax::logistic_loss;
use super::window::{Padding, Sliding};
use crate::engine::error::{bail, ensure};
use crate::engine::op::{compose, try_compose};
use crate::engine::tensor::{alike, like};
use crate::math::*;
use crate::{DType, Dim, IntoAxes, IntoTensor, Tensor, cast, nn, ones, reshape, select};

/// `log(sigmoid(x))`, without underflow.
#[track_caller]
pub fn log_sigmoid(x: impl IntoTensor) -> Tensor {
    compose("LogSigmoid", [x.into_tensor()], |[x]| Ok(-softplus(-x)))
}

/// How many elements over `axes` are not zero, as `i64`.
#[track_caller]
pub fn count_nonzero(x: impl IntoTensor, axes: impl IntoAxes) -> Tensor {
    reduce_sum(cast(cast(x, DType::Bool), DType::I64), axes)
}

/// Half the sum of the squares.
#[track_caller]
pub fn l2_loss(x: impl IntoTensor) -> Tensor {
    compose("L2Loss", [x.into_tensor()], |[x]| {
        Ok(in_full_precision(x, |x| reduce_sum(&x * 0.5 * x, ..)))
    })
}

/// As [`sigmoid_cross_entropy_with_logits`](nn::sigmoid_cross_entropy_with_logits), with the loss
/// of the positive labels multiplied by `pos_weight`.
#[track_caller]
pub fn weighted_cross_entropy_with_logits(
    labels: impl IntoTensor,
    logits: impl IntoTensor,
    pos_weight: impl IntoTensor,
) -> Tensor {
    let [logits, labels] = alike(logits, labels);
    let weight = like(pos_weight, logits.dtype());
    let inputs = [logits, labels, weight];
    compose_in_full_precision("WeightedCrossEntropy", inputs, |[logits, labels, weight]| {
        let labels = require_like(labels, &logits, "the labels")?;
        let is_positive = greater_equal(&weight, 0);
        let weight = require(weight, is_positive, "the weight must be 0 or more");
        Ok(logistic_loss(logits, &labels * weight, 1 - labels))
    })
}

/// `x / (bias + alpha * sum)^beta`, where `sum` adds up the squares of the channels that are at
/// most `depth_radius` away on the last axis.
#[track_caller]
pub fn local_response_normalization(
    x: impl IntoTensor,
    depth_radius: usize,
    bias: f64,
    alpha: f64,
    beta: f64,
) -> Tensor {
    compose_in_full_precision("LRN", [x.into_tensor()], |[x]| {
        ensure!(
            [bias, alpha, beta].iter().all(|option| option.is_finite()),
            InvalidArgument,
            "the bias {bias}, alpha {alpha} and beta {beta} must be finite"
        );
        ensure!(x.rank()? > 0, Shape, "a scalar has no channels");
        let reach =
            x.dim(-1).known().map_or(depth_radius, |channels| depth_radius.min(channels as usize));
        let window = ones([reach.saturating_mul(2).saturating_add(1), 1, 1], x.dtype());
        let unit = unit_for(maximum(peak(&x, &(-1).into()), 1));
        let x = in_units(x, &unit);
        let rows = crate::expand_dims(super::matmul::rows_of(square(&x)), -1);
        let sums = reshape(nn::conv1d(rows, window, 1, Padding::Same), x.dynamic_shape());
        // Divided by a huge unit, the bias could underflow, and a window of zeros would give 0 / 0.
        let bias = maximum(bias / &unit / &unit, bias.min(8.0 / largest_float(x.dtype())));
        Ok(from_units(x * pow(sums * alpha + bias, -beta), &pow(unit, 1.0 - 2.0 * beta)))
    })
}

/// A [`depthwise_conv2d`](nn::depthwise_conv2d), and then a convolution with filters of one pixel.
#[track_caller]
pub fn separable_conv2d(
    images: impl IntoTensor,
    depthwise_filters: impl IntoTensor,
    pointwise_filters: impl IntoTensor,
    strides: [usize; 2],
    padding: Padding,
) -> Tensor {
    let [images, depthwise] = alike(images, depthwise_filters);
    let pointwise = like(pointwise_filters, images.dtype());
    let inputs = [images, depthwise, pointwise];
    compose_in_full_precision("SeparableConv2D", inputs, |[images, depthwise, pointwise]| {
        let filtered = nn::depthwise_conv2d(images, depthwise, strides, padding);
        Ok(nn::conv2d(filtered, pointwise, [1, 1], Padding::Valid))
    })
}

/// Slides a window of `sizes` over `[batch, height, width, channels]`, and makes the cells that it
/// reads at each position the channels of one pixel. `rates` is how far apart those cells are, and
/// padding reads as zeros.
#[track_caller]
pub fn extract_patches(
    images: impl IntoTensor,
    sizes: [usize; 2],
    strides: [usize; 2],
    rates: [usize; 2],
    padding: Padding,
) -> Tensor {
    compose("ExtractImagePatches", [images.into_tensor()], |[images]| {
        let [read, is_inside] = Sliding { strides, dilations: rates, padding }
            .patches(&images, sizes.map(Dim::from))?;
        let shape = [read.dim(0), read.dim(1), read.dim(2), read.dim(3) * read.dim(4)];
        Ok(reshape(select(is_inside, read, crate::zeros([], images.dtype())), shape))
    })
}

/// The shape that two shapes broadcast to, each as a vector of integers.
#[track_caller]
pub fn broadcast_dynamic_shape(a: impl IntoTensor, b: impl IntoTensor) -> Tensor {
    let [a, b] = alike(a, b);
    let dtype = a.dtype();
    let both = try_compose("BroadcastArgs", [a, b], |[a, b]| {
        let (&[a_rank], &[b_rank]) = (a.dims()?, b.dims()?) else {
            bail!(Shape, "a shape is a vector")
        };
        ensure!(dtype.is_integer(), DType, "a shape holds integers");
        let padded =
            |x, rank: usize| crate::concat([ones([a_rank.max(b_rank) - rank], dtype), x], 0);
        let (a, b) = (padded(a, a_rank), padded(b, b_rank));
        let sizes = select(equal(&a, 1), &b, a);
        Ok(require(
            sizes.clone(),
            logical_or(equal(sizes, &b), equal(b, 1)),
            "the shapes do not broadcast",
        ))
    });
    Tensor::or_failed(dtype, both)
}
