//! The ops of neural networks. Ours have their channels last, so an op with its channels first gets
//! a transpose on each side.

use super::super::call::Call;
use super::entry::table;
use crate::engine::autodiff::{pull_back, pull_back_some, transposed};
use crate::engine::error::{ensure, error};
use crate::engine::ops::cast::{cast_if_needed, widen};
use crate::engine::ops::create::iota;
use crate::engine::ops::dims::product;
use crate::engine::ops::elementwise::activations::{
    relu_gradient, relu6_gradient, softsign_gradient,
};
use crate::engine::ops::elementwise::arithmetic::gap;
use crate::engine::ops::normalize::{per_channel, raw_fused_batch_norm};
use crate::engine::ops::window::Sliding;
use crate::engine::tensor::like;
use crate::image::{ResizeMethod, ResizeOptions, Sampling, resize_with};
use crate::nn::*;
use crate::*;

table! {
    OPS;
    Relu -> activations: |c| c.unary(relu);
    Relu6 -> activations: |c| c.unary(relu6);
    Elu -> activations: |c| c.unary(elu);
    Selu -> activations: |c| c.unary(selu);
    Softplus -> activations: |c| c.unary(softplus);
    Softsign -> activations: |c| c.unary(softsign);
    LeakyRelu -> activations: |c| leaky_relu(c.input(0), c.attr_or::<f64>("alpha", 0.2f32)?);
    ReluGrad -> backprops: |c| c.binary(relu_gradient);
    Relu6Grad -> backprops: |c| c.binary(relu6_gradient);
    SoftplusGrad -> backprops: |c| c.binary(|dy, x| dy * sigmoid(x));
    SoftsignGrad -> backprops: |c| c.binary(|dy, x| softsign_gradient(dy, &x));
    EluGrad -> backprops: |c| c.binary(|dy, y| select(less(&y, 0), (y + 1) * &dy, dy));
    SeluGrad -> backprops: |c| c.binary(|dy, y| {
        let scale = selu(like(1, y.dtype()));
        dy * select(less(&y, 0), &y - selu(like(f64::NEG_INFINITY, y.dtype())), scale)
    });
    LeakyReluGrad -> backprops: |c| {
        select(greater(c.input(1), 0), c.input(0), c.input(0) * c.attr_or::<f64>("alpha", 0.2f32)?)
    };

    Softmax -> softmax: |c| softmax(c.input(0), -1);
    LogSoftmax -> logsoftmax: |c| log_softmax(c.input(0), -1);
    SparseSoftmaxCrossEntropyWithLogits -> (loss, backprop): |c| {
        crate::engine::op::apply_built_in_many(
            crate::engine::ops::softmax::SparseCrossEntropy,
            [c.input(0), c.input(1)],
        )?
        .to_vec()
    };
    SoftmaxCrossEntropyWithLogits -> (loss, backprop): |c| cross_entropy(c.input(0), c.input(1));
    L2Loss -> output: |c| c.unary(l2_loss);
    LRN -> output: |c| local_response(c, &c.input(0))?;
    LRNGrad -> output: |c| {
        let forward = |x: &[Tensor]| Ok(vec![local_response(c, &x[0])?]);
        pull_back_some(&[c.input(1)], &[0], vec![Some(c.input(0))], forward)?.remove(0)
    };

    BiasAdd | BiasAddV1 -> output: |c| {
        per_channel(&c.input(1), &c.input(0), Layout::of(c)?.channels())? + c.input(0)
    };
    BiasAddGrad -> output: |c| {
        let (dy, layout) = (c.input(0), Layout::of(c)?);
        let channels = crate::engine::tensor::resolve_axis(layout.channels(), dy.rank()?)?;
        reduce_sum(&dy, (0..dy.rank()?).filter(|&axis| axis != channels).collect::<Vec<_>>())
    };
    FusedBatchNorm | FusedBatchNormV2 | FusedBatchNormV3 ->
        (y, batch_mean, batch_variance, reserve_space_1, reserve_space_2, reserve_space_3): |c|
            batch_norm(c)?;
    FusedBatchNormGrad | FusedBatchNormGradV2 ->
        (x_backprop, scale_backprop, offset_backprop, reserve_space_3, reserve_space_4): |c|
            batch_norm_gradients(c)?;
    FusedBatchNormGradV3 ->
        (x_backprop, scale_backprop, offset_backprop, reserve_space_4, reserve_space_5): |c|
            batch_norm_gradients(c)?;

    Conv2D -> output: |c| convolution(c, conv2d_with)?;
    DepthwiseConv2dNative -> output: |c| convolution(c, depthwise_conv2d_with)?;
    Conv2DBackpropInput -> output: |c| {
        let (layout, filters) = (Layout::of(c)?, c.input(1));
        let (dy, sizes) = (layout.input(c, 2), c.sizes(0)?);
        // The sizes may be the height and the width alone.
        let shape = match &sizes[..] {
            [height, width] => [dy.dim(0), height.clone(), width.clone(), filters.dim(2)].into(),
            _ => layout.shape(sizes),
        };
        layout.restore(conv2d_transpose_with(dy, filters, shape, conv_options(c)?))
    };
    DepthwiseConv2dNativeBackpropInput -> output: |c| input_gradient(c, depthwise_conv2d_with)?;
    Conv3D -> output: |c| convolution(c, conv3d_with)?;
    Conv3DBackpropInputV2 -> output: |c| input_gradient(c, conv3d_with)?;
    Conv3DBackpropFilterV2 -> output: |c| filter_gradient(c, conv3d_with)?;
    ExtractImagePatches -> patches: |c| {
        let [sizes, strides, rates] =
            ["ksizes", "strides", "rates"].map(|name| spatial(c, name, c.attr(name)?, 1));
        crate::image::extract_patches(c.input(0), sizes?, strides?, rates?, padding(c)?)
    };
    Conv2DBackpropFilter -> output: |c| filter_gradient(c, conv2d_with)?;
    DepthwiseConv2dNativeBackpropFilter -> output: |c| filter_gradient(c, depthwise_conv2d_with)?;

    MaxPool | MaxPoolV2 -> output: |c| pooling(c, max_pool2d_with)?;
    MaxPoolWithArgmax -> (output, argmax): |c| {
        let places = places_of_maxima(c)?;
        [picked(c, c.input(0), &places)?, cast(places, c.attr_or("Targmax", DType::I64)?)]
    };
    MaxPoolGradWithArgmax -> output: |c| {
        transposed(c.input(0).dynamic_shape(), &c.input(1), |x| picked(c, x.clone(), &c.input(2)))?
    };
    MaxPoolGradGradWithArgmax -> output: |c| picked(c, c.input(1), &c.input(2))?;
    AvgPool -> output: |c| pooling(c, avg_pool2d_with)?;
    MaxPool3D -> output: |c| {
        Layout::of(c)?.restore(pool_volumes(c, max_pool3d, &Layout::of(c)?.input(c, 0))?)
    };
    AvgPool3D -> output: |c| {
        Layout::of(c)?.restore(pool_volumes(c, avg_pool3d, &Layout::of(c)?.input(c, 0))?)
    };
    MaxPool3DGrad -> output: |c| {
        let layout = Layout::of(c)?;
        let forward = |x: &[Tensor]| Ok(vec![pool_volumes(c, max_pool3d, &x[0])?]);
        let dy = vec![Some(layout.input(c, 2))];
        layout.restore(pull_back_some(&[layout.input(c, 0)], &[0], dy, forward)?.remove(0))
    };
    AvgPool3DGrad -> output: |c| {
        let (layout, forward) = (Layout::of(c)?, |x: &Tensor| pool_volumes(c, avg_pool3d, x));
        layout.restore(transposed(layout.shape(c.sizes(0)?), &layout.input(c, 1), forward)?)
    };
    MaxPoolGrad | MaxPoolGradV2 -> output: |c| {
        let (layout, options) = (Layout::of(c)?, pool_options(c)?);
        layout.restore(crate::engine::ops::pool::max_pool_gradient(
            layout.input(c, 0),
            layout.input(c, 2),
            options,
        ))
    };
    MaxPoolGradGrad | MaxPoolGradGradV2 -> output: |c| {
        let (layout, options) = (Layout::of(c)?, pool_options(c)?);
        let spread = |dy: &Tensor| {
            Ok(crate::engine::ops::pool::max_pool_gradient(layout.input(c, 0), dy.clone(), options))
        };
        layout.restore(transposed(layout.input(c, 1).dynamic_shape(), &layout.input(c, 2), spread)?)
    };
    AvgPoolGrad -> output: |c| {
        let (layout, options) = (Layout::of(c)?, pool_options(c)?);
        layout.restore(transposed(layout.shape(c.sizes(0)?), &layout.input(c, 1), |x| {
            Ok(avg_pool2d_with(x, options))
        })?)
    };

    ResizeBilinear -> resized_images: |c| cast(resize(c, ResizeMethod::Bilinear)?, DType::F32);
    ResizeBicubic -> resized_images: |c| cast(resize(c, ResizeMethod::Bicubic)?, DType::F32);
    ResizeNearestNeighbor -> resized_images: |c| resize(c, ResizeMethod::Nearest)?;
    // TensorFlow gives this op no gradient, and a file must mean here what it means there.
    ResizeBilinearGrad -> output: |c| {
        let gradient = resize_gradient(c, c.input(1).dynamic_shape(), ResizeMethod::Bilinear)?;
        stop_gradient(cast(gradient, c.input(1).dtype()))
    };
    ResizeBicubicGrad -> output: |c| {
        let gradient = resize_gradient(c, c.input(1).dynamic_shape(), ResizeMethod::Bicubic)?;
        cast(gradient, c.input(1).dtype())
    };
    ResizeNearestNeighborGrad -> output: |c| {
        let dy = c.input(0);
        resize_gradient(
            c,
            [&[dy.dim(0)], &c.sizes(1)?[..], &[dy.dim(3)]].concat()[..].into(),
            ResizeMethod::Nearest,
        )?
    };
}

/// Where an op's attribute puts the channels.
#[derive(Clone, Copy)]
pub(super) struct Layout {
    is_channels_first: bool,
}

impl Layout {
    pub(super) fn of(c: &Call) -> Result<Self> {
        match &*c.attr_or::<String>("data_format", "NHWC")? {
            "NHWC" | "NDHWC" => Ok(Self { is_channels_first: false }),
            "NCHW" | "NCDHW" => Ok(Self { is_channels_first: true }),
            other => Err(c.refuse("data_format", other)),
        }
    }

    fn channels(self) -> isize {
        if self.is_channels_first { 1 } else { -1 }
    }

    /// Reorders `items`, one for each axis, so that the channels' item is last.
    fn ordered<T>(self, mut items: Vec<T>) -> Vec<T> {
        if self.is_channels_first && items.len() > 1 {
            items[1..].rotate_left(1);
        }
        items
    }

    fn shape(self, sizes: DynamicShape) -> DynamicShape {
        self.ordered(sizes.to_vec())[..].into()
    }

    /// An input, with its channels last.
    pub(super) fn input(self, c: &Call, index: usize) -> Tensor {
        let x = c.input(index);
        match x.rank() {
            Ok(rank) if self.is_channels_first => transpose(x, self.ordered((0..rank).collect())),
            _ => x,
        }
    }

    /// `x`, with its channels back where the op has them.
    pub(super) fn restore(self, x: Tensor) -> Tensor {
        match x.rank() {
            Ok(rank @ 2..) if self.is_channels_first => {
                transpose(x, [0, rank - 1].into_iter().chain(1..rank - 1).collect::<Vec<_>>())
            }
            _ => x,
        }
    }
}

/// The entries of a list for the axes of an image, where those for the batch and the channels must
/// be `neutral`.
fn spatial<T: Copy + PartialEq + std::fmt::Debug, const N: usize>(
    c: &Call,
    name: &str,
    list: Vec<T>,
    neutral: T,
) -> Result<[T; N]> {
    match &Layout::of(c)?.ordered(list)[..] {
        [batch, inner @ .., channels]
            if [*batch, *channels] == [neutral; 2] && inner.len() == N =>
        {
            Ok(std::array::from_fn(|axis| inner[axis]))
        }
        other => Err(c.refuse(name, other)),
    }
}

fn padding(c: &Call) -> Result<Padding> {
    match &*c.attr::<String>("padding")? {
        "VALID" => Ok(Padding::Valid),
        "SAME" => Ok(Padding::Same),
        "EXPLICIT" => {
            let pairs = c.attr::<Vec<usize>>("explicit_paddings")?.as_chunks().0.to_vec();
            spatial(c, "explicit_paddings", pairs, [0, 0]).map(Padding::Explicit)
        }
        other => Err(c.refuse("padding", other)),
    }
}

fn conv_options<const N: usize>(c: &Call) -> Result<ConvOptions<N>> {
    let strides = spatial(c, "strides", c.attr("strides")?, 1)?;
    let dilations = spatial(c, "dilations", c.attr_or("dilations", vec![1; N + 2])?, 1)?;
    Ok(ConvOptions::default().strides(strides).dilations(dilations).padding(padding(c)?))
}

type Convolution<const N: usize> = fn(Tensor, Tensor, ConvOptions<N>) -> Tensor;

fn convolution<const N: usize>(c: &Call, op: Convolution<N>) -> Result<Tensor> {
    let layout = Layout::of(c)?;
    Ok(layout.restore(op(layout.input(c, 0), c.input(1), conv_options(c)?)))
}

fn input_gradient<const N: usize>(c: &Call, op: Convolution<N>) -> Result<Tensor> {
    let (layout, options) = (Layout::of(c)?, conv_options(c)?);
    let forward = |x: &Tensor| Ok(op(x.clone(), c.input(1), options));
    Ok(layout.restore(transposed(layout.shape(c.sizes(0)?), &layout.input(c, 2), forward)?))
}

fn filter_gradient<const N: usize>(c: &Call, op: Convolution<N>) -> Result<Tensor> {
    let (layout, options) = (Layout::of(c)?, conv_options(c)?);
    transposed(c.sizes(1)?, &layout.input(c, 2), |filters| {
        Ok(op(layout.input(c, 0), filters.clone(), options))
    })
}

fn pool_volumes(
    c: &Call,
    op: fn(Tensor, [usize; 3], [usize; 3], Padding) -> Tensor,
    x: &Tensor,
) -> Result<Tensor> {
    let [window, strides] = ["ksize", "strides"].map(|name| spatial(c, name, c.attr(name)?, 1));
    Ok(op(x.clone(), window?, strides?, padding(c)?))
}

fn pool_options(c: &Call) -> Result<Pool2dOptions> {
    // The later ops take these as their last two inputs.
    let list = |name, back| {
        let list = if c.node.op.ends_with("V2") {
            c.naturals(c.input_count().saturating_sub(back))?
        } else {
            c.attr(name)?
        };
        spatial(c, name, list, 1)
    };
    Ok(Pool2dOptions::new(list("ksize", 2)?).strides(list("strides", 1)?).padding(padding(c)?))
}

fn pooling(c: &Call, op: fn(Tensor, Pool2dOptions) -> Tensor) -> Result<Tensor> {
    let layout = Layout::of(c)?;
    Ok(layout.restore(op(layout.input(c, 0), pool_options(c)?)))
}

/// The place of each window's first maximum among the elements of its image, or of the batch.
fn places_of_maxima(c: &Call) -> Result<Tensor> {
    let [window, strides] = ["ksize", "strides"].map(|name| spatial(c, name, c.attr(name)?, 1));
    let (x, taps) = (stop_gradient(c.input(0)), window?.map(Dim::from));
    let sliding = Sliding { strides: strides?, dilations: [1, 1], padding: padding(c)? };
    let mut shape = x.dynamic_shape();
    let [read, is_inside] = sliding.patches(&x, taps.clone())?;
    shape[0] = if c.flag("include_batch_in_index")? { x.dim(0) } else { 1.into() };
    let [places, _] = sliding.patches(&reshape(iota(&product(&*shape)), shape), taps)?;
    let is_below =
        less(&read, reduce_max(select(&is_inside, &read, reduce_min(x, ..)), keep_dims(3)));
    Ok(reduce_min(select(logical_and(is_inside, logical_not(is_below)), places, i64::MAX), 3))
}

/// The elements of `x` at the `places` that [`places_of_maxima`] gives.
fn picked(c: &Call, x: Tensor, places: &Tensor) -> Result<Tensor> {
    if c.flag("include_batch_in_index")? {
        return Ok(gather(reshape(x, [-1]), places, 0));
    }
    let images = reshape(&x, [x.dim(0), x.dim(1) * x.dim(2) * x.dim(3)]);
    Ok(gather_with(images, places, GatherOptions::default().axis(1).batch_dims(1)))
}

/// TensorFlow takes the labels to sum to 1, and so gives the logits the gradient `softmax - labels`
/// even where they do not. The extra term has that gradient, and is 0.
fn cross_entropy(logits: Tensor, labels: Tensor) -> [Tensor; 2] {
    let (dtype, [logits, labels]) = (logits.dtype(), [logits, labels].map(widen));
    let log_shares = log_softmax(&logits, -1);
    let loss = -reduce_sum(crate::math::multiply_no_nan(log_shares, &labels), -1);
    let total = crate::reduce_logsumexp(&logits, -1);
    let excess = (1 - reduce_sum(stop_gradient(&labels), -1)) * gap(&total, stop_gradient(&total));
    [loss + excess, softmax(logits, -1) - stop_gradient(labels)].map(|y| cast_if_needed(y, dtype))
}

fn local_response(c: &Call, x: &Tensor) -> Result<Tensor> {
    let (radius, bias) = (c.attr_or("depth_radius", 5usize)?, c.attr_or("bias", 1.0)?);
    let (alpha, beta) = (c.attr_or("alpha", 1.0)?, c.attr_or("beta", 0.5)?);
    Ok(local_response_normalization(x, radius, bias, alpha, beta))
}

fn batch_norm_options(c: &Call) -> Result<BatchNormOptions> {
    Ok(BatchNormOptions::default()
        .epsilon(c.attr_or("epsilon", 1e-4f32)?)
        .is_training(c.attr_or("is_training", true)?)
        .axis(Layout::of(c)?.channels()))
}

/// TensorFlow treats the given statistics as constants. The op passes them on to its gradient op,
/// which in training computes the batch's statistics again.
fn batch_norm(c: &Call) -> Result<[Tensor; 6]> {
    let options =
        batch_norm_options(c)?.exponential_avg_factor(c.attr_or("exponential_avg_factor", 1.0)?);
    let [mean, variance] = [3, 4].map(|index| stop_gradient(c.input(index)));
    let [y, mean, variance] =
        raw_fused_batch_norm(c.input(0), c.input(1), c.input(2), mean, variance, options);
    let [mean, variance] = [mean, variance].map(stop_gradient);
    Ok([y, mean.clone(), variance.clone(), mean.clone(), variance, zeros([], mean.dtype())])
}

fn batch_norm_gradients(c: &Call) -> Result<Vec<Tensor>> {
    let (options, scale) = (batch_norm_options(c)?, c.input(2));
    let [mean, variance] = [3, 4].map(|index| stop_gradient(c.input(index)));
    let gradients = pull_back(
        [c.input(1), scale.clone(), crate::zeros_like(&scale)],
        Some(c.input(0)).into(),
        |x| {
            let [y, ..] = raw_fused_batch_norm(x[0].clone(), &x[1], &x[2], mean, variance, options);
            Ok(vec![y])
        },
    )?;
    let unused = [(); 2].map(|()| Some(zeros([0], scale.dtype())));
    gradients
        .into_iter()
        .chain(unused)
        .collect::<Option<_>>()
        .ok_or_else(|| error!(DType, "expected floats"))
}

fn resize_options(c: &Call, method: ResizeMethod) -> Result<ResizeOptions> {
    let (aligns, centres) = (c.flag("align_corners")?, c.flag("half_pixel_centers")?);
    ensure!(
        !(aligns && centres),
        InvalidArgument,
        "align_corners and half_pixel_centers exclude each other"
    );
    let sampling = match (aligns, centres) {
        (true, _) => Sampling::AlignCorners,
        (_, true) => Sampling::HalfPixelCenters,
        _ => Sampling::Legacy,
    };
    Ok(ResizeOptions::default().method(method).sampling(sampling))
}

fn resize(c: &Call, method: ResizeMethod) -> Result<Tensor> {
    Ok(resize_with(c.input(0), c.sizes(1)?, resize_options(c, method)?))
}

fn resize_gradient(c: &Call, original: DynamicShape, method: ResizeMethod) -> Result<Tensor> {
    let (dy, options) = (c.input(0), resize_options(c, method)?);
    transposed(original, &dy, |x| Ok(resize_with(x, [dy.dim(1), dy.dim(2)], options)))
}
