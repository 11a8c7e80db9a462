//! What all convolutional layers share: their options, and the ops that `nn` has no form of.

use crate::engine::error::ensure;
use crate::engine::op::{compose, try_compose};
use crate::neural::initializers::Initializer;
use crate::neural::layers::checks::check_spatial_axes;
use crate::neural::layers::{WeightOptions, check_sizes};
use crate::nn::{self, ConvOptions, Padding};
use crate::{DType, Dim, Result, Tensor, Variable, expand_dims, squeeze};

/// The options of any convolution over `N` axes.
#[derive(Debug, Clone)]
pub(super) struct Common<const N: usize> {
    kernel_size: [usize; N],
    pub(super) strides: [usize; N],
    pub(super) dilations: [usize; N],
    pub(super) padding: Padding,
    pub(super) use_bias: bool,
    pub(super) bias: WeightOptions,
    pub(super) dtype: DType,
}

impl<const N: usize> Common<N> {
    pub(super) fn new(kernel_size: [usize; N]) -> Self {
        let ConvOptions { strides, dilations, padding } = ConvOptions::default();
        let bias = WeightOptions::new(Initializer::Zeros);
        Self { kernel_size, strides, dilations, padding, use_bias: true, bias, dtype: DType::F32 }
    }

    /// How the kernel of `layer` slides, if it can.
    #[track_caller]
    pub(super) fn options(&self, layer: &'static str) -> Result<ConvOptions<N>> {
        let Self { kernel_size, strides, dilations, padding, .. } = *self;
        let named = [("kernel_size", kernel_size), ("strides", strides), ("dilations", dilations)];
        check_sizes(layer, named.into_iter().flat_map(|(name, all)| all.map(|size| (name, size))))?;
        try_compose(layer, [], |[]| {
            let fits = N == 2 || !matches!(padding, Padding::Explicit(_));
            ensure!(fits, InvalidArgument, "explicit padding is for two axes; use `pad`");
            Ok(ConvOptions { strides, dilations, padding })
        })
    }

    /// The shape of a kernel whose last two sizes are `tail`.
    pub(super) fn kernel_dims(&self, tail: [usize; 2]) -> Vec<usize> {
        [&self.kernel_size[..], &tail].concat()
    }

    #[track_caller]
    pub(super) fn build_bias(&self, outputs: usize) -> Result<Option<Variable>> {
        self.bias.build_if(self.use_bias, "bias", &[outputs], self.dtype)
    }
}

/// Defines the setters of a builder's field `common`.
macro_rules! common_setters {
    ($axes:literal) => {
        setters! {
            in common:
            /// How far the kernel moves at each step, along each axis. By default, 1.
            strides: [usize; $axes];
            /// How far apart the cells are that the kernel reads. By default, 1.
            dilations: [usize; $axes];
            /// By default, none.
            padding: Padding;
            /// Whether there is a bias, as there is by default.
            use_bias: bool;
            /// By default, `f32`.
            dtype: DType;
        }

        weight_setters! {
            /// By default, zeros.
            common.bias: bias_initializer, bias_regularizer, bias_constraint;
        }
    };
}
pub(super) use common_setters;

#[track_caller]
pub(super) fn depthwise1d(x: Tensor, kernel: Tensor, options: ConvOptions<1>) -> Tensor {
    as_images(x, kernel, options, nn::depthwise_conv2d_with)
}

#[track_caller]
pub(super) fn spread1d(x: Tensor, kernel: Tensor, options: ConvOptions<1>) -> Tensor {
    as_images(x, kernel, options, spread2d)
}

/// Applies `op` to sequences as images of one row.
#[track_caller]
fn as_images(
    x: Tensor,
    kernel: Tensor,
    options: ConvOptions<1>,
    op: fn(Tensor, Tensor, ConvOptions<2>) -> Tensor,
) -> Tensor {
    compose("Conv1D", [x, kernel], |[x, kernel]| {
        check_spatial_axes(&x, 1)?;
        Ok(squeeze(op(expand_dims(x, 1), expand_dims(kernel, 0), options.plane()), 1))
    })
}

/// A transposed convolution, to the size that Keras chooses.
#[track_caller]
pub(super) fn spread2d(x: Tensor, kernel: Tensor, options: ConvOptions<2>) -> Tensor {
    compose("Conv2DTranspose", [x, kernel], |[x, kernel]| {
        let is_causal = options.padding == Padding::Causal;
        ensure!(!is_causal, InvalidArgument, "a transposed convolution has no causal padding");
        let size = |axis: usize| {
            let (stride, taps) = (options.strides[axis], kernel.dim(axis as isize));
            let overhang = (taps - 1) * options.dilations[axis] + 1 - stride;
            let beyond: Dim = match options.padding {
                Padding::Valid => overhang.at_least(0),
                Padding::Explicit(pairs) => overhang - pairs[axis][0] - pairs[axis][1],
                _ => 0.into(),
            };
            x.dim(axis as isize + 1) * stride + beyond
        };
        Ok(nn::conv2d_transpose_with(
            &x,
            &kernel,
            [x.dim(0), size(0), size(1), kernel.dim(2)],
            options,
        ))
    })
}
