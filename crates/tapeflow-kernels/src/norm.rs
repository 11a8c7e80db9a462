//! The Euclidean norm of a whole array.

use crate::Real;
use crate::simd::{fold_pairs, vectorized_for};

/// The sum of the squares, in `f64`, where the squares of `f32` cannot overflow.
pub fn squared_norm<T: Real>(values: &[T]) -> f64 {
    const RUN: usize = 1024;
    let mut widened = [0.0; RUN];
    vectorized_for::<T, _>(
        #[inline(always)]
        || {
            let mut total = 0.0;
            for run in values.chunks(RUN) {
                let widened = &mut widened[..run.len()];
                widened.iter_mut().zip(run).for_each(|(wide, value)| *wide = value.widened());
                total += fold_pairs(widened, widened, 0.0, |a, b| a * b, |a, b| a + b);
            }
            total
        },
    )
}
