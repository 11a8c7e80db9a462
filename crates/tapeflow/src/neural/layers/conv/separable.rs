//! A depthwise convolution, followed by one that only mixes the channels.

use super::sliding::{Common, common_setters, depthwise1d};
use crate::engine::ops::cast::cast_if_needed;
use crate::engine::tensor::like;
use crate::neural::initializers::Initializer;
use crate::neural::layers::{Layer, WeightOptions, affine, axis_len, check_sizes};
use crate::neural::layers::{forward_is_call, require_features, setters, weight_setters};
use crate::nn::{self, ConvOptions, Padding};
use crate::{DType, IntoTensor, Module, Result, Tensor, Variable};

macro_rules! separable {
    ($(
        $(#[$doc:meta])*
        $layer:ident, $builder:ident over $axes:literal: $depthwise:expr, $pointwise:expr;
    )*) => {$(
        $(#[$doc])*
        #[derive(Debug, Module)]
        pub struct $layer {
            depthwise_kernel: Variable,
            pointwise_kernel: Variable,
            bias: Option<Variable>,
            #[module(skip)]
            pub(crate) options: ConvOptions<$axes>,
        }

        impl $layer {
            /// A layer whose depthwise kernel has this size along each axis.
            #[track_caller]
            pub fn new(channels: usize, filters: usize, kernel_size: [usize; $axes]) -> Result<Self> {
                Self::builder(channels, filters, kernel_size).build()
            }

            /// As [`new`](Self::new), with options.
            pub fn builder(channels: usize, filters: usize, kernel_size: [usize; $axes]) -> $builder {
                $builder {
                    channels,
                    filters,
                    depth_multiplier: 1,
                    depthwise: WeightOptions::new(Initializer::GlorotUniform),
                    pointwise: WeightOptions::new(Initializer::GlorotUniform),
                    common: Common::new(kernel_size),
                }
            }

            /// Applies the layer to a batch, whose channels are last.
            #[track_caller]
            pub fn call(&self, x: impl IntoTensor) -> Tensor {
                let (first, second) = (&self.depthwise_kernel, &self.pointwise_kernel);
                affine(stringify!($layer), like(x, first.dtype()), second, self.bias(), |x, second| {
                    let x = require_features(x, axis_len(first, $axes), "the input")?;
                    let first = cast_if_needed(first.value(), second.dtype());
                    let filtered = $depthwise(x, first, self.options);
                    Ok($pointwise(filtered, second, ConvOptions::default()))
                })
            }

            /// The weights of the first convolution, `[size, ..., channels, depth_multiplier]`.
            pub fn depthwise_kernel(&self) -> &Variable {
                &self.depthwise_kernel
            }

            /// The weights of the second, `[1, ..., channels * depth_multiplier, filters]`.
            pub fn pointwise_kernel(&self) -> &Variable {
                &self.pointwise_kernel
            }

            /// The bias of each channel of the result.
            pub fn bias(&self) -> Option<&Variable> {
                self.bias.as_ref()
            }
        }

        impl Layer for $layer {
            forward_is_call!();
        }

        #[doc = concat!("The options of a [`", stringify!($layer), "`] layer.")]
        #[derive(Debug, Clone)]
        #[must_use = "call `build` to make the layer"]
        pub struct $builder {
            channels: usize,
            filters: usize,
            depth_multiplier: usize,
            depthwise: WeightOptions,
            pointwise: WeightOptions,
            common: Common<$axes>,
        }

        impl $builder {
            common_setters!($axes);

            setters! {
                /// How many filters each channel has in the first convolution. By default, 1.
                depth_multiplier: usize;
            }

            weight_setters! {
                /// By default, Glorot uniform.
                depthwise: depthwise_initializer, depthwise_regularizer, depthwise_constraint;
                /// By default, Glorot uniform.
                pointwise: pointwise_initializer, pointwise_regularizer, pointwise_constraint;
            }

            /// Makes the layer.
            #[track_caller]
            pub fn build(self) -> Result<$layer> {
                let Self { channels, filters, depth_multiplier: depth, common, .. } = self;
                let sizes = [("channels", channels), ("filters", filters), ("depth_multiplier", depth)];
                check_sizes(stringify!($layer), sizes)?;
                let options = common.options(stringify!($layer))?;
                let first = common.kernel_dims([channels, depth]);
                let second = [&[1; $axes][..], &[channels.saturating_mul(depth), filters]].concat();
                Ok($layer {
                    depthwise_kernel: self.depthwise.build("depthwise_kernel", &first, common.dtype)?,
                    pointwise_kernel: self.pointwise.build("pointwise_kernel", &second, common.dtype)?,
                    bias: common.build_bias(filters)?,
                    options,
                })
            }
        }
    )*};
}

separable! {
    /// As [`SeparableConv2D`], over sequences of shape `[batch, steps, channels]`.
    SeparableConv1D, SeparableConv1DBuilder over 1: depthwise1d, nn::conv1d_with;
    /// A convolution of each channel of an image alone, and then a mix of the channels, with a bias.
    /// It has far fewer weights than a [`Conv2D`](super::Conv2D).
    SeparableConv2D, SeparableConv2DBuilder over 2: nn::depthwise_conv2d_with, nn::conv2d_with;
}
