//! The case, the length and the parts of each string.

use super::{Unit, measuring, one_for_each, quoted, rewriting, rewritten, trimmed};
use crate::engine::error::error;
use crate::engine::op::{Routine, compose};
use crate::engine::ops::broadcast::broadcast_shape;
use crate::engine::ops::require::require_shape;
use crate::{DType, IntoTensor, Result, Tensor, broadcast_to, cast};

impl Unit {
    fn name(self) -> &'static str {
        if self == Self::Byte { "BYTE" } else { "UTF8_CHAR" }
    }

    fn starts_at(self, byte: u8) -> bool {
        self == Self::Byte || !(0x80..0xc0).contains(&byte)
    }
}

/// Each string in lower case.
///
/// ```
/// use tapeflow::strings::{Unit, lower};
///
/// assert_eq!(lower("ÉCOLE", Unit::Utf8Char).scalar::<String>()?, "école");
/// assert_eq!(lower("ÉCOLE", Unit::Byte).scalar::<String>()?, "École");
/// # Ok::<(), tapeflow::Error>(())
/// ```
#[track_caller]
pub fn lower(x: impl IntoTensor, unit: Unit) -> Tensor {
    recased("StringLower", unit, <[u8]>::make_ascii_lowercase, str::to_lowercase)
        .apply(x.into_tensor())
}

/// Each string in upper case.
#[track_caller]
pub fn upper(x: impl IntoTensor, unit: Unit) -> Tensor {
    recased("StringUpper", unit, <[u8]>::make_ascii_uppercase, str::to_uppercase)
        .apply(x.into_tensor())
}

fn recased(
    op: &'static str,
    unit: Unit,
    of_ascii: fn(&mut [u8]),
    of_text: fn(&str) -> String,
) -> Routine {
    let kernel = move |x: &[Tensor]| {
        let recased = rewritten(&x[0], &|run, pool| {
            let mut bytes = Vec::new();
            run.for_each(&mut |string| {
                if unit == Unit::Utf8Char && !string.is_ascii() {
                    return pool.push(of_text(&String::from_utf8_lossy(string)).as_bytes());
                }
                string.clone_into(&mut bytes);
                of_ascii(&mut bytes);
                pool.push(&bytes)
            })
        });
        Ok(vec![recased?])
    };
    Routine::new(op, one_for_each(DType::String), kernel)
        .attr("encoding", if unit == Unit::Byte { "" } else { "utf-8" })
}

/// Each string without the ASCII white space at its ends.
#[track_caller]
pub fn strip(x: impl IntoTensor) -> Tensor {
    rewriting("StringStrip", |string, pool| pool.push(trimmed(string))).apply(x.into_tensor())
}

/// The length of each string, as an `i32`.
#[track_caller]
pub fn length(x: impl IntoTensor, unit: Unit) -> Tensor {
    let count = move |string: &[u8]| {
        let count = string.iter().filter(|&&byte| unit.starts_at(byte)).count();
        i32::try_from(count).map_err(|_| error!(TooLarge, "a length is past 2³¹"))
    };
    measuring("StringLength", count).attr("unit", unit.name()).apply(x.into_tensor())
}

/// At most `len` characters of each string, from number `start`. A negative `start` counts from the
/// end, and one that is outside its string is an error. The two have one shape, which broadcasts
/// with that of `x`.
#[track_caller]
pub fn substr(
    x: impl IntoTensor,
    start: impl IntoTensor,
    len: impl IntoTensor,
    unit: Unit,
) -> Tensor {
    compose(
        "Substr",
        [x.into_tensor(), start.into_tensor(), len.into_tensor()],
        |[x, start, len]| {
            start.dtype().require(DType::is_integer).and(len.dtype().require(DType::is_integer))?;
            let len = require_shape(len, &start.dynamic_shape(), "the lengths")?;
            let shape = broadcast_shape(&x, &start);
            let all = [x, cast(start, DType::I64), cast(len, DType::I64)];
            let kernel = move |x: &[Tensor]| {
                let (starts, lens) = (x[1].values::<i64>()?, x[2].values::<i64>()?);
                let parts = rewritten(&x[0], &|run, pool| {
                    let mut places = run.places.clone();
                    run.for_each(&mut |string| {
                        let place = places.next().expect("each string has one");
                        pool.push(part(string, starts[place], lens[place], unit)?)
                    })
                });
                Ok(vec![parts?])
            };
            Ok(Routine::new("Substr", one_for_each(DType::String), kernel)
                .attr("T", DType::I64)
                .attr("unit", unit.name())
                .apply(all.map(|own| broadcast_to(own, shape.clone()))))
        },
    )
}

fn part(string: &[u8], start: i64, len: i64, unit: Unit) -> Result<&[u8]> {
    let starts = |from: usize| {
        (from..string.len()).filter(move |&at| at == from || unit.starts_at(string[at]))
    };
    let distance = usize::try_from(start.unsigned_abs()).unwrap_or(usize::MAX);
    let first = match unit {
        Unit::Byte if start < 0 => string.len().checked_sub(distance),
        Unit::Byte => Some(distance).filter(|&first| first <= string.len()),
        Unit::Utf8Char if start < 0 => starts(0).nth_back(distance - 1),
        Unit::Utf8Char => starts(0).chain([string.len()]).nth(distance),
    };
    let first =
        first.ok_or_else(|| error!(OutOfRange, "{} has no position {start}", quoted(string)))?;
    // For TensorFlow, a negative number of bytes is all of them, and one of characters is none.
    let len = usize::try_from(len).unwrap_or(if unit == Unit::Byte { usize::MAX } else { 0 });
    Ok(&string[first..starts(first).nth(len).unwrap_or(string.len())])
}
