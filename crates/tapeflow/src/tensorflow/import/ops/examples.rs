//! Parsing `Example`s and `SequenceExample`s. TensorFlow's older ops are lowered to its newest two.

mod columns;

use columns::{Layout, Request, parse};

use super::super::call::Call;
use super::entry::table;
use crate::engine::op::Routine;
use crate::engine::ops::strings::shape_of_strings;
use crate::{DType, Result, Shape, Tensor, constant, stack, zeros};

table! {
    OPS;
    ParseExampleV2 -> (
        sparse_indices[num_sparse], sparse_values[num_sparse], sparse_shapes[num_sparse],
        dense_values[Tdense], ragged_values[ragged_value_types], ragged_row_splits,
    ): |c| {
        let [records, _, sparse, dense, ragged] = c.inputs();
        examples(c, records, [sparse, dense, ragged], c.inputs_from(5))?
    };
    ParseExample -> (
        sparse_indices[Nsparse], sparse_values[Nsparse], sparse_shapes[Nsparse], dense_values,
    ): |c| {
        let counts = [c.attr_or("Nsparse", 0usize)?, c.attr_or("Ndense", 0usize)?];
        let [sparse, dense, defaults] = c.lists(2, [counts[0], counts[1], counts[1]])?;
        examples(c, c.input(0), [sparse, dense, Vec::new()].map(stacked), defaults)?
    };
    ParseSingleExample -> (
        sparse_indices[num_sparse], sparse_values[num_sparse], sparse_shapes[num_sparse],
        dense_values,
    ): |c| examples(c, c.input(0), keys_in_attrs(c, "")?, c.inputs_from(1))?;

    ParseSequenceExampleV2 -> (
        context_sparse_indices[Ncontext_sparse], context_sparse_values[Ncontext_sparse],
        context_sparse_shapes[Ncontext_sparse], context_dense_values[Tcontext_dense],
        context_ragged_values[context_ragged_value_types],
        context_ragged_row_splits[context_ragged_value_types],
        feature_list_sparse_indices[Nfeature_list_sparse],
        feature_list_sparse_values[Nfeature_list_sparse],
        feature_list_sparse_shapes[Nfeature_list_sparse],
        feature_list_dense_values[Nfeature_list_dense],
        feature_list_dense_lengths[Nfeature_list_dense],
        feature_list_ragged_values[feature_list_ragged_value_types],
        feature_list_ragged_outer_splits[feature_list_ragged_value_types],
        feature_list_ragged_inner_splits,
    ): |c| {
        let [records, _, keys @ .., may_lack] = c.inputs::<9>();
        sequences(c, records, keys.into(), may_lack, c.inputs_from(9))?
    };
    ParseSequenceExample -> (
        context_sparse_indices[Ncontext_sparse], context_sparse_values[Ncontext_sparse],
        context_sparse_shapes[Ncontext_sparse], context_dense_values[Ncontext_dense],
        feature_list_sparse_indices[Nfeature_list_sparse],
        feature_list_sparse_values[Nfeature_list_sparse],
        feature_list_sparse_shapes[Nfeature_list_sparse],
        feature_list_dense_values[Nfeature_list_dense], feature_list_dense_lengths,
    ): |c| {
        let keys = [keys_in_attrs(c, "context_")?, keys_in_attrs(c, "feature_list_")?].concat();
        let may_lack = among(&keys[4], &names(c, "feature_list_dense_missing_assumed_empty")?)?;
        sequences(c, c.input(0), keys, may_lack, c.inputs_from(2))?
    };
    ParseSingleSequenceExample -> (
        context_sparse_indices[Ncontext_sparse], context_sparse_values[Ncontext_sparse],
        context_sparse_shapes[Ncontext_sparse], context_dense_values[Ncontext_dense],
        feature_list_sparse_indices[Nfeature_list_sparse],
        feature_list_sparse_values[Nfeature_list_sparse],
        feature_list_sparse_shapes[Nfeature_list_sparse], feature_list_dense_values,
    ): |c| {
        let count = |name: &str| c.attr_or(&format!("N{name}"), 0usize);
        let (context, lists) = (count("context_dense")?, count("feature_list_dense")?);
        let counts = [count("context_sparse")?, context, 0, count("feature_list_sparse")?, lists, 0, context];
        let [keys @ .., defaults] = c.lists(2, counts)?;
        let keys = keys.map(stacked);
        let may_lack = among(&keys[4], &c.input(1))?;
        sequences(c, c.input(0), keys.into(), may_lack, defaults)?
    };
}

fn stacked(keys: Vec<Tensor>) -> Tensor {
    if keys.is_empty() { zeros([0], DType::String) } else { stack(keys, 0) }
}

fn names(c: &Call, attr: &str) -> Result<Tensor> {
    let names: Vec<Box<[u8]>> = c.attr_or(attr, [])?;
    Tensor::from_slice(&names, [names.len()])
}

/// The keys of the sparse, the dense and the ragged features.
fn keys_in_attrs(c: &Call, prefix: &str) -> Result<[Tensor; 3]> {
    let keys = |kind| names(c, &format!("{prefix}{kind}_keys"));
    Ok([keys("sparse")?, keys("dense")?, keys("ragged")?])
}

/// Whether each of `keys` is one of `others`.
fn among(keys: &Tensor, others: &Tensor) -> Result<Tensor> {
    shape_of_strings(others)?.of_rank::<1>("a vector of keys")?;
    Ok(crate::reduce_any(crate::equal(crate::expand_dims(keys, 1), others), 1))
}

/// The attributes whose names have `prefix`, and that for the dtypes of the dense features.
fn layout(c: &Call, prefix: &str, dense: &str) -> Result<Layout> {
    let dtypes = |name: &str| c.attr_or::<Vec<DType>>(&format!("{prefix}{name}_types"), []);
    Layout::new(
        dtypes("sparse")?,
        (c.attr_or(dense, [])?, c.attr_or::<Vec<Shape>>(&format!("{prefix}dense_shapes"), [])?),
        (dtypes("ragged_value")?, dtypes("ragged_split")?),
    )
}

fn routine(op: &'static str, request: Request) -> Routine {
    let own = request.clone();
    Routine::new(op, move |x| own.specs(x), move |x| parse(&request, x))
}

fn examples(
    c: &Call,
    records: Tensor,
    keys: [Tensor; 3],
    defaults: Vec<Tensor>,
) -> Result<Vec<Tensor>> {
    let features = layout(c, "", "Tdense")?;
    let routine = routine("ParseExampleV2", Request { features: features.clone(), lists: None });
    let routine =
        features.describe(routine, "", "Tdense").attr("num_sparse", features.sparse_count());
    let leading = [records, zeros([0], DType::String)].into_iter().chain(keys);
    routine.apply_many(leading.chain(defaults).collect::<Vec<_>>())
}

fn sequences(
    c: &Call,
    records: Tensor,
    keys: Vec<Tensor>,
    may_lack: Tensor,
    defaults: Vec<Tensor>,
) -> Result<Vec<Tensor>> {
    const NAMES: [[&str; 2]; 2] =
        [["context_", "Tcontext_dense"], ["feature_list_", "feature_list_dense_types"]];
    let (features, lists) =
        (layout(c, NAMES[0][0], NAMES[0][1])?, layout(c, NAMES[1][0], NAMES[1][1])?);
    let request = Request { features: features.clone(), lists: Some(lists.clone()) };
    let routine =
        features.describe(routine("ParseSequenceExampleV2", request), NAMES[0][0], NAMES[0][1]);
    let routine = lists
        .describe(routine, NAMES[1][0], NAMES[1][1])
        .attr("Ncontext_sparse", features.sparse_count())
        .attr("Nfeature_list_sparse", lists.sparse_count())
        .attr("Nfeature_list_dense", lists.dense_count());
    let no_names = if records.rank()? == 0 { constant("") } else { zeros([0], DType::String) };
    let leading = [records, no_names].into_iter().chain(keys).chain([may_lack]);
    routine.apply_many(leading.chain(defaults).collect::<Vec<_>>())
}
