//! Reading and writing slices that are chosen by index.

use std::collections::HashMap;

use crate::map::{self, Kernel};
use crate::parallel::for_rows;

/// An array seen as `[batch, outer, len, slice]`, where each batch has indices into `len`.
#[derive(Debug, Clone, Copy)]
pub struct Lookup<'a> {
    /// `[batch, count]` indices, each below `len`.
    pub indices: &'a [usize],
    /// The size of the leading axis that the array and the indices share.
    pub batch: usize,
    /// The size of the axis before the indexed one.
    pub outer: usize,
    /// The size of the indexed axis.
    pub len: usize,
    /// The bytes that one index picks.
    pub slice_bytes: usize,
}

impl Lookup<'_> {
    /// The number of indices that each batch has.
    pub fn count(&self) -> usize {
        self.indices.len().checked_div(self.batch).unwrap_or(0)
    }

    /// Whether an index may occur so often that adding its updates one by one in `f32` would lose
    /// accuracy. Once such a sum is large enough, it stops growing at all.
    pub fn is_crowded(&self) -> bool {
        const MAX_TERMS: usize = 1 << 14;
        /// Indices are counted by their remainders, which can only overestimate.
        const BINS: usize = 1 << 12;
        if self.count() <= MAX_TERMS {
            return false;
        }
        let mut counts = vec![0; BINS];
        self.indices.iter().for_each(|index| counts[index % BINS] += 1);
        counts.into_iter().any(|count: usize| count > MAX_TERMS)
    }

    /// For each of the `batch * outer` lines, its indices.
    fn lines(&self) -> impl Iterator<Item = &[usize]> {
        let batches = self.indices.chunks_exact(self.count());
        batches.flat_map(|indices| std::iter::repeat_n(indices, self.outer))
    }
}

/// Copies the chosen slices of `source` to `out`, which is `[batch, outer, count, slice]`.
pub fn gather(source: &[u8], lookup: Lookup, out: &mut [u8]) {
    let Lookup { indices, batch, outer, len, slice_bytes } = lookup;
    if out.is_empty() {
        return;
    }
    let (count, slices) = (indices.len() / batch, out.len() / slice_bytes);
    for_rows(out, slices, slices * (8 + slice_bytes / 4), |range, out| {
        for (at, slice) in range.zip(out.chunks_exact_mut(slice_bytes)) {
            let line = at / count;
            let index = indices[line / outer * count + at % count];
            slice.copy_from_slice(&source[(line * len + index) * slice_bytes..][..slice_bytes]);
        }
    });
}

/// The reverse of [`gather`]: replaces each chosen slice of `out` with `combine(slice, update)`, or
/// with the update itself, in the order of the indices.
pub fn scatter(updates: &[u8], lookup: Lookup, combine: Option<&dyn Kernel>, out: &mut [u8]) {
    if updates.is_empty() {
        return;
    }
    let size = lookup.slice_bytes;
    let mut updates = updates.chunks_exact(size);
    for (line, indices) in out.chunks_exact_mut(lookup.len * size).zip(lookup.lines()) {
        for (&index, update) in indices.iter().zip(&mut updates) {
            let slice = &mut line[index * size..][..size];
            match combine {
                Some(kernel) => map::update(kernel, slice, update),
                None => slice.copy_from_slice(update),
            }
        }
    }
}

/// As a [`scatter`] that adds `sign` times each update, with the sums kept in `f64`.
pub fn add_in_f64(updates: &[f32], lookup: Lookup, sign: f64, out: &mut [f32]) {
    if updates.is_empty() {
        return;
    }
    let size = lookup.slice_bytes / size_of::<f32>();
    let mut updates = updates.chunks_exact(size);
    for (line, indices) in out.chunks_exact_mut(lookup.len * size).zip(lookup.lines()) {
        let mut slices = HashMap::<usize, Vec<f64>>::new();
        for (&index, update) in indices.iter().zip(&mut updates) {
            let start = || line[index * size..][..size].iter().map(|&x| x.into()).collect();
            for (sum, &term) in slices.entry(index).or_insert_with(start).iter_mut().zip(update) {
                *sum += sign * f64::from(term);
            }
        }
        for (index, sums) in slices {
            line[index * size..].iter_mut().zip(sums).for_each(|(out, sum)| *out = sum as f32);
        }
    }
}
