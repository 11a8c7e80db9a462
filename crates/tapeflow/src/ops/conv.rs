//! Convolution.

use tapeflow_kernels::{conv, depthwise};

use super::dims::{Sizes, apply_shaped};
use super::specs;
use super::window::{IMAGES, Padding, Sliding};
use crate::autodiff::transposed;
use crate::error::{ensure, out_of_memory};
use crate::interop::Raw;
use crate::op::{Backward, Gradients, Keep, Op, Several, Upstream, apply_built_in, compose};
use crate::tensor::{alike, dispatch, sizes_agree};
use crate::{DType, DynamicShape, IntoTensor, Result, Shape, Tensor, TensorSpec};
use crate::{Dim, broadcast_to, concat, expand_dims, reshape, split};

/// Slides `filters`, of shape `[height, width, channels, features]`, over `images`, of shape
/// `[batch, height, width, channels]`. As in TensorFlow, the filters are not flipped. Filters that
/// take a fraction of the channels are in groups, each for its own share of them; a trace must
/// then know both counts of channels.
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
    output_shape: impl Into<DynamicShape>,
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
    compose("DepthwiseConv2D", alike(images, filters), |[mut images, mut filters]| {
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

/// The choices of a convolution over `N` axes. At first, strides and dilations of 1, and no
/// padding.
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

    /// Those for the last two axes, where a lone axis is the second.
    pub(super) fn plane(self) -> Conv2dOptions {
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

/// Into how many groups the `channels` of images fall, for `filters` that take only some of them.
fn groups(channels: &Dim, filters: &Tensor) -> Option<usize> {
    let (channels, taken) = (
        usize::try_from(channels.known()?).ok()?,
        filters.shape().ok()?.of_rank::<4>("").ok()?[2]?,
    );
    (channels > taken && channels.is_multiple_of(taken)).then(|| channels / taken)
}

/// A convolution and its two gradients are one trilinear form in images, filters and output, with a
/// different one left open. The inputs are the other two, in that order.
#[derive(Debug)]
pub(crate) struct Conv2d {
    sliding: Sliding,
    /// Whether each channel has one filter of its own.
    is_depthwise: bool,
    unknown: Unknown,
}

#[derive(Debug)]
enum Unknown {
    Images(Sizes),
    Filters(Sizes),
    Output,
}

const PARTS: usize = 3;

impl Conv2d {
    /// The place of the unknown among images, filters and output.
    fn open(&self) -> usize {
        match self.unknown {
            Unknown::Images(_) => 0,
            Unknown::Filters(_) => 1,
            Unknown::Output => 2,
        }
    }

    /// Images, filters and output, from the two inputs and what stands for the unknown.
    fn arrange<T>(&self, [first, second]: [T; 2], open: T) -> [T; PARTS] {
        let mut parts = [open, first, second];
        parts[..=self.open()].rotate_left(1);
        parts
    }

    /// The convolution in ordinary ops.
    fn spelled_out(&self, images: &Tensor, filters: &Tensor) -> Result<Tensor> {
        let [read, is_inside] = self.sliding.patches(images, [filters.dim(0), filters.dim(1)])?;
        let filters = reshape(filters, [read.dim(3), filters.dim(2), filters.dim(3)]);
        let equation = if self.is_depthwise { "bhwtc,tcf->bhwc" } else { "bhwtc,tcf->bhwf" };
        Ok(crate::einsum(equation, [crate::select(is_inside, read, 0), filters]))
    }

    fn output_shape(&self, images: &Shape, filters: &Shape) -> Result<Shape> {
        let [.., found] = images.of_rank::<4>(IMAGES)?;
        let [height, width, taken, features] =
            filters.of_rank("filters of shape [height, width, channels, features]")?;
        let (has, takes) = (found.unwrap_or_default(), taken.unwrap_or_default());
        ensure!(
            sizes_agree(found, taken),
            Shape,
            "the images have {has} channels, and the filters take {takes}"
        );
        let features = if self.is_depthwise { found.or(taken) } else { features };
        self.sliding.output_shape(images, [height, width], features)
    }
}

impl Op for Conv2d {
    fn name(&self) -> &'static str {
        let names = match self.is_depthwise {
            false => ["Conv2DBackpropInput", "Conv2DBackpropFilter", "Conv2D"],
            true => [
                "DepthwiseConv2dNativeBackpropInput",
                "DepthwiseConv2dNativeBackpropFilter",
                "DepthwiseConv2dNative",
            ],
        };
        names[self.open()]
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [first, second] = specs(inputs)?;
        let dtype = first.dtype.same_as(second.dtype)?.require(DType::is_floating)?;
        let shape = match &self.unknown {
            Unknown::Output => self.output_shape(&first.shape, &second.shape)?,
            Unknown::Images(shape) | Unknown::Filters(shape) => {
                let shape = shape.shape(inputs)?;
                let [images, filters, output] = self.arrange([&first.shape, &second.shape], &shape);
                self.output_shape(images, filters)?.merge(output)?;
                shape
            }
        };
        Ok(TensorSpec::of(dtype, shape).into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (first, second, mut out) = (&inputs[0], &inputs[1], Tensor::stale(&outputs[0])?);
        let [images, filters, _] = self.arrange([first.dims()?, second.dims()?], out.dims()?);
        let window = self.sliding.window(images, filters)?;
        let done = dispatch!(real, out.dtype(), T => {
            let (first, second, out) = (first.values::<T>()?, second.values()?, out.values_mut()?);
            match (&self.unknown, self.is_depthwise) {
                (Unknown::Images(_), false) => conv::input_gradient(second, first, &window, out),
                (Unknown::Filters(_), false) => conv::filter_gradient(first, second, &window, out),
                (Unknown::Output, false) => conv::conv2d(first, second, &window, out),
                (Unknown::Images(_), true) => {
                    depthwise::input_gradient(second, first, &window, out)
                }
                (Unknown::Filters(_), true) => {
                    depthwise::filter_gradient(first, second, &window, out)
                }
                (Unknown::Output, true) => depthwise::conv2d(first, second, &window, out),
            }
        });
        done.map_err(out_of_memory)?;
        Ok(out.into())
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }

    fn keeps(&self, input: usize) -> Keep {
        Keep::input(1 - input)
    }

    /// Closes the open place with `dy`, and opens that of an input instead.
    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let (dy, next) = (dy.first(), |unknown| Self { unknown, ..*self });
        let gradient = |input: usize| {
            let mut others = [Some(op.input(1 - input)), None];
            others.rotate_left(1 - input);
            let parts = self.arrange(others, Some(dy.clone()));
            let open = parts.iter().position(Option::is_none);
            let inputs: Several<Tensor> = parts.into_iter().flatten().collect();
            let shaped = |unknown: fn(Sizes) -> Unknown, inputs| {
                apply_shaped(|shape| next(unknown(shape)), inputs, op.input_shape(input))
            };
            match open {
                Some(0) => shaped(Unknown::Images, inputs),
                Some(1) => shaped(Unknown::Filters, inputs),
                _ => apply_built_in(next(Unknown::Output), inputs),
            }
        };
        Ok([0, 1].map(|input| op.wants(input).then(|| gradient(input))).into())
    }

    fn spell(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (sliding, first, second) = (self.sliding, &inputs[0], &inputs[1]);
        let operands = match &self.unknown {
            Unknown::Images(shape) => vec![shape.vector(inputs), first.clone(), second.clone()],
            Unknown::Filters(shape) => vec![first.clone(), shape.vector(inputs), second.clone()],
            Unknown::Output => inputs.to_vec(),
        };
        // On a CPU, TensorFlow's gradients take no dilations, and its depthwise ops one stride.
        let is_plain = sliding.dilations == [1, 1]
            && !(self.is_depthwise && sliding.strides[0] != sliding.strides[1]);
        if let Some(raw) = sliding.describe(Raw::new(self.name(), operands)).filter(|_| is_plain) {
            return raw.attr("T", first.dtype()).gives(outputs);
        }
        Ok(Several::from(match &self.unknown {
            Unknown::Images(shape) => {
                transposed(shape.argument(inputs), second, |x| self.spelled_out(x, first))?
            }
            Unknown::Filters(shape) => {
                transposed(shape.argument(inputs), second, |w| self.spelled_out(first, w))?
            }
            Unknown::Output => self.spelled_out(first, second)?,
        }))
    }
}
