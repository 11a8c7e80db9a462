//! The command `bench`.

use std::num::NonZeroUsize;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::Args;
use serde_json::json;
use tapeflow::Device;

use crate::inference::{Inference, Rows};
use crate::messages::print;

const MIN_RUNS: usize = 5;
const MIN_TIME: Duration = Duration::from_secs(1);

/// Times a model, or tensors of a graph, and prints one line of JSON
///
/// The first run, which compiles, is reported apart from the others. If the model cannot be traced,
/// and so runs node by node, `untraced` says why.
#[derive(Args)]
pub(crate) struct Bench {
    #[command(flatten)]
    inference: Inference,
    /// How many runs to time [default: at least 5, and for at least a second]
    #[arg(long, value_name = "N")]
    runs: Option<NonZeroUsize>,
}

impl Bench {
    pub(crate) fn run(self, device: Device) -> Result<()> {
        self.inference.with(Rows::AtOnce, |compute, _| {
            let time = || {
                let start = Instant::now();
                let _outputs = compute()?;
                device.synchronize()?;
                anyhow::Ok(start.elapsed().as_secs_f64() * 1e3)
            };
            let (first, start, mut times) = (time()?, Instant::now(), Vec::new());
            while self.runs.map_or(times.len() < MIN_RUNS || start.elapsed() < MIN_TIME, |runs| {
                times.len() < runs.get()
            }) {
                times.push(time()?);
            }
            times.sort_by(f64::total_cmp);
            let runs = times.len();
            let (outputs, profile) = tapeflow::profiler::profile(compute);
            outputs?;
            print(json!({
                "median_ms": times[(runs - 1) / 2].midpoint(times[runs / 2]),
                "min_ms": times[0],
                "first_ms": first,
                "runs": runs,
                "device": device.to_string(),
                "threads": tapeflow::config::num_threads(),
                "untraced": profile.untraced().map(|(reason, _)| reason).collect::<Vec<_>>(),
            }))
        })
    }
}
