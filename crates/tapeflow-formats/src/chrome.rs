//! Chrome's trace events, which Perfetto and `chrome://tracing` show.

use std::io::{self, Write};
use std::time::Duration;

use serde_json::json;

use crate::Result;

/// One run of an op.
pub struct Span {
    /// The op.
    pub name: &'static str,
    /// Where it was called.
    pub source: String,
    /// The row that it is shown in.
    pub thread: usize,
    /// From the start of the trace.
    pub start: Duration,
    /// How long it took.
    pub length: Duration,
    /// The bytes that it asked for.
    pub allocated: usize,
    /// The bytes that were in use as it ended.
    pub in_use: usize,
}

/// Writes a trace that has a bar for each span, and a curve of the memory in use.
pub fn write(mut file: impl Write, spans: impl Iterator<Item = Span>) -> Result<()> {
    let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
    let events = spans.flat_map(|span| {
        [
            json!({
                "ph": "X", "name": span.name, "pid": 0, "tid": span.thread,
                "ts": micros(span.start), "dur": micros(span.length),
                "args": { "source": span.source, "allocated bytes": span.allocated },
            }),
            json!({
                "ph": "C", "name": "Memory", "pid": 0, "ts": micros(span.start + span.length),
                "args": { "bytes": span.in_use },
            }),
        ]
    });
    file.write_all(b"{\"traceEvents\": [")?;
    for (index, event) in events.enumerate() {
        file.write_all(if index == 0 { b"\n" } else { b",\n" })?;
        serde_json::to_writer(&mut file, &event).map_err(io::Error::from)?;
    }
    Ok(file.write_all(b"\n]}\n")?)
}
