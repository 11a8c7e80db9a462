//! The moving averages of the weights.

use std::sync::Arc;

use super::state::{Part, State};
use super::weight::Weight;
use crate::engine::graph::{Transaction, Values};
use crate::engine::op::try_compose;
use crate::engine::tensor::like;
use crate::{DType, Result, cast, equal, select};

impl State {
    /// Moves the average of `weight`, if it has one. The first update sets it to the weight.
    pub(super) fn update_average(
        &self,
        values: &mut Values,
        weight: &Weight,
        part: Part,
    ) -> Result<()> {
        let Some(slot) = &weight.average else { return Ok(()) };
        let (updates, value) = (values.get(&self.iterations), weight.get(values)?);
        let momentum = select(equal(&updates, 0), 0, like(self.ema_momentum, value.dtype()));
        let average = &momentum * values.get(slot) + (1 - &momentum) * &value;
        if let Some(frequency) = self.ema_overwrite_frequency.filter(|_| part != Part::Frozen) {
            weight.set(values, select(equal((updates + 1) % frequency, 0), &average, value))?;
        }
        values.set(slot, average)
    }

    /// Gives each weight that is not frozen the value of its average, and if `swaps`, the other way
    /// round too. Before the first update there are no averages yet, and nothing changes.
    #[track_caller]
    pub(super) fn adopt_averages(&self, swaps: bool) -> Result<()> {
        const NAME: &str = "AdoptAverages";
        try_compose(NAME, [], |[]| {
            self.options.clone()?;
            let thawed = self.weights.iter().filter(|weight| !weight.variable.is_frozen());
            let pairs: Vec<_> =
                thawed.filter_map(|own| Some((own, own.average.as_ref()?))).collect();
            if pairs.is_empty() {
                return Ok(());
            }
            let adopt = |values: &mut Values| {
                pairs.iter().try_for_each(|(weight, average)| {
                    let value = weight.get(values)?;
                    weight.set(values, values.get(average))?;
                    if swaps { values.set(average, value) } else { Ok(()) }
                })
            };
            let is_early =
                |values: &mut Values| Ok(cast(equal(values.get(&self.iterations), 0), DType::I32));
            let forms = pairs.iter().flat_map(|(weight, _)| weight.forms());
            let variables = forms.chain([&self.iterations]).cloned().collect();
            let change =
                Transaction::trace(NAME, variables, &[], &is_early, &[&adopt, &|_| Ok(())])?;
            Arc::new(change).commit(Vec::new())
        })
    }
}
