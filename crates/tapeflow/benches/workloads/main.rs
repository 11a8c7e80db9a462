//! Times the workloads that `bench/README.md` defines, after checking their first three values.
//! Prints one line of JSON for each.

mod models;
mod source;

use std::time::{Duration, Instant};

use clap::Parser;
use tapeflow as tf;

use models::{Step, WORKLOADS};

#[derive(Parser)]
struct Options {
    /// The workloads to run [default: all]
    #[arg(value_parser = WORKLOADS.map(|workload| workload.name))]
    workloads: Vec<String>,
    /// Threads for each op [default: all cores]
    #[arg(long)]
    threads: Option<usize>,
    /// The least time to measure for
    #[arg(long, default_value_t = 1500)]
    milliseconds: u64,
    /// Passed by `cargo bench`. Without it, the values are checked and nothing is timed.
    #[arg(long)]
    bench: bool,
}

/// The milliseconds of each step, sorted.
fn time(step: &mut Step, least_steps: usize, least_time: Duration) -> tf::Result<Vec<f64>> {
    let (start, mut times) = (Instant::now(), Vec::new());
    while times.len() < least_steps || start.elapsed() < least_time {
        let before = Instant::now();
        step()?;
        times.push(before.elapsed().as_secs_f64() * 1e3);
    }
    times.sort_by(f64::total_cmp);
    Ok(times)
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let options = Options::parse();
    tf::config::set_num_threads(options.threads.unwrap_or_else(tf::config::num_threads));
    for workload in WORKLOADS {
        let name = workload.name;
        if !options.workloads.is_empty() && !options.workloads.iter().any(|chosen| chosen == name) {
            continue;
        }
        let mut step = (workload.build)()?;
        let values = [step()?, step()?, step()?];
        let is_close =
            |(value, reference): (&f32, f32)| (value - reference).abs() <= 1e-3 * reference.abs();
        if !values.iter().zip(workload.reference).all(is_close) {
            return Err(format!("{name} gave {values:?}, not {:?}", workload.reference).into());
        }
        let result = if options.bench {
            time(&mut step, 3, Duration::from_millis(300))?;
            let times = time(&mut step, 5, Duration::from_millis(options.milliseconds))?;
            let (steps, median) = (times.len(), times[times.len() / 2]);
            format!(r#""median_ms": {median:.4}, "min_ms": {:.4}, "steps": {steps}"#, times[0])
        } else {
            format!(r#""values": {values:?}"#)
        };
        println!(r#"{{"peer": "tapeflow-eager", "workload": "{name}", {result}}}"#);
    }
    Ok(())
}
