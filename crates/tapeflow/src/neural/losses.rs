//! Losses, with Keras's names and formulas.
//!
//! Each takes the truth and then the prediction, and gives one value for each example, with the
//! last axis reduced. The truth takes the prediction's dtype, and must have its shape: broadcasting
//! a column against a row would silently give another loss. Where a loss takes probabilities, or
//! labels that stand for them, a value that is not between 0 and 1 is an error.
//!
//! ```
//! use tapeflow::{self as tf, losses};
//!
//! let each = losses::mean_squared_error([[0, 0], [1, 1]], [[1.0f32, 3.0], [1.0, 1.0]]);
//! assert_eq!(tf::reduce_mean(each, ..).scalar::<f32>()?, 2.5);
//! # Ok::<(), tf::Error>(())
//! ```

use self::Domain::{Numbers, Probabilities};
use crate::engine::error::ensure;
use crate::engine::op::compose;
use crate::engine::ops::cast::{cast_if_needed, largest_float};
use crate::engine::ops::reduce::reduce_mean_square;
use crate::engine::ops::require::{require_at_least, require_probabilities, require_shape};
use crate::math::*;
use crate::{DType, ErrorKind, IntoTensor, Result, Tensor, clip_by_value, keep_dims, nn, select};

/// A probability is clipped to stay this far from 0 and from 1.
const EPSILON: f64 = 1e-7;

/// What a classifier gives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scores {
    /// Logits, which keep a gradient however wrong they are.
    Logits,
    /// Probabilities, which are clipped to between 10⁻⁷ and 1 - 10⁻⁷. One that is not between 0 and
    /// 1 is an error.
    Probabilities,
}

/// Losses of which only some count, as where a class is ignored.
#[derive(Debug, Clone)]
pub struct Masked {
    /// The losses, which are 0 where they do not count.
    pub values: Tensor,
    /// Flags of the same shape, true where they count.
    pub mask: Tensor,
}

/// What a loss takes as its truth, or as its prediction.
#[derive(Clone, Copy)]
enum Domain {
    Numbers,
    Probabilities,
}

impl From<Scores> for Domain {
    fn from(scores: Scores) -> Self {
        match scores {
            Scores::Logits => Self::Numbers,
            Scores::Probabilities => Self::Probabilities,
        }
    }
}

const PREDICTED: &str = "predicted probabilities, unlike logits,";

impl Domain {
    /// `x` as `dtype`, if it is in this domain. A NaN passes, and makes the loss NaN.
    fn admit(self, x: Tensor, dtype: DType, what: &'static str) -> Tensor {
        // Rounding can take a sum of probabilities just past 1.
        let slack = if x.dtype().is_half() { 1e-2 } else { 1e-5 };
        let x = cast_if_needed(x, dtype);
        match self {
            Self::Numbers => x,
            Self::Probabilities => require_probabilities(x, slack, what),
        }
    }
}

/// Checks the truth and the prediction, and applies `formula` to them in at least `f32`.
#[track_caller]
fn compare(
    name: &'static str,
    (truth, of_truth): (impl IntoTensor, Domain),
    (prediction, of_prediction): (impl IntoTensor, Domain),
    formula: impl FnOnce(Tensor, Tensor) -> Result<Tensor>,
) -> Tensor {
    compose(name, [prediction.into_tensor(), truth.into_tensor()], |[prediction, truth]| {
        let dtype = prediction.dtype().require(DType::is_floating)?;
        let prediction = require_last_axis(prediction, 1, "the last axis is empty")?;
        let prediction = of_prediction.admit(prediction, dtype.computed_as(), PREDICTED);
        let truth = require_shape(truth, &prediction.dynamic_shape(), "the truth")?;
        let truth = of_truth.admit(truth, dtype.computed_as(), "the labels");
        Ok(cast_if_needed(formula(truth, prediction)?, dtype))
    })
}

fn require_last_axis(x: Tensor, least: i64, complaint: &str) -> Result<Tensor> {
    ensure!(x.rank()? > 0, Shape, "a scalar has no axis to reduce");
    let len = x.dim(-1);
    require_at_least(x, &len, least, ErrorKind::Shape, complaint)
}

/// Fails unless there are two or more classes. A lone class has probability 1 whatever its score,
/// so nothing would be learnt.
fn require_classes(scores: Tensor) -> Result<Tensor> {
    require_last_axis(
        scores,
        2,
        "there must be two classes or more; for one, use `binary_crossentropy`",
    )
}

fn clipped(probabilities: Tensor) -> Tensor {
    clip_by_value(probabilities, EPSILON, 1.0 - EPSILON)
}

/// Half of each error. The whole difference of two large values could overflow.
fn half_errors(y_true: Tensor, y_pred: Tensor) -> Tensor {
    y_pred * 0.5 - y_true * 0.5
}

/// The mean of a loss that follows `curve` for errors up to `knee`. Past that it is linear, with
/// this `slope`.
fn mean_with_straight_tails(
    halves: Tensor,
    knee: f64,
    slope: f64,
    curve: impl FnOnce(Tensor) -> Tensor,
) -> Tensor {
    let within = clip_by_value(&halves, -knee / 2.0, knee / 2.0);
    let beyond = reduce_mean(abs(halves - &within), -1);
    reduce_mean(curve(within * 2), -1) + beyond * (2.0 * slope)
}

macro_rules! losses {
    ($(
        $(#[$doc:meta])*
        $function:ident(
            $truth:ident in $of_truth:expr, $prediction:ident in $of_prediction:expr
            $(, $option:ident: $type:ty)?
        ) $formula:block
    )*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $function(
            $truth: impl IntoTensor,
            $prediction: impl IntoTensor,
            $($option: $type)?
        ) -> Tensor {
            compare(
                stringify!($function),
                ($truth, $of_truth),
                ($prediction, $of_prediction),
                |$truth, $prediction| Ok($formula),
            )
        }
    )*};
}

losses! {
    /// The mean of the squares of the errors.
    mean_squared_error(y_true in Numbers, y_pred in Numbers) {
        reduce_mean_square(y_pred - y_true, -1)
    }

    /// The mean of the absolute errors.
    mean_absolute_error(y_true in Numbers, y_pred in Numbers) {
        reduce_mean(abs(half_errors(y_true, y_pred)), -1) * 2
    }

    /// The mean of the Huber loss: half the square of each error up to `delta`, and linear past
    /// that.
    huber(y_true in Numbers, y_pred in Numbers, delta: f64) {
        ensure!(delta > 0.0, InvalidArgument, "delta must be above 0, not {delta}");
        let delta = delta.min(largest_float(y_pred.dtype()) / 2.0);
        mean_with_straight_tails(half_errors(y_true, y_pred), delta, delta, |error| {
            &error * 0.5 * error
        })
    }

    /// The mean of the logarithm of the hyperbolic cosine of each error.
    log_cosh(y_true in Numbers, y_pred in Numbers) {
        /// Past this, the loss is a straight line to within the rounding of `f64`.
        const KNEE: f64 = 20.0;
        // The product is `cosh(error) - 1`, in a form that does not cancel near 0.
        mean_with_straight_tails(half_errors(y_true, y_pred), KNEE, 1.0, |error| {
            log1p(expm1(&error) * expm1(-error) * -0.5)
        })
    }

    /// The mean of `max(1 - y_true * y_pred, 0)`. If every label is 0 or 1, then 0 stands for -1.
    hinge(y_true in Numbers, y_pred in Numbers) {
        let is_binary = reduce_all(logical_or(equal(&y_true, 0), equal(&y_true, 1)), ..);
        reduce_mean(maximum(1 - select(is_binary, &y_true * 2 - 1, y_true) * y_pred, 0), -1)
    }

    /// The negative of the cosine of the angle between the two.
    cosine_similarity(y_true in Numbers, y_pred in Numbers) {
        -reduce_sum(l2_normalize(y_true, -1) * l2_normalize(y_pred, -1), -1)
    }

    /// The Kullback-Leibler divergence of one distribution from another.
    kl_divergence(y_true in Probabilities, y_pred in Probabilities) {
        let [y_true, y_pred] = [y_true, y_pred].map(|p| clip_by_value(p, EPSILON, 1));
        reduce_sum(log(&y_true / y_pred) * y_true, -1)
    }

    /// The mean cross-entropy of each score against its own label, between 0 and 1.
    binary_crossentropy(y_true in Probabilities, y_pred in scores.into(), scores: Scores) {
        let each = match scores {
            Scores::Logits => nn::sigmoid_cross_entropy_with_logits(y_true, y_pred),
            Scores::Probabilities => {
                let p = clipped(y_pred);
                -(&y_true * log(&p) + (1 - y_true) * log1p(-p))
            }
        };
        reduce_mean(each, -1)
    }

    /// The cross-entropy of the scores of two or more classes against a distribution, which may be
    /// one-hot.
    categorical_crossentropy(y_true in Probabilities, y_pred in scores.into(), scores: Scores) {
        let y_pred = require_classes(y_pred)?;
        match scores {
            Scores::Logits => nn::softmax_cross_entropy_with_logits(y_true, y_pred),
            Scores::Probabilities => {
                let shares = divide_no_nan(&y_pred, reduce_sum(&y_pred, keep_dims(-1)));
                -reduce_sum(y_true * log(clipped(shares)), -1)
            }
        }
    }
}

/// As [`categorical_crossentropy`], where `y_true` holds the number of each class and lacks the
/// last axis.
#[track_caller]
pub fn sparse_categorical_crossentropy(
    y_true: impl IntoTensor,
    y_pred: impl IntoTensor,
    scores: Scores,
) -> Tensor {
    let inputs = [y_pred.into_tensor(), y_true.into_tensor()];
    compose("sparse_categorical_crossentropy", inputs, |[y_pred, y_true]| {
        let dtype = y_pred.dtype().require(DType::is_floating)?;
        let y_pred = require_classes(y_pred)?;
        let y_pred = Domain::from(scores).admit(y_pred, dtype.computed_as(), PREDICTED);
        let logits = match scores {
            Scores::Logits => y_pred,
            Scores::Probabilities => log(clipped(y_pred)),
        };
        Ok(cast_if_needed(nn::sparse_softmax_cross_entropy_with_logits(y_true, logits), dtype))
    })
}
