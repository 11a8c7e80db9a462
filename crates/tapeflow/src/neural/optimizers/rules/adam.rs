//! Adam and its relatives.

use super::super::limits::{below_one, not_negative, positive_share};
use super::super::rule::{Rule, Slot, Step};
use super::parts::{beside_root, moments, optimizer, progress, slots_if, track};
use crate::math::*;
use crate::{Result, Tensor, Variable, select};

fn m_and_v() -> Vec<Slot> {
    vec![Slot::new("m"), Slot::new("v")]
}

/// The root of the mean square `v` after the correction of its bias, plus `epsilon`.
fn corrected_size(v: Tensor, beta_2: f64, number: &Tensor, epsilon: f64) -> Tensor {
    sqrt(v / progress(beta_2, number)) + beside_root(epsilon)
}

optimizer! {
    /// Adam, of Kingma and Ba. Its slots are `m`, `v` and, for AMSGrad, `vhat`.
    Adam(AdamRule) {
        /// The decay of the gradient's mean.
        beta_1: f64 = 0.9, below_one;
        /// The decay of the mean of its square.
        beta_2: f64 = 0.999, below_one;
        /// Added to the root of that mean, before the correction of its bias.
        epsilon: f64 = 1e-7, not_negative;
        /// Whether to divide by the largest such mean so far.
        amsgrad: bool = false;
    }
}

impl Rule for AdamRule {
    fn slots(&self, _: &Variable) -> Vec<Slot> {
        slots_if([("m", true), ("v", true), ("vhat", self.amsgrad)])
    }

    fn update(&self, step: Step, slots: &mut [Tensor]) -> Result<Tensor> {
        let Step { weight, gradient, learning_rate, number, .. } = step;
        let rate =
            learning_rate * sqrt(progress(self.beta_2, &number)) / progress(self.beta_1, &number);
        let [m, mut v] = moments(slots, &gradient, [self.beta_1, self.beta_2]);
        if let Some(peak) = slots.get_mut(2) {
            v = maximum(v, &*peak);
            *peak = v.clone();
        }
        let size = sqrt(v) + beside_root(self.epsilon);
        Ok(weight - m * rate / size)
    }

    fn hyperparameters(&self) -> Vec<(&'static str, f64)> {
        vec![("beta_1", self.beta_1), ("beta_2", self.beta_2)]
    }
}

optimizer! {
    /// [`Adam`] with decoupled weight decay, of Loshchilov and Hutter. The decay is 0.004 by default.
    AdamW(AdamWRule), decay 0.004 {
        /// As [`Adam::beta_1`].
        beta_1: f64 = 0.9, below_one;
        /// As [`Adam::beta_2`].
        beta_2: f64 = 0.999, below_one;
        /// As [`Adam::epsilon`].
        epsilon: f64 = 1e-7, not_negative;
        /// As [`Adam::amsgrad`].
        amsgrad: bool = false;
    }
}

impl AdamWRule {
    fn adam(&self) -> AdamRule {
        let Self { beta_1, beta_2, epsilon, amsgrad } = *self;
        AdamRule { beta_1, beta_2, epsilon, amsgrad }
    }
}

impl Rule for AdamWRule {
    fn slots(&self, variable: &Variable) -> Vec<Slot> {
        self.adam().slots(variable)
    }

    fn update(&self, step: Step, slots: &mut [Tensor]) -> Result<Tensor> {
        self.adam().update(step, slots)
    }

    fn hyperparameters(&self) -> Vec<(&'static str, f64)> {
        self.adam().hyperparameters()
    }
}

optimizer! {
    /// [`Adam`] with the maximum norm, of Kingma and Ba. Its slots are `m` and `v`.
    Adamax(AdamaxRule) {
        /// The decay of the gradient's mean.
        beta_1: f64 = 0.9, below_one;
        /// The decay of its largest size.
        beta_2: f64 = 0.999, below_one;
        /// Added to that size.
        epsilon: f64 = 1e-7, not_negative;
    }
}

impl Rule for AdamaxRule {
    fn slots(&self, _: &Variable) -> Vec<Slot> {
        m_and_v()
    }

    fn update(&self, step: Step, slots: &mut [Tensor]) -> Result<Tensor> {
        let rate = step.learning_rate / progress(self.beta_1, &step.number);
        let m = track(&mut slots[0], &step.gradient, self.beta_1);
        slots[1] = maximum(&slots[1] * self.beta_2, abs(step.gradient));
        Ok(step.weight - m * rate / (&slots[1] + beside_root(self.epsilon)))
    }
}

optimizer! {
    /// [`Adam`] with Nesterov's momentum, of Dozat. Its slots are `m`, `v`, and the scalar
    /// `momentum_product`.
    Nadam(NadamRule) {
        /// As [`Adam::beta_1`].
        beta_1: f64 = 0.9, below_one;
        /// As [`Adam::beta_2`].
        beta_2: f64 = 0.999, below_one;
        /// Added to the root of the mean square, after the correction of its bias.
        epsilon: f64 = 1e-7, not_negative;
    }
}

impl Rule for NadamRule {
    fn slots(&self, _: &Variable) -> Vec<Slot> {
        [m_and_v(), vec![Slot::new("momentum_product").shape([]).initial_value(1.0)]].concat()
    }

    fn update(&self, step: Step, slots: &mut [Tensor]) -> Result<Tensor> {
        let Step { weight, gradient, learning_rate, number, .. } = step;
        let [now, next] = [0, 1].map(|ahead| (1 - pow(0.96, &number + ahead) / 2) * self.beta_1);
        slots[2] *= &now;
        let (of_mean, of_gradient) = (&next / (1 - &slots[2] * &next), (1 - now) / (1 - &slots[2]));
        let [m, v] = moments(slots, &gradient, [self.beta_1, self.beta_2]);
        let size = corrected_size(v, self.beta_2, &number, self.epsilon);
        Ok(weight - (m * of_mean + gradient * of_gradient) * learning_rate / size)
    }
}

optimizer! {
    /// LAMB, of You and others: [`Adam`], with each variable's step scaled to the variable's own
    /// norm. Its slots are `m` and `v`.
    Lamb(LambRule) {
        /// As [`Adam::beta_1`].
        beta_1: f64 = 0.9, below_one;
        /// As [`Adam::beta_2`].
        beta_2: f64 = 0.999, below_one;
        /// As [`Nadam::epsilon`].
        epsilon: f64 = 1e-7, not_negative;
    }
}

impl Rule for LambRule {
    fn slots(&self, _: &Variable) -> Vec<Slot> {
        m_and_v()
    }

    fn update(&self, step: Step, slots: &mut [Tensor]) -> Result<Tensor> {
        let Step { weight, gradient, learning_rate, number, .. } = step;
        let [m, v] = moments(slots, &gradient, [self.beta_1, self.beta_2]);
        let size = corrected_size(v, self.beta_2, &number, self.epsilon);
        let direction = m / progress(self.beta_1, &number) / size;
        let [own, of_step] = [&weight, &direction].map(|x| sqrt(reduce_sum(square(x), ..)));
        let trust = divide_no_nan(own, of_step);
        Ok(weight - direction * (select(equal(&trust, 0), 1, &trust) * learning_rate))
    }
}

optimizer! {
    /// Schedule-free AdamW, of Defazio and others, as Keras has it: the weights are the points at
    /// which it takes gradients, between its iterates and their mean. Its slots are `z`, for the
    /// iterates, and `v`.
    ///
    /// Keras 3.16 on TensorFlow gives other values: it reads the new iterate where its formula has
    /// the old one.
    ScheduleFreeAdamW(ScheduleFreeRule) {
        /// The share of the iterates' mean in the weights.
        beta_1: f64 = 0.9, positive_share;
        /// As [`Adam::beta_2`].
        beta_2: f64 = 0.999, below_one;
        /// As [`Nadam::epsilon`].
        epsilon: f64 = 1e-8, not_negative;
        /// The steps over which the learning rate rises to its value.
        warmup_steps: u64 = 0;
    }
}

impl Rule for ScheduleFreeRule {
    fn slots(&self, _: &Variable) -> Vec<Slot> {
        vec![Slot::new("z"), Slot::new("v")]
    }

    fn update(&self, step: Step, slots: &mut [Tensor]) -> Result<Tensor> {
        let Step { weight, gradient, learning_rate, number, undecayed_weight } = step;
        let rate = learning_rate * minimum(&number / self.warmup_steps.max(1) as f64, 1);
        // The iterates start from the weights as the first step finds them.
        let is_new = logical_and(equal(&slots[0], 0), equal(&slots[1], 0));
        let z = select(is_new, undecayed_weight, &slots[0]);
        let mean = (weight - &z * (1.0 - self.beta_1)) / self.beta_1;

        let v = track(&mut slots[1], &square(&gradient), self.beta_2);
        let size = corrected_size(v, self.beta_2, &number, self.epsilon);
        slots[0] = z - gradient * rate / size;
        let mean = (&slots[0] - &mean) / number + mean;
        Ok(mean * self.beta_1 + &slots[0] * (1.0 - self.beta_1))
    }
}
