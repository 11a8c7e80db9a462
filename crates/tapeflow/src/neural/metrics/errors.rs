//! The mean errors of a regression.

use super::Metric;
use super::weights::{mean, sums};
use crate::engine::ops::cast::cast_if_needed;
use crate::neural::labels::{converted, paired};
use crate::neural::losses::percentage_errors;
use crate::{Tensor, abs, square};

macro_rules! mean_errors {
    ($(
        $(#[$doc:meta])*
        $metric:ident $name:literal: |$truth:ident, $error:ident| $each:expr $(, then $last:path)?;
    )*) => {$(
        $(#[$doc])*
        #[doc = concat!("It is named `", $name, "`.")]
        #[derive(Debug, Clone, Default)]
        #[non_exhaustive]
        pub struct $metric;

        impl $metric {
            /// It has no options.
            pub fn new() -> Self {
                Self
            }
        }

        impl Metric for $metric {
            fn name(&self) -> &str {
                $name
            }

            fn sums(&self, y_true: Tensor, y_pred: Tensor, weights: Option<Tensor>) -> Tensor {
                sums(stringify!($metric), (y_true, y_pred, weights), |y_true, y_pred, weights| {
                    let [$truth, y_pred] = paired(converted(y_true, weights.dtype), y_pred)?;
                    let $error = cast_if_needed(y_pred, weights.dtype) - &$truth;
                    weights.total_and_count($each)
                })
            }

            fn result(&self, sums: &[f64]) -> f64 {
                $($last)?(mean(sums))
            }
        }
    )*};
}

mean_errors! {
    /// The mean of the absolute errors.
    MeanAbsoluteError "mean_absolute_error": |truth, error| abs(error);

    /// The mean of the squares of the errors.
    MeanSquaredError "mean_squared_error": |truth, error| square(error);

    /// The root of the mean of the squares of the errors.
    RootMeanSquaredError "root_mean_squared_error": |truth, error| square(error), then f64::sqrt;

    /// The mean of each absolute error as a percentage of its truth, whose size counts as at least
    /// 10⁻⁷.
    MeanAbsolutePercentageError "mean_absolute_percentage_error":
        |truth, error| percentage_errors(truth, error);
}
