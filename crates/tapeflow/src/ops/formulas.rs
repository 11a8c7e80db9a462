//! Short formulas that have names of their own in TensorFlow.

use super::cast::in_full_precision;
use super::window::{Padding, Sliding};
use crate::error::ensure;
use crate::math::*;
use crate::op::{compose, try_compose};
use crate::tensor::{alike, like};
use crate::{
    Axes, DType, Dim, IntoTensor, Tensor, cast, keep_dims, nn, norm, ones, reshape, select,
};

/// `log(sigmoid(x))`, without underflow.
#[track_caller]
pub fn log_sigmoid(x: impl IntoTensor) -> Tensor {
    compose("LogSigmoid", [x.into_tensor()], |[x]| Ok(-softplus(-x)))
}

/// How many elements over `axes` are not zero, as `i64`.
#[track_caller]
pub fn count_nonzero(x: impl IntoTensor, axes: impl Into<Axes>) -> Tensor {
    reduce_sum(cast(cast(x, DType::Bool), DType::I64), axes)
}

/// `x` over its Euclidean norm along `axes`, with a norm below 10⁻⁶ taken for that.
#[track_caller]
pub fn l2_normalize(x: impl IntoTensor, axes: impl Into<Axes>) -> Tensor {
    let axes = keep_dims(axes);
    compose("L2Normalize", [x.into_tensor()], |[x]| {
        Ok(in_full_precision(x, |x| &x / cast(maximum(norm(&x, axes), 1e-6), x.dtype())))
    })
}

/// Half the sum of the squares.
#[track_caller]
pub fn l2_loss(x: impl IntoTensor) -> Tensor {
    compose("L2Loss", [x.into_tensor()], |[x]| {
        Ok(in_full_precision(x, |x| reduce_sum(square(x), ..) * 0.5))
    })
}

/// The mean and the biased variance over `axes`.
#[track_caller]
pub fn moments(x: impl IntoTensor, axes: impl Into<Axes>) -> [Tensor; 2] {
    let (x, axes) = (x.into_tensor(), axes.into());
    [reduce_mean(&x, axes.clone()), reduce_variance(x, axes)]
}

/// `x`, scaled down so that its Euclidean norm over `axes` is at most `limit`.
#[track_caller]
pub fn clip_by_norm(x: impl IntoTensor, limit: impl IntoTensor, axes: impl Into<Axes>) -> Tensor {
    let (x, axes) = (x.into_tensor(), keep_dims(axes));
    let limit = like(limit, x.dtype().real());
    compose("ClipByNorm", [x, limit], |[x, limit]| {
        Ok(cast(shrinking(norm(&x, axes), limit), x.dtype()) * x)
    })
}

/// The factor that brings `norm` down to `limit`.
fn shrinking(norm: Tensor, limit: Tensor) -> Tensor {
    let limit =
        super::require::require(limit.clone(), greater(limit, 0), "a norm's limit must be above 0");
    let is_within = less_equal(&norm, &limit);
    select(&is_within, 1, limit / select(&is_within, 1, norm))
}

/// The Euclidean norm of all of `tensors` together, in the precision of the first.
#[track_caller]
pub fn global_norm(tensors: impl IntoIterator<Item: IntoTensor>) -> Tensor {
    let tensors = super::join::tensors(tensors);
    let dtype = tensors.first().map_or(DType::F32, |first| first.dtype().computed_as().real());
    let of_each = tensors.iter().map(|x| cast(norm(cast(x, x.dtype().computed_as()), ..), dtype));
    norm(crate::stack(of_each.chain([like(0, dtype)]), 0), ..)
}

/// `tensors`, all scaled alike so that their [`global_norm`] is at most `limit`; and that norm as
/// it was.
///
/// ```
/// let (clipped, norm) = tapeflow::clip_by_global_norm([3.0, 4.0], 1.0);
/// assert_eq!((clipped[1].scalar::<f64>()?, norm.scalar::<f64>()?), (0.8, 5.0));
/// # Ok::<(), tapeflow::Error>(())
/// ```
#[track_caller]
pub fn clip_by_global_norm(
    tensors: impl IntoIterator<Item: IntoTensor>,
    limit: impl IntoTensor,
) -> (Vec<Tensor>, Tensor) {
    let tensors = super::join::tensors(tensors);
    let total = global_norm(&*tensors);
    let factor = compose(
        "ClipByGlobalNorm",
        [total.clone(), like(limit, total.dtype())],
        |[total, limit]| Ok(shrinking(total, limit)),
    );
    (tensors.iter().map(|x| x * cast(&factor, x.dtype())).collect(), total)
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
    compose("WeightedCrossEntropy", [logits, labels, weight], |[logits, labels, weight]| {
        logits.spec()?.check_fit(labels.spec()?, "the labels")?;
        Ok(softplus(-&logits) * &labels * weight + softplus(logits) * (1 - labels))
    })
}

/// `x / (bias + alpha * sum)^beta`, where `sum` is that of the squares of the channels that are at
/// most `depth_radius` away on the last axis.
#[track_caller]
pub fn local_response_normalization(
    x: impl IntoTensor,
    depth_radius: usize,
    bias: f64,
    alpha: f64,
    beta: f64,
) -> Tensor {
    compose("LRN", [x.into_tensor()], |[x]| {
        ensure!(x.rank()? > 0, Shape, "a scalar has no channels");
        let reach =
            x.dim(-1).known().map_or(depth_radius, |channels| depth_radius.min(channels as usize));
        let window = ones([reach.saturating_mul(2).saturating_add(1), 1, 1], x.dtype());
        let rows = crate::expand_dims(super::matmul::rows_of(square(&x)), -1);
        let sums = reshape(nn::conv1d(rows, window, 1, Padding::Same), x.dynamic_shape());
        Ok(x * pow(sums * alpha + bias, -beta))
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
    nn::conv2d(
        nn::depthwise_conv2d(images, depthwise_filters, strides, padding),
        pointwise_filters,
        [1, 1],
        Padding::Valid,
    )
}

/// What a window of `sizes` reads at each of its stops on `[batch, height, width, channels]`, as
/// the channels of one pixel. `rates` is how far apart its cells are, and padding reads as zeros.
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
            crate::error::bail!(Shape, "a shape is a vector")
        };
        ensure!(dtype.is_integer(), DType, "a shape holds integers");
        let padded =
            |x, rank: usize| crate::concat([ones([a_rank.max(b_rank) - rank], dtype), x], 0);
        let (a, b) = (padded(a, a_rank), padded(b, b_rank));
        let sizes = select(equal(&a, 1), &b, a);
        Ok(super::require::require(
            sizes.clone(),
            logical_or(equal(sizes, &b), equal(b, 1)),
            "the shapes do not broadcast",
        ))
    });
    Tensor::or_failed(dtype, both)
}
