//! Scans, sorting, searching, counting and segments.

use super::super::call::Call;
use super::entry::table;
use crate::engine::autodiff::transposed;
use crate::engine::error::ensure;
use crate::engine::ops::create::iota;
use crate::engine::ops::segment::not_negative;
use crate::math::*;
use crate::*;

table! {
    OPS;
    Cumsum -> out: |c| cumulative(c, cumsum_with)?;
    Cumprod -> out: |c| cumulative(c, cumprod_with)?;
    CumulativeLogsumexp -> out: |c| cumulative(c, cumulative_logsumexp_with)?;

    TopK | TopKV2 -> (values, indices): |c| {
        let [values, indices] = top_k(c.input(0), count(c, "k", 1)?);
        [values, indices_as(c, "index_type", indices)?]
    };
    InTopK | InTopKV2 -> precision: |c| in_top_k(c.input(1), c.input(0), count(c, "k", 2)?);
    LowerBound -> output: |c| {
        indices_as(c, "out_type", searchsorted(c.input(0), c.input(1), Side::Left))?
    };
    UpperBound -> output: |c| {
        indices_as(c, "out_type", searchsorted(c.input(0), c.input(1), Side::Right))?
    };
    Bucketize -> output: |c| {
        let (x, boundaries) = (c.input(0), c.attr::<Vec<f32>>("boundaries")?);
        ensure!(boundaries.is_sorted(), InvalidArgument, "the boundaries are not sorted");
        let common = if x.dtype() == DType::F64 { DType::F64 } else { DType::F32 };
        let places =
            searchsorted(cast(boundaries, common), reshape(cast(&x, common), [-1]), Side::Right);
        reshape(places, x.dynamic_shape())
    };
    Unique | UniqueWithCounts -> (y, idx, count): |c| {
        let [values, places, counts] = unique_with_counts(stop_gradient(c.input(0)));
        [values, indices_as(c, "out_idx", places)?, indices_as(c, "out_idx", counts)?]
    };
    ListDiff -> (out, idx): |c| {
        let [values, indices] = setdiff1d(stop_gradient(c.input(0)), c.input(1));
        [values, indices_as(c, "out_idx", indices)?]
    };
    Bincount -> bins: |c| bins(c, reshape(c.input(0), [1, -1]))?.slice(s![0]);
    DenseBincount -> output: |c| match c.input(0).rank()? {
        2 => bins(c, c.input(0))?,
        _ => bins(c, reshape(c.input(0), [1, -1]))?.slice(s![0]),
    };

    SegmentSum -> output: |c| c.binary(segment_sum);
    SegmentMean -> output: |c| c.binary(segment_mean);
    SegmentProd -> output: |c| c.binary(segment_prod);
    SegmentMax -> output: |c| c.binary(segment_max);
    SegmentMin -> output: |c| c.binary(segment_min);
    UnsortedSegmentSum -> output: |c| unsorted_segment_sum(c.input(0), c.input(1), c.size(2)?);
    UnsortedSegmentProd -> output: |c| unsorted_segment_prod(c.input(0), c.input(1), c.size(2)?);
    UnsortedSegmentMax -> output: |c| unsorted_segment_max(c.input(0), c.input(1), c.size(2)?);
    UnsortedSegmentMin -> output: |c| unsorted_segment_min(c.input(0), c.input(1), c.size(2)?);
    SparseSegmentSum -> output: |c| sparse::segment_sum(c.input(0), c.input(1), c.input(2));
    SparseSegmentMean -> output: |c| sparse::segment_mean(c.input(0), c.input(1), c.input(2));
    SparseSegmentSqrtN -> output: |c| sparse::segment_sqrt_n(c.input(0), c.input(1), c.input(2));
    SparseSegmentSumWithNumSegments -> output: |c| counted(c, unsorted_segment_sum)?;
    SparseSegmentMeanWithNumSegments -> output: |c| counted(c, unsorted_segment_mean)?;
    SparseSegmentSqrtNWithNumSegments -> output: |c| counted(c, unsorted_segment_sqrt_n)?;
    SparseSegmentSumGrad -> output: |c| of_rows(c, unsorted_segment_sum)?;
    SparseSegmentMeanGrad -> output: |c| of_rows(c, unsorted_segment_mean)?;
    SparseSegmentSqrtNGrad -> output: |c| of_rows(c, unsorted_segment_sqrt_n)?;
}

type Segmentation = fn(Tensor, Tensor, Dim) -> Tensor;

fn counted(c: &Call, op: Segmentation) -> Result<Tensor> {
    Ok(op(gather(c.input(0), c.input(1), 0), c.input(2), c.size(3)?))
}

/// The gradient of the matrix whose rows were chosen and reduced.
fn of_rows(c: &Call, op: Segmentation) -> Result<Tensor> {
    let (dy, rows) = (c.input(0), c.size(3)?);
    let shape = [rows].into_iter().chain(dy.dynamic_shape().iter().skip(1).cloned()).collect();
    transposed(shape, &dy, |x| Ok(op(gather(x, c.input(1), 0), c.input(2), dy.dim(0))))
}

fn cumulative(c: &Call, op: fn(Tensor, isize, CumulativeOptions) -> Tensor) -> Result<Tensor> {
    let options =
        CumulativeOptions::default().exclusive(c.flag("exclusive")?).reverse(c.flag("reverse")?);
    Ok(op(c.input(0), c.int(1)?, options))
}

/// A number that older ops have as an attribute, and newer ones as an input.
fn count(c: &Call, attr: &str, input: usize) -> Result<Dim> {
    c.optional::<i64>(attr)?.map_or_else(|| c.size(input), |count| Ok(count.into()))
}

fn indices_as(c: &Call, attr: &str, indices: Tensor) -> Result<Tensor> {
    Ok(cast(indices, c.attr_or(attr, DType::I32)?))
}

/// The bins of each row of `values`. Those past the last bin are left out, and no weights mean
/// ones.
fn bins(c: &Call, values: Tensor) -> Result<Tensor> {
    let (size, weights, is_binary) =
        (c.size(1)?, stop_gradient(c.input(2)), c.flag("binary_output")?);
    let (values, limit) = (not_negative(cast(values, DType::I64)), size.to_tensor(DType::I64));
    let weights = match weights.shape()?.len() == Some(0) || is_binary {
        true => ones(values.dynamic_shape(), weights.dtype()),
        false => reshape(weights, values.dynamic_shape()),
    };
    let rows = values.dim(0);
    let ids = select(less(&values, &limit), expand_dims(iota(&rows), 1) * limit + values, -1);
    let sums =
        reshape(unsorted_segment_sum(weights, ids, rows.clone() * size.clone()), [rows, size]);
    Ok(if is_binary { minimum(sums, 1) } else { sums })
}
