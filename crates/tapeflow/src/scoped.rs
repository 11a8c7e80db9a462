//! Settings that last for a call, and are put back even if it panics.

use std::cell::Cell;
use std::thread::LocalKey;

/// Calls its function when it is dropped.
pub(crate) struct Defer<F: FnMut()>(pub(crate) F);

impl<F: FnMut()> Drop for Defer<F> {
    #[inline]
    fn drop(&mut self) {
        self.0();
    }
}

/// Runs `body` with `setting` changed to `value`.
#[inline]
pub(crate) fn with<T: Default, R>(
    setting: &'static LocalKey<Cell<T>>,
    value: T,
    body: impl FnOnce() -> R,
) -> R {
    let mut previous = setting.replace(value);
    let _restore = Defer(|| setting.set(std::mem::take(&mut previous)));
    body()
}

/// A copy of a setting that is not `Copy`.
pub(crate) fn get<T: Default + Clone>(setting: &'static LocalKey<Cell<T>>) -> T {
    let value = setting.take();
    setting.set(value.clone());
    value
}
