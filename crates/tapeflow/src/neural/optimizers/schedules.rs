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

use crate::engine::error::ensure;
use crate::engine::op::compose;
use crate::{Result, Tensor, constant, cos, floor, greater, less, maximum, minimum, pow, select};

/// A learning rate for each step.
pub trait Schedule: Debug + Send + Sync + 'static {
    /// The rate of the step that follows `step` others. Both are `f64` scalars.
    fn rate(&self, step: &Tensor) -> Tensor;
}

fn check_rate(name: &str, rate: f64) -> Result<()> {
    ensure!((0.0..f64::INFINITY).contains(&rate), InvalidArgument, "{name} cannot be {rate}");
    Ok(())
}

fn check_decay(initial_rate: f64, decay_steps: u64) -> Result<()> {
    ensure!(decay_steps > 0, InvalidArgument, "decay_steps cannot be 0");
    check_rate("the initial rate", initial_rate)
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
            let is_factor = decay_rate > 0.0 && decay_rate.is_finite();
            ensure!(is_factor, InvalidArgument, "decay_rate is above 0, not {decay_rate}");
            let stretches = step / decay_steps as f64;
            Ok(pow(decay_rate, if staircase { floor(stretches) } else { stretches }) * initial_rate)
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
            check_decay(initial_rate, decay_steps).and(check_rate("alpha", alpha))?;
            let left = (cos(minimum(step / decay_steps as f64, 1) * PI) + 1) / 2;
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
            check_rate("a rate", self.first_rate)?;
            self.changes.iter().try_for_each(|&(_, rate)| check_rate("a rate", rate))?;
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
