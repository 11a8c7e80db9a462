use super::cache::KeyValueCache;
use super::heads::{check_shared_heads, in_groups, require_step_mask};
use super::projection::Projection;
use crate::engine::error::ensure;
use crate::engine::op::try_compose;
use crate::engine::ops::attention::{Visibility, check_rotary, composed, fused, without_padding};
use crate::engine::ops::cast::compose_in_full_precision;
use crate::engine::tensor::like;
use crate::neural::initializers::Initializer;
use crate::neural::layers::{Dropout, Layer, Lora, Mode};
use crate::neural::layers::{WeightOptions, axis_len, check_sizes, require_features};
use crate::neural::layers::{setters, weight_setters};
use crate::nn::{Mask, rotary_embedding};
use crate::{DType, Dim, IntoTensor, Module, NewAxis, Result, Tensor, s};
use crate::{expand_dims, select, transpose};

const NAME: &str = "MultiHeadAttention";

/// Attention with several heads, between projections of its inputs.
///
/// Its variables are Keras's, in Keras's order: for the query, the key and the value a kernel of
/// `[features, heads, depth]` and a bias, and for the output one of `[heads, depth, features]` and
/// a bias.
///
/// As a [`Layer`], it has one sequence attend to itself, or the first of a pair to the second.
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
    dropout: Option<Dropout>,
    causal: bool,
    rotary_base: Option<f64>,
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
            num_key_value_heads: num_heads,
            value_features: features,
            output_features: features,
            causal: false,
            dropout: 0.0,
            rotary_base: None,
            use_bias: true,
            kernel: WeightOptions::new(Initializer::GlorotUniform),
            bias: WeightOptions::new(Initializer::Zeros),
            dtype: DType::F32,
        }
    }

    /// Has `query`, of shape `[batch, queries, features]`, attend to `value`, of shape
    /// `[batch, keys, features]`, as in inference. A mask of flags has three axes, and broadcasts
    /// to `[batch, queries, keys]`. A key that it hides from every query, and a query from which it
    /// hides every key, may hold anything.
    #[track_caller]
    pub fn call(&self, query: impl IntoTensor, value: impl IntoTensor, mask: Mask) -> Tensor {
        let value = like(value, self.dtype());
        self.call_with_key(query, &value, &value, mask)
    }

    /// As [`call`](Self::call), where the keys are made from another tensor than the values are.
    #[track_caller]
    pub fn call_with_key(
        &self,
        query: impl IntoTensor,
        value: impl IntoTensor,
        key: impl IntoTensor,
        mask: Mask,
    ) -> Tensor {
        self.call_with_mode(query, value, key, mask, Mode::Inference)
    }

    /// As [`call_with_key`](Self::call_with_key), with dropout if `mode` is training.
    #[track_caller]
    pub fn call_with_mode(
        &self,
        query: impl IntoTensor,
        value: impl IntoTensor,
        key: impl IntoTensor,
        mask: Mask,
        mode: Mode,
    ) -> Tensor {
        let dtype = self.dtype();
        let inputs = [like(query, dtype), like(key, dtype), like(value, dtype)];
        self.around(inputs, |inputs| self.attend(inputs, mask, mode))
    }

    /// An empty cache for [`call_cached`](Self::call_cached), with room for `batch` sequences of
    /// `capacity` steps.
    #[track_caller]
    pub fn new_cache(&self, batch: usize, capacity: usize) -> Result<KeyValueCache> {
        let [key_dim, value_dim] = [&self.key, &self.value].map(|own| axis_len(&own.kernel, 2));
        let dims = [batch, self.shared_heads(), capacity, key_dim];
        KeyValueCache::with_value_dim(dims, value_dim, self.dtype())
    }

    /// Causal self-attention for `x`, of shape `[batch, steps, features]`, which continues the
    /// steps in `cache` and is added to them. A `mask` of shape `[batch, steps]` is false at
    /// padding. See [`KeyValueCache::attend`].
    #[track_caller]
    pub fn call_cached(
        &self,
        x: impl IntoTensor,
        cache: &KeyValueCache,
        mask: Option<Tensor>,
    ) -> Tensor {
        self.around(thrice(like(x, self.dtype())), |inputs| {
            let advice =
                "a cache serves only causal attention; build the layer with `causal(true)`";
            ensure!(self.causal, InvalidArgument, "{advice}");
            let start = Dim::from(cache.position());
            let [query, key, value] = self.heads(&inputs, start.clone(), start);
            Ok(cache.attend(query, key, value, mask))
        })
    }

    fn dtype(&self) -> DType {
        self.query.kernel.dtype()
    }

    fn shared_heads(&self) -> usize {
        axis_len(&self.key.kernel, 1)
    }

    /// Checks the query, the key and the value, and projects the heads that `attend` makes of them.
    #[track_caller]
    fn around(
        &self,
        inputs: [Tensor; 3],
        attend: impl FnOnce([Tensor; 3]) -> Result<Tensor>,
    ) -> Tensor {
        let given = inputs[0].dtype();
        compose_in_full_precision(NAME, inputs, |[query, key, value]| {
            given.same_as(self.dtype())?;
            let checked = |x: Tensor, projection: &Projection, what| {
                x.shape()?.of_rank::<3>("sequences of shape [batch, steps, features]")?;
                require_features(x, axis_len(&projection.kernel, 0), what)
            };
            let mixed = attend([
                checked(query, &self.query, "the query")?,
                checked(key, &self.key, "the key")?,
                checked(value, &self.value, "the value")?,
            ])?;
            Ok(self.attention_output.call("bhtd,hdf->btf", &mixed))
        })
    }

    /// The queries, keys and values of each head, as `[batch, heads, steps, depth]`, given the
    /// positions of the first query and the first key.
    fn heads(&self, inputs: &[Tensor; 3], first_query: Dim, first_key: Dim) -> [Tensor; 3] {
        let project = |projection: &Projection, x| {
            transpose(projection.call("btf,fhd->bthd", x), [0, 2, 1, 3])
        };
        let turn = |x: Tensor, offset: Dim| match self.rotary_base {
            Some(base) => rotary_embedding(x, offset, base),
            None => x,
        };
        [
            turn(project(&self.query, &inputs[0]), first_query),
            turn(project(&self.key, &inputs[1]), first_key),
            project(&self.value, &inputs[2]),
        ]
    }

    /// The result of each head.
    fn attend(&self, inputs: [Tensor; 3], mask: Mask, mode: Mode) -> Result<Tensor> {
        if let Mask::Keep(flags) | Mask::CausalKeep(flags) | Mask::CausalAtEndKeep(flags) = &mask {
            flags.shape()?.of_rank::<3>("a mask of shape [batch, queries, keys]")?;
        }
        let mut visible = Visibility::of(mask, &inputs)?;
        let first_query = visible.offset.clone().unwrap_or(0.into());
        if self.causal {
            visible.offset = Some(first_query.clone());
        }
        // A kernel's gradient is a product with the inputs, so a NaN in their padding would reach
        // it.
        let heads = self.heads(&without_padding(inputs, &visible)?, first_query, 0.into());
        visible.flags = visible.flags.map(|flags| expand_dims(flags, 1));
        in_groups(heads, self.shared_heads(), visible, |heads, visible| {
            match self.dropout.as_ref().filter(|_| mode == Mode::Training) {
                Some(dropout) => composed(&heads, &visible, |weights| dropout.call(weights, true)),
                None => Ok(fused(heads, visible)),
            }
        })
    }
}

/// The inputs of self-attention.
fn thrice(x: Tensor) -> [Tensor; 3] {
    [x.clone(), x.clone(), x]
}

/// Self-attention. A padded step is hidden from the others, and sees none itself.
impl Layer for MultiHeadAttention {
    #[track_caller]
    fn forward(&self, x: Tensor, mode: Mode) -> Tensor {
        self.call_with_mode(&x, &x, &x, Mask::None, mode)
    }

    #[track_caller]
    fn forward_masked(
        &self,
        x: Tensor,
        mask: Option<Tensor>,
        mode: Mode,
    ) -> (Tensor, Option<Tensor>) {
        let Some(mask) = mask else { return (self.forward(x, mode), None) };
        // The queries are masked apart from the keys, since both at once take a flag for each pair.
        let y = self.around(thrice(x), |[query, key, value]| {
            let is_real = require_step_mask(mask.clone(), query.dim(0), query.dim(1))?;
            let query = select(expand_dims(&is_real, 2), query, 0);
            let mixed =
                self.attend([query, key, value], Mask::Keep(expand_dims(&is_real, 1)), mode)?;
            Ok(select(is_real.slice(s![.., NewAxis, .., NewAxis]), mixed, 0))
        });
        (y, Some(mask))
    }
}

/// Cross-attention, of a query to a value. One mask cannot describe both, so give padded sequences
/// to [`call_with_mode`](MultiHeadAttention::call_with_mode).
impl Layer<(Tensor, Tensor)> for MultiHeadAttention {
    #[track_caller]
    fn forward(&self, (query, value): (Tensor, Tensor), mode: Mode) -> Tensor {
        self.call_with_mode(query, &value, &value, Mask::None, mode)
    }
}

/// Each of the four projections gets an adapter.
impl Lora for MultiHeadAttention {
    fn enable_lora(&mut self, rank: usize, alpha: f64) -> Result<()> {
        let all = [&mut self.query, &mut self.key, &mut self.value, &mut self.attention_output];
        all.into_iter().try_for_each(|projection| projection.enable_lora(rank, alpha))
    }

    fn merge_lora(&mut self) -> Result<()> {
        let all = [&mut self.query, &mut self.key, &mut self.value, &mut self.attention_output];
        all.into_iter().try_for_each(Lora::merge_lora)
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
    num_key_value_heads: usize,
    value_features: usize,
    output_features: usize,
    causal: bool,
    dropout: f64,
    rotary_base: Option<f64>,
    use_bias: bool,
    kernel: WeightOptions,
    bias: WeightOptions,
    dtype: DType,
}

impl MultiHeadAttentionBuilder {
    setters! {
        /// The features of each head's values. By default, `key_dim`.
        value_dim: usize;
        /// The heads of the keys and values, each of which serves an equal share of the queries'
        /// heads, as in Keras's `GroupQueryAttention`. By default, `num_heads`.
        num_key_value_heads: usize;
        /// The features of what is attended to. By default, those of the query.
        value_features: usize;
        /// The features of the result. By default, those of the query.
        output_features: usize;
        /// Whether a query never sees a later key, whatever the mask of a call. By default, false.
        causal: bool;
        /// The share of the attention weights that is dropped in training. By default, 0. Dropping
        /// any needs all the weights at once, so memory then grows with the square of the length.
        dropout: f64;
        /// Whether there are biases, as there are by default.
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

    /// Gives the queries and the keys [rotary positions](crate::nn::rotary_embedding) with this
    /// `base`. By default they have no positions.
    pub fn rotary(self, base: f64) -> Self {
        Self { rotary_base: Some(base), ..self }
    }

    /// Makes the layer.
    #[track_caller]
    pub fn build(self) -> Result<MultiHeadAttention> {
        check_sizes(
            NAME,
            [
                ("features", self.features),
                ("num_heads", self.num_heads),
                ("key_dim", self.key_dim),
                ("value_dim", self.value_dim),
                ("num_key_value_heads", self.num_key_value_heads),
                ("value_features", self.value_features),
                ("output_features", self.output_features),
            ],
        )?;
        try_compose(NAME, [], |[]| {
            check_shared_heads(self.num_heads, self.num_key_value_heads)?;
            self.rotary_base.map_or(Ok(()), |base| check_rotary(self.key_dim, base))
        })?;
        // The fans are those of the matrix that a kernel stands for.
        let projection = |dims: [usize; 3], inputs: usize| -> Result<_> {
            let (taken, given) = dims.split_at(inputs);
            let sides = [taken, given]
                .map(|side| side.iter().fold(1usize, |len, &size| len.saturating_mul(size)));
            let first = match &self.kernel.initializer {
                given @ Initializer::Value(_) => given.sample(dims, self.dtype),
                recipe => crate::engine::graph::initializing(|| {
                    crate::reshape(recipe.sample(sides, self.dtype), dims)
                }),
            };
            let kernel = self.kernel.holding("kernel", first)?;
            let bias = self.bias.build_if(self.use_bias, "bias", given, self.dtype);
            bias.map(|bias| Projection::new(kernel, bias))
        };
        Ok(MultiHeadAttention {
            query: projection([self.features, self.num_heads, self.key_dim], 1)?,
            key: projection([self.value_features, self.num_key_value_heads, self.key_dim], 1)?,
            value: projection([self.value_features, self.num_key_value_heads, self.value_dim], 1)?,
            attention_output: projection(
                [self.num_heads, self.value_dim, self.output_features],
                2,
            )?,
            dropout: (self.dropout != 0.0).then(|| Dropout::new(self.dropout)).transpose()?,
            causal: self.causal,
            rotary_base: self.rotary_base,
        })
    }
}
