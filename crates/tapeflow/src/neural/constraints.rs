//! Limits on weights, with Keras's formulas, which an optimizer enforces after each step. Give one
//! to a layer's builder, or to a [variable's](crate::VariableBuilder::constraint). Any function that
//! keeps a tensor's shape will do.
//!
//! Norms are taken over `axes`. For the weights of each output, those are `0` in a dense layer, and
//! `[0, 1, 2]` in a convolution over images.

use crate::engine::error::ensure;
use crate::engine::ops::cast::compose_in_full_precision;
use crate::{Axes, Tensor, clip_by_value, keep_dims, maximum, norm};

/// Keeps a norm of 0 from dividing.
const EPSILON: f64 = 1e-7;

/// Scales down the parts whose norm is above `max`.
pub fn max_norm(
    max: f64,
    axes: impl Into<Axes>,
) -> impl Fn(Tensor) -> Tensor + Clone + Send + Sync {
    min_max_norm(0.0, max, 1.0, axes.into())
}

/// Scales each part to a norm of 1.
pub fn unit_norm(axes: impl Into<Axes>) -> impl Fn(Tensor) -> Tensor + Clone + Send + Sync {
    min_max_norm(1.0, 1.0, 1.0, axes.into())
}

/// Moves each part's norm the share `rate` of the way into the range from `min` to `max`.
pub fn min_max_norm(
    min: f64,
    max: f64,
    rate: f64,
    axes: impl Into<Axes>,
) -> impl Fn(Tensor) -> Tensor + Clone + Send + Sync {
    let axes = keep_dims(axes);
    move |w| {
        compose_in_full_precision("NormConstraint", [w], |[w]| {
            ensure!(0.0 <= min && min <= max, InvalidArgument, "no norm is from {min} to {max}");
            let is_share = (0.0..=1.0).contains(&rate);
            ensure!(is_share, InvalidArgument, "the rate {rate} is not between 0 and 1");
            let norms = norm(&w, axes.clone());
            let wanted = clip_by_value(&norms, min, max) * rate + &norms * (1.0 - rate);
            Ok(w * (wanted / (norms + EPSILON)))
        })
    }
}

/// Sets negative weights to 0.
pub fn non_neg() -> impl Fn(Tensor) -> Tensor + Clone + Send + Sync {
    |w| maximum(w, 0)
}
