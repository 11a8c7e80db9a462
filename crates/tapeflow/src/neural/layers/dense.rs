use super::lora::{Adapter, lora_for};
use super::{Layer, Mode, affine, check_sizes, setters, weight};
use crate::engine::ops::cast::widen;
use crate::engine::tensor::like;
use crate::neural::initializers::Initializer;
use crate::{DType, IntoTensor, Module, Result, Tensor, Variable, matmul};

/// A fully connected layer: `x · kernel + bias`, over the last axis.
///
/// ```
/// use tapeflow::{self as tf, layers::Dense};
///
/// let dense = Dense::new(3, 16)?;
/// assert_eq!(tf::nn::relu(dense.call([[1.0, 2.0, 3.0]])).dims()?, [1, 16]);
/// # Ok::<(), tf::Error>(())
/// ```
#[derive(Debug, Module)]
pub struct Dense {
    kernel: Variable,
    bias: Option<Variable>,
    lora: Option<Adapter>,
}

impl Dense {
    /// A layer from `inputs` features to `units`.
    #[track_caller]
    pub fn new(inputs: usize, units: usize) -> Result<Self> {
        Self::builder(inputs, units).build()
    }

    /// As [`new`](Self::new), with options.
    pub fn builder(inputs: usize, units: usize) -> DenseBuilder {
        DenseBuilder {
            dims: [inputs, units],
            use_bias: true,
            kernel_initializer: Initializer::GlorotUniform,
            bias_initializer: Initializer::Zeros,
            dtype: DType::F32,
        }
    }

    /// Maps `[batch, ..., inputs]` to `[batch, ..., units]`.
    #[track_caller]
    pub fn call(&self, x: impl IntoTensor) -> Tensor {
        let x = like(x, self.kernel.dtype());
        let linear = |x, kernel| Ok(matmul(x, kernel));
        match &self.lora {
            None => affine("Dense", x, &self.kernel, self.bias(), linear),
            Some(lora) => {
                let y = affine("Dense", x.clone(), &self.kernel, self.bias(), linear);
                lora.adapted(y, |a| matmul(widen(x), a))
            }
        }
    }

    /// The weights, `[inputs, units]`.
    pub fn kernel(&self) -> &Variable {
        &self.kernel
    }

    /// The bias, `[units]`.
    pub fn bias(&self) -> Option<&Variable> {
        self.bias.as_ref()
    }
}

impl Layer for Dense {
    fn forward(&self, x: Tensor, _: Mode) -> Tensor {
        self.call(x)
    }
}

lora_for!(Dense, kernel);

/// The options of a [`Dense`] layer.
#[derive(Debug, Clone)]
#[must_use = "call `build` to make the layer"]
pub struct DenseBuilder {
    dims: [usize; 2],
    use_bias: bool,
    kernel_initializer: Initializer,
    bias_initializer: Initializer,
    dtype: DType,
}

impl DenseBuilder {
    setters! {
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
    pub fn build(self) -> Result<Dense> {
        check_sizes("Dense", ["inputs", "units"].into_iter().zip(self.dims))?;
        let kernel = weight("kernel", &self.kernel_initializer, &self.dims, self.dtype)?;
        let bias = if self.use_bias {
            Some(weight("bias", &self.bias_initializer, &self.dims[1..], self.dtype)?)
        } else {
            None
        };
        Ok(Dense { kernel, bias, lora: None })
    }
}
