//! Where tensors live and ops run.

mod backend;
#[cfg(feature = "gpu")]
mod gpu;
#[cfg(all(test, not(feature = "gpu")))]
mod mock;
mod placement;
mod registry;
mod transfer;

use std::fmt;
use std::str::FromStr;

pub(crate) use backend::{Backend, DeviceMemory, DeviceWrite};
pub(crate) use placement::{Placement, on_host, run_on, scope, submitting_after, within};
pub use placement::{device, with_strict_placement};
pub(crate) use registry::{HAS_BACKENDS, all_open, backend, bytes_taken_by_thread};

use crate::engine::config;
use crate::engine::error::error;
use crate::{Error, Result};

/// Something that holds tensors and runs ops. A GPU needs the feature `gpu`.
///
/// It prints as `cpu` or `gpu:0`. It parses from those, from `gpu`, and from TensorFlow's names.
///
/// ```
/// # use tapeflow::Device;
/// assert_eq!("gpu".parse::<Device>()?, Device::Gpu(0));
/// assert_eq!("/job:localhost/replica:0/task:0/device:GPU:1".parse::<Device>()?, Device::Gpu(1));
/// # Ok::<(), tapeflow::Error>(())
/// ```
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The host's processors.
    #[default]
    Cpu,
    /// The GPU of this number in [`list_devices`].
    Gpu(u8),
}

impl Device {
    /// Waits for the ops that have been started on this device. Only a timing needs this, since
    /// reading a value waits by itself.
    pub fn synchronize(self) -> Result<()> {
        backend(self)?.map_or(Ok(()), Backend::finish)
    }

    /// Fails if this is a GPU that cannot be opened.
    pub(crate) fn check(self) -> Result<()> {
        backend(self).map(drop)
    }

    fn as_gpu(self) -> Result<&'static dyn Backend> {
        backend(self)?.ok_or_else(|| error!(InvalidArgument, "{self} is not a GPU"))
    }

    /// The name that TensorFlow writes in a file.
    pub(crate) fn full_name(self) -> String {
        let (kind, number) =
            if let Self::Gpu(number) = self { ("GPU", number) } else { ("CPU", 0) };
        format!("/job:localhost/replica:0/task:0/device:{kind}:{number}")
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.pad("cpu"),
            Self::Gpu(number) => f.pad(&format!("gpu:{number}")),
        }
    }
}

impl FromStr for Device {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let last = name.rsplit('/').next().unwrap_or(name).to_ascii_lowercase();
        let last = last.trim_start_matches("device:");
        let (kind, number) = last.split_once(':').unwrap_or((last, "0"));
        match (kind, number.parse()) {
            ("cpu", Ok(0)) => Ok(Self::Cpu),
            ("gpu", Ok(number)) => Ok(Self::Gpu(number)),
            _ => {
                Err(error!(InvalidArgument, "{name:?} is not a device, such as cpu, gpu or gpu:1"))
            }
        }
    }
}

/// One of [`list_devices`].
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The value to pass to [`device`](fn@crate::device).
    pub device: Device,
    /// The adapter's name, or for the CPU the number of threads.
    pub description: String,
    /// Whether it is a GPU driver that computes on the CPU, which is good for tests and slow.
    pub is_emulated: bool,
}

/// The CPU, and then the GPUs: discrete cards first, then integrated ones, then emulated ones.
pub fn list_devices() -> Vec<DeviceInfo> {
    let description = format!("{} threads", config::num_threads());
    let cpu = DeviceInfo { device: Device::Cpu, description, is_emulated: false };
    [cpu].into_iter().chain(registry::list()).collect()
}

/// What [`gpu_usage`] reports.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct GpuUsage {
    /// The bytes that its tensors take.
    pub bytes_in_use: u64,
    /// The peak of `bytes_in_use`.
    pub peak_bytes: u64,
    /// How many batches of work it has been sent.
    pub submissions: u64,
    /// How many tensors have been read back from it. Each read waits for the GPU.
    pub reads: u64,
}

/// What `gpu` holds, and has done so far.
pub fn gpu_usage(gpu: Device) -> Result<GpuUsage> {
    gpu.as_gpu().map(Backend::usage)
}

/// Makes it an error for the tensors on `gpu` to take more than `bytes`. By default there is no
/// limit but the driver's.
pub fn set_gpu_memory_limit(gpu: Device, bytes: Option<u64>) -> Result<()> {
    gpu.as_gpu().map(|gpu| gpu.set_memory_limit(bytes))
}
