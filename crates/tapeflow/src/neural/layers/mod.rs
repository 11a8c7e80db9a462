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
mod layer;
mod lora;
mod normalization;
mod penalties;
mod recurrent;
mod sequential;

pub use attention::{KeyValueCache, MultiHeadAttention, MultiHeadAttentionBuilder};
pub use conv::{
    Conv1D, Conv1DBuilder, Conv2D, Conv2DBuilder, Conv2DTranspose, Conv2DTransposeBuilder,
    DepthwiseConv2D, DepthwiseConv2DBuilder,
};
pub use dense::{Dense, DenseBuilder};
pub use dropout::Dropout;
pub use embedding::{Embedding, EmbeddingBuilder};
pub use layer::{Layer, Mode};
pub use lora::{Lora, lora_adapters};
pub use normalization::{BatchNorm, BatchNormBuilder, LayerNorm, LayerNormBuilder};
pub use penalties::{add_loss, with_penalties};
pub use recurrent::{GRU, GRUBuilder, LSTM, LSTMBuilder, Recurred, RecurrentOptions};
pub use sequential::{Sequential, SequentialBuilder, Summary};

use crate::engine::error::ensure;
use crate::engine::op::{compose, try_compose};
use crate::engine::ops::cast::compose_in_full_precision;
use crate::neural::initializers::Initializer;
use crate::{DType, Result, Tensor, TensorSpec, Variable, ensure_shape};

/// Fails unless each of the named sizes of `layer` is above 0.
#[track_caller]
fn check_sizes<'a>(
    layer: &'static str,
    sizes: impl IntoIterator<Item = (&'a str, usize)>,
) -> Result<()> {
    try_compose(layer, [], |[]| {
        sizes.into_iter().try_for_each(|(name, size)| {
            ensure!(size > 0, InvalidArgument, "`{name}` must be above 0");
            Ok(())
        })
    })
}

/// `x`, if its last axis has the size that the layer was made for. Without this check, an op would
/// broadcast a size of 1, and a convolution would treat a multiple as groups.
fn require_features(x: Tensor, features: usize, what: &str) -> Result<Tensor> {
    let (shape, rank) = (x.shape()?, x.rank()?);
    ensure!(rank > 0, Shape, "{what} cannot be a scalar");
    let expected = TensorSpec::of(x.dtype(), shape.with_size(rank - 1, Some(features)));
    expected.check_fit(x.spec()?, what)?;
    Ok(if expected.shape == *shape { x } else { ensure_shape(x, expected.shape) })
}

/// The size of an axis of a layer's weight.
fn axis_len(weight: &Variable, axis: usize) -> usize {
    weight.shape().and_then(|shape| shape.size(axis)).expect("a layer's weights have known shapes")
}

#[track_caller]
fn weight(name: &str, initializer: &Initializer, dims: &[usize], dtype: DType) -> Result<Variable> {
    Variable::builder(initializer.sample(dims, dtype)).name(name).build()
}

/// `linear(x, kernel) + bias`, which in half precision is rounded once.
#[track_caller]
fn affine(
    layer: &'static str,
    x: Tensor,
    kernel: &Variable,
    bias: Option<&Variable>,
    linear: impl FnOnce(Tensor, Tensor) -> Result<Tensor>,
) -> Tensor {
    match bias {
        Some(bias) => {
            let inputs = [x, kernel.value(), bias.value()];
            compose_in_full_precision(layer, inputs, |[x, kernel, bias]| {
                Ok(linear(x, kernel)? + bias)
            })
        }
        None => compose(layer, [x, kernel.value()], |[x, kernel]| linear(x, kernel)),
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
