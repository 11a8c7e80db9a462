//! Ordinary differential equations.

use super::{limit, rounding};
use crate::engine::error::ensure;
use crate::engine::op::try_compose;
use crate::engine::ops::require::{require, require_like};
use crate::engine::tensor::like;
use crate::math::{is_finite, is_nan, logical_and, logical_not, sign};
use crate::random::stateless_uniform;
use crate::{DType, IntoTensor, Result, Tensor, s};
use crate::{abs, cast, clip_by_value, concat, constant, equal, expand_dims, greater, less};
use crate::{less_equal, maximum, minimum, pow, reduce_all, reduce_max, scan, select};
use crate::{stop_gradient, while_loop};

/// The Runge-Kutta method of Dormand and Prince, of order 5, with steps that adapt to the equation.
/// It does not suit a stiff one.
///
/// The solution has derivatives of any order, for the first state, the times, and whatever the
/// equation captures. They are those of the steps that were taken, with their lengths held fixed.
///
/// ```
/// use tapeflow::{self as tf, GradientTape, Variable, solvers::DormandPrince};
///
/// let (rate, tape) = (Variable::new(0.5)?, GradientTape::new());
/// let y = DormandPrince::default().solve(|_, y| Ok(-y * &rate), 1.0, [0.0, 1.0, 2.0])?;
///
/// let decay = (-1.0f64).exp();
/// tf::debugging::assert_near(y.slice(tf::s![2]), decay, 1e-6, "the solution")?;
/// let slope = tape.gradient(y.slice(tf::s![2]), &rate)?;
/// tf::debugging::assert_near(slope, -2.0 * decay, 1e-6, "its gradient")?;
/// # Ok::<(), tf::Error>(())
/// ```
#[derive(Debug, Clone, Copy)]
pub struct DormandPrince {
    relative: f64,
    absolute: f64,
    max_steps: usize,
}

impl Default for DormandPrince {
    fn default() -> Self {
        Self { relative: 1e-6, absolute: 1e-9, max_steps: 100_000 }
    }
}

/// The weights of the earlier slopes in each stage. The last stage is the step's end.
const STAGES: [&[f64]; 6] = [
    &[1.0 / 5.0],
    &[3.0 / 40.0, 9.0 / 40.0],
    &[44.0 / 45.0, -56.0 / 15.0, 32.0 / 9.0],
    &[19372.0 / 6561.0, -25360.0 / 2187.0, 64448.0 / 6561.0, -212.0 / 729.0],
    &[9017.0 / 3168.0, -355.0 / 33.0, 46732.0 / 5247.0, 49.0 / 176.0, -5103.0 / 18656.0],
    &[35.0 / 384.0, 0.0, 500.0 / 1113.0, 125.0 / 192.0, -2187.0 / 6784.0, 11.0 / 84.0],
];

/// The weights of the slopes in the difference from the method of order 4.
const ERROR: [f64; 7] = [
    71.0 / 57600.0,
    0.0,
    -71.0 / 16695.0,
    71.0 / 1920.0,
    -17253.0 / 339_200.0,
    22.0 / 525.0,
    -1.0 / 40.0,
];

const UNFINISHED: &str =
    "the solver has run out of steps; the equation may be stiff, or its solution not finite";

type Equation<'a> = &'a dyn Fn(&Tensor, &Tensor) -> Result<Tensor>;

/// Whether the time is the one to reach, and the number of tries so far. Then the time, the state, its
/// slope, the offset of its neighbour, and the length of step to try next.
type Progress = [Tensor; 7];

impl DormandPrince {
    /// The error that one step may make in an element `y` is `absolute + relative * abs(y)`. By
    /// default, those are 1e-9 and 1e-6.
    #[must_use]
    pub fn tolerances(self, absolute: f64, relative: f64) -> Self {
        Self { absolute, relative, ..self }
    }

    /// How many steps may be tried in all. By default, 100,000. Needing more is an error.
    #[must_use]
    pub fn max_steps(self, max_steps: usize) -> Self {
        Self { max_steps, ..self }
    }

    /// The solution of `dy/dt = equation(t, y)` at each of `times`, stacked. It is `start` at the
    /// first of them, and they may run backwards.
    #[track_caller]
    pub fn solve(
        &self,
        equation: impl Fn(&Tensor, &Tensor) -> Result<Tensor>,
        start: impl IntoTensor,
        times: impl IntoTensor,
    ) -> Result<Tensor> {
        let start = start.into_tensor();
        let times = like(times, start.dtype().real());
        try_compose("DormandPrince", [start.clone(), times.clone()], |[start, times]| {
            let is_sound = self.absolute > 0.0 && self.relative >= 0.0;
            ensure!(
                is_sound,
                InvalidArgument,
                "the absolute tolerance must be above 0, and the relative one not below"
            );
            start.dtype().require(|own| matches!(own.real(), DType::F32 | DType::F64))?;
            times.dtype().same_as(start.dtype().real())?;
            times.shape()?.of_rank::<1>("a vector of times")
        })?;
        let equation =
            |t: &Tensor, y: &Tensor| require_like(equation(t, y)?, y, "the equation's slope");

        let first = times.slice(s![0]);
        let slope = equation(&first, &start)?;
        let [size, speed] = [&start, &slope].map(|x| self.in_tolerances(x, &start));
        let length = select(
            logical_and(greater(&size, 1e-5), greater(&speed, 1e-5)),
            size / speed / 100,
            1e-6,
        );

        let longest = self.longest_at_rest(&stop_gradient(&times));
        // An offset with no pattern stirs every mode of the equation.
        let shares = stateless_uniform(start.dynamic_shape(), [0, 0], 0.5, 1, times.dtype());
        let offset = cast(shares * self.allowed(&start) * self.farthest(), start.dtype());

        let reach = |mut progress: Progress, end: Tensor| {
            let goes_on = |[has_arrived, tries, ..]: &Progress| {
                Ok(logical_and(logical_not(has_arrived), less(tries, limit(self.max_steps))))
            };
            progress[0] = constant(false);
            while_loop(progress, goes_on, |progress| {
                self.advance(&equation, progress, &end, &longest)
            })
        };
        let progress =
            [constant(true), constant(0i64), first, start.clone(), slope, offset, length];
        let [has_arrived, _, _, states, ..] = scan(reach, times.slice(s![1..]), progress)?;
        try_compose("DormandPrince", [start, states], |[start, states]| {
            let states = concat([expand_dims(start, 0), states], 0);
            let states = require(states, reduce_all(has_arrived, ..), UNFINISHED);
            states.check().map(|()| states)
        })
    }

    /// Tries a step towards `end`, and takes it if its error is small enough.
    fn advance(
        &self,
        equation: Equation,
        [_, tries, t, y, slope, offset, length]: Progress,
        end: &Tensor,
        longest_at_rest: &Tensor,
    ) -> Result<Progress> {
        let arrives = less_equal(abs(end - &t), &length);
        // The state must move by the step that the time, once rounded, does.
        let rounded = stop_gradient(&t + sign(end - &t) * &length - &t);
        let step = select(&arrives, end - &t, rounded);

        // The trial is apart from the step that counts, since one that overflows would otherwise
        // put NaNs in the gradient. A step that is refused has a length of 0.
        let [own_t, own_y, own_slope, trial] = [&t, &y, &slope, &step].map(stop_gradient);
        let (next, own_error) = self.attempt(equation, &own_t, &own_y, own_slope, &trial)?;

        // A derivative tells how a neighbour moves, which it may do while the solution hardly does.
        let neighbour = &own_y + &offset;
        let its_slope = equation(&own_t, &neighbour)?;
        let (moved, its_error) = self.attempt(equation, &own_t, &neighbour, its_slope, &trial)?;
        let error = select(
            logical_and(is_finite(&its_error), greater(&its_error, &own_error)),
            its_error,
            &own_error,
        );

        let is_taken = less_equal(&error, 1);
        let step = select(&is_taken, step, 0);
        let (y, mut slopes) = stages(equation, &t, &y, slope, &step)?;
        let offset = self.kept_in_sight(select(&is_taken, moved - &next, &offset), offset, &next);

        let growth = select(is_nan(&error), 0.2, clip_by_value(pow(error, -0.2) * 0.9, 0.2, 10));
        let proposed = select(&arrives, abs(trial), &length) * growth;
        let has_arrived = logical_and(arrives, is_taken);
        let length = select(&has_arrived, maximum(length, &proposed), &proposed);
        let length = select(equal(own_error, 0), minimum(&length, longest_at_rest), &length);
        let t = select(&has_arrived, end, t + step);
        Ok([has_arrived, tries + 1, t, y, slopes.remove(STAGES.len()), offset, length])
    }

    /// The state after `step`, and the step's error in tolerances.
    fn attempt(
        &self,
        equation: Equation,
        t: &Tensor,
        y: &Tensor,
        slope: Tensor,
        step: &Tensor,
    ) -> Result<(Tensor, Tensor)> {
        let (next, slopes) = stages(equation, t, y, slope, step)?;
        let error = weighted(&ERROR, &slopes) * cast(step, y.dtype());
        let error = self.in_tolerances(&error, &maximum(abs(y), abs(&next)));
        Ok((stop_gradient(next), error))
    }

    /// `offset` from `y`, scaled to be neither lost in the errors nor far away. If that cannot be, it
    /// is the one `before`.
    fn kept_in_sight(&self, offset: Tensor, before: Tensor, y: &Tensor) -> Tensor {
        let size = self.in_tolerances(&offset, y);
        let scale = clip_by_value(&size, self.farthest().sqrt(), self.farthest()) / &size;
        select(
            logical_and(is_finite(&size), is_finite(&scale)),
            &offset * cast(&scale, y.dtype()),
            before,
        )
    }

    /// A limit on the steps of a solution that is at rest, and so says nothing about them.
    fn longest_at_rest(&self, times: &Tensor) -> Tensor {
        let [span, latest] =
            [times - times.slice(s![0]), times.clone()].map(|x| reduce_max(abs(x), ..));
        maximum(span / (self.max_steps / 4).clamp(1, 256) as f64, latest * rounding(times.dtype()))
    }

    /// The largest offset of the neighbour, in tolerances.
    fn farthest(&self) -> f64 {
        self.relative.max(self.absolute).min(1.0).powf(-0.5)
    }

    /// The error that a step may make in each element of `y`.
    fn allowed(&self, y: &Tensor) -> Tensor {
        stop_gradient(abs(y) * self.relative + self.absolute)
    }

    /// The largest element of `x`, in units of the error that is allowed beside `y`.
    fn in_tolerances(&self, x: &Tensor, y: &Tensor) -> Tensor {
        stop_gradient(maximum(reduce_max(abs(x) / self.allowed(y), ..), 0))
    }
}

/// The state after `step`, and the slope at its start and at each stage.
fn stages(
    equation: Equation,
    t: &Tensor,
    y: &Tensor,
    slope: Tensor,
    step: &Tensor,
) -> Result<(Tensor, Vec<Tensor>)> {
    let (mut state, mut slopes, length) = (y.clone(), vec![slope], cast(step, y.dtype()));
    for weights in STAGES {
        state = y + weighted(weights, &slopes) * &length;
        slopes.push(equation(&(t + step * weights.iter().sum::<f64>()), &state)?);
    }
    Ok((state, slopes))
}

fn weighted(weights: &[f64], slopes: &[Tensor]) -> Tensor {
    let terms = slopes.iter().zip(weights).filter(|(_, weight)| **weight != 0.0);
    terms
        .map(|(slope, &weight)| slope * weight)
        .reduce(|sum, term| sum + term)
        .expect("a weight is not 0")
}
