//! Kernels for the activations, which are built on an exponential.
//!
//! Such a formula is one long chain of steps, each waiting for the last, and a processor sees too few
//! elements ahead to keep busy. So each stage is a short loop of its own over a run of elements.

use std::marker::PhantomData;

use bytemuck::{bytes_of, pod_read_unaligned};

use super::exponential::{Exponential, Reduced, Staged};
use super::format::Format;
use super::loops::{RealKernels, revise};
use crate::map::Kernel;
use crate::simd::vectorized;

/// The elements that go through a stage together.
const RUN: usize = 64;

impl RealKernels {
    pub(super) const fn in_stages<F: Staged<f32> + Staged<f64>>() -> Self {
        Self { single: &InStages::<F, f32>(PhantomData), double: &InStages::<F, f64>(PhantomData) }
    }
}

struct InStages<F, T>(PhantomData<fn(F, T)>);

impl<F: Staged<T>, T: Format> Kernel for InStages<F, T> {
    fn run(&self, inputs: &[&[u8]], out: &mut [u8]) {
        let (input, bytes) = (inputs[0], RUN * size_of::<T>());
        let whole = out.len() - out.len() % bytes;
        let (runs, rest) = out.split_at_mut(whole);
        if whole > 0 {
            vectorized(
                #[inline(always)]
                || {
                    for (input, out) in input.chunks_exact(bytes).zip(runs.chunks_exact_mut(bytes))
                    {
                        Self::run_stages(input, out);
                    }
                },
            );
        }
        let input = &input[whole..];
        vectorized(
            #[inline(always)]
            move || {
                revise(
                    (input, input),
                    rest,
                    #[inline(always)]
                    |_, x, _| F::at(x),
                )
            },
        );
    }
}

impl<F: Staged<T>, T: Format> InStages<F, T> {
    /// For [`RUN`] elements.
    #[inline(always)]
    fn run_stages(input: &[u8], out: &mut [u8]) {
        let (x, [mut shifted, mut rest, mut result]): ([T; RUN], _) =
            (pod_read_unaligned(input), [[T::ZERO; RUN]; 3]);
        for i in 0..RUN {
            Reduced { shifted: shifted[i], rest: rest[i] } = F::exponent(x[i]);
        }
        for rest in &mut rest {
            *rest = Reduced { shifted: T::ZERO, rest: *rest }.raised_by(T::SERIES.exp).growth;
        }
        for i in 0..RUN {
            result[i] = F::finish(x[i], Exponential { shifted: shifted[i], growth: rest[i] });
        }
        out.copy_from_slice(bytes_of(&result));
    }
}
