//! Settings of the whole process, and its devices.

use tapeflow_kernels::{buffer, threads};

pub use crate::device::{DeviceInfo, GpuUsage, gpu_usage, list_devices};
pub use crate::device::{set_gpu_memory_limit, with_strict_placement};

/// How many threads share the work of one op. At first, one for each core.
pub fn num_threads() -> usize {
    threads::count()
}

/// Sets [`num_threads`], which is held between 1 and 1,024.
///
/// The same inputs, seed and number of threads give the same bits.
pub fn set_num_threads(count: usize) {
    threads::set_count(count);
}

/// Gives back the memory that dropped tensors left for reuse, on every device.
///
/// That of the host is bounded anyway: by 2 GiB, and by twice the most that tensors have held at
/// once.
pub fn release_cached_memory() {
    buffer::release_cached();
    crate::device::gpu::release_cached();
}
