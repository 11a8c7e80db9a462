//! Running the kernel on each matrix of a batch.

use tapeflow_kernels::factor::Task;
use tapeflow_kernels::linalg::Field;

use crate::engine::error::error;
use crate::engine::op::Several;
use crate::engine::ops::convert;
use crate::{Complex, DType, Result, Tensor, TensorSpec};

pub(super) fn run(task: Task, inputs: &[Tensor], specs: &[TensorSpec]) -> Result<Several<Tensor>> {
    let wide = if inputs[0].dtype().is_complex() { DType::Complex128 } else { DType::F64 };
    let inputs = inputs.iter().map(|input| convert(input, wide)).collect::<Result<Vec<_>>>()?;
    let mut outputs = specs
        .iter()
        .map(|spec| Tensor::zeroed(&TensorSpec::of(wide, spec.shape.clone())))
        .collect::<Result<Vec<_>>>()?;
    match wide {
        DType::F64 => each::<f64>(task, &inputs, &mut outputs)?,
        _ => each::<Complex<f64>>(task, &inputs, &mut outputs)?,
    }
    outputs.iter().zip(specs).map(|(output, spec)| convert(output, spec.dtype)).collect()
}

fn each<T: Field + bytemuck::Pod + From<f64>>(
    task: Task,
    inputs: &[Tensor],
    outputs: &mut [Tensor],
) -> Result<()> {
    let (batch, &[rows, cols]) =
        inputs[0].dims()?.split_last_chunk().expect("a matrix has two axes");
    let (count, a) = (batch.iter().product::<usize>(), inputs[0].values::<T>()?);
    let b = inputs.get(1).map(Tensor::values::<T>).transpose()?.unwrap_or_default();
    let mut outputs =
        outputs.iter_mut().map(Tensor::values_mut::<T>).collect::<Result<Vec<_>>>()?;
    for index in (0..count).take_while(|_| inputs.len() == 1 || !b.is_empty()) {
        let part = |len: usize| len / count * index..len / count * (index + 1);
        let mut parts: Vec<_> = outputs
            .iter_mut()
            .map(|all| {
                let own = part(all.len());
                &mut all[own]
            })
            .collect();
        if a.is_empty() {
            // A sign and a determinant are 1, and any square factor is the identity.
            let squares =
                if task == Task::LogDeterminant { &mut parts[..1] } else { &mut parts[..] };
            squares.iter_mut().for_each(|square| {
                square.iter_mut().step_by(rows + cols + 1).for_each(|one| *one = 1.0.into())
            });
        } else {
            T::factor(task, &a[part(a.len())], rows, &b[part(b.len())], &mut parts)
                .map_err(|refusal| error!(InvalidArgument, "{refusal}"))?;
        }
    }
    Ok(())
}
