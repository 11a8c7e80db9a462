//! The losses that are one short formula each.

use super::inputs::Domain::{Numbers, Probabilities};
use super::inputs::{EPSILON, compare, require_classes};
use crate::engine::error::ensure;
use crate::engine::ops::cast::largest_float;
use crate::engine::ops::reduce::reduce_mean_square;
use crate::math::*;
use crate::{Axes, IntoTensor, Tensor, clip_by_value, select};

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

/// Each absolute error as a percentage of its truth.
pub(crate) fn percentage_errors(y_true: Tensor, errors: Tensor) -> Tensor {
    abs(errors) / maximum(abs(y_true), EPSILON) * 100
}

/// How far each score falls short of a margin of 1. If every label is 0 or 1, then 0 stands for -1.
fn shortfalls(y_true: Tensor, y_pred: Tensor) -> Tensor {
    let is_binary = reduce_all(logical_or(equal(&y_true, 0), equal(&y_true, 1)), ..);
    maximum(1 - select(is_binary, &y_true * 2 - 1, y_true) * y_pred, 0)
}

macro_rules! losses {
    ($(
        $(#[$doc:meta])*
        $function:ident(
            $truth:ident in $of_truth:expr, $prediction:ident in $of_prediction:expr
            $(, $option:ident: $type:ty)*
        ) $formula:block
    )*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $function(
            $truth: impl IntoTensor,
            $prediction: impl IntoTensor,
            $($option: $type),*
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

    /// The mean of each absolute error as a percentage of its truth, whose size counts as at least
    /// 10⁻⁷.
    mean_absolute_percentage_error(y_true in Numbers, y_pred in Numbers) {
        reduce_mean(percentage_errors(y_true.clone(), y_pred - y_true), -1)
    }

    /// The mean squared error of `log(1 + x)`, where `x` counts as at least 10⁻⁷.
    mean_squared_logarithmic_error(y_true in Numbers, y_pred in Numbers) {
        let [y_true, y_pred] = [y_true, y_pred].map(|x| log1p(maximum(x, EPSILON)));
        reduce_mean_square(y_pred - y_true, -1)
    }

    /// The mean of `y_pred - y_true * log(y_pred)`, for counts and their predicted rates. A
    /// negative rate gives NaN.
    poisson(y_true in Numbers, y_pred in Numbers) {
        reduce_mean(&y_pred - y_true * log(&y_pred + EPSILON), -1)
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
        reduce_mean(shortfalls(y_true, y_pred), -1)
    }

    /// As [`hinge`], with each term squared.
    squared_hinge(y_true in Numbers, y_pred in Numbers) {
        reduce_mean_square(shortfalls(y_true, y_pred), -1)
    }

    /// How far the score of the one-hot class falls short of beating 0 and all others by 1.
    categorical_hinge(y_true in Probabilities, y_pred in Numbers) {
        let y_pred = require_classes(y_pred)?;
        let rival = reduce_max((1 - &y_true) * &y_pred, -1);
        maximum(rival - reduce_sum(y_true * y_pred, -1) + 1, 0)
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

    /// One less the Dice coefficient of two masks, over `axes`. With `..` that is one number for
    /// the batch, as by default in Keras, and with `[1, 2, 3]` one for each image.
    dice(y_true in Probabilities, y_pred in Probabilities, axes: impl Into<Axes>) {
        let axes = axes.into();
        let shared = reduce_sum(&y_true * &y_pred, axes.clone());
        1 - shared * 2 / (reduce_sum(y_true + y_pred, axes) + EPSILON)
    }

    /// As [`dice`], where false positives weigh `alpha` and false negatives `beta`, in place of a
    /// half each.
    tversky(
        y_true in Probabilities, y_pred in Probabilities,
        alpha: f64, beta: f64, axes: impl Into<Axes>
    ) {
        ensure!(
            alpha >= 0.0 && beta >= 0.0,
            InvalidArgument,
            "alpha and beta must be 0 or more, not {alpha} and {beta}"
        );
        let (axes, shared) = (axes.into(), &y_true * &y_pred);
        let wrong = (y_pred - &shared) * alpha + (y_true - &shared) * beta;
        let [shared, wrong] = [shared, wrong].map(|x| reduce_sum(x, axes.clone()));
        1 - &shared / (&shared + wrong + EPSILON)
    }
}
