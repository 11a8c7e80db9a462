//! The one error type.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::{fmt, io};

use tapeflow_kernels::buffer::OutOfMemory;

use crate::TensorSpec;
use crate::engine::op::Origin;

/// A result whose error is tapeflow's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, in a form that a program can match on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A shape, a rank or an axis does not fit.
    Shape,
    /// A dtype does not fit.
    DType,
    /// An index or a number lies outside its range.
    OutOfRange,
    /// An argument is wrong in some other way.
    InvalidArgument,
    /// The targets of a gradient do not depend on one of its sources.
    Unconnected,
    /// A gradient would have to pass through something that has no rule for it.
    NoGradient,
    /// A variable was read before it had a value.
    Uninitialized,
    /// A check found a NaN or an infinity.
    NotFinite,
    /// A tensor is past a limit, or larger than the memory that is free.
    TooLarge,
    /// Nothing has the name or the path that was given.
    NotFound,
    /// An assertion does not hold.
    AssertionFailed,
    /// A run took longer than its timeout.
    DeadlineExceeded,
    /// The operating system refused to read or to write a file.
    Io,
    /// A file does not follow its format, or does not match its checksum.
    Damaged,
    /// A file needs an op, an attribute or a dtype that tapeflow lacks, a format has no place
    /// for what is to be written, or an op's feature is off.
    Unsupported,
    /// A GPU was lost, or its driver has failed.
    Device,
}

/// An error, with the op in which it happened, that op's inputs, and the line that called the op.
///
/// Ops do not return an `Error`. They return a failed [`Tensor`](crate::Tensor), which gives the
/// error to whatever reads its value. The format `{:#}` leaves out the line, which means nothing to
/// a program's users.
///
/// ```
/// # use tapeflow as tf;
/// let sum = tf::constant([1.0, 2.0]) + [1.0, 2.0, 3.0];
/// let error = tf::exp(sum).check().unwrap_err();
///
/// assert_eq!(error.kind(), tf::ErrorKind::Shape);
/// assert!(error.to_string().starts_with("Add: shapes [2] and [3] do not broadcast"));
/// ```
#[derive(Clone)]
pub struct Error(Arc<Details>);

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    site: Option<Site>,
    /// It is only ever read, so a panic cannot leave it half changed.
    cause: Option<Arc<AssertUnwindSafe<io::Error>>>,
}

#[derive(Clone)]
struct Site {
    op: &'static str,
    inputs: Vec<TensorSpec>,
    origin: Origin,
}

impl Error {
    /// An error for an op or a gradient of your own to return.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new(Details { kind, message: message.into(), site: None, cause: None }))
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// The cause in words, without the op and the line.
    pub(crate) fn message(&self) -> &str {
        &self.0.message
    }

    /// Records the op in which the error happened, unless an op has been recorded already.
    #[cold]
    pub(crate) fn at<'a>(
        mut self,
        op: &'static str,
        inputs: impl IntoIterator<Item = &'a TensorSpec>,
        origin: Origin,
    ) -> Self {
        if self.0.site.is_none() {
            let inputs = inputs.into_iter().cloned().collect();
            Arc::make_mut(&mut self.0).site = Some(Site { op, inputs, origin });
        }
        self
    }

    /// Appends `place`, such as the file that was being read, to the message.
    #[cold]
    pub(crate) fn within(mut self, place: impl fmt::Display) -> Self {
        Arc::make_mut(&mut self.0).message += &format!(", in {place}");
        self
    }

    /// Says which run of a loop's body met bad data. In a map over a batch, that is the row.
    #[cold]
    pub(crate) fn in_iteration(self, iteration: usize) -> Self {
        match self.kind() {
            ErrorKind::Damaged | ErrorKind::TooLarge | ErrorKind::Unsupported => {
                self.within(format_args!("row {iteration} of a loop"))
            }
            _ => self,
        }
    }

    /// [`at`](Self::at) the caller's line, for an op without inputs to show.
    #[cold]
    #[track_caller]
    pub(crate) fn here(self, op: &'static str) -> Self {
        self.at(op, [], Origin::caller())
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_SHOWN: usize = 8;
        let Some(Site { op, inputs, origin }) = &self.0.site else {
            return f.write_str(&self.0.message);
        };
        let mut remarks = Vec::new();
        if !inputs.is_empty() {
            let shown: Vec<_> = inputs.iter().take(MAX_SHOWN).map(TensorSpec::to_string).collect();
            let more = if inputs.len() > MAX_SHOWN { ", ..." } else { "" };
            remarks.push(format!("given {}{more}", shown.join(", ")));
        }
        let place = if f.alternate() { origin.context(op).join(" ") } else { origin.described(op) };
        remarks.extend((!place.is_empty()).then_some(place));
        write!(f, "{op}: {}", self.0.message)?;
        if remarks.is_empty() { Ok(()) } else { write!(f, " ({})", remarks.join("; ")) }
    }
}

/// Prints the message, so that an error that ends `main` or a test is readable.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}")
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&self.0.cause.as_ref()?.0)
    }
}

/// Lets `?` pass on the errors of a program's own reads and writes. The `io::Error` stays at hand
/// as the [`source`](std::error::Error::source).
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let kind = match error.kind() {
            io::ErrorKind::NotFound => ErrorKind::NotFound,
            io::ErrorKind::InvalidData | io::ErrorKind::UnexpectedEof => ErrorKind::Damaged,
            io::ErrorKind::OutOfMemory => ErrorKind::TooLarge,
            _ => ErrorKind::Io,
        };
        let message = error.to_string();
        let cause = Some(Arc::new(AssertUnwindSafe(error)));
        Self(Arc::new(Details { kind, message, site: None, cause }))
    }
}

/// Converts the kernels' error. A `From` impl would make that type part of the public API.
pub(crate) fn out_of_memory(error: OutOfMemory) -> Error {
    Error::new(ErrorKind::TooLarge, format!("there is no memory for {} more bytes", error.bytes))
}

/// The error of an op whose kernel was left out of this build.
#[cfg(not(all(feature = "fft", feature = "linalg")))]
pub(crate) fn feature_is_off(feature: &str) -> Error {
    let message = format!("this op needs a build of tapeflow with the feature `{feature}`");
    Error::new(ErrorKind::Unsupported, message)
}

/// The first few of `names`, for a message.
pub(crate) fn some_of<'a>(names: impl Iterator<Item = &'a str>) -> String {
    const MAX_SHOWN: usize = 12;
    let mut names = names.map(|name| format!("{name:?}"));
    let shown: Vec<_> = names.by_ref().take(MAX_SHOWN).collect();
    match names.count() {
        _ if shown.is_empty() => "none".into(),
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// An empty vector with room for `len` elements. Use it where the user chooses `len`, so that a
/// huge one is an error and not an abort.
pub(crate) fn try_with_capacity<T>(len: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    let bytes = len.saturating_mul(size_of::<T>());
    vector.try_reserve_exact(len).map_err(|_| out_of_memory(OutOfMemory { bytes }))?;
    Ok(vector)
}

/// An [`Error`] of the given kind, with a formatted message.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($message)+))
    };
}

/// Returns an [`error!`].
macro_rules! bail {
    ($($error:tt)+) => {
        return Err($crate::engine::error::error!($($error)+))
    };
}

/// Returns an [`error!`] unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($error:tt)+) => {
        match $condition {
            true => {}
            false => $crate::engine::error::bail!($($error)+),
        }
    };
}

pub(crate) use {bail, ensure, error};
