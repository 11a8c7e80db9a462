//! Epochs over tensors that are in memory.

use tapeflow_kernels::philox::Philox;

use super::shuffle::below;
use crate::engine::error::{ensure, error, try_with_capacity};
use crate::engine::nest::{Leaf, leaves};
use crate::engine::op::try_compose;
use crate::{Nest, Result, Tensor, gather};

/// Cuts tensors that are in memory into batches, along their first axis.
///
/// ```
/// use tapeflow::{self as tf, data::Batches};
///
/// let (images, labels) = (tf::zeros([100, 8, 8], tf::DType::F32), tf::range(0, 100, 1));
/// let batches = Batches::new((images, labels), 32)?.shuffle(7);
///
/// for epoch in 0..3 {
///     for (images, labels) in batches.epoch(epoch) {
///         assert_eq!(images.dims()?[0], labels.dims()?[0]);
///     }
/// }
/// assert_eq!(batches.len(), 4);
/// # Ok::<(), tf::Error>(())
/// ```
#[derive(Debug, Clone)]
pub struct Batches<N> {
    data: N,
    rows: usize,
    batch_size: usize,
    seed: Option<u64>,
    drop_remainder: bool,
}

impl<N: Nest> Batches<N> {
    /// Batches of `batch_size` rows of each tensor in `data`, all of which have the same number of
    /// rows.
    #[track_caller]
    pub fn new(data: N, batch_size: usize) -> Result<Self> {
        let rows = try_compose("Batches", [], |[]| {
            ensure!(batch_size > 0, InvalidArgument, "a batch has at least one row");
            let mut rows = None;
            for tensor in leaves(&data).into_iter().map(Leaf::peek) {
                let own =
                    *tensor.dims()?.first().ok_or_else(|| error!(Shape, "a scalar has no rows"))?;
                let first = *rows.get_or_insert(own);
                ensure!(own == first, Shape, "one tensor has {first} rows, and another {own}");
            }
            rows.ok_or_else(|| error!(InvalidArgument, "there is no tensor to cut"))
        })?;
        Ok(Self { data, rows, batch_size, seed: None, drop_remainder: false })
    }

    /// Shuffles the rows anew for each epoch. The order depends only on the seed and the epoch's
    /// number.
    #[must_use]
    pub fn shuffle(self, seed: u64) -> Self {
        Self { seed: Some(seed), ..self }
    }

    /// Whether to leave out a last batch that is short. By default it is kept.
    #[must_use]
    pub fn drop_remainder(self, drop_remainder: bool) -> Self {
        Self { drop_remainder, ..self }
    }

    /// The number of batches in an epoch.
    pub fn len(&self) -> usize {
        if self.drop_remainder {
            self.rows / self.batch_size
        } else {
            self.rows.div_ceil(self.batch_size)
        }
    }

    /// Whether an epoch has no batches.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The batches of epoch number `epoch`, each with the structure of the data.
    pub fn epoch(&self, epoch: usize) -> impl ExactSizeIterator<Item = N::Of<Tensor>> {
        let Self { ref data, rows, batch_size, seed, drop_remainder } = *self;
        Batches { data, rows, batch_size, seed, drop_remainder }.into_epoch(epoch)
    }

    pub(crate) fn into_epoch(self, epoch: usize) -> impl ExactSizeIterator<Item = N::Of<Tensor>> {
        let order = self.order(epoch);
        (0..self.len()).map(move |batch| {
            let rows = order.as_ref().map(|order| &order[batch * self.batch_size..]);
            let rows = rows.map(|rows| crate::constant(&rows[..rows.len().min(self.batch_size)]));
            let rows = Tensor::or_failed(crate::DType::I64, rows.map_err(Clone::clone));
            self.data.map_leaves(&mut |leaf| gather(leaf.read(), &rows, 0))
        })
    }

    fn order(&self, epoch: usize) -> Result<Vec<usize>> {
        let mut order = try_with_capacity(self.rows)?;
        order.extend(0..self.rows);
        if let Some(seed) = self.seed {
            let stream = Philox::scrambled([seed, epoch as u64]);
            for last in 1..self.rows {
                order.swap(last, below(last + 1, stream.skip(last as u128)));
            }
        }
        Ok(order)
    }
}
