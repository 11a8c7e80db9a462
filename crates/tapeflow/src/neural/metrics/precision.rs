//! Precision, recall and their harmonic mean.

use super::Metric;
use super::classes::{Rows, above, by_size, ranked};
use super::counts::Counts;
use super::weights::{Weights, ratio, sums};
use crate::engine::error::ensure;
use crate::engine::ops::require::require_at_least;
use crate::math::top_k;
use crate::{DType, ErrorKind, Result, Tensor, cast, concat, logical_and, one_hot};
use crate::{argmax, reduce_any, reduce_sum, select};

/// How the scores of several classes become one.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Average {
    /// The score of all the classes' counts added up.
    Micro,
    /// The mean of the classes' scores.
    Macro,
    /// The mean of the classes' scores, each weighed by how often it is the truth.
    Weighted,
}

/// Which classes count as predicted, and how their scores are averaged.
#[derive(Debug, Clone, Copy)]
struct Rule {
    threshold: Option<f64>,
    top_k: Option<usize>,
    class_id: Option<usize>,
    average: Average,
    /// Whether the top class is the prediction, where no option says which are.
    prefers_top: bool,
}

impl Rule {
    const EACH_SCORE: Self = Self {
        threshold: None,
        top_k: None,
        class_id: None,
        average: Average::Micro,
        prefers_top: false,
    };

    fn predicted(self, scores: &Tensor, weights: &Weights) -> Result<Tensor> {
        let each = || above(scores.clone(), self.threshold, weights);
        match (self.top_k, self.threshold) {
            (Some(k), Some(_)) => Ok(logical_and(among_top(k, scores)?, each()?)),
            (Some(k), None) => among_top(k, scores),
            (None, None) if self.prefers_top => {
                by_size(scores.dim(-1), each, || among_top(1, scores))
            }
            (None, _) => each(),
        }
    }

    fn counts(self, y_true: Tensor, y_pred: Tensor, weights: Weights) -> Result<Tensor> {
        let rows = Rows::new(y_true, y_pred)?;
        let (predicted, actual) = (self.predicted(&rows.scores, &weights)?, rows.flags(&weights)?);
        let (each, places) = (weights.of_each(&rows.scores)?, 0..rows.scores.rank()? - 1);
        let both = logical_and(&predicted, &actual);
        let counts = [predicted, actual, both]
            .map(|flags| reduce_sum(select(flags, &each, 0), Vec::from_iter(places.clone())));
        let (counts, last) = (concat(counts, 0), rows.scores.dim(-1) - 1);
        let Some(class) = self.class_id else { return Ok(counts) };
        let complaint = "`class_id` is not the number of a class";
        let class = class.try_into().unwrap_or(i64::MAX);
        require_at_least(counts, &last, class, ErrorKind::InvalidArgument, complaint)
    }

    fn averaged(self, sums: &[f64], score: impl Fn(&Counts) -> f64) -> f64 {
        let classes = Counts::of_each(sums);
        match (self.class_id, self.average) {
            (Some(class), _) => classes.get(class).map_or(f64::NAN, score),
            (None, Average::Micro) => score(&classes.iter().fold(Counts::default(), Counts::plus)),
            (None, Average::Macro) => ratio(classes.iter().map(score).sum(), classes.len() as f64),
            (None, Average::Weighted) => ratio(
                classes.iter().map(|class| score(class) * class.actual).sum(),
                classes.iter().map(|class| class.actual).sum(),
            ),
        }
    }
}

/// Flags for the `k` top scores of each row. Of those that tie, the first are taken.
fn among_top(k: usize, scores: &Tensor) -> Result<Tensor> {
    let scores = ranked(scores.clone(), k)?;
    let flags = |classes| cast(one_hot(classes, scores.dim(-1)), DType::Bool);
    if k == 1 {
        return Ok(flags(argmax(&scores, -1)));
    }
    let [_, classes] = top_k(&scores, k);
    Ok(reduce_any(flags(classes), -2))
}

/// The share of predicted classes that are true, named `precision`.
///
/// The last axis of the scores is that of the classes. The labels are 0 or 1 for each score, or the
/// number of one class for each row. By default the scores must be probabilities, each above a half
/// is a prediction, and the average is [`Micro`](Average::Micro).
#[derive(Debug, Clone)]
pub struct Precision {
    rule: Rule,
}

/// The share of true classes that are predicted, named `recall`. It takes what [`Precision`] does.
#[derive(Debug, Clone)]
pub struct Recall {
    rule: Rule,
}

/// The harmonic mean of [`Precision`] and [`Recall`], named `f1_score`.
///
/// It takes what they do, but as in Keras, the prediction among several classes is by default the
/// top one. The default average is [`Macro`](Average::Macro).
#[derive(Debug, Clone)]
pub struct F1Score {
    rule: Rule,
    beta: f64,
}

macro_rules! with_rule {
    ($($metric:ident $default:tt)*) => {$(
        impl Default for $metric {
            fn default() -> Self {
                Self $default
            }
        }

        impl $metric {
            /// With the default options.
            pub fn new() -> Self {
                Self::default()
            }

            /// Predicts each class whose score is above `threshold`, which for logits is usually 0.
            pub fn threshold(mut self, threshold: f64) -> Self {
                self.rule.threshold = Some(threshold);
                self
            }

            /// Predicts only the `k` classes with the top scores, which may be logits.
            pub fn top_k(mut self, k: usize) -> Self {
                self.rule.top_k = Some(k);
                self
            }

            /// Gives the score of this one class, in place of an average.
            pub fn class_id(mut self, class: usize) -> Self {
                self.rule.class_id = Some(class);
                self
            }

            /// Sets how the classes' scores become one.
            pub fn average(mut self, average: Average) -> Self {
                self.rule.average = average;
                self
            }
        }
    )*};
}

with_rule! {
    Precision { rule: Rule::EACH_SCORE }
    Recall { rule: Rule::EACH_SCORE }
    F1Score {
        rule: Rule { average: Average::Macro, prefers_top: true, ..Rule::EACH_SCORE },
        beta: 1.0,
    }
}

impl F1Score {
    /// Makes recall count `beta` times as much as precision. The name is then `fbeta_score`.
    pub fn beta(self, beta: f64) -> Self {
        Self { beta, ..self }
    }
}

impl Metric for Precision {
    fn name(&self) -> &str {
        "precision"
    }

    fn sums(&self, y_true: Tensor, y_pred: Tensor, weights: Option<Tensor>) -> Tensor {
        sums("Precision", (y_true, y_pred, weights), |y, p, weights| {
            self.rule.counts(y, p, weights)
        })
    }

    fn result(&self, sums: &[f64]) -> f64 {
        self.rule.averaged(sums, |class| ratio(class.both, class.predicted))
    }
}

impl Metric for Recall {
    fn name(&self) -> &str {
        "recall"
    }

    fn sums(&self, y_true: Tensor, y_pred: Tensor, weights: Option<Tensor>) -> Tensor {
        sums("Recall", (y_true, y_pred, weights), |y, p, weights| self.rule.counts(y, p, weights))
    }

    fn result(&self, sums: &[f64]) -> f64 {
        self.rule.averaged(sums, |class| ratio(class.both, class.actual))
    }
}

impl Metric for F1Score {
    fn name(&self) -> &str {
        if self.beta == 1.0 { "f1_score" } else { "fbeta_score" }
    }

    fn sums(&self, y_true: Tensor, y_pred: Tensor, weights: Option<Tensor>) -> Tensor {
        sums("F1Score", (y_true, y_pred, weights), |y_true, y_pred, weights| {
            let beta = self.beta;
            ensure!(
                beta > 0.0 && beta.is_finite(),
                InvalidArgument,
                "beta must be above 0, not {beta}"
            );
            self.rule.counts(y_true, y_pred, weights)
        })
    }

    fn result(&self, sums: &[f64]) -> f64 {
        let bias = self.beta * self.beta;
        self.rule.averaged(sums, |class| {
            ratio((1.0 + bias) * class.both, bias * class.actual + class.predicted)
        })
    }
}
