//! The terms that layers add to a loss, and how they get out of a trace.

use super::{Traceable, flatten};
use crate::engine::context::{holding, meet_host, stacks};
use crate::engine::error::error;
use crate::{DType, Result, Tensor};

pub(crate) fn add_penalty(penalty: Tensor) {
    meet_host();
    stacks(|stacks| {
        stacks.penalties.borrow_mut().iter_mut().for_each(|all| all.push(penalty.clone()))
    });
}

pub(super) fn are_penalties_wanted() -> bool {
    stacks(|stacks| stacks.penalties.borrow().is_some())
}

/// Runs `body`, and gives what it has passed to [`add_penalty`].
pub(crate) fn collecting_penalties<R>(body: impl FnOnce() -> R) -> (R, Vec<Tensor>) {
    let collect = || (body(), stacks(|stacks| stacks.penalties.take()).unwrap_or_default());
    holding(|stacks| &stacks.penalties, Some(Vec::new()), collect)
}

/// Runs `trace`, whose symbols mean nothing outside it. A penalty among them fails the loss that
/// would have had it.
pub(super) fn refusing_penalties<R>(trace: impl FnOnce() -> R) -> R {
    let (result, strays) = collecting_penalties(trace);
    if !strays.is_empty() {
        let cause =
            "`add_loss` cannot be used in a branch or a loop; return the penalty from there";
        add_penalty(Tensor::failed(DType::F32, error!(Unsupported, "{cause}")));
    }
    result
}

/// The penalties of a traced closure. The sound ones are further results of its body.
pub(crate) struct Penalties {
    pub(super) count: usize,
    failed: Vec<Tensor>,
}

impl Penalties {
    /// Runs `closure` in a trace. Gives the results for its body, what it returned, and its
    /// penalties.
    pub(crate) fn find<R: Traceable>(
        closure: impl FnOnce() -> Result<R>,
    ) -> Result<(Vec<Tensor>, (R, Self))> {
        let (returned, found) = collecting_penalties(closure);
        let returned = returned?;
        let (sound, failed): (Vec<_>, _) = found.into_iter().partition(|x| x.check().is_ok());
        let penalties = Self { count: sound.len(), failed };
        Ok(([flatten(&returned), sound].concat(), (returned, penalties)))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.count == 0 && self.failed.is_empty()
    }

    /// Takes them from the `results` of a call, and adds them as the closure would have.
    pub(crate) fn pass_on(&self, results: &mut Vec<Tensor>) {
        let sound = results.drain(results.len() - self.count..);
        sound.chain(self.failed.iter().cloned()).for_each(add_penalty);
    }
}
