//! The command `grad`.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use clap::Args;
use tapeflow::io::NamedTensors;
use tapeflow::{self as tf, DType, GradientTape, Tensor, Variable};

use crate::inputs::{Inputs, InputsPath, batches};
use crate::model::{Model, ModelPath, SignatureName};
use crate::output::ArraysOutput;
use crate::spreadsheet::Legend;

/// Computes the gradient of the sum of an output, for each input and each weight
///
/// They are written as `input/NAME` and `variable/KEY`. Those that the output does not depend on
/// are left out.
#[derive(Args)]
pub(crate) struct Grad {
    #[command(flatten)]
    model: ModelPath,
    #[command(flatten)]
    signature: SignatureName,
    #[command(flatten)]
    inputs: InputsPath,
    /// The output to differentiate [default: the only one]
    #[arg(long, value_name = "OUTPUT")]
    of: Option<String>,
    #[command(flatten)]
    output: ArraysOutput,
}

impl Grad {
    pub(crate) fn run(self) -> Result<()> {
        ensure!(!self.output.is_table(), "a .csv file cannot hold gradients; name a .npz file");
        self.output.check(self.inputs.path.as_deref())?;
        let loaded = self.model.load()?;
        let model = self.signature.of(&loaded)?;
        let of = model.output_name(self.of.as_deref())?;
        let inputs = self.inputs.read(model)?;
        let mut weights = model.weights();
        weights.retain(|(_, weight)| weight.dtype().is_differentiable());

        let batches: Box<dyn Iterator<Item = _>> = match (&inputs, model) {
            (Inputs::Rows(source, size), _) => Box::new(batches(source, *size)),
            (Inputs::Whole(all), Model::Saved(_, own)) => {
                Box::new(own.gradient_batches(all, of)?.into_iter().map(Ok))
            }
            (Inputs::Whole(all), _) => Box::new([Ok(all.clone())].into_iter()),
        };
        let mut totals = BTreeMap::new();
        for batch in batches {
            for (key, gradient) in gradients(model, of, &batch?, &weights)? {
                let has_rows = key.strip_prefix("input/").is_some_and(|name| match &inputs {
                    Inputs::Whole(all) => all[name].dims().ok() != gradient.dims().ok(),
                    Inputs::Rows(..) => gradient.rank().is_ok_and(|rank| rank > 0),
                });
                let total = match totals.remove(&key) {
                    Some(total) => Total::with(total, gradient),
                    None if has_rows => Total::Rows(vec![gradient]),
                    None => Total::Sum(gradient.dtype(), gradient),
                };
                totals.insert(key, total);
            }
        }
        let totals = totals.into_iter().map(|(key, total)| (key, total.whole())).collect();
        self.output.write(&totals, &Legend::default())
    }
}

/// The gradients of the sum of the output `of`, by their keys in the file.
fn gradients(
    model: Model,
    of: &str,
    inputs: &NamedTensors,
    weights: &[(String, Variable)],
) -> Result<NamedTensors> {
    let floats = inputs.iter().filter(|(_, input)| input.dtype().is_differentiable());
    let (input_keys, watched): (Vec<_>, Vec<_>) =
        floats.map(|(name, input)| (format!("input/{name}"), input)).unzip();
    let (variable_keys, variables): (Vec<_>, Vec<_>) =
        weights.iter().map(|(key, variable)| (format!("variable/{key}"), variable)).unzip();

    let tape = GradientTape::new();
    tape.watch((&watched, &variables));
    let target = model.call(inputs)?.remove(of)?;
    ensure!(
        target.dtype().is_differentiable(),
        "the output {of:?} holds {}, which has no gradient",
        target.dtype()
    );
    let (of_inputs, of_variables) = tape.gradient(&target, tf::or_none((&watched, &variables)))?;
    let gradients =
        input_keys.into_iter().zip(of_inputs).chain(variable_keys.into_iter().zip(of_variables));
    Ok(gradients.filter_map(|(key, gradient)| Some((key, gradient?))).collect())
}

/// A gradient, over the batches so far.
enum Total {
    /// The parts of the gradient of an input that was cut into batches.
    Rows(Vec<Tensor>),
    /// The gradient of something that all batches share, with its dtype. Halves are added up in
    /// `f32`.
    Sum(DType, Tensor),
}

impl Total {
    fn with(self, gradient: Tensor) -> Self {
        match self {
            Self::Rows(mut parts) => {
                parts.push(gradient);
                Self::Rows(parts)
            }
            Self::Sum(dtype, sum) => {
                let wide =
                    if matches!(dtype, DType::F16 | DType::BF16) { DType::F32 } else { dtype };
                Self::Sum(dtype, tf::cast(sum, wide) + tf::cast(gradient, wide))
            }
        }
    }

    fn whole(self) -> Tensor {
        match self {
            Self::Rows(parts) => tf::concat(parts, 0),
            Self::Sum(dtype, sum) => tf::cast(sum, dtype),
        }
    }
}
