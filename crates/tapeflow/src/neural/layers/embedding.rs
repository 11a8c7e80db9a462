use super::lora::{Adapter, lora_for};
use super::masking::{losing_mask, narrowed};
use super::weights::sizes_of;
use super::{Layer, Mode, WeightOptions, check_sizes, setters, weight_setters};
use crate::engine::op::try_compose;
use crate::neural::initializers::Initializer;
use crate::{DType, IntoTensor, Module, Result, Tensor, Variable, gather, not_equal};

/// A table of vectors, looked up by index. Its gradient holds only the rows that were read.
#[derive(Debug, Module)]
pub struct Embedding {
    embeddings: Variable,
    lora: Option<Adapter>,
    #[module(skip)]
    pub(crate) mask_zero: bool,
}

impl Embedding {
    /// A table of `count` vectors of length `width`.
    #[track_caller]
    pub fn new(count: usize, width: usize) -> Result<Self> {
        Self::builder(count, width).build()
    }

    /// As [`new`](Self::new), with options.
    pub fn builder(count: usize, width: usize) -> EmbeddingBuilder {
        let small = Initializer::RandomUniform { minval: -0.05, maxval: 0.05 };
        let embeddings = WeightOptions::new(small);
        EmbeddingBuilder { dims: [count, width], embeddings, mask_zero: false, dtype: DType::F32 }
    }

    /// A layer that starts from this `[count, width]` table.
    #[track_caller]
    pub fn from_weights(embeddings: Tensor) -> Result<Self> {
        try_compose("Embedding", [embeddings], |[table]| {
            let [count, width] = sizes_of(&table, "a table of shape [count, width]")?;
            let builder = Self::builder(count, width).dtype(table.dtype());
            builder.embeddings_initializer(Initializer::Value(table)).build()
        })
    }

    /// Replaces each index with its vector. An index out of range is an error.
    #[track_caller]
    pub fn call(&self, indices: impl IntoTensor) -> Tensor {
        let indices = indices.into_tensor();
        let vectors = gather(&self.embeddings, &indices, 0);
        match &self.lora {
            None => vectors,
            Some(lora) => lora.adapted(vectors, |a| gather(a, indices, 0)),
        }
    }

    /// The table, `[count, width]`.
    pub fn embeddings(&self) -> &Variable {
        &self.embeddings
    }
}

lora_for!(Embedding, embeddings);

impl Layer for Embedding {
    #[track_caller]
    fn forward(&self, indices: Tensor, _: Mode) -> Tensor {
        if self.mask_zero { losing_mask(self.embeddings.dtype()) } else { self.call(indices) }
    }

    #[track_caller]
    fn forward_masked(
        &self,
        indices: Tensor,
        mask: Option<Tensor>,
        _: Mode,
    ) -> (Tensor, Option<Tensor>) {
        let mask = if self.mask_zero { Some(narrowed(mask, not_equal(&indices, 0))) } else { mask };
        (self.call(indices), mask)
    }
}

/// The options of an [`Embedding`] layer.
#[derive(Debug, Clone)]
#[must_use = "call `build` to make the layer"]
pub struct EmbeddingBuilder {
    dims: [usize; 2],
    embeddings: WeightOptions,
    mask_zero: bool,
    dtype: DType,
}

impl EmbeddingBuilder {
    setters! {
        /// Whether the index 0 is padding, which [`Layer::forward_masked`] then masks. By default
        /// it is not.
        mask_zero: bool;
        /// By default, `f32`.
        dtype: DType;
    }

    weight_setters! {
        /// By default, uniform between -0.05 and 0.05.
        embeddings: embeddings_initializer, embeddings_regularizer, embeddings_constraint;
    }

    /// Makes the layer.
    #[track_caller]
    pub fn build(self) -> Result<Embedding> {
        check_sizes("Embedding", ["count", "width"].into_iter().zip(self.dims))?;
        let embeddings = self.embeddings.build("embeddings", &self.dims, self.dtype)?;
        Ok(Embedding { embeddings, lora: None, mask_zero: self.mask_zero })
    }
}
