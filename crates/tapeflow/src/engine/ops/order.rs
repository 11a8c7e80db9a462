//! Sorting and searching. The primitives give only indices, by which the values are then gathered.

use std::collections::HashMap;

use super::dims::{Sizes, apply_shaped};
use super::specs;
use crate::engine::error::{ensure, try_with_capacity};
use crate::engine::graph::Raw;
use crate::engine::op::StringUse;
use crate::engine::op::{
    Batch, Op, Primitive, Several, apply_built_in, apply_built_in_many, compose, try_compose,
};
use crate::engine::tensor::{Wide, alike, resolve_axis};
use crate::*;

/// Which way [`sort`] goes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Direction {
    /// From the smallest.
    #[default]
    Ascending,
    /// From the largest.
    Descending,
}

/// Where [`searchsorted`] puts a value among its equals.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub enum Side {
    /// Before them.
    #[default]
    Left,
    /// After them.
    Right,
}

/// The `k` largest values along the last axis, from the largest, and their `i32` indices. Of equal
/// values the first comes first, and a NaN counts as the largest.
///
/// ```
/// let [values, indices] = tapeflow::math::top_k([1, 7, 3, 7], 3);
/// assert_eq!((values.to_vec::<i32>()?, indices.to_vec::<i32>()?), (vec![7, 7, 3], vec![1, 3, 2]));
/// # Ok::<(), tapeflow::Error>(())
/// ```
#[track_caller]
pub fn top_k(x: impl IntoTensor, k: impl Into<Dim>) -> [Tensor; 2] {
    let x = x.into_tensor();
    let op = |count| TopIndices { count, direction: Direction::Descending };
    let indices = apply_shaped(op, x.clone(), [k.into()].into());
    [compose("TopK", [x, indices.clone()], |[x, indices]| along_rows(x, indices)), indices]
}

fn along_rows(x: Tensor, indices: Tensor) -> Result<Tensor> {
    let rows = GatherOptions::default().batch_dims(resolve_axis(-1, x.rank()?)?);
    Ok(gather_with(x, indices, rows))
}

/// Applies `body` with `axis` of `x` moved to the end.
fn on_axis(x: Tensor, axis: isize, body: impl FnOnce(Tensor) -> Result<Tensor>) -> Result<Tensor> {
    let mut order: Vec<usize> = (0..x.rank()?).collect();
    order.swap(resolve_axis(axis, x.rank()?)?, x.rank()? - 1);
    Ok(transpose(body(transpose(x, &order))?, order))
}

/// The `i32` indices that sort `x` along `axis`. Equal values keep their order, and a NaN counts
/// as the largest.
#[track_caller]
pub fn argsort(x: impl IntoTensor, axis: isize, direction: Direction) -> Tensor {
    compose("Argsort", [x.into_tensor()], |[x]| {
        let op = |count| TopIndices { count, direction };
        on_axis(x, axis, |x| Ok(apply_shaped(op, x.clone(), [x.dim(-1)].into())))
    })
}

/// `x` in the order of [`argsort`].
#[track_caller]
pub fn sort(x: impl IntoTensor, axis: isize, direction: Direction) -> Tensor {
    compose("Sort", [x.into_tensor()], |[x]| {
        on_axis(x, axis, |x| along_rows(x.clone(), argsort(x, -1, direction)))
    })
}

/// For each row of `predictions`, whether fewer than `k` classes score higher than the class in
/// `targets`. It is false for a class that is out of range, and for a row that is not finite.
#[track_caller]
pub fn in_top_k(
    targets: impl IntoTensor,
    predictions: impl IntoTensor,
    k: impl Into<Dim>,
) -> Tensor {
    let k = k.into();
    compose(
        "InTopK",
        [targets.into_tensor(), predictions.into_tensor()],
        |[targets, predictions]| {
            let targets = expand_dims(
                cast(&targets, targets.dtype().require(DType::is_integer).map(|_| DType::I64)?),
                -1,
            );
            let nearest =
                clip_by_value(&targets, 0, (predictions.dim(-1) - 1).to_tensor(DType::I64));
            let above = greater(&predictions, along_rows(predictions.clone(), nearest.clone())?);
            let is_valid =
                reduce_all(logical_and(equal(nearest, targets), math::is_finite(predictions)), -1);
            Ok(logical_and(
                is_valid,
                less(reduce_sum(cast(above, DType::I64), -1), k.to_tensor(DType::I64)),
            ))
        },
    )
}

/// The `i32` index at which each of `values` would be inserted in the corresponding row of
/// `sorted`, which is in ascending order.
#[track_caller]
pub fn searchsorted(sorted: impl IntoTensor, values: impl IntoTensor, side: Side) -> Tensor {
    apply_built_in(Search(side), alike(sorted, values))
}

/// The distinct elements of the vector `x`, in the order in which they first occur. Also returns,
/// for each element of `x`, its `i32` index among the distinct ones.
#[track_caller]
pub fn unique(x: impl IntoTensor) -> [Tensor; 2] {
    let [values, places, _] = unique_with_counts(x);
    [values, places]
}

/// As [`unique`], with how often each distinct element occurs.
#[track_caller]
pub fn unique_with_counts(x: impl IntoTensor) -> [Tensor; 3] {
    let x = x.into_tensor();
    Tensor::all_or_failed(
        [x.dtype(), DType::I32, DType::I32],
        try_compose("Unique", [x], |[x]| {
            let found = apply_built_in_many(Distinct, x.clone())?;
            let counts =
                math::unsorted_segment_sum(ones_like(&found[1]), &found[1], found[0].dim(0));
            Ok([gather(x, &found[0], 0), found[1].clone(), counts])
        }),
    )
}

const NAN_KEY: u64 = u64::MAX;

/// For each element, an integer key that sorts as the element does, with NaN last.
fn keys(x: &Tensor) -> Result<Vec<u64>> {
    const SIGN: u64 = 1 << 63;
    let mut keys = try_with_capacity(x.bytes()?.len() / x.dtype().width())?;
    if x.dtype() == DType::String {
        keys.extend(x.values::<u32>()?.iter().map(|&code| u64::from(code)));
        return Ok(keys);
    }
    keys.extend(x.widened()?.map(|value| match value {
        Wide::Signed(value) => value as u64 ^ SIGN,
        Wide::Unsigned(value) => value,
        real => match real.real() {
            value if value.is_nan() => NAN_KEY,
            value if value < 0.0 => !value.to_bits(),
            value => value.to_bits() | SIGN,
        },
    }));
    Ok(keys)
}

/// The leading axes of `spec`, and the length of its rows. The dtype must be an integer or a real
/// float.
fn rows(spec: &TensorSpec) -> Result<(Shape, Option<usize>)> {
    spec.dtype.require(|dtype| dtype.is_integer() || dtype.is_floating())?;
    let last = resolve_axis(-1, spec.shape.rank())?;
    let fits = spec.shape.size(last).is_none_or(|len| i32::try_from(len).is_ok());
    ensure!(fits, TooLarge, "a row has under 2³¹ elements");
    Ok((spec.shape.iter().take(last).collect(), spec.shape.size(last)))
}

/// Gives the indices of the first `count` elements of each row, in sorted order.
#[derive(Debug, PartialEq, Eq, Hash)]
struct TopIndices {
    count: Sizes,
    direction: Direction,
}

impl Op for TopIndices {
    fn name(&self) -> &'static str {
        "TopK"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let ((batch, len), k) = (rows(inputs[0].spec()?)?, self.count.shape(inputs)?.size(0));
        if let Some((len, k)) = len.zip(k) {
            ensure!(k <= len, Shape, "a row of {len} has no {k} largest");
        }
        Ok(TensorSpec::of(DType::I32, batch.iter().chain([k]).collect()).into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (keys, mut out) = (keys(&inputs[0])?, Tensor::uninit(&outputs[0])?);
        let (len, k) = (super::softmax::row_len(&inputs[0])?, super::softmax::row_len(&out)?);
        let flip = if self.direction == Direction::Descending { u64::MAX } else { 0 };
        let mut ranked = Vec::new();
        for (row, out) in keys.chunks(len).zip(out.values_mut::<i32>()?.chunks_mut(k)) {
            ranked.clear();
            ranked.extend(row.iter().map(|key| key ^ flip).zip(0..));
            // The stable sort takes linear time on a row that is nearly in order.
            match k == len {
                true => ranked.sort(),
                false => ranked.select_nth_unstable(k - 1).0.sort_unstable(),
            }
            out.iter_mut().zip(&ranked).for_each(|(out, (_, index))| *out = *index);
        }
        Ok(out.into())
    }
}

impl Primitive for TopIndices {
    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        op.leading(1)
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let x = match (self.direction, stop_gradient(&inputs[0])) {
            (Direction::Descending, x) => x,
            (Direction::Ascending, x) if x.dtype().is_integer() => bitwise::invert(x),
            (Direction::Ascending, x) => -x,
        };
        let k = self.count.argument(inputs)[0].to_tensor(DType::I32);
        let specs = [TensorSpec::of(x.dtype(), outputs[0].shape.clone()), outputs[0].clone()];
        Ok(Raw::of("TopKV2", [x, k]).gives(&specs)?[1].clone().into())
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Search(Side);

impl Op for Search {
    fn name(&self) -> &'static str {
        if self.0 == Side::Left { "LowerBound" } else { "UpperBound" }
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [sorted, values] = specs(inputs)?;
        sorted.dtype.same_as(values.dtype)?;
        rows(sorted)?.0.merge(&rows(values)?.0)?;
        Ok(TensorSpec::of(DType::I32, values.shape.clone()).into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (sorted, values, mut out) =
            (keys(&inputs[0])?, keys(&inputs[1])?, Tensor::zeroed(&outputs[0])?);
        let (len, count) = (super::softmax::row_len(&inputs[0])?, super::softmax::row_len(&out)?);
        for ((sorted, values), out) in sorted
            .chunks(len)
            .zip(values.chunks(count))
            .zip(out.values_mut::<i32>()?.chunks_mut(count))
        {
            for (value, out) in values.iter().zip(out) {
                *out = sorted
                    .partition_point(|key| key < value || key == value && self.0 == Side::Right)
                    as i32;
            }
        }
        Ok(out.into())
    }
}

impl Primitive for Search {
    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        op.leading(2)
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let matrices =
            [0, 1].map(|index| stop_gradient(super::matmul::rows_of(inputs[index].clone())));
        let places =
            Raw::of(self.name(), matrices).gives_one(TensorSpec::new(DType::I32, [-1, -1]));
        Ok(reshape(places, inputs[1].dynamic_shape()).into())
    }
}

/// Gives the index at which each distinct element first occurs, and each element's index among the
/// distinct ones.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Distinct;

impl Op for Distinct {
    fn name(&self) -> &'static str {
        "Unique"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [x] = specs(inputs)?;
        x.dtype.require(|dtype| !dtype.is_complex()).and(x.shape.of_rank::<1>("a vector"))?;
        let places = TensorSpec::of(DType::I32, x.shape.clone());
        rows(&places).map(|_| [TensorSpec::new(DType::I32, [-1]), places].into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let mut seen = HashMap::<_, _, foldhash::fast::RandomState>::default();
        let mut firsts = Vec::new();
        let place = |(key, index): (u64, i32)| {
            // No NaN equals another.
            let is_nan = key == NAN_KEY && inputs[0].dtype().is_floating();
            *seen.entry((key, is_nan.then_some(index))).or_insert_with(|| {
                firsts.push(index);
                firsts.len() as i32 - 1
            })
        };
        let places: Vec<_> = keys(&inputs[0])?.into_iter().zip(0..).map(place).collect();
        Ok([firsts, places].map(constant).into())
    }
}

impl Primitive for Distinct {
    fn use_of_strings(&self) -> StringUse {
        StringUse::Compares
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let specs = [TensorSpec::new(inputs[0].dtype(), [-1]), outputs[1].clone()];
        let found = Raw::of("Unique", [stop_gradient(&inputs[0])]).gives(&specs)?;
        let indices = cast(super::create::iota(&inputs[0].dim(0)), DType::I32);
        Ok([math::unsorted_segment_min(indices, &found[1], found[0].dim(0)), found[1].clone()]
            .into())
    }
}
