//! A limit on how long graphs may run.

use std::time::{Duration, Instant};

use super::{Settings, settings, with_settings};
use crate::Result;
use crate::engine::error::ensure;

/// Runs `body`, in which any traced function, loop, session or loaded model fails once `timeout`
/// has passed.
///
/// The time is checked between ops, so a timeout ends an endless loop but does not interrupt one
/// long op. Effects that happened before the timeout, such as assignments, are not undone.
///
/// ```
/// # use std::time::Duration;
/// # use tapeflow::{self as tf, Tensor};
/// let is_small = |x: &Tensor| Ok(tf::less(x, 2));
/// let endless = tf::function(|x| tf::while_loop(x, is_small, |x| Ok(tf::sin(x))));
/// let outcome = tf::with_timeout(Duration::from_millis(10), || endless.call(tf::constant(1.0)));
/// assert_eq!(outcome.unwrap_err().kind(), tf::ErrorKind::DeadlineExceeded);
/// ```
pub fn with_timeout<R>(timeout: Duration, body: impl FnOnce() -> R) -> R {
    let earliest = Instant::now().checked_add(timeout).into_iter().chain(settings().deadline).min();
    with_settings(Settings { deadline: earliest, ..settings() }, body)
}

/// Fails if the time is up.
#[inline]
pub(crate) fn check_deadline() -> Result<()> {
    let is_late = settings().deadline.is_some_and(|deadline| Instant::now() >= deadline);
    ensure!(!is_late, DeadlineExceeded, "the run has passed its timeout");
    Ok(())
}
