//! What the command says on stderr.

use std::fmt::Display;
use std::io::Write;

use tapeflow::distribute::Strategy;

/// Writes a line. Unlike `eprintln!`, it does not panic once the terminal has been closed.
pub(crate) fn say(text: impl Display) {
    let _ = writeln!(std::io::stderr(), "{text}");
}

/// Writes a remark, on the first rank alone.
pub(crate) fn note(text: impl Display) {
    if Strategy::current().is_chief() {
        say(format_args!("note: {text}"));
    }
}
