//! Keras's regularisers and constraints, from their serialised forms.

use serde_json::Value;

use super::config::json::identifier;
use super::config::options::Options;
use crate::engine::error::bail;
use crate::{Axes, Result, Tensor, constraints, regularizers};

pub(super) type OfWeight = Box<dyn Fn(Tensor) -> Tensor + Send + Sync>;

pub(super) fn regularizer(object: &Value) -> Result<Option<OfWeight>> {
    let options = Options::of(object);
    Ok(Some(match identifier(object) {
        _ if object.is_null() => return Ok(None),
        "L1" | "L2" | "L1L2" => {
            Box::new(regularizers::l1_l2(options.or("l1", 0.0)?, options.or("l2", 0.0)?))
        }
        "OrthogonalRegularizer" => {
            let factor = options.get("factor")?;
            match options.choice("mode", &[("rows", true), ("columns", false)])? {
                true => Box::new(regularizers::orthogonal(factor)),
                false => Box::new(regularizers::orthogonal_columns(factor)),
            }
        }
        other => bail!(Unsupported, "the regulariser {other:?} is not supported"),
    }))
}

pub(super) fn constraint(object: &Value) -> Result<Option<OfWeight>> {
    let options = Options::of(object);
    let axes = options.get::<Option<Vec<i64>>>("axis")?.map_or(Axes::from(..), Axes::from);
    Ok(Some(match identifier(object) {
        _ if object.is_null() => return Ok(None),
        "NonNeg" => Box::new(constraints::non_neg()),
        "UnitNorm" => Box::new(constraints::unit_norm(axes)),
        "MaxNorm" => Box::new(constraints::max_norm(options.get("max_value")?, axes)),
        "MinMaxNorm" => Box::new(constraints::min_max_norm(
            options.get("min_value")?,
            options.get("max_value")?,
            options.get("rate")?,
            axes,
        )),
        other => bail!(Unsupported, "the constraint {other:?} is not supported"),
    }))
}
