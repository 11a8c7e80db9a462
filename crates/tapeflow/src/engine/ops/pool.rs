//! Pooling.

use tapeflow_kernels::pooling;
use tapeflow_kernels::window::Window;

use super::create::iota;
use super::dims::{Sizes, apply_shaped};
use super::specs;
use super::window::{IMAGES, Padding, Sliding, per_axis};
use crate::engine::autodiff::transposed;
use crate::engine::error::ensure;
use crate::engine::graph::Raw;
use crate::engine::op::{
    Backward, Batch, Cut, Gradients, Keep, Op, Primitive, Several, Upstream, apply_built_in,
};
use crate::engine::tensor::dispatch;
use crate::{
    DType, Dim, IntoTensor, Result, Shape, Tensor, TensorSpec, reduce_sum, reshape, select,
};

/// The maximum of each `window` of `images`, whose shape is `[batch, height, width, channels]`. The
/// first maximum of a window gets its gradient.
#[track_caller]
pub fn max_pool2d(
    images: impl IntoTensor,
    window: [usize; 2],
    strides: [usize; 2],
    padding: Padding,
) -> Tensor {
    max_pool2d_with(images, Pool2dOptions::new(window).strides(strides).padding(padding))
}

/// As [`max_pool2d`], with options.
#[track_caller]
pub fn max_pool2d_with(images: impl IntoTensor, options: Pool2dOptions) -> Tensor {
    apply_built_in(Pool2d { options, pass: Pass::Max }, images.into_tensor())
}

/// Sends the gradient `dy` of a pooled maximum to where `images` have their maxima.
pub(crate) fn max_pool_gradient(images: Tensor, dy: Tensor, options: Pool2dOptions) -> Tensor {
    apply_built_in(Pool2d { options, pass: Pass::ToMax }, [images, dy])
}

/// The mean of each `window` of `images`, whose shape is `[batch, height, width, channels]`.
/// Padding does not count.
#[track_caller]
pub fn avg_pool2d(
    images: impl IntoTensor,
    window: [usize; 2],
    strides: [usize; 2],
    padding: Padding,
) -> Tensor {
    avg_pool2d_with(images, Pool2dOptions::new(window).strides(strides).padding(padding))
}

/// As [`avg_pool2d`], with options.
#[track_caller]
pub fn avg_pool2d_with(images: impl IntoTensor, options: Pool2dOptions) -> Tensor {
    apply_built_in(Pool2d { options, pass: Pass::Average }, images.into_tensor())
}

/// The choices of [`max_pool2d_with`] and [`avg_pool2d_with`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Pool2dOptions {
    window: [usize; 2],
    sliding: Sliding,
}

impl Pool2dOptions {
    /// Windows of this height and width, side by side, with no dilation and no padding.
    pub fn new(window: [usize; 2]) -> Self {
        Self {
            window,
            sliding: Sliding { strides: window, dilations: [1, 1], padding: Padding::Valid },
        }
    }

    /// How far the window moves at each step, down and across.
    pub fn strides(self, strides: [usize; 2]) -> Self {
        Self { sliding: Sliding { strides, ..self.sliding }, ..self }
    }

    /// How far apart the cells are that the window reads, down and across.
    pub fn dilations(self, dilations: [usize; 2]) -> Self {
        Self { sliding: Sliding { dilations, ..self.sliding }, ..self }
    }

    /// How far the window may hang over the edges.
    pub fn padding(self, padding: Padding) -> Self {
        Self { sliding: Sliding { padding, ..self.sliding }, ..self }
    }

    fn output_shape(&self, images: &Shape) -> Result<Shape> {
        let [.., channels] = images.of_rank::<4>(IMAGES)?;
        let taps = self.window[0].saturating_mul(self.window[1]);
        ensure!(
            taps <= pooling::MAX_TAPS,
            TooLarge,
            "a window has at most {} cells",
            pooling::MAX_TAPS
        );
        self.sliding.output_shape(images, self.window.map(Some), channels)
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Pool2d {
    options: Pool2dOptions,
    pub(crate) pass: Pass,
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) enum Pass {
    Max,
    /// Takes the images, and a pooled tensor to send to their maxima.
    ToMax,
    /// Takes the images, and a tensor like them to read at their maxima.
    FromMax,
    Average,
    /// Takes a pooled tensor to spread evenly over images of this shape.
    Spread(Sizes),
}

impl Pool2d {
    pub(crate) fn window(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Window> {
        let images =
            if let Pass::Spread(_) = self.pass { &outputs[0] } else { inputs[0].spec()? };
        let window = self.options.sliding.window(images.shape.dims()?, &self.options.window)?;
        let stops = [window.batch, window.down.output, window.across.output, window.channels];
        let reads_images = stops.contains(&0) || window.always_meets_the_input();
        ensure!(reads_images, InvalidArgument, "a window would cover only padding");
        Ok(window)
    }
}

impl Op for Pool2d {
    fn name(&self) -> &'static str {
        match self.pass {
            Pass::Max => "MaxPool",
            Pass::ToMax => "MaxPoolGrad",
            Pass::FromMax => "MaxPoolGradGrad",
            Pass::Average => "AvgPool",
            Pass::Spread(_) => "AvgPoolGrad",
        }
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [first] = specs(inputs)?;
        let dtype = first.dtype.require(DType::is_floating)?;
        let images = if let Pass::Spread(shape) = &self.pass {
            shape.shape(inputs)?
        } else {
            first.shape.clone()
        };
        let [pooled, images] =
            [self.options.output_shape(&images)?, images].map(|shape| TensorSpec::of(dtype, shape));
        let (output, other) = match self.pass {
            Pass::Max | Pass::Average => (&pooled, None),
            Pass::ToMax => (&images, Some((&pooled, &inputs[1]))),
            Pass::FromMax => (&pooled, Some((&images, &inputs[1]))),
            Pass::Spread(_) => (&images, Some((&pooled, &inputs[0]))),
        };
        if let Some((expected, gradient)) = other {
            expected.check_fit(gradient.spec()?, "the gradient")?;
        }
        Ok(output.clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let mut out = Tensor::uninit(&outputs[0])?;
        let window = self.window(inputs, outputs)?;
        dispatch!(real, out.dtype(), T => {
            let (first, out) = (inputs[0].values::<T>()?, out.values_mut()?);
            match self.pass {
                Pass::Max => pooling::max(first, &window, out),
                Pass::ToMax => pooling::max_gradient(first, inputs[1].values()?, &window, out),
                Pass::FromMax => pooling::pick_at_max(first, inputs[1].values()?, &window, out),
                Pass::Average => pooling::average(first, &window, out),
                Pass::Spread(_) => pooling::average_gradient(first, &window, out),
            }
        });
        Ok(out.into())
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }

    fn keeps(&self, _: usize) -> Keep {
        if matches!(self.pass, Pass::Average | Pass::Spread(_)) {
            Keep::NOTHING
        } else {
            Keep::input(0)
        }
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let (dy, next) = (dy.first(), |pass| Self { options: self.options, pass });
        let reversed = |pass, dy| {
            let of_values = op.wants(1).then(|| apply_built_in(next(pass), [op.input(0), dy]));
            [op.wants(0).then(|| op.zeros_like_input(0)), of_values].into()
        };
        Ok(match self.pass {
            Pass::Max => Some(apply_built_in(next(Pass::ToMax), [op.input(0), dy])).into(),
            Pass::ToMax => reversed(Pass::FromMax, dy),
            Pass::FromMax => reversed(Pass::ToMax, dy),
            Pass::Average => {
                Some(apply_shaped(|shape| next(Pass::Spread(shape)), dy, op.input_shape(0))).into()
            }
            Pass::Spread(_) => Some(apply_built_in(next(Pass::Average), dy)).into(),
        })
    }
}

impl Primitive for Pool2d {
    fn cuts(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        Cut::outer(inputs, outputs, 3)
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        let pooled = match &self.pass {
            Pass::Max | Pass::Average => op.apply([op.merged(0)])?[0].clone(),
            Pass::ToMax | Pass::FromMax => op.apply([op.merged(0), op.merged(1)])?[0].clone(),
            Pass::Spread(shape) => {
                let shape = op.merged_shape(shape.argument(&op.shared(1)?));
                apply_shaped(
                    |shape| Self { options: self.options, pass: Pass::Spread(shape) },
                    op.merged(0),
                    shape,
                )
            }
        };
        Ok(op.unmerged(pooled, 0))
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let Pool2dOptions { window, sliding } = self.options;
        let is_explicit = matches!(sliding.padding, Padding::Explicit(_));
        // TensorFlow takes explicit padding only in max pooling, and has no second derivative of
        // that.
        if matches!(self.pass, Pass::Max | Pass::Average)
            && sliding.dilations == [1, 1]
            && !is_explicit
            && let Some(raw) = sliding.describe(Raw::of(self.name(), inputs))
        {
            return raw.attr("ksize", per_axis(window)).gives(outputs);
        }
        let patches = |images: &Tensor| sliding.patches(images, window.map(Dim::from));
        let at_max = |values: &Tensor| {
            let [seen, is_inside] = patches(&inputs[0])?;
            let first = crate::argmax(select(is_inside, seen, f64::NEG_INFINITY), 3);
            let taps = reshape(iota(&(window[0] * window[1]).into()), [-1, 1]);
            Ok(reduce_sum(
                select(crate::equal(crate::expand_dims(first, 3), taps), &patches(values)?[0], 0),
                3,
            ))
        };
        let average = |images: &Tensor| {
            let [seen, is_inside] = patches(images)?;
            Ok(reduce_sum(select(&is_inside, seen, 0), 3)
                / reduce_sum(crate::cast(is_inside, images.dtype()), 3))
        };
        Ok(Several::from(match &self.pass {
            Pass::Max => at_max(&inputs[0])?,
            Pass::FromMax => at_max(&inputs[1])?,
            Pass::ToMax => transposed(inputs[0].dynamic_shape(), &inputs[1], at_max)?,
            Pass::Average => average(&inputs[0])?,
            Pass::Spread(shape) => transposed(shape.argument(inputs), &inputs[0], average)?,
        }))
    }
}
