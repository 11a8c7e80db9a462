//! Euclidean norms, and scaling by them.

use super::cast::{cast_if_needed, compose_in_full_precision, in_full_precision, widen};
use super::require::{require, require_broadcast};
use super::rescale::{in_units, peak, unit_for};
use crate::engine::op::{Origin, compose};
use crate::engine::tensor::like;
use crate::math::*;
use crate::{Axes, DType, IntoAxes, IntoTensor, Tensor, keep_dims, reshape, select, stack};

/// The square root, with a gradient of 0 at 0.
pub(super) fn root(x: Tensor) -> Tensor {
    let is_zero = equal(&x, 0);
    select(&is_zero, 0, sqrt(select(&is_zero, 1, x)))
}

fn sum_of_squares(x: Tensor, axes: Axes) -> Tensor {
    reduce_sum(if x.dtype().is_complex() { real(conj(&x) * x) } else { square(x) }, axes)
}

/// A norm as the product `size * unit`. The two are kept apart, since the product may overflow.
struct Norm {
    size: Tensor,
    /// It has the axes that were reduced, with size 1.
    unit: Tensor,
}

impl Norm {
    fn of(x: Tensor, axes: Axes) -> Self {
        let unit = unit_for(peak(&x, &axes));
        Self { size: root(sum_of_squares(in_units(x, &unit), axes)), unit }
    }

    /// The norm of all of `tensors` together, in the precision of the first. None of them may be in
    /// half precision.
    fn of_all(tensors: &[Tensor]) -> Self {
        let dtype = tensors.first().map_or(DType::F32, |first| first.dtype().real());
        let all = |each: &dyn Fn(&Tensor) -> Tensor| {
            let parts = tensors.iter().map(|x| reshape(cast_if_needed(each(x), dtype), []));
            stack(parts.chain([like(0, dtype)]), 0)
        };
        let unit = unit_for(reduce_max(all(&|x| peak(x, &(..).into())), ..));
        let squares = all(&|x| sum_of_squares(in_units(x.clone(), &unit), (..).into()));
        Self { size: root(reduce_sum(squares, ..)), unit }
    }

    fn value(&self) -> Tensor {
        reshape(&self.unit, self.size.dynamic_shape()) * &self.size
    }

    /// A function that scales a tensor of this norm down to a norm of at most `limit`.
    fn clipping(&self, limit: Tensor) -> impl Fn(Tensor) -> Tensor + use<> {
        let limit = require(limit.clone(), greater(limit, 0), "a norm's limit must be above 0");
        let is_within = less_equal(self.value(), &limit);
        let [unit, size, limit] =
            [&self.unit, &self.size, &limit].map(|part| select(&is_within, 1, part));
        // The unit is kept apart, since the quotient of the limit and the norm could underflow.
        let factor = limit / size;
        move |x| cast_if_needed(factor.clone(), x.dtype()) * in_units(x, &unit)
    }
}

/// The Euclidean norm over `axes`. Its gradient at 0 is 0.
#[track_caller]
pub fn norm(x: impl IntoTensor, axes: impl IntoAxes) -> Tensor {
    let axes = axes.into();
    compose_in_full_precision("Norm", [x.into_tensor()], |[x]| {
        x.dtype().require(DType::is_differentiable)?;
        Ok(Norm::of(x, axes).value())
    })
}

/// `x` divided by its Euclidean norm along `axes`. A norm below 10⁻⁶ counts as 10⁻⁶.
#[track_caller]
pub fn l2_normalize(x: impl IntoTensor, axes: impl IntoAxes) -> Tensor {
    const MIN_NORM: f64 = 1e-6;
    let axes = keep_dims(axes);
    compose_in_full_precision("L2Normalize", [x.into_tensor()], |[x]| {
        let dtype = x.dtype().require(DType::is_differentiable)?;
        let unit = unit_for(maximum(peak(&x, &axes), MIN_NORM));
        let x = in_units(x, &unit);
        let size = root(sum_of_squares(x.clone(), axes));
        Ok(&x / cast_if_needed(maximum(size, MIN_NORM / unit), dtype))
    })
}

/// `x`, scaled down so that its Euclidean norm over `axes` is at most `limit`.
#[track_caller]
pub fn clip_by_norm(x: impl IntoTensor, limit: impl IntoTensor, axes: impl IntoAxes) -> Tensor {
    let (x, axes) = (x.into_tensor(), keep_dims(axes));
    let wide = x.dtype().computed_as().real();
    compose("ClipByNorm", [x, widen(like(limit, wide))], |[x, limit]| {
        x.dtype().require(DType::is_differentiable)?;
        let limit = require_broadcast(limit, &x.dynamic_shape(), "the limit")?;
        Ok(in_full_precision(x, |x| Norm::of(x.clone(), axes).clipping(limit)(x)))
    })
}

/// The Euclidean norm of all of `tensors` together, in the precision of the first.
#[track_caller]
pub fn global_norm(tensors: impl IntoIterator<Item: IntoTensor>) -> Tensor {
    let tensors = super::join::tensors(tensors);
    compose("GlobalNorm", [], |[]| Ok(Norm::of_all(&widened(&tensors)).value()))
}

/// Scales all of `tensors` by one factor, so that their [`global_norm`] is at most `limit`. Also
/// returns that norm before the scaling.
///
/// ```
/// let (clipped, norm) = tapeflow::clip_by_global_norm([3.0, 4.0], 1.0);
/// assert_eq!((clipped[1].scalar::<f64>()?, norm.scalar::<f64>()?), (0.8, 5.0));
/// # Ok::<(), tapeflow::Error>(())
/// ```
#[track_caller]
pub fn clip_by_global_norm(
    tensors: impl IntoIterator<Item: IntoTensor>,
    limit: impl IntoTensor,
) -> (Vec<Tensor>, Tensor) {
    let tensors = super::join::tensors(tensors);
    Origin::scope(Some(Origin::caller().within("ClipByGlobalNorm")), || {
        let wide = widened(&tensors);
        let norm = Norm::of_all(&wide);
        let clip = norm.clipping(like(limit, norm.size.dtype()));
        let own = |(wide, x): (Tensor, &Tensor)| cast_if_needed(clip(wide), x.dtype());
        (wide.into_iter().zip(&*tensors).map(own).collect(), norm.value())
    })
}

fn widened(tensors: &[Tensor]) -> Vec<Tensor> {
    tensors.iter().cloned().map(widen).collect()
}
