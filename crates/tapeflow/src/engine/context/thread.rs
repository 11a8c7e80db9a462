//! The state of one thread, with helpers that change a part of it for the duration of a call.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use super::Settings;
use crate::engine::autodiff::{Override, Recorder};
use crate::engine::device::Placement;
use crate::engine::graph::trace::Frame;
use crate::engine::op::Origin;
use crate::engine::profiler::{Cost, Profiler};
use crate::engine::tensor::{Id, IdMap};
use crate::engine::variable::{Replicas, StatesSeen};
use crate::{Session, Tensor};

/// The state that every op reads. It has no destructor, so reading it from a thread-local is one
/// load.
pub(crate) struct Flags {
    pub(super) settings: Cell<Settings>,
    /// Set while the library applies ops on behalf of a line of the user's.
    pub(crate) origin: Cell<Option<Origin>>,
    /// These three say whether [`Stacks`] has a trace, an override and a profiler.
    pub(crate) is_tracing: Cell<bool>,
    pub(crate) is_overriding: Cell<bool>,
    pub(crate) is_profiling: Cell<bool>,
    /// How many guards from `enable_check_numerics` are alive.
    pub(crate) numerics_guards: Cell<usize>,
    /// How many of this thread's tapes are recording or paused.
    pub(crate) tapes: Cell<usize>,
    /// How many of those are accumulators.
    pub(crate) accumulators: Cell<usize>,
    /// Whether the program has read a tensor's value, or done anything else that a trace would not
    /// allow, since [`watching_host`](super::watching_host) began.
    pub(super) has_met_host: Cell<bool>,
    /// The tapes' time then. A trace could not use a tape that is older.
    pub(crate) host_watch_start: Cell<u64>,
    /// The number by which tapes know this thread, or 0 until one needs it.
    pub(crate) number: Cell<u32>,
    /// Whether a compiled body is running. Only the outermost one submits a device's work at its end.
    pub(crate) is_executing: Cell<bool>,
    /// What the ops inside the op that is being profiled have cost so far.
    pub(crate) inner_cost: Cell<Cost>,
    /// Where the op that is being profiled ran, if it was given to a backend.
    pub(crate) placement: Cell<Option<Placement>>,
    /// How deep the tracing of custom gradients has gone.
    pub(crate) gradient_depth: Cell<usize>,
    /// How deep the calls, branches and loops of a loaded model have gone.
    pub(crate) import_depth: Cell<usize>,
}

/// The thread's work in progress. Each list has its innermost item last.
#[derive(Default)]
pub(crate) struct Stacks {
    pub(crate) tapes: RefCell<Vec<Rc<Recorder>>>,
    pub(crate) traces: RefCell<Vec<Frame>>,
    /// The variables that the innermost traced function has used: each one's identity, keyed by the
    /// identity of its handle.
    pub(crate) variables_seen: RefCell<Option<IdMap<Id>>>,
    /// Which variables that function has found frozen, and which thawed.
    pub(crate) states_seen: RefCell<Option<StatesSeen>>,
    pub(crate) overrides: RefCell<Vec<Rc<Override>>>,
    /// The sessions that are running or in scope.
    pub(crate) sessions: RefCell<Vec<Session>>,
    pub(crate) profiler: RefCell<Option<Profiler>>,
    /// What layers have added to the loss, while a caller collects that.
    pub(crate) penalties: RefCell<Option<Vec<Tensor>>>,
    /// The other ranks of the job. Only the thread that joined the job may talk to them.
    pub(crate) replicas: RefCell<Option<Rc<dyn Replicas>>>,
}

thread_local! {
    static FLAGS: Flags = const {
        Flags {
            settings: Cell::new(Settings::DEFAULT),
            origin: Cell::new(None),
            is_tracing: Cell::new(false),
            is_overriding: Cell::new(false),
            is_profiling: Cell::new(false),
            numerics_guards: Cell::new(0),
            tapes: Cell::new(0),
            accumulators: Cell::new(0),
            has_met_host: Cell::new(false),
            host_watch_start: Cell::new(0),
            number: Cell::new(0),
            is_executing: Cell::new(false),
            inner_cost: Cell::new(Cost::NOTHING),
            placement: Cell::new(None),
            gradient_depth: Cell::new(0),
            import_depth: Cell::new(0),
        }
    };
    static STACKS: Stacks = Stacks::default();
}

#[inline]
pub(crate) fn flags<R>(visit: impl FnOnce(&Flags) -> R) -> R {
    FLAGS.with(visit)
}

#[inline]
pub(crate) fn flag<T: Copy>(field: impl Fn(&Flags) -> &Cell<T>) -> T {
    flags(|flags| field(flags).get())
}

/// Runs `body` with a flag set to `value`. The flag is put back even if `body` panics.
#[inline]
pub(crate) fn with_flag<T: Copy, R>(
    field: impl Fn(&Flags) -> &Cell<T>,
    value: T,
    body: impl FnOnce() -> R,
) -> R {
    let previous = flags(|flags| field(flags).replace(value));
    let _restore = Defer(|| flags(|flags| field(flags).set(previous)));
    body()
}

/// Calls `visit` on the thread's stacks. Returns the default if the thread is exiting and has
/// dropped them.
#[inline]
pub(crate) fn stacks<R: Default>(visit: impl FnOnce(&Stacks) -> R) -> R {
    STACKS.try_with(visit).unwrap_or_default()
}

/// A copy of one of the stacks.
pub(crate) fn held<T: Clone + Default>(field: impl Fn(&Stacks) -> &RefCell<T>) -> T {
    stacks(|stacks| field(stacks).borrow().clone())
}

/// As [`with_flag`], for one of the stacks.
pub(crate) fn holding<T: Default, R>(
    field: impl Fn(&Stacks) -> &RefCell<T>,
    value: T,
    body: impl FnOnce() -> R,
) -> R {
    let replace = |value| stacks(|stacks| field(stacks).replace(value));
    let mut previous = replace(value);
    let _restore = Defer(|| drop(replace(std::mem::take(&mut previous))));
    body()
}

/// Runs `body` with `item` on top of one of the stacks.
pub(crate) fn pushing<T, R>(
    field: impl Fn(&Stacks) -> &RefCell<Vec<T>>,
    item: T,
    body: impl FnOnce() -> R,
) -> R {
    stacks(|stacks| field(stacks).borrow_mut().push(item));
    let _pop = Defer(|| drop(stacks(|stacks| field(stacks).borrow_mut().pop())));
    body()
}

/// Calls its function when it is dropped.
pub(crate) struct Defer<F: FnMut()>(pub(crate) F);

impl<F: FnMut()> Drop for Defer<F> {
    #[inline]
    fn drop(&mut self) {
        self.0();
    }
}
