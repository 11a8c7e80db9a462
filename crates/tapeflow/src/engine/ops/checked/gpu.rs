//! Checks every entry on a GPU against the CPU, whether its ops have kernels there or fall back.

use std::collections::BTreeSet;

use super::{Entry, misfits, table};
use crate::engine::op::{Origin, enter};
use crate::engine::ops::elementwise::Row;
use crate::engine::profiler::profile;
use crate::{DType, Device, GradientTape, Result, Tensor, cast, device, or_zeros, sin};

/// The entry's value and its first two derivatives.
fn derivatives(entry: &Entry, inputs: &[Tensor], place: Device) -> Result<Vec<Vec<f32>>> {
    let inputs: Vec<_> = inputs.iter().map(|x| cast(x, DType::F32).to_device(place)).collect();
    let results = device(place, || {
        let tape = GradientTape::persistent();
        tape.watch(&inputs);
        let y = (entry.function)(&inputs)?;
        let first = tape.gradient(sin(&y), or_zeros(&inputs))?;
        let second = tape.gradient(first.iter().map(sin).collect::<Vec<_>>(), or_zeros(&inputs))?;
        Ok([vec![y], first, second].concat())
    })?;
    results.iter().map(|x| cast(x, DType::F32).to_vec()).collect()
}

fn agree(found: &[f32], expected: &[f32]) -> bool {
    let scale = expected.iter().filter(|x| x.is_finite()).fold(1f32, |most, x| most.max(x.abs()));
    let is_close =
        |(a, b): (&f32, &f32)| a == b || a.is_nan() && b.is_nan() || (a - b).abs() <= 2e-4 * scale;
    found.len() == expected.len() && found.iter().zip(expected).all(is_close)
}

#[test]
fn a_gpu_gives_the_derivatives_and_the_errors_of_the_cpu() {
    let (mut failures, mut compared) = (Vec::new(), 0);
    for entry in table::entries().filter(|entry| !entry.inputs.iter().any(|x| x.is_complex)) {
        let inputs = entry.inputs(0);
        let emptied = (0..inputs.len()).flat_map(|index| {
            let empty =
                misfits(&inputs[index]).into_iter().filter(|x| x.dims().unwrap().contains(&0));
            let inputs = &inputs;
            empty.map(move |x| [&inputs[..index], &[x], &inputs[index + 1..]].concat())
        });
        for inputs in emptied.chain([inputs.clone()]) {
            match [Device::Gpu(0), Device::Cpu].map(|place| derivatives(&entry, &inputs, place)) {
                [Ok(gpu), Ok(cpu)] if gpu.iter().zip(&cpu).all(|(a, b)| agree(a, b)) => {
                    compared += 1
                }
                [Err(gpu), Err(cpu)] if gpu.kind() == cpu.kind() => {}
                [gpu, cpu] => failures.push(format!("{}: {gpu:?}, not {cpu:?}", entry.source)),
            }
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    assert!(compared > 200, "only {compared} entries ran");
}

#[test]
fn every_row_with_an_expression_fuses_on_the_cpu_and_on_a_gpu() -> Result<()> {
    let mut seen = BTreeSet::new();
    for entry in table::entries() {
        for (op, inputs) in entry.applied()? {
            let is_rendered = |row: &Row| (row.expression)(DType::F32).is_some();
            let fits = inputs.iter().all(|x| x.dtype() == DType::F64)
                && inputs
                    .iter()
                    .any(|x| x.dims().is_ok_and(|dims| dims.iter().product::<usize>() > 1));
            if !(fits && op.downcast().is_some_and(is_rendered) && seen.insert(op.name())) {
                continue;
            }
            let chain = crate::function(|mut inputs: Vec<Tensor>| {
                let y = enter(&op, &mut inputs, Origin::caller())?[0].clone();
                Ok(if y.dtype() == DType::Bool { crate::logical_not(y) } else { -y })
            });
            let [gpu, cpu] = [Device::Gpu(0), Device::Cpu].map(|place| {
                let inputs = inputs.iter().map(|x| cast(x, DType::F32).to_device(place)).collect();
                let (y, profile) = profile(|| device(place, || chain.call(inputs)));
                let ran: Vec<_> = profile.ops().iter().map(|op| (op.name, op.gpu_calls)).collect();
                assert_eq!(ran, [("Chain", usize::from(place != Device::Cpu))], "{op:?}");
                cast(y?, DType::F32).to_vec()
            });
            assert!(agree(&gpu?, &cpu?), "{op:?}");
        }
    }
    assert!(seen.len() > 50, "only {seen:?} ran");
    Ok(())
}
