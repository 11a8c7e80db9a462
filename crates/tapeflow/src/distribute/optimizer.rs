//! An optimizer that steps by the mean of the ranks' gradients.

use std::collections::BTreeMap;

use super::Strategy;
use crate::neural::module::SlotKeeper;
use crate::neural::optimizers::{Optimizer, State};
use crate::{IntoTensor, Module, Result, Tensor};

/// An optimizer that averages its gradients over the ranks, from [`Strategy::optimizer`]. Its steps
/// are collectives, in which each gradient must be `None` on all ranks or on none. It is saved in a
/// checkpoint just as the optimizer inside it would be.
#[derive(Debug)]
pub struct Distributed<O> {
    inner: O,
    strategy: Strategy,
}

impl Strategy {
    /// Has `optimizer` average its gradients over the ranks, before it clips them. First it
    /// [broadcasts](Self::broadcast) `model` and the optimizer's own state.
    #[track_caller]
    pub fn optimizer<O: Optimizer>(
        self,
        model: &impl Module,
        optimizer: O,
    ) -> Result<Distributed<O>> {
        self.broadcast(model)?;
        // The optimizer may train variables that `model` does not hold, or only some of those.
        let trained = optimizer.state().variables();
        let (held, mut others) = (model.variables(), trained.to_vec());
        others.retain(|variable| !held.contains(variable));
        self.broadcast(&BTreeMap::<_, &dyn Module>::from([
            ("optimizer", &optimizer as _),
            ("trained", &others as _),
        ]))?;
        Ok(Distributed { inner: optimizer, strategy: self })
    }
}

impl<O: Optimizer> Distributed<O> {
    /// As [`apply`](Optimizer::apply), but this rank's gradients count `weight` times, where
    /// `apply` counts all ranks alike. If the loss is a mean over rows, give their number. For a
    /// loss that has already been reduced over the ranks, use plain `apply`.
    #[track_caller]
    pub fn apply_weighted<G: Clone + Into<Option<Tensor>>>(
        &self,
        gradients: &[G],
        weight: impl IntoTensor,
    ) -> Result<()> {
        let gradients: Vec<Option<Tensor>> = gradients.iter().cloned().map(Into::into).collect();
        self.state().apply(self.strategy.weighted_mean(gradients, weight)?)
    }
}

impl<O: Optimizer> Module for Distributed<O> {
    fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module)) {
        self.inner.children(visit);
    }

    fn as_slot_keeper(&self) -> Option<&dyn SlotKeeper> {
        self.inner.as_slot_keeper()
    }
}

impl<O: Optimizer> Optimizer for Distributed<O> {
    fn state(&self) -> &State {
        self.inner.state()
    }

    fn apply_options(&self, gradients: Vec<Option<Tensor>>) -> Result<()> {
        match self.strategy.size() {
            1 => self.state().apply(gradients),
            _ => self.apply_weighted(&gradients, 1),
        }
    }
}
