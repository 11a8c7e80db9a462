//! Attention by its definition, in double precision, for a head whose fast result is not finite.
//!
//! The fast kernel multiplies hidden keys and values by zero, which a NaN or an infinity survives,
//! and its scores can overflow. This one never reads what a query does not see.

use super::{Attention, Head};
use crate::Real;

impl Attention {
    #[cold]
    pub(super) fn forward_carefully<T: Real>(&self, head: &Head<T>, out: &mut [T]) {
        for (query, out) in out.chunks_exact_mut(self.features).enumerate() {
            let mut sums = vec![0.0; self.features];
            for (key, weight) in self.weights(head, query) {
                add_scaled(&mut sums, weight, row(head.values, key, self.features));
            }
            round_into(out, &sums);
        }
    }

    #[cold]
    pub(super) fn backward_carefully<T: Real>(
        &self,
        head: &Head<T>,
        dy: &[T],
        gradients: [&mut [T]; 3],
    ) {
        let Self { depth, features, .. } = *self;
        let [mut dq, mut dk, mut dv] = gradients.each_ref().map(|own| vec![0.0; own.len()]);
        for query in 0..self.queries {
            let dy = row(dy, query, features);
            // An output with no gradient may be padding, whose NaNs must not reach the gradients.
            if dy.iter().all(|&slope| slope == T::ZERO) {
                continue;
            }
            let weights = self.weights(head, query);
            let slope = |key| dot(dy, row(head.values, key, features));
            let expected: f64 = weights.iter().map(|&(key, weight)| weight * slope(key)).sum();
            for (key, weight) in weights {
                let of_score = weight * (slope(key) - expected) * self.scale::<f64>();
                add_scaled(&mut dq[query * depth..], of_score, row(head.keys, key, depth));
                add_scaled(&mut dk[key * depth..], of_score, row(head.queries, query, depth));
                add_scaled(&mut dv[key * features..], weight, dy);
            }
        }
        gradients.into_iter().zip([dq, dk, dv]).for_each(|(out, sums)| round_into(out, &sums));
    }

    /// The keys to which `query` gives any weight, each with that weight.
    fn weights<T: Real>(&self, head: &Head<T>, query: usize) -> Vec<(usize, f64)> {
        let own = row(head.queries, query, self.depth);
        let mut weights: Vec<_> = (0..self.keys_within_reach(query + 1))
            .filter(|&key| head.mask.is_none_or(|mask| mask.shows(query, key)))
            .map(|key| (key, dot(own, row(head.keys, key, self.depth)) * self.scale::<f64>()))
            .collect();
        let max = weights.iter().fold(f64::NEG_INFINITY, |max, &(_, score)| max.max(score));
        for (_, score) in &mut weights {
            *score = if *score == max { 1.0 } else { (*score - max).exp() };
        }
        let total: f64 = weights.iter().map(|(_, weight)| weight).sum();
        weights.iter_mut().for_each(|(_, weight)| *weight /= total);
        weights.retain(|&(_, weight)| weight != 0.0);
        weights
    }
}

fn row<T>(rows: &[T], index: usize, len: usize) -> &[T] {
    &rows[index * len..][..len]
}

fn dot<T: Real>(a: &[T], b: &[T]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a.widened() * b.widened()).sum()
}

fn add_scaled<T: Real>(sums: &mut [f64], factor: f64, terms: &[T]) {
    sums.iter_mut().zip(terms).for_each(|(sum, term)| *sum += factor * term.widened());
}

fn round_into<T: Real>(out: &mut [T], values: &[f64]) {
    out.iter_mut().zip(values).for_each(|(out, &value)| *out = T::of(value));
}
