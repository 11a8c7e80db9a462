//! Which of a traced function's variables are the same one.
//!
//! One trace serves any variables of the right dtype and shape. But a tape inside the function adds
//! up the gradients of all uses of one variable, and that sum is fixed in the trace. So a trace is
//! valid only for arguments that alias one another, and the captured variables, as the first
//! arguments did.

use crate::engine::context;
use crate::engine::tensor::{Id, IdMap, IdSet};
use crate::{Tensor, Variable};

/// Notes that a closure that is being traced has asked for the identity of a variable.
pub(super) fn note(handle: Id, identity: Id) {
    context::stacks(|stacks| stacks.variables_seen.borrow_mut().as_mut()?.insert(handle, identity));
}

/// Which variable a variable in the argument is an alias of.
#[derive(PartialEq)]
enum Alias {
    Captured(Id),
    /// The position of the first variable in the argument that has the same identity. That may be
    /// the variable's own position.
    Argument(usize),
}

/// The aliasing of variables that one trace relies on.
pub(crate) struct Aliases {
    /// The identity of each variable that the closure used, keyed by the identity of its handle.
    /// The stand-ins for the argument are left out.
    seen: IdMap<Id>,
    captured: IdSet,
    of_argument: Vec<Alias>,
}

impl Aliases {
    /// Runs `trace`, which calls a closure on `parameters`.
    pub(crate) fn find<R>(parameters: &[Tensor], trace: impl FnOnce() -> R) -> (R, Self) {
        let noting = || (trace(), context::stacks(|stacks| stacks.variables_seen.take()));
        let (result, seen) =
            context::holding(|stacks| &stacks.variables_seen, Some(IdMap::default()), noting);
        let mut seen = seen.unwrap_or_default();

        parameters.iter().for_each(|parameter| _ = seen.remove(&parameter.id()));
        let captured = seen.values().copied().collect();
        (result, Self { of_argument: aliases_among(parameters, &captured), seen, captured })
    }

    /// Whether the trace is right for the variables whose handles are among `arguments`.
    pub(crate) fn hold_for(&self, arguments: &[Tensor]) -> bool {
        self.of_argument.is_empty() || self.of_argument == aliases_among(arguments, &self.captured)
    }

    /// Tells a function that is tracing a call of this one which variables the call captures, and
    /// which are among its `arguments`.
    pub(crate) fn tell_caller(&self, arguments: &[Tensor]) {
        self.seen.iter().for_each(|(&handle, &identity)| note(handle, identity));
        for variable in arguments.iter().filter_map(Variable::of_handle) {
            note(variable.handle_id(), variable.identity());
        }
    }
}

fn aliases_among(tensors: &[Tensor], captured: &IdSet) -> Vec<Alias> {
    let mut first_places = IdMap::default();
    let alias = |(place, variable): (usize, &Variable)| match variable.identity() {
        identity if captured.contains(&identity) => Alias::Captured(identity),
        identity => Alias::Argument(*first_places.entry(identity).or_insert(place)),
    };
    tensors.iter().filter_map(Variable::of_handle).enumerate().map(alias).collect()
}
