//! Reading a classifier's labels and scores, whose kind is told by their shapes.

use super::weights::Weights;
use crate::engine::device::on_host;
use crate::engine::error::ensure;
use crate::engine::ops::cast::cast_if_needed;
use crate::engine::ops::require::{require_at_least, require_probabilities, require_shape};
use crate::neural::labels::{
    class_numbers, classes_below, converted, fitted, other_than, paired, rows_of,
};
use crate::{
    DType, Dim, ErrorKind, Result, Tensor, argmax, cast, cond, equal, expand_dims, greater,
};
use crate::{one_hot, reshape};

/// How far rounding may take a probability out of its range, in half precision too.
const SLACK: f64 = 1e-2;

/// `one` if `size` is 1, and otherwise `many`. A size that is not yet known makes this a branch.
pub(super) fn by_size(
    size: Dim,
    one: impl FnOnce() -> Result<Tensor>,
    many: impl FnOnce() -> Result<Tensor>,
) -> Result<Tensor> {
    match size.known() {
        Some(1) => one(),
        Some(_) => many(),
        None => cond(equal(size, 1), one, many),
    }
}

/// The scores, which are 0 where they do not count. An error calls them `what`.
pub(super) fn probabilities(
    scores: Tensor,
    weights: &Weights,
    what: &'static str,
) -> Result<Tensor> {
    Ok(require_probabilities(weights.hide(cast_if_needed(scores, weights.dtype))?, SLACK, what))
}

/// Which scores say yes. With no `threshold` they must be probabilities, and it is a half.
pub(super) fn above(scores: Tensor, threshold: Option<f64>, weights: &Weights) -> Result<Tensor> {
    let Some(threshold) = threshold else {
        let what = "without a `threshold`, which is 0 for logits, the scores";
        return Ok(greater(probabilities(scores, weights, what)?, 0.5));
    };
    ensure!(!threshold.is_nan(), InvalidArgument, "the threshold is NaN");
    Ok(greater(cast_if_needed(scores, weights.dtype), threshold))
}

/// The scores, if it makes sense to take the `k` top ones.
pub(super) fn ranked(scores: Tensor, k: usize) -> Result<Tensor> {
    ensure!(k > 0, InvalidArgument, "the k of the top scores must be above 0");
    let (classes, complaint) = (scores.dim(-1), "top scores need two classes or more");
    require_at_least(scores, &classes, 2, ErrorKind::Shape, complaint)
}

/// Which labels say yes. A soft one goes with the nearer of 0 and 1.
fn positive(labels: Tensor, weights: &Weights) -> Result<Tensor> {
    on_host(|| Ok(greater(probabilities(labels, weights, "the labels")?, 0.5)))
}

/// The labels as `i64`, which must be the numbers of `count` classes wherever they count.
pub(super) fn numbers_below(count: Dim, labels: Tensor, weights: &Weights) -> Result<Tensor> {
    classes_below(count, on_host(|| weights.hide(labels))?)
}

/// The weights, with 0 wherever a label is the `ignored` class.
fn ignoring(ignored: Option<i64>, labels: &Tensor, weights: Weights) -> Result<Weights> {
    let Some(ignored) = ignored else { return Ok(weights) };
    on_host(|| weights.masked(other_than(ignored, labels)))
}

/// Scores with a last axis of classes, and labels with the same rows. The last axis of the labels
/// holds one number, or a flag for each class.
pub(super) struct Rows {
    labels: Tensor,
    pub(super) scores: Tensor,
}

impl Rows {
    pub(super) fn new(labels: Tensor, scores: Tensor) -> Result<Self> {
        let scores = if scores.rank()? == 1 { expand_dims(scores, -1) } else { scores };
        let mut shape = rows_of(&scores)?;
        let labels = if labels.rank()? <= shape.len() {
            expand_dims(fitted(labels, &shape, "the truth")?, -1)
        } else {
            shape.push(labels.dim(shape.len() as isize));
            fitted(labels, &shape, "the truth")?
        };
        Ok(Self { labels, scores })
    }

    fn flag_for_each_class(&self) -> Result<Tensor> {
        require_shape(self.labels.clone(), &self.scores.dynamic_shape(), "the truth")
    }

    /// Flags with the shape of the scores, true for the classes that each row has.
    pub(super) fn flags(&self, weights: &Weights) -> Result<Tensor> {
        let classes = self.scores.dim(-1);
        let given = || positive(self.flag_for_each_class()?, weights);
        let numbered = || {
            let numbers = reshape(&self.labels, &rows_of(&self.scores)?[..]);
            let numbers = numbers_below(classes.clone(), numbers, weights)?;
            Ok(on_host(|| cast(one_hot(numbers, classes.clone()), DType::Bool)))
        };
        by_size(self.labels.dim(-1), || by_size(classes.clone(), given, numbered), given)
    }

    /// The class of each row, and the weights without the `ignored` one.
    pub(super) fn classes(
        &self,
        ignored: Option<i64>,
        weights: Weights,
    ) -> Result<(Tensor, Weights)> {
        let (rows, classes) = (rows_of(&self.scores)?, self.scores.dim(-1));
        let wide = if self.labels.dtype().is_floating() { DType::F64 } else { DType::I64 };
        let labels = on_host(|| {
            let numbered = || Ok(converted(reshape(&self.labels, &rows[..]), wide));
            let hottest = || {
                let flags = probabilities(self.flag_for_each_class()?, &weights, "one-hot labels")?;
                Ok(converted(argmax(flags, -1), wide))
            };
            by_size(self.labels.dim(-1), numbered, hottest)
        })?;
        let weights = ignoring(ignored, &labels, weights)?;
        let binary = || Ok(converted(positive(labels.clone(), &weights)?, DType::I64));
        let numbered = || numbers_below(classes.clone(), labels.clone(), &weights);
        Ok((by_size(classes.clone(), binary, numbered)?, weights))
    }

    /// The class that each row's scores choose.
    fn guesses(&self, weights: &Weights) -> Result<Tensor> {
        let binary = || {
            let scores = reshape(&self.scores, &rows_of(&self.scores)?[..]);
            Ok(cast(above(scores, None, weights)?, DType::I64))
        };
        by_size(self.scores.dim(-1), binary, || Ok(argmax(&self.scores, -1)))
    }
}

/// How to turn labels and predictions into one class for each place.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Choice {
    /// With this, each score is a choice of its own between the classes 0 and 1.
    pub(super) threshold: Option<f64>,
    pub(super) ignored: Option<i64>,
}

impl Choice {
    /// The true and the predicted classes as `i64`, and the weights without the ignored class.
    pub(super) fn classes(
        self,
        y_true: Tensor,
        y_pred: Tensor,
        weights: Weights,
    ) -> Result<([Tensor; 2], Weights)> {
        if self.threshold.is_none() && y_pred.dtype().is_floating() {
            let rows = Rows::new(y_true, y_pred)?;
            let (classes, weights) = rows.classes(self.ignored, weights)?;
            return Ok(([classes, rows.guesses(&weights)?], weights));
        }
        let [y_true, y_pred] = paired(y_true, y_pred)?;
        let weights = ignoring(self.ignored, &y_true, weights)?;
        let classes = match self.threshold {
            Some(_) => [positive(y_true, &weights)?, above(y_pred, self.threshold, &weights)?],
            None => [on_host(|| weights.hide(y_true))?, y_pred],
        };
        let [classes, guesses] = classes.map(class_numbers);
        Ok(([classes?, guesses?], weights))
    }
}
