//! Convolution.

mod banded;
mod op;

pub(crate) use banded::{Banded, Stage};
pub(crate) use op::Conv2d;

use super::dims::apply_shaped;
use super::window::{Padding, Sliding};
use crate::engine::op::{apply_built_in, compose};
use crate::engine::ops::cast::compose_in_full_precision;
use crate::engine::tensor::alike;
use crate::{Dim, DynamicShape, IntoDynamicShape, IntoTensor, Tensor};
use crate::{broadcast_to, concat, expand_dims, reshape, split};
use op::Unknown;

/// Slides `filters`, of shape `[height, width, channels, features]`, over `images`, of shape
/// `[batch, height, width, channels]`. As in TensorFlow, the filters are not flipped. If the
/// filters take only a fraction of the images' channels, the convolution is grouped: each group of
/// filters reads its own share of the channels. A trace must then know both counts of channels.
///
/// ```
/// use tapeflow::nn::{Padding, conv2d};
/// use tapeflow::{self as tf, DType};
///
/// let images = tf::ones([8, 28, 28, 3], DType::F32);
/// let filters = tf::ones([3, 3, 3, 16], DType::F32);
/// assert_eq!(conv2d(images, filters, [2, 2], Padding::Same).dims()?, [8, 14, 14, 16]);
/// # Ok::<(), tf::Error>(())
/// ```
#[track_caller]
pub fn conv2d(
    images: impl IntoTensor,
    filters: impl IntoTensor,
    strides: [usize; 2],
    padding: Padding,
) -> Tensor {
    conv2d_with(images, filters, Conv2dOptions::default().strides(strides).padding(padding))
}

/// As [`conv2d`], with options.
#[track_caller]
pub fn conv2d_with(
    images: impl IntoTensor,
    filters: impl IntoTensor,
    options: Conv2dOptions,
) -> Tensor {
    let op = Conv2d { sliding: options.sliding(), is_depthwise: false, unknown: Unknown::Output };
    let [images, filters] = alike(images, filters);
    let channels = images.shape().ok().and_then(|shape| shape.of_rank::<4>("").ok()?[3]);
    let Some(count) = channels.and_then(|channels| groups(&channels.into(), &filters)) else {
        return apply_built_in(op, [images, filters]);
    };
    compose("Conv2D", [images, filters], |[images, filters]| {
        if filters.dim(2).known() == Some(1) {
            let shape = [filters.dim(0), filters.dim(1), count.into(), filters.dim(3).over(count)];
            return Ok(depthwise_conv2d_with(images, reshape(filters, shape), options));
        }
        let parts = split(images, count, 3).into_iter().zip(split(filters, count, 3));
        Ok(concat(parts.map(|(images, filters)| conv2d_with(images, filters, options)), 3))
    })
}

/// The transpose of [`conv2d`]: spreads `input` over images of shape `output_shape`, whose
/// convolution would have the shape of `input`. `filters` is `[height, width, features, channels]`,
/// where `input` has `channels`.
///
/// ```
/// use tapeflow::nn::{Padding, conv2d_transpose};
/// use tapeflow::{self as tf, DType};
///
/// let (input, filters) = (tf::ones([1, 4, 4, 8], DType::F32), tf::ones([3, 3, 2, 8], DType::F32));
/// let doubled = conv2d_transpose(input, filters, [1, 8, 8, 2], [2, 2], Padding::Same);
/// assert_eq!(doubled.dims()?, [1, 8, 8, 2]);
/// # Ok::<(), tf::Error>(())
/// ```
#[track_caller]
pub fn conv2d_transpose(
    input: impl IntoTensor,
    filters: impl IntoTensor,
    output_shape: impl Into<DynamicShape>,
    strides: [usize; 2],
    padding: Padding,
) -> Tensor {
    let options = Conv2dOptions::default().strides(strides).padding(padding);
    conv2d_transpose_with(input, filters, output_shape, options)
}

/// As [`conv2d_transpose`], with the options of the convolution that it transposes.
#[track_caller]
pub fn conv2d_transpose_with(
    input: impl IntoTensor,
    filters: impl IntoTensor,
    output_shape: impl IntoDynamicShape,
    options: Conv2dOptions,
) -> Tensor {
    let [input, filters] = alike(input, filters);
    let op = |shape| Conv2d {
        sliding: options.sliding(),
        is_depthwise: false,
        unknown: Unknown::Images(shape),
    };
    let mut shape = output_shape.into();
    let Some(count) = shape.get(3).and_then(|channels| groups(channels, &filters)) else {
        return apply_shaped(op, [filters, input], shape);
    };
    compose("Conv2DBackpropInput", [input, filters], |[input, filters]| {
        shape[3] = filters.dim(2);
        let parts = split(input, count, 3).into_iter().zip(split(filters, count, 3));
        Ok(concat(
            parts.map(|(input, filters)| apply_shaped(op, [filters, input], shape.clone())),
            3,
        ))
    })
}

/// Convolves each channel of `images` alone. `filters` is `[height, width, channels, multiplier]`,
/// and each channel gives `multiplier` neighbouring channels of the result.
#[track_caller]
pub fn depthwise_conv2d(
    images: impl IntoTensor,
    filters: impl IntoTensor,
    strides: [usize; 2],
    padding: Padding,
) -> Tensor {
    depthwise_conv2d_with(
        images,
        filters,
        Conv2dOptions::default().strides(strides).padding(padding),
    )
}

/// As [`depthwise_conv2d`], with options.
#[track_caller]
pub fn depthwise_conv2d_with(
    images: impl IntoTensor,
    filters: impl IntoTensor,
    options: Conv2dOptions,
) -> Tensor {
    let inputs = alike(images, filters);
    compose_in_full_precision("DepthwiseConv2D", inputs, |[mut images, mut filters]| {
        let op =
            Conv2d { sliding: options.sliding(), is_depthwise: true, unknown: Unknown::Output };
        op.output_shape(images.shape()?, filters.shape()?)?;
        let (mut shape, taps) = (images.dynamic_shape(), filters.dynamic_shape());
        // The kernels take one filter for each channel, so a channel with several is repeated.
        if taps[3].known() != Some(1) {
            let repeated: DynamicShape = shape.iter().chain([&taps[3]]).cloned().collect();
            shape[3] = taps[2].clone() * taps[3].clone();
            filters =
                reshape(filters, [taps[0].clone(), taps[1].clone(), shape[3].clone(), 1.into()]);
            images = reshape(broadcast_to(expand_dims(images, -1), repeated), shape);
        }
        Ok(apply_built_in(op, [images, filters]))
    })
}

/// The options of a convolution over `N` axes. By default, strides and dilations are 1, and there
/// is no padding.
#[derive(Debug, Clone, Copy)]
pub struct ConvOptions<const N: usize> {
    pub(crate) strides: [usize; N],
    pub(crate) dilations: [usize; N],
    pub(crate) padding: Padding,
}

/// The choices of [`conv2d_with`].
pub type Conv2dOptions = ConvOptions<2>;

impl<const N: usize> Default for ConvOptions<N> {
    fn default() -> Self {
        Self { strides: [1; N], dilations: [1; N], padding: Padding::Valid }
    }
}

impl<const N: usize> ConvOptions<N> {
    /// How far the filters move at each step, along each axis.
    pub fn strides(self, strides: [usize; N]) -> Self {
        Self { strides, ..self }
    }

    /// How far apart the cells are that a filter reads, along each axis.
    pub fn dilations(self, dilations: [usize; N]) -> Self {
        Self { dilations, ..self }
    }

    /// The zeros around each image.
    pub fn padding(self, padding: Padding) -> Self {
        Self { padding, ..self }
    }

    /// The options for the last two axes. A convolution over one axis takes it as the width.
    pub(crate) fn plane(self) -> Conv2dOptions {
        let last_two =
            |all: [usize; N]| [2, 1].map(|back| N.checked_sub(back).map_or(1, |axis| all[axis]));
        ConvOptions {
            strides: last_two(self.strides),
            dilations: last_two(self.dilations),
            padding: self.padding,
        }
    }
}

impl Conv2dOptions {
    fn sliding(self) -> Sliding {
        Sliding { strides: self.strides, dilations: self.dilations, padding: self.padding }
    }
}

/// The number of groups in a grouped convolution, if `filters` take only some of the images'
/// `channels`.
fn groups(channels: &Dim, filters: &Tensor) -> Option<usize> {
    let (channels, taken) = (
        usize::try_from(channels.known()?).ok()?,
        filters.shape().ok()?.of_rank::<4>("").ok()?[2]?,
    );
    (channels > taken && channels.is_multiple_of(taken)).then(|| channels / taken)
}
