//! Adding up what the steps measure. The sums are kept on the host, in `f64`.

use std::sync::Arc;

use super::measures::Measures;
use crate::distribute::{Reduction, Strategy};
use crate::engine::device::on_host;
use crate::engine::error::ensure;
use crate::engine::graph::by_value;
use crate::engine::ops::convert;
use crate::neural::metrics::Metric;
use crate::{DType, Result, Tensor, Traceable};

/// Something that a step measures.
#[derive(Clone)]
pub(super) struct Quantity {
    pub(super) name: String,
    /// Without a metric, it is a mean over the rows.
    pub(super) metric: Option<Arc<dyn Metric>>,
}

/// What a step gives: for each quantity, a metric's sums or the batch's mean.
pub(super) struct Measured {
    pub(super) quantities: Arc<[Quantity]>,
    pub(super) values: Vec<Tensor>,
}

by_value!([] Measured);

impl Traceable for Measured {
    type Values = Self;

    fn into_values(self) -> Self {
        self
    }

    fn flatten(&self, tensors: &mut Vec<Tensor>) {
        self.values.flatten(tensors);
    }

    fn refill(&self, next: &mut dyn FnMut() -> Tensor) -> Self {
        Self { quantities: Arc::clone(&self.quantities), values: self.values.refill(next) }
    }
}

/// The sums of some steps.
#[derive(Clone, Default)]
pub(super) struct Sums {
    /// Those of each quantity in turn. A mean has its total and its count of rows.
    pub(super) values: Vec<f64>,
    meaning: Meaning,
}

#[derive(Clone)]
enum Meaning {
    /// Each quantity, with the number of its sums.
    Quantities(Arc<[Quantity]>, Vec<usize>),
    /// A checkpoint holds no metrics, so until the next step only their results are known.
    Results(Measures),
}

impl Default for Meaning {
    fn default() -> Self {
        Self::Results(Measures::default())
    }
}

impl Sums {
    /// The sums of one step over all ranks, of which this one had `rows`.
    pub(super) fn of(measured: Measured, rows: usize, strategy: Strategy) -> Result<Self> {
        let (mut values, mut lens) = (Vec::new(), Vec::new());
        for (quantity, value) in measured.quantities.iter().zip(&measured.values) {
            let (value, start) = (convert(value, DType::F64)?, values.len());
            match quantity.metric {
                Some(_) => values.extend_from_slice(value.values()?),
                None => values.extend([value.scalar::<f64>()? * rows as f64, rows as f64]),
            }
            lens.push(values.len() - start);
        }
        if strategy.size() > 1 {
            // A rank that has no rows has taken its step on borrowed ones.
            if rows == 0 {
                values.fill(0.0);
            }
            values = on_host(|| strategy.all_reduce(values, Reduction::Sum)).to_vec()?;
        }
        Ok(Self { values, meaning: Meaning::Quantities(measured.quantities, lens) })
    }

    #[cfg(feature = "files")]
    pub(super) fn restored(values: Vec<f64>, results: Measures) -> Self {
        Self { values, meaning: Meaning::Results(results) }
    }

    pub(super) fn add(&mut self, step: &Self) -> Result<()> {
        if !(self.names().eq(step.names()) && self.values.len() == step.values.len()) {
            let is_first = matches!(self.meaning, Meaning::Results(_));
            ensure!(is_first, InvalidArgument, "the steps do not all measure the same things");
            // A run that goes on with other metrics measures the rest of its epoch.
            self.values = vec![0.0; step.values.len()];
        }
        if let Meaning::Results(_) = self.meaning {
            self.meaning = step.meaning.clone();
        }
        self.values.iter_mut().zip(&step.values).for_each(|(sum, term)| *sum += term);
        Ok(())
    }

    fn names(&self) -> Box<dyn Iterator<Item = &str> + '_> {
        match &self.meaning {
            Meaning::Quantities(all, _) => Box::new(all.iter().map(|quantity| &*quantity.name)),
            Meaning::Results(results) => Box::new(results.iter().map(|(name, _)| name)),
        }
    }

    /// Each quantity with its own sums.
    fn parts(&self) -> impl Iterator<Item = (&Quantity, &[f64])> {
        let (quantities, lens): (&[_], &[_]) = match &self.meaning {
            Meaning::Quantities(quantities, lens) => (quantities, lens),
            Meaning::Results(_) => (&[], &[]),
        };
        let mut rest = &self.values[..];
        quantities
            .iter()
            .zip(lens)
            .filter_map(move |(own, &len)| Some((own, rest.split_off(..len)?)))
    }

    pub(super) fn measures(&self) -> Measures {
        if let Meaning::Results(results) = &self.meaning {
            return results.clone();
        }
        let mut measures = Measures::default();
        for (Quantity { name, metric }, sums) in self.parts() {
            measures
                .set(name, metric.as_ref().map_or_else(|| sums[0] / sums[1], |m| m.result(sums)));
        }
        measures
    }

    /// The first loss that is NaN or infinite, with its name.
    pub(super) fn broken_loss(&self) -> Option<(&str, f64)> {
        let mut losses =
            self.parts().filter(|(own, _)| own.metric.is_none() && own.name.ends_with("loss"));
        losses.find(|(_, sums)| !sums[0].is_finite()).map(|(own, sums)| (&*own.name, sums[0]))
    }
}
