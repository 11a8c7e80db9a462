//! A metric's sums so far.

use super::Metric;
use crate::engine::device::on_host;
use crate::engine::error::ensure;
use crate::engine::variable::replicas;
use crate::{DType, IntoTensor, Result, cast, constant, executing_eagerly};

/// Adds up a metric over the batches of a loop that is written by hand.
///
/// ```
/// use tapeflow::metrics::{Accumulator, Accuracy};
///
/// let mut accuracy = Accumulator::new(Accuracy::new());
/// accuracy.update([0, 1, 1], [[0.9, 0.1], [0.2, 0.8], [0.6, 0.4]])?;
/// accuracy.update([0], [[0.7, 0.3]])?;
/// assert_eq!(accuracy.result()?, 0.75);
/// # Ok::<(), tapeflow::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Accumulator<M> {
    metric: M,
    /// Empty until the first batch.
    sums: Vec<f64>,
}

impl<M: Metric> Accumulator<M> {
    /// With no batch yet.
    pub fn new(metric: M) -> Self {
        Self { metric, sums: Vec::new() }
    }

    /// Adds a batch in which every example counts once.
    #[track_caller]
    pub fn update(&mut self, y_true: impl IntoTensor, y_pred: impl IntoTensor) -> Result<()> {
        self.add(self.metric.sums(y_true.into_tensor(), y_pred.into_tensor(), None))
    }

    /// Adds the [`Metric::sums`] of a batch, which may have weights, or come from a traced step.
    ///
    /// Rows that this rank has only [borrowed](crate::distribute::Strategy::split) are left out.
    pub fn add(&mut self, sums: impl IntoTensor) -> Result<()> {
        ensure!(
            executing_eagerly(),
            Unsupported,
            "an accumulator cannot be traced; return the metric's `sums`, and `add` them outside"
        );
        let sums = on_host(|| cast(sums, DType::F64)).to_vec::<f64>()?;
        if replicas().is_some_and(|replicas| replicas.is_borrowing()) {
            return Ok(());
        }
        if self.sums.is_empty() {
            self.sums.resize(sums.len(), 0.0);
        }
        let (name, found, expected) = (self.metric.name(), sums.len(), self.sums.len());
        ensure!(found == expected, Shape, "{name} has {found} sums, but had {expected} before");
        self.sums.iter_mut().zip(sums).for_each(|(total, sum)| *total += sum);
        Ok(())
    }

    /// The metric of all the batches so far, of which there must be one.
    ///
    /// Inside [`distribute::run`](crate::distribute::run) that is those of all ranks, and this is a
    /// collective.
    pub fn result(&self) -> Result<f64> {
        // A rank that has had no batch learns from the others how many sums there are.
        let lens = self.over_ranks(&[self.sums.len() as f64, f64::from(!self.sums.is_empty())])?;
        ensure!(lens[1] > 0.0, InvalidArgument, "{} has had no batch", self.metric.name());
        let none = vec![0.0; (lens[0] / lens[1]) as usize];
        let own = if self.sums.is_empty() { &none } else { &self.sums };
        Ok(self.metric.result(&self.over_ranks(own)?))
    }

    /// Forgets all batches.
    pub fn reset(&mut self) {
        self.sums.clear();
    }

    fn over_ranks(&self, own: &[f64]) -> Result<Vec<f64>> {
        let Some(replicas) = replicas() else { return Ok(own.to_vec()) };
        let role = format!("the result of {:?}", self.metric.name());
        on_host(|| replicas.total(&constant(own), &role))?.to_vec()
    }
}
