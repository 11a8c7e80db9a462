//! Jobs of several ranks, under Open MPI. Each rank is this program again, running [`rank`].

mod collectives;
mod failures;
mod fitting;
#[cfg(target_os = "linux")]
mod network;
mod training;

use std::env;
use std::path::Path;
use std::process::Command;

use tapeflow::distribute::Strategy;
use tapeflow_tests::{mpirun, prelude};

use prelude::*;

#[test]
#[ignore = "the other tests run it"]
fn rank() -> Result<()> {
    let Some((program, folder)) = env::var("PROGRAM").ok().zip(env::var_os("FOLDER")) else {
        return Ok(());
    };
    tf::distribute::run(|strategy: Strategy| match &*program {
        "train" => training::train(strategy, folder.as_ref(), None),
        "train and die" => training::train(strategy, folder.as_ref(), Some(23)),
        "collectives" => collectives::all(strategy, folder.as_ref()),
        how if how.starts_with("fit") => fitting::fit(strategy, folder.as_ref(), how),
        failure => failures::fail(strategy, failure, folder.as_ref()),
    })
}

/// Gives what the job wrote to stderr if it failed.
fn launch(mut launcher: Command, program: &str, folder: &Path) -> Result<(), String> {
    launcher.env("PROGRAM", program).env("FOLDER", folder).args(["-x", "PROGRAM", "-x", "FOLDER"]);
    launcher.arg(env::current_exe().unwrap()).args(["rank", "--exact", "--ignored", "--nocapture"]);
    let output = launcher.output().expect("mpirun");
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(!message.contains("time limit"), "the job hung: {message}");
    if output.status.success() { Ok(()) } else { Err(message.into()) }
}

#[track_caller]
fn succeeds(ranks: usize, program: &str, folder: &Path) {
    launch(mpirun(ranks), program, folder).unwrap_or_else(|message| panic!("{message}"));
}
