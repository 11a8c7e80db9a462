//! The `tapeflow` command.

#![forbid(unsafe_code)]

mod arrays;
mod bench;
mod convert;
mod grad;
mod model;
mod output;
mod run;
mod show;
mod train;

use std::num::NonZeroUsize;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Inspects, runs, differentiates, fine-tunes and converts TensorFlow's models.
#[derive(Parser)]
#[command(name = "tapeflow", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// How many threads share the work of an op [default: one for each core]
    #[arg(long, global = true, value_name = "N")]
    threads: Option<NonZeroUsize>,
}

#[derive(Subcommand)]
enum Command {
    Show(show::Show),
    Run(run::Run),
    Grad(grad::Grad),
    Train(train::Train),
    Convert(convert::Convert),
    Bench(bench::Bench),
}

fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(message) => {
            let _ = message.print();
            return ExitCode::from(u8::from(message.use_stderr()));
        }
    };
    cli.threads.into_iter().for_each(|threads| tapeflow::config::set_num_threads(threads.get()));
    let done = match cli.command {
        Command::Show(command) => command.run(),
        Command::Run(command) => command.run(),
        Command::Grad(command) => command.run(),
        Command::Train(command) => command.run(),
        Command::Convert(command) => command.run(),
        Command::Bench(command) => command.run(),
    };
    let Err(error) = done else { return ExitCode::SUCCESS };
    // The alternate form leaves out the line of this program that met the error.
    let causes: Vec<_> = error.chain().map(|cause| format!("{cause:#}")).collect();
    eprintln!("error: {}", causes.join(": "));
    ExitCode::FAILURE
}
