//! The optimizers that treat a weight as a matrix.

use super::super::limits::{below_one, finite, not_negative, not_positive, positive};
use super::super::rule::{Rule, Slot, Step};
use super::adam::AdamRule;
use super::parts::optimizer;
use crate::math::*;
use crate::{Result, Tensor, Variable, expand_dims, keep_dims, matmul, transpose};

/// The sizes of `variable`, if it declares them all.
fn sizes(variable: &Variable) -> &[usize] {
    variable.shape().and_then(|shape| shape.known()).unwrap_or_default()
}

optimizer! {
    /// Adafactor, of Shazeer and Stern, which needs little memory. For a matrix it keeps the mean
    /// squares of only the rows and the columns, in the slots `r` and `c`. For a vector it keeps `v`.
    ///
    /// The learning rate is relative to the size of the weight, and at most 1/√step. Keras holds it
    /// to that whatever its `relative_step` says, so there is no such option.
    Adafactor(AdafactorRule) {
        /// The mean squares take in a share of the step's number to this power.
        beta_2_decay: f64 = -0.8, not_positive;
        /// Added to the gradient's square.
        epsilon_1: f64 = 1e-30, not_negative;
        /// The least size that a weight is taken to have.
        epsilon_2: f64 = 1e-3, not_negative;
        /// The largest root mean square of a step, before the learning rate.
        clip_threshold: f64 = 1.0, positive;
    }
}

impl Rule for AdafactorRule {
    fn slots(&self, variable: &Variable) -> Vec<Slot> {
        let [batch @ .., rows, columns] = sizes(variable) else { return vec![Slot::new("v")] };
        let slot = |name, size: usize| Slot::new(name).shape([batch, &[size]].concat());
        vec![slot("r", *rows), slot("c", *columns)]
    }

    fn update(&self, step: Step, slots: &mut [Tensor]) -> Result<Tensor> {
        let Step { weight, gradient, learning_rate, number, .. } = step;
        let rms = |x: &Tensor| sqrt(reduce_mean(square(x), ..));
        let fresh = pow(&number, self.beta_2_decay);
        let blend = |slot: &mut Tensor, x: Tensor| {
            *slot = (1 - &fresh) * &*slot + &fresh * x;
            slot.clone()
        };
        let squares = square(&gradient) + self.epsilon_1;
        let mean_square = if let [rows, columns] = slots {
            let rows = blend(rows, reduce_mean(&squares, -1));
            let shares = divide_no_nan(&rows, reduce_mean(&rows, keep_dims(-1)));
            expand_dims(shares, -1) * expand_dims(blend(columns, reduce_mean(squares, -2)), -2)
        } else {
            blend(&mut slots[0], squares)
        };
        let direction = divide_no_nan(gradient, sqrt(mean_square));
        let rate = maximum(rms(&weight), self.epsilon_2) * minimum(learning_rate, rsqrt(number));
        Ok(weight - &direction * (rate / maximum(rms(&direction) / self.clip_threshold, 1)))
    }
}

optimizer! {
    /// Muon, of Jordan and others, which steps a matrix along its momentum made nearly orthogonal.
    /// That is in the slot `momentum`, and its weight decay is 0.004 by default.
    ///
    /// Variables that are not matrices, and those that are excluded, take the steps of
    /// [`AdamW`](super::AdamW), with its slots.
    Muon(MuonRule), decay 0.004 {
        /// The share of the momentum that a step keeps.
        momentum: f64 = 0.95, below_one;
        /// Whether to use Nesterov's momentum.
        nesterov: bool = true;
        /// The Newton–Schulz iterations that make the momentum orthogonal.
        ns_steps: usize = 5;
        /// The coefficient of the first power in an iteration.
        muon_a: f64 = 3.4445, finite;
        /// That of the third power.
        muon_b: f64 = -4.775, finite;
        /// That of the fifth power.
        muon_c: f64 = 2.0315, finite;
        /// The root mean square that a step is scaled to, before the learning rate, so that rates
        /// for AdamW carry over.
        rms_rate: Option<f64> = Some(0.2), any_rate;
        /// Variables to leave to AdamW, such as those of the last layer.
        exclude_layers: Vec<Variable> = Vec::new();
        /// Whether to leave variables with `embedding` in their names to AdamW.
        exclude_embeddings: bool = true;
        /// AdamW's [`beta_1`](super::Adam::beta_1).
        adam_beta_1: f64 = 0.9, below_one;
        /// AdamW's [`beta_2`](super::Adam::beta_2).
        adam_beta_2: f64 = 0.999, below_one;
        /// AdamW's [`epsilon`](super::Adam::epsilon).
        epsilon: f64 = 1e-7, not_negative;
        /// AdamW's weight decay.
        adam_weight_decay: f64 = 0.004, not_negative;
        /// The factor on the learning rate of AdamW's steps.
        adam_lr_ratio: f64 = 1.0, not_negative;
    }
}

fn any_rate(name: &str, rate: Option<f64>) -> Result<()> {
    rate.map_or(Ok(()), |rate| not_negative(name, rate))
}

impl MuonRule {
    fn adam(&self) -> AdamRule {
        let (beta_1, beta_2) = (self.adam_beta_1, self.adam_beta_2);
        AdamRule { beta_1, beta_2, epsilon: self.epsilon, amsgrad: false }
    }

    fn leaves_to_adam(&self, variable: &Variable) -> bool {
        sizes(variable).len() != 2
            || self.exclude_embeddings && variable.name().to_lowercase().contains("embedding")
            || self.exclude_layers.contains(variable)
    }

    /// `x`, which has no more rows than columns, with its singular values brought near 1.
    fn orthogonal(&self, x: Tensor) -> Tensor {
        let start = &x / (sqrt(reduce_sum(square(&x), ..)) + 1e-7);
        (0..self.ns_steps).fold(start, |x, _| {
            let gram = matmul(&x, transpose(&x, [1, 0]));
            let polynomial = &gram * self.muon_b + matmul(&gram * self.muon_c, &gram);
            &x * self.muon_a + matmul(polynomial, &x)
        })
    }
}

impl Rule for MuonRule {
    fn slots(&self, variable: &Variable) -> Vec<Slot> {
        match self.leaves_to_adam(variable) {
            true => self.adam().slots(variable),
            false => vec![Slot::new("momentum")],
        }
    }

    fn update(&self, mut step: Step, slots: &mut [Tensor]) -> Result<Tensor> {
        let ([momentum], &[rows, columns]) = (&mut *slots, step.weight.dims().unwrap_or_default())
        else {
            step.learning_rate *= self.adam_lr_ratio;
            return self.adam().update(step, slots);
        };
        *momentum = &*momentum * self.momentum + &step.gradient;
        let mut direction = momentum.clone();
        if self.nesterov {
            direction = direction * self.momentum + step.gradient;
        }
        let wide = |x: Tensor| if rows > columns { transpose(x, [1, 0]) } else { x };
        let scale = self.rms_rate.map_or(1.0, |rate| rate * (rows.max(columns) as f64).sqrt());
        Ok(step.weight - wide(self.orthogonal(wide(direction))) * (step.learning_rate * scale))
    }

    fn weight_decay(&self, variable: &Variable) -> Option<f64> {
        self.leaves_to_adam(variable).then_some(self.adam_weight_decay)
    }
}
