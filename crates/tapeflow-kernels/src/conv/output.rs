//! Where a convolution's result goes.

use crate::buffer::OutOfMemory;

pub(super) type Result<T = ()> = std::result::Result<T, OutOfMemory>;

/// Changes a run of an output in place, given the number of its first element.
pub type Finish<'a, T> = &'a (dyn Fn(usize, &mut [T]) + Sync);

/// The output of a convolution or a pooling.
pub struct Output<'a, T> {
    /// The elements.
    pub values: &'a mut [T],
    /// What is done to each run of them as soon as it is complete, while it is still in the cache.
    pub finish: Option<Finish<'a, T>>,
}

impl<'a, T> From<&'a mut [T]> for Output<'a, T> {
    fn from(values: &'a mut [T]) -> Self {
        Self { values, finish: None }
    }
}
