//! Choosing the device of an op.

use std::cell::Cell;

use super::{Device, gpu};
use crate::error::ensure;
use crate::op::{Op, Several, inferred, run_checked};
use crate::{DType, Result, Tensor, TensorSpec, profiler, scoped};

thread_local! {
    static SCOPE: Cell<Option<Device>> = const { Cell::new(None) };
    static IS_STRICT: Cell<bool> = const { Cell::new(false) };
}

/// Runs `body` with its ops and its new variables on `device`. Outside any such scope they are on
/// the CPU. It is an error if the device does not exist.
///
/// An op copies its inputs to its device as it needs them. The gradient of an op in a scope is
/// computed on that device too, wherever it is asked for. A traced function runs on the device of
/// the scope that calls it, except for the parts that it puts in scopes of its own.
///
/// ```
/// use tapeflow::{self as tf, Variable};
///
/// let devices = tf::config::list_devices();
/// let best = devices.get(1).filter(|gpu| !gpu.is_emulated).unwrap_or(&devices[0]);
/// let y = tf::device(best.device, || {
///     let w = Variable::new([[1.0f32, 2.0], [3.0, 4.0]])?;
///     Ok(tf::matmul(&w, &w))
/// })?;
///
/// assert_eq!(y.device(), best.device);
/// assert_eq!(y.to_vec::<f32>()?, [7.0, 10.0, 15.0, 22.0]);
/// # Ok::<(), tf::Error>(())
/// ```
pub fn device<R>(device: Device, body: impl FnOnce() -> Result<R>) -> Result<R> {
    device.check()?;
    within(Some(device), body)
}

/// Runs `body`, in which an op that has no kernel for its GPU is an error, where it would otherwise
/// run on the CPU.
pub fn with_strict_placement<R>(body: impl FnOnce() -> R) -> R {
    scoped::with(&IS_STRICT, true, body)
}

/// The device of the innermost scope. A build without GPUs need not look.
#[inline]
pub(crate) fn scope() -> Option<Device> {
    if cfg!(feature = "gpu") { SCOPE.get() } else { None }
}

/// Runs `body` in a scope of `device`, or outside all.
#[inline]
pub(crate) fn within<R>(device: Option<Device>, body: impl FnOnce() -> R) -> R {
    if cfg!(feature = "gpu") { scoped::with(&SCOPE, device, body) } else { body() }
}

/// Runs `body` on the CPU, for arithmetic whose results the host needs.
pub(crate) fn on_host<R>(body: impl FnOnce() -> R) -> R {
    within(Some(Device::Cpu), body)
}

/// What became of an op that was given to a GPU.
#[derive(Clone, Copy, PartialEq)]
#[cfg_attr(not(feature = "gpu"), expect(dead_code))]
pub(crate) enum Placement {
    Gpu,
    /// It ran on the CPU, for want of a kernel.
    Fallback,
}

/// As [`evaluate`](crate::op::evaluate), on `device`.
pub(crate) fn evaluate_on(
    device: Device,
    op: &dyn Op,
    inputs: &mut [Tensor],
) -> Result<Several<Tensor>> {
    let specs = inferred(op, inputs)?;
    run_on(device, op, inputs, &specs)
}

/// As [`run_checked`], on `device`.
pub(crate) fn run_on(
    device: Device,
    op: &dyn Op,
    inputs: &mut [Tensor],
    outputs: &[TensorSpec],
) -> Result<Several<Tensor>> {
    within(Some(device), || match gpu::open(device)? {
        Some(gpu) if !stays_on_host(op, inputs, outputs) => {
            let (outputs, placement) = gpu.run(op, inputs, outputs)?;
            profiler::note(placement);
            Ok(outputs)
        }
        _ => run_checked(op, inputs, outputs),
    })
}

/// Fails if ops may not fall back from `device`.
#[cfg_attr(not(feature = "gpu"), expect(dead_code))]
pub(super) fn check_fallback(device: Device) -> Result<()> {
    ensure!(
        !IS_STRICT.get(),
        Unsupported,
        "there is no kernel for this on {device}, and placement is strict"
    );
    Ok(())
}

/// Whether a GPU has nothing to do for `op`, or only work whose results the host will need: the
/// arithmetic of sizes, indices, counters and rates.
fn stays_on_host(op: &dyn Op, inputs: &[Tensor], outputs: &[TensorSpec]) -> bool {
    const MOST_FLAGS: usize = 64;
    let is_bookkeeping = |spec: &TensorSpec| {
        let most = if spec.dtype == DType::Bool { MOST_FLAGS } else { 1 };
        spec.dtype.is_integer() || spec.shape.len().is_some_and(|len| len <= most)
    };
    let is_hosts = |x: &Tensor| x.device() == Device::Cpu && is_bookkeeping(x.spec_unchecked());
    op.only_manages()
        || outputs.iter().all(|spec| spec.shape.len() == Some(0))
        || inputs.iter().all(is_hosts) && outputs.iter().all(is_bookkeeping)
}
