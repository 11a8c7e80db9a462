//! The constraints that Keras puts on weights after each step.

use tapeflow_formats::keras_metadata::Constraint;

use crate::engine::error::bail;
use crate::neural::constraints::{min_max_norm, non_neg};
use crate::{Axes, Result, Tensor, Variable};

/// The value of `weight` once it meets the constraint.
pub(super) fn constrained(weight: &Variable, constraint: &Constraint) -> Result<Tensor> {
    let value = weight.value();
    Ok(match constraint {
        Constraint::NonNegative => non_neg()(value),
        Constraint::Norm { axes, range: [least, greatest], rate } => {
            let axes = axes.clone().map_or(Axes::from(..), Axes::from);
            min_max_norm(*least, *greatest, *rate, axes)(value)
        }
        Constraint::Other(name) => bail!(
            Unsupported,
            "the constraint {name:?} on {:?} is Python code, which the file does not hold",
            weight.name()
        ),
    })
}
