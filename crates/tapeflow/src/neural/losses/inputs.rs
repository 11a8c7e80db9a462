//! What losses take, and the checks of it.

use crate::engine::error::ensure;
use crate::engine::op::compose;
use crate::engine::ops::cast::cast_if_needed;
use crate::engine::ops::require::{require_at_least, require_probabilities};
use crate::neural::labels::paired;
use crate::{DType, ErrorKind, IntoTensor, Result, Tensor};

/// What a probability or a divisor of 0 counts as.
pub(crate) const EPSILON: f64 = 1e-7;

/// What a classifier gives.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scores {
    /// Logits, which keep a gradient however wrong they are.
    Logits,
    /// Probabilities, which are clipped to between 10⁻⁷ and 1 - 10⁻⁷. One that is not between 0 and
    /// 1 is an error.
    Probabilities,
}

/// What a loss takes as its truth, or as its prediction.
#[derive(Clone, Copy)]
pub(super) enum Domain {
    Numbers,
    Probabilities,
}

impl From<Scores> for Domain {
    fn from(scores: Scores) -> Self {
        match scores {
            Scores::Logits => Self::Numbers,
            Scores::Probabilities => Self::Probabilities,
        }
    }
}

pub(super) const PREDICTED: &str = "predicted probabilities, unlike logits,";

impl Domain {
    /// `x` as `dtype`, if it is in this domain. A NaN passes, and makes the loss NaN.
    pub(super) fn admit(self, x: Tensor, dtype: DType, what: &'static str) -> Tensor {
        // Rounding can take a sum of probabilities just past 1.
        let slack = if x.dtype().is_half() { 1e-2 } else { 1e-5 };
        let x = cast_if_needed(x, dtype);
        match self {
            Self::Numbers => x,
            Self::Probabilities => require_probabilities(x, slack, what),
        }
    }
}

/// Checks the truth and the prediction, and applies `formula` to them in at least `f32`.
#[track_caller]
pub(super) fn compare(
    name: &'static str,
    (truth, of_truth): (impl IntoTensor, Domain),
    (prediction, of_prediction): (impl IntoTensor, Domain),
    formula: impl FnOnce(Tensor, Tensor) -> Result<Tensor>,
) -> Tensor {
    compose(name, [prediction.into_tensor(), truth.into_tensor()], |[prediction, truth]| {
        let dtype = prediction.dtype().require(DType::is_floating)?;
        let [truth, prediction] = paired(truth, prediction)?;
        let prediction = require_last_axis(prediction, 1, "the last axis is empty")?;
        let prediction = of_prediction.admit(prediction, dtype.computed_as(), PREDICTED);
        let truth = of_truth.admit(truth, dtype.computed_as(), "the labels");
        Ok(cast_if_needed(formula(truth, prediction)?, dtype))
    })
}

fn require_last_axis(x: Tensor, least: i64, complaint: &str) -> Result<Tensor> {
    ensure!(x.rank()? > 0, Shape, "a scalar has no axis to reduce");
    let len = x.dim(-1);
    require_at_least(x, &len, least, ErrorKind::Shape, complaint)
}

/// Fails unless there are two or more classes. A lone class has probability 1 whatever its score,
/// so nothing would be learnt.
pub(super) fn require_classes(scores: Tensor) -> Result<Tensor> {
    require_last_axis(
        scores,
        2,
        "there must be two classes or more; for one, use `binary_crossentropy`",
    )
}
