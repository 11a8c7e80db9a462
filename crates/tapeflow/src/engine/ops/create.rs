//! Tensors that are made from a description.

use super::cast::{cast_if_needed, compose_in_full_precision, in_full_precision, widen};
use super::dims::Dim;
use super::specs;
use crate::engine::error::ensure;
use crate::engine::graph::Raw;
use crate::engine::op::{
    Backward, Gradients, Keep, Op, Primitive, Several, Upstream, apply_built_in, compose,
};
use crate::engine::tensor::{Plain, Wide, alike, dispatch, like, resolve_axis};
use crate::{DType, DynamicShape, IntoDynamicShape, IntoTensor, Result, Shape, Tensor, TensorSpec};
use crate::{broadcast_to, cast, equal, expand_dims, reduce_sum, reshape, select};

/// The tensor of this shape that is the scalar `value` everywhere.
#[track_caller]
pub fn fill(shape: impl IntoDynamicShape, value: impl IntoTensor) -> Tensor {
    let shape = shape.into();
    compose("Fill", [value.into_tensor()], |[value]| {
        value.shape()?.of_rank::<0>("a scalar to fill with")?;
        Ok(broadcast_to(value, shape))
    })
}

/// Zeros, or `false`, or empty strings.
#[track_caller]
pub fn zeros(shape: impl IntoDynamicShape, dtype: DType) -> Tensor {
    fill(shape, Tensor::or_failed(dtype, Tensor::zeroed(&TensorSpec::of(dtype, Shape::SCALAR))))
}

/// Ones, or `true`.
#[track_caller]
pub fn ones(shape: impl IntoDynamicShape, dtype: DType) -> Tensor {
    fill(shape, if dtype == DType::Bool { crate::constant(true) } else { like(1, dtype) })
}

/// [`zeros`] of the shape and dtype of `x`. No gradient passes.
#[track_caller]
pub fn zeros_like(x: impl IntoTensor) -> Tensor {
    let x = x.into_tensor();
    zeros(x.dynamic_shape(), x.dtype())
}

/// [`ones`] of the shape and dtype of `x`. No gradient passes.
#[track_caller]
pub fn ones_like(x: impl IntoTensor) -> Tensor {
    let x = x.into_tensor();
    ones(x.dynamic_shape(), x.dtype())
}

/// The numbers from `start` in steps of `delta`, up to but without `limit`.
#[track_caller]
pub fn range(start: impl IntoTensor, limit: impl IntoTensor, delta: impl IntoTensor) -> Tensor {
    let [start, limit] = alike(start, limit);
    let delta = like(delta, start.dtype());
    apply_built_in(Range, [start, limit, delta])
}

/// `0..len`, as `i64`.
pub(crate) fn iota(len: &Dim) -> Tensor {
    reshape(range(0, len.to_tensor(DType::I64), 1), [len.clone()])
}

/// `count` evenly spaced numbers from the scalar `start` to the scalar `stop`, both included.
#[track_caller]
pub fn linspace(start: impl IntoTensor, stop: impl IntoTensor, count: usize) -> Tensor {
    compose_in_full_precision("LinSpace", alike(start, stop), |[start, stop]| {
        let dtype = start.dtype().require(DType::is_differentiable)?;
        start.shape()?.broadcast(stop.shape()?)?.of_rank::<0>("scalar ends")?;
        let share = cast(iota(&count.into()), DType::F64) / (count.max(2) - 1);
        Ok(start * cast(1 - &share, dtype) + stop * cast(share, dtype))
    })
}

/// The identity matrix with `size` rows.
#[track_caller]
pub fn eye(size: usize, dtype: DType) -> Tensor {
    compose("Eye", [], |[]| {
        let indices = iota(&size.into());
        Ok(cast(equal(expand_dims(&indices, 1), indices), dtype))
    })
}

/// The rarer choices of [`one_hot_with`].
#[derive(Debug, Clone)]
pub struct OneHotOptions {
    values: [Tensor; 2],
    axis: isize,
}

impl Default for OneHotOptions {
    fn default() -> Self {
        Self { values: alike(1f32, 0f32), axis: -1 }
    }
}

impl OneHotOptions {
    /// The scalars at the index and everywhere else, which also set the dtype. By default, 1 and 0
    /// as `f32`.
    #[track_caller]
    pub fn values(self, on: impl IntoTensor, off: impl IntoTensor) -> Self {
        Self { values: alike(on, off), ..self }
    }

    /// Where the new axis goes. By default, last.
    pub fn axis(self, axis: isize) -> Self {
        Self { axis, ..self }
    }
}

/// Replaces each index with `depth` values of `f32`: 1 at the index, and 0 elsewhere. An index that
/// is out of range gives only zeros.
#[track_caller]
pub fn one_hot(indices: impl IntoTensor, depth: impl Into<Dim>) -> Tensor {
    one_hot_with(indices, depth, OneHotOptions::default())
}

/// As [`one_hot`], with options.
#[track_caller]
pub fn one_hot_with(
    indices: impl IntoTensor,
    depth: impl Into<Dim>,
    options: OneHotOptions,
) -> Tensor {
    let (OneHotOptions { values: [on, off], axis }, depth) = (options, depth.into());
    compose("OneHot", [on, off, indices.into_tensor()], |[on, off, indices]| {
        ensure!(indices.dtype().is_integer(), DType, "the indices must be integers");
        on.shape()?.broadcast(off.shape()?)?.of_rank::<0>("scalar values")?;
        let rank = indices.rank()? + 1;
        let axis = resolve_axis(axis, rank)?;
        let places = (axis..rank).map(|i| if i == axis { depth.clone() } else { 1.into() });
        let places = reshape(iota(&depth), places.collect::<DynamicShape>());
        Ok(select(equal(expand_dims(cast(indices, DType::I64), axis as isize), places), on, off))
    })
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Range;

impl Range {
    fn arguments(inputs: &[Tensor]) -> Result<[Wide; 3]> {
        let mut values = [Wide::Signed(0); 3];
        for (value, input) in values.iter_mut().zip(inputs) {
            *value = input.widened()?.next().unwrap_or(*value);
        }
        Ok(values)
    }

    fn len(arguments: [Wide; 3]) -> Result<usize> {
        let [start, limit, delta] = arguments.map(Wide::real);
        let steps = (limit - start) / delta;
        let arrives = delta != 0.0 && steps >= 0.0;
        ensure!(arrives, InvalidArgument, "steps of {delta} do not lead from {start} to {limit}");
        Ok(match arguments.map(Wide::integer) {
            [Some(start), Some(limit), Some(delta)] => limit
                .abs_diff(start)
                .div_ceil(delta.unsigned_abs())
                .try_into()
                .unwrap_or(usize::MAX),
            _ => steps.ceil() as usize,
        })
    }
}

impl Op for Range {
    fn name(&self) -> &'static str {
        "Range"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let arguments: [_; 3] = specs(inputs)?;
        let dtype =
            arguments[0].dtype.require(|dtype| dtype.is_integer() || dtype.is_floating())?;
        for argument in arguments {
            TensorSpec::of(dtype, Shape::SCALAR).check_fit(argument, "each argument")?;
        }
        let Some(known) =
            inputs.iter().map(|input| input.known_value().cloned()).collect::<Option<Vec<_>>>()
        else {
            return Ok(TensorSpec::new(dtype, [-1]).into());
        };
        let mut arguments = Self::arguments(&known)?;
        if dtype == DType::F32 {
            // As TensorFlow does, count in `f32`, where 0.3 / 0.1 is not just above 3.
            let [start, limit, delta] = arguments.map(f32::narrow);
            if (0.0..f32::INFINITY).contains(&((limit - start) / delta)) {
                arguments = [0.0, (limit - start) / delta, 1.0].map(f32::widen);
            }
        }
        Ok(TensorSpec::of(dtype, [Some(Self::len(arguments)?)].into_iter().collect()).into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let [start, _, delta] = Self::arguments(inputs)?;
        let value = |index: usize| match start.integer().zip(delta.integer()) {
            Some((start, delta)) => Wide::Signed((start + index as i128 * delta) as i64),
            None => Wide::Real(start.real() + index as f64 * delta.real()),
        };
        let mut out = Tensor::uninit(&outputs[0])?;
        dispatch!(stored, out.dtype(), T => {
            for (index, bytes) in out.bytes_mut()?.chunks_exact_mut(size_of::<T>()).enumerate() {
                bytes.copy_from_slice(bytemuck::bytes_of(&T::narrow(value(index))));
            }
        });
        Ok(out.into())
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let dy = dy.first();
        let by_step = |dy: Tensor| reduce_sum(&dy * cast(iota(&dy.dim(0)), dy.dtype()), ..);
        let of_delta = op.wants(2).then(|| in_full_precision(dy.clone(), by_step));
        Ok([op.wants(0).then(|| reduce_sum(&dy, ..)), None, of_delta].into())
    }
}

impl Primitive for Range {
    fn runs_on_host(&self) -> bool {
        true
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let dtype = outputs[0].dtype;
        if dtype.is_floating() {
            // TensorFlow's op has no gradient, so it only counts.
            let wide = inputs.iter().map(|x| cast(crate::stop_gradient(x), dtype.computed_as()));
            let raw = Raw::new("Range", wide.collect::<Vec<_>>()).attr("Tidx", dtype.computed_as());
            let steps = iota(&raw.gives_one(TensorSpec::new(dtype.computed_as(), [-1])).dim(0));
            let [start, delta] = [0, 2].map(|index| widen(inputs[index].clone()));
            return Ok(cast_if_needed(cast(steps, delta.dtype()) * delta + start, dtype).into());
        }
        let wide: Vec<_> = inputs.iter().map(|x| cast(x, DType::I64)).collect();
        let raw = Raw::new("Range", wide).attr("Tidx", DType::I64);
        Ok(cast(raw.gives_one(TensorSpec::of(DType::I64, outputs[0].shape.clone())), dtype).into())
    }
}
