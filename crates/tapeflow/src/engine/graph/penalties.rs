//! The terms that layers add to a loss, and how they get out of a trace.

use crate::engine::context::{holding, stacks};
use crate::engine::error::error;
use crate::{DType, Tensor};

pub(crate) fn add_penalty(penalty: Tensor) {
    stacks(|stacks| {
        stacks.penalties.borrow_mut().iter_mut().for_each(|all| all.push(penalty.clone()))
    });
}

pub(crate) fn are_penalties_wanted() -> bool {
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
    pub(crate) count: usize,
    failed: Vec<Tensor>,
}

impl Penalties {
    /// Appends the sound ones among `found` to `results`.
    pub(crate) fn append(found: Vec<Tensor>, results: &mut Vec<Tensor>) -> Self {
        let (sound, failed): (Vec<_>, _) = found.into_iter().partition(|x| x.check().is_ok());
        results.extend_from_slice(&sound);
        Self { count: sound.len(), failed }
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
