//! Layers, with Keras's weight layouts, names and defaults.
//!
//! A layer makes its variables when it is constructed, so it is told the size of its input. It has
//! no activation: apply one to its result. `new` gives the defaults, and `builder` the options.
//!
//! Layers are not `Clone`, since `vec![layer; 4]` would tie all four. Share one through an `Arc`.

mod attention;
mod conv;
mod dense;
mod dropout;
mod embedding;
mod normalization;
mod recurrent;

pub use attention::{MultiHeadAttention, MultiHeadAttentionBuilder};
pub use conv::{
    Conv1D, Conv1DBuilder, Conv2D, Conv2DBuilder, Conv2DTranspose, Conv2DTransposeBuilder,
    DepthwiseConv2D, DepthwiseConv2DBuilder,
};
pub use dense::{Dense, DenseBuilder};
pub use dropout::Dropout;
pub use embedding::{Embedding, EmbeddingBuilder};
pub use normalization::{BatchNorm, BatchNormBuilder, LayerNorm, LayerNormBuilder};
pub use recurrent::{GRU, GRUBuilder, LSTM, LSTMBuilder, Recurred, RecurrentOptions};

use crate::initializers::Initializer;
use crate::{DType, Result, Tensor, Variable};

#[track_caller]
fn weight(name: &str, initializer: &Initializer, dims: &[usize], dtype: DType) -> Result<Variable> {
    Variable::builder(initializer.sample(dims, dtype)).name(name).build()
}

#[track_caller]
fn add_bias(x: Tensor, bias: Option<&Variable>) -> Tensor {
    match bias {
        Some(bias) => x + bias,
        None => x,
    }
}

/// Defines a builder's setters.
macro_rules! setters {
    ($($(#[$doc:meta])* $field:ident: $type:ty;)*) => {$(
        $(#[$doc])*
        pub fn $field(self, $field: $type) -> Self {
            Self { $field, ..self }
        }
    )*};
}
use setters;
