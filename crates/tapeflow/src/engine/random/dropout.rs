//! Dropout.

use super::Stream;
use super::sample::{Distribution, standard};
use crate::engine::error::ensure;
use crate::engine::op::compose;
use crate::engine::ops::cast::in_full_precision;
use crate::{DType, IntoTensor, Result, Tensor, greater_equal, select};

/// Zeroes each element with probability `rate`, and scales the rest by `1 / (1 - rate)`.
#[track_caller]
pub fn dropout(x: impl IntoTensor, rate: f64) -> Tensor {
    drop_out(x.into_tensor(), rate, Stream::OfThread)
}

/// As [`dropout`], always the same for a `seed` of two integers.
#[track_caller]
pub fn stateless_dropout(x: impl IntoTensor, rate: f64, seed: impl IntoTensor) -> Tensor {
    drop_out(x.into_tensor(), rate, Stream::Seeded(seed.into_tensor()))
}

#[track_caller]
pub(crate) fn drop_out(x: Tensor, rate: f64, stream: Stream) -> Tensor {
    compose("Dropout", [x], |[x]| {
        check_rate(rate)?;
        let dtype = x.dtype().require(DType::is_floating)?;
        if rate == 0.0 {
            return Ok(crate::identity(x));
        }
        let noise =
            standard(stream, Distribution::Uniform, x.dynamic_shape(), dtype.computed_as())?;
        let scaled = in_full_precision(x, |x| x * (1.0 / (1.0 - rate)));
        Ok(select(greater_equal(noise, rate), scaled, 0))
    })
}

pub(crate) fn check_rate(rate: f64) -> Result<()> {
    ensure!(
        (0.0..1.0).contains(&rate),
        InvalidArgument,
        "a dropout rate is at least 0 and below 1, not {rate}"
    );
    Ok(())
}
