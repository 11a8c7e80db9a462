//! Giving each rank its rows. A rank that has none takes a step all the same, on rows that count
//! for nothing, since the others need it for their collectives and few models take an empty batch.

use super::Strategy;
use super::world::World;
use crate::engine::error::{ensure, error};
use crate::engine::nest::{Leaf, leaves};
use crate::engine::op::{Op, Primitive, Several, apply_opaque, try_compose};
use crate::engine::ops::convert;
use crate::engine::tensor::{owned_specs, sizes_agree};
use crate::{DType, Dim, IntoTensor, Nest, Result, Tensor, TensorSpec};

impl Strategy {
    /// This rank's part of a `batch` that every rank has, and how many rows that is. Tensors are
    /// cut along their first axis, and scalars are left whole. It works in a traced function too.
    ///
    /// Where there are fewer rows than ranks, some ranks borrow another's row, and get a count
    /// of 0. The updates of such a rank do not count in the variables that are
    /// [summed or averaged](super::Aggregation). That lasts until its next batch, or until the
    /// ranks combine a variable to [`read`](Self::read) or save it.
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
            Ok((parts, if self.size > 1 { apply_opaque(CountRows, count) } else { count }))
        })
    }

    /// Keeps ranks that each read their own `batches` in step. It yields each batch with its number
    /// of rows, and ends on all ranks at once. Each item is a collective.
    ///
    /// A rank that has run out gets its last batch again, with a count of 0. That batch is treated
    /// like a row that [`split`](Self::split) has borrowed.
    pub fn in_step<N: Nest + Clone>(
        self,
        batches: impl IntoIterator<Item = Result<N>>,
    ) -> impl Iterator<Item = Result<(N, Tensor)>> {
        self.in_step_with(
            batches,
            |batch| leaves(batch).into_iter().map(Leaf::peek).collect(),
            N::clone,
        )
    }

    /// As [`in_step`](Self::in_step), given how to list a batch's tensors and how to copy it.
    pub(crate) fn in_step_with<B>(
        self,
        batches: impl IntoIterator<Item = Result<B>>,
        tensors: impl Fn(&B) -> Vec<Tensor>,
        copy: impl Fn(&B) -> B,
    ) -> impl Iterator<Item = Result<(B, Tensor)>> {
        let (mut batches, mut last) = (batches.into_iter().fuse(), None);
        let mut next = move || {
            let own = batches.next().transpose()?;
            if self.size > 1 {
                let has_any = own.is_some() || last.is_some();
                let world = World::of(self)?;
                let ranks = world
                    .meet(&["the next batch".into()], [own.is_some(), has_any].map(u64::from))?;
                let has_ended = ranks.iter().all(|[has_more, _]| *has_more == 0);
                world.borrowing.note_batch(own.is_none() && has_any && !has_ended);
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
            let rows =
                own.as_ref().map_or(Ok(0.into()), |own| rows_of(&tensors(own)))?.into_tensor();
            last = own.or(last.take());
            Ok(last.as_ref().map(|batch| (copy(batch), rows)))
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

/// Passes a rank's count of rows on, and notes whether it is 0.
#[derive(Debug)]
struct CountRows;

impl Op for CountRows {
    fn name(&self) -> &'static str {
        "CountRows"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        owned_specs(inputs)
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let count = convert(&inputs[0], DType::I64)?.scalar::<i64>()?;
        World::current().inspect(|world| world.borrowing.note_batch(count == 0));
        Ok(inputs[0].clone().into())
    }

    fn has_effects(&self) -> bool {
        true
    }
}

impl Primitive for CountRows {
    fn runs_on_host(&self) -> bool {
        true
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(crate::identity(&inputs[0]).into())
    }
}
