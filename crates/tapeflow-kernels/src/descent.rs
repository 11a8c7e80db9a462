//! The optimizers' updates, each in one pass over the weights.

use crate::Real;
use crate::parallel::for_rows;
use crate::simd::{fold_pairs, vectorized_for};

/// An update formula, with the slots that it keeps beside each weight. The formulas are Keras's.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Rule {
    /// Slots: the velocity, unless the momentum is 0.
    Sgd {
        /// The share of the velocity that a step keeps.
        momentum: f64,
        /// Whether to look one step ahead.
        nesterov: bool,
    },
    /// Slots: the means of the gradient and of its square, and for AMSGrad the latter's maximum.
    Adam {
        /// The decay of the gradient's mean.
        beta_1: f64,
        /// The decay of the square's mean.
        beta_2: f64,
        /// Added to the root.
        epsilon: f64,
        /// Whether to divide by the running maximum.
        amsgrad: bool,
    },
    /// Slots: the mean of the square; the mean, if centred; the velocity, unless the momentum is 0.
    RmsProp {
        /// The decay of both means.
        rho: f64,
        /// The share of the velocity that a step keeps.
        momentum: f64,
        /// Added under the root.
        epsilon: f64,
        /// Whether to divide by the deviation instead of the root mean square.
        centered: bool,
    },
    /// Slots: the sum of the squares.
    Adagrad {
        /// Added under the root.
        epsilon: f64,
    },
}

/// One step of an optimizer: the gradient is scaled and clipped, the weight decays, and the rule is
/// applied.
#[derive(Debug, Clone, Copy)]
pub struct Update {
    /// The formula.
    pub rule: Rule,
    /// Which step this is, counting from 1.
    pub number: i64,
    /// The learning rate.
    pub learning_rate: f64,
    /// The share of a weight that is lost, at a learning rate of 1.
    pub weight_decay: f64,
    /// The factor on the gradient.
    pub gradient_scale: f64,
    /// The largest size of an element of the gradient.
    pub gradient_limit: f64,
}

impl Update {
    /// Whether a weight whose gradient is zero stays as it is, slots included.
    pub fn leaves_idle_weights(&self) -> bool {
        let is_memoryless =
            matches!(self.rule, Rule::Sgd { momentum: 0.0, .. } | Rule::Adagrad { .. });
        is_memoryless && self.weight_decay == 0.0
    }

    /// Adam's learning rate, which makes up for its means starting at zero.
    pub fn unbiased_rate<T: Real>(&self, beta_1: f64, beta_2: f64) -> T {
        let unbias = |beta: f64| match T::of(beta) < T::ONE {
            true => T::ONE - T::of(beta).powf(T::of(self.number as f64)),
            // A beta may be so near 1 that it rounds to it.
            false => T::of(1.0 - beta.powf(self.number as f64)),
        };
        T::of(self.learning_rate) * unbias(beta_2).sqrt() / unbias(beta_1)
    }

    /// Updates `weights` and `slots`. Slots that the rule lacks are empty, and come last.
    pub fn apply<T: Real>(&self, gradient: &[T], weights: &mut [T], slots: [&mut [T]; 3]) {
        let ([a, b, c], len) = (slots, gradient.len());
        for_rows(((weights, a), (b, c)), len, 4 * len, |range, ((weights, a), (b, c))| {
            vectorized_for::<T, _>(
                #[inline(always)]
                || self.apply_here(&gradient[range], weights, a, b, c),
            );
        });
    }

    #[inline(always)]
    fn apply_here<T: Real>(
        &self,
        gradient: &[T],
        weights: &mut [T],
        a: &mut [T],
        b: &mut [T],
        c: &mut [T],
    ) {
        let rate = T::of(self.learning_rate);
        match self.rule {
            Rule::Sgd { momentum: 0.0, .. } => {
                self.each(gradient, weights, [], |g, []| (rate * g, []))
            }
            Rule::Sgd { momentum, nesterov } => {
                let momentum = T::of(momentum);
                self.each(gradient, weights, [a], |g, [velocity]| {
                    let velocity = momentum * velocity - rate * g;
                    (if nesterov { rate * g - momentum * velocity } else { -velocity }, [velocity])
                });
            }
            Rule::Adam { beta_1, beta_2, epsilon, amsgrad } => {
                let (rate, epsilon) = (self.unbiased_rate::<T>(beta_1, beta_2), T::of(epsilon));
                let (fresh_1, fresh_2) = (T::of(1.0 - beta_1), T::of(1.0 - beta_2));
                let means = |g: T, m: T, v: T| (m + (g - m) * fresh_1, v + (g * g - v) * fresh_2);
                if amsgrad {
                    self.each(gradient, weights, [a, b, c], |g, [m, v, peak]| {
                        let (m, v) = means(g, m, v);
                        let peak = peak.larger(v);
                        (rate * m / (peak.sqrt() + epsilon), [m, v, peak])
                    });
                } else {
                    self.each(gradient, weights, [a, b], |g, [m, v]| {
                        let (m, v) = means(g, m, v);
                        (rate * m / (v.sqrt() + epsilon), [m, v])
                    });
                }
            }
            Rule::RmsProp { rho, momentum, epsilon, centered } => {
                let (kept, fresh, epsilon) = (T::of(rho), T::of(1.0 - rho), T::of(epsilon));
                let (has_momentum, momentum) = (momentum != 0.0, T::of(momentum));
                let update = |g: T, [square, mean, velocity]: [T; 3]| {
                    let square = kept * square + fresh * g * g;
                    let mean = if centered { kept * mean + fresh * g } else { T::ZERO };
                    // Rounding can leave the variance of a steady gradient just below zero.
                    let variance = (square - mean * mean).larger(T::ZERO);
                    [square, mean, momentum * velocity + rate * g / (variance + epsilon).sqrt()]
                };
                match (centered, has_momentum) {
                    (false, false) => self.each(gradient, weights, [a], |g, [square]| {
                        let [square, _, step] = update(g, [square, T::ZERO, T::ZERO]);
                        (step, [square])
                    }),
                    (true, false) => self.each(gradient, weights, [a, b], |g, [square, mean]| {
                        let [square, mean, step] = update(g, [square, mean, T::ZERO]);
                        (step, [square, mean])
                    }),
                    (false, true) => {
                        self.each(gradient, weights, [a, b], |g, [square, velocity]| {
                            let [square, _, step] = update(g, [square, T::ZERO, velocity]);
                            (step, [square, step])
                        })
                    }
                    (true, true) => self.each(gradient, weights, [a, b, c], |g, slots| {
                        let slots = update(g, slots);
                        (slots[2], slots)
                    }),
                }
            }
            Rule::Adagrad { epsilon } => {
                let epsilon = T::of(epsilon);
                self.each(gradient, weights, [a], |g, [sum]| {
                    let sum = sum + g * g;
                    (rate * g / (sum + epsilon).sqrt(), [sum])
                });
            }
        }
    }

    /// The loop: `rule` maps a gradient and its slots to what the weight loses and the new slots.
    #[inline(always)]
    fn each<T: Real, const N: usize>(
        &self,
        gradient: &[T],
        weights: &mut [T],
        slots: [&mut [T]; N],
        rule: impl Fn(T, [T; N]) -> (T, [T; N]),
    ) {
        let len = gradient.len();
        let (weights, mut slots) = (&mut weights[..len], slots.map(|slot| &mut slot[..len]));
        let (scale, limit) = (T::of(self.gradient_scale), T::of(self.gradient_limit));
        let (decay, rate) = (T::of(self.weight_decay), T::of(self.learning_rate));
        for i in 0..len {
            let g = gradient[i] * scale;
            let g = if g > limit { limit } else { g };
            let g = if g < -limit { -limit } else { g };
            let (loss, updated) = rule(g, std::array::from_fn(|slot| slots[slot][i]));
            let decayed = if decay == T::ZERO { T::ZERO } else { weights[i] * decay * rate };
            weights[i] = weights[i] - decayed - loss;
            for (slot, value) in slots.iter_mut().zip(updated) {
                slot[i] = value;
            }
        }
    }
}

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
