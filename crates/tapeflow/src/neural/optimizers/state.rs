//! What an optimizer holds.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;

use super::limits::not_negative;
use super::loss_scale::{Dynamic, LossScale};
use super::rule::Rule;
use super::schedules::Schedule;
use super::weight::{Weight, counter};
use crate::engine::device::on_host;
use crate::engine::error::ensure;
use crate::engine::graph::{LruCache, Transaction};
use crate::engine::op::try_compose;
use crate::engine::tensor::like;
use crate::neural::module::{Slot, SlotKeeper};
use crate::{DType, IntoTensor, Result, Tensor, Variable};

#[derive(Debug, Clone, Copy)]
pub(super) enum Clipping {
    None,
    Value(f64),
    Norm(f64),
    GlobalNorm(f64),
}

/// Updates by the mean gradient of several steps.
#[derive(Debug)]
pub(super) struct Accumulation {
    pub(super) steps: i64,
    /// The steps since the last update.
    pub(super) count: Variable,
}

/// What becomes of a variable in a step.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Part {
    Updated,
    WithoutGradient,
    Frozen,
}

/// An optimizer's settings and variables.
pub struct State {
    pub(super) rule: Box<dyn Rule>,
    pub(super) learning_rate: Variable,
    pub(super) schedule: Option<Box<dyn Schedule>>,
    pub(super) iterations: Variable,
    variables: Vec<Variable>,
    pub(super) weights: Vec<Weight>,
    pub(super) weight_decay: f64,
    pub(super) clipping: Clipping,
    pub(super) accumulation: Option<Accumulation>,
    pub(super) ema_momentum: f64,
    pub(super) ema_overwrite_frequency: Option<i64>,
    pub(super) loss_scale: LossScale,
    /// Setting an option cannot return an error. So the first is kept here, and each step reports it.
    pub(super) options: Result<()>,
    /// The steps that have been traced, each with the parts that the variables have in it.
    pub(super) steps: LruCache<(), (Vec<Part>, Arc<Transaction>)>,
}

impl State {
    #[track_caller]
    pub(super) fn new(
        variables: &[Variable],
        learning_rate: f64,
        rule: Box<dyn Rule>,
    ) -> Result<Self> {
        try_compose("Optimizer", [], |[]| {
            ensure!(!variables.is_empty(), InvalidArgument, "there are no variables to optimize");
            not_negative("the learning rate", learning_rate)?;
            let mut seen = HashSet::new();
            for variable in variables {
                let (name, dtype) = (variable.name(), variable.dtype());
                ensure!(
                    dtype.is_differentiable(),
                    DType,
                    "the variable {name:?} holds {dtype}, which has no gradient"
                );
                ensure!(
                    seen.insert(variable.id()),
                    InvalidArgument,
                    "the variable {name:?} is listed twice"
                );
            }
            let is_double = variables.iter().any(|variable| variable.dtype().real() == DType::F64);
            let rate = like(learning_rate, if is_double { DType::F64 } else { DType::F32 });
            let rate = Variable::builder(rate).name("learning_rate").trainable(false);
            let mut state = Self {
                rule,
                learning_rate: on_host(|| rate.build())?,
                schedule: None,
                iterations: counter("iter").build()?,
                variables: variables.to_vec(),
                weights: variables.iter().map(Weight::new).collect::<Result<_>>()?,
                weight_decay: 0.0,
                clipping: Clipping::None,
                accumulation: None,
                ema_momentum: 0.99,
                ema_overwrite_frequency: None,
                loss_scale: LossScale::None,
                options: Ok(()),
                steps: LruCache::default(),
            };
            state.make_slots().map(|()| state)
        })
    }

    /// Keeps the first error of an option, and forgets the steps that were traced without it.
    pub(super) fn note_option(&mut self, outcome: Result<()>) {
        (self.options, self.steps) = (self.options.clone().and(outcome), LruCache::default());
    }

    /// Makes the slots that the rule needs, unless they are the ones that exist.
    pub(super) fn make_slots(&mut self) -> Result<()> {
        let rule = &self.rule;
        self.weights
            .iter_mut()
            .try_for_each(|weight| weight.keep_slots(rule.slots(&weight.variable)))
    }

    #[track_caller]
    pub(super) fn set_learning_rate(&self, rate: impl IntoTensor) -> Result<()> {
        try_compose("Optimizer", [], |[]| {
            let is_free = self.schedule.is_none();
            ensure!(is_free, InvalidArgument, "the schedule sets the learning rate of each step");
            Ok(())
        })?;
        self.learning_rate.assign(rate)
    }

    /// Fails if a variable that is not frozen has no gradient.
    #[track_caller]
    pub(crate) fn check_connected(&self, gradients: &[Option<Tensor>]) -> Result<()> {
        try_compose("Optimizer", [], |[]| {
            for (variable, gradient) in self.variables.iter().zip(gradients) {
                ensure!(
                    gradient.is_some() || variable.is_frozen(),
                    Unconnected,
                    "the loss does not depend on the variable {:?}; freeze it, or leave it out of \
                     the optimizer",
                    variable.name()
                );
            }
            Ok(())
        })
    }

    pub(crate) fn variables(&self) -> &[Variable] {
        &self.variables
    }

    /// The variables that belong to no one weight, under their names in a checkpoint.
    pub(super) fn scalars(&self) -> impl Iterator<Item = (&'static str, &Variable)> {
        [("iter", &self.iterations), ("learning_rate", &self.learning_rate)]
            .into_iter()
            .chain(self.accumulation.iter().map(|own| ("accumulated_steps", &own.count)))
            .chain(self.loss_scale.as_dynamic().into_iter().flat_map(Dynamic::variables))
    }

    pub(super) fn slot(&self, variable: &Variable, name: &str) -> Option<&Variable> {
        let weight = self.weights.iter().find(|weight| weight.variable == *variable)?;
        let mut slots = weight.rule_slots().chain(weight.common_slots());
        slots.find(|&(own, _)| own == name).map(|(_, slot)| slot)
    }
}

impl SlotKeeper for State {
    fn slots(&self) -> Vec<Slot<'_>> {
        let (mut of_rule, mut common) = (Vec::new(), Vec::new());
        for (owner_index, weight) in self.weights.iter().enumerate() {
            let slot =
                |(name, variable)| Slot { name, variable, owner: &weight.variable, owner_index };
            of_rule.extend(weight.rule_slots().map(slot));
            common.extend(weight.common_slots().map(slot));
        }
        of_rule.into_iter().chain(common).collect()
    }

    fn hyperparameters(&self) -> Vec<(&'static str, f64)> {
        [self.rule.hyperparameters(), vec![("decay", 0.0)]].concat()
    }
}

impl fmt::Debug for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Optimizer")
            .field("rule", &self.rule)
            .field("learning_rate", &self.learning_rate)
            .field("schedule", &self.schedule)
            .field("weight_decay", &self.weight_decay)
            .field("clipping", &self.clipping)
            .field("iterations", &self.iterations)
            .finish_non_exhaustive()
    }
}
