//! The command `run`.

use anyhow::Result;
use clap::Args;

use crate::model::{Evaluation, Rows};
use crate::output::ArraysOutput;

/// Computes the outputs of a signature, or tensors of a graph
#[derive(Args)]
pub(crate) struct Run {
    #[command(flatten)]
    evaluation: Evaluation,
    #[command(flatten)]
    output: ArraysOutput,
}

impl Run {
    pub(crate) fn run(self) -> Result<()> {
        self.output.check(self.evaluation.inputs.as_deref())?;
        self.output.write(&self.evaluation.with(Rows::InBatches, |compute| compute())?)
    }
}
