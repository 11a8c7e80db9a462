//! Holds each fast kernel against a naive twin, on sizes that fit no vector, tile or block.

mod alignments;
mod epilogues;
mod gemm;
mod images;
mod layout;
#[cfg(feature = "linalg")]
mod linalg;
mod math;
mod overwrite;
mod philox;
mod rows;
mod ulps;
mod windows;

/// A seeded stream of test data.
struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.0 >> 33) as usize % bound
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Small whole numbers, whose sums and products are exact in any order.
    fn whole(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.below(9) as f32 - 4.0).collect()
    }

    fn fractions(&mut self, len: usize) -> Vec<f32> {
        (0..len).map(|_| self.below(1 << 20) as f32 / (1 << 18) as f32 - 2.0).collect()
    }
}

/// An output in which an element that the kernel skips will show.
fn stale(len: usize) -> Vec<f32> {
    vec![f32::NAN; len]
}

#[track_caller]
fn assert_close(found: &[f32], expected: &[f64], tolerance: f64) {
    assert_eq!(found.len(), expected.len());
    for (index, (&found, expected)) in found.iter().zip(expected).enumerate() {
        let error = (f64::from(found) - expected).abs();
        assert!(error <= tolerance * expected.abs().max(1.0), "[{index}]: {found} for {expected}");
    }
}

/// Three threads cut work unevenly, and exist even on one core.
fn use_three_threads() {
    tapeflow_kernels::threads::set_count(3);
}
