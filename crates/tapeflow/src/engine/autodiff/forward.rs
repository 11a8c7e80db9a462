//! Forward mode: how accumulators keep tangents, and compute them as ops go through the door.

use std::rc::Rc;
use std::sync::{Arc, Weak};

use super::Paused;
use super::recorder::{Recorder, for_each_recording};
use super::tangents::{through_control, through_op};
use crate::engine::context;
use crate::engine::control::Control;
use crate::engine::op::{OpRef, Origin, Several, enter};
use crate::engine::tensor::{Id, IdMap, IdSet};
use crate::{Result, Tensor, Variable};

/// A value with its tangent, if it depends on a primal.
#[derive(Clone)]
pub(crate) struct Dual {
    pub(crate) value: Tensor,
    pub(crate) tangent: Option<Tensor>,
}

impl Dual {
    pub(crate) fn constant(value: Tensor) -> Self {
        Self { value, tangent: None }
    }
}

/// One accumulator's tangents, by the identities of their values.
#[derive(Default)]
pub(super) struct Tangents {
    /// Each has a pointer that dies with its value, unless it is to be kept for good.
    known: IdMap<(Tensor, Option<Weak<()>>)>,
    /// How many more bytes may be added before those of dead values are looked for.
    allowance: usize,
    /// For each [`CaptureWatch`](super::CaptureWatch) that is open, the values whose tangents come
    /// from its inputs alone.
    pub(super) enclosed: Vec<IdSet>,
}

impl Tangents {
    pub(super) fn add_primal(&mut self, id: Id, tangent: Tensor) {
        self.known.insert(id, (tangent, None));
    }

    fn insert(&mut self, value: &Tensor, tangent: Tensor) {
        /// What an entry takes besides its elements.
        const OVERHEAD: usize = 256;
        const LEAST_ALLOWANCE: usize = 16 << 10;

        let bytes =
            |x: &Tensor| OVERHEAD + x.spec_unchecked().shape.len().unwrap_or(0) * x.dtype().width();
        if self.allowance < bytes(&tangent) {
            self.known
                .retain(|_, (_, life)| life.as_ref().is_none_or(|life| life.strong_count() > 0));
            // So the dead never take more than the living, and looking for them costs little.
            self.allowance =
                self.known.values().map(|(own, _)| bytes(own)).sum::<usize>().max(LEAST_ALLOWANCE);
        }
        self.allowance = self.allowance.saturating_sub(bytes(&tangent));
        value.marks().follow();
        self.known.insert(value.id(), (tangent, value.marks().life().map(Arc::downgrade)));
    }
}

impl Recorder {
    /// The tangent of a tensor or a variable, if this is an accumulator that has one.
    pub(super) fn tangent_of(&self, id: Id) -> Option<Tensor> {
        Some(self.tangents.as_ref()?.borrow().known.get(&id)?.0.clone())
    }

    pub(super) fn set_tangent(&self, value: &Tensor, tangent: Tensor) {
        self.tangents
            .iter()
            .for_each(|tangents| tangents.borrow_mut().insert(value, tangent.clone()));
    }

    /// `inputs` with their tangents, if any has one. A handle has that of its variable.
    fn duals_of(&self, inputs: &[Tensor]) -> Option<Vec<Dual>> {
        self.tangents.as_ref()?;
        let tangent =
            |x: &Tensor| self.tangent_of(Variable::of_handle(x).map_or(x.id(), Variable::id));
        let dual = |x: &Tensor| Dual { value: x.clone(), tangent: tangent(x) };
        inputs.iter().any(|x| tangent(x).is_some()).then(|| inputs.iter().map(dual).collect())
    }

    /// Has `compute` give some outputs of `inputs` with their tangents, unseen by this accumulator,
    /// which then keeps those.
    pub(super) fn computing(
        self: &Rc<Self>,
        inputs: &[Tensor],
        compute: impl FnOnce() -> Result<Vec<Dual>>,
    ) -> Result<Vec<Tensor>> {
        let paused = Paused::new(self);
        let outputs = compute()?;
        drop(paused);
        if let Some(tangents) = &self.tangents {
            let Tangents { known, enclosed, .. } = &mut *tangents.borrow_mut();
            let id = |x: &Tensor| Variable::of_handle(x).map_or(x.id(), Variable::id);
            for enclosed in enclosed {
                if inputs
                    .iter()
                    .map(id)
                    .all(|id| enclosed.contains(&id) || !known.contains_key(&id))
                {
                    enclosed.extend(outputs.iter().map(|output| output.value.id()));
                }
            }
        }
        let keep = |Dual { value, tangent }| {
            tangent.into_iter().for_each(|tangent| self.set_tangent(&value, tangent));
            value
        };
        Ok(outputs.into_iter().map(keep).collect())
    }
}

/// Whether this thread has an accumulator.
#[inline]
pub(crate) fn is_accumulating() -> bool {
    context::flag(|flags| &flags.accumulators) > 0
}

/// The accumulators that have a tangent for any of `inputs`, from the oldest, each with those.
fn followers(inputs: &[Tensor]) -> Vec<(Rc<Recorder>, Vec<Dual>)> {
    let mut found = Vec::new();
    for_each_recording(|recorder| {
        found.extend(recorder.duals_of(inputs).map(|duals| (recorder.clone(), duals)))
    });
    found
}

pub(super) fn innermost_follower(inputs: &[Tensor]) -> Option<(Rc<Recorder>, Vec<Dual>)> {
    is_accumulating().then(|| followers(inputs).pop()).flatten()
}

/// Has `perform` apply `op`, and the accumulators compute the tangents of its outputs.
pub(crate) fn with_tangents(
    op: &OpRef,
    inputs: &mut [Tensor],
    origin: Origin,
    perform: impl FnOnce(&mut [Tensor]) -> Result<Several<Tensor>>,
) -> Result<Several<Tensor>> {
    let mut followers = if op.blocks_gradients() { Vec::new() } else { followers(inputs) };
    let given = inputs.to_vec();
    if let Some(control) = op.downcast::<Control>()
        && let Some((innermost, duals)) = followers.pop()
    {
        // The op that takes this one's place comes here again for the other accumulators.
        let compute = || through_control(control, &duals, origin, || enter(op, inputs, origin));
        return innermost.computing(&given, compute).map(Several::from);
    }
    if followers.is_empty() {
        drop(given);
        return perform(inputs);
    }
    let outputs = perform(inputs)?;
    // Each accumulator sees the tangents of the later ones computed, and not the other way round.
    let mut pauses: Vec<_> = followers.iter().rev().map(|(own, _)| Paused::new(own)).collect();
    for (accumulator, mut duals) in followers {
        pauses.pop();
        duals.iter_mut().filter(|own| own.value.is_opaque()).for_each(|own| own.tangent = None);
        accumulator.computing(&given, || Ok(through_op(op, origin, &duals, &outputs)))?;
    }
    Ok(outputs)
}

/// Gives `value`, a read of `variable`, the variable's tangents.
pub(super) fn note_read(variable: &Variable, value: &mut Tensor) {
    if is_accumulating() {
        value.begin_life();
        for_each_recording(|recorder| {
            recorder
                .tangent_of(variable.id())
                .into_iter()
                .for_each(|tangent| recorder.set_tangent(value, tangent));
        });
    }
}
