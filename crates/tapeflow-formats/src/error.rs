//! Why a file could not be read or written.

use std::path::Path;
use std::{fmt, io};

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ErrorKind {
    /// A file or an entry does not exist.
    NotFound,
    /// The operating system refused.
    Io,
    /// The bytes do not follow the format.
    Damaged,
    /// The format, or this crate, has no place for something.
    Unsupported,
    /// Something is past a limit.
    TooLarge,
}

/// A cause, followed by where it was met.
#[derive(Debug)]
pub struct Error {
    /// What went wrong.
    pub kind: ErrorKind,
    /// The same in words.
    pub message: String,
}

impl Error {
    /// Adds the part of a file that was being read.
    #[must_use]
    pub fn within(mut self, part: impl fmt::Display) -> Self {
        self.message = format!("{}, in {part}", self.message);
        self
    }

    /// Adds the file's path.
    #[must_use]
    pub fn in_file(self, path: &Path) -> Self {
        self.within(format_args!("{path:?}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let kind = match error.kind() {
            io::ErrorKind::UnexpectedEof => return error!(Damaged, "the data ends too early"),
            io::ErrorKind::NotFound => ErrorKind::NotFound,
            io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput => ErrorKind::Damaged,
            io::ErrorKind::OutOfMemory => ErrorKind::TooLarge,
            _ => ErrorKind::Io,
        };
        Self { kind, message: error.to_string() }
    }
}

impl From<zip::result::ZipError> for Error {
    fn from(error: zip::result::ZipError) -> Self {
        match error {
            zip::result::ZipError::Io(error) => error.into(),
            other => error!(Damaged, "{other}"),
        }
    }
}

impl From<prost::DecodeError> for Error {
    fn from(error: prost::DecodeError) -> Self {
        error!(Damaged, "{error}")
    }
}

/// The error of a codec that this build leaves out.
#[cfg(not(all(feature = "audio", feature = "images")))]
pub(crate) fn feature_is_off(feature: &str) -> Error {
    error!(Unsupported, "this op needs a build of tapeflow with the feature `{feature}`")
}

/// Runs `work`, and names `path` in its error.
pub(crate) fn at<T>(path: &Path, work: impl FnOnce() -> Result<T>) -> Result<T> {
    work().map_err(|error| error.in_file(path))
}

macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error { kind: $crate::ErrorKind::$kind, message: format!($($message)+) }
    };
}

macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        if !$condition {
            return Err($crate::error::error!($($error)+));
        }
    };
}

pub(crate) use {ensure, error};
