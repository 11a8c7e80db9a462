//! Shapes, and the ops that move elements about.

use super::super::call::Call;
use super::super::value::Value;
use super::entry::table;
use crate::engine::autodiff::transposed;
use crate::engine::error::{ensure, error};
use crate::engine::ops::dims::{checked_size, product};
use crate::engine::ops::elementwise::conjugate;
use crate::engine::ops::pad::pad_by;
use crate::engine::ops::slice::{replaced, sliced};
use crate::engine::ops::slicing::Slicing;
use crate::engine::tensor::{like, resolve_axis};
use crate::*;

table! {
    OPS;
    Shape | ShapeN -> output: |c| {
        let dtype = c.attr_or("out_type", DType::I32)?;
        let shape = |value| match value {
            Value::List(list) if list.dtype.is_none() => [list.len()].into(),
            other => other.tensor().dynamic_shape(),
        };
        c.take_values(0).into_iter().map(shape).map(|own| own.to_vector(dtype)).collect::<Vec<_>>()
    };
    Size -> output: |c| {
        product(&*c.input(0).dynamic_shape()).to_tensor(c.attr_or("out_type", DType::I32)?)
    };
    Rank -> output: |c| constant(c.input(0).rank()? as i32);
    BroadcastArgs -> r0: |c| c.binary(broadcast_dynamic_shape);
    BroadcastGradientArgs -> (r0, r1): |c| broadcast_axes(c)?;
    ConcatOffset -> offset: |c| concat_offsets(c)?;
    InvertPermutation -> y: |c| c.unary(math::invert_permutation);

    Fill -> output: |c| fill(c.sizes(0)?, c.input(1));
    Empty -> output: |c| zeros(c.sizes(0)?, c.attr("dtype")?);
    ZerosLike -> y: |c| c.value(0).zeros_like()?;
    OnesLike -> y: |c| c.unary(ones_like);
    Range -> output: |c| stop_gradient(range(c.input(0), c.input(1), c.input(2)));
    LinSpace -> output: |c| {
        stop_gradient(linspace(c.input(0), c.input(1), checked_size(c.int(2)? as i64)?))
    };

    Reshape -> output: |c| reshaped(c.input(0), c.sizes(1)?);
    ExpandDims -> output: |c| expand_dims(c.input(0), c.int(1)?);
    Squeeze -> output: |c| match c.attr_or::<Vec<i64>>("squeeze_dims", [])? {
        axes if axes.is_empty() => squeeze(c.input(0), ..),
        axes => squeeze(c.input(0), axes),
    };
    Transpose -> y: |c| transpose(c.input(0), c.ints(1)?);
    ConjugateTranspose -> y: |c| conjugate(transpose(c.input(0), c.ints(1)?));
    BroadcastTo -> output: |c| broadcast_to(c.input(0), c.sizes(1)?);
    Tile -> output: |c| tile(c.input(0), c.sizes(1)?);
    ReverseV2 -> output: |c| reverse(c.input(0), c.ints(1)?);

    ReverseSequence -> output: |c| {
        reverse_sequence(
            c.input(0),
            c.input(1),
            c.attr("seq_dim")?,
            c.attr_or("batch_dim", 0isize)?,
        )
    };
    Roll -> output: |c| {
        let (shifts, axes) = (c.sizes(1)?, c.ints(2)?);
        ensure!(shifts.len() == axes.len(), Shape, "there is not a shift for each axis");
        shifts
            .iter()
            .zip(axes)
            .fold(c.input(0), |x, (shift, axis)| roll(x, shift.clone(), axis as isize))
    };

    Concat -> output: |c| concat(c.inputs_from(1), c.int(0)?);
    ConcatV2 -> output: |c| {
        let mut parts = c.inputs_from(0);
        parts.pop();
        concat(&parts, c.int(parts.len())?)
    };
    ParallelConcat -> output: |c| concat(c.inputs_from(0), 0);
    Pack -> output: |c| stack(c.inputs_from(0), c.attr_or("axis", 0isize)?);
    Unpack -> output: |c| unstack(c.input(0), c.attr("num")?, c.attr_or("axis", 0isize)?);
    Split -> output: |c| split(c.input(1), c.attr("num_split")?, c.int(0)?);
    SplitV -> output: |c| split_sizes(c.input(0), c.sizes(1)?, c.int(2)?);

    Slice -> output: |c| slice(c.input(0), c.sizes(1)?, c.sizes(2)?);
    StridedSlice -> output: |c| {
        let (slicing, bounds) = slicing(c)?;
        sliced(c.input(0), slicing, bounds)
    };
    TensorStridedSliceUpdate -> output: |c| {
        let (slicing, bounds) = slicing(c)?;
        replaced(c.input(0), c.input(4), slicing, bounds)
    };
    StridedSliceGrad -> output: |c| {
        let ((slicing, bounds), dy) = (slicing(c)?, c.input(4));
        replaced(zeros(c.sizes(0)?, dy.dtype()), dy, slicing, bounds)
    };

    Pad -> output: |c| pad_by(c.input(0), &c.pairs(1)?, zeros([], c.input(0).dtype()))?;
    PadV2 -> output: |c| pad_by(c.input(0), &c.pairs(1)?, stop_gradient(c.input(2)))?;
    MirrorPad -> output: |c| mirrored(c, &c.input(0))?;
    MirrorPadGrad -> output: |c| {
        let (dy, paddings) = (c.input(0), c.pairs(1)?);
        let inner = |(size, [before, after]): (&Dim, [Dim; 2])| size.clone() - before - after;
        transposed(dy.dynamic_shape().iter().zip(paddings).map(inner).collect(), &dy, |x| {
            mirrored(c, x)
        })?
    };

    SpaceToBatchND -> output: |c| space_to_batch(c.input(0), &c.naturals(1)?, &c.pairs(2)?);
    BatchToSpaceND -> output: |c| batch_to_space(c.input(0), &c.naturals(1)?, &c.pairs(2)?);
    SpaceToBatch -> output: |c| {
        space_to_batch(c.input(0), &[c.attr("block_size")?; 2], &c.pairs(1)?)
    };
    BatchToSpace -> output: |c| {
        batch_to_space(c.input(0), &[c.attr("block_size")?; 2], &c.pairs(1)?)
    };
    SpaceToDepth -> output: |c| blocks(c, nn::space_to_depth)?;
    DepthToSpace -> output: |c| blocks(c, nn::depth_to_space)?;
}

/// Unlike ours, TensorFlow's op works out a size of -1 beside sizes of 0, by leaving those out.
fn reshaped(x: Tensor, mut shape: DynamicShape) -> Tensor {
    let total = product(&*shape);
    if shape.len() < 2 || total.known().is_some_and(|total| total != 0) {
        return reshape(x, shape);
    }
    let without_zeros = |sizes: &[Dim]| {
        product(&sizes.iter().map(|size| size.clone().at_least(1)).collect::<Vec<_>>())
    };
    let open = without_zeros(&x.dynamic_shape()).over(without_zeros(&shape));
    for size in shape.iter_mut().filter(|size| matches!(size.known(), Some(-1) | None)) {
        if size.known().and(total.known()).is_some() {
            *size = open;
            break;
        }
        let [own, open, total] = [&*size, &open, &total].map(|dim| dim.to_tensor(DType::I64));
        *size = select(logical_and(equal(&own, -1), equal(total, 0)), open, own).into();
    }
    reshape(x, shape)
}

/// The slice that inputs 1 to 3 and the masks describe, with the inputs that it needs.
pub(super) fn slicing(c: &Call) -> Result<(Slicing, Vec<Tensor>)> {
    let mask = |name| c.attr_or::<i64>(name, 0);
    let masks = [
        mask("ellipsis_mask")?,
        mask("new_axis_mask")?,
        mask("shrink_axis_mask")?,
        mask("begin_mask")?,
        mask("end_mask")?,
    ];
    let item =
        |(place, step): (u32, i64)| match masks.map(|mask| mask.unbounded_shr(place) & 1 == 1) {
            [true, ..] => SliceItem::ELLIPSIS,
            [_, true, ..] => NewAxis.into(),
            [_, _, true, ..] if step != 0 => 0.into(),
            [.., is_open, is_endless] => {
                SliceItem::span((!is_open).then_some(0), (!is_endless).then_some(0), step)
            }
        };
    Slicing::at(&(0..).zip(c.ints(3)?).map(item).collect::<Vec<_>>(), c.input(1), c.input(2))
}

fn mirrored(c: &Call, x: &Tensor) -> Result<Tensor> {
    let mode = match &*c.attr::<String>("mode")? {
        "REFLECT" => PadMode::Reflect,
        "SYMMETRIC" => PadMode::Symmetric,
        other => return Err(c.refuse("mode", other)),
    };
    c.pairs(1)?;
    Ok(pad_with(x, c.naturals(1)?.as_chunks().0, mode))
}

fn blocks(c: &Call, op: fn(Tensor, usize) -> Tensor) -> Result<Tensor> {
    let layout = super::nn::Layout::of(c)?;
    Ok(layout.restore(op(layout.input(c, 0), c.attr("block_size")?)))
}

/// For each of two shapes, the axes of their broadcast that its gradient is summed over.
fn broadcast_axes(c: &Call) -> Result<[Tensor; 2]> {
    let shapes = [c.ints(0)?, c.ints(1)?];
    let rank = Shape::from(&shapes[0]).broadcast(&Shape::from(&shapes[1]))?.rank();
    Ok(shapes.each_ref().map(|own| {
        let is_summed = |axis: &usize| {
            shapes[0] != shapes[1]
                && (axis + own.len()).checked_sub(rank).is_none_or(|axis| own[axis] == 1)
        };
        like((0..rank).filter(is_summed).collect::<Vec<_>>(), c.input(0).dtype())
    }))
}

/// Where each part of a concatenation starts.
fn concat_offsets(c: &Call) -> Result<Vec<Tensor>> {
    let shapes = c.inputs_from(1);
    let first = shapes.first().ok_or_else(|| error!(Damaged, "there are no shapes"))?;
    let rank = first.shape()?.len().ok_or_else(|| error!(Unsupported, "a rank is not known"))?;
    ensure!(rank <= crate::engine::tensor::MAX_AXES, TooLarge, "a shape has {rank} axes");
    let axis = resolve_axis(c.int(0)?, rank)?;
    let along =
        like((0..rank).map(|own| i32::from(own == axis)).collect::<Vec<_>>(), first.dtype());
    let mut end = zeros_like(first);
    Ok(shapes
        .iter()
        .map(|shape| {
            let next = &end + shape * &along;
            std::mem::replace(&mut end, next)
        })
        .collect())
}
