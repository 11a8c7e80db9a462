//! A profile as a Chrome trace.

use std::path::Path;

use tapeflow_formats::{chrome, files};

use super::from_file;
use crate::Result;
use crate::engine::profiler::Profile;

impl Profile {
    /// Writes the first 200,000 ops, each with the line that called it, as a Chrome trace: JSON
    /// that Perfetto and `chrome://tracing` open.
    pub fn write_trace(&self, path: impl AsRef<Path>) -> Result<()> {
        let spans = self.runs().iter().map(|run| chrome::Span {
            name: run.name,
            source: run.origin.described(run.name),
            thread: run.thread,
            start: run.start,
            length: run.whole.time,
            allocated: run.whole.bytes,
            in_use: run.in_use,
        });
        files::write(path.as_ref(), |file| chrome::write(file, spans)).map_err(from_file)
    }
}
