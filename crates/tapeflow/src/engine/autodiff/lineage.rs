//! Finding out that a target was computed in part on another thread, out of its tape's sight.
//!
//! While a tape records on one thread, what another thread computes from a variable, or from a
//! tensor that a tape follows, carries a [`Lineage`]: the list of those uses. Ops pass it on, and a
//! tape refuses a target whose lineage leads to a source. Data that comes from no such value has no
//! lineage, and neither has anything in a program with one thread.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use super::clock::{self, Recording, Thread, Time};
use crate::engine::error::ensure;
use crate::engine::tensor::Id;
use crate::{Result, Tensor, Variable};

/// The most uses that a lineage keeps apart before it merges some. This bounds the work of each op.
const MAX_USES: usize = 256;

/// What the tapes have noted on a tensor's value.
#[derive(Default)]
pub(crate) struct Marks {
    /// The thread whose tape has followed the value, or `SEVERAL`.
    follower: AtomicU32,
    /// The lineage, and the identity that it belongs to. Other tensors may share the value.
    lineage: Option<(Id, Lineage)>,
    /// Tells accumulators, by its end, that the value's tangents are no longer needed.
    life: Option<Arc<()>>,
}

const NOBODY: Thread = 0;
const SEVERAL: Thread = Thread::MAX;

impl Marks {
    /// Notes that a tape of this thread follows the value.
    #[inline]
    pub(super) fn follow(&self) {
        if self.follower.load(Relaxed) != clock::this_thread() {
            let follower =
                if self.is_followed_elsewhere() { SEVERAL } else { clock::this_thread() };
            self.follower.store(follower, Relaxed);
        }
    }

    pub(super) fn life(&self) -> Option<&Arc<()>> {
        self.life.as_ref()
    }

    #[inline]
    fn is_followed_elsewhere(&self) -> bool {
        ![NOBODY, clock::this_thread()].contains(&self.follower.load(Relaxed))
    }
}

impl Clone for Marks {
    fn clone(&self) -> Self {
        Self {
            follower: self.follower.load(Relaxed).into(),
            lineage: self.lineage.clone(),
            life: self.life.clone(),
        }
    }
}

/// A thread's use of tensors or variables while a tape was recording on another thread.
#[derive(Clone)]
pub(super) struct Use {
    pub(super) thread: Thread,
    /// One identity, unless neighbouring uses were merged to shorten a lineage.
    pub(super) ids: RangeInclusive<Id>,
    pub(super) times: RangeInclusive<Time>,
    /// Whether any of them is a tensor.
    pub(super) has_tensors: bool,
}

impl Use {
    fn now(id: Id) -> Self {
        let time = clock::now();
        Self {
            thread: clock::name_this_thread(),
            ids: id..=id,
            times: time..=time,
            has_tensors: false,
        }
    }

    /// Widens this to take in `next`, which sorts after it.
    fn join(&mut self, next: &Self) {
        self.has_tensors |= next.has_tensors;
        self.ids = *self.ids.start()..=*self.ids.end().max(next.ids.end());
        self.times =
            *self.times.start().min(next.times.start())..=*self.times.end().max(next.times.end());
    }
}

/// The uses that a tensor was computed from.
#[derive(Clone)]
pub(crate) struct Lineage(Arc<Vec<Use>>);

impl Lineage {
    /// The lineage of what an op computes from `inputs`.
    #[inline]
    pub(crate) fn of_inputs(inputs: &[Tensor]) -> Option<Self> {
        let is_marked =
            |x: &Tensor| x.marks().lineage.is_some() || x.marks().is_followed_elsewhere();
        inputs.iter().any(is_marked).then(|| Self::gather(inputs)).flatten()
    }

    /// The lineage of a read of `variable`.
    #[inline]
    pub(super) fn of_read(variable: &Variable) -> Option<Self> {
        clock::others_are_recording().then(|| Self(Arc::new(vec![Use::now(variable.id())])))
    }

    /// Whether anything that is computed from `arguments` and from variables could get a lineage.
    #[inline]
    pub(crate) fn may_arise(arguments: &[Tensor]) -> bool {
        clock::others_are_recording() || arguments.iter().any(|x| x.lineage().is_some())
    }

    /// The lineage of what is computed from `inputs`, where a handle stands for a read.
    #[cold]
    pub(crate) fn gather<'a>(inputs: impl IntoIterator<Item = &'a Tensor>) -> Option<Self> {
        let (is_watched, mut uses) = (clock::others_are_recording(), Vec::new());
        for input in inputs {
            uses.extend_from_slice(input.lineage().map_or(&[], Self::uses));
            match Variable::of_handle(input) {
                Some(variable) if is_watched => uses.push(Use::now(variable.id())),
                None if is_watched && input.marks().is_followed_elsewhere() => {
                    uses.push(Use { has_tensors: true, ..Use::now(input.id()) });
                }
                _ => {}
            }
        }
        Self::of_uses(uses)
    }

    fn of_uses(mut uses: Vec<Use>) -> Option<Self> {
        // No tape that is still recording can have missed an earlier use.
        let start = clock::earliest_start();
        uses.retain(|used| *used.times.end() >= start);
        uses.sort_by_key(|used| (used.thread, *used.ids.start()));
        join_where(&mut uses, |earlier, next| earlier.ids.contains(next.ids.start()));
        if uses.len() > MAX_USES {
            // A merged use also covers the identities in between, so only the nearest are merged.
            let gap = |earlier: &Use, next: &Use| earlier.ids.end().distance_to(*next.ids.start());
            let mut gaps: Vec<_> = uses.windows(2).map(|pair| gap(&pair[0], &pair[1])).collect();
            let median = *gaps.select_nth_unstable(uses.len() / 2).1;
            join_where(&mut uses, |earlier, next| gap(earlier, next) <= median);
        }
        (!uses.is_empty()).then(|| Self(Arc::new(uses)))
    }

    pub(super) fn uses(&self) -> &[Use] {
        &self.0
    }

    /// Gives this lineage to those of `outputs` that can carry a gradient.
    #[cold]
    pub(crate) fn pass_to(&self, outputs: &mut [Tensor]) {
        for output in outputs.iter_mut().filter(|output| output.dtype().is_differentiable()) {
            output.set_lineage(Some(self.clone()));
        }
    }
}

/// Makes other threads note their uses while this thread traces. Otherwise the trace would silently
/// keep what they compute from a variable as a constant, with no gradient and no updates.
pub(crate) struct ThreadWatch(Recording);

impl ThreadWatch {
    pub(crate) fn start() -> Self {
        Self(Recording::start())
    }

    /// Fails if another thread has computed `captured` from a variable since the start.
    pub(crate) fn check(&self, captured: &Tensor) -> Result<()> {
        let is_missed =
            |used: &Use| used.thread != clock::this_thread() && *used.times.end() >= self.0.start;
        ensure!(
            !captured.lineage().is_some_and(|lineage| lineage.uses().iter().any(is_missed)),
            Unconnected,
            "a part of the graph was computed on another thread from a variable or a watched \
             tensor, and a trace records only its own thread. Compute that part on this thread, \
             or pass it as an argument. If it is meant as a constant, wrap it in `stop_gradient`"
        );
        Ok(())
    }
}

/// Joins each use to the one before it, if both are of one thread and `should_join` says so.
fn join_where(uses: &mut Vec<Use>, mut should_join: impl FnMut(&Use, &Use) -> bool) {
    uses.dedup_by(|next, earlier| {
        let joins = earlier.thread == next.thread && should_join(earlier, next);
        if joins {
            earlier.join(next);
        }
        joins
    });
}

impl Tensor {
    #[inline]
    pub(crate) fn lineage(&self) -> Option<&Lineage> {
        let (owner, lineage) = self.marks().lineage.as_ref()?;
        (*owner == self.id()).then_some(lineage)
    }

    /// Lets accumulators notice when this new tensor, with all its clones, is dropped.
    pub(crate) fn begin_life(&mut self) {
        if self.dtype().is_differentiable()
            && self.has_value()
            && let Some(marks) = self.marks_mut()
        {
            marks.life = Some(Arc::default());
        }
    }

    fn set_lineage(&mut self, lineage: Option<Lineage>) {
        let id = self.id();
        if let Some(marks) = self.marks_mut() {
            marks.lineage = lineage.map(|lineage| (id, lineage));
        }
    }

    /// Removes the uses of `inputs` from the lineage, because a custom rule supplies their
    /// gradients.
    pub(super) fn forget_uses_of(&mut self, inputs: &[Tensor]) {
        let Some(lineage) = self.lineage() else { return };
        let is_input =
            |used: &Use| inputs.iter().any(|input| used.ids == (input.id()..=input.id()));
        let others = lineage.uses().iter().filter(|used| !is_input(used)).cloned().collect();
        self.set_lineage(Lineage::of_uses(others));
    }
}
