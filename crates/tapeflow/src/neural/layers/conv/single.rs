//! The convolutions that have one kernel.

use super::sliding::{Common, common_setters, depthwise1d, spread1d, spread2d};
use crate::engine::op::try_compose;
use crate::engine::tensor::like;
use crate::neural::initializers::Initializer;
use crate::neural::layers::checks::check_groups;
use crate::neural::layers::weights::sizes_of;
use crate::neural::layers::{Layer, WeightOptions, affine, require_features};
use crate::neural::layers::{forward_is_call, setters, weight_setters};
use crate::nn::{self, ConvOptions, Padding};
use crate::{DType, IntoTensor, Module, Result, Tensor, Variable};

/// Defines a layer over `$axes` axes and its builder. `$tail` is the last two sizes of its kernel.
macro_rules! convolutions {
    ($(
        $(#[$doc:meta])*
        $layer:ident, $builder:ident over $axes:literal ($channels:ident, $count:ident) {
            kernel: $layout:literal, [$($tail:ident),*],
            outputs: $outputs:expr,
            op: $op:expr,
        }
    )*) => {$(
        $(#[$doc])*
        #[derive(Debug, Module)]
        pub struct $layer {
            kernel: Variable,
            bias: Option<Variable>,
            #[module(skip)]
            pub(crate) options: ConvOptions<$axes>,
            pub(crate) channels: usize,
        }

        impl $layer {
            /// A layer whose kernel has this size along each axis.
            #[track_caller]
            pub fn new(
                $channels: usize,
                $count: usize,
                kernel_size: [usize; $axes],
            ) -> Result<Self> {
                Self::builder($channels, $count, kernel_size).build()
            }

            /// As [`new`](Self::new), with options.
            pub fn builder(
                $channels: usize,
                $count: usize,
                kernel_size: [usize; $axes],
            ) -> $builder {
                let kernel = WeightOptions::new(Initializer::GlorotUniform);
                $builder { $channels, $count, groups: 1, kernel, common: Common::new(kernel_size) }
            }

            #[doc = concat!("A layer that starts from this `", $layout, "` kernel,")]
            /// and from a bias or `None`.
            #[track_caller]
            pub fn from_weights(
                kernel: Tensor,
                bias: impl Into<Option<Tensor>>,
                options: ConvOptions<$axes>,
            ) -> Result<Self> {
                try_compose(stringify!($layer), [kernel], |[kernel]| {
                    let layout = concat!("a kernel of shape ", $layout);
                    let [size @ .., $($tail),*] = sizes_of::<{ $axes + 2 }>(&kernel, layout)?;
                    let builder = Self::builder($channels, $count, size).dtype(kernel.dtype());
                    let builder = match bias.into() {
                        Some(bias) => builder.bias_initializer(Initializer::Value(bias)),
                        None => builder.use_bias(false),
                    };
                    let ConvOptions { strides, dilations, padding } = options;
                    let builder = builder.strides(strides).dilations(dilations).padding(padding);
                    builder.kernel_initializer(Initializer::Value(kernel)).build()
                })
            }

            /// Applies the layer to a batch, whose channels are last.
            #[track_caller]
            pub fn call(&self, x: impl IntoTensor) -> Tensor {
                let x = like(x, self.kernel.dtype());
                affine(stringify!($layer), x, &self.kernel, self.bias(), |x, kernel| {
                    Ok($op(require_features(x, self.channels, "the input")?, kernel, self.options))
                })
            }

            #[doc = concat!("The weights, `", $layout, "`.")]
            pub fn kernel(&self) -> &Variable {
                &self.kernel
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
            $channels: usize,
            $count: usize,
            groups: usize,
            kernel: WeightOptions,
            common: Common<$axes>,
        }

        impl $builder {
            common_setters!($axes);

            weight_setters! {
                /// By default, Glorot uniform.
                kernel: kernel_initializer, kernel_regularizer, kernel_constraint;
            }

            /// Makes the layer.
            #[track_caller]
            pub fn build(self) -> Result<$layer> {
                let (layer, channels, $count) = (stringify!($layer), self.$channels, self.$count);
                let sizes = [("channels", channels), (stringify!($count), $count)];
                check_groups(layer, sizes, self.groups)?;
                let options = self.common.options(layer)?;
                let $channels = channels / self.groups;
                let dims = self.common.kernel_dims([$($tail),*]);
                let kernel = self.kernel.build("kernel", &dims, self.common.dtype)?;
                Ok($layer { kernel, bias: self.common.build_bias($outputs)?, options, channels })
            }
        }
    )*};
}

convolutions! {
    /// A convolution with a bias, over sequences of shape `[batch, steps, channels]`.
    Conv1D, Conv1DBuilder over 1 (channels, filters) {
        kernel: "[width, channels, filters]", [channels, filters],
        outputs: filters,
        op: nn::conv1d_with,
    }

    /// A convolution with a bias, over images of shape `[batch, height, width, channels]`.
    ///
    /// ```
    /// use tapeflow::{self as tf, layers::Conv2D, nn::Padding};
    ///
    /// let conv = Conv2D::builder(3, 16, [3, 3]).padding(Padding::Same).build()?;
    /// assert_eq!(conv.call(tf::ones([1, 8, 8, 3], tf::DType::F32)).dims()?, [1, 8, 8, 16]);
    /// # Ok::<(), tf::Error>(())
    /// ```
    Conv2D, Conv2DBuilder over 2 (channels, filters) {
        kernel: "[height, width, channels, filters]", [channels, filters],
        outputs: filters,
        op: nn::conv2d_with,
    }

    /// A convolution with a bias, over volumes of shape `[batch, depth, height, width, channels]`.
    Conv3D, Conv3DBuilder over 3 (channels, filters) {
        kernel: "[depth, height, width, channels, filters]", [channels, filters],
        outputs: filters,
        op: nn::conv3d_with,
    }

    /// The transpose of a [`Conv1D`], which with strides makes sequences longer.
    Conv1DTranspose, Conv1DTransposeBuilder over 1 (channels, filters) {
        kernel: "[width, filters, channels]", [filters, channels],
        outputs: filters,
        op: spread1d,
    }

    /// The transpose of a [`Conv2D`], which with strides makes images larger.
    Conv2DTranspose, Conv2DTransposeBuilder over 2 (channels, filters) {
        kernel: "[height, width, filters, channels]", [filters, channels],
        outputs: filters,
        op: spread2d,
    }

    /// As [`DepthwiseConv2D`], over sequences.
    DepthwiseConv1D, DepthwiseConv1DBuilder over 1 (channels, depth_multiplier) {
        kernel: "[width, channels, depth_multiplier]", [channels, depth_multiplier],
        outputs: channels.saturating_mul(depth_multiplier),
        op: depthwise1d,
    }

    /// A convolution of each channel alone, with `depth_multiplier` filters of its own.
    DepthwiseConv2D, DepthwiseConv2DBuilder over 2 (channels, depth_multiplier) {
        kernel: "[height, width, channels, depth_multiplier]", [channels, depth_multiplier],
        outputs: channels.saturating_mul(depth_multiplier),
        op: nn::depthwise_conv2d_with,
    }
}

macro_rules! grouped {
    ($($builder:ident),*) => {$(
        impl $builder {
            setters! {
                /// Cuts the channels and the filters into this many groups, each convolved alone.
                /// The kernel then has the channels of one group. By default, 1.
                groups: usize;
            }
        }
    )*};
}
grouped!(Conv1DBuilder, Conv2DBuilder, Conv3DBuilder);
