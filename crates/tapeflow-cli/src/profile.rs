//! What `--profile` does.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::messages::say;

/// Runs `body`, and with a `trace` to write, reports what its ops cost.
pub(crate) fn profiled(trace: Option<&Path>, body: impl FnOnce() -> Result<()>) -> Result<()> {
    let Some(trace) = trace else { return body() };
    let is_json = trace.extension() == Some("json".as_ref());
    ensure!(is_json, "--profile writes JSON, so its name ends in .json, and {trace:?} does not");
    check_replaceable(trace)?;
    tapeflow::io::check_write(trace).context("--profile")?;
    let (done, profile) = tapeflow::profiler::profile(body);
    done?;
    say(&profile);
    check_replaceable(trace)?;
    Ok(profile.write_trace(trace)?)
}

fn check_replaceable(trace: &Path) -> Result<()> {
    ensure!(
        !trace.exists() || is_trace(trace),
        "{trace:?} exists, and is not an earlier trace; give --profile another name"
    );
    Ok(())
}

/// Whether the file is empty, or begins as only our traces do.
fn is_trace(path: &Path) -> bool {
    let mut start = Vec::new();
    let read = |start| File::open(path)?.take(1 << 14).read_to_end(start);
    if !path.is_file() || read(&mut start).is_err() {
        return false;
    }
    match String::from_utf8_lossy(&start).lines().collect::<Vec<_>>()[..] {
        [] => true,
        [r#"{"traceEvents": ["#, next, ..] => next == "]}" || next.contains(r#""allocated bytes""#),
        _ => false,
    }
}
