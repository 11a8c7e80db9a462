//! Numbers from their digits.

use std::str::FromStr;

use super::{measuring, quoted, trimmed};
use crate::engine::error::error;
use crate::engine::op::compose;
use crate::{DType, Element, IntoTensor, Result, Tensor};

/// The number that each string spells, as a float or an integer of 32 or 64 bits. White space may
/// surround it. Anything else is an error that names the row.
#[track_caller]
pub fn to_number(x: impl IntoTensor, dtype: DType) -> Tensor {
    const OP: &str = "StringToNumber";
    let numbers = compose(OP, [x.into_tensor()], |[x]| {
        let routine = match dtype {
            DType::F32 => measuring(OP, parse::<f32>),
            DType::F64 => measuring(OP, parse::<f64>),
            DType::I32 => measuring(OP, parse::<i32>),
            DType::I64 => measuring(OP, parse::<i64>),
            DType::U32 => measuring(OP, parse::<u32>),
            DType::U64 => measuring(OP, parse::<u64>),
            other => return Err(other.unsupported()),
        };
        Ok(routine.attr("out_type", dtype).apply(x))
    });
    Tensor::or_failed(dtype, numbers.check().map(|()| numbers))
}

fn parse<T: Element + FromStr>(string: &[u8]) -> Result<T> {
    let text = str::from_utf8(trimmed(string)).unwrap_or_default();
    // As a float, TensorFlow reads a whole number in hexadecimal too.
    let hexadecimal = || {
        let (sign, digits) = text.split_once("0x").or_else(|| text.split_once("0X"))?;
        let is_taken = T::DTYPE.is_floating() && !digits.starts_with('+');
        let value = u64::from_str_radix(digits, 16).ok().filter(|_| is_taken)?;
        format!("{sign}{value}").parse().ok().filter(|_| matches!(sign, "" | "-"))
    };
    let number = text.parse().ok().or_else(hexadecimal);
    number.ok_or_else(|| error!(Damaged, "{} is not a number of {}", quoted(string), T::DTYPE))
}
