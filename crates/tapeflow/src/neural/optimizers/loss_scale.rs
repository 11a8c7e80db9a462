//! Scaling the loss, so that small gradients do not round to 0 in `f16`.

use super::weight::counter;
use crate::engine::device::on_host;
use crate::engine::graph::Values;
use crate::engine::ops::cast::{cast_if_needed, widen};
use crate::engine::ops::joint_norm::joint_norm;
use crate::math::{greater, greater_equal, is_finite, logical_and, logical_not, pow};
use crate::{DType, Result, Tensor, Variable, cast, constant, select};

#[derive(Debug)]
pub(super) enum LossScale {
    None,
    Fixed(f64),
    Dynamic(Dynamic),
}

/// A scale that an overflow halves, and that a run of good steps doubles. Its variables start at 0,
/// so a checkpoint may lack them.
#[derive(Debug)]
pub(super) struct Dynamic {
    initial: f64,
    growth_steps: i64,
    /// How often the scale has doubled, less how often it has halved.
    doublings: Variable,
    /// The steps since the scale last changed.
    good_steps: Variable,
}

impl LossScale {
    /// The scale as an `f64` scalar, if there is one. `read` gives a variable's value.
    pub(super) fn factor(&self, read: impl Fn(&Variable) -> Tensor) -> Option<Tensor> {
        match self {
            Self::None => None,
            Self::Fixed(scale) => Some(constant(*scale)),
            Self::Dynamic(dynamic) => Some(dynamic.factor(read(&dynamic.doublings))),
        }
    }

    /// `loss` times the scale, in full precision, where the product does not overflow.
    #[track_caller]
    pub(super) fn scaled(&self, loss: &Tensor) -> Tensor {
        let dtype = loss.dtype().computed_as();
        match on_host(|| self.factor(Variable::snapshot).map(|x| cast_if_needed(x, dtype))) {
            Some(factor) => widen(loss.clone()) * factor,
            None => loss.clone(),
        }
    }

    pub(super) fn as_dynamic(&self) -> Option<&Dynamic> {
        if let Self::Dynamic(dynamic) = self { Some(dynamic) } else { None }
    }
}

impl Dynamic {
    const NAMES: [&str; 2] = ["loss_scale_doublings", "loss_scale_good_steps"];

    pub(super) fn new(initial: f64, growth_steps: i64) -> Result<Self> {
        let [doublings, good_steps] = Self::NAMES.map(|name| counter(name).optional().build());
        Ok(Self { initial, growth_steps, doublings: doublings?, good_steps: good_steps? })
    }

    pub(super) fn variables(&self) -> impl Iterator<Item = (&'static str, &Variable)> {
        Self::NAMES.into_iter().zip([&self.doublings, &self.good_steps])
    }

    fn factor(&self, doublings: Tensor) -> Tensor {
        pow(2, cast(doublings, DType::F64)) * self.initial
    }

    /// Whether to skip the step of `gradients`. At a scale of 1 none is skipped, so that a NaN of
    /// the model's own shows.
    pub(super) fn has_overflowed(&self, values: &Values, gradients: &[Tensor]) -> Tensor {
        let is_scaled = greater(self.factor(values.get(&self.doublings)), 1);
        logical_and(logical_not(is_finite(joint_norm(gradients))), is_scaled)
    }

    pub(super) fn note_overflow(&self, values: &mut Values) -> Result<()> {
        values.set(&self.doublings, values.get(&self.doublings) - 1)?;
        values.set(&self.good_steps, constant(0i64))
    }

    pub(super) fn note_good_step(&self, values: &mut Values) -> Result<()> {
        let steps = values.get(&self.good_steps) + 1;
        let grows = greater_equal(&steps, self.growth_steps);
        values.set(&self.doublings, values.get(&self.doublings) + cast(&grows, DType::I64))?;
        values.set(&self.good_steps, select(grows, 0, steps))
    }
}
