//! Attention for a single query, as in each step of generation. In a block it would fill one lane
//! of many, so here the lanes go along the depth and along the keys.

use super::{Attention, Head, Result};
use crate::Real;
use crate::gemm::{Matrix, Multiply, Store, gemm};
use crate::math::Elementary;
use crate::simd::{fold_pairs, vectorized_for};

impl Attention {
    pub(super) fn forward_single<T: Real + Multiply>(
        &self,
        head: &Head<T>,
        weights: &mut [T],
        out: &mut [T],
    ) -> Result {
        let (seen, depth, sharpness) = (self.keys_within_reach(1), self.depth, self.scale::<T>());
        let shows = |key| head.mask.is_none_or(|mask| mask.shows(0, key));
        if !(0..seen).any(shows) {
            out.fill(T::ZERO);
            return Ok(());
        }
        let (query, weights) = (&head.queries[..depth], &mut weights[..seen]);
        let total = vectorized_for::<T, _>(
            #[inline(always)]
            || {
                let mut max = T::LOWEST;
                for (key, score) in weights.iter_mut().enumerate() {
                    let own = &head.keys[key * depth..][..depth];
                    *score = match shows(key) {
                        true => fold_pairs(query, own, T::ZERO, T::times, T::plus),
                        false => T::LOWEST,
                    };
                    max = if *score > max { *score } else { max };
                }
                for score in &mut *weights {
                    *score = Elementary::exp((*score - max) * sharpness);
                }
                fold_pairs(weights, weights, T::ZERO, |weight, _| weight, T::plus)
            },
        );
        let values = Matrix::new(head.values, seen, self.features);
        gemm(Matrix::new(weights, 1, seen), values, out, Store::Overwrite)?;
        out.iter_mut().for_each(|value| *value /= total);
        Ok(())
    }
}
