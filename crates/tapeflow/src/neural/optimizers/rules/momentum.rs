//! The optimizers that keep at most a velocity.

use super::super::limits::{below_one, positive_share, share};
use super::super::rule::{Rule, Slot, Step};
use super::parts::{optimizer, slots_if};
use crate::math::sign;
use crate::{Result, Tensor, Variable};

optimizer! {
    /// Gradient descent. With momentum, its slot is `momentum`.
    Sgd(SgdRule) {
        /// The share of the last step that the next one repeats.
        momentum: f64 = 0.0, below_one;
        /// Whether to use Nesterov's momentum.
        nesterov: bool = false;
    }
}

impl Rule for SgdRule {
    fn slots(&self, _: &Variable) -> Vec<Slot> {
        slots_if([("momentum", self.momentum != 0.0)])
    }

    fn update(&self, step: Step, slots: &mut [Tensor]) -> Result<Tensor> {
        let descent = step.gradient * step.learning_rate;
        let [velocity] = slots else { return Ok(step.weight - descent) };
        *velocity = &*velocity * self.momentum - &descent;
        Ok(match self.nesterov {
            true => step.weight + (&*velocity * self.momentum - descent),
            false => step.weight + &*velocity,
        })
    }

    fn hyperparameters(&self) -> Vec<(&'static str, f64)> {
        vec![("momentum", self.momentum)]
    }
}

optimizer! {
    /// Lion, of Chen and others, which moves each weight by the learning rate, in the direction of
    /// its momentum. Its slot is `momentum`.
    Lion(LionRule) {
        /// The share of the momentum in the direction of a step. The gradient has the rest.
        beta_1: f64 = 0.9, positive_share;
        /// The decay of the momentum.
        beta_2: f64 = 0.99, share;
    }
}

impl Rule for LionRule {
    fn slots(&self, _: &Variable) -> Vec<Slot> {
        vec![Slot::new("momentum")]
    }

    fn update(&self, step: Step, slots: &mut [Tensor]) -> Result<Tensor> {
        let blend = |beta: f64| &slots[0] * beta + &step.gradient * (1.0 - beta);
        let weight = step.weight - sign(blend(self.beta_1)) * step.learning_rate;
        slots[0] = blend(self.beta_2);
        Ok(weight)
    }
}
