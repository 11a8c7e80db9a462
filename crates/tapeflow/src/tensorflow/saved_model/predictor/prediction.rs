//! A model's output for a batch, and its cross-entropies.

use super::LastLayer;
use crate::engine::error::ensure;
use crate::engine::op::compose;
use crate::engine::ops::cast::widen;
use crate::engine::ops::require::require_probabilities;
use crate::math::*;
use crate::neural::labels::{class_numbers, converted};
use crate::neural::losses::{self, EPSILON, Scores};
use crate::{IntoTensor, Result, Tensor, expand_dims, keep_dims, nn, select};

/// What a [`Predictor`](super::Predictor) makes of a batch.
///
/// Its cross-entropies are those of [`losses`], one for each example and in at least `f32`, where
/// `scores` says what the output is. They use the [`logits`](Self::logits) if there are any, and
/// never clip a probability, so they keep their gradient where the model is most wrong.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Prediction {
    /// The output.
    pub output: Tensor,
    /// What the [`LastLayer`] was given, if that is a softmax or a sigmoid. They are found in the
    /// graph, so only inside a traced [`function`](crate::function).
    pub logits: Option<Tensor>,
    /// The scalars that the model adds to its loss, as its regularisers do.
    pub penalties: Vec<Tensor>,
    pub(super) last_layer: LastLayer,
}

/// What a classifier says, in the most exact form that can be had.
enum Evidence {
    /// Logits, of whichever kind the loss takes.
    Logits(Tensor),
    BeforeSoftmax(Tensor),
    BeforeSigmoid(Tensor),
    Probabilities(Tensor),
}

impl Prediction {
    /// As [`losses::sparse_categorical_crossentropy`], for the numbers of classes.
    #[track_caller]
    pub fn sparse_categorical_crossentropy(
        &self,
        labels: impl IntoTensor,
        scores: Scores,
    ) -> Tensor {
        self.loss("sparse_categorical_crossentropy", labels, scores, |labels, evidence| {
            let (labels, logits) = (class_numbers(labels)?, evidence.class_logits());
            Ok(losses::sparse_categorical_crossentropy(labels, logits, Scores::Logits))
        })
    }

    /// As [`losses::categorical_crossentropy`], for labels that are one-hot or distributions.
    #[track_caller]
    pub fn categorical_crossentropy(&self, labels: impl IntoTensor, scores: Scores) -> Tensor {
        self.loss("categorical_crossentropy", labels, scores, |labels, evidence| {
            let logits = evidence.class_logits();
            let labels = converted(labels, logits.dtype());
            Ok(losses::categorical_crossentropy(labels, logits, Scores::Logits))
        })
    }

    /// As [`losses::binary_crossentropy`], for a label between 0 and 1 for each score.
    #[track_caller]
    pub fn binary_crossentropy(&self, labels: impl IntoTensor, scores: Scores) -> Tensor {
        self.loss("binary_crossentropy", labels, scores, |labels, evidence| {
            let logits = evidence.log_odds();
            let logits = if logits.rank()? == 1 { expand_dims(logits, -1) } else { logits };
            let labels = converted(labels, logits.dtype());
            Ok(losses::binary_crossentropy(labels, logits, Scores::Logits))
        })
    }

    #[track_caller]
    fn loss(
        &self,
        name: &'static str,
        labels: impl IntoTensor,
        scores: Scores,
        formula: impl FnOnce(Tensor, Evidence) -> Result<Tensor>,
    ) -> Tensor {
        compose(name, [widen(self.output.clone()), labels.into_tensor()], |[output, labels]| {
            formula(labels, self.evidence(output, scores)?)
        })
    }

    fn evidence(&self, output: Tensor, scores: Scores) -> Result<Evidence> {
        let is_activated = matches!(self.last_layer, LastLayer::Softmax | LastLayer::Sigmoid);
        if scores == Scores::Logits {
            ensure!(
                !is_activated,
                InvalidArgument,
                "the output comes from a softmax or a sigmoid, so it is `Scores::Probabilities`"
            );
            return Ok(Evidence::Logits(output));
        }
        Ok(match (self.logits.clone().map(widen), self.last_layer) {
            (Some(logits), LastLayer::Softmax) => Evidence::BeforeSoftmax(logits),
            (Some(logits), LastLayer::Sigmoid) => Evidence::BeforeSigmoid(logits),
            _ if is_activated => Evidence::Probabilities(output),
            _ => {
                let what = "unless they are `Scores::Logits`, the outputs";
                Evidence::Probabilities(require_probabilities(output, 1e-2, what))
            }
        })
    }
}

impl Evidence {
    /// Logits whose softmax is each class's share of the probabilities.
    fn class_logits(self) -> Tensor {
        match self {
            Self::Logits(logits) | Self::BeforeSoftmax(logits) => logits,
            Self::BeforeSigmoid(logits) => log_sigmoid(logits),
            Self::Probabilities(p) => finite_log(p),
        }
    }

    /// Logits whose sigmoids are the probabilities.
    fn log_odds(self) -> Tensor {
        match self {
            Self::Logits(logits) | Self::BeforeSigmoid(logits) => logits,
            Self::Probabilities(p) => finite_log(p.clone()) - finite_log(1 - p),
            Self::BeforeSoftmax(logits) => {
                // `1 - p` loses its digits only for the one class that has most of the probability.
                // There it is the sum of the others.
                let logs = nn::log_softmax(logits, -1);
                let has_most = greater(&logs, -0.5);
                let others = select(&has_most, f32::MIN, &logs);
                let rest = reduce_logsumexp(&others, keep_dims(-1));
                logs - select(has_most, rest, log1p(-exp(others)))
            }
        }
    }
}

/// Only 0 is replaced, since clipping a small probability would stop the gradient that corrects it.
fn finite_log(p: Tensor) -> Tensor {
    log(select(less_equal(&p, 0), EPSILON, p))
}
