//! Work that waits to be submitted, since a submission costs far more than a dispatch.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::{Arc, Mutex, mpsc};

use wgpu::BufferUsages;

use crate::driver::Driver;
use crate::lock::lock;
use crate::pipelines::Pipeline;
use crate::pool::Pool;
use crate::{Array, Error, Result};

/// This much work is submitted unasked, so that the GPU runs while the host goes on.
const ENOUGH_DISPATCHES: usize = 128;
const ENOUGH_BYTES: usize = 256 << 20;
/// The room for the parameters of a submission's dispatches, of which most take 256 bytes.
const PARAMETER_BYTES: u64 = 256 << 10;
/// Uploads are held in the host's memory until they are submitted, so this many bytes force a
/// submission.
const MAX_UPLOADED_BYTES: usize = 256 << 20;
/// The most submissions that may be unfinished. A program that never reads would otherwise run
/// ahead of the GPU without bound.
const MAX_IN_FLIGHT: usize = 16;

/// How often the host has submitted work to a GPU, and read from it.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    /// The batches of dispatches that were submitted.
    pub submissions: u64,
    /// The arrays that were read, each of which was a wait.
    pub reads: u64,
}

/// A GPU's work, in the order in which it came.
pub struct Queue {
    driver: Arc<Driver>,
    pool: Pool,
    batch: Mutex<Batch>,
}

#[derive(Default)]
struct Batch {
    dispatches: Vec<Dispatch>,
    /// The parameters of all the dispatches, and the buffer that they are sent to.
    parameters: Vec<u8>,
    parameter_buffer: Option<wgpu::Buffer>,
    /// The bytes of the dispatches' arrays, as a measure of their work.
    bound_bytes: usize,
    uploaded_bytes: usize,
    in_flight: VecDeque<wgpu::SubmissionIndex>,
    traffic: Traffic,
}

struct Dispatch {
    pipeline: Arc<Pipeline>,
    bindings: wgpu::BindGroup,
    groups: [u32; 2],
}

impl Queue {
    pub(crate) fn new(driver: Arc<Driver>, pool: Pool) -> Self {
        Self { driver, pool, batch: Mutex::default() }
    }

    /// How often the host has submitted and read.
    pub fn traffic(&self) -> Traffic {
        lock(&self.batch).traffic
    }

    /// Starts the work that is queued.
    pub fn submit(&self) -> Result<()> {
        let mut batch = lock(&self.batch);
        if batch.dispatches.is_empty() { Ok(()) } else { self.flush(&mut batch, |_| ()).map(drop) }
    }

    /// Waits for all the work so far.
    pub fn wait(&self) -> Result<()> {
        let submission = self.flush(&mut lock(&self.batch), |_| ())?;
        self.driver.wait(submission)
    }

    /// Queues `pipeline` on a grid of `groups`, bound to `parameters` and then `buffers`.
    pub(crate) fn dispatch(
        &self,
        pipeline: Arc<Pipeline>,
        parameters: &[u8],
        arrays: &[&Array],
        groups: [u32; 2],
    ) -> Result<()> {
        self.driver.check()?;
        let alignment = self.driver.limits.min_uniform_buffer_offset_alignment as usize;
        let room = parameters.len().next_multiple_of(alignment.max(16));
        let batch = &mut *lock(&self.batch);
        if (batch.parameters.len() + room) as u64 > PARAMETER_BYTES {
            self.flush(batch, |_| ())?;
        }
        let offset = batch.parameters.len();
        batch.parameters.extend_from_slice(parameters);
        batch.parameters.resize(offset + room, 0);

        let buffer = batch.parameter_buffer.get_or_insert_with(|| {
            self.driver.device.create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size: PARAMETER_BYTES,
                usage: BufferUsages::UNIFORM | BufferUsages::COPY_DST,
                mapped_at_creation: false,
            })
        });
        let own = wgpu::BufferBinding {
            buffer,
            offset: offset as u64,
            size: NonZeroU64::new(room as u64),
        };
        let all =
            [own].into_iter().chain(arrays.iter().map(|x| x.buffer().as_entire_buffer_binding()));
        let entry = |(binding, buffer)| wgpu::BindGroupEntry {
            binding,
            resource: wgpu::BindingResource::Buffer(buffer),
        };
        let bindings = self.driver.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &pipeline.layout,
            entries: &(0..).zip(all).map(entry).collect::<Vec<_>>(),
        });
        batch.dispatches.push(Dispatch { pipeline, bindings, groups });
        batch.bound_bytes += arrays.iter().map(|array| array.bytes()).sum::<usize>();
        if batch.dispatches.len() >= ENOUGH_DISPATCHES || batch.bound_bytes >= ENOUGH_BYTES {
            self.flush(batch, |_| ())?;
        }
        Ok(())
    }

    /// Has `bytes` written to `buffer` before the next submission's dispatches.
    pub(crate) fn send(&self, buffer: &wgpu::Buffer, bytes: &[u8]) -> Result<()> {
        self.driver.queue.write_buffer(buffer, 0, bytes);
        let mut batch = lock(&self.batch);
        batch.uploaded_bytes += bytes.len();
        if batch.uploaded_bytes > MAX_UPLOADED_BYTES {
            self.flush(&mut batch, |_| ())?;
        }
        self.driver.check()
    }

    /// Waits for the work so far, and shows `visit` `len` bytes of `buffer` from `start` on, by way
    /// of `staging`.
    pub(crate) fn fetch(
        &self,
        buffer: &wgpu::Buffer,
        [start, len]: [u64; 2],
        staging: &wgpu::Buffer,
        visit: impl FnOnce(&[u8]),
    ) -> Result<()> {
        let mut batch = lock(&self.batch);
        batch.traffic.reads += 1;
        let copy = |encoder: &mut wgpu::CommandEncoder| {
            encoder.copy_buffer_to_buffer(buffer, start, staging, 0, len);
        };
        let submission = self.flush(&mut batch, copy)?;
        drop(batch);

        // Another thread's wait may be the one that maps the buffer.
        let (sender, mapped) = mpsc::channel();
        staging.map_async(wgpu::MapMode::Read, ..len, move |_| _ = sender.send(()));
        self.driver.wait(submission)?;
        let _ = mapped.recv();
        let bytes =
            staging.get_mapped_range(..len).map_err(|cause| Error::Driver(cause.to_string()));
        self.driver.check().and(bytes).map(|bytes| visit(&bytes))?;
        staging.unmap();
        Ok(())
    }

    /// Submits the batch, followed by what `finish` encodes.
    fn flush(
        &self,
        batch: &mut Batch,
        finish: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> Result<Option<wgpu::SubmissionIndex>> {
        self.driver.check()?;
        let mut encoder = self.driver.device.create_command_encoder(&Default::default());
        if let Some(buffer) =
            batch.parameter_buffer.as_ref().filter(|_| !batch.dispatches.is_empty())
        {
            self.driver.queue.write_buffer(buffer, 0, &batch.parameters);
            let mut pass = encoder.begin_compute_pass(&Default::default());
            for Dispatch { pipeline, bindings, groups: [across, down] } in
                batch.dispatches.drain(..)
            {
                pass.set_pipeline(&pipeline.compiled);
                pass.set_bind_group(0, &bindings, &[]);
                pass.dispatch_workgroups(across, down, 1);
            }
            batch.traffic.submissions += 1;
        }
        finish(&mut encoder);
        let submission = self.driver.queue.submit([encoder.finish()]);
        batch.parameters.clear();
        (batch.bound_bytes, batch.uploaded_bytes) = (0, 0);
        self.pool.note_submission();

        batch.in_flight.extend(submission.clone());
        if batch.in_flight.len() > MAX_IN_FLIGHT {
            self.driver.wait(batch.in_flight.pop_front())?;
        }
        self.driver.check().map(|()| submission)
    }
}
