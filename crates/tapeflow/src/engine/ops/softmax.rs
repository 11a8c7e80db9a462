//! Softmax and the cross-entropies.

use tapeflow_kernels::rows;

use super::cast::{cast_if_needed, compose_in_full_precision, widen};
use super::elementwise::activations::softplus;
use super::elementwise::arithmetic::multiply_no_nan;
use super::require::require_like;
use super::specs;
use crate::engine::error::{ensure, error};
use crate::engine::graph::Raw;
use crate::engine::op::{
    Backward, Batch, Cut, Gradients, Keep, Op, Primitive, Several, Upstream, apply_built_in_many,
    apply_static,
};
use crate::engine::tensor::{alike, dispatch, resolve_axis};
use crate::{DType, IntoTensor, Result, Tensor, TensorSpec};
use crate::{add_n, exp, expand_dims, keep_dims, reduce_sum, transpose};

/// `exp(logits)`, scaled to sum to 1 along `axis`.
#[track_caller]
pub fn softmax(logits: impl IntoTensor, axis: isize) -> Tensor {
    along(&Softmax { is_log: false }, logits.into_tensor(), axis)
}

/// The logarithm of [`softmax`], without its underflow.
#[track_caller]
pub fn log_softmax(logits: impl IntoTensor, axis: isize) -> Tensor {
    along(&Softmax { is_log: true }, logits.into_tensor(), axis)
}

#[track_caller]
fn along(op: &'static Softmax, logits: Tensor, axis: isize) -> Tensor {
    compose_in_full_precision(op.name(), [logits], |[logits]| {
        let rank = logits.rank()?;
        let axis = resolve_axis(axis, rank)?;
        if axis == rank - 1 {
            return Ok(apply_static(op, &mut [logits]));
        }
        let mut order: Vec<usize> = (0..rank).collect();
        order.swap(axis, rank - 1);
        Ok(transpose(apply_static(op, &mut [transpose(logits, &order)]), order))
    })
}

/// The cross-entropy of each row of `logits` against the class that `labels` gives for it. `labels`
/// holds integers, and lacks the last axis of `logits`.
///
/// ```
/// # use tapeflow as tf;
/// let logits = [[0.0, 0.0], [0.0, 100.0]];
/// let losses = tf::nn::sparse_softmax_cross_entropy_with_logits([0, 1], logits);
/// assert_eq!(losses.to_vec::<f64>()?, [2f64.ln(), 0.0]);
/// # Ok::<(), tf::Error>(())
/// ```
#[track_caller]
pub fn sparse_softmax_cross_entropy_with_logits(
    labels: impl IntoTensor,
    logits: impl IntoTensor,
) -> Tensor {
    let (labels, logits) = (labels.into_tensor(), logits.into_tensor());
    let dtype = logits.dtype();
    let outputs = apply_built_in_many(SparseCrossEntropy, [widen(logits), labels]);
    Tensor::or_failed(dtype, outputs.map(|outputs| cast_if_needed(outputs[0].clone(), dtype)))
}

/// The cross-entropy of each row of `logits` against the distribution in that row of `labels`.
#[track_caller]
pub fn softmax_cross_entropy_with_logits(
    labels: impl IntoTensor,
    logits: impl IntoTensor,
) -> Tensor {
    compose_in_full_precision("SoftmaxCrossEntropy", alike(logits, labels), |[logits, labels]| {
        let labels = require_like(labels, &logits, "the labels")?;
        Ok(-reduce_sum(multiply_no_nan(log_softmax(logits, -1), labels), -1))
    })
}

/// The cross-entropy of each of `logits` against its probability in `labels`, of the same shape.
#[track_caller]
pub fn sigmoid_cross_entropy_with_logits(
    labels: impl IntoTensor,
    logits: impl IntoTensor,
) -> Tensor {
    compose_in_full_precision("SigmoidCrossEntropy", alike(logits, labels), |[logits, labels]| {
        let labels = require_like(labels, &logits, "the labels")?;
        Ok(logistic_loss(logits, labels.clone(), 1 - labels))
    })
}

/// The loss of each of `logits` as a positive and as a negative, with these weights. A weight of 0
/// leaves its term out, even for an infinite logit.
pub(super) fn logistic_loss(logits: Tensor, positive: Tensor, negative: Tensor) -> Tensor {
    multiply_no_nan(softplus(-&logits), positive) + multiply_no_nan(softplus(logits), negative)
}

/// `spec`, if it describes floats that have a last axis to work along.
pub(crate) fn rows_of_floats(spec: &TensorSpec) -> Result<TensorSpec> {
    spec.dtype.require(DType::is_floating)?;
    ensure!(spec.shape.rank() > 0, Shape, "a scalar has no axis to work along");
    Ok(spec.clone())
}

/// The length of the rows of `x`, or 1 if they are empty, since there is then no row to visit.
pub(crate) fn row_len(x: &Tensor) -> Result<usize> {
    Ok(x.dims()?.last().map_or(1, |&len| len.max(1)))
}

/// Works along the last axis.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Softmax {
    pub(crate) is_log: bool,
}

impl Op for Softmax {
    fn name(&self) -> &'static str {
        if self.is_log { "LogSoftmax" } else { "Softmax" }
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [logits] = specs(inputs)?;
        Ok(rows_of_floats(logits)?.into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (logits, mut out) = (&inputs[0], Tensor::uninit(&outputs[0])?);
        dispatch!(real, out.dtype(), T => {
            let kernel = if self.is_log { rows::log_softmax::<T> } else { rows::softmax };
            kernel(logits.values()?, row_len(logits)?, out.values_mut()?);
        });
        Ok(out.into())
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::output(0)
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let (y, dy) = (op.output(0), dy.first());
        if self.is_log {
            let total = reduce_sum(&dy, keep_dims(-1));
            return Ok(Some(dy - exp(y) * total).into());
        }
        Ok(Some(softmax_gradient(dy, y)).into())
    }
}

impl Primitive for Softmax {
    fn cuts(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        Cut::outer(inputs, outputs, 1)
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        op.leading(1)
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        Raw::of(self.name(), inputs).gives(outputs)
    }
}

/// `(dy - sum(dy * y)) * y`, along the last axis.
fn softmax_gradient(dy: Tensor, y: Tensor) -> Tensor {
    apply_static(&SoftmaxGrad, &mut [dy, y])
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct SoftmaxGrad;

impl Op for SoftmaxGrad {
    fn name(&self) -> &'static str {
        "SoftmaxGrad"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [dy, y] = specs(inputs)?;
        y.check_fit(dy, "the gradient")?;
        Ok(rows_of_floats(y)?.into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let y = inputs[1].clone();
        dispatch!(real, y.dtype(), T => {
            rows::softmax_gradient::<T>(y.values()?, row_len(&y)?, inputs[0].values_mut()?);
        });
        Ok(inputs[0].clone().into())
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }

    fn gradient(&self, op: &Backward, g: Upstream) -> Result<Gradients> {
        let (dy, y, g) = (op.input(0), op.input(1), g.first());
        let along_y = |x: &Tensor| reduce_sum(x * &y, keep_dims(-1));
        let of_y = op.wants(1).then(|| (&dy - along_y(&dy)) * &g - &dy * along_y(&g));
        Ok([op.wants(0).then(|| softmax_gradient(g, y)), of_y].into())
    }
}

impl Primitive for SoftmaxGrad {
    fn cuts(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        Cut::outer(inputs, outputs, 1)
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        op.leading(2)
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (dy, y) = (&inputs[0], &inputs[1]);
        Ok(((dy - reduce_sum(dy * y, keep_dims(-1))) * y).into())
    }
}

/// Takes logits and labels. Gives the losses, and their slopes `softmax(logits) - one_hot(labels)`.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct SparseCrossEntropy;

impl Op for SparseCrossEntropy {
    fn name(&self) -> &'static str {
        "SparseSoftmaxCrossEntropy"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [logits, labels] = specs(inputs)?;
        let slopes = rows_of_floats(logits)?;
        ensure!(labels.dtype.is_integer(), DType, "the labels must be integers");
        let rows: crate::Shape = logits.shape.iter().take(logits.shape.rank() - 1).collect();
        let mismatch =
            |_| error!(Shape, "the labels should have shape {rows}, one for each row of logits");
        Ok([TensorSpec::of(logits.dtype, rows.merge(&labels.shape).map_err(mismatch)?), slopes]
            .into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let logits = &inputs[0];
        let labels = inputs[1].indices(logits.dims()?[logits.rank()? - 1])?;
        let (mut losses, mut slopes) = (Tensor::uninit(&outputs[0])?, Tensor::uninit(&outputs[1])?);
        dispatch!(real, logits.dtype(), T => {
            let (losses, slopes) = (losses.values_mut()?, slopes.values_mut()?);
            rows::cross_entropy::<T>(logits.values()?, &labels, losses, slopes);
        });
        Ok([losses, slopes].into())
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::input(0) | Keep::output(1)
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let mut dy = dy.connected();
        let through_losses = dy[0].take().map(|dy| op.output(1) * expand_dims(dy, -1));
        let through_slopes = dy[1].take().map(|dy| softmax_gradient(dy, softmax(op.input(0), -1)));
        Ok(Some(add_n(through_losses.into_iter().chain(through_slopes))).into())
    }
}

impl Primitive for SparseCrossEntropy {
    fn cuts(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Vec<Cut>> {
        let along = |axis| Cut { inputs: [Some(axis); 2].into(), outputs: [Some(axis); 2].into() };
        Ok((0..inputs[1].rank()?).map(along).collect())
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        op.leading(2)
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (logits, labels) = (&inputs[0], &inputs[1]);
        let rows = crate::GatherOptions::default().batch_dims(labels.rank()?);
        let losses = -crate::gather_with(log_softmax(logits, -1), labels, rows);
        let hot = crate::cast(crate::one_hot(labels, logits.dim(-1)), logits.dtype());
        Ok([losses, softmax(logits, -1) - hot].into())
    }
}
