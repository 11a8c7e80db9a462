//! Ordinary differential equations.

use crate::engine::error::ensure;
use crate::engine::op::try_compose;
use crate::engine::ops::require::{require, require_like};
use crate::engine::tensor::like;
use crate::math::{is_nan, logical_and, sign};
use crate::{DType, IntoTensor, Result, Tensor, s};
use crate::{abs, cast, clip_by_value, concat, constant, equal, expand_dims, greater};
use crate::{less, less_equal, maximum, not_equal, pow, reduce_all, reduce_max, scan, select};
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

/// The time, the state, its slope, the length of step to try next, and the number of tries so far.
type Progress = [Tensor; 5];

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

        let reach = |progress, end: Tensor| {
            let goes_on = |[t, .., tries]: &Progress| {
                Ok(logical_and(not_equal(t, &end), less(tries, self.max_steps as u32)))
            };
            while_loop(progress, goes_on, |progress| self.advance(&equation, progress, &end))
        };
        let ends = times.slice(s![1..]);
        let [reached, states, ..] =
            scan(reach, ends.clone(), [first, start.clone(), slope, length, constant(0i64)])?;
        let states = require(
            concat([expand_dims(start, 0), states], 0),
            reduce_all(equal(reached, ends), ..),
            UNFINISHED,
        );
        states.check().map(|()| states)
    }

    /// Tries a step towards `end`, and takes it if its error is small enough.
    fn advance(
        &self,
        equation: Equation,
        [t, y, slope, length, tries]: Progress,
        end: &Tensor,
    ) -> Result<Progress> {
        let arrives = less_equal(abs(end - &t), &length);
        let step = select(&arrives, end - &t, stop_gradient(sign(end - &t)) * &length);

        // The trial is apart from the step that counts, since one that overflows would otherwise
        // put NaNs in the gradient. A step that is refused has a length of 0.
        let [own_t, own_y, own_slope, trial] = [&t, &y, &slope, &step].map(stop_gradient);
        let (next, slopes) = stages(equation, &own_t, &own_y, own_slope, &trial)?;
        let error = weighted(&ERROR, &slopes) * cast(&trial, y.dtype());
        let error = self.in_tolerances(&error, &maximum(abs(own_y), abs(next)));
        let is_taken = less_equal(&error, 1);
        let step = select(&is_taken, step, 0);
        let (y, mut slopes) = stages(equation, &t, &y, slope, &step)?;

        let growth = select(is_nan(&error), 0.2, clip_by_value(pow(error, -0.2) * 0.9, 0.2, 10));
        let (has_arrived, proposed) = (logical_and(arrives, is_taken), abs(trial) * growth);
        let length = select(&has_arrived, maximum(length, &proposed), &proposed);
        Ok([select(has_arrived, end, t + step), y, slopes.remove(STAGES.len()), length, tries + 1])
    }

    /// The largest element of `x`, in units of the error that is allowed beside `y`.
    fn in_tolerances(&self, x: &Tensor, y: &Tensor) -> Tensor {
        stop_gradient(maximum(reduce_max(abs(x) / (abs(y) * self.relative + self.absolute), ..), 0))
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
