//! What a loss function gives a trainer, and how that becomes one number.

use super::step::Step;
use crate::engine::error::ensure;
use crate::engine::ops::cast::{cast_if_needed, widen};
use crate::engine::ops::require::require_shape;
use crate::math::{logical_and, multiply_no_nan, reduce_mean};
use crate::neural::labels::without_unit_axis;
use crate::neural::losses::Masked;
use crate::{DType, Result, Tensor, broadcast_to, expand_dims, select};

/// The losses of a batch. A loss function gives one for each example, or for each step or pixel,
/// as a `Tensor` or as [`Masked`]. For several outputs it names a term for each:
///
/// ```
/// # use tapeflow::{Tensor, train::Losses};
/// # use tapeflow::losses::{Scores, binary_crossentropy, mean_squared_error};
/// fn loss((sold, price): (Tensor, Tensor), (logit, estimate): (Tensor, Tensor)) -> Losses {
///     Losses::default()
///         .term("sold", binary_crossentropy(sold, logit, Scores::Logits), 1.0)
///         .term("price", mean_squared_error(price, estimate), 0.2)
/// }
/// ```
#[derive(Debug, Clone, Default)]
pub struct Losses(Vec<Term>);

#[derive(Debug, Clone)]
struct Term {
    name: Option<String>,
    values: Tensor,
    mask: Option<Tensor>,
    factor: f64,
}

impl From<Tensor> for Losses {
    fn from(values: Tensor) -> Self {
        Self(vec![Term { name: None, values, mask: None, factor: 1.0 }])
    }
}

impl From<Masked> for Losses {
    fn from(Masked { values, mask }: Masked) -> Self {
        Self(vec![Term { name: None, values, mask: Some(mask), factor: 1.0 }])
    }
}

impl Losses {
    /// Adds `factor` times the mean of `losses`. That mean is reported as `NAME_loss`.
    #[must_use]
    pub fn term(mut self, name: &str, losses: impl Into<Self>, factor: f64) -> Self {
        self.0.extend(losses.into().0.into_iter().map(|term| Term {
            name: Some(term.name.map_or(name.to_owned(), |inner| format!("{name}_{inner}"))),
            factor: term.factor * factor,
            ..term
        }));
        self
    }

    /// The sum of the terms' means and of the `penalties`, which `step` is told of. As in Keras,
    /// a mean is over the places that are not masked, whatever their `weights`.
    pub(super) fn total(
        self,
        weights: &[Tensor],
        padding: Option<&Tensor>,
        penalties: Vec<Tensor>,
        step: &mut Step,
    ) -> Result<Tensor> {
        ensure!(!self.0.is_empty(), InvalidArgument, "the loss has no terms");
        let means = self.0.iter().map(|term| term.mean(weights, padding, step));
        let means = means.collect::<Result<Vec<_>>>()?;

        let scaled = self.0.iter().zip(&means).map(|(term, mean)| mean * term.factor);
        let dtype = means[0].dtype();
        let mut total = None;
        for term in scaled.chain(penalties) {
            ensure!(term.rank()? == 0, Shape, "a penalty is a scalar, and not {}", term.spec()?);
            let term = cast_if_needed(term, dtype);
            total = Some(total.map_or(term.clone(), |total| total + term));
        }
        let total = total.expect("there is a term");

        step.record("loss", &total);
        for (term, mean) in self.0.iter().zip(means) {
            term.name.iter().for_each(|name| step.record(&format!("{name}_loss"), &mean));
        }
        Ok(total)
    }
}

impl Term {
    fn mean(&self, weights: &[Tensor], padding: Option<&Tensor>, step: &Step) -> Result<Tensor> {
        self.values.spec()?.dtype.require(DType::is_floating)?;
        let (mut values, mut mask) = (widen(self.values.clone()), self.mask.clone());
        for weights in weights {
            let weights = cast_if_needed(aligned(weights, &values, "the weights")?, values.dtype());
            values = multiply_no_nan(values, weights);
        }
        // One of several outputs may have no steps.
        let has_steps =
            |_: &&Tensor| self.name.is_none() || values.rank().is_ok_and(|rank| rank > 1);
        if let Some(padding) = padding.filter(has_steps) {
            let real = broadcast_to(aligned(padding, &values, "the mask")?, values.dynamic_shape());
            mask = Some(mask.map_or(real.clone(), |own| logical_and(own, real)));
        }
        Ok(match mask {
            Some(mask) => step.masked_mean(select(&mask, values, 0), mask),
            None => reduce_mean(values, ..),
        })
    }
}

/// `factors`, which have the first axes of `losses`, with a size of 1 along the others.
pub(crate) fn aligned(factors: &Tensor, losses: &Tensor, what: &'static str) -> Result<Tensor> {
    let (factors, rank) = (without_unit_axis(factors)?, losses.rank()?);
    let own = factors.rank()?;
    ensure!(
        own <= rank,
        Shape,
        "{what} of shape {} cannot be applied to losses of shape {}; the loss function must not \
         take their mean",
        factors.shape()?,
        losses.shape()?
    );
    let factors = require_shape(factors, &losses.dynamic_shape()[..own], what)?;
    Ok((own..rank).fold(factors, |factors, _| expand_dims(factors, -1)))
}
