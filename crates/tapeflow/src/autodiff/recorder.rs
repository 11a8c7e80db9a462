//! The tapes that are recording on this thread, and how ops and variables report to them.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use smallvec::{SmallVec, smallvec};

use super::log::{Log, Node, Record};
use crate::op::{OpRef, Origin};
use crate::{Tensor, Variable, ops};

/// The part of a tape that ops write to.
pub(super) struct Recorder {
    pub(super) log: RefCell<Log>,
    pub(super) pauses: Cell<usize>,
    pub(super) watches_variables: Cell<bool>,
}

thread_local! {
    static ACTIVE: RefCell<Vec<Rc<Recorder>>> = const { RefCell::new(Vec::new()) };
}

impl Recorder {
    pub(super) fn start() -> Rc<Self> {
        let recorder = Rc::new(Self {
            log: RefCell::default(),
            pauses: Cell::new(0),
            watches_variables: Cell::new(true),
        });
        // This fails only while the thread exits, and then the tape reports its sources unconnected.
        let _ = ACTIVE.try_with(|active| active.borrow_mut().push(recorder.clone()));
        recorder
    }

    pub(super) fn stop(self: &Rc<Self>) {
        let _ =
            ACTIVE.try_with(|active| active.borrow_mut().retain(|other| !Rc::ptr_eq(other, self)));
    }

    /// The node of a variable that is being used, if this tape watches it or starts to now.
    fn access(&self, variable: &Variable) -> Option<Node> {
        let mut log = self.log.borrow_mut();
        if self.watches_variables.get() && variable.trainable() {
            Some(log.watch_variable(variable))
        } else {
            log.node(variable.id())
        }
    }
}

/// Visits each tape that is recording and not paused.
#[inline]
pub(super) fn for_each_recording(visit: impl FnMut(&Rc<Recorder>)) {
    let _ = ACTIVE.try_with(|active| {
        active.borrow().iter().filter(|recorder| recorder.pauses.get() == 0).for_each(visit);
    });
}

/// Runs `body` unseen by the tapes that exist now.
pub(crate) fn without_recording<R>(body: impl FnOnce() -> R) -> R {
    let mut pauses = SmallVec::<[_; 4]>::new();
    for_each_recording(|recorder| pauses.push(super::Paused::new(recorder)));
    body()
}

/// The records of an op that is about to run, one for each tape that follows any of its inputs.
pub(crate) struct Pending(SmallVec<[(Rc<Recorder>, Record); 1]>);

impl Pending {
    #[inline]
    pub(crate) fn begin(op: &OpRef, inputs: &[Tensor], origin: Origin) -> Self {
        let mut records = SmallVec::new();
        for_each_recording(|recorder| {
            let log = recorder.log.borrow();
            let nodes: SmallVec<_> = inputs.iter().map(|input| log.node(input.id())).collect();
            if nodes.iter().any(Option::is_some) {
                records.push((recorder.clone(), Record::begin(op, origin, inputs, nodes)));
            }
        });
        Self(records)
    }

    #[inline]
    pub(crate) fn finish(mut self, outputs: &[Tensor]) {
        if outputs.iter().any(|output| output.dtype().is_differentiable()) {
            while let Some((recorder, record)) = self.0.pop() {
                recorder.log.borrow_mut().append(record, outputs);
            }
        }
    }
}

/// Tells the tapes that `value` is a read of `variable`.
pub(crate) fn note_read(variable: &Variable, value: &Tensor, origin: Origin) {
    for_each_recording(|recorder| {
        if let Some(node) = recorder.access(variable) {
            let value = std::slice::from_ref(value);
            let record =
                Record::begin(&OpRef::Static(&ops::Identity), origin, value, smallvec![Some(node)]);
            recorder.log.borrow_mut().append(record, value);
        }
    });
}

/// Tells the tapes that `variable` is being updated, which watches it as a read does.
pub(crate) fn note_access(variable: &Variable) {
    for_each_recording(|recorder| _ = recorder.access(variable));
}
