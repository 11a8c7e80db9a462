//! Recurrent layers, over sequences of shape `[batch, steps, features]`.

mod bidirectional;
mod cells;
mod layers;
mod projection;
mod sequences;
mod settings;

pub use bidirectional::{Bidirectional, MergeMode};
pub use layers::{GRU, GRUBuilder, LSTM, LSTMBuilder, SimpleRNN, SimpleRNNBuilder};
pub use sequences::{Recurred, Recurrent, RecurrentOptions};

#[cfg(feature = "keras")]
pub(crate) use {sequences::Sequences, settings::Settings as RecurrentSettings};
