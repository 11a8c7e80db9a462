//! The diagonals of matrices.

use super::create::iota;
use crate::error::ensure;
use crate::op::compose;
use crate::{DType, IntoTensor, Tensor, expand_dims, less, less_equal, logical_and, logical_or};
use crate::{cast, select, zeros};

/// Keeps the main diagonal of each matrix of `x`, with `lower` diagonals below it and `upper` above
/// it, and makes the rest zeros. A negative count keeps all on its side.
#[track_caller]
pub fn band_part(x: impl IntoTensor, lower: impl IntoTensor, upper: impl IntoTensor) -> Tensor {
    compose(
        "BandPart",
        [x.into_tensor(), lower.into_tensor(), upper.into_tensor()],
        |[x, lower, upper]| {
            ensure!(x.rank()? >= 2, Shape, "a matrix has at least two axes");
            let below = expand_dims(iota(&x.dim(-2)), 1) - iota(&x.dim(-1));
            let within = |distance: Tensor, count: Tensor| {
                count.dtype().require(DType::is_integer)?;
                count.shape()?.of_rank::<0>("one count of diagonals")?;
                let count = cast(count, DType::I64);
                Ok(logical_or(less(&count, 0), less_equal(distance, count)))
            };
            let is_kept = logical_and(within(below.clone(), lower)?, within(-below, upper)?);
            Ok(select(is_kept, &x, zeros([], x.dtype())))
        },
    )
}
