//! An optimizer that steps by the mean of the ranks' gradients.

use std::collections::BTreeMap;

use super::Strategy;
use crate::optimizers::{Optimizer, State};
use crate::{IntoTensor, Module, Result, Tensor};

/// What [`Strategy::optimizer`] gives. Its steps are collectives, in which a gradient may be `None`
/// on all ranks or on none. A checkpoint does not tell it from the optimizer inside it.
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
    /// As [`apply`](Optimizer::apply), which counts all ranks alike, with this rank's gradients
    /// counted `weight` times. Where the loss is a mean over rows, give their number.
    /// A loss that has already been reduced over the ranks takes plain `apply`.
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

    fn as_optimizer(&self) -> Option<&State> {
        self.inner.as_optimizer()
    }
}

impl<O: Optimizer> Optimizer for Distributed<O> {
    fn state(&self) -> &State {
        self.inner.state()
    }

    fn strategy(&self) -> Option<Strategy> {
        Some(self.strategy)
    }
}
