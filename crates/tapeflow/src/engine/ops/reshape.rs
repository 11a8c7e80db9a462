//! Ops that rearrange axes.

use smallvec::SmallVec;
use tapeflow_kernels::strided::{self, View};

use super::dims::{Sizes, apply_shaped, checked_size};
use super::specs;
use crate::engine::error::{bail, ensure};
use crate::engine::graph::Raw;
use crate::engine::op::{
    Backward, Batch, Cut, Gradients, Keep, Op, Primitive, Several, Upstream, apply_built_in,
    compose,
};
use crate::engine::tensor::resolve_axis;
use crate::{Integers, IntoAxes, IntoDynamicShape, IntoTensor, Result, Shape, Tensor, TensorSpec};

/// The same elements under another shape, without a copy. One size may be -1, and is then worked
/// out.
#[track_caller]
pub fn reshape(x: impl IntoTensor, shape: impl IntoDynamicShape) -> Tensor {
    apply_shaped(Reshape, x.into_tensor(), shape.into())
}

/// Inserts an axis of size 1, which is axis number `axis` of the result.
#[track_caller]
pub fn expand_dims(x: impl IntoTensor, axis: isize) -> Tensor {
    compose("ExpandDims", [x.into_tensor()], |[x]| {
        let mut shape = x.dynamic_shape();
        shape.insert(resolve_axis(axis, shape.len() + 1)?, 1.into());
        Ok(reshape(x, shape))
    })
}

/// Removes `axes`, which must have size 1. `..` removes every axis of size 1.
#[track_caller]
pub fn squeeze(x: impl IntoTensor, axes: impl IntoAxes) -> Tensor {
    let axes = axes.into();
    compose("Squeeze", [x.into_tensor()], |[x]| {
        let (chosen, mut kept) = (axes.resolve(x.rank()?)?, Vec::new());
        for (axis, dim) in x.dynamic_shape().iter().enumerate() {
            match (chosen.contains(axis), dim.known()) {
                (true, Some(1)) => {}
                (true, None) => ensure!(
                    !axes.is_all(),
                    Shape,
                    "the size of axis {axis} is unknown; name the axes"
                ),
                (true, Some(size)) if !axes.is_all() => {
                    bail!(Shape, "axis {axis} has size {size}, not 1")
                }
                _ => kept.push(dim.clone()),
            }
        }
        Ok(reshape(x, &kept[..]))
    })
}

/// Reorders the axes: axis `i` of the result is axis `perm[i]` of `x`.
#[track_caller]
pub fn transpose(x: impl IntoTensor, perm: impl Integers) -> Tensor {
    compose("Transpose", [x.into_tensor()], |[x]| {
        let rank = x.rank()?;
        let order = perm.integers().map(|axis| resolve_axis(axis, rank)).collect::<Result<_>>()?;
        Ok(apply_built_in(Transpose(order), x))
    })
}

/// Swaps the last two axes.
#[track_caller]
pub fn matrix_transpose(x: impl IntoTensor) -> Tensor {
    compose("Transpose", [x.into_tensor()], |[x]| {
        let mut order: Vec<usize> = (0..x.rank()?).collect();
        order.swap(resolve_axis(-2, x.rank()?)?, x.rank()? - 1);
        Ok(transpose(x, order))
    })
}

/// Swaps the first two axes.
pub(crate) fn swap_leading_axes(x: Tensor) -> Tensor {
    let order = [1, 0].into_iter().chain(2..x.spec_unchecked().shape.rank());
    apply_built_in(Transpose(order.collect()), x)
}

/// What `view` shows of `x`, as a tensor of `spec`. A contiguous view is not copied.
pub(crate) fn read_view(x: &Tensor, view: &View, spec: &TensorSpec) -> Result<Tensor> {
    match view.contiguous_start() {
        _ if spec.shape.len() == Some(0) => Tensor::uninit(spec),
        Some(start) => x.view(start, spec),
        None => Tensor::build(spec, |out| {
            strided::read(x.bytes()?, view, spec.dtype.width(), out);
            Ok(())
        }),
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Reshape(Sizes);

impl Op for Reshape {
    fn name(&self) -> &'static str {
        "Reshape"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let ([x], sizes) = (specs(inputs)?, self.0.values(inputs)?);
        let open = sizes.iter().position(|&size| size == Some(-1));
        let size = |(axis, size): (usize, &Option<i64>)| match Some(axis) == open {
            true => Ok(Some(1)),
            false => size.map(checked_size).transpose(),
        };
        let mut shape: Shape = sizes.iter().enumerate().map(size).collect::<Result<_>>()?;
        let lens = x.shape.len().zip(shape.len());
        if let Some((len, rest)) = lens {
            let fits =
                if open.is_some() { rest != 0 && len.is_multiple_of(rest) } else { len == rest };
            let asked = || sizes.iter().flatten().collect::<Vec<_>>();
            ensure!(fits, Shape, "{len} elements do not make shape {:?}", asked());
        }
        if let Some(axis) = open {
            shape = shape.with_size(axis, lens.map(|(len, rest)| len / rest));
        }
        Ok(TensorSpec::of(x.dtype, shape).into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(inputs[0].view(0, &outputs[0])?.into())
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        Ok(Some(reshape(dy.first(), op.input_shape(0))).into())
    }
}

impl Primitive for Reshape {
    fn runs_on_host(&self) -> bool {
        true
    }

    fn cuts(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        let (from, to) = (inputs[0].dims()?, outputs[0].shape.dims()?);
        // An input axis and an output axis cut alike if the axes before each hold equally many
        // elements.
        let outside = |dims: &[usize], axis: usize| dims[..axis].iter().product::<usize>();
        let along = |axis: usize| {
            let twin = (0..to.len()).rfind(|&twin| outside(to, twin) == outside(from, axis))?;
            Some(Cut::new(inputs, [Some(axis)], Some(twin)))
        };
        Ok((0..from.len()).filter_map(along).collect())
    }

    fn may_be_identity(&self) -> bool {
        true
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        Ok(reshape(op.stacked(0), op.extent.shape_for(&self.0.argument(&op.shared(1)?))).into())
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        Raw::of("Reshape", [inputs[0].clone(), self.0.vector(inputs)]).gives(outputs)
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Transpose(SmallVec<[usize; 6]>);

impl Transpose {
    pub(crate) fn of_matrix() -> Self {
        Self([1, 0].into_iter().collect())
    }

    pub(crate) fn is_identity(&self) -> bool {
        self.0.is_sorted()
    }

    pub(crate) fn undoes(&self, earlier: &Self) -> bool {
        self.0.iter().enumerate().all(|(to, &from)| earlier.0.get(from) == Some(&to))
    }

    pub(crate) fn view(&self, dims: &[usize]) -> View {
        let strides = strided::strides(dims);
        View::new(0, self.0.iter().map(|&axis| (dims[axis], strides[axis])))
    }
}

impl Op for Transpose {
    fn name(&self) -> &'static str {
        "Transpose"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let ([x], order) = (specs(inputs)?, &self.0);
        let rank = x.shape.rank();
        let is_permutation = order.len() == rank && (0..rank).all(|axis| order.contains(&axis));
        ensure!(is_permutation, Shape, "{order:?} is not an order of {rank} axes");
        Ok(TensorSpec::of(x.dtype, order.iter().map(|&axis| x.shape.size(axis)).collect()).into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(read_view(&inputs[0], &self.view(inputs[0].dims()?), &outputs[0])?.into())
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, _: &Backward, dy: Upstream) -> Result<Gradients> {
        let mut inverse = self.0.clone();
        self.0.iter().enumerate().for_each(|(to, &from)| inverse[from] = to);
        Ok(Some(apply_built_in(Self(inverse), dy.first())).into())
    }
}

impl Primitive for Transpose {
    fn cuts(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Vec<Cut>> {
        let along = |(to, &from)| Cut::new(inputs, [Some(from)], Some(to));
        Ok(self.0.iter().enumerate().map(along).collect())
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        let order = [0].into_iter().chain(self.0.iter().map(|axis| axis + 1));
        Ok(apply_built_in(Self(order.collect()), op.stacked(0)).into())
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let order: Vec<_> = self.0.iter().map(|&axis| axis as i32).collect();
        Raw::of("Transpose", [inputs[0].clone(), crate::constant(order)]).gives(outputs)
    }
}
