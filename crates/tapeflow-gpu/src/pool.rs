//! The buffers behind arrays, which are reused.
//!
//! Dispatches run in order, so one may write to a buffer that an earlier one has yet to read. An
//! upload may not: it lands before all the dispatches that have not been submitted.

use std::cell::Cell;
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use crate::lock::lock;
use crate::{Error, Result};

const MIN_BYTES: u64 = 256;
/// Shaders count elements in 31 bits.
const MAX_BYTES: u64 = 4 * i32::MAX as u64;
const CLASSES_PER_DOUBLING: u64 = 4;
/// Free buffers may take this many bytes, or twice the peak in use if that is more.
const ALWAYS_KEPT: u64 = 256 << 20;

thread_local! {
    static TAKEN: Cell<usize> = const { Cell::new(0) };
}

/// The bytes that this thread has ever asked of any GPU. It wraps around.
pub fn taken_by_thread() -> usize {
    TAKEN.get()
}

/// What a GPU's arrays take.
#[derive(Clone, Copy, Default)]
pub struct Memory {
    /// The bytes of the buffers that are alive.
    pub in_use: u64,
    /// The peak of `in_use`.
    pub peak: u64,
}

/// A clone is the same pool.
#[derive(Clone, Default)]
pub(crate) struct Pool(Arc<Mutex<FreeLists>>);

#[derive(Default)]
struct FreeLists {
    /// The free buffers by size, the oldest first, each with the number of submissions before it
    /// was freed.
    free: HashMap<u64, VecDeque<(wgpu::Buffer, u64)>>,
    free_bytes: u64,
    memory: Memory,
    limit: Option<u64>,
    submissions: u64,
}

/// What first writes to a buffer.
#[derive(Clone, Copy)]
pub(crate) enum Writer {
    Dispatch,
    Upload,
}

/// A buffer that goes back to its pool when it is dropped.
pub(crate) struct Lease {
    pub(crate) buffer: wgpu::Buffer,
    lists: Arc<Mutex<FreeLists>>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (lists, size) = (&mut *lock(&self.lists), self.buffer.size());
        lists.memory.in_use -= size;
        lists.free_bytes += size;
        lists.free.entry(size).or_default().push_back((self.buffer.clone(), lists.submissions));
    }
}

impl Pool {
    pub(crate) fn memory(&self) -> Memory {
        lock(&self.0).memory
    }

    pub(crate) fn set_limit(&self, bytes: Option<u64>) {
        lock(&self.0).limit = bytes;
    }

    /// Gives the free buffers back to the driver.
    pub(crate) fn clear(&self) {
        lock(&self.0).clear();
    }

    /// Notes that all the dispatches so far have been submitted.
    pub(crate) fn note_submission(&self) {
        lock(&self.0).submissions += 1;
    }

    /// A buffer of at least `bytes` and at most `most`, with arbitrary contents. `reclaim` frees
    /// what can be made again, and `create` asks the driver for a new buffer.
    pub(crate) fn lease(
        &self,
        (bytes, most): (u64, u64),
        writer: Writer,
        reclaim: impl FnOnce(),
        create: impl FnOnce(u64) -> Result<wgpu::Buffer>,
    ) -> Result<Lease> {
        let most = most.min(MAX_BYTES) / MIN_BYTES * MIN_BYTES;
        if bytes > most {
            return Err(Error::TooLarge { bytes, most });
        }
        let step = bytes.max(MIN_BYTES).next_power_of_two() / (2 * CLASSES_PER_DOUBLING);
        let size = bytes.max(MIN_BYTES).next_multiple_of(step).min(most);

        if !lock(&self.0).allows(size) {
            reclaim();
        }
        let mut lists = lock(&self.0);
        if !lists.allows(size) {
            let (in_use, limit) = (lists.memory.in_use, lists.limit);
            return Err(Error::OutOfMemory { bytes, in_use, limit });
        }
        let buffer = match lists.take(size, writer) {
            Some(buffer) => buffer,
            None => {
                lists.make_room(size);
                drop(lists);
                let buffer = create(size)?;
                lists = lock(&self.0);
                buffer
            }
        };
        lists.memory.in_use += size;
        lists.memory.peak = lists.memory.peak.max(lists.memory.in_use);
        TAKEN.set(TAKEN.get().wrapping_add(bytes as usize));
        Ok(Lease { buffer, lists: Arc::clone(&self.0) })
    }
}

impl FreeLists {
    fn allows(&self, size: u64) -> bool {
        self.limit.is_none_or(|limit| self.memory.in_use + size <= limit)
    }

    fn take(&mut self, size: u64, writer: Writer) -> Option<wgpu::Buffer> {
        let list = self.free.get_mut(&size)?;
        let (buffer, _) = match writer {
            Writer::Dispatch => list.pop_back()?,
            Writer::Upload if list.front()?.1 < self.submissions => list.pop_front()?,
            Writer::Upload => return None,
        };
        self.free_bytes -= size;
        Some(buffer)
    }

    /// Drops the free buffers if they take too much, or if a new buffer of `size` would take the
    /// total past the limit.
    fn make_room(&mut self, size: u64) {
        let total = self.memory.in_use + self.free_bytes + size;
        if self.free_bytes > ALWAYS_KEPT.max(2 * self.memory.peak)
            || self.limit.is_some_and(|limit| total > limit)
        {
            self.clear();
        }
    }

    fn clear(&mut self) {
        self.free.clear();
        self.free_bytes = 0;
    }
}
