//! Limited-memory BFGS.

use super::{limit, rounding};
use crate::engine::error::{ensure, error};
use crate::engine::graph::{flatten, refill};
use crate::engine::op::try_compose;
use crate::engine::ops::dims::product;
use crate::engine::ops::identity::prevent_gradient;
use crate::math::{is_finite, logical_and, logical_not, logical_or};
use crate::{DType, GradientTape, Result, Tensor, Traceable, Variable};
use crate::{abs, concat, constant, greater, greater_equal, less, less_equal, minimum, norm};
use crate::{ones_like, or_zeros, reduce_max, reduce_sum, reshape, select, split_sizes};
use crate::{while_loop, zeros_like};

/// Finds a local minimum of a smooth function, from its gradients. It suits a loss that is the same
/// at every evaluation, and then needs far fewer steps than gradient descent.
///
/// ```
/// use tapeflow::{self as tf, Tensor, solvers::Lbfgs};
///
/// let distance = |x: Tensor| Ok(tf::reduce_sum(tf::cosh(x - [1.0, 2.0]), ..));
/// let found = Lbfgs::default().minimize(distance, tf::constant([0.0, 0.0]))?;
///
/// assert!(found.has_converged.scalar::<bool>()?);
/// tf::debugging::assert_near(found.position, [1.0, 2.0], 1e-7, "the minimum")?;
/// # Ok::<(), tf::Error>(())
/// ```
#[derive(Debug, Clone, Copy)]
pub struct Lbfgs {
    memory: usize,
    max_iterations: usize,
    tolerance: Option<f64>,
}

impl Default for Lbfgs {
    fn default() -> Self {
        Self { memory: 10, max_iterations: 500, tolerance: None }
    }
}

/// Where a search has ended. A gradient through its tensors is an error.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Minimum<X> {
    /// The best point that was found.
    pub position: X,
    /// The function's value there.
    pub value: Tensor,
    /// Whether the gradient is within the tolerance. If not, the search has run out of iterations,
    /// or has found no lower value along its last direction.
    pub has_converged: Tensor,
    /// The number of iterations, as an `i64`.
    pub iterations: Tensor,
}

/// A position as one vector, the function's value there, and its gradient.
type Point = [Tensor; 3];

/// A step, the change of the gradient over it, and the reciprocal of their product. It is all zeros
/// until there has been such a step, and then changes nothing.
type Pair = [Tensor; 3];

type Evaluate<'a> = &'a dyn Fn(Tensor) -> Result<Point>;

impl Lbfgs {
    /// How many of the last steps tell the curvature. By default, 10, and at most 1,000.
    #[must_use]
    pub fn memory(self, memory: usize) -> Self {
        Self { memory, ..self }
    }

    /// By default, 500. An iteration evaluates the function once, or a few times.
    #[must_use]
    pub fn max_iterations(self, max_iterations: usize) -> Self {
        Self { max_iterations, ..self }
    }

    /// The search ends when no element of the gradient is larger than this. By default it is 1e-8
    /// in `f64`, and 1e-5 in `f32`.
    #[must_use]
    pub fn tolerance(self, tolerance: f64) -> Self {
        Self { tolerance: Some(tolerance), ..self }
    }

    /// Minimises the scalar that `function` gives, from `start`: tensors that are all `f32` or all
    /// `f64`, in any structure.
    #[track_caller]
    pub fn minimize<X: Traceable<Values = X>>(
        &self,
        function: impl Fn(X) -> Result<Tensor>,
        start: X,
    ) -> Result<Minimum<X>> {
        let parts = flatten(&start);
        let evaluate = |position: Tensor| {
            let tape = GradientTape::new().watch_accessed_variables(false);
            tape.watch(&position);
            let value = function(refill(&start, split_like(&position, &parts)))?;
            Ok([position.clone(), value.clone(), tape.gradient(value, &position)?])
        };
        let Minimum { position, value, has_converged, iterations } =
            self.search(&evaluate, &parts)?;
        Ok(Minimum {
            position: refill(&start, split_like(&position, &parts)),
            value,
            has_converged,
            iterations,
        })
    }

    /// As [`minimize`](Self::minimize), for a `loss` that reads `variables`. It leaves them at the
    /// minimum. After an eager error they have their first values again.
    #[track_caller]
    pub fn minimize_variables(
        &self,
        loss: impl Fn() -> Result<Tensor>,
        variables: &[Variable],
    ) -> Result<Minimum<()>> {
        let start: Vec<_> = variables.iter().map(Variable::value).collect();
        let assign = |values: Vec<Tensor>| {
            variables.iter().zip(values).try_for_each(|(own, x)| own.assign(x))
        };
        let evaluate = |position: Tensor| {
            assign(split_like(&position, &start))?;
            let tape = GradientTape::new().watch_accessed_variables(false);
            tape.watch(variables);
            let value = loss()?;
            Ok([position, value.clone(), joined(&tape.gradient(value, or_zeros(variables))?)])
        };
        let found = self.search(&evaluate, &start);
        assign(found.as_ref().map_or(start.clone(), |found| split_like(&found.position, &start)))?;
        found.map(|Minimum { value, has_converged, iterations, .. }| Minimum {
            position: (),
            value,
            has_converged,
            iterations,
        })
    }

    #[track_caller]
    fn search(&self, evaluate: Evaluate, start: &[Tensor]) -> Result<Minimum<Tensor>> {
        let (start, tolerance) = try_compose("Lbfgs", [], |[]| {
            let dtype = start
                .first()
                .ok_or_else(|| error!(InvalidArgument, "there is nothing to vary"))?
                .dtype();
            let usual =
                if dtype.require(|own| matches!(own, DType::F32 | DType::F64))? == DType::F64 {
                    1e-8
                } else {
                    1e-5
                };
            let tolerance = self.tolerance.unwrap_or(usual);
            ensure!(
                tolerance >= 0.0 && (1..=1000).contains(&self.memory),
                InvalidArgument,
                "the memory must be from 1 to 1000, and the tolerance not below 0"
            );
            Ok((joined(start), tolerance))
        })?;
        let point = evaluate(start)?;
        try_compose("Lbfgs", [point[1].clone()], |[value]| {
            value.dtype().same_as(point[0].dtype())?;
            value.shape()?.of_rank::<0>("a scalar to minimise")
        })?;
        let is_level =
            |[.., gradient]: &Point| less_equal(reduce_max(abs(gradient), ..), tolerance);

        let blank = [&point[0], &point[0], &point[1]].map(zeros_like);
        let state = (constant(0i64), constant(true), point, vec![blank; self.memory]);
        let goes_on = |(count, has_moved, point, _): &(Tensor, Tensor, Point, Vec<Pair>)| {
            let has_time = less(count, limit(self.max_iterations));
            Ok(logical_and(logical_and(has_time, has_moved), logical_not(is_level(point))))
        };
        let iterate = |(count, _, point, mut history): (Tensor, Tensor, Point, Vec<Pair>)| {
            let next = line_search(evaluate, &point, &descent(&point[2], &history))?;
            let (step, change) = (&next[0] - &point[0], &next[2] - &point[2]);
            let has_moved = greater(reduce_max(abs(&step), ..), 0);
            // A pair that does not curve upwards would turn a later direction uphill.
            let curvature = dot(&step, &change);
            let weight = select(greater(&curvature, 0), 1 / curvature, 0);
            history.remove(0);
            history.push([step, change, weight]);
            Ok((count + 1, has_moved, next, history))
        };
        let (iterations, _, point, _) = while_loop(state, goes_on, iterate)?;
        let has_converged = logical_and(is_level(&point), is_finite(&point[1]));
        // The derivative of the search is not that of the minimum.
        let reason = "a minimum has no gradient";
        let [position, value] = try_compose("Lbfgs", [], |[]| {
            Ok([0, 1].map(|part| prevent_gradient(point[part].clone(), &point, reason)))
        })?;
        Ok(Minimum { position, value, has_converged, iterations })
    }
}

/// The gradient times minus the inverse Hessian that `history` implies, by the two-loop recursion.
fn descent(gradient: &Tensor, history: &[Pair]) -> Tensor {
    let (mut direction, mut shares) = (-gradient, Vec::new());
    for [step, change, weight] in history.iter().rev() {
        shares.push(weight * dot(step, &direction));
        direction -= &shares[shares.len() - 1] * change;
    }
    // With no curvature to go by, the step has a length of at most 1.
    let [_, change, weight] = &history[history.len() - 1];
    direction *= select(
        greater(weight, 0),
        1 / (weight * dot(change, change)),
        minimum(1 / norm(gradient, ..), 1),
    );
    for ([step, change, weight], share) in history.iter().zip(shares.into_iter().rev()) {
        direction += (share - weight * dot(change, &direction)) * step;
    }
    direction
}

/// A point along `direction` that meets the weak Wolfe conditions, by doubling and halving. Failing
/// that, it is the last that was low enough, or `start`.
fn line_search(evaluate: Evaluate, start: &Point, direction: &Tensor) -> Result<Point> {
    const DECREASE: f64 = 1e-4;
    const FLATTENING: f64 = 0.9;
    const MAX_TRIALS: i32 = 40;

    let [position, value, gradient] = start;
    let (slope, one) = (dot(gradient, direction), ones_like(value));
    let rounding = abs(value) * rounding(value.dtype());
    let state = (constant(0), [zeros_like(value), one.clone(), one * f64::INFINITY], start.clone());
    let try_one = |(trials, [short, length, long], best): (Tensor, [Tensor; 3], Point)| {
        let point = evaluate(position + &length * direction)?;
        let own_slope = dot(&point[2], direction);
        // Near a minimum rounding hides the decrease, but the slope still shows it.
        let is_lower = logical_or(
            less_equal(&point[1], value + &length * &slope * DECREASE),
            logical_and(
                less_equal(&point[1], value + &rounding),
                less(&own_slope, -&slope * FLATTENING),
            ),
        );
        let is_lower = logical_and(is_lower, is_finite(&own_slope));
        let is_done = logical_and(&is_lower, greater_equal(own_slope, &slope * FLATTENING));

        let (short, long) = (select(&is_lower, &length, short), select(&is_lower, long, &length));
        let length = select(is_finite(&long), (&short + &long) / 2, length * 2);
        let best = [0, 1, 2].map(|part| select(&is_lower, &point[part], &best[part]));
        Ok((select(is_done, MAX_TRIALS, trials + 1), [short, length, long], best))
    };
    Ok(while_loop(state, |(trials, ..)| Ok(less(trials, MAX_TRIALS)), try_one)?.2)
}

fn dot(a: &Tensor, b: &Tensor) -> Tensor {
    reduce_sum(a * b, ..)
}

/// All the elements of `parts`, as one vector.
fn joined(parts: &[Tensor]) -> Tensor {
    concat(parts.iter().map(|part| reshape(part, [product(&*part.dynamic_shape())])), 0)
}

/// Undoes [`joined`].
fn split_like(vector: &Tensor, parts: &[Tensor]) -> Vec<Tensor> {
    let sizes: Vec<_> = parts.iter().map(|part| product(&*part.dynamic_shape())).collect();
    let shaped = |(own, part): (Tensor, &Tensor)| reshape(own, part.dynamic_shape());
    split_sizes(vector, sizes, 0).into_iter().zip(parts).map(shaped).collect()
}
