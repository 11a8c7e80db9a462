//! Scaled dot-product attention.

#[cfg(feature = "gpu")]
use tapeflow_gpu::Matrices;
use tapeflow_kernels::attention;
use tapeflow_kernels::strided::View;

use super::cast::cast_if_needed;
use super::create::iota;
use super::matmul::{MatMulOptions, matmul_with};
use super::softmax::softmax;
use super::specs;
use crate::autodiff::pull_back;
#[cfg(feature = "gpu")]
use crate::device::gpu::Gpu;
use crate::error::{ensure, out_of_memory};
use crate::op::{
    Backward, Cut, Gradients, Keep, Op, Several, Upstream, apply_built_in, apply_built_in_many,
    compose,
};
use crate::tensor::{dispatch, like, sizes_agree};
use crate::{DType, IntoTensor, Result, Shape, Tensor, TensorSpec};
use crate::{expand_dims, greater_equal, math, matmul, maximum, select};

/// Which keys each query may see.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub enum Mask {
    /// All of them.
    #[default]
    None,
    /// Those up to its own position, with the first query level with the first key.
    Causal,
    /// Those where this boolean tensor, which broadcasts to `[..., queries, keys]`, is true. A
    /// query that sees no key gives zeros.
    Keep(Tensor),
    /// Those that both [`Causal`](Self::Causal) and [`Keep`](Self::Keep) allow.
    CausalKeep(Tensor),
}

/// `softmax(query · keyᵀ / √depth) · value`, over the last two axes.
///
/// `query` is `[..., queries, depth]`, `key` is `[..., keys, depth]` and `value` is
/// `[..., keys, features]`. The leading axes, usually batch and heads, broadcast.
#[track_caller]
pub fn attention(
    query: impl IntoTensor,
    key: impl IntoTensor,
    value: impl IntoTensor,
    mask: Mask,
) -> Tensor {
    let query = query.into_tensor();
    let (key, value) = (like(key, query.dtype()), like(value, query.dtype()));
    match mask {
        Mask::None | Mask::Causal => apply_built_in(
            Attention { is_causal: matches!(mask, Mask::Causal) },
            [query, key, value],
        ),
        Mask::Keep(_) | Mask::CausalKeep(_) => {
            compose("Attention", [query, key, value], |inputs| spelled_out(&inputs, &mask))
        }
    }
}

/// Attention in ordinary ops.
fn spelled_out(inputs: &[Tensor], mask: &Mask) -> Result<Tensor> {
    let dtype = Attention::output_spec(inputs)?.dtype;
    let (query, key, value) = (&inputs[0], &inputs[1], &inputs[2]);
    let scale = math::rsqrt(maximum(query.dim(-1).to_tensor(dtype.computed_as()), 1));
    let scores = matmul_with(
        query * cast_if_needed(scale, dtype),
        key,
        MatMulOptions::default().transpose_b(true),
    );
    let earlier = || greater_equal(expand_dims(iota(&scores.dim(-2)), 1), iota(&scores.dim(-1)));
    let among = |visible: &Tensor| softmax(select(visible, &scores, lowest_score(dtype)), -1);
    let among_any = |visible: &Tensor| {
        visible.shape()?.check_broadcasts_to(scores.shape()?)?;
        Ok(select(visible, among(visible), 0))
    };
    let weights = match mask {
        Mask::None => softmax(&scores, -1),
        Mask::Causal => among(&earlier()),
        Mask::Keep(visible) => among_any(visible)?,
        Mask::CausalKeep(visible) => among_any(&crate::logical_and(visible, earlier()))?,
    };
    Ok(matmul(weights, value))
}

/// A finite score for hidden keys: a row of infinite ones would have NaN for its softmax.
fn lowest_score(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => half::f16::MIN.into(),
        DType::F64 => f64::MIN / 2.0,
        _ => f64::from(half::bf16::MIN) / 2.0,
    }
}

/// Takes queries, keys and values.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Attention {
    is_causal: bool,
}

/// The leading axes of a shape, and its last two sizes.
fn matrices(shape: &Shape) -> Result<(Shape, [Option<usize>; 2])> {
    let rank = shape.rank();
    ensure!(rank >= 2, Shape, "expected shape [..., positions, features], found {shape}");
    Ok((shape.iter().take(rank - 2).collect(), [shape.size(rank - 2), shape.size(rank - 1)]))
}

impl Attention {
    fn mask(self) -> Mask {
        if self.is_causal { Mask::Causal } else { Mask::None }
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
        dims: &[usize],
        kernel: impl FnOnce(attention::Attention, &attention::Heads<T>) -> Result<()>,
    ) -> Result<()> {
        let batch = &dims[..dims.len() - 2];
        let part = |index: usize| {
            let (own_batch, &[rows, cols]) =
                inputs[index].dims()?.split_last_chunk().expect("two axes were checked");
            Ok((inputs[index].values::<T>()?, View::broadcast(own_batch, batch), rows, cols))
        };
        let parts = [part(0)?, part(1)?, part(2)?];
        let [(.., queries, depth), (.., keys, _), (.., features)] = parts;
        let heads = batch.iter().product();
        let sizes = attention::Attention {
            heads,
            queries,
            keys,
            depth,
            features,
            is_causal: self.is_causal,
        };
        kernel(sizes, &|head| {
            parts.each_ref().map(|(values, view, rows, cols)| {
                &values[view.position(head) * rows * cols..][..rows * cols]
            })
        })
    }
}

/// The queries, the keys and the values of each head, for an output of shape `dims`.
#[cfg(feature = "gpu")]
fn heads(gpu: &'static Gpu, inputs: &[Tensor], dims: &[usize]) -> Result<[Matrices; 3]> {
    let part = |index| gpu.matrices(&inputs[index], &dims[..dims.len() - 2]);
    Ok([part(0)?, part(1)?, part(2)?])
}

impl Op for Attention {
    fn name(&self) -> &'static str {
        "Attention"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        Ok(Self::output_spec(inputs)?.into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let mut out = Tensor::stale(&outputs[0])?;
        let dims = outputs[0].shape.dims()?;
        dispatch!(real, out.dtype(), T => self.with_heads::<T>(inputs, dims, |sizes, heads| {
            sizes.forward(heads, out.values_mut()?).map_err(out_of_memory)
        })?);
        Ok(out.into())
    }

    #[cfg(feature = "gpu")]
    fn launch(
        &self,
        gpu: &'static Gpu,
        inputs: &mut [Tensor],
        outputs: &[TensorSpec],
    ) -> Result<Several<Tensor>> {
        let heads = heads(gpu, inputs, outputs[0].shape.dims()?)?;
        gpu.output(gpu.attention(&heads, self.is_causal), outputs)
    }

    fn cuts(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        Cut::outer(inputs, outputs, 2)
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::input(0) | Keep::input(1) | Keep::input(2)
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let gradients = apply_built_in_many(
            AttentionGrad(*self),
            [op.input(0), op.input(1), op.input(2), dy.first()],
        )?;
        let own = |(index, gradient)| op.wants(index).then(|| op.unbroadcast(index, gradient));
        Ok(gradients.into_iter().enumerate().map(own).collect())
    }

    fn spell(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(spelled_out(inputs, &self.mask())?.into())
    }
}

/// Takes queries, keys, values and the output's gradient. Gives theirs, for every head of the
/// batch.
#[derive(Debug)]
pub(crate) struct AttentionGrad(Attention);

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
        let (dy, stale) = (&inputs[3], |index: usize| Tensor::stale(&outputs[index]));
        let [mut dq, mut dk, mut dv] = [stale(0)?, stale(1)?, stale(2)?];
        dispatch!(real, dy.dtype(), T => self.0.with_heads::<T>(inputs, dy.dims()?, |sizes, heads| {
            let gradients = [dq.values_mut()?, dk.values_mut()?, dv.values_mut()?];
            sizes.backward(heads, dy.values()?, gradients).map_err(out_of_memory)
        })?);
        Ok([dq, dk, dv].into())
    }

    #[cfg(feature = "gpu")]
    fn launch(
        &self,
        gpu: &'static Gpu,
        inputs: &mut [Tensor],
        outputs: &[TensorSpec],
    ) -> Result<Several<Tensor>> {
        let dims = inputs[3].dims()?;
        let (heads, dy) =
            (heads(gpu, inputs, dims)?, gpu.matrices(&inputs[3], &dims[..dims.len() - 2])?);
        gpu.outputs(gpu.attention_gradient(&heads, &dy, self.0.is_causal), outputs)
    }

    fn cuts(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        Cut::outer(inputs, outputs, 2)
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::input(0) | Keep::input(1) | Keep::input(2) | Keep::input(3)
    }

    fn gradient(&self, op: &Backward, g: Upstream) -> Result<Gradients> {
        pull_back((0..4).map(|index| op.input(index)), g.connected(), |inputs| {
            self.spelled_out(inputs)
        })
    }

    fn spell(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(self.spelled_out(inputs)?.into())
    }
}

impl AttentionGrad {
    fn spelled_out(&self, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
        let (dy, batch) = (&inputs[3], inputs[3].dynamic_shape());
        let for_each_head = |x: &Tensor| {
            let shape = batch[..batch.len() - 2].iter().cloned().chain([x.dim(-2), x.dim(-1)]);
            crate::broadcast_to(x, shape.collect::<crate::DynamicShape>())
        };
        let heads = inputs[..3].iter().map(for_each_head);
        let gradients = pull_back(heads, Some(dy.clone()).into(), |heads| {
            Ok(vec![spelled_out(heads, &self.0.mask())?])
        })?;
        Ok(gradients.into_iter().flatten().collect())
    }
}
