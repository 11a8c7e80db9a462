//! Sparse tensors: their conversions and their shapes.

mod tensor;

pub(super) use tensor::Sparse;

use super::super::call::Call;
use super::entry::table;
use crate::engine::error::ensure;
use crate::engine::ops::create::iota;
use crate::engine::ops::dims::product;
use crate::engine::ops::ragged::lengths_of;
use crate::engine::ops::require::require;
use crate::engine::tensor::resolve_axis;
use crate::math::{floordiv, floormod, invert_permutation, unsorted_segment_sum};
use crate::*;

table! {
    OPS;
    SparseToDense -> dense: |c| to_dense(c)?;
    SparseReorder -> (output_indices, output_values): |c| Sparse::of(c, 0)?.sorted()?.parts();
    SparseReshape -> (output_indices, output_shape): |c| reshaped(c)?;
    // TensorFlow gives this op no gradient, and a file must mean here what it means there.
    SparseConcat -> (output_indices, output_values, output_shape): |c| {
        joined(c)?.sorted()?.parts().map(stop_gradient)
    };
    SparseSlice -> (output_indices, output_values, output_shape): |c| {
        sliced(Sparse::of(c, 0)?, c.sizes(3)?, c.sizes(4)?)?.parts()
    };
    SparseSplit -> (output_indices[num_split], output_values[num_split], output_shape): |c| parts(c)?;

    SparseFillEmptyRows -> (output_indices, output_values, empty_row_indicator, reverse_index_map): |c| {
        without_empty_rows(Sparse::of(c, 0)?, c.input(3))?
    };
    RaggedFillEmptyRows ->
        (output_value_rowids, output_values, empty_row_indicator, reverse_index_map): |c| {
        let rows = Sparse::new(expand_dims(c.input(0), 1), c.input(1), c.sizes(2)?)?;
        let mut outputs = without_empty_rows(rows, c.input(3))?;
        outputs[0] = squeeze(&outputs[0], 1);
        outputs
    };
    SparseFillEmptyRowsGrad | RaggedFillEmptyRowsGrad -> (d_values, d_default_value): |c| {
        let [places, dy] = c.inputs();
        let of_fills = tensor_scatter_nd_update(&dy, expand_dims(&places, 1), zeros([places.dim(0)], dy.dtype()));
        [gather(dy, places, 0), reduce_sum(of_fills, ..)]
    };
}

/// The indices may be a scalar or a vector for a vector, and one value may stand for all.
fn to_dense(c: &Call) -> Result<Tensor> {
    let (indices, shape) = (c.input(0), c.sizes(1)?);
    let indices = if indices.rank()? < 2 { reshape(indices, [-1, 1]) } else { indices };
    let values = broadcast_to(c.input(2), [indices.dim(0)]);
    let mut sparse = Sparse::new(indices, values, shape)?;
    if c.attr_or("validate_indices", true)? {
        let rises = greater(lengths_of(&sparse.places()), 0);
        sparse.indices = require(
            sparse.indices,
            rises,
            "the indices of a sparse tensor are out of order, or repeated",
        );
    }
    Ok(sparse.dense(c.input(3)))
}

fn reshaped(c: &Call) -> Result<[Tensor; 2]> {
    let old = Sparse::new(c.input(0), zeros([c.input(0).dim(0)], DType::Bool), c.sizes(1)?)?;
    let (wanted, total) =
        (c.sizes(2)?.to_vector(DType::I64), product(&*old.shape).to_tensor(DType::I64));
    let (is_open, rank) = (equal(&wanted, -1), c.sizes(2)?.len());
    let others = reduce_prod(select(&is_open, 1, &wanted), ..);
    let shape = select(&is_open, floordiv(&total, maximum(&others, 1)), wanted);
    let fits = logical_and(equal(reduce_prod(&shape, ..), total), greater_equal(&shape, 0));
    let fits = logical_and(fits, less_equal(reduce_sum(cast(is_open, DType::I64), ..), 1));
    let shape =
        require(shape, fits, "a sparse tensor does not have as many elements as its new shape");

    let (mut rest, mut columns) = (expand_dims(old.places(), 1), Vec::new());
    for size in unstack(maximum(&shape, 1), rank, 0).into_iter().rev() {
        columns.insert(0, floormod(&rest, &size));
        rest = floordiv(rest, size);
    }
    columns.push(rest.slice(s![.., ..0]));
    Ok([concat(columns, 1), shape])
}

fn joined(c: &Call) -> Result<Sparse> {
    let count = c.input_count() / 3;
    let part =
        |place| Sparse::new(c.input(place), c.input(count + place), c.sizes(2 * count + place)?);
    let mut shape = part(0)?.shape;
    let axis = resolve_axis(c.attr::<i64>("concat_dim")?, shape.len())?;
    let is_axis = equal(iota(&shape.len().into()), axis);
    shape[axis] = 0.into();
    let (mut indices, mut values) = (Vec::new(), Vec::new());
    for place in 0..count {
        let part = part(place)?.of_rank(shape.len())?;
        let (own, so_far) = (part.shape.to_vector(DType::I64), shape.to_vector(DType::I64));
        let fits = logical_or(equal(own, &so_far), &is_axis);
        let moved = part.indices + select(&is_axis, so_far, 0);
        indices.push(require(moved, fits, "the sparse tensors differ along another axis"));
        values.push(part.values);
        shape[axis] = shape[axis].clone() + part.shape[axis].clone();
    }
    Ok(Sparse { indices: concat(indices, 0), values: concat(values, 0), shape })
}

/// A slice that reaches past the end is cut short.
fn sliced(x: Sparse, start: DynamicShape, size: DynamicShape) -> Result<Sparse> {
    let x = x.of_rank(start.len())?.of_rank(size.len())?;
    let [start, size, whole] = [&start, &size, &x.shape].map(|own| own.to_vector(DType::I64));
    let start = require(
        start.clone(),
        greater_equal(minimum(start, &size), 0),
        "a start or a size is negative",
    );
    let (indices, shape) = (x.indices - &start, maximum(minimum(size, whole - start), 0));
    let is_kept = reduce_all(logical_and(greater_equal(&indices, 0), less(&indices, &shape)), 1);
    Ok(Sparse { indices, values: x.values, shape: shape.into() }.masked(&is_kept))
}

/// Where the parts cannot be equal, the first ones are longer.
fn parts(c: &Call) -> Result<Vec<Tensor>> {
    let (x, count) = (Sparse::of(c, 1)?, c.attr::<usize>("num_split")?);
    ensure!((1..1 << 16).contains(&count), InvalidArgument, "cannot split into {count} parts");
    let axis = resolve_axis(c.int(0)?, x.shape.len())?;
    let len = x.shape[axis].to_tensor(DType::I64);
    let len = require(len.clone(), greater_equal(len, count), "there are more parts than rows");
    let start = |part: usize| floordiv(&len, count) * part + minimum(floormod(&len, count), part);
    let mut outputs = [Vec::new(), Vec::new(), Vec::new()];
    for part in 0..count {
        let (mut first, mut size) = (DynamicShape::from(vec![0; x.shape.len()]), x.shape.clone());
        (first[axis], size[axis]) = (start(part).into(), (start(part + 1) - start(part)).into());
        outputs
            .iter_mut()
            .zip(sliced(x.clone(), first, size)?.parts())
            .for_each(|(all, own)| all.push(own));
    }
    Ok(outputs.concat())
}

/// Gives each empty row one entry, of `default`. Also gives which rows those are, and where each
/// old entry now is. The entries come by rows, and within one as they did.
fn without_empty_rows(x: Sparse, default: Tensor) -> Result<[Tensor; 4]> {
    ensure!(!x.shape.is_empty(), Shape, "a scalar has no rows");
    let (rows, count) = (x.along(0), x.values.dim(0));
    let is_empty = equal(unsorted_segment_sum(ones_like(&rows), &rows, x.shape[0].clone()), 0);
    let fills = pad(where_(&is_empty), [[0, 0], [0, x.shape.len() - 1]]);
    let values = concat([x.values, fill([fills.dim(0)], default)], 0);
    let indices = concat([x.indices, fills], 0);
    let order = cast(argsort(indices.slice(s![.., 0]), 0, Direction::Ascending), DType::I64);
    let places = slice(invert_permutation(&order), [0], [count]);
    Ok([gather(indices, &order, 0), gather(values, order, 0), is_empty, places])
}
