//! The share of predictions that are right.

use super::Metric;
use super::classes::{Choice, Rows, ranked};
use super::weights::{mean, sums};
use crate::math::in_top_k;
use crate::{Tensor, equal};

/// The share of predictions that are right, named `accuracy`. The shapes tell which kind is meant:
///
/// | Prediction | Labels | Right if |
/// |---|---|---|
/// | `[.., classes]` | `[..]` or `[.., 1]`: the numbers of classes | That class has the top score |
/// | `[.., classes]` | `[.., classes]`: one-hot | The same |
/// | `[.., 1]` or `[batch]` | 0 or 1 | The probability is on that side of a half |
/// | Integers or flags | The same shape | They are equal |
///
/// One logit for each example, or several labels, need a [`threshold`](Self::threshold).
#[derive(Debug, Clone, Default)]
pub struct Accuracy(Choice);

impl Accuracy {
    /// With no threshold, and no class ignored.
    pub fn new() -> Self {
        Self::default()
    }

    /// Makes this Keras's binary accuracy: each score has a label of its own, and says yes if it is
    /// above `threshold`. That is usually 0.5 for probabilities, and 0 for logits.
    pub fn threshold(self, threshold: f64) -> Self {
        Self(Choice { threshold: Some(threshold), ..self.0 })
    }

    /// Leaves out the places that have this label.
    pub fn ignore_class(self, class: i64) -> Self {
        Self(Choice { ignored: Some(class), ..self.0 })
    }
}

impl Metric for Accuracy {
    fn name(&self) -> &str {
        "accuracy"
    }

    fn sums(&self, y_true: Tensor, y_pred: Tensor, weights: Option<Tensor>) -> Tensor {
        sums("Accuracy", (y_true, y_pred, weights), |y_true, y_pred, weights| {
            let ([classes, guesses], weights) = self.0.classes(y_true, y_pred, weights)?;
            weights.total_and_count(equal(classes, guesses))
        })
    }

    fn result(&self, sums: &[f64]) -> f64 {
        mean(sums)
    }
}

/// The share of examples whose class is among the `k` top scores, named
/// `top_k_categorical_accuracy`. The labels are the numbers of classes, or one-hot. A class that
/// ties with the last of those scores is among them.
#[derive(Debug, Clone)]
pub struct TopKCategoricalAccuracy {
    k: usize,
    ignored: Option<i64>,
}

impl TopKCategoricalAccuracy {
    /// With no class ignored.
    pub fn new(k: usize) -> Self {
        Self { k, ignored: None }
    }

    /// Leaves out the places that have this label.
    pub fn ignore_class(self, class: i64) -> Self {
        Self { ignored: Some(class), ..self }
    }
}

impl Metric for TopKCategoricalAccuracy {
    fn name(&self) -> &str {
        "top_k_categorical_accuracy"
    }

    fn sums(&self, y_true: Tensor, y_pred: Tensor, weights: Option<Tensor>) -> Tensor {
        sums("TopKCategoricalAccuracy", (y_true, y_pred, weights), |y_true, y_pred, weights| {
            let rows = Rows::new(y_true, y_pred)?;
            let (classes, weights) = rows.classes(self.ignored, weights)?;
            weights.total_and_count(in_top_k(classes, ranked(rows.scores, self.k)?, self.k))
        })
    }

    fn result(&self, sums: &[f64]) -> f64 {
        mean(sums)
    }
}
