//! Jacobians and Hessians: many backward passes.

use std::cell::RefCell;

use super::recorder::Recorder;
use super::sources::Answers;
use super::tape::differentiate;
use crate::engine::error::ensure;
use crate::engine::nest::{Leaf, leaves};
use crate::engine::op::try_compose;
use crate::engine::ops::create::iota;
use crate::engine::ops::dims::product;
use crate::engine::tensor::sizes_agree;
use crate::{DynamicShape, GradientTape, Nest, Persistent, Plain, Result, Sources, Tensor};
use crate::{broadcast_to, cast, equal, map_fn, or_zeros, reshape, transpose};

impl GradientTape<Plain> {
    /// The derivative of each element of `target` with respect to each of `sources`, with the
    /// target's axes before the source's. It takes one backward pass for each element.
    #[track_caller]
    pub fn jacobian<S: Sources>(self, target: &Tensor, sources: S) -> Result<S::Gradients> {
        self.stop();
        rows(&self.recorder, target, &sources, 0)
    }

    /// The Jacobian of each row of `target` with respect to the same row of `sources`. The rows
    /// must not depend on one another; that is not checked.
    #[track_caller]
    pub fn batch_jacobian<S: Sources>(self, target: &Tensor, sources: S) -> Result<S::Gradients> {
        self.stop();
        rows(&self.recorder, target, &sources, 1)
    }
}

impl GradientTape<Persistent> {
    /// As a plain tape's `jacobian`, keeping the tape.
    #[track_caller]
    pub fn jacobian<S: Sources>(&self, target: &Tensor, sources: S) -> Result<S::Gradients> {
        rows(&self.recorder, target, &sources, 0)
    }

    /// As a plain tape's `batch_jacobian`, keeping the tape.
    #[track_caller]
    pub fn batch_jacobian<S: Sources>(&self, target: &Tensor, sources: S) -> Result<S::Gradients> {
        rows(&self.recorder, target, &sources, 1)
    }
}

/// The Jacobians, with the first `batch_axes` (0 or 1) shared by the target and the sources.
#[track_caller]
fn rows<S: Sources>(
    recorder: &Recorder,
    target: &Tensor,
    sources: &S,
    batch_axes: usize,
) -> Result<S::Gradients> {
    try_compose("Jacobian", [target.clone()], |[target]| {
        recorder.check_in_sight()?;
        let own = leaves(sources);
        let values: Vec<_> = own.iter().map(|source| source.peek()).collect();
        for value in values.iter().filter(|_| batch_axes > 0) {
            let (target, source) = (target.shape()?, value.shape()?);
            let fits = target.rank() >= 2
                && source.rank() >= 2
                && sizes_agree(target.size(0), source.size(0));
            ensure!(
                fits,
                Shape,
                "shapes {target} and {source} are not both [batch, ...] with the same batch"
            );
        }
        let shape = target.dynamic_shape();
        let (batch, row) = shape.split_at(batch_axes);
        let places = iota(&product(row));

        // In a graph this is a loop, so the target's size need not be known.
        let unconnected = RefCell::new(Vec::new());
        let pass = |place: Tensor| {
            let seed = broadcast_to(
                reshape(cast(equal(&places, place), target.dtype()), row),
                shape.clone(),
            );
            let seeds = target.dtype().is_differentiable().then_some((Leaf::Tensor(&target), seed));
            let answers = differentiate(recorder, seeds.into_iter().collect(), &own, true)?;
            unconnected
                .replace(answers.iter().map(|answer| answer.as_ref().err().copied()).collect());
            Ok(answers.into_iter().map(Result::ok).collect::<Vec<_>>())
        };
        let stacks = map_fn(pass, places.clone())?;

        let (mut answers, mut zeros) = (Vec::new(), Vec::new());
        for ((stack, reason), value) in stacks.into_iter().zip(unconnected.take()).zip(&values) {
            let source = value.dynamic_shape();
            let whole: DynamicShape =
                [batch, row, &source[batch_axes..]].into_iter().flatten().cloned().collect();
            let mut order: Vec<usize> = (0..=source.len()).collect();
            order.swap(0, batch_axes);
            let jacobian = stack.map(|stack| reshape(transpose(stack, order), whole.clone()));
            jacobian.iter().try_for_each(Tensor::check)?;
            answers.extend(jacobian.map(Ok).or(reason.map(Err)));
            zeros.push(whole);
        }
        sources.collect(&mut Answers::new(answers).with_zeros_of(zeros))
    })
}

/// The second derivatives of the scalar that `function` computes from `source`, a tensor or a
/// variable that it captures. The shape is the source's, twice.
///
/// ```
/// # use tapeflow as tf;
/// let x = tf::constant([1.0, 2.0]);
/// let hessian = tf::hessian(|| Ok(tf::reduce_prod(&x * &x, ..)), &x)?;
/// assert_eq!(hessian.to_vec::<f64>()?, [8.0, 8.0, 8.0, 2.0]);
/// # Ok::<(), tf::Error>(())
/// ```
#[track_caller]
pub fn hessian<S>(function: impl FnOnce() -> Result<Tensor>, source: S) -> Result<Tensor>
where
    S: Sources<Gradients = Tensor, Of<Tensor> = Tensor>,
{
    let (outer, gradient) = watched_gradient(function, &source)?;
    outer.jacobian(&gradient, or_zeros(&source))
}

/// The product of the Hessian of `function` with `vectors`, one for each of `sources`, for the cost
/// of a few gradients. Otherwise it is like [`hessian`].
#[track_caller]
pub fn hessian_vector_product<S: Sources<Gradients: Nest>>(
    function: impl FnOnce() -> Result<Tensor>,
    sources: S,
    vectors: impl Nest,
) -> Result<S::Of<Tensor>> {
    let (outer, gradients) = watched_gradient(function, &sources)?;
    outer.gradient_with(gradients, vectors, or_zeros(&sources))
}

/// The gradient of `function`, and a tape that has seen it computed.
#[track_caller]
fn watched_gradient<S: Sources>(
    function: impl FnOnce() -> Result<Tensor>,
    sources: &S,
) -> Result<(GradientTape, S::Gradients)> {
    let [outer, inner] = [(); 2].map(|()| GradientTape::new().watch_accessed_variables(false));
    outer.watch(sources);
    inner.watch(sources);
    let y = function()?;
    try_compose("Hessian", [y.clone()], |[y]| y.shape()?.of_rank::<0>("a scalar"))?;
    Ok((outer, inner.gradient(y, sources)?))
}
