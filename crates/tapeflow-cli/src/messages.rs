//! What the command writes to the terminal.

use std::fmt::Display;
use std::io::{ErrorKind, Write};

use anyhow::Result;
use tapeflow::distribute::Strategy;

/// Writes a line to stderr. Unlike `eprintln!`, it does not panic once the terminal has been
/// closed.
pub(crate) fn say(text: impl Display) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

/// Writes a remark, on the first rank alone.
pub(crate) fn note(text: impl Display) {
    if Strategy::current().is_chief() {
        say(format_args!("note: {text}"));
    }
}

/// Writes a line to stdout. A reader that has stopped reading, as `head` does, is no error.
pub(crate) fn print(text: impl Display) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// The alternate form leaves out the line of this program that met the error.
pub(crate) fn describe(error: &anyhow::Error) -> String {
    error.chain().map(|cause| format!("{cause:#}")).collect::<Vec<_>>().join(": ")
}
