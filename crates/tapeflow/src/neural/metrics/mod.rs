//! Metrics, with Keras's names and formulas.
//!
//! A [`Metric`] has no state. It turns a batch into sums, and the sums of all batches into a
//! number. A trainer adds them up, and so does an [`Accumulator`] in a loop that is written by hand.

mod accumulator;
mod accuracy;
mod auc;
mod classes;
mod counts;
mod errors;
mod iou;
mod mean;
mod metric;
mod precision;
mod r2;
mod weights;

pub use accumulator::Accumulator;
pub use accuracy::{Accuracy, TopKCategoricalAccuracy};
pub use auc::{Auc, Curve};
pub use errors::{
    MeanAbsoluteError, MeanAbsolutePercentageError, MeanSquaredError, RootMeanSquaredError,
};
pub use iou::MeanIoU;
pub use mean::Mean;
pub use metric::{Metric, Named};
pub use precision::{Average, F1Score, Precision, Recall};
pub use r2::R2Score;
