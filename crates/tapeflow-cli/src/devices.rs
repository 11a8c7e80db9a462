//! Choosing where a command runs.

use anyhow::Result;
use clap::Args;
use tapeflow::{Device, config};

use crate::messages::print;

#[derive(Args)]
pub(crate) struct Placement {
    /// Where variables live and ops run: cpu, gpu, or gpu:N
    #[arg(long, global = true, default_value_t)]
    device: Device,
    /// Fail if an op has no kernel for the GPU, where it would otherwise run on the CPU
    #[arg(long, global = true)]
    strict_placement: bool,
}

impl Placement {
    pub(crate) fn apply(self, body: impl FnOnce(Device) -> Result<()>) -> Result<()> {
        let Self { device, strict_placement } = self;
        let placed = || tapeflow::device(device, || Ok(body(device)))?;
        if strict_placement { config::with_strict_placement(placed) } else { placed() }
    }
}

/// Runs the command's own checks and sums on the CPU, whichever device the model is on.
pub(crate) fn on_host<R>(body: impl FnOnce() -> R) -> R {
    tapeflow::device(Device::Cpu, || Ok(body())).expect("there is always a CPU")
}

pub(crate) fn list() -> Result<()> {
    config::list_devices().into_iter().try_for_each(|info| {
        let remark = if info.is_emulated { " (emulated)" } else { "" };
        print(format_args!("{:6} {}{remark}", info.device, info.description))
    })
}
