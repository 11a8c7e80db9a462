//! What every optimizer does.

use super::state::State;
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
    /// that is frozen or whose gradient is `None` is left alone, but it is an error if all are.
    #[track_caller]
    fn apply<G: Clone + Into<Option<Tensor>>>(&self, gradients: &[G]) -> Result<()>
    where
        Self: Sized,
    {
        self.apply_options(gradients.iter().cloned().map(Into::into).collect())
    }

    /// Takes one step down the gradient of `loss`, which `tape` has recorded. Frozen variables are
    /// left alone, and it is an error if the loss does not depend on another.
    #[track_caller]
    fn minimize(&self, tape: GradientTape, loss: &Tensor) -> Result<()> {
        let gradients = tape.gradient(self.scale_loss(loss), or_none(self.trained_variables()))?;
        self.state().check_connected(&gradients)?;
        self.apply_options(gradients)
    }

    /// What to take the gradients of for [`apply`](Self::apply): `loss`, times the loss scale if
    /// there is one.
    fn scale_loss(&self, loss: &Tensor) -> Tensor {
        self.state().loss_scale.scaled(loss)
    }

    /// Exchanges the weights and their [moving averages](super::Descent::use_ema), if it keeps any.
    /// Do so before an evaluation, and again after it.
    #[track_caller]
    fn swap_averages(&self) -> Result<()> {
        self.state().adopt_averages(true)
    }

    /// Ends training: the weights become their moving averages, if it keeps any.
    #[track_caller]
    fn finalize(&self) -> Result<()> {
        self.state().adopt_averages(false)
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

    /// The number of updates so far, as an `i64`. A step that only accumulates its gradients, or
    /// that is skipped for an overflow, does not count.
    fn iterations(&self) -> &Variable {
        &self.state().iterations
    }

    /// The slot called `name` that this optimizer keeps for `variable`, such as Adam's `m` and `v`.
    fn slot(&self, variable: &Variable, name: &str) -> Option<&Variable> {
        self.state().slot(variable, name)
    }
}

macro_rules! pointers {
    ($($type:ty),*) => {$(
        impl<O: Optimizer + ?Sized> Optimizer for $type {
            fn state(&self) -> &State {
                O::state(self)
            }

            fn apply_options(&self, gradients: Vec<Option<Tensor>>) -> Result<()> {
                O::apply_options(self, gradients)
            }
        }
    )*};
}
pointers!(&O, Box<O>, std::sync::Arc<O>);
