//! Shuffling a stream.

use std::iter::Fuse;

use tapeflow_kernels::philox::{Philox, join};

/// What [`Dataset::shuffle`](super::Dataset::shuffle) gives.
#[must_use = "an iterator does nothing until it is consumed"]
pub struct Shuffle<I: Iterator> {
    source: Fuse<I>,
    buffer: Vec<I::Item>,
    buffer_size: usize,
    place: Philox,
}

impl<I: Iterator> Shuffle<I> {
    pub(super) fn new(source: I, buffer_size: usize, seed: u64) -> Self {
        let place = Philox::scrambled([seed, 0]);
        Self { source: source.fuse(), buffer: Vec::new(), buffer_size: buffer_size.max(1), place }
    }
}

impl<I: Iterator> Iterator for Shuffle<I> {
    type Item = I::Item;

    fn next(&mut self) -> Option<I::Item> {
        self.buffer.extend(self.source.by_ref().take(self.buffer_size - self.buffer.len()));
        self.place = self.place.skip(1);
        let held = self.buffer.len();
        (held > 0).then(|| self.buffer.swap_remove(below(held, self.place)))
    }
}

/// A random number below `limit`, read at this `place` in a random stream.
pub(super) fn below(limit: usize, place: Philox) -> usize {
    let [[low, high, ..]] = place.blocks();
    (join(low, high) % limit as u64) as usize
}
