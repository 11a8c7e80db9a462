//! Stacking a stream's items.

use std::cmp::Reverse;
use std::iter::Fuse;

use crate::engine::error::{ensure, error};
use crate::engine::graph::{flatten, layout, refill};
use crate::{Error, Result, Tensor, Traceable, stack};

/// What can be batched: a tensor or a structure of them, or a [`Result`] of one.
#[diagnostic::on_unimplemented(
    message = "items of `{Self}` cannot be stacked into batches",
    note = "`map` each item to a tensor or a tuple of tensors, or to a `tf::Result` of one",
    note = "for a struct of tensors, write `#[derive(tapeflow::Traceable)]`"
)]
pub trait Sample {
    /// The structure, which a batch has too.
    type Tensors: Traceable;

    #[doc(hidden)]
    fn into_tensors(self) -> Result<Self::Tensors>;
}

#[diagnostic::do_not_recommend]
impl<T: Traceable> Sample for T {
    type Tensors = T::Values;

    fn into_tensors(self) -> Result<T::Values> {
        Ok(self.into_values())
    }
}

#[diagnostic::do_not_recommend]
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
    /// The items that have been read, in groups of one dtype, shape and structure, with the errors
    /// between them. The groups are in the order of their first items. Which items are the odd ones
    /// shows only as the groups grow.
    waiting: Vec<Result<Vec<<I::Item as Sample>::Tensors>>>,
}

impl<I: Iterator<Item: Sample>> Batch<I> {
    pub(super) fn new(source: I, size: usize) -> Self {
        Self { source: Some(source.fuse()), size, drop_remainder: false, waiting: Vec::new() }
    }

    /// Whether to leave out a last batch that is short. By default it is kept.
    pub fn drop_remainder(self, drop_remainder: bool) -> Self {
        Self { drop_remainder, ..self }
    }

    fn add(&mut self, sample: I::Item) {
        let sample = match sample.into_tensors() {
            Ok(sample) => sample,
            Err(error) => return self.waiting.push(Err(error)),
        };
        let mut groups = self.waiting.iter_mut().flatten();
        match groups.find(|group| check_alike(&group[0], &sample).is_ok()) {
            Some(group) => group.push(sample),
            None => {
                let is_sound = flatten(&sample).iter().try_for_each(Tensor::check);
                self.waiting.push(is_sound.map(|()| vec![sample]));
            }
        }
    }

    /// The number of items at `place`, which is 0 for an error.
    fn len_at(&self, place: usize) -> usize {
        self.waiting[place].as_ref().map_or(0, Vec::len)
    }

    /// Turns the oldest item of the smallest group into an error. `usual` is the group that will
    /// make the batch.
    fn refuse_one(&mut self, usual: usize) -> Option<Error> {
        let others = (0..self.waiting.len()).filter(|&place| place != usual);
        let place = others.min_by_key(|&place| self.len_at(place).max(1))?;
        let error = match (&self.waiting[usual], &self.waiting[place]) {
            (Ok(usual), Ok(odd)) => check_alike(&usual[0], &odd[0]).err(),
            (Err(error), _) | (_, Err(error)) => Some(error.clone()),
        };
        match &mut self.waiting[place] {
            Ok(odd) if odd.len() > 1 => drop(odd.remove(0)),
            _ => drop(self.waiting.remove(place)),
        }
        error
    }
}

fn check_alike<T: Traceable>(usual: &T, sample: &T) -> Result<()> {
    let (theirs, own) = (layout(usual), layout(sample));
    ensure!(
        theirs == own,
        InvalidArgument,
        "one item of a batch has the structure {theirs} and another {own}"
    );
    for (theirs, own) in flatten(usual).iter().zip(flatten(sample)) {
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
    Ok(())
}

fn stacked<T: Traceable>(samples: &[T]) -> Result<T> {
    let rows: Vec<_> = samples.iter().map(flatten).collect();
    let column = |index: usize| stack(rows.iter().map(|row| &row[index]), 0);
    let columns: Vec<_> = (0..rows[0].len()).map(column).collect();
    columns.iter().try_for_each(Tensor::check).map(|()| refill(&samples[0], columns))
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
        loop {
            let places = 0..self.waiting.len();
            let usual = places.clone().min_by_key(|&place| Reverse(self.len_at(place)));
            let count = usual.map_or(0, |usual| self.len_at(usual));
            if usual.is_some() && count == 0 {
                return self.waiting.remove(0).err().map(Err);
            }
            let odd = places.map(|place| self.len_at(place).max(1)).sum::<usize>() - count;
            if count.max(odd) < self.size
                && let Some(sample) = self.source.as_mut()?.next()
            {
                self.add(sample);
                continue;
            }
            if let Some(error) = self.refuse_one(usual?) {
                return Some(Err(error));
            }
            let samples = self.waiting.pop()?.ok()?;
            return (count == self.size || !self.drop_remainder).then(|| stacked(&samples));
        }
    }
}
