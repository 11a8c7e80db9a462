//! The command `grad`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use tapeflow::io::NamedTensors;
use tapeflow::saved_model::Signature;
use tapeflow::{self as tf, DType, GradientTape, Tensor, Variable};

use crate::arrays;
use crate::model::{ModelPath, SignatureName, output_name, weights};
use crate::output::ArraysOutput;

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
    /// An npz of the inputs by their names, or an npy if there is one input
    #[arg(long, value_name = "IN.npz")]
    inputs: Option<PathBuf>,
    /// The output to differentiate [default: the only one]
    #[arg(long, value_name = "OUTPUT")]
    of: Option<String>,
    #[command(flatten)]
    output: ArraysOutput,
}

impl Grad {
    pub(crate) fn run(self) -> Result<()> {
        self.output.check(self.inputs.as_deref())?;
        let model = self.model.load()?;
        let signature = self.signature.of(&model)?;
        let of = output_name(signature, self.of.as_deref())?;
        let inputs = arrays::read_inputs(self.inputs.as_deref(), &model, signature)?;
        let mut weights = weights(&model);
        weights.retain(|(_, weight)| weight.dtype().is_differentiable());

        let mut totals = BTreeMap::new();
        for batch in signature.gradient_batches(&inputs, of)? {
            for (key, gradient) in gradients(signature, of, &batch, &weights)? {
                let whole = key.strip_prefix("input/").map(|name| &inputs[name]);
                let has_rows = whole.is_some_and(|whole| whole.dims().ok() != gradient.dims().ok());
                let total = match totals.remove(&key) {
                    Some(total) => Total::with(total, gradient),
                    None if has_rows => Total::Rows(vec![gradient]),
                    None => Total::Sum(gradient.dtype(), gradient),
                };
                totals.insert(key, total);
            }
        }
        self.output.write(&totals.into_iter().map(|(key, total)| (key, total.whole())).collect())
    }
}

/// The gradients of the sum of the output `of`, by their keys in the file.
fn gradients(
    signature: &Signature,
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
    let target = signature.call(inputs)?.remove(of)?;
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
