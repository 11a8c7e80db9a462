//! The fixtures, cut short or with bytes changed. `TAPEFLOW_DAMAGED_RUNS` sets how many are tried.

use std::fs;
use std::process::Command;

use tapeflow_tests::damage::{Files, Rng, Target, damage_bytes};

use crate::{PROGRAM, Shell};

/// A command that reads all that matters of `files`.
fn command_for(files: &Files) -> String {
    let has = |name| files.0.contains_key(name);
    if has("saved_model.pb") {
        let is_keras = files.0["saved_model.pb"].windows(7).any(|text| text == b"dropout");
        format!("grad in --inputs {} --output out.npz", if is_keras { "rows.npy" } else { "x.npy" })
    } else if has("graph.meta") {
        "run in/graph.meta --checkpoint in --fetch y:0 --inputs x.npz --output out.npz".into()
    } else if has("graph.pb") {
        "run in/graph.pb --fetch y:0 --inputs x.npz --output out.npz".into()
    } else if has("graph.pbtxt") {
        "run in/graph.pbtxt --fetch y:0 --inputs x.npz --output out.npz".into()
    } else {
        let name = files.0.keys().find(|name| name.starts_with("a.")).unwrap_or(&"");
        format!("convert in/{name} out.npz --skip iterator*")
    }
}

/// What the command wrote, if it succeeded. It has 2 GB of memory.
fn outcome(shell: &Shell, files: &Files, line: &str) -> Result<Option<Vec<u8>>, String> {
    let _ = fs::remove_dir_all(shell.path("in"));
    let _ = fs::remove_file(shell.path("out.npz"));
    files.write(&shell.path("in"));
    let mut command = Command::new("sh");
    command.args([
        "-c",
        "ulimit -v 2000000 && exec \"$@\" --timeout 10 --threads 2",
        "sh",
        PROGRAM,
    ]);
    let output = command.args(Shell::words(line)).current_dir(&shell.0).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    match output.status.code() {
        Some(0) => Ok(Some(fs::read(shell.path("out.npz")).unwrap())),
        Some(1) if message.starts_with("error: ") && !message.contains("timeout") => Ok(None),
        _ => Err(format!("{}: {message}", output.status)),
    }
}

#[test]
fn damage_gives_an_error_and_never_a_changed_weight() {
    let shell = Shell::new();
    shell.put("x.npy", [("", [1.0, 2.0])]);
    shell.put("x.npz", [("x:0", [1.0, 2.0])]);
    shell.put("rows.npy", [("", [[1.0, 2.0]])]);
    let seeds =
        [Target::Checkpoint, Target::Arrays, Target::Model].into_iter().flat_map(Target::seeds);
    let with_answer = |files: Files| {
        let line = command_for(&files);
        let answer = outcome(&shell, &files, &line).unwrap().expect(&line);
        (files, line, answer)
    };
    let cases: Vec<_> = seeds.map(with_answer).collect();

    let runs = std::env::var("TAPEFLOW_DAMAGED_RUNS").map_or(200, |runs| runs.parse().unwrap());
    let fault = |seed| {
        let rng = &mut Rng::with_seed(seed);
        let (mut files, line, answer) = rng.choice(&cases).unwrap().clone();
        let (&name, bytes) = rng.choice(files.0.iter_mut()).unwrap();
        damage_bytes(bytes, rng);
        let holds_weights = name.starts_with("ckpt") || name.starts_with("variables");
        let fault = match outcome(&shell, &files, &line) {
            Ok(Some(found)) if holds_weights && found != answer => {
                "a change was accepted".to_owned()
            }
            outcome => outcome.err()?,
        };
        Some(format!("seed {seed}, {name}, `{line}`: {fault}"))
    };
    let faults: Vec<_> = (0..runs).filter_map(fault).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}
