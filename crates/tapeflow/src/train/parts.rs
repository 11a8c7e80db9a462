//! Giving each rank its part of each batch.

use std::hash::{DefaultHasher, Hash, Hasher};

use super::data::Data;
use crate::distribute::{Strategy, agree_on};
use crate::engine::device::on_host;
use crate::engine::error::{ensure, error};
use crate::engine::graph::{flatten, refill};
use crate::engine::ops::convert;
use crate::{DType, Result, Tensor, Traceable};

/// What this rank takes a step on.
pub(super) struct Part<B> {
    pub(super) batch: B,
    /// How many rows count, which is none if they are borrowed.
    pub(super) rows: usize,
}

impl<B: Traceable> Part<B> {
    pub(super) fn copy(&self) -> Self {
        Self { batch: copy(&self.batch), rows: self.rows }
    }
}

fn copy<B: Traceable>(batch: &B) -> B {
    refill(batch, flatten(batch))
}

/// The parts of one epoch.
pub(super) type Parts<'a, B> = Box<dyn Iterator<Item = Result<Part<B>>> + 'a>;

/// [`Data`] without its type.
pub(super) trait Feed<B> {
    fn parts<'a>(&'a self, epoch: usize, seed: Option<u64>) -> Result<Parts<'a, B>>
    where
        B: 'a;
}

impl<B: Traceable, D: Data<Batch: Into<B>>> Feed<B> for D {
    fn parts<'a>(&'a self, epoch: usize, seed: Option<u64>) -> Result<Parts<'a, B>>
    where
        B: 'a,
    {
        let batches = self.batches(epoch, seed)?.map(|batch| batch.map(Into::into));
        let strategy = Strategy::current();
        Ok(match (strategy.size(), self.is_sharded()) {
            (1, _) => Box::new(batches.map(|batch| whole(batch?))),
            (_, true) => in_step(Box::new(batches), strategy),
            (_, false) => {
                let split =
                    move |(index, batch): (usize, Result<B>)| split(batch?, index, strategy);
                Box::new(batches.enumerate().map(split))
            }
        })
    }
}

/// A batch that has no rows at all, as where a step draws its own points, counts as one.
fn whole<B: Traceable>(batch: B) -> Result<Part<B>> {
    let tensors = flatten(&batch);
    tensors.iter().try_for_each(Tensor::check)?;
    let rows = tensors.iter().find_map(|x| x.dims().ok()?.first().copied()).unwrap_or(1);
    ensure!(rows > 0, Shape, "a batch has at least one row");
    Ok(Part { batch, rows })
}

fn split<B: Traceable>(batch: B, index: usize, strategy: Strategy) -> Result<Part<B>> {
    let tensors = flatten(&batch);
    if index == 0 {
        check_same(&tensors)?;
    }
    let (parts, rows) = on_host(|| strategy.split(tensors))?;
    Ok(Part { batch: refill(&batch, parts), rows: count(&rows)? })
}

/// Fails unless all ranks have these tensors. Otherwise each would drop most of its own data.
fn check_same(tensors: &[Tensor]) -> Result<()> {
    let mut hasher = DefaultHasher::new();
    for tensor in tensors.iter().filter(|tensor| tensor.dtype() != DType::String) {
        tensor.bytes()?.hash(&mut hasher);
    }
    agree_on(|| format!("a first batch of checksum {:016x}", hasher.finish())).map_err(|cause| {
        error!(
            InvalidArgument,
            "the ranks must have the same batches, or else data that is `Sharded`: {cause:#}"
        )
    })
}

fn in_step<'a, B: Traceable + 'a>(
    batches: Box<dyn Iterator<Item = Result<B>> + 'a>,
    strategy: Strategy,
) -> Parts<'a, B> {
    let with_rows = strategy.in_step_with(batches, flatten, copy);
    Box::new(
        with_rows
            .map(|item| item.and_then(|(batch, rows)| Ok(Part { batch, rows: count(&rows)? }))),
    )
}

fn count(rows: &Tensor) -> Result<usize> {
    Ok(convert(rows, DType::U64)?.scalar::<u64>()? as usize)
}
