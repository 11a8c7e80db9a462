//! What a fit calls as it goes.

use super::run::Run;
use crate::{Result, Variable};

/// Code that a fit calls at its start, after each step, around each epoch and at its end. Callbacks
/// are called in the order in which they were added, on every rank. An error ends the fit, once
/// the other callbacks have seen that step or epoch. A timeout does not break a callback off.
///
/// ```
/// use tapeflow::train::{Callback, Run};
///
/// struct GoodEnough(f64);
///
/// impl Callback for GoodEnough {
///     fn on_epoch_end(&mut self, run: &mut Run) -> tapeflow::Result<()> {
///         if run.measures().get("val_accuracy")? >= self.0 {
///             run.stop();
///         }
///         Ok(())
///     }
/// }
/// ```
#[allow(unused_variables, reason = "the names document the hooks")]
#[diagnostic::on_unimplemented(note = "write `impl Callback for {Self}`, with the hooks it needs")]
pub trait Callback {
    /// The variables that a checkpoint must keep for this callback, under names that say what they
    /// mean. It is asked first. Those that the checkpoint has are restored before
    /// [`on_start`](Self::on_start), and the others stay as they are.
    fn state(&mut self, run: &Run) -> Result<Vec<(String, Variable)>> {
        Ok(Vec::new())
    }

    /// Before the first step, and after a checkpoint has been restored.
    fn on_start(&mut self, run: &mut Run) -> Result<()> {
        Ok(())
    }

    /// Before an epoch, or before the rest of one that a checkpoint had begun.
    fn on_epoch_start(&mut self, run: &mut Run) -> Result<()> {
        Ok(())
    }

    /// After each step.
    fn on_step_end(&mut self, run: &mut Run) -> Result<()> {
        Ok(())
    }

    /// Before validation.
    fn on_validation_start(&mut self, run: &mut Run) -> Result<()> {
        Ok(())
    }

    /// After validation, even one that has failed.
    fn on_validation_end(&mut self, run: &mut Run) -> Result<()> {
        Ok(())
    }

    /// After an epoch and its validation, and before its checkpoint.
    fn on_epoch_end(&mut self, run: &mut Run) -> Result<()> {
        Ok(())
    }

    /// After the last checkpoint, even if the run has failed.
    fn on_end(&mut self, run: &mut Run) -> Result<()> {
        Ok(())
    }

    /// Puts the run where a checkpoint left it.
    #[doc(hidden)]
    fn restore(
        &mut self,
        run: &mut Run,
        batches: &dyn Fn() -> Result<Option<usize>>,
    ) -> Result<()> {
        Ok(())
    }

    /// Called when all callbacks have seen a step or an epoch, so that the run could go on from
    /// here. With `is_due`, an epoch or the run has ended.
    #[doc(hidden)]
    fn save(&mut self, run: &Run, is_due: bool) -> Result<()> {
        Ok(())
    }

    /// What is to draw the training step.
    #[cfg(feature = "files")]
    #[doc(hidden)]
    fn draw(&mut self, draw: &dyn Fn(&crate::summary::Writer) -> Result<()>) {}
}

macro_rules! pointers {
    (@plain $($hook:ident),*) => {$(
        fn $hook(&mut self, run: &mut Run) -> Result<()> {
            C::$hook(self, run)
        }
    )*};
    ($($type:ty),*) => {$(
        impl<C: Callback + ?Sized> Callback for $type {
            pointers!(@plain on_start, on_epoch_start, on_step_end, on_epoch_end, on_end);
            pointers!(@plain on_validation_start, on_validation_end);

            fn state(&mut self, run: &Run) -> Result<Vec<(String, Variable)>> {
                C::state(self, run)
            }

            fn restore(
                &mut self,
                run: &mut Run,
                batches: &dyn Fn() -> Result<Option<usize>>,
            ) -> Result<()> {
                C::restore(self, run, batches)
            }

            fn save(&mut self, run: &Run, is_due: bool) -> Result<()> {
                C::save(self, run, is_due)
            }

            #[cfg(feature = "files")]
            fn draw(&mut self, draw: &dyn Fn(&crate::summary::Writer) -> Result<()>) {
                C::draw(self, draw);
            }
        }
    )*};
}
// A callback that is lent can be read after the fit.
pointers!(&mut C, Box<C>);
