//! The common layers, with their defaults, as methods of the builder.

use super::builder::SequentialBuilder;
use crate::Shape;
use crate::neural::layers::{AveragePooling, GlobalAveragePooling, GlobalMaxPooling, MaxPooling};
use crate::neural::layers::{BatchNorm, Conv1D, Conv2D, Dense, Dropout, Embedding, Flatten};
use crate::neural::layers::{GRU, LSTM, LayerNorm, Reshape};

/// Defines methods that add a layer whose builder takes the size of its input and then `$argument`s.
macro_rules! with_weights {
    ($($(#[$doc:meta])* $method:ident($($argument:ident: $type:ty),*) -> $layer:ident;)*) => {$(
        #[doc = concat!("Adds a [`", stringify!($layer), "`] layer.")]
        $(#[$doc])*
        #[track_caller]
        pub fn $method(self, $($argument: $type),*) -> Self {
            self.sized(|inputs, dtype| $layer::builder(inputs, $($argument),*).dtype(dtype).build())
        }
    )*};
}

impl SequentialBuilder {
    with_weights! {
        dense(units: usize) -> Dense;
        /// It has no padding.
        conv1d(filters: usize, kernel_size: [usize; 1]) -> Conv1D;
        /// It has no padding.
        conv2d(filters: usize, kernel_size: [usize; 2]) -> Conv2D;
        batch_norm() -> BatchNorm;
        layer_norm() -> LayerNorm;
        /// It gives the output of the last step.
        lstm(units: usize) -> LSTM;
        /// It gives the output of the last step.
        gru(units: usize) -> GRU;
    }

    /// Adds an [`Embedding`] of `count` vectors of length `width`, in `f32`.
    #[track_caller]
    pub fn embedding(self, count: usize, width: usize) -> Self {
        self.made_for(|_| Embedding::new(count, width))
    }

    /// Adds a [`Dropout`] layer.
    #[track_caller]
    pub fn dropout(self, rate: f64) -> Self {
        self.made_for(|_| Dropout::new(rate))
    }

    /// Adds a [`MaxPooling`] layer, over as many axes as `pool_size` has.
    #[track_caller]
    pub fn max_pooling<const N: usize>(self, pool_size: [usize; N]) -> Self {
        self.layer(MaxPooling::new(pool_size))
    }

    /// Adds an [`AveragePooling`] layer, over as many axes as `pool_size` has.
    #[track_caller]
    pub fn average_pooling<const N: usize>(self, pool_size: [usize; N]) -> Self {
        self.layer(AveragePooling::new(pool_size))
    }

    /// Adds a [`GlobalMaxPooling`] layer.
    #[track_caller]
    pub fn global_max_pooling(self) -> Self {
        self.layer(GlobalMaxPooling::new())
    }

    /// Adds a [`GlobalAveragePooling`] layer.
    #[track_caller]
    pub fn global_average_pooling(self) -> Self {
        self.layer(GlobalAveragePooling::new())
    }

    /// Adds a [`Flatten`] layer.
    #[track_caller]
    pub fn flatten(self) -> Self {
        self.layer(Flatten)
    }

    /// Adds a [`Reshape`] layer.
    #[track_caller]
    pub fn reshape(self, target: impl Into<Shape>) -> Self {
        self.layer(Reshape::new(target))
    }
}
