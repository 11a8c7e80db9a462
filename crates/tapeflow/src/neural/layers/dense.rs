use super::lora::{Adapter, lora_for};
use super::weights::sizes_of;
use super::{Layer, WeightOptions, affine, check_sizes};
use super::{forward_is_call, passes_masks_on, setters, weight_setters};
use crate::engine::op::try_compose;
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
            kernel: WeightOptions::new(Initializer::GlorotUniform),
            bias: WeightOptions::new(Initializer::Zeros),
            dtype: DType::F32,
        }
    }

    /// A layer that starts from this `[inputs, units]` kernel, and from a bias or `None`.
    #[track_caller]
    pub fn from_weights(kernel: Tensor, bias: impl Into<Option<Tensor>>) -> Result<Self> {
        try_compose("Dense", [kernel], |[kernel]| {
            let [inputs, units] = sizes_of(&kernel, "a kernel of shape [inputs, units]")?;
            let builder = Self::builder(inputs, units).dtype(kernel.dtype());
            let builder = match bias.into() {
                Some(bias) => builder.bias_initializer(Initializer::Value(bias)),
                None => builder.use_bias(false),
            };
            builder.kernel_initializer(Initializer::Value(kernel)).build()
        })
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
    forward_is_call!();
    passes_masks_on!();
}

lora_for!(Dense, kernel);

/// The options of a [`Dense`] layer.
#[derive(Debug, Clone)]
#[must_use = "call `build` to make the layer"]
pub struct DenseBuilder {
    dims: [usize; 2],
    use_bias: bool,
    kernel: WeightOptions,
    bias: WeightOptions,
    dtype: DType,
}

impl DenseBuilder {
    setters! {
        /// Whether there is a bias, as there is by default.
        use_bias: bool;
        /// By default, `f32`.
        dtype: DType;
    }

    weight_setters! {
        /// By default, Glorot uniform.
        kernel: kernel_initializer, kernel_regularizer, kernel_constraint;
        /// By default, zeros.
        bias: bias_initializer, bias_regularizer, bias_constraint;
    }

    /// Makes the layer.
    #[track_caller]
    pub fn build(self) -> Result<Dense> {
        check_sizes("Dense", ["inputs", "units"].into_iter().zip(self.dims))?;
        let kernel = self.kernel.build("kernel", &self.dims, self.dtype)?;
        let bias = self.bias.build_if(self.use_bias, "bias", &self.dims[1..], self.dtype)?;
        Ok(Dense { kernel, bias, lora: None })
    }
}
