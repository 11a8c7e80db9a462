//! Jacobians and Hessians: a derivative's responses to all the unit vectors, as one batch.

use std::cell::RefCell;

use super::call::Call;
use super::recorder::Recorder;
use super::sources::Answers;
use super::tangents::probe;
use super::tape::{differentiate, pull_back};
use crate::engine::batching::{responses, unit_vector};
use crate::engine::control::Control;
use crate::engine::error::ensure;
use crate::engine::graph::{Body, Parameter, flatten, refill};
use crate::engine::nest::{Leaf, leaves};
use crate::engine::op::{OpRef, try_compose};
use crate::engine::ops::create::iota;
use crate::engine::ops::dims::product;
use crate::engine::tensor::sizes_agree;
use crate::{DynamicShape, GradientTape, Nest, Persistent, Plain, Result, Sources, Tensor};
use crate::{map_fn, or_zeros, reshape, transpose, zeros_like};

impl GradientTape<Plain> {
    /// The derivative of each element of `target` with respect to each of `sources`, with the
    /// target's axes before the source's. All its rows are computed as one batch: backwards
    /// from the target, or forwards from the sources if those have fewer elements.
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

        let unconnected = RefCell::new(Vec::new());
        let pull = |seed: Tensor| {
            let seeds = target.dtype().is_differentiable().then_some((Leaf::Tensor(&target), seed));
            let answers = differentiate(recorder, seeds.into_iter().collect(), &own, true)?;
            unconnected
                .replace(answers.iter().map(|answer| answer.as_ref().err().copied()).collect());
            Ok(answers.into_iter().map(Result::ok).collect::<Vec<_>>())
        };
        let stacks = if has_linear_rules(recorder, &target) {
            let seed = [Parameter::like(&target)];
            let (backward, found) = Body::trace(seed, |mut seed| {
                pull(seed.remove(0)).map(|found| (flatten(&found), found))
            })?;
            let reached = values.iter().zip(&found).filter(|(_, found)| found.is_some());
            let reached: Vec<_> = reached.map(|(value, _)| value.clone()).collect();
            refill(&found, matrices(&backward, &target, &reached, batch_axes)?)
        } else {
            map_fn(|place| pull(unit_vector(&target, batch_axes, place)), iota(&product(row)))?
        };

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

/// Whether the backward pass from `target` is sure to be linear. A user's rule need not be.
fn has_linear_rules(recorder: &Recorder, target: &Tensor) -> bool {
    let log = recorder.log.borrow();
    let records = log.records_behind(log.node(target.id()), |_, _| true);
    records.into_iter().all(|record| log.records.ops[record].op.has_linear_rules())
}

impl OpRef {
    /// Whether this op's gradient is the library's own, as are those of any ops inside it.
    pub(crate) fn has_linear_rules(&self) -> bool {
        let call = self.downcast::<Call>().map(|call| std::slice::from_ref(call.body()));
        match self.downcast::<Control>().map(Control::bodies).or(call) {
            Some(bodies) => {
                bodies.iter().flat_map(|body| &body.nodes).all(|node| node.op.has_linear_rules())
            }
            None => self.is_built_in() || self.blocks_gradients(),
        }
    }
}

/// The gradients of `sources` that `backward` gives for each unit vector like `target`, stacked.
fn matrices(
    backward: &Body,
    target: &Tensor,
    sources: &[Tensor],
    batch_axes: usize,
) -> Result<Vec<Tensor>> {
    let len = |x: &Tensor| {
        let sizes = x.spec_unchecked().shape.iter().skip(batch_axes);
        sizes.product::<Option<usize>>()
    };
    // A tangent has the target's dtype, and a gradient the source's.
    let is_alike = |x: &Tensor| x.dtype() == target.dtype() && x.dtype().is_floating();
    let columns = sources.iter().map(len).sum::<Option<usize>>();
    let is_tall = columns.zip(len(target)).is_some_and(|(columns, rows)| columns < rows)
        && sources.iter().all(is_alike);
    // Forward mode needs the rules' own gradients, which a few do not have.
    let Some(forward) = is_tall.then(|| transposes(backward, target, sources).ok()).flatten()
    else {
        return responses(backward, target, batch_axes);
    };
    let matrix = |(forward, source): (&Body, &Tensor)| {
        let (from, to) = (source.dynamic_shape(), target.dynamic_shape());
        let [columns, batch, rows] =
            [&from[batch_axes..], &to[..batch_axes], &to[batch_axes..]].map(product);
        let stack =
            reshape(&responses(forward, source, batch_axes)?[0], [columns, batch, rows.clone()]);
        Ok(reshape(transpose(stack, [2, 1, 0]), [&[rows], &from[..]].concat()))
    };
    forward.iter().zip(sources).map(matrix).collect()
}

/// For each of `sources`, the body that takes its tangent to that of `target`.
fn transposes(backward: &Body, target: &Tensor, sources: &[Tensor]) -> Result<Vec<Body>> {
    let transposed = |(index, source): (usize, &Tensor)| {
        let traced = Body::trace([Parameter::like(source)], |mut tangent| {
            let pull = |seed: &[Tensor]| Ok(vec![backward.replay(seed.to_vec())?.remove(index)]);
            let pushed = pull_back([probe(target, true)], tangent.pop().into(), pull)?;
            Ok((vec![pushed[0].clone().unwrap_or_else(|| zeros_like(target))], ()))
        });
        Ok(traced?.0)
    };
    sources.iter().enumerate().map(transposed).collect()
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
