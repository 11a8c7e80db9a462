//! Ops on strings. Each gives what TensorFlow's op of that name gives, also for bytes that are not
//! UTF-8.

pub(crate) mod edit;
pub(crate) mod hash;
pub(crate) mod join;
pub(crate) mod numbers;
pub(crate) mod patterns;
#[cfg(feature = "regex")]
mod re2;
pub(crate) mod split;

use crate::engine::error::try_with_capacity;
use crate::engine::op::Routine;
use crate::engine::tensor::Pool;
use crate::{DType, Element, Error, Result, Shape, Tensor, TensorSpec};

/// What an op on strings counts as one character.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Unit {
    /// A byte. Only ASCII letters then have a case. This is TensorFlow's default.
    Byte,
    /// A code point of UTF-8.
    Utf8Char,
}

/// The shape of `x`, which must hold strings.
pub(crate) fn shape_of_strings(x: &Tensor) -> Result<&Shape> {
    x.dtype().same_as(DType::String).and(x.shape())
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

/// Calls `visit` with each string of `x`. An error names the row.
pub(crate) fn for_each<'a>(
    x: &'a Tensor,
    visit: &mut dyn FnMut(&'a [u8]) -> Result<()>,
) -> Result<()> {
    let mut strings = x.strings()?.iter().enumerate();
    strings.try_for_each(|(place, string)| visit(string).map_err(|error| in_row(error, x, place)))
}

/// The shape rule of an op that gives one element of `dtype` for each string of its first input.
pub(crate) fn one_for_each(dtype: DType) -> impl Fn(&[Tensor]) -> Result<Vec<TensorSpec>> {
    move |x| Ok(vec![TensorSpec::of(dtype, shape_of_strings(&x[0])?.clone())])
}

/// The strings that `push` adds to a pool, one for each of `x`.
pub(crate) fn rewritten(
    x: &Tensor,
    push: &mut dyn FnMut(&[u8], &mut Pool) -> Result<()>,
) -> Result<Tensor> {
    let (mut pool, strings) = (Pool::default(), x.strings()?);
    // The results may be far shorter, as when each is a few letters of one long string.
    let bytes = strings.iter().map(|string| string.len().min(256)).sum();
    pool.reserve(bytes, strings.len())?;
    for_each(x, &mut |string| push(string, &mut pool))?;
    pool.into_tensor(x.dims()?)
}

/// An op that gives a string for each string.
pub(crate) fn rewriting(
    op: &'static str,
    push: impl Fn(&[u8], &mut Pool) -> Result<()> + Send + Sync + 'static,
) -> Routine {
    Routine::new(op, one_for_each(DType::String), move |x| Ok(vec![rewritten(&x[0], &mut &push)?]))
}

/// The value that `measure` gives for each string of `x`.
pub(crate) fn measured<T: Element>(
    x: &Tensor,
    measure: impl Fn(&[u8]) -> Result<T>,
) -> Result<Tensor> {
    let mut values = try_with_capacity(x.strings()?.len())?;
    for_each(x, &mut |string| measure(string).map(|value| values.push(value)))?;
    Tensor::from_vec(values, x.dims()?)
}

/// An op that gives a number or a flag for each string.
pub(crate) fn measuring<T: Element>(
    op: &'static str,
    measure: impl Fn(&[u8]) -> Result<T> + Send + Sync + 'static,
) -> Routine {
    Routine::new(op, one_for_each(T::DTYPE), move |x| Ok(vec![measured(&x[0], &measure)?]))
}

/// Whether TensorFlow takes `byte` for white space. Unlike Rust, it does a vertical tab.
pub(crate) fn is_space(byte: &u8) -> bool {
    byte.is_ascii_whitespace() || *byte == 0x0b
}

pub(crate) fn trimmed_start(string: &[u8]) -> &[u8] {
    &string[string.iter().take_while(|byte| is_space(byte)).count()..]
}

pub(crate) fn trimmed(string: &[u8]) -> &[u8] {
    trimmed_start(&string[..string.iter().rposition(|byte| !is_space(byte)).map_or(0, |i| i + 1)])
}

/// The start of `string`, for an error to show.
pub(crate) fn quoted(string: &[u8]) -> String {
    const MAX_BYTES: usize = 60;
    let start = String::from_utf8_lossy(&string[..string.len().min(MAX_BYTES)]);
    format!("{start:?}{}", if string.len() > MAX_BYTES { "…" } else { "" })
}
