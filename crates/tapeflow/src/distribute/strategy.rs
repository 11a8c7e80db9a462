//! Which rank this is.

use crate::engine::context::{Settings, settings, with_settings};

/// One rank's place in the job, and its means to work with the others.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Strategy {
    pub(super) rank: usize,
    pub(super) size: usize,
}

impl Strategy {
    pub(super) const ALONE: Self = Self { rank: 0, size: 1 };

    /// The strategy of the [`run`](super::run) that this thread is in. Outside any, it is a lone
    /// rank's.
    pub fn current() -> Self {
        let Settings { rank, ranks, .. } = settings();
        Self { rank, size: ranks }
    }

    /// Runs `body` with this strategy as the [`current`](Self::current) one.
    pub(super) fn scope<R>(self, body: impl FnOnce() -> R) -> R {
        with_settings(Settings { rank: self.rank, ranks: self.size, ..settings() }, body)
    }

    /// The number of this rank, from 0.
    pub fn rank(self) -> usize {
        self.rank
    }

    /// How many ranks there are.
    pub fn size(self) -> usize {
        self.size
    }

    /// Whether this is rank 0, which speaks for the job.
    pub fn is_chief(self) -> bool {
        self.rank == 0
    }
}
