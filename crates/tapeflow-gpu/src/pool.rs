//! The buffers behind arrays, which are reused.
//!
//! Dispatches run in order, so one may write to a buffer that an earlier one has yet to read. An
//! upload may not: it lands before all the dispatches that have not been submitted.

use std::cell::Cell;
use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex};

use wgpu::BufferUsages;

use crate::{Error, Gpu, Result, lock};

const SMALLEST: u64 = 256;
/// Shaders count elements in 31 bits.
const LARGEST: u64 = 4 * i32::MAX as u64;
const CLASSES_PER_DOUBLING: u64 = 4;
/// Free buffers may take twice the peak in use, or this.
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
    /// The most that this has been.
    pub peak: u64,
}

#[derive(Default)]
pub(crate) struct Pool(Arc<Mutex<Shelves>>);

#[derive(Default)]
struct Shelves {
    /// By size, the oldest first, each with the number of the submission that was then to come.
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

/// A buffer that goes back to its pool.
pub(crate) struct Lease {
    pub(crate) buffer: wgpu::Buffer,
    shelves: Arc<Mutex<Shelves>>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (shelves, size) = (&mut *lock(&self.shelves), self.buffer.size());
        shelves.memory.in_use -= size;
        shelves.free_bytes += size;
        shelves.free.entry(size).or_default().push_back((self.buffer.clone(), shelves.submissions));
    }
}

impl Pool {
    /// Notes that all the dispatches so far have been submitted.
    pub(crate) fn note_submission(&self) {
        lock(&self.0).submissions += 1;
    }
}

impl Shelves {
    fn allows(&self, size: u64) -> bool {
        self.limit.is_none_or(|limit| self.memory.in_use + size <= limit)
    }

    fn take(&mut self, size: u64, writer: Writer) -> Option<wgpu::Buffer> {
        let shelf = self.free.get_mut(&size)?;
        let (buffer, _) = match writer {
            Writer::Dispatch => shelf.pop_back()?,
            Writer::Upload if shelf.front()?.1 < self.submissions => shelf.pop_front()?,
            Writer::Upload => return None,
        };
        self.free_bytes -= size;
        Some(buffer)
    }

    /// Drops the free buffers, if a new one of `size` should not come on top of them.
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

impl Gpu {
    /// What the arrays take.
    pub fn memory(&self) -> Memory {
        lock(&self.pool.0).memory
    }

    /// Has arrays refused once they would take more than `bytes` together.
    pub fn set_memory_limit(&self, bytes: Option<u64>) {
        lock(&self.pool.0).limit = bytes;
    }

    /// Gives the free buffers and the [spares](crate::Spare) back to the driver.
    pub fn release_cached(&self) {
        self.spares.take_back();
        lock(&self.pool.0).clear();
    }

    /// A buffer of at least `bytes`, which holds stale values.
    pub(crate) fn lease(&self, bytes: u64, writer: Writer) -> Result<Lease> {
        self.driver.check()?;
        let limits = &self.driver.limits;
        let most = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(LARGEST);
        if bytes > most {
            return Err(Error::TooLarge { bytes, most });
        }
        let step = bytes.max(SMALLEST).next_power_of_two() / (2 * CLASSES_PER_DOUBLING);
        let size = bytes.max(SMALLEST).next_multiple_of(step).min(most / 4 * 4);

        if !lock(&self.pool.0).allows(size) {
            self.spares.take_back();
        }
        let mut shelves = lock(&self.pool.0);
        if !shelves.allows(size) {
            let (in_use, limit) = (shelves.memory.in_use, shelves.limit);
            return Err(Error::OutOfMemory { bytes, in_use, limit });
        }
        let buffer = match shelves.take(size, writer) {
            Some(buffer) => buffer,
            None => {
                shelves.make_room(size);
                drop(shelves);
                let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
                let buffer = self.new_buffer(size, usage)?;
                shelves = lock(&self.pool.0);
                buffer
            }
        };
        shelves.memory.in_use += size;
        shelves.memory.peak = shelves.memory.peak.max(shelves.memory.in_use);
        TAKEN.set(TAKEN.get().wrapping_add(bytes as usize));
        Ok(Lease { buffer, shelves: Arc::clone(&self.pool.0) })
    }

    /// If the driver has no room, it is asked again once all that can be has been freed.
    pub(crate) fn new_buffer(&self, size: u64, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let options =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        let create = || self.driver.attempt(|device| device.create_buffer(&options));
        create().or_else(|_| {
            self.release_cached();
            self.wait()?;
            create().map_err(|error| match error {
                wgpu::Error::OutOfMemory { .. } => {
                    Error::OutOfMemory { bytes: size, in_use: self.memory().in_use, limit: None }
                }
                other => Error::Driver(other.to_string()),
            })
        })
    }
}
