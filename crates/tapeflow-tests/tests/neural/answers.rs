//! Keras's answers, which the scripts in `fixtures/answers` wrote.

use std::sync::LazyLock;

use tapeflow_tests::{fixture, listing};
use tf::io::NamedTensors;
use tf::{Module, TensorSpec};

use crate::prelude::*;

static ANSWERS: LazyLock<NamedTensors> = LazyLock::new(|| {
    let folder = fixture("answers");
    let files = listing(&folder).into_iter().filter(|name| name.ends_with(".npz"));
    files.flat_map(|name| tf::io::read(folder.join(name)).unwrap()).collect()
});

pub(crate) const REAL_STEPS: [[bool; 5]; 2] =
    [[false, true, true, false, true], [true, true, true, false, false]];

/// A case's arrays of one kind.
pub(crate) fn stored(case: &str, kind: &str) -> Vec<Tensor> {
    (0..).map_while(|index| ANSWERS.get(&format!("{case}/{kind}{index}")).ok().cloned()).collect()
}

pub(crate) fn assert_stored(case: &str, kind: &str, found: &[Tensor]) -> Result<()> {
    let (expected, name) = (stored(case, kind), format!("{case}/{kind}"));
    assert_eq!(found.len(), expected.len(), "{name}");
    found.iter().zip(expected).try_for_each(|(found, expected)| {
        assert_eq!((found.dtype(), found.dims()?), (expected.dtype(), expected.dims()?), "{name}");
        tf::debugging::assert_near((found - &expected) / (tf::abs(expected) + 1), 0, 5e-6, &name)
    })
}

/// Holds values and gradients against a case, eagerly and in a trace that knows no size.
pub(crate) fn check<M: Module + Sync>(
    case: &str,
    module: &M,
    call: impl Fn(&M, &[Tensor]) -> Result<Vec<Tensor>> + Sync,
) -> Result<()> {
    let (inputs, mut weights) = (stored(case, "x"), module.variables());
    // Keras keeps this among a layer's options.
    weights.retain(|weight| !weight.name().starts_with("lora_scale"));
    assert!(!inputs.is_empty(), "there is no case {case}");
    weights.iter().zip(stored(case, "w")).try_for_each(|(weight, value)| weight.assign(value))?;
    let answers = |inputs: Vec<Tensor>| {
        let tape = GradientTape::new();
        tape.watch(&inputs);
        let results = call(module, &inputs)?;
        let target: Vec<_> = results.iter().map(tf::sin).collect();
        Ok((results, tape.gradient(target, (&inputs, &weights))?))
    };
    let any_size = |x: &Tensor| TensorSpec::new(x.dtype(), vec![-1; x.rank().unwrap()]);
    let traced = tf::function(answers).input_signature(inputs.iter().map(any_size));
    for (results, (of_inputs, of_weights)) in [answers(inputs.clone())?, traced.call(inputs)?] {
        assert_stored(case, "y", &results)?;
        assert_stored(case, "dx", &of_inputs)?;
        assert_stored(case, "dw", &of_weights)?;
    }
    Ok(())
}
