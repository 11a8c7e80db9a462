//! What a model adds to its loss.

use crate::engine::context::{holding, stacks};
use crate::{IntoTensor, Module, Tensor};

/// Adds the scalar `penalty` to the loss, from inside a layer's `forward`. Make it a mean over the
/// batch, as the loss is. Outside [`with_penalties`], as in prediction, it does nothing.
pub fn add_loss(penalty: impl IntoTensor) {
    let penalty = penalty.into_tensor();
    stacks(|stacks| {
        if let Some(penalties) = &mut *stacks.penalties.borrow_mut() {
            penalties.push(penalty);
        }
    });
}

/// Runs `forward`, and gives its result with the terms that `model` adds to the loss: those of
/// [`add_loss`], and the [regularisers](crate::VariableBuilder::regularizer) of its trainable
/// variables. A `Trainer` does this itself.
pub fn with_penalties<R>(model: &impl Module, forward: impl FnOnce() -> R) -> (R, Vec<Tensor>) {
    let collect = || (forward(), stacks(|stacks| stacks.penalties.take()).unwrap_or_default());
    let (result, mut penalties) = holding(|stacks| &stacks.penalties, Some(Vec::new()), collect);
    for variable in model.trainable_variables() {
        penalties.extend(variable.regularizer().map(|penalty| penalty.call(variable.value())));
    }
    (result, penalties)
}
