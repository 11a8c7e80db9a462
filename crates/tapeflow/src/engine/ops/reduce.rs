//! Reductions.

use std::ops::RangeFull;

use smallvec::SmallVec;
use tapeflow_kernels::reduce::{self, Axis};

use super::cast::{cast_if_needed, in_double_precision, in_full_precision};
use super::convert;
use super::dims::product;
use super::elementwise::{arithmetic, conjugate};
use super::fold::{fold_axes, mean, unless_overflowed};
use super::recurrence::product_of_others;
use super::specs;
use crate::engine::error::ensure;
use crate::engine::graph::Raw;
use crate::engine::op::{
    Backward, Batch, Cut, Gradients, Keep, Op, Primitive, Several, Upstream, apply_built_in,
    evaluate_one,
};
use crate::engine::tensor::{dispatch, resolve_axis};
use crate::{DType, DynamicShape, Integer, IntoTensor, Result, Shape, Tensor, TensorSpec};
use crate::{broadcast_to, cast, equal, reshape};

/// The axes that an op works on: `..` for all, one axis, or an array, slice or vector of them.
/// Negative axes count from the end.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Axes {
    /// `None` for all.
    listed: Option<SmallVec<[i64; 4]>>,
    keep_dims: bool,
}

/// Whatever converts into [`Axes`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` does not name axes",
    label = "expected one axis such as `-1`, several such as `[0, 1]`, or `..` for all"
)]
pub trait IntoAxes: Into<Axes> {}

#[diagnostic::do_not_recommend]
impl<T: Into<Axes>> IntoAxes for T {}

/// Has a reduction leave each of `axes` in place with size 1, so that its result broadcasts against
/// its input.
pub fn keep_dims(axes: impl IntoAxes) -> Axes {
    Axes { keep_dims: true, ..axes.into() }
}

impl From<RangeFull> for Axes {
    fn from(_: RangeFull) -> Self {
        Self { listed: None, keep_dims: false }
    }
}

impl<I: Integer> From<I> for Axes {
    fn from(axis: I) -> Self {
        [axis].into()
    }
}

impl<I: Integer> From<&[I]> for Axes {
    fn from(axes: &[I]) -> Self {
        Self { listed: Some(axes.iter().map(|axis| axis.saturated()).collect()), keep_dims: false }
    }
}

impl<I: Integer, const N: usize> From<[I; N]> for Axes {
    fn from(axes: [I; N]) -> Self {
        axes[..].into()
    }
}

impl<I: Integer> From<Vec<I>> for Axes {
    fn from(axes: Vec<I>) -> Self {
        axes[..].into()
    }
}

impl Axes {
    pub(crate) fn is_all(&self) -> bool {
        self.listed.is_none()
    }

    pub(crate) fn resolve(&self, rank: usize) -> Result<AxisSet> {
        let Some(listed) = &self.listed else { return Ok(AxisSet(!0)) };
        listed.iter().try_fold(AxisSet(0), |set, &axis| {
            let axis = resolve_axis(axis, rank)?;
            ensure!(!set.contains(axis), Shape, "axis {axis} is named twice");
            Ok(AxisSet(set.0 | 1 << axis))
        })
    }
}

/// One bit for each axis.
#[derive(Debug, Clone, Copy)]
pub(crate) struct AxisSet(u64);

impl AxisSet {
    pub(crate) fn contains(self, axis: usize) -> bool {
        self.0 >> axis & 1 == 1
    }

    /// The number of elements that these axes of `dims` span.
    pub(super) fn count(self, dims: &[usize]) -> usize {
        (0..dims.len()).filter(|&axis| self.contains(axis)).map(|axis| dims[axis]).product()
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Reduction {
    Sum,
    Mean,
    Prod,
    Max,
    Min,
    All,
    Any,
}

macro_rules! reductions {
    ($($(#[$doc:meta])* $function:ident: $reduction:ident;)*) => {
        $(
            $(#[$doc])*
            #[track_caller]
            pub fn $function(x: impl IntoTensor, axes: impl IntoAxes) -> Tensor {
                let op = Reduce { reduction: Reduction::$reduction, axes: axes.into() };
                apply_built_in(op, x.into_tensor())
            }
        )*

        impl Reduction {
            fn name(self) -> &'static str {
                match self {
                    $(Self::$reduction => stringify!($reduction),)*
                }
            }
        }
    };
}
reductions! {
    /// The sum over `axes`, taken in blocks so that long sums stay accurate.
    ///
    /// ```
    /// # use tapeflow as tf;
    /// let x = tf::constant([[1, 2], [3, 4]]);
    /// assert_eq!(tf::reduce_sum(&x, ..).scalar::<i32>()?, 10);
    /// assert_eq!(tf::reduce_sum(&x, 0).to_vec::<i32>()?, [4, 6]);
    /// assert_eq!(tf::reduce_sum(&x, tf::keep_dims(-1)).dims()?, [2, 1]);
    /// # Ok::<(), tf::Error>(())
    /// ```
    reduce_sum: Sum;
    /// The mean over `axes`. The mean of integers is truncated towards zero, and the mean of no
    /// floats is NaN.
    reduce_mean: Mean;
    /// The product over `axes`. Its gradient is exact at zeros too.
    reduce_prod: Prod;
    /// The maximum over `axes`, or NaN if any element is NaN. Ties share the gradient equally.
    reduce_max: Max;
    /// The minimum over `axes`, or NaN if any element is NaN. Ties share the gradient equally.
    reduce_min: Min;
    /// Whether all are true, over `axes`.
    reduce_all: All;
    /// Whether any is true, over `axes`.
    reduce_any: Any;
}

/// The mean of the squares of real `x` over `axes`, which overflows only if that mean does.
#[track_caller]
pub(crate) fn reduce_mean_square(x: Tensor, axes: impl Into<Axes>) -> Tensor {
    apply_built_in(MeanSquare(Reduce { reduction: Reduction::Mean, axes: axes.into() }), x)
}

/// The `i64` index of the first maximum along `axis`. NaNs are passed over.
#[track_caller]
pub fn argmax(x: impl IntoTensor, axis: isize) -> Tensor {
    apply_built_in(ArgBest { axis, is_max: true }, x.into_tensor())
}

/// The `i64` index of the first minimum along `axis`. NaNs are passed over.
#[track_caller]
pub fn argmin(x: impl IntoTensor, axis: isize) -> Tensor {
    apply_built_in(ArgBest { axis, is_max: false }, x.into_tensor())
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Reduce {
    pub(crate) reduction: Reduction,
    pub(crate) axes: Axes,
}

impl Reduce {
    /// The same reduction of each example in a batch of tensors of `rank`.
    fn batched(&self, rank: usize) -> Result<Self> {
        let set = self.axes.resolve(rank)?;
        let listed = (0..rank).filter(|&axis| set.contains(axis)).map(|axis| axis as i64 + 1);
        Ok(Self { axes: Axes { listed: Some(listed.collect()), ..self.axes }, ..*self })
    }
}

impl Op for Reduce {
    fn name(&self) -> &'static str {
        self.reduction.name()
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [x] = specs(inputs)?;
        x.dtype.require(|dtype| match self.reduction {
            Reduction::Sum | Reduction::Mean | Reduction::Prod => dtype.is_numeric(),
            Reduction::Max | Reduction::Min => dtype.is_integer() || dtype.is_floating(),
            Reduction::All | Reduction::Any => dtype == DType::Bool,
        })?;
        let axes = self.axes.resolve(x.shape.rank())?;
        let size = |(axis, size)| {
            if axes.contains(axis) { self.axes.keep_dims.then_some(Some(1)) } else { Some(size) }
        };
        Ok(TensorSpec::of(x.dtype, x.shape.iter().enumerate().filter_map(size).collect()).into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (x, spec) = (&inputs[0], &outputs[0]);
        let axes = self.axes.resolve(x.rank()?)?;
        Ok(match self.reduction {
            Reduction::Mean => mean(x, axes, spec)?.into(),
            reduction => fold_axes(reduction, x, |axis| axes.contains(axis), spec)?.into(),
        })
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }

    fn keeps(&self, _: usize) -> Keep {
        match self.reduction {
            Reduction::Prod => Keep::input(0),
            Reduction::Max | Reduction::Min => Keep::EVERYTHING,
            _ => Keep::NOTHING,
        }
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let shape = op.input_shape(0);
        let set = self.axes.resolve(shape.len())?;
        let axes = || (0..shape.len()).filter(|&axis| set.contains(axis));
        let mut kept: DynamicShape = shape.clone();
        axes().for_each(|axis| kept[axis] = 1.into());
        let dy = reshape(dy.first(), kept.clone());

        let dx = match self.reduction {
            Reduction::Sum | Reduction::All | Reduction::Any => broadcast_to(dy, shape),
            Reduction::Mean => {
                let count = product(axes().map(|axis| &shape[axis]));
                broadcast_to(in_full_precision(dy, |dy| &dy / count.to_tensor(dy.dtype())), shape)
            }
            Reduction::Prod => in_double_precision(op.input(0), |mut x| {
                let mut dx = cast_if_needed(dy, x.dtype());
                for axis in axes() {
                    dx *= conjugate(product_of_others(&x, axis));
                    x = reduce_prod(x, keep_dims(axis));
                }
                dx
            }),
            Reduction::Max | Reduction::Min => in_full_precision(dy, |dy| {
                let winners = cast(equal(op.input(0), reshape(op.output(0), kept)), dy.dtype());
                dy / reduce_sum(&winners, keep_dims(self.axes.clone())) * winners
            }),
        };
        Ok(Some(dx).into())
    }
}

impl Primitive for Reduce {
    fn cuts(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Vec<Cut>> {
        let folded = self.axes.resolve(inputs[0].rank()?)?;
        let along = |axis: usize| {
            let stays = |&before: &usize| self.axes.keep_dims || !folded.contains(before);
            let kept = (!folded.contains(axis)).then(|| (0..axis).filter(stays).count());
            (kept.is_some() || self.reduction == Reduction::Sum)
                .then(|| Cut::new(inputs, [Some(axis)], kept))
        };
        Ok((0..inputs[0].rank()?).filter_map(along).collect())
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        Ok(apply_built_in(self.batched(op.rank(0))?, op.stacked(0)).into())
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (x, dtype) = (&inputs[0], inputs[0].dtype());
        // TensorFlow would keep the total in the narrow dtype.
        let wide = match self.reduction {
            Reduction::Mean if dtype.is_integer() && dtype.width() < 8 => DType::I64,
            Reduction::Sum | Reduction::Mean | Reduction::Prod => dtype.computed_as(),
            _ => dtype,
        };
        if wide != dtype {
            return Ok(cast(apply_built_in(self.clone(), cast(x, wide)), dtype).into());
        }
        let set = self.axes.resolve(x.rank()?)?;
        let axes: Vec<_> =
            (0..x.rank()? as i32).filter(|&axis| set.contains(axis as usize)).collect();
        let make = if dtype == DType::Bool { Raw::new } else { Raw::of };
        let raw = make(self.name(), [x.clone(), crate::constant(axes)]);
        raw.attr("keep_dims", self.axes.keep_dims).gives(outputs)
    }
}

/// The mean of the squares. It holds the reduction that takes the mean.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct MeanSquare(pub(crate) Reduce);

impl Op for MeanSquare {
    fn name(&self) -> &'static str {
        "MeanSquare"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        inputs[0].dtype().require(DType::is_floating)?;
        self.0.infer(inputs)
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (x, axes) = (&inputs[0], self.0.axes.resolve(inputs[0].rank()?)?);
        let mean_square = |x: Tensor, spec: &TensorSpec| {
            mean(&evaluate_one(&arithmetic::Square, &mut [x])?, axes, spec)
        };
        let fast = mean_square(x.clone(), &outputs[0])?;
        Ok(unless_overflowed(fast, |spec| mean_square(convert(x, DType::F64)?, spec))?.into())
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::input(0)
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let of_squares = self.0.gradient(op, dy)?.into_only().flatten();
        Ok(of_squares.map(|slope| slope * op.input(0) * 2).into())
    }
}

impl Primitive for MeanSquare {
    fn cuts(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        self.0.cuts(inputs, outputs)
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        Ok(apply_built_in(Self(self.0.batched(op.rank(0))?), op.stacked(0)).into())
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(apply_built_in(self.0.clone(), crate::square(&inputs[0])).into())
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct ArgBest {
    pub(crate) axis: isize,
    pub(crate) is_max: bool,
}

impl Op for ArgBest {
    fn name(&self) -> &'static str {
        if self.is_max { "ArgMax" } else { "ArgMin" }
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [x] = specs(inputs)?;
        x.dtype
            .require(|dtype| dtype.is_integer() || dtype.is_floating() || dtype == DType::Bool)?;
        let axis = resolve_axis(self.axis, x.shape.rank())?;
        ensure!(x.shape.size(axis) != Some(0), Shape, "axis {axis} is empty");
        let shape: Shape =
            x.shape.iter().enumerate().filter(|&(i, _)| i != axis).map(|(_, size)| size).collect();
        Ok(TensorSpec::of(DType::I64, shape).into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let x = &inputs[0];
        let axis = Axis::of(x.dims()?, resolve_axis(self.axis, x.rank()?)?);
        let mut out = Tensor::uninit(&outputs[0])?;
        dispatch!(ordered, if x.dtype() == DType::Bool { DType::U8 } else { x.dtype() }, T => {
            let beats = if self.is_max { T::gt } else { T::lt };
            reduce::arg_best(x.values()?, axis, beats, out.values_mut()?);
        });
        Ok(out.into())
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }
}

impl Primitive for ArgBest {
    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        let axis = resolve_axis(self.axis, op.rank(0))? as isize + 1;
        Ok(apply_built_in(Self { axis, ..*self }, op.stacked(0)).into())
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        Raw::of(self.name(), [inputs[0].clone(), crate::constant(self.axis as i32)]).gives(outputs)
    }
}
