//! The kernels that a network spends its time in: products, windows and attention.

use tapeflow_gpu::{Matrices, Operand, Part};

use super::{Attempt, Call, Gpu, KernelResult};
use crate::engine::op::evaluate_one;
use crate::engine::ops::attention::{Attention, AttentionGrad, Order};
use crate::engine::ops::conv::Conv2d;
use crate::engine::ops::elementwise::logic;
use crate::engine::ops::matmul::MatMul;
use crate::engine::ops::pool::{Pass, Pool2d};
use crate::{DType, Tensor, TensorSpec};

pub(super) fn matmul(op: &MatMul, Call { gpu, inputs, outputs }: Call) -> KernelResult {
    let (batch, _) = outputs[0].shape.dims()?.split_last_chunk::<2>().expect("a matrix has axes");
    let (a, b) = if op.is_single(&inputs[0], &inputs[1]) {
        let (&cols, rows) = inputs[0].dims()?.split_last().expect("a matrix has axes");
        let [a] = gpu.floats(inputs)?;
        (Matrices::new(a, 1, [rows.iter().product(), cols]), gpu.matrices(&inputs[1], &[])?)
    } else {
        (gpu.matrices(&inputs[0], batch)?, gpu.matrices(&inputs[1], batch)?)
    };
    let a = Matrices { is_transposed: op.0[0], ..a };
    gpu.outputs([gpu.matmul(&a, &Matrices { is_transposed: op.0[1], ..b })?], outputs)
}

pub(super) fn conv2d(op: &Conv2d, Call { gpu, inputs, outputs }: Call) -> KernelResult {
    let given = [inputs[0].dims()?, inputs[1].dims()?];
    let [images, filters, _] = op.arrange(given, outputs[0].shape.dims()?);
    let (window, arrays) = (op.sliding.window(images, filters)?, gpu.floats(inputs)?);
    let part = [Part::Images, Part::Filters, Part::Output][op.open()];
    let out = match op.is_depthwise {
        true => gpu.depthwise(part, &arrays, &window),
        false => gpu.convolve(part, &arrays, &window, filters[3]),
    };
    gpu.outputs([out?], outputs)
}

pub(super) fn pool2d(op: &Pool2d, Call { gpu, inputs, outputs }: Call) -> KernelResult {
    let ([first], window) = (gpu.floats(inputs)?, op.window(inputs, outputs)?);
    let out = match op.pass {
        Pass::Max => gpu.pick_at_max(&first, &first, &window),
        Pass::ToMax => gpu.max_gradient(&first, &gpu.array(&inputs[1])?, &window),
        Pass::FromMax => gpu.pick_at_max(&first, &gpu.array(&inputs[1])?, &window),
        Pass::Average => gpu.average(&first, &window),
        Pass::Spread(_) => gpu.average_gradient(&first, &window),
    };
    gpu.outputs([out?], outputs)
}

/// The queries, keys and values of an attention whose result has `dims`, and its mask, which
/// `order` makes of the inputs in `rest`.
fn heads(
    gpu: &'static Gpu,
    inputs: &[Tensor],
    (order, rest): (Order, &[Tensor]),
    dims: &[usize],
) -> Attempt<([Matrices; 3], Option<Operand>)> {
    let part = |index| gpu.matrices(&inputs[index], &dims[..dims.len() - 2]);
    let heads = [part(0)?, part(1)?, part(2)?];
    let (queries, keys) = (heads[0].dims[0], heads[1].dims[0]);
    let mut mask = order.with(rest).flags;
    // The shader's own causal mask has no offset, so one with an offset becomes flags.
    if let (Order::CausalFrom, Some(offset)) = (order, order.offset(rest)?) {
        let mut shown = Tensor::uninit(&TensorSpec::new(DType::Bool, [queries, keys]))?;
        for (query, row) in shown.bytes_mut()?.chunks_mut(keys.max(1)).enumerate() {
            row.fill(0);
            row[..(query + 1).saturating_add_signed(offset).min(keys)].fill(1);
        }
        mask = Some(match mask {
            Some(flags) => evaluate_one(&logic::LogicalAnd, &mut [flags, shown])?,
            None => shown,
        });
    }
    let scores = [&dims[..dims.len() - 1], &[keys]].concat();
    Ok((heads, mask.map(|mask| gpu.operand(&mask, &scores)).transpose()?))
}

pub(super) fn attention(op: &Attention, Call { gpu, inputs, outputs }: Call) -> KernelResult {
    let (heads, mask) = heads(gpu, inputs, (op.0, &inputs[3..]), outputs[0].shape.dims()?)?;
    gpu.outputs([gpu.attention(&heads, mask.as_ref(), op.0 == Order::Causal)?], outputs)
}

pub(super) fn attention_gradient(op: &AttentionGrad, call: Call) -> KernelResult {
    let Call { gpu, inputs, outputs } = call;
    let (Attention(order), dims) = (op.0, inputs[3].dims()?);
    let (heads, mask) = heads(gpu, inputs, (order, &inputs[4..]), dims)?;
    let dy = gpu.matrices(&inputs[3], &dims[..dims.len() - 2])?;
    let is_causal = order == Order::Causal;
    gpu.outputs(gpu.attention_gradient(&heads, &dy, mask.as_ref(), is_causal)?, outputs)
}
