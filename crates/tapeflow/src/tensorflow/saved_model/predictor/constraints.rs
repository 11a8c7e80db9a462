//! The constraints that Keras puts on weights after each step.

use tapeflow_formats::keras_metadata::Constraint;

use crate::engine::error::bail;
use crate::{Result, Tensor, Variable, clip_by_value, keep_dims, maximum, norm};

/// Keras adds this to a norm before it divides.
const EPSILON: f64 = 1e-7;

/// The value of `weight` once it meets the constraint.
pub(super) fn constrained(weight: &Variable, constraint: &Constraint) -> Result<Tensor> {
    let value = weight.value();
    Ok(match constraint {
        Constraint::NonNegative => maximum(value, 0),
        Constraint::Norm { axes, range: [least, greatest], rate } => {
            let present = norm(&value, axes.clone().map_or(keep_dims(..), keep_dims));
            let wanted =
                clip_by_value(&present, *least, *greatest) * *rate + &present * (1.0 - rate);
            value * (wanted / (present + EPSILON))
        }
        Constraint::Other(name) => bail!(
            Unsupported,
            "the constraint {name:?} on {:?} is Python code, which the file does not hold",
            weight.name()
        ),
    })
}
