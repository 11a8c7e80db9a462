//! The backends of this build, and the devices that they have found.

use std::sync::OnceLock;

use super::backend::{Adapter, Backend};
use super::{Device, DeviceInfo};
use crate::Result;
use crate::engine::error::{ensure, error};

/// The backends, in the order in which their devices are numbered.
const BACKENDS: &[Entry] = &[
    #[cfg(feature = "gpu")]
    Entry::of::<super::gpu::Gpu>(),
    #[cfg(all(test, not(feature = "gpu")))]
    Entry::of::<super::mock::Mock>(),
];

/// Whether there is any backend. A build without one compiles out the tracking of devices.
pub(crate) const HAS_BACKENDS: bool = !BACKENDS.is_empty();

struct Entry {
    adapters: fn() -> Vec<Adapter>,
    open: fn(usize, Device) -> Result<Box<dyn Backend>>,
    bytes_taken_by_thread: fn() -> usize,
}

impl Entry {
    #[allow(dead_code, reason = "a build may have no backend")]
    const fn of<B: Backend + 'static>() -> Self {
        Self {
            adapters: B::adapters,
            open: |place, device| Ok(Box::new(B::open(place, device)?)),
            bytes_taken_by_thread: B::bytes_taken_by_thread,
        }
    }
}

/// A device, which is opened on first use and stays open.
struct Found {
    entry: &'static Entry,
    /// Its place among the adapters of its backend.
    place: usize,
    adapter: Adapter,
    opened: OnceLock<Result<Box<dyn Backend>>>,
}

static FOUND: OnceLock<Vec<Found>> = OnceLock::new();

fn found() -> &'static [Found] {
    let of_backend = |entry: &'static Entry| {
        let adapters = (entry.adapters)().into_iter().enumerate();
        adapters.map(move |(place, adapter)| Found {
            entry,
            place,
            adapter,
            opened: OnceLock::new(),
        })
    };
    FOUND.get_or_init(|| BACKENDS.iter().flat_map(of_backend).collect())
}

pub(super) fn list() -> impl Iterator<Item = DeviceInfo> {
    (0..=u8::MAX).zip(found()).map(|(number, Found { adapter, .. })| DeviceInfo {
        device: Device::Gpu(number),
        description: adapter.description.clone(),
        is_emulated: adapter.is_emulated,
    })
}

/// The backend of `device`, or `None` for the CPU.
#[inline]
pub(crate) fn backend(device: Device) -> Result<Option<&'static dyn Backend>> {
    if let Device::Gpu(number) = device { open(number).map(Some) } else { Ok(None) }
}

fn open(number: u8) -> Result<&'static dyn Backend> {
    let device = Device::Gpu(number);
    ensure!(HAS_BACKENDS, Unsupported, "{device} needs a build of tapeflow with the feature `gpu`");
    let missing = || match found().len() {
        0 => error!(NotFound, "no adapter was found; a GPU needs a Vulkan, Metal or DX12 driver"),
        1 => error!(NotFound, "there is only one adapter"),
        count => error!(NotFound, "there are only {count} adapters"),
    };
    let opened = found().get(usize::from(number)).ok_or_else(missing).and_then(|found| {
        let opened = found.opened.get_or_init(|| (found.entry.open)(found.place, device));
        opened.as_deref().map_err(Clone::clone)
    });
    opened.map_err(|error| error.within(format_args!("opening {device}")))
}

/// The devices that are open.
pub(crate) fn all_open() -> impl Iterator<Item = &'static dyn Backend> {
    FOUND.get().into_iter().flatten().filter_map(|found| found.opened.get()?.as_deref().ok())
}

pub(crate) fn bytes_taken_by_thread() -> usize {
    BACKENDS.iter().map(|entry| (entry.bytes_taken_by_thread)()).fold(0, usize::wrapping_add)
}
