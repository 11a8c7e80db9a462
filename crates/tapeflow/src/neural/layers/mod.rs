//! Layers, with Keras's weight layouts, names and defaults.
//!
//! A layer makes its variables when it is constructed, so it is told the size of its input. It has
//! no activation: apply one to its result. `new` gives the defaults, and `builder` the options.
//! [`Sequential`] finds the sizes for a list of layers.
//!
//! Layers are not `Clone`, since `vec![layer; 4]` would tie all four. Share one through an `Arc`.

mod activity;
mod attention;
mod checks;
mod conv;
mod dense;
mod dropout;
mod embedding;
mod layer;
mod lora;
mod macros;
mod masking;
mod normalization;
mod penalties;
mod pooling;
mod prelu;
mod recurrent;
mod reshaping;
mod resizing;
mod sequential;
mod weights;

pub use activity::ActivityRegularization;
pub use attention::{KeyValueCache, MultiHeadAttention, MultiHeadAttentionBuilder};
pub use conv::*;
pub use dense::{Dense, DenseBuilder};
pub use dropout::{Dropout, SpatialDropout};
pub use embedding::{Embedding, EmbeddingBuilder};
pub use layer::{Layer, Mode};
#[cfg(feature = "files")]
pub(crate) use lora::ADAPTER_MARK;
pub use lora::{Lora, lora_adapters};
pub use masking::Masking;
pub use normalization::*;
pub use penalties::{add_loss, with_penalties};
pub use pooling::{AveragePooling, GlobalAveragePooling, GlobalMaxPooling, MaxPooling};
pub use prelu::{PReLU, PReLUBuilder};
pub use recurrent::*;
pub use reshaping::{Flatten, Permute, RepeatVector, Reshape};
pub use resizing::{Cropping, UpSampling, ZeroPadding};
pub use sequential::{Sequential, SequentialBuilder, Summary};

#[cfg(feature = "keras")]
pub(crate) use {
    sequential::{DropMask, Map, grouped, snake_case},
    weights::OptionalWeight,
};

use checks::{check_sizes, require_features};
use macros::{forward_is_call, passes_masks_on, setters, weight_setters};
use weights::{WeightOptions, affine, axis_len};
