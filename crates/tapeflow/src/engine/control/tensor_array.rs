//! A list of tensors that a loop fills.

use super::shared_rows::SharedRows;
use crate::engine::error::ensure;
use crate::engine::op::{
    Backward, Batch, Gradients, Keep, Op, Origin, Primitive, Several, Upstream, apply_built_in,
    compose,
};
use crate::engine::ops::dims::{Sizes, apply_shaped};
use crate::engine::ops::gather::as_rows;
use crate::engine::ops::reshape::swap_leading_axes;
use crate::engine::ops::scatter::{Merge, Scatter};
use crate::engine::ops::specs;
use crate::engine::tensor::like;
use crate::{DType, Dim, IntoDynamicShape, IntoTensor, Result, Tensor, TensorSpec, Traceable};
use crate::{cast, expand_dims, gather, less, maximum, select, zeros};

/// A list of tensors of one dtype and shape, which a loop can write and read by index, in constant
/// time. Gradients flow through it. An element that has not been written is zeros.
///
/// Like an op, a method that fails makes the array fail, and what is read from it gives the error.
///
/// ```
/// use tapeflow::{self as tf, DType, TensorArray};
///
/// let start = (tf::constant(0), TensorArray::new(DType::I32, 4, []));
/// let (_, squares) = tf::while_loop(
///     start,
///     |(i, _)| Ok(tf::less(i, 4)),
///     |(i, squares)| Ok((&i + 1, squares.write(&i, &i * &i))),
/// )?;
/// assert_eq!(squares.stack().to_vec::<i32>()?, [0, 1, 4, 9]);
/// # Ok::<(), tf::Error>(())
/// ```
#[derive(Debug, Clone)]
#[must_use = "a write gives a new array"]
pub struct TensorArray {
    /// One row for each element. An array that grows has spare rows at the end.
    rows: SharedRows,
    /// The `i64` number of elements of an array that grows.
    len: Option<Tensor>,
}

impl TensorArray {
    /// An array of `size` elements.
    #[track_caller]
    pub fn new(dtype: DType, size: impl Into<Dim>, element_shape: impl IntoDynamicShape) -> Self {
        let mut shape = element_shape.into();
        shape.insert(0, size.into());
        Self::from_rows(zeros(shape, dtype))
    }

    /// An empty array that grows to take in whatever index is written.
    #[track_caller]
    pub fn growing(dtype: DType, element_shape: impl IntoDynamicShape) -> Self {
        Self { len: Some(crate::constant(0i64)), ..Self::new(dtype, 0, element_shape) }
    }

    /// The array of the rows of `x`, along its first axis.
    #[track_caller]
    pub fn from_rows(x: impl IntoTensor) -> Self {
        Self { rows: SharedRows::new(x.into_tensor()), len: None }
    }

    /// The number of elements, as an `i32`.
    #[track_caller]
    pub fn size(&self) -> Tensor {
        self.len.clone().map_or(self.rows.tensor().dim(0), Dim::from).to_tensor(DType::I32)
    }

    /// The array with `value` at the integer scalar `index`.
    #[track_caller]
    pub fn write(self, index: impl IntoTensor, value: impl IntoTensor) -> Self {
        let (value, mut len) = (like(value, self.rows.tensor().dtype()), self.len);
        let origin = Some(Origin::caller());
        let write = |inputs| compose("TensorArrayWrite", inputs, |inputs| put(inputs, &mut len));
        let index = index.into_tensor();
        Self { rows: Origin::scope(origin, || self.rows.written(index, value, write)), len }
    }

    /// The element at `indices`, or for several indices the stack of their elements.
    #[track_caller]
    pub fn read(&self, indices: impl IntoTensor) -> Tensor {
        compose(
            "TensorArrayRead",
            [self.rows.tensor(), indices.into_tensor()],
            |[rows, indices]| {
                let Some(len) = &self.len else { return Ok(gather(rows, indices, 0)) };
                let (checked, _) =
                    as_rows(expand_dims(indices, -1), &[Dim::from(len.clone())].into())?;
                Ok(gather(rows, checked, 0))
            },
        )
    }

    /// All the elements, along a new first axis.
    #[track_caller]
    pub fn stack(self) -> Tensor {
        let rows = self.rows.into_tensor();
        match self.len {
            Some(len) => with_rows(rows, len.into()),
            None => rows,
        }
    }
}

/// `rows` with `value` at `index`. If the array has a `len`, the rows and the length grow to
/// include the index.
fn put([mut rows, index, value]: [Tensor; 3], len: &mut Option<Tensor>) -> Result<Tensor> {
    index.shape()?.of_rank::<0>("one index")?;
    ensure!(value.rank()? + 1 == rows.rank()?, Shape, "the value does not have the elements' rank");
    if let Some(len) = len {
        let (index, room) = (cast(&index, DType::I64), rows.dim(0).to_tensor(DType::I64));
        *len = maximum(&*len, &index + 1);
        rows = with_rows(rows, select(less(index, &room), &room, maximum(&room * 2, &*len)).into());
    }
    Ok(apply_built_in(Scatter(Merge::Replace), [rows, index, value]))
}

impl Traceable for TensorArray {
    type Values = Self;

    fn into_values(self) -> Self {
        self
    }

    fn flatten(&self, tensors: &mut Vec<Tensor>) {
        tensors.extend([self.rows.tensor()].into_iter().chain(self.len.clone()));
    }

    fn refill(&self, next: &mut dyn FnMut() -> Tensor) -> Self {
        Self { rows: SharedRows::new(next()), len: self.len.refill(next) }
    }

    fn describe(&self, layout: &mut String) {
        self.len.describe(layout);
    }
}

/// `x`, truncated or padded with zeros to `count` rows.
#[track_caller]
pub(crate) fn with_rows(x: Tensor, count: Dim) -> Tensor {
    apply_shaped(ResizeRows, x, [count].into())
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct ResizeRows(Sizes);

impl Op for ResizeRows {
    fn name(&self) -> &'static str {
        "ResizeRows"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [x] = specs(inputs)?;
        Ok(TensorSpec::of(x.dtype, x.shape.with_size(0, self.0.shape(inputs)?.size(0))).into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (x, spec) = (&inputs[0], &outputs[0]);
        if spec.shape.size(0) <= x.shape()?.size(0) {
            return Ok(x.view(0, spec)?.into());
        }
        let (mut out, bytes) = (Tensor::zeroed(spec)?, x.bytes()?);
        out.bytes_mut()?[..bytes.len()].copy_from_slice(bytes);
        Ok(out.into())
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        Ok(Some(with_rows(dy.first(), op.input_shape(0)[0].clone())).into())
    }
}

impl Primitive for ResizeRows {
    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        let count = self.0.argument(&op.shared(1)?)[0].clone();
        Ok(swap_leading_axes(with_rows(swap_leading_axes(op.stacked(0)), count)).into())
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (x, count) = (&inputs[0], self.0.argument(inputs)[0].clone());
        let mut sizes = x.dynamic_shape();
        sizes[0] = (count.clone() - sizes[0].clone()).at_least(0);
        let padded = crate::concat([x.clone(), zeros(sizes.clone(), x.dtype())], 0);
        sizes[0] = count;
        Ok(crate::slice(padded, vec![0; sizes.len()], sizes).into())
    }
}
