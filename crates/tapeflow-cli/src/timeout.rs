//! What `--timeout` does.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use crate::messages::say;

/// How long the process may go on past its time.
const GRACE: Duration = Duration::from_secs(1);
/// How much longer it may if it has training to save.
const TIME_TO_SAVE: Duration = Duration::from_secs(300);

pub(crate) const MESSAGE: &str = "the run has passed its timeout";

pub(crate) fn seconds(text: &str) -> Result<Duration> {
    let duration = Duration::try_from_secs_f64(text.parse()?)?;
    ensure!(!duration.is_zero(), "expected more than 0");
    Ok(duration)
}

pub(crate) struct Timeout {
    end: Option<Instant>,
    has_work_to_save: Arc<AtomicBool>,
}

impl Timeout {
    /// The library looks at the time between ops. One long op is ended with the process, which is
    /// safe since every output appears whole or not at all.
    pub(crate) fn start(length: Option<Duration>) -> Result<Self> {
        let has_work_to_save = Arc::new(AtomicBool::new(false));
        if let Some(length) = length {
            let has_work_to_save = Arc::clone(&has_work_to_save);
            thread::Builder::new().spawn(move || {
                thread::sleep(length.saturating_add(GRACE));
                if has_work_to_save.load(Ordering::Relaxed) {
                    thread::sleep(TIME_TO_SAVE);
                }
                say(format_args!("error: {MESSAGE}"));
                std::process::exit(1);
            })?;
        }
        let end = length.and_then(|length| Instant::now().checked_add(length));
        Ok(Self { end, has_work_to_save })
    }

    /// Runs `body`, in which a model fails once the time has passed.
    pub(crate) fn limit<R>(&self, body: impl FnOnce() -> R) -> R {
        match self.end {
            Some(end) => {
                tapeflow::with_timeout(end.saturating_duration_since(Instant::now()), body)
            }
            None => body(),
        }
    }

    /// From now on the caller watches the time, and saves its work when that has passed.
    pub(crate) fn leave_time_to_save(&self) {
        self.has_work_to_save.store(true, Ordering::Relaxed);
    }
}
