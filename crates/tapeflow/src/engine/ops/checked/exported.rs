//! Checks every entry of the table, with its gradients, against what comes back from a SavedModel.
//! The tests under `handover` check TensorFlow against the same answers.

use std::path::{Path, PathBuf};

use super::{Entry, table};
use crate::engine::debugging;
use crate::tensorflow::io::{self, NamedTensors};
use crate::tensorflow::saved_model::{Exporter, SavedModel};
use crate::{GradientTape, Result, Tensor, TensorSpec, abs, or_zeros, sin, square};

/// The value of `function`, and the first `orders` derivatives of a nonlinear function of that
/// value.
fn answers(
    orders: usize,
    inputs: &NamedTensors,
    function: &dyn Fn(&[Tensor]) -> Result<Tensor>,
) -> Result<NamedTensors> {
    let inputs: Vec<_> = inputs.iter().map(|(_, input)| input.clone()).collect();
    let tape = GradientTape::persistent();
    tape.watch(&inputs);
    let mut last = vec![function(&inputs)?];
    let mut answers = NamedTensors::from([("y", &last[0])]);
    for order in 1..=orders {
        let targets: Vec<_> = last
            .iter()
            .map(|y| sin(crate::math::real(y) * 0.1 + square(crate::math::imag(y) * 0.1)))
            .collect();
        last = tape.gradient(targets, or_zeros(&inputs))?;
        last.iter()
            .enumerate()
            .for_each(|(index, slope)| answers.insert(format!("order_{order}_{index}"), slope));
    }
    Ok(answers)
}

fn check(entry: &Entry, folder: &Path) -> Result<()> {
    let inputs: NamedTensors = entry
        .inputs(0)
        .into_iter()
        .enumerate()
        .map(|(index, x)| (format!("x{index}"), x))
        .collect();
    let specs = |size: fn(usize) -> i64| {
        let spec = move |x: &Tensor| {
            TensorSpec::new(
                x.dtype(),
                x.dims().unwrap().iter().map(|&own| size(own)).collect::<Vec<_>>(),
            )
        };
        inputs.iter().map(move |(name, x)| (name, spec(x)))
    };
    Exporter::new(&())
        .signature("value", specs(|size| size as i64), |x| answers(0, x, &entry.function))?
        .signature("derivatives", specs(|_| -1), |x| answers(2, x, &entry.function))?
        .save(folder.join("model"))?;
    let (model, expected) =
        (SavedModel::load(folder.join("model"))?, answers(2, &inputs, &entry.function)?);
    let value = |x: &[Tensor]| model.signature("value")?.call(inputs.names().zip(x))?.remove("y");
    for found in [model.signature("derivatives")?.call(&inputs)?, answers(2, &inputs, &value)?] {
        for (name, expected) in expected.iter() {
            expected.spec()?.check_fit(found.get(name)?.spec()?, name)?;
            debugging::assert_near(
                abs(found.get(name)? - expected) / (abs(expected) + 1),
                0,
                1e-9,
                name,
            )?;
        }
    }
    std::fs::write(folder.join("source.txt"), entry.source).unwrap();
    io::write(folder.join("answers.npz"), &expected.into_iter().chain(inputs).collect())
}

#[test]
fn every_entry_and_its_derivatives_come_back_from_a_saved_model() {
    let temporary = tempfile::tempdir().unwrap();
    let folder =
        std::env::var_os("TAPEFLOW_HANDOVER").map_or(temporary.path().to_owned(), PathBuf::from);
    // An entry that makes a variable cannot be traced.
    let entries = table::entries().filter(|entry| !entry.source.contains("Variable::new"));
    let failure = |(number, entry): (usize, Entry)| {
        check(&entry, &folder.join(format!("primitives/{number}")))
            .err()
            .map(|error| format!("{}: {error}", entry.source))
    };
    let failures: Vec<_> = entries.enumerate().filter_map(failure).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
