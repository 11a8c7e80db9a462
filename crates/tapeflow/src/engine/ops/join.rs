//! Joining tensors along an axis, and cutting them apart.

use smallvec::SmallVec;
use tapeflow_kernels::reduce::Axis;
use tapeflow_kernels::strided::{self, View};

use super::cast::cast_if_needed;
use super::dims::{Sizes, checked_size};
use super::reshape::read_view;
use super::specs;
use crate::engine::error::{ensure, error};
use crate::engine::graph::Raw;
use crate::engine::op::{
    Backward, Batch, Cut, Gradients, Keep, Op, Primitive, Several, Upstream, apply_built_in,
    apply_built_in_many,
};
use crate::engine::tensor::{adapt, resolve_axis};
use crate::{
    DynamicShape, Error, IntoDynamicShape, IntoTensor, Result, Tensor, TensorSpec, expand_dims,
    squeeze,
};

/// The most parts that [`split`] and [`unstack`] give.
const MAX_PARTS: usize = 1 << 24;

/// Reads each of `values`. Literals take the dtype of the first.
#[track_caller]
pub(crate) fn tensors<V: IntoTensor>(values: impl IntoIterator<Item = V>) -> Several<Tensor> {
    let mut tensors = Several::<Tensor>::default();
    for value in values {
        let tensor = value.into_tensor();
        tensors.push(match tensors.first() {
            Some(first) if V::IS_LITERAL => adapt(tensor, first.dtype()),
            _ => tensor,
        });
    }
    tensors
}

/// Joins tensors along an axis that they have.
#[track_caller]
pub fn concat(values: impl IntoIterator<Item: IntoTensor>, axis: isize) -> Tensor {
    apply_built_in(Concat { axis }, tensors(values))
}

/// Joins tensors of one shape along a new axis.
#[track_caller]
pub fn stack(values: impl IntoIterator<Item: IntoTensor>, axis: isize) -> Tensor {
    let mut values = tensors(values);
    for value in values.iter_mut() {
        *value = expand_dims(&*value, axis);
    }
    concat(values, axis)
}

/// Cuts `x` along `axis` into `count` equal parts.
///
/// If that fails, all `count` tensors hold the error. A count of 0 or above 2²⁴ gives one failed
/// tensor.
#[track_caller]
pub fn split(x: impl IntoTensor, count: usize, axis: isize) -> Vec<Tensor> {
    apply_split(Split { axis, parts: Parts::Equal(count) }, x.into_tensor().into(), count)
}

/// Cuts `x` along `axis` into parts of these sizes. One size may be -1, and is then worked out.
#[track_caller]
pub fn split_sizes(x: impl IntoTensor, sizes: impl IntoDynamicShape, axis: isize) -> Vec<Tensor> {
    let (mut inputs, sizes) = (x.into_tensor().into(), sizes.into());
    let count = sizes.len();
    let parts = Parts::Sized(sizes.lower(&mut inputs));
    apply_split(Split { axis, parts }, inputs, count)
}

/// Cuts `x` into the `count` tensors that it holds along `axis`; the reverse of [`stack`].
#[track_caller]
pub fn unstack(x: impl IntoTensor, count: usize, axis: isize) -> Vec<Tensor> {
    let x = x.into_tensor();
    if count == 0 && x.dim(axis).known() == Some(0) {
        return Vec::new();
    }
    let mut parts = split(x, count, axis);
    for part in &mut parts {
        *part = squeeze(&*part, axis);
    }
    parts
}

#[track_caller]
fn apply_split(op: Split, inputs: Several<Tensor>, count: usize) -> Vec<Tensor> {
    let dtype = inputs[0].dtype();
    match apply_built_in_many(op, inputs) {
        Ok(parts) => parts.into_iter().collect(),
        Err(error) => {
            vec![Tensor::failed(dtype, error); if count > MAX_PARTS { 1 } else { count.max(1) }]
        }
    }
}

/// The kernel of [`concat`](fn@concat).
pub(crate) fn joined(parts: &[Tensor], axis: usize, spec: &TensorSpec) -> Result<Tensor> {
    let rows = Axis::of(spec.shape.dims()?, axis).outer;
    let parts = parts.iter().map(Tensor::bytes).collect::<Result<SmallVec<[_; 4]>>>()?;
    let mut out = Tensor::uninit(spec)?;
    strided::concat(&parts, rows, out.bytes_mut()?);
    Ok(out)
}

/// The part of `x` that has `spec`, and begins at `start` along `axis`.
pub(crate) fn read_part(
    x: &Tensor,
    axis: usize,
    start: usize,
    spec: &TensorSpec,
) -> Result<Tensor> {
    read_view(x, &part(x.dims()?, axis, start, spec.shape.dims()?[axis]), spec)
}

/// The view of `size` places from `start` on, along `axis` of an array of shape `dims`.
pub(crate) fn part(dims: &[usize], axis: usize, start: usize, size: usize) -> View {
    let Axis { outer, len, inner } = Axis::of(dims, axis);
    View::new(start * inner, [(outer, (len * inner) as isize), (size * inner, 1)])
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Concat {
    pub(crate) axis: isize,
}

impl Op for Concat {
    fn name(&self) -> &'static str {
        "Concat"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [first] = specs(inputs)?;
        let axis = resolve_axis(self.axis, first.shape.rank())?;
        let (mut shape, mut total) = (first.shape.with_size(axis, None), Some(0usize));
        for part in inputs.iter().map(Tensor::spec_unchecked) {
            first.dtype.same_as(part.dtype)?;
            let mismatch = |_| {
                error!(Shape, "shapes {} and {} differ off axis {axis}", first.shape, part.shape)
            };
            shape = shape.merge(&part.shape.with_size(axis, None)).map_err(mismatch)?;
            total =
                total.zip(part.shape.size(axis)).map(|(total, size)| total.saturating_add(size));
        }
        Ok(TensorSpec::of(first.dtype, shape.with_size(axis, total)).into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(joined(inputs, resolve_axis(self.axis, inputs[0].rank()?)?, &outputs[0])?.into())
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let axis = resolve_axis(self.axis, op.input_spec(0).shape.rank())?;
        let sizes: DynamicShape =
            (0..op.input_count()).map(|i| op.input_shape(i)[axis].clone()).collect();
        Ok(split_sizes(dy.first(), sizes, self.axis).into_iter().map(Some).collect())
    }
}

impl Primitive for Concat {
    fn cuts(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        Cut::besides(inputs, outputs, resolve_axis(self.axis, inputs[0].rank()?)?)
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        let axis = resolve_axis(self.axis, op.rank(0))? as isize + 1;
        Ok(concat((0..op.inputs.len()).map(|input| op.stacked(input)), axis).into())
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        if let [only] = inputs {
            return Ok(crate::identity(only).into());
        }
        let operands = [inputs, &[crate::constant(self.axis as i32)]].concat();
        Raw::of("ConcatV2", operands).attr("N", inputs.len()).gives(outputs)
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Split {
    axis: isize,
    parts: Parts,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Parts {
    Equal(usize),
    Sized(Sizes),
}

impl Parts {
    /// The size of each part of an axis of size `total`.
    fn sizes(&self, total: Option<usize>, inputs: &[Tensor]) -> Result<Vec<Option<usize>>> {
        let sizes = match *self {
            Self::Equal(count) => {
                ensure!(
                    (1..=MAX_PARTS).contains(&count),
                    InvalidArgument,
                    "cannot cut into {count} parts"
                );
                if let Some(total) = total {
                    ensure!(
                        total.is_multiple_of(count),
                        Shape,
                        "size {total} does not make {count} equal parts"
                    );
                }
                return Ok(vec![total.map(|total| total / count); count]);
            }
            Self::Sized(ref sizes) => sizes.values(inputs)?,
        };
        ensure!(!sizes.is_empty(), InvalidArgument, "cannot cut into 0 parts");
        let open = sizes.iter().position(|&size| size == Some(-1));
        let size = |(index, size): (usize, &Option<i64>)| match Some(index) == open {
            true => Ok(Some(0)),
            false => size.map(checked_size).transpose(),
        };
        let mut sizes: Vec<_> = sizes.iter().enumerate().map(size).collect::<Result<_>>()?;
        let sum = sizes.iter().try_fold(0usize, |sum, &size| Some(sum.saturating_add(size?)));
        if let Some((sum, total)) = sum.zip(total) {
            ensure!(
                sum == total || open.is_some() && sum < total,
                Shape,
                "the parts add up to {sum}, not {total}"
            );
        }
        if let Some(index) = open {
            sizes[index] = sum.zip(total).map(|(sum, total)| total - sum);
        }
        Ok(sizes)
    }
}

impl Split {
    pub(crate) fn cut<E: From<Error>>(
        &self,
        x: &Tensor,
        outputs: &[TensorSpec],
        read: impl Fn(&Tensor, &View, &TensorSpec) -> Result<Tensor, E>,
    ) -> Result<Several<Tensor>, E> {
        let (axis, mut end) = (resolve_axis(self.axis, x.rank()?)?, 0);
        let next = |spec: &TensorSpec| {
            let size = spec.shape.dims()?[axis];
            end += size;
            read(x, &part(x.dims()?, axis, end - size, size), spec)
        };
        outputs.iter().map(next).collect()
    }
}

impl Op for Split {
    fn name(&self) -> &'static str {
        "Split"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [x] = specs(inputs)?;
        let axis = resolve_axis(self.axis, x.shape.rank())?;
        let sizes = self.parts.sizes(x.shape.size(axis), inputs)?;
        Ok(sizes
            .into_iter()
            .map(|size| TensorSpec::of(x.dtype, x.shape.with_size(axis, size)))
            .collect())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        self.cut(&inputs[0], outputs, read_view)
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, _: &Backward, dy: Upstream) -> Result<Gradients> {
        Ok(Some(concat(dy.all(), self.axis)).into())
    }
}

impl Primitive for Split {
    fn cuts(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        Cut::besides(inputs, outputs, resolve_axis(self.axis, inputs[0].rank()?)?)
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        let axis = resolve_axis(self.axis, op.rank(0))? as isize + 1;
        let inputs = [vec![op.stacked(0)], op.shared(1)?].concat();
        apply_built_in_many(Self { axis, parts: self.parts.clone() }, inputs)
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        // LiteRT cannot split flags.
        let dtype = if inputs[0].dtype() == crate::DType::Bool {
            crate::DType::I32
        } else {
            inputs[0].dtype()
        };
        let (x, axis) =
            (cast_if_needed(inputs[0].clone(), dtype), crate::constant(self.axis as i32));
        let raw = match &self.parts {
            Parts::Equal(_) => Raw::new("Split", [axis, x]).attr("T", dtype),
            Parts::Sized(sizes) => {
                Raw::of("SplitV", [x, sizes.vector(inputs), axis]).attr("Tlen", crate::DType::I32)
            }
        };
        let specs: Vec<_> =
            outputs.iter().map(|own| TensorSpec::of(dtype, own.shape.clone())).collect();
        let parts = raw.attr("num_split", outputs.len()).gives(&specs)?;
        Ok(parts.into_iter().map(|part| cast_if_needed(part, inputs[0].dtype())).collect())
    }
}
