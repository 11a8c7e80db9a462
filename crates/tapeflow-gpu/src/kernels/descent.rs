//! The optimizers' updates, each in one pass over the weights.

use tapeflow_kernels::descent::{Rule, Update};

use crate::shader::Shader;
use crate::{Array, Element, Gpu, Operand, Result};

/// `rule(i, g)` updates the slots, and returns what to subtract from the weight.
const UPDATE: &str = "
fn element(i: u32) {
    var g = select(gradient(i) / norm(0u) * p.most_norm, gradient(i), norm(0u) <= p.most_norm);
    g = select(select(g, p.most_value, g > p.most_value), -p.most_value, g < -p.most_value);
    let decayed = select(weight(i) * p.decay * p.rate, 0.0, p.decay == 0.0);
    set_weight(i, weight(i) - decayed - rule(i, g));
}";

const SGD: &str = "fn rule(i: u32, g: f32) -> f32 { return p.rate * g; }";

const MOMENTUM: &str = "
fn rule(i: u32, g: f32) -> f32 {
    let v = p.momentum * velocity(i) - p.rate * g;
    set_velocity(i, v);
    return select(-v, p.rate * g - p.momentum * v, p.is_nesterov == 1u);
}";

const ADAM: &str = "
fn rule(i: u32, g: f32) -> f32 {
    set_mean(i, mean(i) + (g - mean(i)) * p.fresh_1);
    set_square(i, square(i) + (g * g - square(i)) * p.fresh_2);
    set_peak(i, larger(peak(i), square(i)));
    return p.unbiased_rate * mean(i) / (sqrt(larger(peak(i), square(i))) + p.epsilon);
}";

const RMS_PROP: &str = "
fn rule(i: u32, g: f32) -> f32 {
    set_square(i, p.kept * square(i) + p.fresh * g * g);
    set_mean(i, p.kept * mean(i) + p.fresh * g);
    let variance = larger(square(i) - mean(i) * mean(i), 0.0);
    let loss = p.momentum * velocity(i) + p.rate * g / sqrt(variance + p.epsilon);
    set_velocity(i, loss);
    return loss;
}";

const ADAGRAD: &str = "
fn rule(i: u32, g: f32) -> f32 {
    set_square(i, square(i) + g * g);
    // The idle rows of a sparse gradient are zeros here, and stay as they are even with no epsilon.
    return select(p.rate * g / sqrt(square(i) + p.epsilon), 0.0, g == 0.0);
}";

/// Scales a gradient down, if `norm` is above `limit`.
#[derive(Clone)]
pub struct Clipping {
    /// One value.
    pub norm: Operand,
    /// The largest norm.
    pub limit: f64,
}

impl Clipping {
    /// The clipping that leaves every gradient alone.
    pub const NONE: Self = Self { norm: Operand::Scalar(Element::F32, 0), limit: 1.0 };
}

impl Gpu {
    /// Updates a weight, the first of `group`, and its slots, in place: each must have been
    /// [unshared](Self::unshare).
    pub fn descend(
        &self,
        step: &Update,
        clipping: &Clipping,
        gradient: &Array,
        group: &[Array],
    ) -> Result<()> {
        let (mut shader, slots) = self.rule(step);
        let mut arrays = group[1..].iter();
        for (name, is_kept) in slots {
            shader = match is_kept.then(|| arrays.next()).flatten() {
                Some(array) => shader.output(name, array),
                None => shader.define(format_args!(
                    "fn {name}(i: u32) -> f32 {{ return 0.0; }} fn set_{name}(i: u32, value: f32) {{}}"
                )),
            };
        }
        shader
            .include(UPDATE)
            .real("rate", step.learning_rate)
            .real("decay", step.weight_decay)
            .real("most_value", step.gradient_limit)
            .real("most_norm", clipping.limit)
            .operand("norm", &clipping.norm)
            .input("gradient", gradient)
            .output("weight", &group[0])
            .for_each(gradient.len)
    }

    /// The rule's shader, and each slot that it names with whether the optimizer keeps that slot. A
    /// slot that is not kept reads as zero.
    fn rule(&self, step: &Update) -> (Shader<'_>, Vec<(&'static str, bool)>) {
        match step.rule {
            Rule::Sgd { momentum: 0.0, .. } => (self.shader(SGD), vec![]),
            Rule::Sgd { momentum, nesterov } => (
                self.shader(MOMENTUM)
                    .real("momentum", momentum)
                    .size("is_nesterov", nesterov.into()),
                vec![("velocity", true)],
            ),
            Rule::Adam { beta_1, beta_2, epsilon, amsgrad } => (
                self.shader(ADAM)
                    .real("unbiased_rate", step.unbiased_rate::<f32>(beta_1, beta_2).into())
                    .real("fresh_1", 1.0 - beta_1)
                    .real("fresh_2", 1.0 - beta_2)
                    .real("epsilon", epsilon),
                vec![("mean", true), ("square", true), ("peak", amsgrad)],
            ),
            Rule::RmsProp { rho, momentum, epsilon, centered } => (
                self.shader(RMS_PROP)
                    .real("kept", rho)
                    .real("fresh", 1.0 - rho)
                    .real("momentum", momentum)
                    .real("epsilon", epsilon),
                vec![("square", true), ("mean", centered), ("velocity", momentum != 0.0)],
            ),
            Rule::Adagrad { epsilon } => {
                (self.shader(ADAGRAD).real("epsilon", epsilon), vec![("square", true)])
            }
        }
    }
}
