use super::lora::{Adapter, lora_for};
use super::{check_sizes, setters, weight};
use crate::neural::initializers::Initializer;
use crate::{DType, IntoTensor, Module, Result, Tensor, Variable, gather};

/// A table of vectors, looked up by index. Its gradient holds only the rows that were read.
#[derive(Debug, Module)]
pub struct Embedding {
    embeddings: Variable,
    lora: Option<Adapter>,
}

impl Embedding {
    /// A table of `count` vectors of length `width`.
    #[track_caller]
    pub fn new(count: usize, width: usize) -> Result<Self> {
        Self::builder(count, width).build()
    }

    /// As [`new`](Self::new), with options.
    pub fn builder(count: usize, width: usize) -> EmbeddingBuilder {
        let embeddings_initializer = Initializer::RandomUniform { minval: -0.05, maxval: 0.05 };
        EmbeddingBuilder { dims: [count, width], embeddings_initializer, dtype: DType::F32 }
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

/// The options of an [`Embedding`] layer.
#[derive(Debug, Clone)]
#[must_use = "call `build` to make the layer"]
pub struct EmbeddingBuilder {
    dims: [usize; 2],
    embeddings_initializer: Initializer,
    dtype: DType,
}

impl EmbeddingBuilder {
    setters! {
        /// By default, uniform between -0.05 and 0.05.
        embeddings_initializer: Initializer;
        /// By default, `f32`.
        dtype: DType;
    }

    /// Makes the layer.
    #[track_caller]
    pub fn build(self) -> Result<Embedding> {
        check_sizes("Embedding", ["count", "width"].into_iter().zip(self.dims))?;
        Ok(Embedding {
            embeddings: weight("embeddings", &self.embeddings_initializer, &self.dims, self.dtype)?,
            lora: None,
        })
    }
}
