//! What a model adds to its loss.

use crate::engine::graph::{add_penalty, collecting_penalties};
use crate::{IntoTensor, Module, Tensor};

/// Adds the scalar `penalty` to the loss, from inside a layer's `forward`. Make it a mean over the
/// batch, as the loss is. Outside [`with_penalties`], as in prediction, it does nothing.
///
/// It works inside a traced function and [`recompute_grad`](crate::recompute_grad), and not inside
/// a traced branch or loop.
pub fn add_loss(penalty: impl IntoTensor) {
    add_penalty(penalty.into_tensor());
}

/// Runs `forward`, and gives its result with the terms that `model` adds to the loss: those of
/// [`add_loss`], and the [regularisers](crate::VariableBuilder::regularizer) of its trainable
/// variables. A `Trainer` does this itself.
pub fn with_penalties<R>(model: &impl Module, forward: impl FnOnce() -> R) -> (R, Vec<Tensor>) {
    let (result, mut penalties) = collecting_penalties(forward);
    for variable in model.trainable_variables() {
        penalties.extend(variable.regularizer().map(|penalty| penalty.call(variable.value())));
    }
    (result, penalties)
}
