//! Stacking a stream's items.

use std::iter::Fuse;

use crate::error::{ensure, error};
use crate::graph::{flatten, layout, refill};
use crate::{Result, Tensor, Traceable, stack};

/// What can be batched: a tensor or a structure of them, or a [`Result`] of one.
pub trait Sample {
    /// The structure, which a batch has too.
    type Tensors: Traceable;

    #[doc(hidden)]
    fn into_tensors(self) -> Result<Self::Tensors>;
}

impl<T: Traceable> Sample for T {
    type Tensors = T::Values;

    fn into_tensors(self) -> Result<T::Values> {
        Ok(self.into_values())
    }
}

impl<T: Traceable> Sample for Result<T> {
    type Tensors = T::Values;

    fn into_tensors(self) -> Result<T::Values> {
        self.map(T::into_values)
    }
}

/// What [`Dataset::batch`](super::Dataset::batch) gives.
#[must_use = "an iterator does nothing until it is consumed"]
pub struct Batch<I: Iterator<Item: Sample>> {
    /// `None` once a size of 0 has been reported.
    source: Option<Fuse<I>>,
    size: usize,
    drop_remainder: bool,
    waiting: Vec<<I::Item as Sample>::Tensors>,
}

impl<I: Iterator<Item: Sample>> Batch<I> {
    pub(super) fn new(source: I, size: usize) -> Self {
        Self { source: Some(source.fuse()), size, drop_remainder: false, waiting: Vec::new() }
    }

    /// Whether to leave out a last batch that is short. At first it is kept.
    pub fn drop_remainder(self, drop_remainder: bool) -> Self {
        Self { drop_remainder, ..self }
    }

    fn add(&mut self, sample: I::Item) -> Result<()> {
        let sample = sample.into_tensors()?;
        let first = self.waiting.first().unwrap_or(&sample);
        let (theirs, own) = (layout(first), layout(&sample));
        ensure!(
            theirs == own,
            InvalidArgument,
            "one item of a batch has the structure {theirs} and another {own}"
        );
        for (theirs, own) in flatten(first).iter().zip(flatten(&sample)) {
            let (theirs, own) = (theirs.spec()?, own.spec()?);
            ensure!(
                theirs.dtype == own.dtype,
                DType,
                "one item of a batch has {theirs} where another has {own}"
            );
            ensure!(
                theirs == own,
                Shape,
                "one item of a batch has {theirs} where another has {own}; pad them alike"
            );
        }
        self.waiting.push(sample);
        Ok(())
    }
}

impl<I: Iterator<Item: Sample>> Iterator for Batch<I> {
    type Item = Result<<I::Item as Sample>::Tensors>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.size == 0 {
            return self
                .source
                .take()
                .map(|_| Err(error!(InvalidArgument, "a batch has at least one item")));
        }
        while self.waiting.len() < self.size
            && let Some(sample) = self.source.as_mut()?.next()
        {
            if let Err(error) = self.add(sample) {
                return Some(Err(error));
            }
        }
        let samples = std::mem::take(&mut self.waiting);
        let first =
            samples.first().filter(|_| samples.len() == self.size || !self.drop_remainder)?;
        let rows: Vec<_> = samples.iter().map(flatten).collect();
        let column = |index: usize| stack(rows.iter().map(|row| &row[index]), 0);
        let columns: Vec<_> = (0..rows[0].len()).map(column).collect();
        Some(columns.iter().try_for_each(Tensor::check).map(|()| refill(first, columns)))
    }
}
