//! The primitives of attention, which never hold the weights of all the queries at once.

use std::convert::identity;

use tapeflow_kernels::attention::{self, Head};
use tapeflow_kernels::strided::View;

use super::mask::{Order, Visibility};
use crate::engine::autodiff::pull_back;
use crate::engine::error::{bail, ensure, out_of_memory};
use crate::engine::op::{
    Backward, Batch, Cut, Gradients, Keep, Op, Primitive, Several, Upstream, apply_built_in,
    apply_built_in_many,
};
use crate::engine::ops::cast::{cast_if_needed, largest_float, widen};
use crate::engine::ops::matmul::{MatMulOptions, matmul_with};
use crate::engine::ops::softmax::softmax;
use crate::engine::ops::specs;
use crate::engine::tensor::{dispatch, sizes_agree};
use crate::{DType, Result, Shape, Tensor, TensorSpec, math, matmul, maximum, select};

/// Attention to the keys that are `visible`. Those that are not must be finite.
pub(crate) fn fused(inputs: [Tensor; 3], visible: Visibility) -> Tensor {
    let op = Attention(visible.order());
    apply_built_in(op, inputs.into_iter().chain(visible.into_inputs()).collect::<Several<_>>())
}

/// As [`fused`], in ordinary ops. The weights go through `adjust`.
pub(crate) fn composed(
    inputs: &[Tensor],
    visible: &Visibility,
    adjust: impl FnOnce(Tensor) -> Tensor,
) -> Result<Tensor> {
    let dtype = Attention::output_spec(inputs)?.dtype;
    let [query, key, value] = [0, 1, 2].map(|index| widen(inputs[index].clone()));
    let scale = math::rsqrt(maximum(query.dim(-1).to_tensor(query.dtype()), 1));
    let scores = matmul_with(&query * scale, &key, MatMulOptions::default().transpose_b(true));
    let weights = match visible.pairs(&query.dim(-2), &key.dim(-2)) {
        None => softmax(scores, -1),
        Some(visible) => {
            // A row of infinite scores would have NaN for its softmax.
            let lowest = -largest_float(scores.dtype());
            select(&visible, softmax(select(&visible, scores, lowest), -1), 0)
        }
    };
    Ok(cast_if_needed(matmul(adjust(weights), value), dtype))
}

/// Takes queries, keys and values, and then the inputs of a [`Visibility`].
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Attention(pub(crate) Order);

/// The leading axes of a shape, and its last two sizes.
fn matrices(shape: &Shape) -> Result<(Shape, [Option<usize>; 2])> {
    let rank = shape.rank();
    ensure!(rank >= 2, Shape, "expected shape [..., positions, features], found {shape}");
    Ok((shape.iter().take(rank - 2).collect(), [shape.size(rank - 2), shape.size(rank - 1)]))
}

impl Attention {
    pub(super) fn output_spec(inputs: &[Tensor]) -> Result<TensorSpec> {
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
        rest: &[Tensor],
        dims: &[usize],
        kernel: impl FnOnce(attention::Attention, &attention::Heads<T>) -> Result<()>,
    ) -> Result<()> {
        let (batch, visible) = (&dims[..dims.len() - 2], self.0.with(rest));
        let part = |index: usize| Matrices::<T>::new(&inputs[index], batch);
        let parts = [part(0)?, part(1)?, part(2)?];
        let sizes = attention::Attention {
            heads: batch.iter().product(),
            queries: parts[0].rows,
            keys: parts[1].rows,
            depth: parts[0].cols,
            features: parts[2].cols,
            causal_offset: self.0.offset(rest)?,
        };
        let flags =
            visible.flags.as_ref().map(|flags| Matrices::<u8>::new(flags, batch)).transpose()?;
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
struct Matrices<'a, T> {
    values: &'a [T],
    view: View,
    rows: usize,
    cols: usize,
}

impl<'a, T: bytemuck::Pod> Matrices<'a, T> {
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
        if let Some(flags) = self.0.with(&inputs[3..]).flags {
            let (last, keys) = (output.shape.rank() - 1, matrices(inputs[1].shape()?)?.1[0]);
            flags.shape()?.check_broadcasts_to(&output.shape.with_size(last, keys))?;
        }
        Ok(output.into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let mut out = Tensor::uninit(&outputs[0])?;
        let dims = outputs[0].shape.dims()?;
        dispatch!(real, out.dtype(), T => self.with_heads::<T>(inputs, &inputs[3..], dims, |sizes, heads| {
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
        // The keys may be a whole cache, most of which is not read. A cut would copy it all.
        if self.0 == Order::CausalFrom { Ok(Vec::new()) } else { Cut::outer(inputs, outputs, 2) }
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        with_examples_as_heads(op)
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(composed(inputs, &self.0.with(&inputs[3..]), identity)?.into())
    }
}

/// The batching rule of both primitives. The queries get the examples' axis in any case, and so do
/// the output and its gradient. Only an offset is a scalar.
fn with_examples_as_heads(op: &Batch) -> Result<Several<Tensor>> {
    let rank = (0..3).map(|input| op.rank(input)).max().unwrap_or(0);
    let input = |input: usize| match op.rank(input) {
        0 if op.is_batched(input) => bail!(Unsupported, "the examples differ in their offsets"),
        0 => Ok(op.inputs[input].tensor.clone()),
        _ if input == 0 || input == 3 && op.op.downcast::<AttentionGrad>().is_some() => {
            Ok(op.widened(input, rank))
        }
        _ => Ok(op.aligned(input, rank)),
    };
    op.apply((0..op.inputs.len()).map(input).collect::<Result<Vec<_>>>()?)
}

/// Takes queries, keys, values, the output's gradient, and the inputs of a [`Visibility`]. Gives
/// the gradients of the first three, for every head of the batch.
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
        let (rest, dims) = (&inputs[4..], dy.dims()?);
        dispatch!(real, dy.dtype(), T => self.0.with_heads::<T>(inputs, rest, dims, |sizes, heads| {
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
        let rest: Vec<_> = (4..op.input_count()).map(|index| op.input(index)).collect();
        pull_back((0..4).map(|index| op.input(index)), g.connected(), |inputs| {
            self.composed(inputs, &rest)
        })
    }
}

impl Primitive for AttentionGrad {
    fn cuts(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        Cut::outer(inputs, outputs, 2)
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        with_examples_as_heads(op)
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(self.composed(inputs, &inputs[4..])?.into())
    }
}

impl AttentionGrad {
    fn composed(&self, inputs: &[Tensor], rest: &[Tensor]) -> Result<Vec<Tensor>> {
        let (dy, batch) = (&inputs[3], inputs[3].dynamic_shape());
        let for_each_head = |x: &Tensor| {
            let shape = batch[..batch.len() - 2].iter().cloned().chain([x.dim(-2), x.dim(-1)]);
            crate::broadcast_to(x, shape.collect::<crate::DynamicShape>())
        };
        let heads = inputs[..3].iter().map(for_each_head);
        let gradients = pull_back(heads, Some(dy.clone()).into(), |heads| {
            Ok(vec![composed(heads, &self.0.0.with(rest), identity)?])
        })?;
        Ok(gradients.into_iter().flatten().collect())
    }
}
