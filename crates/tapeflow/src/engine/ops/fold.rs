//! The kernels of reductions. What overflows on the way in `f32` is computed again in `f64`.

use smallvec::SmallVec;
use tapeflow_kernels::reduce::{self, Axis};
use tapeflow_kernels::{Number, Ordered, Real};

use super::convert;
use super::elementwise::{Row, arithmetic, bits};
use super::reduce::{AxisSet, Reduction};
use crate::engine::error::out_of_memory;
use crate::engine::op::evaluate_one;
use crate::engine::tensor::dispatch;
use crate::{DType, Error, Result, Tensor, TensorSpec};

/// Reduces the axes of `x` for which `is_folded` is true, to a tensor of `spec`. A mean is left as
/// a sum.
pub(crate) fn fold_axes(
    reduction: Reduction,
    x: &Tensor,
    is_folded: impl Fn(usize) -> bool,
    spec: &TensorSpec,
) -> Result<Tensor> {
    let fold = |x: &Tensor, spec: &TensorSpec| {
        fold_each(x, &is_folded, spec, |x, axis, spec| fold_axis(reduction, x, axis, spec))
    };
    let in_f64 = |spec: &TensorSpec| fold(&convert(x, DType::F64)?, spec);
    match (reduction, spec.dtype) {
        (Reduction::Sum, DType::F32) => unless_overflowed(fold(x, spec)?, in_f64),
        (Reduction::Prod, DType::F32) => redo_in_f64(fold(x, spec)?, f64::is_normal, in_f64),
        _ => fold(x, spec),
    }
}

/// `fast`, with each element that is not finite computed again by `in_f64`, which is given the spec
/// of the `f64` result.
pub(super) fn unless_overflowed(
    fast: Tensor,
    in_f64: impl FnOnce(&TensorSpec) -> Result<Tensor>,
) -> Result<Tensor> {
    let is_finite = dispatch!(real, fast.dtype(), T => reduce::all_finite::<T>(fast.values()?));
    if is_finite { Ok(fast) } else { redo_in_f64(fast, f64::is_finite, in_f64) }
}

/// `fast`, with each element that is not trusted replaced by what `in_f64` gives for it.
fn redo_in_f64(
    mut fast: Tensor,
    is_trusted: fn(f64) -> bool,
    in_f64: impl FnOnce(&TensorSpec) -> Result<Tensor>,
) -> Result<Tensor> {
    dispatch!(real, fast.dtype(), T => {
        if !fast.values::<T>()?.iter().all(|value| is_trusted(value.widened())) {
            let careful = in_f64(&TensorSpec::of(DType::F64, fast.shape()?.clone()))?;
            for (value, &careful) in fast.values_mut::<T>()?.iter_mut().zip(careful.values()?) {
                *value = if is_trusted(value.widened()) { *value } else { T::of(careful) };
            }
        }
    });
    Ok(fast)
}

pub(crate) fn fold_each<E: From<Error>>(
    x: &Tensor,
    is_folded: impl Fn(usize) -> bool,
    spec: &TensorSpec,
    fold_axis: impl Fn(&Tensor, Axis, &TensorSpec) -> Result<Tensor, E>,
) -> Result<Tensor, E> {
    // Adjacent axes that are both reduced, or both kept, are merged into one.
    let mut groups = SmallVec::<[(usize, bool); 4]>::new();
    for (axis, &size) in x.dims()?.iter().enumerate().filter(|(_, size)| **size != 1) {
        match groups.last_mut() {
            Some(group) if group.1 == is_folded(axis) => group.0 *= size,
            _ => groups.push((size, is_folded(axis))),
        }
    }
    let mut dims: SmallVec<[usize; 4]> = groups.iter().map(|group| group.0).collect();
    let mut folded = x.clone();
    let mut remaining = (0..groups.len()).filter(|&group| groups[group].1).peekable();
    while let Some(group) = remaining.next() {
        let axis = Axis::of(&dims, group);
        if remaining.peek().is_none() {
            return fold_axis(&folded, axis, spec);
        }
        dims[group] = 1;
        folded = fold_axis(&folded, axis, &TensorSpec::new(spec.dtype, &dims[..]))?;
    }
    Ok(folded.view(0, spec)?)
}

fn fold_axis(reduction: Reduction, x: &Tensor, axis: Axis, spec: &TensorSpec) -> Result<Tensor> {
    macro_rules! fold {
        ($identity:expr, $combine:expr) => {
            Tensor::build_as(spec, |out| {
                reduce::reduce(x.values()?, axis, $identity, $combine, out).map_err(out_of_memory)
            })
        };
    }
    match reduction {
        Reduction::Sum | Reduction::Mean => {
            dispatch!(number, spec.dtype, T => fold!(T::ZERO, T::plus))
        }
        Reduction::Prod => dispatch!(number, spec.dtype, T => fold!(T::ONE, T::times)),
        Reduction::Max => dispatch!(ordered, spec.dtype, T => fold!(T::LOWEST, T::larger)),
        Reduction::Min => dispatch!(ordered, spec.dtype, T => fold!(T::HIGHEST, T::smaller)),
        Reduction::All => fold!(1u8, u8::smaller),
        Reduction::Any => fold!(0u8, u8::larger),
    }
}

/// The mean of `x` over `axes`, as a tensor of `spec`.
pub(super) fn mean(x: &Tensor, axes: AxisSet, spec: &TensorSpec) -> Result<Tensor> {
    if spec.dtype.is_integer() {
        return mean_of_integers(x, axes, spec);
    }
    let count = crate::constant(axes.count(x.dims()?));
    let sum = |x: &Tensor, spec: &TensorSpec| {
        fold_axes(Reduction::Mean, x, |axis| axes.contains(axis), spec)
    };
    let share = |x: Tensor| {
        let count = convert(&count, x.dtype())?;
        evaluate_one(&arithmetic::Div, &mut [x, count])
    };
    let mean = share(sum(x, spec)?)?;
    if spec.dtype.is_complex() || x.dims()?.contains(&0) {
        return Ok(mean);
    }
    unless_overflowed(mean, |spec| sum(&share(convert(x, DType::F64)?)?, spec))
}

/// Sums in 64 bits, where narrow integers do not wrap. Wide ones are summed in two halves.
fn mean_of_integers(x: &Tensor, axes: AxisSet, spec: &TensorSpec) -> Result<Tensor> {
    let count = axes.count(x.dims()?).max(1) as i128;
    let dtype = if spec.dtype == DType::U64 { DType::U64 } else { DType::I64 };
    let (x, wide) = (convert(x, dtype)?, TensorSpec::of(dtype, spec.shape.clone()));
    let sum = |x: &Tensor| fold_axes(Reduction::Sum, x, |axis| axes.contains(axis), &wide);
    let half = |row: &Row, operand: i64| {
        sum(&evaluate_one(row, &mut [x.clone(), convert(&crate::constant(operand), dtype)?])?)
    };
    let (high, mut low) = match spec.dtype.width() {
        8 => (half(&bits::RightShift, 32)?, half(&bits::BitwiseAnd, u32::MAX.into())?),
        _ => (Tensor::zeroed(&wide)?, sum(&x)?),
    };
    dispatch!(integer, dtype, T => {
        for (low, &high) in low.values_mut::<T>()?.iter_mut().zip(high.values::<T>()?) {
            *low = (((i128::from(high) << 32) + i128::from(*low)) / count) as T;
        }
    });
    convert(&low, spec.dtype)
}
