//! Learning rates that change from step to step, with Keras's formulas.
//!
//! A schedule is written in ops on the optimizer's count of steps. So it works inside a traced
//! step, and goes on where it was when a checkpoint is restored. A bad option fails the first step.
//!
//! ```
//! use tapeflow::optimizers::schedules::{CosineDecay, WarmUp};
//! use tapeflow::optimizers::{Optimizer, Sgd};
//!
//! let w = tapeflow::Variable::new(0.0f32)?;
//! let sgd = Sgd::new(&[w.clone()], 0.0)?.schedule(WarmUp::new(4, CosineDecay::new(1.0, 100)));
//!
//! for _ in 0..3 {
//!     sgd.apply(&[tapeflow::constant(-1.0f32)])?;
//! }
//! assert_eq!(w.value().scalar::<f32>()?, 0.0 + 0.25 + 0.5);
//! # Ok::<(), tapeflow::Error>(())
//! ```

use std::f64::consts::PI;
use std::fmt::Debug;

use super::limits::{not_negative, positive};
use crate::engine::error::ensure;
use crate::engine::op::compose;
use crate::math::*;
use crate::{Result, Tensor, constant, select};

/// A learning rate for each step.
pub trait Schedule: Debug + Send + Sync + 'static {
    /// The rate of the step that follows `step` others. Both are `f64` scalars.
    fn rate(&self, step: &Tensor) -> Tensor;
}

fn check_decay(initial_rate: f64, decay_steps: u64) -> Result<()> {
    ensure!(decay_steps > 0, InvalidArgument, "decay_steps cannot be 0");
    not_negative("the initial rate", initial_rate)
}

/// The periods of `decay_steps` that have passed, or if `staircase` the whole ones.
fn periods(step: Tensor, decay_steps: u64, staircase: bool) -> Tensor {
    let periods = step / decay_steps as f64;
    if staircase { floor(periods) } else { periods }
}

/// Falls from 1 to 0 along half a cosine, as `share` goes from 0 to 1.
fn half_cosine(share: Tensor) -> Tensor {
    (cos(share * PI) + 1) / 2
}

/// The same rate at every step.
impl Schedule for f64 {
    fn rate(&self, _: &Tensor) -> Tensor {
        constant(*self)
    }
}

/// A rate that is multiplied by the same factor in each period of steps.
#[derive(Debug, Clone, Copy)]
pub struct ExponentialDecay {
    initial_rate: f64,
    decay_steps: u64,
    decay_rate: f64,
    staircase: bool,
}

impl ExponentialDecay {
    /// Falls smoothly from `initial_rate`, by `decay_rate` over each `decay_steps`.
    pub fn new(initial_rate: f64, decay_steps: u64, decay_rate: f64) -> Self {
        Self { initial_rate, decay_steps, decay_rate, staircase: false }
    }

    /// Whether to fall only at the end of each period.
    #[must_use]
    pub fn staircase(self, staircase: bool) -> Self {
        Self { staircase, ..self }
    }
}

impl Schedule for ExponentialDecay {
    fn rate(&self, step: &Tensor) -> Tensor {
        let Self { initial_rate, decay_steps, decay_rate, staircase } = *self;
        compose("ExponentialDecay", [step.clone()], |[step]| {
            check_decay(initial_rate, decay_steps)?;
            positive("decay_rate", decay_rate)?;
            Ok(pow(decay_rate, periods(step, decay_steps, staircase)) * initial_rate)
        })
    }
}

/// A rate that falls as the reciprocal of the number of steps.
#[derive(Debug, Clone, Copy)]
pub struct InverseTimeDecay {
    initial_rate: f64,
    decay_steps: u64,
    decay_rate: f64,
    staircase: bool,
}

impl InverseTimeDecay {
    /// `initial_rate / (1 + decay_rate * step / decay_steps)`.
    pub fn new(initial_rate: f64, decay_steps: u64, decay_rate: f64) -> Self {
        Self { initial_rate, decay_steps, decay_rate, staircase: false }
    }

    /// Whether to fall only at the end of each `decay_steps`.
    #[must_use]
    pub fn staircase(self, staircase: bool) -> Self {
        Self { staircase, ..self }
    }
}

impl Schedule for InverseTimeDecay {
    fn rate(&self, step: &Tensor) -> Tensor {
        let Self { initial_rate, decay_steps, decay_rate, staircase } = *self;
        compose("InverseTimeDecay", [step.clone()], |[step]| {
            check_decay(initial_rate, decay_steps).and(not_negative("decay_rate", decay_rate))?;
            Ok(initial_rate / (periods(step, decay_steps, staircase) * decay_rate + 1))
        })
    }
}

/// A rate that falls to another along a power of the steps that are left, and then stays.
#[derive(Debug, Clone, Copy)]
pub struct PolynomialDecay {
    initial_rate: f64,
    decay_steps: u64,
    end_rate: f64,
    power: f64,
    cycle: bool,
}

impl PolynomialDecay {
    /// Falls in a straight line from `initial_rate` to `end_rate` over `decay_steps`.
    pub fn new(initial_rate: f64, decay_steps: u64, end_rate: f64) -> Self {
        Self { initial_rate, decay_steps, end_rate, power: 1.0, cycle: false }
    }

    /// The power. By default, 1.
    #[must_use]
    pub fn power(self, power: f64) -> Self {
        Self { power, ..self }
    }

    /// Whether to go on past `decay_steps`, as if the fall were to end at their next multiple.
    #[must_use]
    pub fn cycle(self, cycle: bool) -> Self {
        Self { cycle, ..self }
    }
}

impl Schedule for PolynomialDecay {
    fn rate(&self, step: &Tensor) -> Tensor {
        let Self { initial_rate, decay_steps, end_rate, power, cycle } = *self;
        compose("PolynomialDecay", [step.clone()], |[step]| {
            check_decay(initial_rate, decay_steps)?;
            not_negative("the end rate", end_rate).and(not_negative("the power", power))?;
            let periods = periods(step, decay_steps, false);
            let done =
                if cycle { &periods / maximum(ceil(&periods), 1) } else { minimum(periods, 1) };
            Ok(pow(1 - done, power) * (initial_rate - end_rate) + end_rate)
        })
    }
}

/// A rate that falls along half a cosine, and then stays.
#[derive(Debug, Clone, Copy)]
pub struct CosineDecay {
    initial_rate: f64,
    decay_steps: u64,
    alpha: f64,
}

impl CosineDecay {
    /// Falls from `initial_rate` to 0 over `decay_steps`.
    pub fn new(initial_rate: f64, decay_steps: u64) -> Self {
        Self { initial_rate, decay_steps, alpha: 0.0 }
    }

    /// The share of the first rate at which it ends.
    #[must_use]
    pub fn alpha(self, alpha: f64) -> Self {
        Self { alpha, ..self }
    }
}

impl Schedule for CosineDecay {
    fn rate(&self, step: &Tensor) -> Tensor {
        let Self { initial_rate, decay_steps, alpha } = *self;
        compose("CosineDecay", [step.clone()], |[step]| {
            check_decay(initial_rate, decay_steps).and(not_negative("alpha", alpha))?;
            let left = half_cosine(minimum(step / decay_steps as f64, 1));
            Ok((left * (1.0 - alpha) + alpha) * initial_rate)
        })
    }
}

/// A rate that falls along half a cosine and starts again, over and over: the warm restarts of
/// Loshchilov and Hutter.
#[derive(Debug, Clone, Copy)]
pub struct CosineDecayRestarts {
    first: CosineDecay,
    t_mul: f64,
    m_mul: f64,
}

impl CosineDecayRestarts {
    /// Falls from `initial_rate` to 0, the first time over `first_decay_steps`.
    pub fn new(initial_rate: f64, first_decay_steps: u64) -> Self {
        Self { first: CosineDecay::new(initial_rate, first_decay_steps), t_mul: 2.0, m_mul: 1.0 }
    }

    /// How many times longer each fall is than the last, which is at least 1. By default, 2.
    #[must_use]
    pub fn t_mul(self, t_mul: f64) -> Self {
        Self { t_mul, ..self }
    }

    /// How many times higher each fall is than the last. By default, 1.
    #[must_use]
    pub fn m_mul(self, m_mul: f64) -> Self {
        Self { m_mul, ..self }
    }

    /// The share of the first rate at which each fall ends. By default, 0.
    #[must_use]
    pub fn alpha(self, alpha: f64) -> Self {
        Self { first: self.first.alpha(alpha), ..self }
    }
}

impl Schedule for CosineDecayRestarts {
    fn rate(&self, step: &Tensor) -> Tensor {
        /// Keeps the rounding of a logarithm from putting a restart off by one step.
        const SLACK: f64 = 1e-12;
        let Self { first: CosineDecay { initial_rate, decay_steps, alpha }, t_mul, m_mul } = *self;
        compose("CosineDecayRestarts", [step.clone()], |[step]| {
            check_decay(initial_rate, decay_steps)?;
            not_negative("alpha", alpha).and(not_negative("m_mul", m_mul))?;
            let grows = (1.0..f64::INFINITY).contains(&t_mul);
            ensure!(grows, InvalidArgument, "t_mul cannot be {t_mul}: it must be at least 1");
            let time = periods(step, decay_steps, false);
            let (restarts, done) = if t_mul == 1.0 {
                (floor(&time), &time - floor(&time))
            } else {
                let restarts = floor(log1p(&time * (t_mul - 1.0)) / t_mul.ln() + SLACK);
                let length = pow(t_mul, &restarts);
                (restarts, (time - (&length - 1) / (t_mul - 1.0)) / length)
            };
            let left = half_cosine(done) * pow(m_mul, restarts);
            Ok((left * (1.0 - alpha) + alpha) * initial_rate)
        })
    }
}

/// A rate that changes after given steps.
#[derive(Debug, Clone)]
pub struct PiecewiseConstantDecay {
    first_rate: f64,
    changes: Vec<(u64, f64)>,
}

impl PiecewiseConstantDecay {
    /// Starts at `first_rate`. Each of `changes` is a step, and the rate of those after it.
    pub fn new(first_rate: f64, changes: impl IntoIterator<Item = (u64, f64)>) -> Self {
        let mut changes: Vec<_> = changes.into_iter().collect();
        changes.sort_by_key(|&(step, _)| step);
        Self { first_rate, changes }
    }
}

impl Schedule for PiecewiseConstantDecay {
    fn rate(&self, step: &Tensor) -> Tensor {
        compose("PiecewiseConstantDecay", [step.clone()], |[step]| {
            not_negative("a rate", self.first_rate)?;
            self.changes.iter().try_for_each(|&(_, rate)| not_negative("a rate", rate))?;
            for pair in self.changes.windows(2) {
                let (at, next) = (pair[0].0, pair[1].0);
                ensure!(at != next, InvalidArgument, "the rate changes twice at step {at}");
            }
            let change = |rate, &(boundary, after): &(u64, f64)| {
                select(greater(&step, boundary as f64), after, rate)
            };
            Ok(self.changes.iter().fold(constant(self.first_rate), change))
        })
    }
}

/// A rate that rises in a straight line from 0, and then follows another schedule from its start.
#[derive(Debug, Clone, Copy)]
pub struct WarmUp<S> {
    steps: u64,
    then: S,
}

impl<S: Schedule> WarmUp<S> {
    /// Reaches the first rate of `then` after `steps`.
    pub fn new(steps: u64, then: S) -> Self {
        Self { steps, then }
    }
}

impl<S: Schedule> Schedule for WarmUp<S> {
    fn rate(&self, step: &Tensor) -> Tensor {
        let steps = self.steps as f64;
        self.then.rate(&maximum(step - steps, 0))
            * select(less(step, steps), step / steps.max(1.0), 1)
    }
}
