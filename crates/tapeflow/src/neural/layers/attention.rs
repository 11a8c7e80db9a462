use super::{axis_len, check_sizes, require_features, setters, weight};
use crate::engine::ops::attention::without_padding;
use crate::engine::ops::cast::{compose_in_full_precision, widen};
use crate::engine::tensor::like;
use crate::neural::initializers::Initializer;
use crate::nn::{Mask, attention};
use crate::{DType, IntoTensor, Module, Result, Tensor, Variable, einsum, expand_dims};

/// Attention with several heads, between projections of its inputs.
///
/// Its variables are Keras's, in Keras's order: for the query, the key and the value a kernel of
/// `[features, heads, depth]` and a bias, and for the output one of `[heads, depth, features]` and
/// a bias.
///
/// ```
/// use tapeflow::{self as tf, layers::MultiHeadAttention, nn::Mask};
///
/// let (layer, x) = (MultiHeadAttention::new(16, 2, 8)?, tf::ones([3, 5, 16], tf::DType::F32));
/// assert_eq!(layer.call(&x, &x, Mask::Causal).dims()?, [3, 5, 16]);
/// # Ok::<(), tf::Error>(())
/// ```
#[derive(Debug, Module)]
pub struct MultiHeadAttention {
    query: Projection,
    key: Projection,
    value: Projection,
    attention_output: Projection,
}

#[derive(Debug, Module)]
struct Projection {
    kernel: Variable,
    bias: Option<Variable>,
}

impl Projection {
    /// Applies the projection. Half precision is computed in `f32`.
    fn call(&self, equation: &str, x: Tensor) -> Tensor {
        let y = einsum(equation, [x, widen(self.kernel.value())]);
        self.bias.iter().fold(y, |y, bias| y + widen(bias.value()))
    }
}

impl MultiHeadAttention {
    /// A layer for inputs and outputs of `features`, whose heads compare `key_dim` features each.
    #[track_caller]
    pub fn new(features: usize, num_heads: usize, key_dim: usize) -> Result<Self> {
        Self::builder(features, num_heads, key_dim).build()
    }

    /// As [`new`](Self::new), with options.
    pub fn builder(features: usize, num_heads: usize, key_dim: usize) -> MultiHeadAttentionBuilder {
        MultiHeadAttentionBuilder {
            features,
            num_heads,
            key_dim,
            value_dim: key_dim,
            value_features: features,
            output_features: features,
            use_bias: true,
            kernel_initializer: Initializer::GlorotUniform,
            dtype: DType::F32,
        }
    }

    /// Has `query`, of shape `[batch, queries, features]`, attend to `value`, of shape
    /// `[batch, keys, features]`. A mask of flags has three axes, and broadcasts to
    /// `[batch, queries, keys]`. A key that it hides from every query, and a query from which it
    /// hides every key, may hold anything.
    #[track_caller]
    pub fn call(&self, query: impl IntoTensor, value: impl IntoTensor, mask: Mask) -> Tensor {
        let value = like(value, self.value.kernel.dtype());
        self.call_with_key(query, &value, &value, mask)
    }

    /// As [`call`](Self::call), where the keys are made from another tensor than the values are.
    #[track_caller]
    pub fn call_with_key(
        &self,
        query: impl IntoTensor,
        value: impl IntoTensor,
        key: impl IntoTensor,
        mut mask: Mask,
    ) -> Tensor {
        let dtype = self.query.kernel.dtype();
        let (query, key, value) = (like(query, dtype), like(key, dtype), like(value, dtype));
        let given = query.dtype();
        compose_in_full_precision(
            "MultiHeadAttention",
            [query, key, value],
            |[query, key, value]| {
                given.same_as(dtype)?;
                let checked = |x: Tensor, projection: &Projection, what| {
                    x.shape()?.of_rank::<3>("sequences of shape [batch, steps, features]")?;
                    require_features(x, axis_len(&projection.kernel, 0), what)
                };
                let inputs = [
                    checked(query, &self.query, "the query")?,
                    checked(key, &self.key, "the key")?,
                    checked(value, &self.value, "the value")?,
                ];
                if let Mask::Keep(flags) | Mask::CausalKeep(flags) = &mask {
                    flags.shape()?.of_rank::<3>("a mask of shape [batch, queries, keys]")?;
                }
                // A kernel's gradient is a product with the inputs, so a NaN in their padding would
                // reach it.
                let [query, key, value] = without_padding(inputs, &mask)?;
                if let Mask::Keep(flags) | Mask::CausalKeep(flags) = &mut mask {
                    *flags = expand_dims(&*flags, 1);
                }
                let heads = |projection: &Projection, x| {
                    crate::transpose(projection.call("btf,fhd->bthd", x), [0, 2, 1, 3])
                };
                let mixed = attention(
                    heads(&self.query, query),
                    heads(&self.key, key),
                    heads(&self.value, value),
                    mask,
                );
                Ok(self.attention_output.call("bhtd,hdf->btf", mixed))
            },
        )
    }
}

/// The options of a [`MultiHeadAttention`] layer.
#[derive(Debug, Clone)]
#[must_use = "call `build` to make the layer"]
pub struct MultiHeadAttentionBuilder {
    features: usize,
    num_heads: usize,
    key_dim: usize,
    value_dim: usize,
    value_features: usize,
    output_features: usize,
    use_bias: bool,
    kernel_initializer: Initializer,
    dtype: DType,
}

impl MultiHeadAttentionBuilder {
    setters! {
        /// The features of each head's values. By default, `key_dim`.
        value_dim: usize;
        /// The features of what is attended to. By default, those of the query.
        value_features: usize;
        /// The features of the result. By default, those of the query.
        output_features: usize;
        /// Whether there are biases, as there are by default.
        use_bias: bool;
        /// By default, Glorot uniform.
        kernel_initializer: Initializer;
        /// By default, `f32`.
        dtype: DType;
    }

    /// Makes the layer.
    #[track_caller]
    pub fn build(self) -> Result<MultiHeadAttention> {
        check_sizes(
            "MultiHeadAttention",
            [
                ("features", self.features),
                ("num_heads", self.num_heads),
                ("key_dim", self.key_dim),
                ("value_dim", self.value_dim),
                ("value_features", self.value_features),
                ("output_features", self.output_features),
            ],
        )?;
        // The fans are those of the matrix that a kernel stands for.
        let projection = |dims: [usize; 3], inputs: usize| -> Result<_> {
            let (taken, given) = dims.split_at(inputs);
            let sides = [taken, given]
                .map(|side| side.iter().fold(1usize, |len, &size| len.saturating_mul(size)));
            let first = match &self.kernel_initializer {
                given @ Initializer::Value(_) => given.sample(dims, self.dtype),
                recipe => crate::engine::graph::initializing(|| {
                    crate::reshape(recipe.sample(sides, self.dtype), dims)
                }),
            };
            let kernel = Variable::builder(first).name("kernel").build()?;
            let bias =
                self.use_bias.then(|| weight("bias", &Initializer::Zeros, given, self.dtype));
            Ok(Projection { kernel, bias: bias.transpose()? })
        };
        Ok(MultiHeadAttention {
            query: projection([self.features, self.num_heads, self.key_dim], 1)?,
            key: projection([self.value_features, self.num_heads, self.key_dim], 1)?,
            value: projection([self.value_features, self.num_heads, self.value_dim], 1)?,
            attention_output: projection(
                [self.num_heads, self.value_dim, self.output_features],
                2,
            )?,
        })
    }
}
