//! The errors of the formats crate, as ours.

use crate::{Error, ErrorKind};

/// Converts the formats' error. A `From` would make that type a part of the public API.
pub(crate) fn from_file(error: tapeflow_formats::Error) -> Error {
    use tapeflow_formats::ErrorKind as Kind;
    let kind = match error.kind {
        Kind::NotFound => ErrorKind::NotFound,
        Kind::Io => ErrorKind::Io,
        Kind::Damaged => ErrorKind::Damaged,
        Kind::Unsupported => ErrorKind::Unsupported,
        Kind::TooLarge => ErrorKind::TooLarge,
    };
    // A parser's message may quote the file, and control characters must not reach a terminal.
    let shown = |c: char| if c.is_control() { c.escape_debug().to_string() } else { c.to_string() };
    Error::new(kind, error.message.chars().map(shown).collect::<String>())
}
