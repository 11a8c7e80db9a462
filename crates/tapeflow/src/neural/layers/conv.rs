use super::{affine, check_sizes, require_features, setters, weight};
use crate::engine::error::ensure;
use crate::engine::op::{compose, try_compose};
use crate::engine::tensor::like;
use crate::neural::initializers::Initializer;
use crate::nn::{self, ConvOptions, Padding};
use crate::{DType, Dim, IntoTensor, Module, Result, Tensor, Variable};

/// Defines a layer over `$axes` axes and its builder. `$tail` is the last two sizes of its kernel.
macro_rules! convolutions {
    ($(
        $(#[$doc:meta])*
        $layer:ident, $builder:ident over $axes:literal ($channels:ident, $count:ident) {
            kernel: $layout:literal, $tail:expr,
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
            options: ConvOptions<$axes>,
            channels: usize,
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
                $builder {
                    dims: [&kernel_size[..], &$tail].concat(),
                    $channels,
                    $count,
                    outputs: $outputs,
                    strides: [1; $axes],
                    dilations: [1; $axes],
                    padding: Padding::Valid,
                    use_bias: true,
                    kernel_initializer: Initializer::GlorotUniform,
                    bias_initializer: Initializer::Zeros,
                    dtype: DType::F32,
                }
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

        #[doc = concat!("The options of a [`", stringify!($layer), "`] layer.")]
        #[derive(Debug, Clone)]
        #[must_use = "call `build` to make the layer"]
        pub struct $builder {
            dims: Vec<usize>,
            $channels: usize,
            $count: usize,
            outputs: usize,
            strides: [usize; $axes],
            dilations: [usize; $axes],
            padding: Padding,
            use_bias: bool,
            kernel_initializer: Initializer,
            bias_initializer: Initializer,
            dtype: DType,
        }

        impl $builder {
            setters! {
                /// How far the kernel moves at each step, along each axis. By default, 1.
                strides: [usize; $axes];
                /// How far apart the cells are that the kernel reads. By default, 1.
                dilations: [usize; $axes];
                /// By default, none.
                padding: Padding;
                /// Whether there is a bias, as there is by default.
                use_bias: bool;
                /// By default, Glorot uniform.
                kernel_initializer: Initializer;
                /// By default, zeros.
                bias_initializer: Initializer;
                /// By default, `f32`.
                dtype: DType;
            }

            /// Makes the layer.
            #[track_caller]
            pub fn build(self) -> Result<$layer> {
                let options = ConvOptions::default().strides(self.strides).padding(self.padding);
                let options = options.dilations(self.dilations);
                let (channels, count) = (self.$channels, self.$count);
                check_sizes(stringify!($layer), [("channels", channels), (stringify!($count), count)])?;
                check_window(stringify!($layer), &self.dims, options)?;
                let kernel = weight("kernel", &self.kernel_initializer, &self.dims, self.dtype)?;
                let bias = match self.use_bias {
                    true => {
                        Some(weight("bias", &self.bias_initializer, &[self.outputs], self.dtype)?)
                    }
                    false => None,
                };
                Ok($layer { kernel, bias, options, channels })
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

    /// The transpose of a [`Conv2D`], which with strides makes images larger.
    Conv2DTranspose, Conv2DTransposeBuilder over 2 (channels, filters) {
        kernel: "[height, width, filters, channels]", [filters, channels],
        outputs: filters,
        op: spread,
    }

    /// A convolution of each channel alone, with `depth_multiplier` filters of its own.
    DepthwiseConv2D, DepthwiseConv2DBuilder over 2 (channels, depth_multiplier) {
        kernel: "[height, width, channels, depth_multiplier]", [channels, depth_multiplier],
        outputs: channels.saturating_mul(depth_multiplier),
        op: nn::depthwise_conv2d_with,
    }
}

/// Fails unless a kernel of `dims` can slide as `options` say.
#[track_caller]
fn check_window<const N: usize>(
    layer: &'static str,
    dims: &[usize],
    ConvOptions { strides, dilations, padding }: ConvOptions<N>,
) -> Result<()> {
    let along = |axis: usize| {
        [("kernel_size", dims[axis]), ("strides", strides[axis]), ("dilations", dilations[axis])]
    };
    check_sizes(layer, (0..N).flat_map(along))?;
    try_compose(layer, [], |[]| {
        let fits = N == 2 || !matches!(padding, Padding::Explicit(_));
        ensure!(fits, InvalidArgument, "explicit padding is for two axes; use `pad`");
        Ok(())
    })
}

/// A transposed convolution, to the size that Keras chooses.
#[track_caller]
fn spread(x: Tensor, kernel: Tensor, options: ConvOptions<2>) -> Tensor {
    compose("Conv2DTranspose", [x, kernel], |[x, kernel]| {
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
