//! The tapes that are recording on this thread, and how ops and variables report to them.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use smallvec::SmallVec;

use super::clock::{self, Recording, Time};
use super::forward::{self, Tangents};
use super::lineage::{Lineage, Use};
use super::log::Log;
use super::records::Node;
use crate::engine::context::{self, Defer};
use crate::engine::error::ensure;
use crate::engine::nest::Leaf;
use crate::engine::op::{OpRef, Origin};
use crate::engine::ops;
use crate::engine::tensor::Id;
use crate::{Result, Tensor, Variable};

/// The part of a tape, or of an accumulator, that ops write to.
pub(crate) struct Recorder {
    pub(super) log: RefCell<Log>,
    /// What an accumulator keeps in place of a log.
    pub(super) tangents: Option<RefCell<Tangents>>,
    pub(super) pauses: Cell<usize>,
    /// Whether a branch, a loop or a function is being traced out of this tape's sight.
    is_shut_out: Cell<bool>,
    pub(super) watches_variables: Cell<bool>,
    recording: Cell<Option<Recording>>,
    /// When the tape started, or was last reset.
    start: Cell<Time>,
    /// The periods in which the user paused the tape.
    pub(super) gaps: RefCell<Vec<Range<Time>>>,
}

impl Recorder {
    pub(super) fn start(log: Log, tangents: Option<Tangents>) -> Rc<Self> {
        context::flags(|flags| {
            flags.accumulators.update(|count| count + usize::from(tangents.is_some()))
        });
        let recording = Recording::start();
        let recorder = Rc::new(Self {
            log: RefCell::new(log),
            pauses: Cell::new(0),
            is_shut_out: Cell::new(false),
            watches_variables: Cell::new(tangents.is_none()),
            tangents: tangents.map(RefCell::new),
            start: Cell::new(recording.start),
            recording: Cell::new(Some(recording)),
            gaps: RefCell::default(),
        });
        context::stacks(|stacks| stacks.tapes.borrow_mut().push(recorder.clone()));
        recorder
    }

    pub(super) fn stop(self: &Rc<Self>) {
        if self.recording.take().is_some() && self.tangents.is_some() {
            context::flags(|flags| flags.accumulators.update(|count| count - 1));
        }
        context::stacks(|stacks| {
            stacks.tapes.borrow_mut().retain(|other| !Rc::ptr_eq(other, self))
        });
    }

    pub(super) fn reset(&self) {
        self.log.take();
        self.start.set(clock::tick());
    }

    pub(super) fn started_after(&self, other: &Self) -> bool {
        self.start.get() > other.start.get()
    }

    /// Fails if the tape has missed something that the gradient of `targets` for `sources` needs: a
    /// failed call of `watch`, or work on another thread.
    pub(super) fn check_complete(&self, targets: &[Leaf], sources: &[Leaf]) -> Result<()> {
        let log = self.log.borrow();
        log.bad_watch.clone().map_or(Ok(()), Err)?;
        let uses = targets.iter().filter_map(|target| match target {
            Leaf::Tensor(tensor) => tensor.lineage(),
            Leaf::Variable(_) => None,
        });
        let uses: Vec<_> = uses.flat_map(Lineage::uses).filter(|used| self.missed(used)).collect();
        if uses.is_empty() {
            return Ok(());
        }

        let is_used = |id| uses.iter().any(|used| used.ids.contains(&id));
        let mut is_behind = vec![false; log.node_count()];
        log.records_behind(log.nodes_where(is_used), |node, _| {
            is_behind[node] = true;
            true
        });
        for (position, source) in sources.iter().enumerate() {
            let is_cut_off = match (log.node(source.id()), source) {
                (Some(node), _) => is_behind[node],
                (None, Leaf::Variable(variable)) => {
                    self.would_watch(variable) && is_used(variable.id())
                }
                (None, Leaf::Tensor(_)) => false,
            };
            ensure!(
                !is_cut_off,
                Unconnected,
                "a part of the target was computed on another thread from source {position}, \
                 {source}, and a tape records only its own thread. Compute that part on this \
                 thread, or give the other thread a tape of its own and add up the gradients. If \
                 the part is meant as a constant, wrap it in `stop_gradient`"
            );
        }
        Ok(())
    }

    /// As [`check_complete`](Self::check_complete), for an accumulator. It has forgotten most of the
    /// tensors that it followed, so a use of any counts.
    pub(super) fn check_no_use_missed(&self, target: &Tensor, primals: &[Id]) -> Result<()> {
        let matters =
            |used: &Use| used.has_tensors || primals.iter().any(|id| used.ids.contains(id));
        let mut uses = target.lineage().into_iter().flat_map(Lineage::uses);
        ensure!(
            !uses.any(|used| self.missed(used) && matters(used)),
            Unconnected,
            "a part of the target was computed on another thread, and an accumulator follows only \
             its own. Compute that part on this thread. If it is meant as a constant, wrap it in \
             `stop_gradient`"
        );
        Ok(())
    }

    /// Whether the tape would have recorded `used`, had that been on its own thread.
    fn missed(&self, used: &Use) -> bool {
        let (first, last) = (*used.times.start().max(&self.start.get()), *used.times.end());
        let covers = |gap: &Range<Time>| gap.contains(&first) && gap.contains(&last);
        used.thread != clock::this_thread()
            && first <= last
            && !self.gaps.borrow().iter().any(covers)
    }

    /// Fails while the tape cannot see the ops that are being applied.
    pub(super) fn check_in_sight(&self) -> Result<()> {
        if self.start.get() <= context::flag(|flags| &flags.host_watch_start) {
            context::meet_host();
        }
        ensure!(
            !self.is_shut_out.get(),
            InvalidArgument,
            "a tape from outside a traced branch, loop or recomputation cannot be used inside it; \
             start a tape there, or use `stop_gradient`"
        );
        Ok(())
    }

    fn would_watch(&self, variable: &Variable) -> bool {
        self.watches_variables.get() && variable.trainable()
    }

    /// The node of a variable that is being used, if this tape watches it or starts to now.
    fn access(&self, variable: &Variable) -> Option<Node> {
        let mut log = self.log.borrow_mut();
        if self.would_watch(variable) {
            Some(log.watch_variable(variable))
        } else {
            log.node(variable.id())
        }
    }
}

/// Visits each tape that is recording and not paused.
#[inline]
pub(super) fn for_each_recording(visit: impl FnMut(&Rc<Recorder>)) {
    context::stacks(|stacks| {
        stacks.tapes.borrow().iter().filter(|recorder| recorder.pauses.get() == 0).for_each(visit);
    });
}

/// Whether a tape is recording.
pub(crate) fn is_taping() -> bool {
    let mut is_taping = false;
    for_each_recording(|recorder| is_taping |= recorder.tangents.is_none());
    is_taping
}

/// Whether a tape is recording, or an accumulator is computing tangents.
pub(super) fn is_recording() -> bool {
    let mut is_recording = false;
    for_each_recording(|_| is_recording = true);
    is_recording
}

/// Whether a tape would record an op on one of `tensors`, or a read of a variable whose handle is
/// one.
pub(super) fn any_tape_follows(tensors: &[Tensor]) -> bool {
    let mut follows = false;
    for_each_recording(|recorder| {
        let log = recorder.log.borrow();
        follows |= tensors.iter().any(|tensor| match Variable::of_handle(tensor) {
            Some(variable) => recorder.would_watch(variable) || log.node(variable.id()).is_some(),
            None => log.node(tensor.id()).is_some(),
        });
    });
    follows
}

/// Runs `body` unseen by the tapes that exist now.
pub(crate) fn without_recording<R>(body: impl FnOnce() -> R) -> R {
    fn pause() -> impl Sized {
        let mut pauses = SmallVec::<[_; 4]>::new();
        for_each_recording(|recorder| pauses.push(super::Paused::new(recorder)));
        pauses
    }
    let _resume = pause();
    body()
}

/// As [`without_recording`], for a body that is being traced. Using one of the paused tapes inside
/// the body is an error.
pub(crate) fn shutting_out_tapes<R>(body: impl FnOnce() -> R) -> R {
    fn shut_out() -> impl Sized {
        let mut tapes = Vec::new();
        for_each_recording(|recorder| tapes.push(recorder.clone()));
        tapes.iter().for_each(|tape| tape.is_shut_out.set(true));
        Defer(move || tapes.iter().for_each(|tape| tape.is_shut_out.set(false)))
    }
    let _readmit = shut_out();
    without_recording(body)
}

/// The records of an op that is about to run, one for each tape that follows any of its inputs.
#[derive(Default)]
pub(crate) struct Pending(SmallVec<[(Rc<Recorder>, usize); 4]>);

impl Pending {
    #[inline]
    pub(crate) fn begin(&mut self, op: &OpRef, inputs: &[Tensor], origin: Origin) {
        for_each_recording(|recorder| {
            let node = |log: &Log, input: &Tensor| log.node(input.id());
            if let Some(number) = recorder.log.borrow_mut().begin(op, origin, inputs, node) {
                self.0.push((recorder.clone(), number));
            }
        });
    }

    /// `outputs` is empty if the op failed.
    #[inline(always)]
    pub(crate) fn finish(&self, outputs: &[Tensor]) {
        for (recorder, number) in &self.0 {
            recorder.log.borrow_mut().finish(*number, outputs);
        }
    }
}

/// Tells the tapes that `value` is a read of `variable`.
pub(crate) fn note_read(variable: &Variable, value: &mut Tensor, origin: Origin) {
    mark_read(variable, value);
    let value = std::slice::from_ref(value);
    for_each_recording(|recorder| {
        let node = recorder.access(variable);
        let mut log = recorder.log.borrow_mut();
        if let Some(number) =
            log.begin(&OpRef::Static(&ops::PassOn::Identity), origin, value, |_, _| node)
        {
            log.finish(number, value);
        }
    });
}

/// Has the tapes treat `value` as `variable` itself, with no record of the read.
pub(crate) fn note_alias(variable: &Variable, value: &mut Tensor) {
    mark_read(variable, value);
    for_each_recording(|recorder| {
        if let Some(node) = recorder.access(variable).filter(|_| value.dtype().is_differentiable())
        {
            recorder.log.borrow_mut().alias(value.id(), node);
        }
    });
}

/// Gives the read its tangents, and a lineage so that the tapes of other threads can notice it.
#[inline]
fn mark_read(variable: &Variable, value: &mut Tensor) {
    forward::note_read(variable, value);
    if value.has_value()
        && let Some(lineage) = Lineage::of_read(variable)
    {
        lineage.pass_to(std::slice::from_mut(value));
    }
}

/// Tells the tapes that `variable` is being updated, which watches it as a read does.
pub(crate) fn note_access(variable: &Variable) {
    for_each_recording(|recorder| _ = recorder.access(variable));
}
