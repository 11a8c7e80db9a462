//! One step, as the code that takes it sees it.

use std::sync::Arc;

use super::sums::{Measured, Quantity};
use crate::distribute::{Reduction, Strategy};
use crate::engine::device::on_host;
use crate::engine::error::ensure;
use crate::engine::op::try_compose;
use crate::engine::ops::cast::{cast_if_needed, widen};
use crate::math::{divide_no_nan, reduce_mean, reduce_sum};
use crate::neural::layers::Mode;
use crate::neural::metrics::Metric;
use crate::neural::optimizers::Optimizer;
use crate::{DType, GradientTape, IntoTensor, Result, Tensor, cast, maximum, minimum, or_none};

/// What a [step of one's own](super::Trainer::with_step) updates the weights with, and reports to.
/// It does the work among ranks, so the step needs none of its own.
pub struct Step<'a> {
    mode: Mode,
    pub(super) optimizers: &'a [Box<dyn Optimizer + 'a>],
    /// Among several ranks, how many rows count on this one.
    rows: Option<Tensor>,
    quantities: Vec<Quantity>,
    values: Vec<Tensor>,
}

impl<'a> Step<'a> {
    pub(super) fn new(
        mode: Mode,
        optimizers: &'a [Box<dyn Optimizer + 'a>],
        rows: Option<Tensor>,
    ) -> Self {
        Self { mode, optimizers, rows, quantities: Vec::new(), values: Vec::new() }
    }

    /// `Training` in a fit, and `Inference` in validation and evaluation.
    pub fn mode(&self) -> Mode {
        self.mode
    }

    /// In training, has `optimizer` take a step down the gradient of `loss`, which is a mean over
    /// the batch. It is an error if the loss does not depend on a variable that is not frozen.
    #[track_caller]
    pub fn minimize(
        &self,
        optimizer: &dyn Optimizer,
        tape: GradientTape,
        loss: &Tensor,
    ) -> Result<()> {
        if self.mode == Mode::Inference {
            return Ok(());
        }
        let gradients = self.gradients(optimizer, tape, loss)?;
        optimizer.state().check_connected(&gradients)?;
        self.apply(optimizer, gradients)
    }

    /// The first half of [`minimize`](Self::minimize): the gradient of each of the optimizer's
    /// variables over the whole batch, or `None`. They include its loss scale, if it has one.
    #[track_caller]
    pub fn gradients(
        &self,
        optimizer: &dyn Optimizer,
        tape: GradientTape,
        loss: &Tensor,
    ) -> Result<Vec<Option<Tensor>>> {
        let (scaled, sources) =
            (optimizer.scale_loss(loss), or_none(optimizer.trained_variables()));
        let Some(rows) = &self.rows else { return tape.gradient(scaled, sources) };
        // With its share of the batch, each row's gradient is as far from overflow as in one
        // process. A rank that has no rows has borrowed one.
        let share = maximum(rows, 1) / sum_over_ranks(rows);
        let gradients = tape.gradient(&scaled * cast(&share, scaled.dtype()), sources)?;
        let whole = |gradient: Tensor| &gradient / cast(&share, gradient.dtype());
        let gradients: Vec<_> = gradients.into_iter().map(|gradient| gradient.map(whole)).collect();
        Strategy::current().weighted_mean(gradients, rows)
    }

    /// The second half of [`minimize`](Self::minimize). It does nothing outside training.
    #[track_caller]
    pub fn apply(&self, optimizer: &dyn Optimizer, gradients: Vec<Option<Tensor>>) -> Result<()> {
        try_compose("Trainer", [], |[]| {
            ensure!(
                self.optimizers.iter().any(|own| own.iterations() == optimizer.iterations()),
                InvalidArgument,
                "the trainer does not know this optimizer, so a checkpoint would lack its state; \
                 add it with `also_optimizer`"
            );
            Ok(())
        })?;
        if self.mode == Mode::Training { optimizer.state().apply(gradients) } else { Ok(()) }
    }

    /// Reports the mean of `values` under `name`. An epoch's measure is the mean over its rows.
    /// One whose name ends in `loss` ends the fit if it is not finite.
    #[track_caller]
    pub fn record(&mut self, name: &str, values: impl IntoTensor) {
        let values = values.into_tensor();
        let values =
            if values.dtype().is_floating() { widen(values) } else { cast(values, DType::F32) };
        self.quantities.push(Quantity { name: name.to_owned(), metric: None });
        self.values.push(reduce_mean(values, ..));
    }

    /// Reports `metric`, under its own name.
    #[track_caller]
    pub fn measure(&mut self, metric: impl Metric + 'static, y_true: Tensor, y_pred: Tensor) {
        let (name, sums) = (metric.name().to_owned(), metric.sums(y_true, y_pred, None));
        self.add_sums(name, Arc::new(metric), sums);
    }

    pub(crate) fn add_sums(&mut self, name: String, metric: Arc<dyn Metric>, sums: Tensor) {
        self.quantities.push(Quantity { name, metric: Some(metric) });
        self.values.push(sums);
    }

    /// The sum of `values` over the number of places where `mask` is true. Among ranks, the mean of
    /// this over the rows is that of the whole batch, however the padding falls.
    pub(crate) fn masked_mean(&self, values: Tensor, mask: Tensor) -> Tensor {
        let mut count = reduce_sum(cast(mask, DType::F32), ..);
        if let Some(rows) = &self.rows {
            count = sum_over_ranks(&(count * minimum(rows, 1))) * rows / sum_over_ranks(rows);
        }
        let count = cast_if_needed(count, values.dtype());
        divide_no_nan(reduce_sum(values, ..), count)
    }

    /// The sum of `values`. Among ranks, the mean of this over the rows is the whole batch's sum.
    #[cfg(feature = "keras")]
    pub(crate) fn sum(&self, values: Tensor) -> Tensor {
        let times_batch = |sum: Tensor, rows| {
            let factor = sum_over_ranks(rows) / maximum(rows, 1);
            cast_if_needed(factor, sum.dtype()) * sum
        };
        self.rows.iter().fold(reduce_sum(values, ..), times_batch)
    }

    pub(super) fn finish(self) -> Result<Measured> {
        self.values.iter().try_for_each(Tensor::check)?;
        for (index, Quantity { name, .. }) in self.quantities.iter().enumerate() {
            let is_new = self.quantities[..index].iter().all(|other| other.name != *name);
            ensure!(is_new, InvalidArgument, "two measures are called {name:?}; rename one");
        }
        Ok(Measured { quantities: self.quantities.into(), values: self.values })
    }
}

fn sum_over_ranks(x: &Tensor) -> Tensor {
    on_host(|| Strategy::current().all_reduce(x, Reduction::Sum))
}
