use super::{add_bias, setters, weight};
use crate::initializers::Initializer;
use crate::nn::{Conv2dOptions, Padding, conv2d_with};
use crate::{DType, IntoTensor, Module, Result, Tensor, Variable};

/// A two-dimensional convolution with a bias, over images of shape
/// `[batch, height, width, channels]`.
///
/// ```
/// use tapeflow::{self as tf, layers::Conv2D, nn::Padding};
///
/// let conv = Conv2D::builder(3, 16, [3, 3]).padding(Padding::Same).build()?;
/// assert_eq!(conv.call(tf::ones([1, 8, 8, 3], tf::DType::F32)).dims()?, [1, 8, 8, 16]);
/// # Ok::<(), tf::Error>(())
/// ```
#[derive(Debug, Module)]
pub struct Conv2D {
    kernel: Variable,
    bias: Option<Variable>,
    #[module(skip)]
    options: Conv2dOptions,
}

impl Conv2D {
    /// A layer from `channels` to `filters` channels, with a kernel of this height and width.
    #[track_caller]
    pub fn new(channels: usize, filters: usize, kernel_size: [usize; 2]) -> Result<Self> {
        Self::builder(channels, filters, kernel_size).build()
    }

    /// As [`new`](Self::new), with options.
    pub fn builder(channels: usize, filters: usize, [height, width]: [usize; 2]) -> Conv2DBuilder {
        Conv2DBuilder {
            dims: [height, width, channels, filters],
            strides: [1, 1],
            dilations: [1, 1],
            padding: Padding::Valid,
            use_bias: true,
            kernel_initializer: Initializer::GlorotUniform,
            bias_initializer: Initializer::Zeros,
            dtype: DType::F32,
        }
    }

    /// Convolves a batch of images.
    #[track_caller]
    pub fn call(&self, images: impl IntoTensor) -> Tensor {
        add_bias(conv2d_with(images, &self.kernel, self.options), self.bias())
    }

    /// The weights, `[height, width, channels, filters]`.
    pub fn kernel(&self) -> &Variable {
        &self.kernel
    }

    /// The bias, `[filters]`.
    pub fn bias(&self) -> Option<&Variable> {
        self.bias.as_ref()
    }
}

/// The options of a [`Conv2D`] layer.
#[derive(Debug, Clone)]
#[must_use = "call `build` to make the layer"]
pub struct Conv2DBuilder {
    dims: [usize; 4],
    strides: [usize; 2],
    dilations: [usize; 2],
    padding: Padding,
    use_bias: bool,
    kernel_initializer: Initializer,
    bias_initializer: Initializer,
    dtype: DType,
}

impl Conv2DBuilder {
    setters! {
        /// How far the kernel moves at each step, down and across. At first, 1.
        strides: [usize; 2];
        /// How far apart the cells are that the kernel reads. At first, 1.
        dilations: [usize; 2];
        /// At first, none.
        padding: Padding;
        /// Whether there is a bias, as there is at first.
        use_bias: bool;
        /// At first, Glorot uniform.
        kernel_initializer: Initializer;
        /// At first, zeros.
        bias_initializer: Initializer;
        /// At first, `f32`.
        dtype: DType;
    }

    /// Makes the layer.
    #[track_caller]
    pub fn build(self) -> Result<Conv2D> {
        let options = Conv2dOptions::default()
            .strides(self.strides)
            .dilations(self.dilations)
            .padding(self.padding);
        let kernel = weight("kernel", &self.kernel_initializer, &self.dims, self.dtype)?;
        let bias = if self.use_bias {
            Some(weight("bias", &self.bias_initializer, &self.dims[3..], self.dtype)?)
        } else {
            None
        };
        Ok(Conv2D { kernel, bias, options })
    }
}
