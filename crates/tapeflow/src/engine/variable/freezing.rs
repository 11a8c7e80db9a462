//! Whether a variable is being trained, and which traces depend on that.
//!
//! A tape, an optimizer or a layer inside a traced function asks once, and the answer is fixed in
//! the trace. So each question is noted, and the trace serves only while the answers hold.

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};

use super::Variable;
use crate::engine::context;
use crate::engine::graph::trace::is_tracing;
use crate::engine::tensor::IdMap;

const THAWED: u8 = 0;
const FROZEN: u8 = 1;
/// Frozen in the file that it came from. Tapes pass it by, but an optimizer that is made for it
/// updates it.
const LEFT_OUT: u8 = 2;

/// A variable's state, which is thawed at first.
#[derive(Default)]
pub(super) struct Freeze {
    state: AtomicU8,
    has_been_thawed: AtomicBool,
}

impl Freeze {
    fn get(&self) -> u8 {
        self.state.load(Ordering::Relaxed)
    }
}

impl Clone for Freeze {
    fn clone(&self) -> Self {
        Self { state: self.get().into(), has_been_thawed: false.into() }
    }
}

impl Variable {
    /// Whether tapes watch this variable automatically. They do not while it is
    /// [frozen](crate::Module::set_trainable).
    pub fn trainable(&self) -> bool {
        self.0.role.trainable && self.state() == THAWED
    }

    /// Whether the variable was made trainable, and has been frozen since.
    pub(crate) fn is_frozen(&self) -> bool {
        self.0.role.trainable && self.is_in_frozen_module()
    }

    /// As [`is_frozen`](Self::is_frozen), also for what is never trainable, such as a statistic.
    pub(crate) fn is_in_frozen_module(&self) -> bool {
        self.state() == FROZEN
    }

    /// Whether the variable is trainable again, after a time in which it was not.
    pub(crate) fn is_thawed(&self) -> bool {
        self.trainable() && self.0.freeze.has_been_thawed.load(Ordering::Relaxed)
    }

    pub(crate) fn set_frozen(&self, is_frozen: bool) {
        self.set_state(if is_frozen { FROZEN } else { THAWED });
    }

    /// Makes the variable untrainable until it is thawed, as its file says.
    pub(crate) fn leave_out_of_training(&self) {
        self.set_state(LEFT_OUT);
    }

    #[inline]
    fn state(&self) -> u8 {
        let state = self.0.freeze.get();
        if is_tracing() {
            note(self, Some(state));
        }
        state
    }

    fn set_state(&self, state: u8) {
        if is_tracing() {
            note(self, None);
        }
        let freeze = &self.0.freeze;
        if freeze.state.swap(state, Ordering::Relaxed) != THAWED && state == THAWED {
            freeze.has_been_thawed.store(true, Ordering::Relaxed);
        }
    }
}

/// The state in which a closure first found each variable. It is `None` if the closure set the
/// state before it asked, and so does not depend on it.
pub(crate) type StatesSeen = IdMap<Option<(Variable, u8)>>;

fn note(variable: &Variable, state: Option<u8>) {
    context::stacks(|stacks| {
        if let Some(seen) = &mut *stacks.states_seen.borrow_mut() {
            seen.entry(variable.0.id).or_insert_with(|| Some((variable.clone(), state?)));
        }
    });
}

/// The states that one trace relies on.
pub(crate) struct Freezes(Vec<(Variable, u8)>);

impl Freezes {
    /// Runs `trace`, which calls a closure.
    pub(crate) fn find<R>(trace: impl FnOnce() -> R) -> (R, Self) {
        let noting = || (trace(), context::stacks(|stacks| stacks.states_seen.take()));
        let (result, seen) =
            context::holding(|stacks| &stacks.states_seen, Some(IdMap::default()), noting);
        (result, Self(seen.unwrap_or_default().into_values().flatten().collect()))
    }

    /// Whether the trace is still right.
    pub(crate) fn hold(&self) -> bool {
        self.0.iter().all(|(variable, state)| variable.0.freeze.get() == *state)
    }

    /// Has a function that is tracing a call of this one rely on the same states.
    pub(crate) fn tell_caller(&self) {
        self.0.iter().for_each(|(variable, state)| note(variable, Some(*state)));
    }
}
