//! Reductions over groups of rows.

use super::cast::{cast_if_needed, in_double_precision, largest_float, widen};
use super::dims::product;
use super::require::require;
use super::rescale::with_headroom;
use super::scatter::{Merge, Scatter};
use crate::engine::error::ensure;
use crate::engine::op::{apply_built_in, compose};
use crate::engine::tensor::like;
use crate::*;

#[derive(Clone, Copy, PartialEq)]
enum Reduction {
    Merge(Merge),
    Mean,
    /// The sum over the root of the count.
    SqrtN,
}

/// Where a reduction starts, which is what an empty segment gives.
fn start(merge: Merge, dtype: DType) -> Tensor {
    let nothing = || zeros([0], dtype);
    let largest = largest_float(dtype);
    match merge {
        Merge::Max if dtype.is_floating() => like(-largest, dtype),
        Merge::Min if dtype.is_floating() => like(largest, dtype),
        Merge::Max => reduce_max(nothing(), 0),
        Merge::Min => reduce_min(nothing(), 0),
        _ => like(i32::from(merge == Merge::Multiply), dtype),
    }
}

fn as_ids(ids: Tensor) -> Result<Tensor> {
    ensure!(ids.dtype().is_integer(), DType, "the ids must be integers");
    Ok(cast_if_needed(ids, DType::I64))
}

/// If the ids are sorted, `firsts` marks the first row of each segment. The maximum or minimum of
/// an empty segment is then 0.
fn reduce(
    reduction: Reduction,
    data: Tensor,
    ids: Tensor,
    count: Dim,
    firsts: Option<Tensor>,
) -> Result<Tensor> {
    let leading: Shape = data.shape()?.iter().take(ids.rank()?).collect();
    ensure!(
        leading.is_compatible_with(ids.shape()?),
        Shape,
        "the ids do not have the data's leading shape"
    );
    let (limit, row) = (count.to_tensor(DType::I64), data.dynamic_shape()[ids.rank()?..].to_vec());
    let is_below = logical_and(reduce_all(less(&ids, &limit), ..), greater_equal(&limit, 0));
    // A row with a negative id goes to one more segment, which is dropped.
    let ids = require(
        select(less(&ids, 0), &limit, &ids),
        is_below,
        "an id is not below the number of segments",
    );
    let shape = |row: &[Dim]| DynamicShape::from(&[&[count.clone() + 1], row].concat()[..]);
    let merged = |merge, values: Tensor, row: &[Dim]| {
        let start = fill(shape(row), start(merge, values.dtype()));
        apply_built_in(Scatter(merge), [start, ids.clone(), values])
    };
    // The sums are taken where they do not wrap or overflow, and narrowed after `finish`.
    let summed = |terms: Tensor, finish: &dyn Fn(Tensor) -> Tensor| {
        let most = product(&*ids.dynamic_shape());
        let sums = with_headroom(terms, most, |terms| Ok(finish(merged(Merge::Add, terms, &row))));
        sums.map(|sums| cast_if_needed(sums, data.dtype()))
    };
    let averaged = |divide: fn(Tensor, Tensor) -> Tensor| {
        let sizes = maximum(merged(Merge::Add, constant(1i64), &vec![1.into(); row.len()]), 1);
        let is_narrow = data.dtype().is_integer() && data.dtype().width() < 8;
        let terms = if is_narrow { cast(&data, DType::I64) } else { widen(data.clone()) };
        let sizes = cast(sizes, terms.dtype());
        summed(terms, &|sums| divide(sums, sizes.clone()))
    };
    let reduced = match (reduction, firsts) {
        (Reduction::Merge(merge @ (Merge::Max | Merge::Min)), Some(firsts)) => {
            let [heads, tails] = [select(&firsts, &ids, &limit), select(firsts, &limit, &ids)];
            let blank = zeros(shape(&row), data.dtype());
            let start = apply_built_in(Scatter(Merge::Replace), [blank, heads, data.clone()]);
            apply_built_in(Scatter(merge), [start, tails, data.clone()])
        }
        (Reduction::Merge(Merge::Add), _) => summed(widen(data.clone()), &|sums| sums)?,
        (Reduction::Merge(Merge::Multiply), _) => {
            // The rows that are left out must not be factors of each other's gradients.
            let is_kept = row.iter().fold(less(&ids, &limit), |flags, _| expand_dims(flags, -1));
            let factors = select(is_kept, &data, 1);
            in_double_precision(factors, |factors| merged(Merge::Multiply, factors, &row))
        }
        (Reduction::Merge(merge), _) => merged(merge, data.clone(), &row),
        (Reduction::Mean, _) if data.dtype().is_integer() => averaged(truncatediv)?,
        (Reduction::Mean, _) => averaged(divide)?,
        (Reduction::SqrtN, _) => averaged(|sums, sizes| sums / sqrt(sizes))?,
    };
    Ok(reduced.slice(s![..-1]))
}

fn reduce_sorted(reduction: Reduction, data: Tensor, ids: Tensor) -> Result<Tensor> {
    ids.shape()?.of_rank::<1>("a vector of ids")?;
    let padded = concat([constant([-1i64]), as_ids(ids)?], 0);
    let (ids, before) = (padded.slice(s![1..]), padded.slice(s![..-1]));
    let ids = require(
        ids.clone(),
        greater_equal(ids, maximum(&before, 0)),
        "the ids are not sorted, or one is negative",
    );
    let count = maximum(reduce_max(&ids, ..), -1) + 1;
    reduce(reduction, data, ids.clone(), count.into(), Some(greater(ids, before)))
}

macro_rules! segments {
    ($(
        $what:literal, $reduction:expr, $unsorted:ident $(, $sorted:ident $(, $sparse:ident)?)?;
    )*) => {$(
        #[doc = concat!("The ", $what,
            " of the slices of `data` that have each of the ids below `count`.")]
        /// A slice with a negative id is left out.
        #[track_caller]
        pub fn $unsorted(
            data: impl IntoTensor,
            ids: impl IntoTensor,
            count: impl Into<Dim>,
        ) -> Tensor {
            let count = count.into();
            compose("UnsortedSegment", [data.into_tensor(), ids.into_tensor()], |[data, ids]| {
                reduce($reduction, data, as_ids(ids)?, count, None)
            })
        }

        $(
            #[doc = concat!("The ", $what,
                " of the rows of `data` that have each id, up to the last.")]
            /// The ids must be sorted.
            #[track_caller]
            #[allow(unreachable_pub, reason = "one is only the base of its sparse form")]
            pub fn $sorted(data: impl IntoTensor, ids: impl IntoTensor) -> Tensor {
                compose("Segment", [data.into_tensor(), ids.into_tensor()], |[data, ids]| {
                    reduce_sorted($reduction, data, ids)
                })
            }

            $(
                #[doc = concat!("The ", $what,
                    " of the rows of `data` at the `indices` that have each id.")]
                /// The ids must be sorted.
                #[track_caller]
                pub fn $sparse(
                    data: impl IntoTensor,
                    indices: impl IntoTensor,
                    ids: impl IntoTensor,
                ) -> Tensor {
                    $sorted(gather(data, indices, 0), ids)
                }
            )?
        )?
    )*};
}

segments! {
    "sum", Reduction::Merge(Merge::Add), unsorted_segment_sum, segment_sum, sparse_segment_sum;
    "mean", Reduction::Mean, unsorted_segment_mean, segment_mean, sparse_segment_mean;
    "sum over the root of the count", Reduction::SqrtN,
        unsorted_segment_sqrt_n, segment_sqrt_n, sparse_segment_sqrt_n;
    "product", Reduction::Merge(Merge::Multiply), unsorted_segment_prod, segment_prod;
    "maximum", Reduction::Merge(Merge::Max), unsorted_segment_max, segment_max;
    "minimum", Reduction::Merge(Merge::Min), unsorted_segment_min, segment_min;
}

/// How often each whole number from 0 occurs in `values`, as `i32`, or with `weights` the sum of
/// its weights. There are at least `minlength` bins.
#[track_caller]
pub fn bincount(values: impl IntoTensor, weights: Option<&Tensor>, minlength: usize) -> Tensor {
    compose("Bincount", [values.into_tensor()], |[values]| {
        let values = as_ids(values)?;
        let count = maximum(maximum(reduce_max(&values, ..), -1) + 1, minlength);
        let weights = weights.cloned().unwrap_or_else(|| ones(values.dynamic_shape(), DType::I32));
        Ok(unsorted_segment_sum(weights, not_negative(values), count))
    })
}

pub(crate) fn not_negative(values: Tensor) -> Tensor {
    require(values.clone(), greater_equal(values, 0), "a value to count is negative")
}
