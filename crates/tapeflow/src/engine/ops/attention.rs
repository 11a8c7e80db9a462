//! Scaled dot-product attention.

use tapeflow_kernels::attention::{self, Head};
use tapeflow_kernels::strided::View;

use super::cast::{cast_if_needed, largest_float, widen};
use super::create::iota;
use super::matmul::{MatMulOptions, matmul_with};
use super::require::{require_broadcast, require_shape};
use super::softmax::softmax;
use super::specs;
use crate::engine::autodiff::pull_back;
use crate::engine::error::{ensure, out_of_memory};
use crate::engine::op::{
    Backward, Cut, Gradients, Keep, Op, Primitive, Several, Upstream, apply_built_in,
    apply_built_in_many, compose,
};
use crate::engine::tensor::{dispatch, like, sizes_agree};
use crate::{DType, Dim, IntoTensor, Result, Shape, Tensor, TensorSpec};
use crate::{expand_dims, greater_equal, less, logical_and, math, matmul, maximum, select};
use crate::{keep_dims, reduce_any};

/// Which keys each query may see.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub enum Mask {
    /// All the keys.
    #[default]
    None,
    /// The keys up to the query's own position, with the first query aligned with the first key.
    Causal,
    /// The keys where this boolean tensor, which broadcasts to `[..., queries, keys]`, is true. A
    /// query that sees no key gives zeros.
    Keep(Tensor),
    /// The keys that both [`Causal`](Self::Causal) and [`Keep`](Self::Keep) allow.
    CausalKeep(Tensor),
}

/// `softmax(query · keyᵀ / √depth) · value`, over the last two axes.
///
/// `query` is `[..., queries, depth]`, `key` is `[..., keys, depth]` and `value` is
/// `[..., keys, features]`. The leading axes, usually batch and heads, broadcast.
///
/// A key that no query sees may hold anything, even NaN, and so may its value and a query that sees
/// no key. They affect neither the result nor a gradient.
#[track_caller]
pub fn attention(
    query: impl IntoTensor,
    key: impl IntoTensor,
    value: impl IntoTensor,
    mask: Mask,
) -> Tensor {
    let query = query.into_tensor();
    let (key, value) = (like(key, query.dtype()), like(value, query.dtype()));
    let op = Attention { is_causal: mask.is_causal() };
    let Some(flags) = mask.flags() else { return apply_built_in(op, [query, key, value]) };
    compose("Attention", [query, key, value, flags.clone()], |[query, key, value, flags]| {
        let inputs = [query, key, value];
        Attention::output_spec(&inputs)?;
        let [query, key, value] = without_padding(inputs, &mask)?;
        Ok(apply_built_in(op, [query, key, value, with_two_axes(flags)?]))
    })
}

impl Mask {
    fn is_causal(&self) -> bool {
        matches!(self, Self::Causal | Self::CausalKeep(_))
    }

    fn flags(&self) -> Option<&Tensor> {
        match self {
            Self::None | Self::Causal => None,
            Self::Keep(flags) | Self::CausalKeep(flags) => Some(flags),
        }
    }
}

/// `flags`, with at least an axis for the queries and one for the keys.
fn with_two_axes(flags: Tensor) -> Result<Tensor> {
    Ok((flags.rank()?..2).fold(flags, |flags, _| expand_dims(flags, 0)))
}

/// Whether each key comes no later than each query.
fn is_no_later(query: &Tensor, key: &Tensor) -> Tensor {
    greater_equal(expand_dims(iota(&query.dim(-2)), 1), iota(&key.dim(-2)))
}

/// The queries, the keys and the values, with zeros for each query that sees no key and for each
/// key that no query sees. A weight of 0 alone would not hide a NaN there.
pub(crate) fn without_padding(inputs: [Tensor; 3], mask: &Mask) -> Result<[Tensor; 3]> {
    let [query, key, value] = &inputs;
    let only = |is_used: &Tensor, x: &Tensor| select(is_used, x, 0);
    let Some(flags) = mask.flags() else {
        let (queries, keys) = (query.dim(-2), key.dim(-2));
        let all_are_seen = keys.known().zip(queries.known()).is_some_and(|(k, q)| k <= q);
        if !mask.is_causal() || all_are_seen {
            return Ok(inputs);
        }
        let is_seen = |x: &Tensor| less(expand_dims(iota(&x.dim(-2)), 1), queries.clone());
        return Ok([query.clone(), only(&is_seen(key), key), only(&is_seen(value), value)]);
    };
    ensure!(flags.spec()?.dtype == DType::Bool, DType, "the mask must be bool");
    let flags = require_broadcast(flags.clone(), &scores_shape(&inputs), "the mask")?;
    let flags = with_two_axes(flags)?;
    let visible =
        if mask.is_causal() { logical_and(flags, is_no_later(query, key)) } else { flags };
    let is_seen = expand_dims(reduce_any(&visible, -2), -1);
    // Check the number of values now, since `select` would broadcast a single one over the keys.
    let mut shape = value.dynamic_shape();
    let rank = shape.len();
    shape[rank - 2] = key.dim(-2);
    let value = require_shape(value.clone(), &shape, "the values")?;
    Ok([
        only(&reduce_any(visible, keep_dims(-1)), query),
        only(&is_seen, key),
        only(&is_seen, &value),
    ])
}

/// `[..., queries, keys]`, where the leading axes are those of all three `inputs` broadcast.
fn scores_shape(inputs: &[Tensor; 3]) -> Vec<Dim> {
    let mut backwards = vec![inputs[1].dim(-2), inputs[0].dim(-2)];
    for shape in inputs.iter().map(Tensor::dynamic_shape) {
        for (axis, size) in shape.iter().rev().enumerate().skip(2) {
            match backwards.get_mut(axis) {
                Some(earlier) => *earlier = earlier.clone().broadcast_with(size.clone()),
                None => backwards.push(size.clone()),
            }
        }
    }
    backwards.into_iter().rev().collect()
}

/// Takes queries, keys and values, and perhaps the flags of a mask.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Attention {
    pub(crate) is_causal: bool,
}

/// The leading axes of a shape, and its last two sizes.
fn matrices(shape: &Shape) -> Result<(Shape, [Option<usize>; 2])> {
    let rank = shape.rank();
    ensure!(rank >= 2, Shape, "expected shape [..., positions, features], found {shape}");
    Ok((shape.iter().take(rank - 2).collect(), [shape.size(rank - 2), shape.size(rank - 1)]))
}

impl Attention {
    /// Attention in ordinary ops.
    fn composed(self, inputs: &[Tensor], flags: Option<&Tensor>) -> Result<Tensor> {
        let dtype = Self::output_spec(inputs)?.dtype;
        let [query, key, value] = [0, 1, 2].map(|index| widen(inputs[index].clone()));
        let scale = math::rsqrt(maximum(query.dim(-1).to_tensor(query.dtype()), 1));
        let scores = matmul_with(&query * scale, &key, MatMulOptions::default().transpose_b(true));
        let causal = self.is_causal.then(|| is_no_later(&query, &key));
        let weights = match flags.cloned().into_iter().chain(causal).reduce(logical_and) {
            None => softmax(scores, -1),
            Some(visible) => {
                // A row of infinite scores would have NaN for its softmax.
                let lowest = -largest_float(scores.dtype());
                select(&visible, softmax(select(&visible, scores, lowest), -1), 0)
            }
        };
        Ok(cast_if_needed(matmul(weights, value), dtype))
    }

    fn output_spec(inputs: &[Tensor]) -> Result<TensorSpec> {
        let [query, key, value] = specs(inputs)?;
        let dtype =
            query.dtype.same_as(key.dtype)?.same_as(value.dtype)?.require(DType::is_floating)?;
        let (query_batch, [queries, query_depth]) = matrices(&query.shape)?;
        let (key_batch, [keys, key_depth]) = matrices(&key.shape)?;
        let (value_batch, [values, features]) = matrices(&value.shape)?;
        ensure!(
            sizes_agree(query_depth, key_depth),
            Shape,
            "the queries and the keys differ in depth"
        );
        ensure!(sizes_agree(keys, values), Shape, "the keys and the values differ in number");
        let batch = query_batch.broadcast(&key_batch)?.broadcast(&value_batch)?;
        Ok(TensorSpec::of(dtype, batch.iter().chain([queries, features]).collect()))
    }

    /// Calls `kernel` with the sizes and the heads of `inputs`, for an output of shape `dims`.
    fn with_heads<T: bytemuck::Pod + Sync>(
        self,
        inputs: &[Tensor],
        flags: Option<&Tensor>,
        dims: &[usize],
        kernel: impl FnOnce(attention::Attention, &attention::Heads<T>) -> Result<()>,
    ) -> Result<()> {
        let batch = &dims[..dims.len() - 2];
        let part = |index: usize| Batch::<T>::new(&inputs[index], batch);
        let parts = [part(0)?, part(1)?, part(2)?];
        let sizes = attention::Attention {
            heads: batch.iter().product(),
            queries: parts[0].rows,
            keys: parts[1].rows,
            depth: parts[0].cols,
            features: parts[2].cols,
            is_causal: self.is_causal,
        };
        let flags = flags.map(|flags| Batch::<u8>::new(flags, batch)).transpose()?;
        kernel(sizes, &|head| Head {
            queries: parts[0].matrix(head),
            keys: parts[1].matrix(head),
            values: parts[2].matrix(head),
            mask: flags.as_ref().map(|flags| attention::Mask {
                flags: flags.matrix(head),
                strides: [usize::from(flags.rows > 1) * flags.cols, usize::from(flags.cols > 1)],
            }),
        })
    }
}

/// The matrices of a tensor, with its leading axes broadcast to those of the heads.
struct Batch<'a, T> {
    values: &'a [T],
    view: View,
    rows: usize,
    cols: usize,
}

impl<'a, T: bytemuck::Pod> Batch<'a, T> {
    fn new(x: &'a Tensor, heads: &[usize]) -> Result<Self> {
        let (own, &[rows, cols]) = x.dims()?.split_last_chunk().expect("two axes were checked");
        Ok(Self { values: x.values()?, view: View::broadcast(own, heads), rows, cols })
    }

    fn matrix(&self, head: usize) -> &'a [T] {
        let len = self.rows * self.cols;
        &self.values[self.view.position(head) * len..][..len]
    }
}

impl Op for Attention {
    fn name(&self) -> &'static str {
        "Attention"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let output = Self::output_spec(inputs)?;
        if let Some(flags) = inputs.get(3) {
            let (last, keys) = (output.shape.rank() - 1, matrices(inputs[1].shape()?)?.1[0]);
            flags.shape()?.check_broadcasts_to(&output.shape.with_size(last, keys))?;
        }
        Ok(output.into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let mut out = Tensor::uninit(&outputs[0])?;
        let dims = outputs[0].shape.dims()?;
        dispatch!(real, out.dtype(), T => self.with_heads::<T>(inputs, inputs.get(3), dims, |sizes, heads| {
            sizes.forward(heads, out.values_mut()?).map_err(out_of_memory)
        })?);
        Ok(out.into())
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::inputs_from(0)
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let mut inputs: Vec<_> = (0..op.input_count()).map(|index| op.input(index)).collect();
        inputs.insert(3, dy.first());
        let gradients = apply_built_in_many(AttentionGrad(*self), inputs)?;
        let own = |(index, gradient)| op.wants(index).then(|| op.unbroadcast(index, gradient));
        Ok(gradients.into_iter().enumerate().map(own).collect())
    }
}

impl Primitive for Attention {
    fn cuts(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        Cut::outer(inputs, outputs, 2)
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(self.composed(inputs, inputs.get(3))?.into())
    }
}

/// Takes queries, keys, values, the output's gradient, and perhaps the flags of a mask. Gives the
/// gradients of the first three, for every head of the batch.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct AttentionGrad(pub(crate) Attention);

impl Op for AttentionGrad {
    fn name(&self) -> &'static str {
        "AttentionGrad"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let ([.., dy], output) = (specs::<4>(inputs)?, Attention::output_spec(inputs)?);
        output.check_fit(dy, "the gradient")?;
        let (batch, _) = matrices(&output.shape)?;
        let spec = |input: &Tensor| {
            Ok(TensorSpec::of(
                output.dtype,
                batch.iter().chain(matrices(input.shape()?)?.1).collect(),
            ))
        };
        inputs[..3].iter().map(spec).collect()
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (dy, uninit) = (&inputs[3], |index: usize| Tensor::uninit(&outputs[index]));
        let [mut dq, mut dk, mut dv] = [uninit(0)?, uninit(1)?, uninit(2)?];
        let (flags, dims) = (inputs.get(4), dy.dims()?);
        dispatch!(real, dy.dtype(), T => self.0.with_heads::<T>(inputs, flags, dims, |sizes, heads| {
            let gradients = [dq.values_mut()?, dk.values_mut()?, dv.values_mut()?];
            sizes.backward(heads, dy.values()?, gradients).map_err(out_of_memory)
        })?);
        Ok([dq, dk, dv].into())
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::inputs_from(0)
    }

    fn gradient(&self, op: &Backward, g: Upstream) -> Result<Gradients> {
        let flags = (op.input_count() > 4).then(|| op.input(4));
        pull_back((0..4).map(|index| op.input(index)), g.connected(), |inputs| {
            self.composed(inputs, flags.as_ref())
        })
    }
}

impl Primitive for AttentionGrad {
    fn cuts(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        Cut::outer(inputs, outputs, 2)
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(self.composed(inputs, inputs.get(4))?.into())
    }
}

impl AttentionGrad {
    fn composed(&self, inputs: &[Tensor], flags: Option<&Tensor>) -> Result<Vec<Tensor>> {
        let (dy, batch) = (&inputs[3], inputs[3].dynamic_shape());
        let for_each_head = |x: &Tensor| {
            let shape = batch[..batch.len() - 2].iter().cloned().chain([x.dim(-2), x.dim(-1)]);
            crate::broadcast_to(x, shape.collect::<crate::DynamicShape>())
        };
        let heads = inputs[..3].iter().map(for_each_head);
        let gradients = pull_back(heads, Some(dy.clone()).into(), |heads| {
            Ok(vec![self.0.composed(heads, flags)?])
        })?;
        Ok(gradients.into_iter().flatten().collect())
    }
}
