//! Pooling.

use tapeflow_kernels::pooling;
use tapeflow_kernels::window::Window;

use super::create::iota;
use super::dims::{Sizes, apply_shaped};
use super::specs;
use super::window::{IMAGES, Padding, Sliding, per_axis};
use crate::autodiff::transposed;
#[cfg(feature = "gpu")]
use crate::device::gpu::Gpu;
use crate::error::ensure;
use crate::interop::Raw;
use crate::op::{Backward, Cut, Gradients, Keep, Op, Several, Upstream, apply_built_in};
use crate::tensor::dispatch;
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
    apply_built_in(Pool2d { options, step: Step::Max }, images.into_tensor())
}

/// Sends the gradient `dy` of a pooled maximum to where `images` have their maxima.
pub(crate) fn max_pool_gradient(images: Tensor, dy: Tensor, options: Pool2dOptions) -> Tensor {
    apply_built_in(Pool2d { options, step: Step::ToMax }, [images, dy])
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
    apply_built_in(Pool2d { options, step: Step::Average }, images.into_tensor())
}

/// The choices of [`max_pool2d_with`] and [`avg_pool2d_with`].
#[derive(Debug, Clone, Copy)]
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
            taps <= pooling::MOST_TAPS,
            TooLarge,
            "a window has at most {} cells",
            pooling::MOST_TAPS
        );
        self.sliding.output_shape(images, self.window.map(Some), channels)
    }
}

#[derive(Debug)]
pub(crate) struct Pool2d {
    options: Pool2dOptions,
    step: Step,
}

#[derive(Debug)]
enum Step {
    Max,
    /// Takes the images, and a pooled tensor to send to their maxima.
    ToMax,
    /// Takes the images, and a tensor like them to read at their maxima.
    FromMax,
    Average,
    /// Takes a pooled tensor to share over images of this shape.
    Spread(Sizes),
}

impl Pool2d {
    fn window(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Window> {
        let images =
            if let Step::Spread(_) = self.step { &outputs[0] } else { inputs[0].spec()? };
        let window = self.options.sliding.window(images.shape.dims()?, &self.options.window)?;
        let stops = [window.batch, window.down.output, window.across.output, window.channels];
        let reads_images = stops.contains(&0) || window.always_meets_the_input();
        ensure!(reads_images, InvalidArgument, "a window would cover only padding");
        Ok(window)
    }
}

impl Op for Pool2d {
    fn name(&self) -> &'static str {
        match self.step {
            Step::Max => "MaxPool",
            Step::ToMax => "MaxPoolGrad",
            Step::FromMax => "MaxPoolGradGrad",
            Step::Average => "AvgPool",
            Step::Spread(_) => "AvgPoolGrad",
        }
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [first] = specs(inputs)?;
        let dtype = first.dtype.require(DType::is_floating)?;
        let images = if let Step::Spread(shape) = &self.step {
            shape.shape(inputs)?
        } else {
            first.shape.clone()
        };
        let [pooled, images] =
            [self.options.output_shape(&images)?, images].map(|shape| TensorSpec::of(dtype, shape));
        let (output, other) = match self.step {
            Step::Max | Step::Average => (&pooled, None),
            Step::ToMax => (&images, Some((&pooled, &inputs[1]))),
            Step::FromMax => (&pooled, Some((&images, &inputs[1]))),
            Step::Spread(_) => (&images, Some((&pooled, &inputs[0]))),
        };
        if let Some((expected, gradient)) = other {
            expected.check_fit(gradient.spec()?, "the gradient")?;
        }
        Ok(output.clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let mut out = Tensor::stale(&outputs[0])?;
        let window = self.window(inputs, outputs)?;
        dispatch!(real, out.dtype(), T => {
            let (first, out) = (inputs[0].values::<T>()?, out.values_mut()?);
            match self.step {
                Step::Max => pooling::max(first, &window, out),
                Step::ToMax => pooling::max_gradient(first, inputs[1].values()?, &window, out),
                Step::FromMax => pooling::pick_at_max(first, inputs[1].values()?, &window, out),
                Step::Average => pooling::average(first, &window, out),
                Step::Spread(_) => pooling::average_gradient(first, &window, out),
            }
        });
        Ok(out.into())
    }

    #[cfg(feature = "gpu")]
    fn launch(
        &self,
        gpu: &'static Gpu,
        inputs: &mut [Tensor],
        outputs: &[TensorSpec],
    ) -> Result<Several<Tensor>> {
        let ([first], window) = (gpu.floats(inputs)?, self.window(inputs, outputs)?);
        let out = match self.step {
            Step::Max => gpu.pick_at_max(&first, &first, &window),
            Step::ToMax => gpu.max_gradient(&first, &gpu.array(&inputs[1])?, &window),
            Step::FromMax => gpu.pick_at_max(&first, &gpu.array(&inputs[1])?, &window),
            Step::Average => gpu.average(&first, &window),
            Step::Spread(_) => gpu.average_gradient(&first, &window),
        };
        gpu.output(out, outputs)
    }

    fn cuts(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        Cut::outer(inputs, outputs, 3)
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }

    fn keeps(&self, _: usize) -> Keep {
        if matches!(self.step, Step::Average | Step::Spread(_)) {
            Keep::NOTHING
        } else {
            Keep::input(0)
        }
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let (dy, next) = (dy.first(), |step| Self { options: self.options, step });
        let reversed = |step, dy| {
            let of_values = op.wants(1).then(|| apply_built_in(next(step), [op.input(0), dy]));
            [op.wants(0).then(|| op.zeros_like_input(0)), of_values].into()
        };
        Ok(match self.step {
            Step::Max => Some(apply_built_in(next(Step::ToMax), [op.input(0), dy])).into(),
            Step::ToMax => reversed(Step::FromMax, dy),
            Step::FromMax => reversed(Step::ToMax, dy),
            Step::Average => {
                Some(apply_shaped(|shape| next(Step::Spread(shape)), dy, op.input_shape(0))).into()
            }
            Step::Spread(_) => Some(apply_built_in(next(Step::Average), dy)).into(),
        })
    }

    fn spell(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let Pool2dOptions { window, sliding } = self.options;
        let is_explicit = matches!(sliding.padding, Padding::Explicit(_));
        // TensorFlow pads only a maximum explicitly, and has no second derivative of that.
        if matches!(self.step, Step::Max | Step::Average)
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
        Ok(Several::from(match &self.step {
            Step::Max => at_max(&inputs[0])?,
            Step::FromMax => at_max(&inputs[1])?,
            Step::ToMax => transposed(inputs[0].dynamic_shape(), &inputs[1], at_max)?,
            Step::Average => average(&inputs[0])?,
            Step::Spread(shape) => transposed(shape.argument(inputs), &inputs[0], average)?,
        }))
    }
}
