//! Counting how often each number occurs in each row of a dense, sparse or ragged tensor.

use super::super::call::Call;
use super::entry::table;
use super::sparse::Sparse;
use crate::engine::error::ensure;
use crate::engine::ops::create::iota;
use crate::engine::ops::ragged::{checked_splits, rows_and_columns};
use crate::engine::ops::require::{require, require_shape};
use crate::engine::ops::segment::not_negative;
use crate::math::{is_nan, unsorted_segment_sum};
use crate::*;

table! {
    OPS;
    Bincount -> bins: |c| Tally::flat(c.input(0)).bins(c, 1)?;
    DenseBincount -> output: |c| Tally::dense(c.input(0))?.bins(c, 1)?;
    SparseBincount -> output: |c| Tally::sparse(c)?.bins(c, 3)?;
    RaggedBincount -> output: |c| Tally::ragged(c)?.bins(c, 2)?;

    DenseCountSparseOutput -> (output_indices, output_values, output_dense_shape): |c| {
        Tally::dense(c.input(0))?.sparse_bins(c, 1)?
    };
    SparseCountSparseOutput -> (output_indices, output_values, output_dense_shape): |c| {
        Tally::sparse(c)?.sparse_bins(c, 3)?
    };
    RaggedCountSparseOutput -> (output_indices, output_values, output_dense_shape): |c| {
        Tally::ragged(c)?.sparse_bins(c, 2)?
    };
    HistogramFixedWidth -> out: |c| histogram(c)?;
}

/// The numbers to count.
struct Tally {
    values: Tensor,
    /// The row of each, and how many rows there are, unless all are counted together.
    rows: Option<(Tensor, Dim)>,
}

impl Tally {
    fn flat(values: Tensor) -> Self {
        Self { values: reshape(values, [-1]), rows: None }
    }

    fn dense(values: Tensor) -> Result<Self> {
        ensure!(values.rank()? <= 2, Shape, "the values to count are a vector or a matrix");
        let rows = (values.rank()? == 2).then(|| {
            let rows = broadcast_to(expand_dims(iota(&values.dim(0)), 1), values.dynamic_shape());
            (reshape(rows, [-1]), values.dim(0))
        });
        Ok(Self { rows, ..Self::flat(values) })
    }

    fn sparse(c: &Call) -> Result<Self> {
        let x = Sparse::of(c, 0)?;
        Ok(Self {
            rows: (x.shape.len() > 1).then(|| (x.along(0), x.shape[0].clone())),
            values: x.values,
        })
    }

    fn ragged(c: &Call) -> Result<Self> {
        let Self { values, .. } = Self::flat(c.input(1));
        let splits = checked_splits(c.input(0), values.dim(0))?;
        let [rows, _] = rows_and_columns(&splits);
        Ok(Self { values, rows: Some((rows, splits.dim(0) - 1)) })
    }

    /// What each value counts for. No weights mean ones.
    fn weights(&self, c: &Call, input: usize) -> Result<Tensor> {
        let (weights, len) = (reshape(c.input(input), [-1]), self.values.dim(0));
        if weights.shape()?.len() == Some(0) || c.flag("binary_output")? {
            return Ok(ones([len], weights.dtype()));
        }
        require_shape(weights, &[len], "the weights")
    }

    /// The input `size` is the number of bins, and the next the weights. Values past the last bin
    /// are left out.
    fn bins(self, c: &Call, size: usize) -> Result<Tensor> {
        let (weights, size) = (self.weights(c, size + 1)?, c.size(size)?);
        let (values, limit) =
            (not_negative(cast(self.values, DType::I64)), size.to_tensor(DType::I64));
        let (is_counted, ids, shape) = match self.rows {
            Some((rows, count)) => {
                (less(&values, &limit), rows * limit + values, vec![count, size])
            }
            None => (less(&values, limit), values, vec![size]),
        };
        let total = crate::engine::ops::dims::product(&shape);
        let sums =
            reshape(unsorted_segment_sum(weights, select(is_counted, ids, -1), total), &shape[..]);
        Ok(if c.flag("binary_output")? { minimum(sums, 1) } else { sums })
    }

    fn sparse_bins(self, c: &Call, weights: usize) -> Result<[Tensor; 3]> {
        let (weights, values) =
            (self.weights(c, weights)?, not_negative(cast(self.values, DType::I64)));
        let size = match c.attr_or::<i64>("maxlength", -1)? {
            ..0 => maximum(
                maximum(reduce_max(&values, ..), -1) + 1,
                c.attr_or::<i64>("minlength", -1)?,
            ),
            most => constant(most),
        };
        let is_counted = less(&values, &size);
        let (mut columns, mut shape): (Vec<_>, Vec<_>) = self.rows.into_iter().unzip();
        columns.push(values);
        shape.push(size.into());
        let counts =
            Sparse { indices: stack(columns, 1), values: weights, shape: shape[..].into() };
        let mut counts = counts.masked(&is_counted).merged(unsorted_segment_sum)?;
        if c.flag("binary_output")? {
            counts.values = ones_like(counts.values);
        }
        Ok(counts.parts())
    }
}

/// Values outside the range count for the first or the last bin.
fn histogram(c: &Call) -> Result<Tensor> {
    let [values, range] = c.inputs().map(|x| cast(stop_gradient(x), DType::F64));
    let (range, count) = (require_shape(range, &[2.into()], "the range")?, c.size(2)?);
    let (low, high, bins) = (range.slice(s![0]), range.slice(s![1]), count.to_tensor(DType::F64));
    let values = require(
        reshape(values, [-1]),
        logical_and(less(&low, &high), greater(&bins, 0)),
        "a histogram has no range or no bins",
    );
    let values =
        require(values.clone(), logical_not(is_nan(values)), "a histogram has no bin for NaN");
    let step = &high / &bins - &low / &bins;
    let ids = cast(minimum((maximum(values, &low) - low) / step, bins - 1), DType::I64);
    Ok(unsorted_segment_sum(ones([ids.dim(0)], c.attr_or("dtype", DType::I32)?), ids, count))
}
