//! A sparse tensor, as TensorFlow's ops pass one: the indices, the values and the dense shape.
//!
//! The values only ever go through ordinary ops, so every dtype and every gradient follows.

use super::super::super::call::Call;
use super::super::order::distinct_rows;
use crate::engine::error::{ensure, error};
use crate::engine::op::Routine;
use crate::engine::ops::create::iota;
use crate::engine::ops::require::{require, require_shape};
use crate::*;

#[derive(Clone)]
pub(in super::super) struct Sparse {
    /// A row of `i64` for each value.
    pub(in super::super) indices: Tensor,
    pub(in super::super) values: Tensor,
    pub(in super::super) shape: DynamicShape,
}

impl Sparse {
    /// That whose three parts are the inputs from number `first`.
    pub(in super::super) fn of(c: &Call, first: usize) -> Result<Self> {
        Self::new(c.input(first), c.input(first + 1), c.sizes(first + 2)?)
    }

    /// Fails if the parts do not fit together, or if an index is outside the shape.
    pub(in super::super) fn new(
        indices: Tensor,
        values: Tensor,
        shape: DynamicShape,
    ) -> Result<Self> {
        values.shape()?.of_rank::<1>("a vector of values")?;
        indices.dtype().require(DType::is_integer)?;
        let indices = require_shape(
            cast(indices, DType::I64),
            &dims![values.dim(0), shape.len()],
            "the indices",
        )?;
        let is_inside =
            logical_and(greater_equal(&indices, 0), less(&indices, shape.to_vector(DType::I64)));
        let indices =
            require(indices, is_inside, "an index of a sparse tensor is outside its shape");
        Ok(Self { indices, values, shape })
    }

    /// Fails unless it has `rank` axes.
    pub(in super::super) fn of_rank(self, rank: usize) -> Result<Self> {
        ensure!(self.shape.len() == rank, Shape, "the sparse tensor does not have {rank} axes");
        Ok(self)
    }

    pub(in super::super) fn parts(self) -> [Tensor; 3] {
        [self.indices, self.values, self.shape.to_vector(DType::I64)]
    }

    /// Each value's index along one axis.
    pub(in super::super) fn along(&self, axis: usize) -> Tensor {
        self.indices.slice(s![.., axis])
    }

    /// The entries where `mask` is true.
    pub(in super::super) fn masked(self, mask: &Tensor) -> Self {
        let [indices, values] = [self.indices, self.values].map(|x| boolean_mask(x, mask, 0));
        Self { indices, values, shape: self.shape }
    }

    /// The same in row-major order.
    pub(in super::super) fn sorted(self) -> Result<Self> {
        let order = order_of(&self.indices, &self.shape)?;
        let [indices, values] = [self.indices, self.values].map(|x| gather(x, &order, 0));
        Ok(Self { indices, values, shape: self.shape })
    }

    /// The distinct indices in row-major order, and the place of each entry's among them.
    pub(in super::super) fn groups(&self) -> Result<[Tensor; 2]> {
        let order = order_of(&self.indices, &self.shape)?;
        let [distinct, places] = distinct_rows(gather(&self.indices, &order, 0))?;
        Ok([distinct, gather(places, math::invert_permutation(order), 0)])
    }

    /// One entry for each index, with the value that `reduce` makes of those that were there.
    pub(in super::super) fn merged(
        self,
        reduce: fn(Tensor, Tensor, Dim) -> Tensor,
    ) -> Result<Self> {
        let [indices, places] = self.groups()?;
        Ok(Self { values: reduce(self.values, places, indices.dim(0)), indices, shape: self.shape })
    }

    /// The same values with only these `axes` of their indices.
    pub(in super::super) fn projected(self, axes: &[usize]) -> Self {
        let shape = axes.iter().map(|&axis| self.shape[axis].clone()).collect();
        Self { indices: gather(self.indices, axes.to_vec(), 1), values: self.values, shape }
    }

    /// Each entry's place in the dense form, in row-major order.
    pub(in super::super) fn places(&self) -> Tensor {
        let start = zeros([self.indices.dim(0)], DType::I64);
        let axes = self.shape.iter().enumerate();
        axes.fold(start, |places, (axis, size)| {
            places * size.to_tensor(DType::I64) + self.along(axis)
        })
    }

    /// The dense form, in which what is not listed is `default`.
    pub(in super::super) fn dense(self, default: Tensor) -> Tensor {
        let flat = fill([crate::engine::ops::dims::product(&*self.shape)], default);
        reshape(
            tensor_scatter_nd_update(flat, expand_dims(self.places(), 1), self.values),
            self.shape,
        )
    }
}

/// The places of `indices` in row-major order. Equal ones keep their order.
fn order_of(indices: &Tensor, shape: &DynamicShape) -> Result<Tensor> {
    let kernel = |x: &[Tensor]| {
        let (all, &[count, rank]) = (x[0].values::<i64>()?, x[0].dims()?) else {
            return Err(error!(Shape, "the indices are not a matrix"));
        };
        let mut order: Vec<_> = (0..count).collect();
        order.sort_by_key(|&entry| &all[entry * rank..][..rank]);
        let sorted = order.iter().flat_map(|&entry| &all[entry * rank..][..rank]).copied();
        Ok(vec![Tensor::from_vec(sorted.collect(), [count, rank])?, constant(order)])
    };
    let rule = |x: &[Tensor]| Ok(vec![x[0].spec()?.clone(), x[1].spec()?.clone()]);
    let inputs = [indices.clone(), iota(&indices.dim(0)), shape.to_vector(DType::I64)];
    Ok(Routine::new("SparseReorder", rule, kernel)
        .attr("T", DType::I64)
        .apply_many(inputs)?
        .remove(1))
}
