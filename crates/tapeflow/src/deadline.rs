//! A limit on how long graphs may run.

use std::cell::Cell;
use std::time::{Duration, Instant};

use crate::error::ensure;
use crate::{Result, scoped};

thread_local! {
    static DEADLINE: Cell<Option<Instant>> = const { Cell::new(None) };
}

/// Runs `body`, in which any traced function, loop, session or loaded model fails once `timeout`
/// has passed.
///
/// The time is checked between ops, so it ends an endless loop, but not one long op. The effects
/// that a run had before it was ended remain.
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
    let earliest = Instant::now().checked_add(timeout).into_iter().chain(DEADLINE.get()).min();
    scoped::with(&DEADLINE, earliest, body)
}

/// Fails if the time is up.
#[inline]
pub(crate) fn check_deadline() -> Result<()> {
    let is_late = DEADLINE.get().is_some_and(|deadline| Instant::now() >= deadline);
    ensure!(!is_late, DeadlineExceeded, "the run has passed its timeout");
    Ok(())
}
