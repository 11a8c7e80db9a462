//! The rows that a loop takes, and the stacks that it makes.

use super::op::{Gives, Takes};
use crate::engine::error::ensure;
use crate::engine::ops::RowSparse;
use crate::{Result, SliceItem, Tensor, TensorSpec, concat, pad};

/// The stacks that a loop takes a row of in each iteration.
pub(super) struct Rows {
    stacks: Vec<Tensor>,
    /// For each stack, the spec of a row, and its rows if they are still apart.
    rows: Vec<(TensorSpec, Option<Vec<Tensor>>)>,
    /// Each stack in which some row is padded, with the sizes of the last axes of every row.
    padded: Vec<(usize, Vec<i64>)>,
}

impl Rows {
    /// The parameters that `takes` describes are numbered from `first`.
    pub(super) fn new(
        stacks: Vec<Tensor>,
        takes: &[Takes],
        first: usize,
        count: Option<usize>,
    ) -> Result<Self> {
        let (mut rows, mut padded, count) = (Vec::new(), Vec::new(), count.unwrap_or_default());
        for (index, (stack, takes)) in stacks.iter().zip(takes).enumerate() {
            let (len, row) = (stack.dims()?[0], &stack.dims()?[1..]);
            ensure!(len == count, OutOfRange, "a tensor has {len} rows, and another has {count}");
            let apart = stack.as_sparse().and_then(|rows| rows.apart(count));
            rows.push((TensorSpec::new(stack.dtype(), row), apart.map(<[_]>::to_vec)));
            if let Takes::Cropped(sizes) = *takes {
                let (rank, sizes) =
                    (stacks[sizes - first].dims()?[1], stacks[sizes - first].integers()?);
                let whole = row[row.len() - rank..].iter().cycle();
                if sizes.iter().zip(whole).any(|(&size, &whole)| size != whole as i64) {
                    padded.push((index, sizes));
                }
            }
        }
        Ok(Self { stacks, rows, padded })
    }

    pub(super) fn stacks(&self) -> &[Tensor] {
        &self.stacks
    }

    /// The spec of a row of each stack, with its padding.
    pub(super) fn specs(&self) -> Vec<TensorSpec> {
        self.rows.iter().map(|(spec, _)| spec.clone()).collect()
    }

    /// Whether all the rows of each stack have one shape.
    pub(super) fn are_even(&self) -> bool {
        self.padded.is_empty()
    }

    /// Appends row number `place` of each stack to `tensors`.
    pub(super) fn append(&self, place: usize, tensors: &mut Vec<Tensor>) -> Result<()> {
        let first = tensors.len();
        for (stack, (spec, apart)) in self.stacks.iter().zip(&self.rows) {
            tensors.push(match apart {
                Some(rows) => rows[place].view(0, spec)?,
                None => stack.view(place * spec.count()?, spec)?,
            });
        }
        for (index, sizes) in &self.padded {
            let (row, rank) =
                (&mut tensors[first + index], sizes.len() / self.stacks[*index].dims()?[0]);
            let ranges = sizes[place * rank..][..rank].iter().map(|&size| SliceItem::from(..size));
            *row = row.slice([SliceItem::ELLIPSIS].into_iter().chain(ranges).collect::<Vec<_>>());
            row.check()?;
        }
        Ok(())
    }
}

/// Stacks one or more `rows`.
pub(super) fn stack_rows(mut rows: Vec<Tensor>, gives: Gives) -> Result<Tensor> {
    let mut largest = rows[0].dims()?.to_vec();
    for row in rows.iter().filter(|_| gives != Gives::Stack) {
        largest.iter_mut().zip(row.dims()?).for_each(|(most, &size)| *most = size.max(*most));
    }
    for row in &mut rows {
        if gives != Gives::Stack && row.dims()? != largest {
            let margins = largest.iter().zip(row.dims()?).map(|(most, size)| [0, most - size]);
            *row = pad(&*row, margins.collect::<Vec<_>>());
        }
        *row = row.view(0, &TensorSpec::of(row.dtype(), row.shape()?.stacked(Some(1))))?;
    }
    let spec = rows[0].spec()?;
    if gives == Gives::Residual && spec.dtype.is_numeric() {
        // The backward loop takes the rows apart again, so they are not copied together.
        let spec = TensorSpec::of(spec.dtype, spec.shape.with_size(0, Some(rows.len())));
        return Ok(Tensor::sparse(spec, RowSparse::of_each_row(rows)));
    }
    let stack = concat(rows, 0);
    stack.check().map(|()| stack)
}
