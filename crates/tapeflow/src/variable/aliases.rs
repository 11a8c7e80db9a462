//! Which of a traced function's variables are the same one.
//!
//! A trace serves any variables of the right form. But a tape inside it adds up the gradients of
//! all uses of one variable while it is traced. So a trace holds only for arguments that repeat
//! one another, and repeat what the closure captures, just as the first ones did.

use std::cell::RefCell;

use crate::scoped::Defer;
use crate::tensor::{Id, IdMap, IdSet};
use crate::{Tensor, Variable};

thread_local! {
    /// The identity that each variable has given to the innermost function that is being traced,
    /// by the identity of its handle.
    static SEEN: RefCell<Option<IdMap<Id>>> = const { RefCell::new(None) };
}

/// Notes that a closure that is being traced has asked for the identity of a variable.
pub(super) fn note(handle: Id, identity: Id) {
    SEEN.with_borrow_mut(|seen| seen.as_mut().map(|seen| seen.insert(handle, identity)));
}

/// What one variable of an argument is the same as.
#[derive(PartialEq)]
enum Alias {
    Captured(Id),
    /// The first variable of the argument with its identity, which may be itself.
    Argument(usize),
}

/// The sameness of variables that one trace relies on.
pub(crate) struct Aliases {
    /// As `SEEN`, without the stand-ins for the argument.
    seen: IdMap<Id>,
    captured: IdSet,
    of_argument: Vec<Alias>,
}

impl Aliases {
    /// Runs `trace`, which calls a closure on `parameters`.
    pub(crate) fn find<R>(parameters: &[Tensor], trace: impl FnOnce() -> R) -> (R, Self) {
        let (mut outer, mut seen) = (SEEN.replace(Some(IdMap::default())), IdMap::default());
        let restore = Defer(|| seen = SEEN.replace(outer.take()).unwrap_or_default());
        let result = trace();
        drop(restore);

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
