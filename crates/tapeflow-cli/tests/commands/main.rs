//! The commands, on the files that TensorFlow wrote for the library's tests.

mod converting;
#[cfg(target_os = "linux")]
mod damaged;
mod devices;
mod inspecting;
mod losses;
mod outputs;
mod stopping;
mod training;

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tapeflow::io::{self, NamedTensors};
use tapeflow::{self as tf, DType};
use tapeflow_tests::fixture;

const PROGRAM: &str = env!("CARGO_BIN_EXE_tapeflow");

/// A folder to run commands in, where `@` stands for that of the fixtures.
struct Shell(tempfile::TempDir);

impl Shell {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn put(&self, name: &str, arrays: impl Into<NamedTensors>) {
        io::write(self.path(name), &arrays.into()).unwrap();
    }

    fn get(&self, name: &str, key: &str) -> Vec<f64> {
        tf::cast(&io::read(self.path(name)).unwrap()[key], DType::F64).to_vec().unwrap()
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn words(line: &str) -> impl Iterator<Item = String> {
        line.split_whitespace().map(|word| word.replace("@/", fixture("").to_str().unwrap()))
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(PROGRAM);
        command.args(Self::words(line)).current_dir(&self.0);
        command
    }

    /// The exit code, and all that was printed.
    fn run(&self, line: &str) -> (Option<i32>, String) {
        let output = self.command(line).output().unwrap();
        (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    }

    #[track_caller]
    fn succeeds(&self, line: &str) -> String {
        let (code, text) = self.run(line);
        assert_eq!(code, Some(0), "{text}");
        text
    }

    /// What `ranks` processes under `mpirun` print to stdout.
    #[cfg(feature = "mpi")]
    #[track_caller]
    fn succeeds_among(&self, ranks: usize, line: &str) -> String {
        let mut launcher = tapeflow_tests::mpirun(ranks);
        launcher.arg(PROGRAM).args(Self::words(line)).current_dir(&self.0);
        let output = launcher.output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn fails(&self, line: &str, part: &str) {
        let entries = || self.0.path().read_dir().unwrap().count();
        let (before, (code, text)) = (entries(), self.run(line));
        assert!(
            code == Some(1) && text.contains(part) && !text.contains(".rs:"),
            "{code:?}: {text}"
        );
        assert_eq!(entries(), before, "something was left behind");
    }

    /// What a pipe would get. A GPU's driver may write warnings of its own to stderr.
    #[track_caller]
    fn json(&self, line: &str) -> Value {
        let output = self.command(line).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        serde_json::from_slice(&output.stdout).unwrap()
    }
}
