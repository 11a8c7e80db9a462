//! Losses, with Keras's names and formulas.
//!
//! Each takes the truth and then the prediction, and gives one value for each example, with the
//! last axis reduced. The truth takes the prediction's dtype, and must have its shape, apart from a
//! last axis of size 1: broadcasting a column against a row would silently give another loss. Where
//! a loss takes probabilities, or labels that stand for them, a value that is not between 0 and 1
//! is an error.
//!
//! ```
//! use tapeflow::{self as tf, losses};
//!
//! let each = losses::mean_squared_error([[0, 0], [1, 1]], [[1.0f32, 3.0], [1.0, 1.0]]);
//! assert_eq!(tf::reduce_mean(each, ..).scalar::<f32>()?, 2.5);
//! # Ok::<(), tf::Error>(())
//! ```

mod crossentropy;
mod ctc;
mod formulas;
mod inputs;
mod masked;

pub use crossentropy::{
    CrossentropyOptions, binary_crossentropy, binary_crossentropy_with, binary_focal_crossentropy,
    categorical_crossentropy, categorical_crossentropy_with, categorical_focal_crossentropy,
    sparse_categorical_crossentropy, sparse_categorical_crossentropy_with,
};
pub use ctc::{CtcOptions, ctc, ctc_with};
pub use formulas::{
    categorical_hinge, cosine_similarity, dice, hinge, huber, kl_divergence, log_cosh,
    mean_absolute_error, mean_absolute_percentage_error, mean_squared_error,
    mean_squared_logarithmic_error, poisson, squared_hinge, tversky,
};
pub use inputs::Scores;
pub use masked::Masked;

pub(crate) use formulas::percentage_errors;
pub(crate) use inputs::EPSILON;
