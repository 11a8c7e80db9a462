//! Work that waits to be submitted, since a submission costs far more than a dispatch.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::sync::{Arc, Mutex, mpsc};

use wgpu::BufferUsages;

use crate::pipelines::Pipeline;
use crate::{Error, Gpu, Result, lock};

/// The room for the parameters of a submission's dispatches, of which most take 256 bytes.
const PARAMETER_BYTES: u64 = 8 << 20;
/// Uploads are held in the host's memory until they are submitted.
const MOST_UPLOADED_BYTES: usize = 256 << 20;
/// A program that never reads would otherwise run ahead without bound.
const MOST_IN_FLIGHT: usize = 16;

/// How often the host and a GPU have met.
#[derive(Clone, Copy, Default)]
pub struct Traffic {
    /// The batches of dispatches that were submitted.
    pub submissions: u64,
    /// The arrays that were read, each of which was a wait.
    pub reads: u64,
}

#[derive(Default)]
pub(crate) struct Queue(Mutex<Batch>);

#[derive(Default)]
struct Batch {
    dispatches: Vec<Dispatch>,
    /// Those of all the dispatches, and the buffer that they are sent to.
    parameters: Vec<u8>,
    parameter_buffer: Option<wgpu::Buffer>,
    uploaded_bytes: usize,
    in_flight: VecDeque<wgpu::SubmissionIndex>,
    traffic: Traffic,
}

struct Dispatch {
    pipeline: Arc<Pipeline>,
    bindings: wgpu::BindGroup,
    groups: [u32; 2],
}

impl Gpu {
    /// How often the host has submitted and read.
    pub fn traffic(&self) -> Traffic {
        lock(&self.queue.0).traffic
    }

    /// The number of dispatches that have not been submitted.
    pub fn queued(&self) -> usize {
        lock(&self.queue.0).dispatches.len()
    }

    /// Starts the work that is queued.
    pub fn submit(&self) -> Result<()> {
        let mut batch = lock(&self.queue.0);
        if batch.dispatches.is_empty() { Ok(()) } else { self.flush(&mut batch, |_| ()).map(drop) }
    }

    /// Waits for all the work so far.
    pub fn wait(&self) -> Result<()> {
        let submission = self.flush(&mut lock(&self.queue.0), |_| ())?;
        self.driver.wait(submission)
    }

    /// Queues `pipeline` on a grid of `groups`, bound to `parameters` and then `buffers`.
    pub(crate) fn dispatch(
        &self,
        pipeline: Arc<Pipeline>,
        parameters: &[u8],
        buffers: &[&wgpu::Buffer],
        groups: [u32; 2],
    ) -> Result<()> {
        self.driver.check()?;
        let alignment = self.driver.limits.min_uniform_buffer_offset_alignment as usize;
        let room = parameters.len().next_multiple_of(alignment.max(16));
        let batch = &mut *lock(&self.queue.0);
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
        let all = [own].into_iter().chain(buffers.iter().map(|b| b.as_entire_buffer_binding()));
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
        Ok(())
    }

    /// Has `bytes` written to `buffer` before the next submission's dispatches.
    pub(crate) fn send(&self, buffer: &wgpu::Buffer, bytes: &[u8]) -> Result<()> {
        self.driver.queue.write_buffer(buffer, 0, bytes);
        let mut batch = lock(&self.queue.0);
        batch.uploaded_bytes += bytes.len();
        if batch.uploaded_bytes > MOST_UPLOADED_BYTES {
            self.flush(&mut batch, |_| ())?;
        }
        self.driver.check()
    }

    /// Waits for the work so far, and shows `visit` the `len` bytes of `buffer` from `start` on.
    pub(crate) fn fetch(
        &self,
        buffer: &wgpu::Buffer,
        start: u64,
        len: u64,
        visit: impl FnOnce(&[u8]),
    ) -> Result<()> {
        if len == 0 {
            return self.driver.check();
        }
        let staging = self.new_buffer(len, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?;
        let mut batch = lock(&self.queue.0);
        batch.traffic.reads += 1;
        let copy = |encoder: &mut wgpu::CommandEncoder| {
            encoder.copy_buffer_to_buffer(buffer, start, &staging, 0, len);
        };
        let submission = self.flush(&mut batch, copy)?;
        drop(batch);

        // Another thread's wait may be the one that maps the buffer.
        let (sender, mapped) = mpsc::channel();
        staging.map_async(wgpu::MapMode::Read, .., move |_| _ = sender.send(()));
        self.driver.wait(submission)?;
        let _ = mapped.recv();
        let bytes = staging.get_mapped_range(..).map_err(|cause| Error::Driver(cause.to_string()));
        self.driver.check().and(bytes).map(|bytes| visit(&bytes))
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
        batch.uploaded_bytes = 0;
        self.pool.note_submission();

        batch.in_flight.extend(submission.clone());
        if batch.in_flight.len() > MOST_IN_FLIGHT {
            self.driver.wait(batch.in_flight.pop_front())?;
        }
        self.driver.check().map(|()| submission)
    }
}
