//! The area under a classifier's curve.

use super::Metric;
use super::classes::{Rows, probabilities};
use super::weights::{ratio, sums};
use crate::engine::error::ensure;
use crate::engine::ops::cast::cast_if_needed;
use crate::math::ceil;
use crate::{DType, Tensor, cast, clip_by_value, select, sigmoid};

/// The curve that [`Auc`] measures.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Curve {
    /// The receiver operating characteristic: recall against the rate of false positives.
    #[default]
    Roc,
    /// Precision against recall.
    PrecisionRecall,
}

/// The area under the curve that evenly spaced thresholds trace, named `auc`.
///
/// It takes the labels that [`Precision`](super::Precision) does, and pools the scores of all
/// classes. It is close to the exact area if the probabilities are spread over many thresholds.
#[derive(Debug, Clone)]
pub struct Auc {
    curve: Curve,
    thresholds: usize,
    from_logits: bool,
}

impl Default for Auc {
    fn default() -> Self {
        Self { curve: Curve::Roc, thresholds: 200, from_logits: false }
    }
}

impl Auc {
    /// For the ROC curve of probabilities, with 200 thresholds.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the curve.
    pub fn curve(self, curve: Curve) -> Self {
        Self { curve, ..self }
    }

    /// Sets how many thresholds there are, with those at 0 and 1.
    pub fn num_thresholds(self, thresholds: usize) -> Self {
        Self { thresholds, ..self }
    }

    /// Sets whether the scores are logits, each of which then goes through a sigmoid.
    pub fn from_logits(self, from_logits: bool) -> Self {
        Self { from_logits, ..self }
    }
}

impl Metric for Auc {
    fn name(&self) -> &str {
        "auc"
    }

    /// The weights of the negatives and the positives between each two thresholds.
    fn sums(&self, y_true: Tensor, y_pred: Tensor, weights: Option<Tensor>) -> Tensor {
        sums("Auc", (y_true, y_pred, weights), |y_true, y_pred, weights| {
            ensure!(
                (2..=1 << 24).contains(&self.thresholds),
                InvalidArgument,
                "num_thresholds must be between 2 and 2²⁴, not {}",
                self.thresholds
            );
            let (rows, gaps) = (Rows::new(y_true, y_pred)?, self.thresholds - 1);
            let is_positive = rows.flags(&weights)?;
            let chances = match self.from_logits {
                true => sigmoid(cast_if_needed(rows.scores, weights.dtype)),
                false => probabilities(rows.scores, &weights, "without `from_logits`, the scores")?,
            };
            let gap = clip_by_value(cast(ceil(chances * gaps), DType::I32) - 1, 0, gaps - 1) * 2;
            weights.histogram(select(is_positive, &gap + 1, &gap), 2 * gaps)
        })
    }

    fn result(&self, sums: &[f64]) -> f64 {
        // The threshold falls, and each gap adds a piece to the curve.
        let (mut negatives, mut positives, mut area) = (0.0, 0.0, 0.0);
        for &[new_negatives, new_positives] in sums.as_chunks().0.iter().rev() {
            area += match self.curve {
                Curve::Roc => new_negatives * (positives + new_positives / 2.0),
                Curve::PrecisionRecall => {
                    let new = new_negatives + new_positives;
                    new_positives
                        * mean_precision(positives, negatives + positives, new_positives, new)
                }
            };
            negatives += new_negatives;
            positives += new_positives;
        }
        match self.curve {
            Curve::Roc => ratio(area, negatives * positives),
            Curve::PrecisionRecall => ratio(area, positives),
        }
    }
}

/// The mean of `hits / predictions` while both grow evenly by their new amounts. Precision itself
/// does not change evenly, so a straight line would overstate the area.
fn mean_precision(hits: f64, predictions: f64, new_hits: f64, new_predictions: f64) -> f64 {
    let slope = ratio(new_hits, new_predictions);
    let growth = ratio(new_predictions, predictions).ln_1p();
    slope + ratio((hits - slope * predictions) * growth, new_predictions)
}
