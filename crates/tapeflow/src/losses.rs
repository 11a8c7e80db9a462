//! Losses, with Keras's names and formulas.
//!
//! Each takes the truth and then the prediction, and gives one value for each example, with the
//! last axis reduced. The truth takes the prediction's dtype, and must have its shape: broadcasting
//! a column against a row would silently give another loss.
//!
//! ```
//! use tapeflow::{self as tf, losses};
//!
//! let each = losses::mean_squared_error([[0, 0], [1, 1]], [[1.0f32, 3.0], [1.0, 1.0]]);
//! assert_eq!(tf::reduce_mean(each, ..).scalar::<f32>()?, 2.5);
//! # Ok::<(), tf::Error>(())
//! ```

use std::f64::consts::LN_2;

use crate::math::*;
use crate::op::compose;
use crate::ops::cast::{cast_if_needed, in_full_precision};
use crate::{DType, IntoTensor, Tensor, clip_by_value, keep_dims, nn, select};

/// How far from 0 and 1 a probability is held.
const EPSILON: f64 = 1e-7;

/// What a classifier gives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scores {
    /// Logits, which keep a gradient however wrong they are.
    Logits,
    /// Probabilities, which are held between 10⁻⁷ and 1 less that.
    Probabilities,
}

#[track_caller]
fn compare(
    name: &'static str,
    truth: impl IntoTensor,
    prediction: impl IntoTensor,
    formula: impl FnOnce(Tensor, Tensor) -> Tensor,
) -> Tensor {
    compose(name, [prediction.into_tensor(), truth.into_tensor()], |[prediction, truth]| {
        let dtype = prediction.dtype().require(DType::is_floating)?;
        let [truth, prediction] =
            [truth, prediction].map(|x| cast_if_needed(x, dtype.computed_as()));
        prediction.spec()?.check_fit(truth.spec()?, "the truth")?;
        Ok(cast_if_needed(formula(truth, prediction), dtype))
    })
}

fn clipped(probabilities: Tensor) -> Tensor {
    clip_by_value(probabilities, EPSILON, 1.0 - EPSILON)
}

macro_rules! losses {
    ($(
        $(#[$doc:meta])*
        $function:ident($truth:ident, $prediction:ident $(, $option:ident: $type:ty)?)
        $formula:block
    )*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $function(
            $truth: impl IntoTensor,
            $prediction: impl IntoTensor,
            $($option: $type)?
        ) -> Tensor {
            compare(stringify!($function), $truth, $prediction, |$truth, $prediction| $formula)
        }
    )*};
}

losses! {
    /// The mean of the squares of the errors.
    mean_squared_error(y_true, y_pred) {
        reduce_mean(square(y_pred - y_true), -1)
    }

    /// The mean of the absolute errors.
    mean_absolute_error(y_true, y_pred) {
        reduce_mean(abs(y_pred - y_true), -1)
    }

    /// The mean of half the square of each error up to `delta`, which goes on in a straight line.
    huber(y_true, y_pred, delta: f64) {
        let error = abs(y_pred - y_true);
        reduce_mean(
            select(less_equal(&error, delta), square(&error) / 2, (error - delta / 2.0) * delta),
            -1,
        )
    }

    /// The mean of the logarithm of the hyperbolic cosine of each error.
    log_cosh(y_true, y_pred) {
        let error = y_pred - y_true;
        reduce_mean(softplus(&error * -2) + error - LN_2, -1)
    }

    /// The mean of `max(1 - y_true * y_pred, 0)`. If every label is 0 or 1, then 0 stands for -1.
    hinge(y_true, y_pred) {
        let is_binary = reduce_all(logical_or(equal(&y_true, 0), equal(&y_true, 1)), ..);
        reduce_mean(maximum(1 - select(is_binary, &y_true * 2 - 1, y_true) * y_pred, 0), -1)
    }

    /// The negative of the cosine of the angle between the two.
    cosine_similarity(y_true, y_pred) {
        -reduce_sum(l2_normalize(y_true, -1) * l2_normalize(y_pred, -1), -1)
    }

    /// The divergence of Kullback and Leibler of one distribution from another.
    kl_divergence(y_true, y_pred) {
        let [y_true, y_pred] = [y_true, y_pred].map(|p| clip_by_value(p, EPSILON, 1));
        reduce_sum(log(&y_true / y_pred) * y_true, -1)
    }

    /// The mean cross-entropy of each score against its own label, between 0 and 1.
    binary_crossentropy(y_true, y_pred, scores: Scores) {
        let each = match (scores, clipped(y_pred.clone())) {
            (Scores::Logits, _) => nn::sigmoid_cross_entropy_with_logits(y_true, y_pred),
            (Scores::Probabilities, p) => -(&y_true * log(&p) + (1 - y_true) * log1p(-p)),
        };
        reduce_mean(each, -1)
    }

    /// The cross-entropy of the scores of all classes against a distribution, which may be one-hot.
    categorical_crossentropy(y_true, y_pred, scores: Scores) {
        match scores {
            Scores::Logits => nn::softmax_cross_entropy_with_logits(y_true, y_pred),
            Scores::Probabilities => {
                -reduce_sum(y_true * log(clipped(&y_pred / reduce_sum(&y_pred, keep_dims(-1)))), -1)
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
    compose(
        "sparse_categorical_crossentropy",
        [y_pred.into_tensor(), y_true.into_tensor()],
        |[y_pred, y_true]| {
            let logits = match scores {
                Scores::Logits => y_pred,
                Scores::Probabilities => in_full_precision(y_pred, |p| log(clipped(p))),
            };
            Ok(nn::sparse_softmax_cross_entropy_with_logits(y_true, logits))
        },
    )
}
