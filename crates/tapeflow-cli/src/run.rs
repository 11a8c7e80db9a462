//! The command `run`.

use anyhow::Result;
use clap::Args;

use crate::inference::{Inference, Rows};
use crate::output::ArraysOutput;

/// Computes the outputs of a model, or tensors of a graph
#[derive(Args)]
pub(crate) struct Run {
    #[command(flatten)]
    inference: Inference,
    #[command(flatten)]
    output: ArraysOutput,
}

impl Run {
    pub(crate) fn run(self) -> Result<()> {
        self.output.check(self.inference.inputs.path.as_deref())?;
        self.inference
            .with(Rows::InBatches, |compute, legend| self.output.write(&compute()?, legend))
    }
}
