//! Going through the strings of a tensor, on several threads where they are many.

use std::ops::Range;
use std::sync::OnceLock;

use tapeflow_kernels::threads;

use crate::engine::tensor::Strings;
use crate::{Error, Result, Tensor};

/// Some strings of a tensor, one after the other.
pub(crate) struct Run<'a> {
    tensor: &'a Tensor,
    strings: Strings<'a>,
    pub(crate) places: Range<usize>,
}

impl<'a> Run<'a> {
    pub(crate) fn all_of(tensor: &'a Tensor) -> Result<Self> {
        tensor.strings().map(|strings| Self { tensor, strings, places: 0..strings.len() })
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &'a [u8]> {
        self.places.clone().map(|place| self.strings.get(place))
    }

    /// Calls `visit` with each string. An error names the row.
    pub(crate) fn for_each(&self, visit: &mut dyn FnMut(&'a [u8]) -> Result<()>) -> Result<()> {
        let mut strings = self.places.clone().zip(self.iter());
        strings.try_for_each(|(place, string)| {
            visit(string).map_err(|error| in_row(error, self.tensor, place))
        })
    }
}

/// What `work` makes of each of the runs that `x` is cut into, of which there is at least one.
pub(crate) fn in_runs<'a, R: Send + Sync>(
    x: &'a Tensor,
    work: &(dyn Fn(Run<'a>) -> Result<R> + Sync),
) -> Result<Vec<R>> {
    // Fewer bytes than this take less time than handing them to another thread.
    const MIN_BYTES: usize = 1 << 14;
    let whole = Run::all_of(x)?;
    let enough = threads::count() * MIN_BYTES;
    let cost =
        |cost: usize, string: &[u8]| Some(cost + string.len() + 8).filter(|&sum| sum < enough);
    let count = (whole.iter().try_fold(0, cost).unwrap_or(enough) / MIN_BYTES).max(1);
    let results: Vec<_> = (0..count).map(|_| OnceLock::new()).collect();
    threads::run(count, &|index| {
        let places = threads::part(whole.places.len(), 1, index, count);
        results[index].get_or_init(|| work(Run { places, ..whole }));
    });
    results.into_iter().filter_map(OnceLock::into_inner).collect()
}

/// Adds to `error` the row of `x` that has element number `place`.
#[cold]
pub(crate) fn in_row(error: Error, x: &Tensor, place: usize) -> Error {
    match x.dims() {
        Ok([_, row @ ..]) => {
            error.within(format_args!("row {}", place / row.iter().product::<usize>().max(1)))
        }
        _ => error,
    }
}
