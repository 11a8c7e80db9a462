//! Optimizers, with Keras's formulas and defaults.
//!
//! An optimizer is made for a list of variables, and [`apply`](Optimizer::apply) takes their
//! gradients in the same order. Options are methods that follow `new`; a bad one is reported by
//! `apply`.
//!
//! ```
//! use tapeflow::optimizers::{Optimizer, Sgd};
//! use tapeflow::{self as tf, GradientTape, Variable};
//!
//! let variables = [Variable::new(5.0f32)?];
//! let sgd = Sgd::new(&variables, 0.1)?.momentum(0.5).clip_norm(2.0);
//!
//! for _ in 0..50 {
//!     let tape = GradientTape::new();
//!     let loss = tf::square(&variables[0] - 3.0);
//!     sgd.apply(&tape.gradient(&loss, &variables)?)?;
//! }
//! assert!((variables[0].value().scalar::<f32>()? - 3.0).abs() < 1e-4);
//! # Ok::<(), tf::Error>(())
//! ```
//!
//! A step clips the gradients, decays the weights and then updates them, all in one pass and in
//! place. It is atomic, and changes nothing if it fails. The rows of a row-sparse gradient are
//! summed first, so the result is that of the dense gradient; plain SGD and Adagrad then touch only
//! those rows. A complex weight is updated as two real ones, and a half-precision one has `f32`
//! slots. One of those, `master`, holds the weight itself, so steps too small for it add up.

pub mod schedules;

mod kinds;
mod masters;
mod state;

pub use kinds::{Adagrad, Adam, AdamW, RmsProp, Sgd};
pub(crate) use state::State;

use crate::{GradientTape, IntoTensor, Module, Result, Tensor, Variable, or_none};

/// What every optimizer does. To choose one at run time, hold a `Box<dyn Optimizer>`, which is one
/// too. An optimizer is a [`Module`], so a [`Checkpoint`](crate::Checkpoint) can track it.
pub trait Optimizer: Module + Send + Sync {
    #[doc(hidden)]
    fn state(&self) -> &State;

    /// What [`apply`](Self::apply) does. A distributed optimizer averages the gradients first.
    #[doc(hidden)]
    #[track_caller]
    fn apply_options(&self, gradients: Vec<Option<Tensor>>) -> Result<()> {
        self.state().apply(gradients)
    }

    /// Takes one step, given one gradient for each variable.
    ///
    /// The gradients are tensors, or the options that [`or_none`](crate::or_none) gives. A variable
    /// whose gradient is `None` is left alone, but it is an error if all are.
    #[track_caller]
    fn apply<G: Clone + Into<Option<Tensor>>>(&self, gradients: &[G]) -> Result<()>
    where
        Self: Sized,
    {
        self.apply_options(gradients.iter().cloned().map(Into::into).collect())
    }

    /// Takes one step down the gradient of `loss`, which `tape` has recorded. Variables that are
    /// frozen, or that the loss does not depend on, are left alone.
    #[track_caller]
    fn minimize(&self, tape: GradientTape, loss: &Tensor) -> Result<()> {
        let scaled = self.scale_loss(loss);
        self.apply_options(tape.gradient(scaled, or_none(self.trained_variables()))?)
    }

    /// What to take the gradients of for [`apply`](Self::apply): `loss`, times the loss scale if
    /// there is one.
    fn scale_loss(&self, loss: &Tensor) -> Tensor {
        loss.clone()
    }

    /// Exchanges the weights and their moving averages, if it keeps any.
    fn swap_averages(&self) -> Result<()> {
        Ok(())
    }

    /// Ends training: the weights become their moving averages, if it keeps any.
    fn finalize(&self) -> Result<()> {
        Ok(())
    }

    /// Whether a schedule sets the learning rate.
    fn has_schedule(&self) -> bool {
        self.state().schedule.is_some()
    }

    /// The variables that it was made for.
    fn trained_variables(&self) -> &[Variable] {
        self.state().variables()
    }

    /// Changes the learning rate for the steps to come. It is an error if a schedule sets it.
    #[track_caller]
    fn set_learning_rate(&self, rate: impl IntoTensor) -> Result<()>
    where
        Self: Sized,
    {
        self.state().set_learning_rate(rate)
    }

    /// The learning rate: an `f64` if any variable has double precision, and else an `f32`. A
    /// checkpoint holds it, so a restore takes the file's.
    fn learning_rate(&self) -> &Variable {
        &self.state().learning_rate
    }

    /// The number of steps taken, as an `i64`.
    fn iterations(&self) -> &Variable {
        &self.state().iterations
    }

    /// The slot called `name` that this optimizer keeps for `variable`, such as Adam's `m` and `v`.
    fn slot(&self, variable: &Variable, name: &str) -> Option<&Variable> {
        self.state().slot(variable, name)
    }
}

impl<O: Optimizer + ?Sized> Optimizer for Box<O> {
    fn state(&self) -> &State {
        O::state(self)
    }

    fn apply_options(&self, gradients: Vec<Option<Tensor>>) -> Result<()> {
        O::apply_options(self, gradients)
    }
}

impl<O: Optimizer + ?Sized> Optimizer for &O {
    fn state(&self) -> &State {
        O::state(self)
    }

    fn apply_options(&self, gradients: Vec<Option<Tensor>>) -> Result<()> {
        O::apply_options(self, gradients)
    }
}
