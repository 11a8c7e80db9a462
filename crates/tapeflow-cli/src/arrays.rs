//! Arrays as people save them, made into what a model takes.

use std::path::Path;

use anyhow::{Result, ensure};
use tapeflow::io::{Format, NamedTensors};
use tapeflow::saved_model::Signature;
use tapeflow::{self as tf, DType, Tensor};

use crate::devices::on_host;

/// The format of a file of arrays, which is npz unless its extension names another.
pub(crate) fn format_of(path: &Path) -> Format {
    Some(Format::of(path)).filter(|format| *format != Format::Checkpoint).unwrap_or(Format::Npz)
}

/// The arrays of a file, or none without one.
pub(crate) fn read(path: Option<&Path>) -> Result<NamedTensors> {
    Ok(path.map(|path| format_of(path).read(path)).transpose()?.unwrap_or_default())
}

/// `arrays`, with the name and the dtypes that `signature` wants, where that is only a matter of
/// form. What still does not fit is left for the call to refuse.
pub(crate) fn for_signature(arrays: NamedTensors, signature: &Signature) -> Result<NamedTensors> {
    let is_alone = arrays.names().len() == 1 && signature.inputs().len() == 1;
    let fitted = |(name, array): (String, Tensor)| match signature
        .inputs()
        .find(|(own, _)| is_alone || *own == name)
    {
        Some((name, info)) => Ok((name.to_owned(), converted(array, info.dtype(), name)?)),
        None => Ok((name, array)),
    };
    arrays.into_iter().map(fitted).collect()
}

/// `array` as `dtype`, if that is another width of the same kind of number.
pub(crate) fn converted(array: Tensor, dtype: Option<DType>, name: &str) -> Result<Tensor> {
    let kind = |dtype: DType| [dtype.is_integer(), dtype.is_floating(), dtype.is_complex()];
    let Some(dtype) = dtype.filter(|&dtype| {
        dtype != array.dtype() && kind(dtype) == kind(array.dtype()) && kind(dtype).contains(&true)
    }) else {
        return Ok(array);
    };
    let converted = on_host(|| tf::cast(&array, dtype));
    ensure!(
        on_host(|| keeps_values(&array, &converted))?,
        "the input {name:?} should be {dtype}, and holds a value of {} that does not fit in that",
        array.dtype()
    );
    Ok(converted)
}

fn keeps_values(array: &Tensor, converted: &Tensor) -> tf::Result<bool> {
    let is_kept = if converted.dtype().is_integer() {
        let keeps_sign = tf::equal(tf::less(array, 0), tf::less(converted, 0));
        tf::logical_and(keeps_sign, tf::equal(tf::cast(converted, array.dtype()), array))
    } else {
        tf::equal(tf::math::is_finite(array), tf::math::is_finite(converted))
    };
    tf::reduce_all(is_kept, ..).scalar()
}
