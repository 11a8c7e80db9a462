//! The optimizers that divide each gradient by its size so far.

use super::super::limits::{below_one, not_negative, not_positive, share, sum_of_squares};
use super::super::rule::{Rule, Slot, Step};
use super::parts::{optimizer, slots_if, under_root};
use crate::math::*;
use crate::{Result, Tensor, Variable, clip_by_value, select};

/// Keeps the share `rho` of the running mean `slot`, fills the rest from `x`, and returns it.
fn blend(slot: &mut Tensor, x: &Tensor, rho: f64) -> Tensor {
    *slot = x * (1.0 - rho) + &*slot * rho;
    slot.clone()
}

optimizer! {
    /// RMSprop. Its slots are `rms`, `mg` if it is centred, and `momentum` if it has that.
    RmsProp(RmsPropRule) {
        /// The decay of the mean of the gradient's square.
        rho: f64 = 0.9, below_one;
        /// The share of the last step that the next one repeats.
        momentum: f64 = 0.0, below_one;
        /// Added under the root.
        epsilon: f64 = 1e-7, not_negative;
        /// Whether to divide by the gradient's deviation and not its root mean square.
        centered: bool = false;
    }
}

impl Rule for RmsPropRule {
    fn slots(&self, _: &Variable) -> Vec<Slot> {
        slots_if([("rms", true), ("mg", self.centered), ("momentum", self.momentum != 0.0)])
    }

    fn update(&self, step: Step, slots: &mut [Tensor]) -> Result<Tensor> {
        let Step { weight, gradient, learning_rate, .. } = step;
        // The gradient is not squared first, since its square alone may overflow.
        slots[0] = &gradient * (1.0 - self.rho) * &gradient + &slots[0] * self.rho;
        let mut variance = slots[0].clone();
        if self.centered {
            // Rounding can leave the variance of a steady gradient just below zero.
            variance = maximum(variance - square(blend(&mut slots[1], &gradient, self.rho)), 0);
        }
        let size = sqrt(variance + under_root(self.epsilon));
        let mut descent = gradient * learning_rate / size;
        if let Some(velocity) = slots.get_mut(1 + usize::from(self.centered)) {
            descent += &*velocity * self.momentum;
            *velocity = descent.clone();
        }
        Ok(weight - descent)
    }

    fn hyperparameters(&self) -> Vec<(&'static str, f64)> {
        vec![("rho", self.rho), ("momentum", self.momentum)]
    }
}

optimizer! {
    /// Adagrad, of Duchi, Hazan and Singer. Its slot is `accumulator`.
    Adagrad(AdagradRule) {
        /// What the sum of squares starts from.
        initial_accumulator_value: f64 = 0.1, sum_of_squares;
        /// Added under the root.
        epsilon: f64 = 1e-7, not_negative;
    }
}

impl Rule for AdagradRule {
    fn slots(&self, _: &Variable) -> Vec<Slot> {
        vec![Slot::new("accumulator").initial_value(self.initial_accumulator_value)]
    }

    fn update(&self, step: Step, slots: &mut [Tensor]) -> Result<Tensor> {
        slots[0] += square(&step.gradient);
        let size = sqrt(&slots[0] + under_root(self.epsilon));
        Ok(step.weight - step.gradient * step.learning_rate / size)
    }
}

optimizer! {
    /// Adadelta, of Zeiler, whose own learning rate is 1. Its slots are `accum_grad` and `accum_var`.
    Adadelta(AdadeltaRule) {
        /// The decay of the mean squares of the gradient and of the step.
        rho: f64 = 0.95, share;
        /// Added under both roots.
        epsilon: f64 = 1e-7, not_negative;
    }
}

impl Rule for AdadeltaRule {
    fn slots(&self, _: &Variable) -> Vec<Slot> {
        vec![Slot::new("accum_grad"), Slot::new("accum_var")]
    }

    fn update(&self, step: Step, slots: &mut [Tensor]) -> Result<Tensor> {
        let root = |mean_square: &Tensor| sqrt(mean_square + under_root(self.epsilon));
        let size = root(&blend(&mut slots[0], &square(&step.gradient), self.rho));
        let descent = root(&slots[1]) * step.gradient / size;
        blend(&mut slots[1], &square(&descent), self.rho);
        Ok(step.weight - descent * step.learning_rate)
    }
}

optimizer! {
    /// FTRL-Proximal, of McMahan and others, for wide and sparse linear models. Its slots are
    /// `accumulator` and `linear`.
    Ftrl(FtrlRule) {
        /// The power of the sum of squares by which the rate falls. With 0, it stays as it is.
        learning_rate_power: f64 = -0.5, not_positive;
        /// What the sum of squares starts from.
        initial_accumulator_value: f64 = 0.1, sum_of_squares;
        /// The L1 penalty, which makes weights exactly 0.
        l1_regularization_strength: f64 = 0.0, not_negative;
        /// The L2 penalty that steadies the steps.
        l2_regularization_strength: f64 = 0.0, not_negative;
        /// The L2 penalty that is added to the gradient.
        l2_shrinkage_regularization_strength: f64 = 0.0, not_negative;
        /// Added to the power of the sum of squares.
        beta: f64 = 0.0, not_negative;
    }
}

impl Rule for FtrlRule {
    fn slots(&self, _: &Variable) -> Vec<Slot> {
        let accumulator = Slot::new("accumulator").initial_value(self.initial_accumulator_value);
        vec![accumulator, Slot::new("linear")]
    }

    fn update(&self, step: Step, slots: &mut [Tensor]) -> Result<Tensor> {
        let Step { weight, gradient, learning_rate, .. } = step;
        // The formula divides by the rate, which is 0 where a warm-up starts.
        let moves = greater(&learning_rate, 0);
        let rate = select(&moves, learning_rate, 1);
        let power = |sum: &Tensor| match self.learning_rate_power {
            -0.5 => sqrt(sum),
            exponent => pow(sum, -exponent),
        };
        let before = power(&slots[0]);
        slots[0] += square(&gradient);
        let after = power(&slots[0]);

        let shrunk = gradient + &weight * (2.0 * self.l2_shrinkage_regularization_strength);
        let linear = &slots[1] + (shrunk - (&after - before) / &rate * &weight);
        let quadratic = after / &rate + (self.beta / rate + 2.0 * self.l2_regularization_strength);
        let l1 = self.l1_regularization_strength;
        let best = divide_no_nan(clip_by_value(&linear, -l1, l1) - &linear, quadratic);
        slots[1] = select(&moves, linear, &slots[1]);
        Ok(select(moves, best, weight))
    }
}
