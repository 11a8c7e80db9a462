//! Kernels that take more than one pass over their block.

use std::marker::PhantomData;

use bytemuck::{Pod, pod_read_unaligned};

use crate::Real;
use crate::map::Kernel;
use crate::simd::vectorized;

/// One function's kernel for each real type.
pub struct RealKernels {
    /// The kernel for `f32`.
    pub single: &'static dyn Kernel,
    /// The kernel for `f64`.
    pub double: &'static dyn Kernel,
}

impl RealKernels {
    pub(super) const fn of<F: Mostly<f32> + Mostly<f64>>() -> Self {
        Self {
            single: &TwoPasses::<F, f32>(PhantomData),
            double: &TwoPasses::<F, f64>(PhantomData),
        }
    }
}

/// A function whose branch-free formula serves all but rare arguments.
pub(super) trait Mostly<T>: 'static {
    /// Whether the formula fails for `x`.
    fn is_rare(x: T) -> bool;
    /// The formula.
    fn usual(x: T) -> T;
    /// The scalar function for the rest.
    fn rare(x: f64) -> f64;
}

/// Takes a whole block through the formula, and then redoes just the rare elements, if there are
/// any. So no result depends on its neighbours.
struct TwoPasses<F, T>(PhantomData<fn(F, T)>);

impl<F: Mostly<T>, T: Real> Kernel for TwoPasses<F, T> {
    fn run(&self, inputs: &[&[u8]], out: &mut [u8]) {
        let input = inputs[0];
        vectorized(
            #[inline(always)]
            move || {
                let mut has_rare = false;
                revise(
                    (input, input),
                    out,
                    #[inline(always)]
                    |_, x, _| {
                        has_rare |= F::is_rare(x);
                        F::usual(x)
                    },
                );
                if has_rare {
                    Self::redo_rare(input, out);
                }
            },
        );
    }
}

impl<F: Mostly<T>, T: Real> TwoPasses<F, T> {
    #[cold]
    #[inline(never)]
    fn redo_rare(input: &[u8], out: &mut [u8]) {
        let redo = |old, x: T, _| if F::is_rare(x) { T::of(F::rare(x.widened())) } else { old };
        revise((input, input), out, redo);
    }
}

/// The elements in `bytes`.
#[inline(always)]
pub(super) fn elements<T: Pod>(bytes: &[u8]) -> impl Iterator<Item = T> {
    bytes.chunks_exact(size_of::<T>()).map(pod_read_unaligned)
}

/// Replaces each element of `out` with `function` of it and of the same element of each input.
#[inline(always)]
pub(super) fn revise<T: Pod>(
    (first, second): (&[u8], &[u8]),
    out: &mut [u8],
    mut function: impl FnMut(T, T, T) -> T,
) {
    assert!(first.len() == out.len() && second.len() == out.len());
    // With iterators, setting up the loop stays a call, which is most of the time for a scalar.
    let (len, out) = (out.len() / size_of::<T>(), out.as_mut_ptr().cast::<T>());
    let (first, second) = (first.as_ptr().cast::<T>(), second.as_ptr().cast::<T>());
    for i in 0..len {
        // SAFETY: all three slices have room for `len` elements. A `Pod` has no padding, and any
        // bytes are a valid one.
        unsafe {
            let (x, y) = (first.add(i).read_unaligned(), second.add(i).read_unaligned());
            out.add(i).write_unaligned(function(out.add(i).read_unaligned(), x, y));
        }
    }
}
