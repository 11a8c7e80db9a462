//! What a batching rule is given.

use super::{OpRef, Origin, Several, enter};
use crate::engine::error::ensure;
use crate::engine::ops::outline::Outline;
use crate::{Dim, DynamicShape, Result, Tensor, TensorSpec, broadcast_to, reshape};

/// A value for a batch of examples.
#[derive(Clone)]
pub(crate) struct Mapped {
    pub(crate) tensor: Tensor,
    /// Whether the tensor has a row for each example. If not, they all share it.
    pub(crate) is_batched: bool,
}

impl Mapped {
    pub(crate) fn batched(tensor: Tensor) -> Self {
        Self { tensor, is_batched: true }
    }

    pub(crate) fn shared(tensor: Tensor) -> Self {
        Self { tensor, is_batched: false }
    }

    /// The shape of one example's value.
    pub(crate) fn shape(&self) -> DynamicShape {
        self.tensor.dynamic_shape()[usize::from(self.is_batched)..].into()
    }
}

/// The number of examples. It is kept as a shape, which an inner body is compiled for.
pub(crate) struct Extent(Tensor);

impl Extent {
    pub(crate) fn new(count: Dim) -> Self {
        Self(Outline::of(&[count]))
    }

    pub(crate) fn count(&self) -> Dim {
        self.0.dim(1)
    }

    /// The spec of a batch of values of `example`.
    pub(crate) fn spec_for(&self, example: &TensorSpec) -> TensorSpec {
        TensorSpec::of(example.dtype, example.shape.stacked(self.0.spec_unchecked().shape.size(1)))
    }

    /// The shape of a batch of values of the shape `example`.
    pub(crate) fn shape_for(&self, example: &[Dim]) -> DynamicShape {
        [&[self.count()], example].concat().into()
    }

    /// `value` with a row for each example.
    pub(crate) fn stacked(&self, value: &Mapped) -> Tensor {
        match value.is_batched {
            true => value.tensor.clone(),
            false => broadcast_to(&value.tensor, self.shape_for(&value.shape())),
        }
    }
}

/// An op and its inputs for a batch. For a pure built-in op, at least one differs between examples.
pub(crate) struct Batch<'a> {
    pub(crate) op: &'a OpRef,
    pub(crate) inputs: &'a [Mapped],
    pub(crate) extent: &'a Extent,
}

impl Batch<'_> {
    pub(crate) fn is_batched(&self, input: usize) -> bool {
        self.inputs[input].is_batched
    }

    /// The rank of one example's input.
    pub(crate) fn rank(&self, input: usize) -> usize {
        self.inputs[input].tensor.spec_unchecked().shape.rank()
            - usize::from(self.is_batched(input))
    }

    /// The input, with a row for each example.
    pub(crate) fn stacked(&self, input: usize) -> Tensor {
        self.extent.stacked(&self.inputs[input])
    }

    /// The input, in a shape that broadcasts against a batch of values of `rank`.
    pub(crate) fn aligned(&self, input: usize, rank: usize) -> Tensor {
        match self.is_batched(input) {
            true => self.widened(input, rank),
            false => self.inputs[input].tensor.clone(),
        }
    }

    /// As [`aligned`](Self::aligned), always with a row for each example.
    pub(crate) fn widened(&self, input: usize, rank: usize) -> Tensor {
        let ones = vec![Dim::from(1); rank.saturating_sub(self.rank(input))];
        if ones.is_empty() {
            return self.stacked(input);
        }
        reshape(
            self.stacked(input),
            self.extent.shape_for(&[&ones, &self.inputs[input].shape()[..]].concat()),
        )
    }

    /// The input, with the examples joined along its own first axis.
    pub(crate) fn merged(&self, input: usize) -> Tensor {
        reshape(self.stacked(input), self.merged_shape(self.inputs[input].shape()))
    }

    pub(crate) fn merged_shape(&self, mut example: DynamicShape) -> DynamicShape {
        example[0] = self.extent.count() * &example[0];
        example
    }

    /// Undoes [`merged`](Self::merged) for a result that has as many rows as that `input`.
    pub(crate) fn unmerged(&self, result: Tensor, input: usize) -> Several<Tensor> {
        let mut shape = result.dynamic_shape();
        shape[0] = self.inputs[input].shape()[0].clone();
        reshape(result, self.extent.shape_for(&shape)).into()
    }

    /// The inputs from number `first` on, which are sizes or the like. It is an error if they differ
    /// between the examples.
    pub(crate) fn shared(&self, first: usize) -> Result<Vec<Tensor>> {
        let rest = &self.inputs[first..];
        ensure!(
            !rest.iter().any(|own| own.is_batched),
            Unsupported,
            "the examples differ in a size or a bound"
        );
        Ok(rest.iter().map(|own| own.tensor.clone()).collect())
    }

    /// Applies the same op to the `first` inputs as they are given, and then the shared ones.
    #[track_caller]
    pub(crate) fn apply(&self, first: impl IntoIterator<Item = Tensor>) -> Result<Several<Tensor>> {
        let mut inputs: Vec<_> = first.into_iter().collect();
        inputs.extend(self.shared(inputs.len())?);
        enter(self.op, &mut inputs, Origin::caller())
    }

    /// The rule of an op that broadcasts its inputs against each other.
    pub(crate) fn broadcasting(&self) -> Result<Several<Tensor>> {
        let inputs = 0..self.inputs.len();
        let rank = inputs.clone().map(|input| self.rank(input)).max().unwrap_or(0);
        self.apply(inputs.map(|input| self.aligned(input, rank)))
    }

    /// The rule of an op whose first `count` inputs may have any number of leading axes in common.
    pub(crate) fn leading(&self, count: usize) -> Result<Several<Tensor>> {
        self.apply((0..count).map(|input| self.stacked(input)))
    }
}
