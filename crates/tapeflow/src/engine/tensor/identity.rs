//! What tells one tensor or variable from another.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasherDefault, Hasher};
use std::sync::atomic::{AtomicU64, Ordering};

/// A number that is used once in the life of the process.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Id(u64);

/// Threads reserve numbers in blocks of this size, so that they do not contend for each one.
const BLOCK: u64 = 1 << 12;

impl Id {
    #[inline]
    pub(crate) fn new() -> Self {
        thread_local! {
            static NEXT: Cell<u64> = const { Cell::new(0) };
        }
        let id = match NEXT.get() {
            next if next.is_multiple_of(BLOCK) => Self::in_order().0,
            next => next,
        };
        NEXT.set(id + 1);
        Self(id)
    }

    /// An identity that sorts after all earlier ones from this function, on any thread.
    pub(crate) fn in_order() -> Self {
        static NEXT_BLOCK: AtomicU64 = AtomicU64::new(0);
        Self(NEXT_BLOCK.fetch_add(BLOCK, Ordering::Relaxed))
    }

    pub(crate) fn distance_to(self, other: Self) -> u64 {
        self.0.abs_diff(other.0)
    }

    /// A second identity for the owner of this one, which must come from
    /// [`in_order`](Self::in_order). That call reserved a whole block, so the next number is free.
    pub(crate) fn companion(self) -> Self {
        Self(self.0 + 1)
    }
}

/// A map that is fast enough to consult for every input of every op.
pub(crate) type IdMap<V> = HashMap<Id, V, BuildHasherDefault<IdHasher>>;
pub(crate) type IdSet = HashSet<Id, BuildHasherDefault<IdHasher>>;

/// The library generates identities, so no attacker can choose them. One multiplication mixes them
/// well enough.
#[derive(Default)]
pub(crate) struct IdHasher(u64);

impl Hasher for IdHasher {
    fn write(&mut self, bytes: &[u8]) {
        bytes.iter().for_each(|&byte| self.write_u64(byte.into()));
    }

    #[inline]
    fn write_u64(&mut self, id: u64) {
        self.0 = (self.0 ^ id).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }

    #[inline]
    fn write_usize(&mut self, number: usize) {
        self.write_u64(number as u64);
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0 ^ self.0 >> 32
    }
}
