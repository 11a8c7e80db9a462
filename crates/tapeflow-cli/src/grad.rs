use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Args;
use tapeflow::{self as tf, GradientTape, Module};

use crate::arrays;
use crate::model::{ModelPath, SignatureName, output_name};
use crate::output::ArraysOutput;

/// Computes the gradient of the sum of an output, for each input and each trainable variable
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
        let inputs = arrays::for_signature(arrays::read(self.inputs.as_deref())?, signature)?;

        let floats = inputs.iter().filter(|(_, input)| input.dtype().is_differentiable());
        let (input_keys, watched): (Vec<_>, Vec<_>) =
            floats.map(|(name, input)| (format!("input/{name}"), input)).unzip();
        let trainable = model
            .named_variables()
            .into_iter()
            .filter(|(_, variable)| variable.trainable() && variable.dtype().is_differentiable());
        let (variable_keys, variables): (Vec<_>, Vec<_>) =
            trainable.map(|(key, variable)| (format!("variable/{key}"), variable)).unzip();

        let tape = GradientTape::new();
        tape.watch(&watched);
        let target = signature.call(&inputs)?.remove(of)?;
        ensure!(
            target.dtype().is_differentiable(),
            "the output {of:?} holds {}, which has no gradient",
            target.dtype()
        );
        let (of_inputs, of_variables) =
            tape.gradient(&target, tf::or_none((&watched, &variables)))?;
        let gradients = input_keys
            .into_iter()
            .zip(of_inputs)
            .chain(variable_keys.into_iter().zip(of_variables));
        self.output.write(&gradients.filter_map(|(key, gradient)| Some((key, gradient?))).collect())
    }
}
