//! Ctrl-C, and the signal with which a scheduler ends a job.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fmt, io};

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;
use tapeflow::distribute::Strategy;

pub(super) struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    /// From now on a signal is only noted, but for a second Ctrl-C. One job may get several
    /// SIGTERMs.
    pub(super) fn listen() -> io::Result<Self> {
        let has_come = Arc::default();
        flag::register_conditional_default(SIGINT, Arc::clone(&has_come))?;
        for signal in [SIGINT, SIGTERM] {
            flag::register(signal, Arc::clone(&has_come))?;
        }
        Ok(Self(has_come))
    }

    pub(super) fn has_come(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}

/// Where the work of an interrupted run is.
#[derive(Debug)]
pub(crate) enum Interrupted {
    Resumable(PathBuf),
    Saved(PathBuf),
}

impl Interrupted {
    /// Says so, and gives what a shell reports of a program that Ctrl-C has ended.
    pub(crate) fn report(self, strategy: Strategy) -> ExitCode {
        if strategy.is_chief() {
            eprintln!("{self}");
        }
        ExitCode::from(130)
    }
}

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Resumable(folder) => {
                write!(f, "interrupted; the same command goes on from the checkpoint in {folder:?}")
            }
            Self::Saved(path) => write!(f, "interrupted; the model so far is in {path:?}"),
        }
    }
}

impl std::error::Error for Interrupted {}

/// A place for a model that is half trained, which must neither pass for `output` nor replace it.
pub(super) fn free_path_beside(output: &Path) -> io::Result<PathBuf> {
    let output = output.canonicalize().or_else(|_| std::path::absolute(output))?;
    let mut name = output.file_name().unwrap_or_default().to_owned();
    name.push("-interrupted");
    let mut path = output.with_file_name(&name);
    let mut number = 1;
    while path.symlink_metadata().is_ok() {
        number += 1;
        path.set_file_name(&name);
        path.as_mut_os_string().push(format!("-{number}"));
    }
    Ok(path)
}
