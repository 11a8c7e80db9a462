//! A least-recently-used cache, in which only one thread computes each entry.

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread::{self, ThreadId};
use std::time::Duration;

use crate::Result;
use crate::engine::context::{Defer, check_deadline};
use crate::engine::error::ensure;

pub(super) const CAPACITY: usize = 64;
/// How often a thread that waits for an entry looks at its deadline.
const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The entries that were used most recently. They are few, so a search is a linear scan.
pub(crate) struct LruCache<K, V> {
    state: Mutex<State<K, V>>,
    /// Signalled whenever a thread stops making an entry.
    finished: Condvar,
}

struct State<K, V> {
    /// The latest first.
    entries: Vec<(K, Arc<V>)>,
    /// The keys whose values are being made, each with the thread that makes it.
    pending: Vec<(K, ThreadId)>,
}

impl<K, V> Default for LruCache<K, V> {
    fn default() -> Self {
        let state = State { entries: Vec::new(), pending: Vec::new() };
        Self { state: Mutex::new(state), finished: Condvar::new() }
    }
}

impl<K, V> State<K, V> {
    fn find(&mut self, matches: impl Fn(&K, &V) -> bool) -> Option<Arc<V>> {
        let place = self.entries.iter().position(|(key, value)| matches(key, value))?;
        self.entries[..=place].rotate_right(1);
        Some(self.entries[0].1.clone())
    }
}

impl<K: Clone + PartialEq, V> LruCache<K, V> {
    /// Looks for an entry, for a caller that would rather not build the key.
    pub(crate) fn find(&self, matches: impl Fn(&K) -> bool) -> Option<Arc<V>> {
        self.state().find(|key, _| matches(key))
    }

    /// The value of `key`, which `make` makes if there is none.
    ///
    /// If another thread is making the value, this one waits, until its deadline at the latest. If
    /// `make` fails or panics, nothing is kept, and the next thread tries for itself.
    pub(crate) fn get(&self, key: &K, make: impl FnOnce() -> Result<V>) -> Result<Arc<V>> {
        self.get_where(key, |_| true, make)
    }

    /// As [`get`](Self::get), where a key may have several values and only one that `suits` will
    /// do.
    pub(crate) fn get_where(
        &self,
        key: &K,
        suits: impl Fn(&V) -> bool,
        make: impl FnOnce() -> Result<V>,
    ) -> Result<Arc<V>> {
        let mut state = self.state();
        loop {
            if let Some(value) = state.find(|own, value| own == key && suits(value)) {
                return Ok(value);
            }
            let Some((_, maker)) = state.pending.iter().find(|(own, _)| own == key) else { break };
            let is_recursion = *maker == thread::current().id();
            ensure!(
                !is_recursion,
                InvalidArgument,
                "a function cannot call itself; use `while_loop`"
            );
            check_deadline()?;
            let woken = self.finished.wait_timeout(state, POLL_INTERVAL);
            state = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        state.pending.push((key.clone(), thread::current().id()));
        drop(state);

        let _finish = Defer(|| {
            self.state().pending.retain(|(own, _)| own != key);
            self.finished.notify_all();
        });
        let value = Arc::new(make()?);
        let entries = &mut self.state().entries;
        entries.truncate(CAPACITY - 1);
        entries.insert(0, (key.clone(), value.clone()));
        Ok(value)
    }

    fn state(&self) -> MutexGuard<'_, State<K, V>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;
    use crate::engine::error::error;
    use crate::{ErrorKind, with_timeout};

    #[test]
    fn one_thread_makes_what_many_need() {
        let (cache, arrived, made) =
            (LruCache::default(), AtomicUsize::new(0), AtomicUsize::new(0));
        let make = || {
            made.fetch_add(1, Ordering::SeqCst);
            while arrived.load(Ordering::SeqCst) < 4 {
                thread::yield_now();
            }
            Ok(7)
        };
        thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    arrived.fetch_add(1, Ordering::SeqCst);
                    assert_eq!(*cache.get(&"key", make).unwrap(), 7);
                });
            }
        });
        assert_eq!(made.into_inner(), 1);
    }

    #[test]
    fn a_thread_waits_only_for_its_own_key_and_only_until_its_deadline() {
        let (cache, meeting) = (LruCache::default(), Barrier::new(2));
        let slowly = || {
            meeting.wait();
            meeting.wait();
            Ok(1)
        };
        thread::scope(|scope| {
            scope.spawn(|| cache.get(&"slow", slowly));
            meeting.wait();
            let other = cache.get(&"other", || Ok(2));
            let late = with_timeout(3 * POLL_INTERVAL, || cache.get(&"slow", || Ok(3)));
            meeting.wait();
            assert_eq!(*other.unwrap(), 2);
            assert_eq!(late.unwrap_err().kind(), ErrorKind::DeadlineExceeded);
            assert_eq!(*cache.get(&"slow", || Ok(4)).unwrap(), 1);
        });
    }

    #[test]
    fn a_maker_that_fails_or_panics_leaves_the_key_to_the_next() {
        let cache = LruCache::default();
        assert!(cache.get(&0, || Err(error!(TooLarge, "no memory"))).is_err());
        assert!(catch_unwind(AssertUnwindSafe(|| cache.get(&0, || panic!()))).is_err());
        let next = thread::scope(|scope| scope.spawn(|| cache.get(&0, || Ok(5))).join());
        assert_eq!(*next.unwrap().unwrap(), 5);
    }

    #[test]
    fn a_maker_may_ask_for_another_key_but_not_for_its_own() {
        let cache = LruCache::default();
        let nested = |inner| cache.get(&0, || Ok(*cache.get(&inner, || Ok(1))? + 1));
        assert_eq!(nested(0).unwrap_err().kind(), ErrorKind::InvalidArgument);
        assert_eq!(*nested(1).unwrap(), 2);
    }
}
