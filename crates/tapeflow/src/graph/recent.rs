//! A cache with a bound.

use std::sync::{Arc, Mutex, PoisonError};

const CAPACITY: usize = 64;

/// The entries that were used last, the latest first. They are few, so a search is a scan.
pub(crate) struct Recent<T>(Mutex<Vec<Arc<T>>>);

impl<T> Default for Recent<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T> Recent<T> {
    pub(crate) fn find(&self, matches: impl Fn(&T) -> bool) -> Option<Arc<T>> {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let place = entries.iter().position(|entry| matches(entry))?;
        entries[..=place].rotate_right(1);
        Some(entries[0].clone())
    }

    pub(crate) fn insert(&self, entry: T) -> Arc<T> {
        let mut entries = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        entries.truncate(CAPACITY - 1);
        entries.insert(0, Arc::new(entry));
        entries[0].clone()
    }
}
