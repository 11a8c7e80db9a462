//! Convolution.

use tapeflow_kernels::conv;

use super::dims::{Sizes, apply_shaped};
use super::specs;
use super::window::{IMAGES, Padding, Sliding};
use crate::error::{ensure, out_of_memory};
use crate::op::{Backward, Gradients, Keep, Op, Several, Upstream, apply_built_in};
use crate::tensor::{alike, dispatch, sizes_agree};
use crate::{DType, IntoTensor, Result, Shape, Tensor, TensorSpec};

/// Slides `filters`, of shape `[height, width, channels, features]`, over `images`, of shape
/// `[batch, height, width, channels]`. As in TensorFlow, the filters are not flipped.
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
    apply_built_in(Conv2d { sliding: options.0, unknown: Unknown::Output }, alike(images, filters))
}

/// The choices of [`conv2d_with`]. At first, strides and dilations of 1, and no padding.
#[derive(Debug, Clone, Copy)]
pub struct Conv2dOptions(Sliding);

impl Default for Conv2dOptions {
    fn default() -> Self {
        Self(Sliding { strides: [1, 1], dilations: [1, 1], padding: Padding::Valid })
    }
}

impl Conv2dOptions {
    /// How far the filters move at each step, down and across.
    pub fn strides(self, strides: [usize; 2]) -> Self {
        Self(Sliding { strides, ..self.0 })
    }

    /// How far apart the cells are that a filter reads, down and across.
    pub fn dilations(self, dilations: [usize; 2]) -> Self {
        Self(Sliding { dilations, ..self.0 })
    }

    /// The zeros around each image.
    pub fn padding(self, padding: Padding) -> Self {
        Self(Sliding { padding, ..self.0 })
    }
}

/// A convolution and its two gradients are one trilinear form in images, filters and output, with a
/// different one left open. The inputs are the other two, in that order.
#[derive(Debug)]
pub(crate) struct Conv2d {
    sliding: Sliding,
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
        self.sliding.output_shape(images, [height, width], features)
    }
}

impl Op for Conv2d {
    fn name(&self) -> &'static str {
        ["Conv2DBackpropInput", "Conv2DBackpropFilter", "Conv2D"][self.open()]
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
            match self.unknown {
                Unknown::Images(_) => conv::input_gradient(second, first, &window, out),
                Unknown::Filters(_) => conv::filter_gradient(first, second, &window, out),
                Unknown::Output => conv::conv2d(first, second, &window, out),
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
        let (dy, sliding) = (dy.first(), self.sliding);
        let gradient = |input: usize| {
            let mut others = [Some(op.input(1 - input)), None];
            others.rotate_left(1 - input);
            let parts = self.arrange(others, Some(dy.clone()));
            let open = parts.iter().position(Option::is_none);
            let inputs: Several<Tensor> = parts.into_iter().flatten().collect();
            let shaped = |unknown: fn(Sizes) -> Unknown, inputs| {
                apply_shaped(
                    |shape| Self { sliding, unknown: unknown(shape) },
                    inputs,
                    op.input_shape(input),
                )
            };
            match open {
                Some(0) => shaped(Unknown::Images, inputs),
                Some(1) => shaped(Unknown::Filters, inputs),
                _ => apply_built_in(Self { sliding, unknown: Unknown::Output }, inputs),
            }
        };
        Ok([0, 1].map(|input| op.wants(input).then(|| gradient(input))).into())
    }
}
