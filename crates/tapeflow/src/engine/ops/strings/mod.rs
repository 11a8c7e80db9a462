//! Ops on strings. Each gives what TensorFlow's op of that name gives, also for bytes that are not
//! UTF-8.

pub(crate) mod edit;
pub(crate) mod hash;
pub(crate) mod join;
pub(crate) mod numbers;
pub(crate) mod patterns;
#[cfg(feature = "regex")]
mod re2;
mod runs;
pub(crate) mod split;

pub(crate) use runs::{Run, in_row, in_runs};

use crate::engine::error::try_with_capacity;
use crate::engine::op::Routine;
use crate::engine::tensor::Pool;
use crate::{DType, Element, Result, Shape, Tensor, TensorSpec};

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

/// The shape rule of an op that gives one element of `dtype` for each string of its first input.
pub(crate) fn one_for_each(dtype: DType) -> impl Fn(&[Tensor]) -> Result<Vec<TensorSpec>> {
    move |x| Ok(vec![TensorSpec::of(dtype, shape_of_strings(&x[0])?.clone())])
}

/// The strings that `push` adds to a pool, one for each of a run of `x`.
pub(crate) fn rewritten(
    x: &Tensor,
    push: &(dyn Fn(Run, &mut Pool) -> Result<()> + Sync),
) -> Result<Tensor> {
    let pools = in_runs(x, &|run| {
        // The results may be far shorter, as when each is a few letters of one long string.
        let (bytes, mut pool) =
            (run.iter().map(|own| own.len().min(1 << 8)).sum(), Pool::default());
        pool.reserve(bytes, run.places.len())?;
        push(run, &mut pool).map(|()| pool)
    });
    Pool::joined(pools?)?.into_tensor(x.dims()?)
}

/// An op that gives a string for each string.
pub(crate) fn rewriting(
    op: &'static str,
    push: impl Fn(&[u8], &mut Pool) -> Result<()> + Send + Sync + 'static,
) -> Routine {
    Routine::new(op, one_for_each(DType::String), move |x| {
        Ok(vec![rewritten(&x[0], &|run, pool| run.for_each(&mut |string| push(string, pool)))?])
    })
}

/// The value that `measure` gives for each string of `x`.
pub(crate) fn measured<T: Element + Send + Sync>(
    x: &Tensor,
    measure: impl Fn(&[u8]) -> Result<T> + Sync,
) -> Result<Tensor> {
    let parts = in_runs(x, &|run| {
        let mut values = try_with_capacity(run.places.len())?;
        run.for_each(&mut |string| measure(string).map(|value| values.push(value)))?;
        Ok(values)
    });
    Tensor::from_vec(parts?.into_iter().flatten().collect(), x.dims()?)
}

/// An op that gives a number or a flag for each string.
pub(crate) fn measuring<T: Element + Send + Sync>(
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
