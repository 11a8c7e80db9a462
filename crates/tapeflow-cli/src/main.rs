//! The `tapeflow` command.

#![forbid(unsafe_code)]

mod arrays;
mod bench;
mod convert;
mod devices;
mod grad;
mod model;
mod output;
mod run;
mod show;
mod train;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};
use clap::{Parser, Subcommand};
use tapeflow::Device;
use tapeflow::distribute::Strategy;

use train::Interrupted;

/// Inspects, runs, differentiates, fine-tunes and converts TensorFlow's models.
#[derive(Parser)]
#[command(name = "tapeflow", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    placement: devices::Placement,
    /// How many threads share the work of an op [default: one for each core]
    #[arg(long, global = true, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// Fail if the command has not finished after this long
    #[arg(long, global = true, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// Print the time and memory of each kind of op, and write them as a Chrome trace
    #[arg(long, global = true, value_name = "TRACE.json")]
    profile: Option<PathBuf>,
}

#[derive(Subcommand)]
enum Command {
    Show(show::Show),
    Run(run::Run),
    Grad(grad::Grad),
    Train(train::Train),
    Convert(convert::Convert),
    Bench(bench::Bench),
    /// Lists what --device can name
    Devices,
}

impl Command {
    fn run(self, device: Device) -> Result<()> {
        match self {
            Self::Show(command) => command.run(),
            Self::Run(command) => command.run(),
            Self::Grad(command) => command.run(),
            Self::Train(command) => command.run(),
            Self::Convert(command) => command.run(),
            Self::Bench(command) => command.run(device),
            Self::Devices => devices::list(),
        }
    }
}

fn seconds(text: &str) -> Result<Duration> {
    let duration = Duration::try_from_secs_f64(text.parse()?)?;
    ensure!(!duration.is_zero(), "expected more than 0");
    Ok(duration)
}

/// The library looks at the time between ops. One long op is ended with the process, which is safe
/// since every output appears whole or not at all.
fn within(timeout: Option<Duration>, body: impl FnOnce() -> Result<()>) -> Result<()> {
    const GRACE: Duration = Duration::from_secs(1);
    let Some(timeout) = timeout else { return body() };
    std::thread::Builder::new().spawn(move || {
        std::thread::sleep(timeout.saturating_add(GRACE));
        eprintln!("error: the run has passed its timeout");
        std::process::exit(1);
    })?;
    tapeflow::with_timeout(timeout, body)
}

fn profiled(trace: Option<PathBuf>, body: impl FnOnce() -> Result<()>) -> Result<()> {
    let Some(trace) = trace else { return body() };
    let is_json = trace.extension() == Some("json".as_ref());
    ensure!(is_json, "--profile writes JSON, so its name ends in .json, and {trace:?} does not");
    let (done, profile) = tapeflow::profiler::profile(body);
    done?;
    eprintln!("{profile}");
    Ok(profile.write_trace(trace)?)
}

fn main() -> ExitCode {
    let Cli { command, placement, threads, timeout, profile } = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(message) => {
            let _ = message.print();
            return ExitCode::from(u8::from(message.use_stderr()));
        }
    };
    let is_training = matches!(command, Command::Train(_));
    let run = |strategy: Strategy| {
        threads.into_iter().for_each(|threads| tapeflow::config::set_num_threads(threads.get()));
        let profile = profile.filter(|_| strategy.is_chief());
        let placed = || placement.apply(|device| command.run(device));
        match within(timeout, || profiled(profile, placed)).map_err(|error| error.downcast()) {
            Ok(()) => Ok(ExitCode::SUCCESS),
            Err(Ok(interrupted)) => Ok(Interrupted::report(interrupted, strategy)),
            Err(Err(error)) => Err(anyhow!(describe(&error))),
        }
    };
    let done = if is_training { tapeflow::distribute::run(run) } else { run(Strategy::current()) };
    done.unwrap_or_else(|error| {
        eprintln!("error: {error}");
        ExitCode::FAILURE
    })
}

/// The alternate form leaves out the line of this program that met the error.
fn describe(error: &anyhow::Error) -> String {
    error.chain().map(|cause| format!("{cause:#}")).collect::<Vec<_>>().join(": ")
}
