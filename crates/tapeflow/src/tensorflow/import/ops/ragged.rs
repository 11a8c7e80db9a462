//! Ragged tensors, which TensorFlow's ops pass as their row splits and their values.

use super::super::call::Call;
use super::super::list::List;
use super::super::value::Value;
use super::entry::table;
use crate::engine::error::{ensure, error};
use crate::engine::ops::create::iota;
use crate::engine::ops::dims::product;
use crate::engine::ops::pad::pad_by;
use crate::engine::ops::ragged::*;
use crate::engine::ops::require::require;
use crate::math::{ceil, floordiv};
use crate::*;

table! {
    OPS;
    RaggedTensorToTensor -> result: |c| to_dense(c)?;
    RaggedTensorToSparse -> (sparse_indices, sparse_values, sparse_dense_shape): |c| to_sparse(c)?;
    RaggedGather -> (output_nested_splits[OUTPUT_RAGGED_RANK], output_dense_values): |c| gathered(c)?;
    RaggedRange -> (rt_nested_splits, rt_dense_values): |c| ranges(c)?;

    // A map over a ragged tensor has its rows as a list, each an optional of its parts.
    RaggedTensorToVariant -> encoded_ragged: |c| match c.attr("batched_input")? {
        true => nested(c, "RAGGED_RANK").and_then(|(levels, values)| as_rows(&levels, values))?,
        false => Value::Optional(c.take_values(0)),
    };
    RaggedTensorFromVariant -> (output_nested_splits[output_ragged_rank], output_dense_values): |c| {
        from_rows(c)?
    };
}

fn to_dense(c: &Call) -> Result<Tensor> {
    let kind = |name: Box<[u8]>| {
        let known = Partition::ALL.into_iter().find(|kind| kind.name().as_bytes() == &*name);
        known.ok_or_else(|| c.refuse("row_partition_types", name.escape_ascii().to_string()))
    };
    let kinds = c
        .attr::<Vec<Box<[u8]>>>("row_partition_types")?
        .into_iter()
        .map(kind)
        .collect::<Result<Vec<_>>>()?;
    let [partitions] = c.lists(3, [kinds.len()])?;
    let outer = 1 + kinds.iter().filter(|&&kind| kind != Partition::FirstDimSize).count();
    let (mut values, padding) = (c.input(1), c.input(2));
    let rank = outer + rank_with_rows(&values)? - 1;
    // A scalar stands for a shape of which not even the rank is given.
    let sizes = if c.input(0).rank()? == 0 { vec![-1; rank].into() } else { c.sizes(0)? };
    ensure!(sizes.len() == rank, Shape, "the shape does not have {rank} axes");
    for (axis, size) in (1..).zip(&sizes[outer..]).filter(|(_, size)| size.known() != Some(-1)) {
        let own = values.dim(axis as isize);
        let size = Dim::from(select(less(size.clone(), 0), own.clone(), size.clone()));
        let mut paddings = vec![[Dim::from(0), Dim::from(0)]; values.rank()?];
        paddings[axis][1] = (size.clone() - own).at_least(0);
        if padding.rank()? == 0 {
            values = pad_by(values, &paddings, padding.clone())?;
        }
        values = gather(values, iota(&size), axis as isize);
    }
    padded(values, padding, sizes[..outer].into(), kinds.into_iter().zip(partitions).collect())
}

/// The rank of `values`, which must have rows.
fn rank_with_rows(values: &Tensor) -> Result<usize> {
    ensure!(values.rank()? > 0, Shape, "the values of a ragged tensor are not a scalar");
    values.rank()
}

/// The checked row splits among the first inputs, outermost first, and the values after them.
fn nested(c: &Call, attr: &str) -> Result<(Vec<Tensor>, Tensor)> {
    let [mut levels, mut values] = c.lists(0, [c.attr(attr)?, 1])?;
    ensure!(!levels.is_empty(), Damaged, "a ragged tensor has no row splits");
    let values = values.remove(0);
    let mut len = rank_with_rows(&values).map(|_| values.dim(0))?;
    for splits in levels.iter_mut().rev() {
        *splits = checked_splits(splits.clone(), len)?;
        len = splits.dim(0) - 1;
    }
    Ok((levels, values))
}

fn to_sparse(c: &Call) -> Result<[Tensor; 3]> {
    let (levels, values) = nested(c, "RAGGED_RANK")?;
    let mut shape = vec![levels[0].dim(0) - 1];
    let mut indices = expand_dims(iota(&shape[0]), 1);
    let mut descend = |splits: &Tensor, width: Dim| {
        let [rows, columns] = rows_and_columns(splits);
        indices = concat([gather(&indices, rows, 0), expand_dims(columns, 1)], 1);
        shape.push(width);
    };
    for splits in &levels {
        descend(splits, maximum(reduce_max(lengths_of(splits), ..), 0).into());
    }
    let inner = values.dynamic_shape();
    for axis in 1..inner.len() {
        descend(&even_splits(product(&inner[..axis]), &inner[axis]), inner[axis].clone());
    }
    Ok([indices, reshape(values, [-1]), DynamicShape::from(&shape[..]).to_vector(DType::I64)])
}

fn even_splits(rows: Dim, width: &Dim) -> Tensor {
    iota(&(rows + 1)) * width.to_tensor(DType::I64)
}

fn gathered(c: &Call) -> Result<Vec<Tensor>> {
    let (levels, values) = nested(c, "PARAMS_RAGGED_RANK")?;
    let indices = c.input(levels.len() + 1);
    let (shape, mut rows) = (indices.dynamic_shape(), cast(reshape(&indices, [-1]), DType::I64));
    let outer = (1..shape.len()).map(|axis| even_splits(product(&shape[..axis]), &shape[axis]));
    let mut outputs: Vec<_> = outer.collect();
    for splits in levels {
        let chosen = splits_of(gather(lengths_of(&splits), &rows, 0));
        let [owners, columns] = rows_and_columns(&chosen);
        rows = gather(gather(splits, rows, 0), owners, 0) + columns;
        outputs.push(chosen);
    }
    // A scalar index picks one row, which then needs no splits of its own.
    let splits = outputs.into_iter().skip(usize::from(shape.is_empty()));
    let splits = splits.map(|splits| cast(splits, c.input(0).dtype()));
    Ok(splits.chain([gather(values, rows, 0)]).collect())
}

fn ranges(c: &Call) -> Result<[Tensor; 2]> {
    let all = c.inputs::<3>().map(stop_gradient);
    let shape = reshape(&all[0] + &all[1] + &all[2], [-1]).dynamic_shape();
    // The distance between two integers may not fit their dtype.
    let dtype = all[0].dtype();
    let wide = if dtype.is_integer() { DType::I64 } else { dtype };
    let [starts, limits, steps] = all.map(|x| broadcast_to(cast(x, wide), shape.clone()));
    let steps = require(steps.clone(), not_equal(steps, 0), "the step of a range is 0");
    let lengths = match steps.dtype().is_integer() {
        true => -floordiv(&starts - limits, &steps),
        false => ceil((limits - &starts) / &steps),
    };
    let splits = splits_of(maximum(cast(lengths, DType::I64), 0));
    let [rows, columns] = rows_and_columns(&splits);
    let values = gather(starts, &rows, 0) + cast(columns, steps.dtype()) * gather(steps, rows, 0);
    Ok([cast(splits, c.attr_or("Tsplits", DType::I64)?), cast(values, dtype)])
}

fn as_rows(levels: &[Tensor], values: Tensor) -> Result<Value> {
    let unknown = || error!(Unsupported, "a traced function cannot map over a ragged tensor");
    let count = levels[0].has_value().then(|| levels[0].dims()).ok_or_else(unknown)??[0] - 1;
    let levels = levels.iter().map(Tensor::as_slice::<i64>).collect::<Result<Vec<_>>>()?;
    let row = |row: usize| {
        let (mut start, mut end, mut parts) = (levels[0][row], levels[0][row + 1], Vec::new());
        for splits in &levels[1..] {
            let own = &splits[start as usize..=end as usize];
            (start, end) = (own[0], own[own.len() - 1]);
            parts.push((constant(own) - start).into());
        }
        parts.push(values.slice(s![start..end]).into());
        Value::Optional(parts)
    };
    Ok(List::of_values((0..count).map(row).collect()).into())
}

/// The parts of one ragged tensor, or of the one whose rows are in a list.
fn from_rows(c: &Call) -> Result<Vec<Tensor>> {
    let (rank, dtype) = (c.attr::<usize>("output_ragged_rank")?, c.attr_or("Tsplits", DType::I64)?);
    ensure!(rank <= 64, Damaged, "a ragged tensor has {rank} ragged axes");
    let parts = |value: &Value, count: usize| match value {
        Value::Optional(parts) if parts.len() == count => {
            let (splits, values) = parts.split_at(count - 1);
            let splits = splits.iter().map(|own| cast(own.tensor(), dtype));
            Ok(splits.chain([values[0].tensor()]).collect::<Vec<_>>())
        }
        other => Err(other.instead_of("a ragged tensor")),
    };
    let Value::List(list) = c.value(0) else { return parts(&c.value(0), rank + 1) };
    let rows =
        list.values().filter(|_| rank > 0).ok_or_else(|| c.value(0).instead_of("ragged rows"))?;
    let rows = rows.iter().map(|row| parts(row, rank)).collect::<Result<Vec<_>>>()?;
    let joined = |parts: Vec<Tensor>, dtype| {
        if parts.is_empty() { zeros([0], dtype) } else { concat(parts, 0) }
    };
    let outer =
        rows.iter().map(|row| reshape((row[0].dim(0) - i64::from(rank > 1)).to_tensor(dtype), [1]));
    let inner = (0..rank - 1).map(|level| rows.iter().map(|row| lengths_of(&row[level])).collect());
    let splits =
        [outer.collect()].into_iter().chain(inner).map(|lengths| splits_of(joined(lengths, dtype)));
    let values = joined(rows.iter().map(|row| row[rank - 1].clone()).collect(), c.attr("Tvalues")?);
    Ok(splits.chain([values]).collect())
}
