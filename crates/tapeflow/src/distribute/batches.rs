//! Giving each rank its rows. A rank that has none takes a step all the same, on rows that count
//! for nothing, since the others need it for their collectives and few models take an empty batch.

use super::Strategy;
use super::borrowing::{CountRows, note_batch};
use super::world::World;
use crate::error::{ensure, error};
use crate::nest::{Leaf, leaves};
use crate::op::{apply, try_compose};
use crate::tensor::sizes_agree;
use crate::{Dim, IntoTensor, Nest, Result, Tensor};

impl Strategy {
    /// This rank's part of a `batch` that every rank has, and how many rows that is. Tensors are
    /// cut along their first axis, and scalars are left whole. It works in a traced function too.
    ///
    /// Where there are fewer rows than ranks, some get another's row, and a count of 0. Until
    /// its next batch, or until the ranks combine a variable to [`read`](Self::read) or save it,
    /// such a rank's updates do not count in the variables that are
    /// [summed or averaged](super::Aggregation).
    #[track_caller]
    pub fn split<N: Nest>(self, batch: N) -> Result<(N::Of<Tensor>, Tensor)> {
        try_compose("Split", [], |[]| {
            let rows = rows_of(&batch)?;
            let [start, end] =
                [self.rank, self.rank + 1].map(|rank| (rows.clone() * rank).over(self.size));
            let count = end - start.clone();
            let part = |x: Tensor| match x.rank() {
                Ok(rank @ 1..) if self.size > 1 => {
                    let (mut begin, mut sizes) = (vec![Dim::from(0); rank], x.dynamic_shape());
                    (begin[0], sizes[0]) = (start.clone(), count.clone().at_least(1));
                    crate::slice(x, &begin[..], sizes)
                }
                _ => x,
            };
            let parts = batch.map_leaves(&mut |leaf| part(leaf.read()));
            let count = count.into_tensor();
            Ok((parts, if self.size > 1 { apply(CountRows, count) } else { count }))
        })
    }

    /// For ranks that each read `batches` of their own: gives each batch with its number of rows,
    /// and ends on all ranks at once. Each item is a collective.
    ///
    /// A rank that has run out gets its last batch again, with a count of 0, which counts for as
    /// little as a row that [`split`](Self::split) has borrowed.
    pub fn in_step<N: Nest + Clone>(
        self,
        batches: impl IntoIterator<Item = Result<N>>,
    ) -> impl Iterator<Item = Result<(N, Tensor)>> {
        let (mut batches, mut last) = (batches.into_iter().fuse(), None);
        let mut next = move || {
            let own = batches.next().transpose()?;
            if self.size > 1 {
                let has_any = own.is_some() || last.is_some();
                let ranks = World::of(self)?
                    .meet(&["the next batch".into()], [own.is_some(), has_any].map(u64::from))?;
                let has_ended = ranks.iter().all(|[has_more, _]| *has_more == 0);
                note_batch(own.is_none() && has_any && !has_ended);
                if has_ended {
                    return Ok(None);
                }
                if let Some(rank) = ranks.iter().position(|[_, has_any]| *has_any == 0) {
                    return Err(error!(
                        InvalidArgument,
                        "rank {rank} has no batch at all; use fewer ranks"
                    ));
                }
            } else if own.is_none() {
                return Ok(None);
            }
            let rows = own.as_ref().map_or(Ok(0.into()), rows_of)?.into_tensor();
            last = own.or(last.take());
            Ok(last.clone().map(|batch| (batch, rows)))
        };
        std::iter::from_fn(move || next().transpose())
    }
}

fn rows_of(batch: &impl Nest) -> Result<Dim> {
    let mut first: Option<Tensor> = None;
    for tensor in leaves(batch).into_iter().map(Leaf::peek) {
        if let Some(own) = tensor.shape()?.iter().next() {
            let theirs = first.get_or_insert_with(|| tensor.clone()).shape()?.size(0);
            ensure!(own != Some(0), Shape, "a batch has at least one row");
            let [a, b] = [theirs, own].map(Option::unwrap_or_default);
            ensure!(sizes_agree(theirs, own), Shape, "one tensor has {a} rows, and another {b}");
        }
    }
    first
        .map(|tensor| tensor.dim(0))
        .ok_or_else(|| error!(Shape, "a batch needs a tensor that has rows"))
}
