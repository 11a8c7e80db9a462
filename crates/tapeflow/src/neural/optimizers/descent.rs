//! The optimizer that a rule makes, and the options that all share.

use std::any::Any;
use std::marker::PhantomData;

use super::limits::{not_negative, positive, share};
use super::loss_scale::{Dynamic, LossScale};
use super::optimizer::Optimizer;
use super::rule::{Rule, Slot};
use super::schedules::Schedule;
use super::state::{Accumulation, Clipping, State};
use super::weight::{ACCUMULATED, AVERAGE, Weight, counter};
use crate::engine::error::ensure;
use crate::engine::tensor::IdSet;
use crate::neural::module::SlotKeeper;
use crate::{Module, Result, Variable};

/// The optimizer that follows a [`Rule`]. [`Adam`](super::Adam) and the others are this type with a
/// rule of their own, so each has the options here besides its own.
///
/// ```
/// use tapeflow::layers::Dense;
/// use tapeflow::optimizers::{AdamW, Descent, Lion};
/// use tapeflow::{self as tf, Module};
///
/// let model = (Dense::new(4, 8)?, Dense::new(8, 1)?);
/// let weights = model.trainable_variables();
/// let chosen: Descent = match "lion" {
///     "lion" => Lion::new(&weights, 1e-4)?.into_dyn(),
///     _ => AdamW::new(&weights, 1e-3)?.beta_2(0.95).into_dyn(),
/// };
/// let optimizer = chosen.global_clip_norm(1.0).learning_rate_factor(&model.0, 0.1).use_ema(true);
/// # Ok::<(), tf::Error>(())
/// ```
#[derive(Debug)]
pub struct Descent<R: ?Sized = dyn Rule>(State, PhantomData<fn(&R)>);

impl Descent {
    /// The optimizer of these variables that follows `rule`. The variables must be distinct and have
    /// their values.
    #[track_caller]
    pub fn with_rule(variables: &[Variable], learning_rate: f64, rule: impl Rule) -> Result<Self> {
        Self::of(variables, learning_rate, Box::new(rule))
    }
}

impl<R: Rule> Descent<R> {
    /// Sets an option of the rule.
    pub(super) fn with_option(self, set: impl FnOnce(&mut R) -> Result<()>) -> Self {
        self.with(|state| {
            let rule: &mut dyn Any = &mut *state.rule;
            set(rule.downcast_mut().expect("the optimizer was made with this rule"))?;
            state.make_slots()
        })
    }
}

impl<R: ?Sized> Descent<R> {
    #[track_caller]
    pub(super) fn of(
        variables: &[Variable],
        learning_rate: f64,
        rule: Box<dyn Rule>,
    ) -> Result<Self> {
        Ok(Self(State::new(variables, learning_rate, rule)?, PhantomData))
    }

    fn with(mut self, set: impl FnOnce(&mut State) -> Result<()>) -> Self {
        let outcome = set(&mut self.0);
        self.0.note_option(outcome);
        self
    }

    /// This optimizer under a type that does not name its rule. Optimizers that are chosen at run
    /// time can then be given their common options in one place.
    pub fn into_dyn(self) -> Descent {
        Descent(self.0, PhantomData)
    }

    /// Takes `decay * learning_rate` of each weight away at each step. By default 0, except for
    /// [`AdamW`](super::AdamW) and [`Muon`](super::Muon).
    #[must_use]
    pub fn weight_decay(self, decay: f64) -> Self {
        self.with(|state| {
            not_negative("the weight decay", decay).map(|()| state.weight_decay = decay)
        })
    }

    /// Gives the variables of `group` a [weight decay](Self::weight_decay) of their own. A group is
    /// a layer, a variable, a list of them or any other module. Those of its variables that this
    /// optimizer does not train are ignored, but it is an error if it has some and all are.
    #[must_use]
    pub fn weight_decay_for(self, group: &(impl Module + ?Sized), decay: f64) -> Self {
        let set = |weight: &mut Weight| weight.decay = Some(decay);
        self.with(|state| not_negative("the weight decay", decay).and(in_group(state, group, set)))
    }

    /// As [`weight_decay_for`](Self::weight_decay_for), with a decay of 0.
    #[must_use]
    pub fn exclude_from_weight_decay(self, group: &(impl Module + ?Sized)) -> Self {
        self.weight_decay_for(group, 0.0)
    }

    /// Has the variables of a [group](Self::weight_decay_for) use `factor` times the learning rate,
    /// for their weight decay too.
    #[must_use]
    pub fn learning_rate_factor(self, group: &(impl Module + ?Sized), factor: f64) -> Self {
        let set = |weight: &mut Weight| weight.rate_factor = factor;
        self.with(|state| not_negative("a rate's factor", factor).and(in_group(state, group, set)))
    }

    /// Has each step take its learning rate from `schedule`, in place of the one that was given.
    /// [`learning_rate`](Optimizer::learning_rate) is then that of the last update.
    #[must_use]
    pub fn schedule(mut self, schedule: impl Schedule) -> Self {
        self.0.schedule = Some(Box::new(schedule));
        self.with(|_| Ok(()))
    }

    /// Holds each element of each gradient between `-limit` and `limit`, in place of any other
    /// clipping.
    #[must_use]
    pub fn clip_value(self, limit: f64) -> Self {
        self.with_clipping(Clipping::Value, limit)
    }

    /// Scales each gradient down to a norm of at most `limit`, in place of any other clipping.
    #[must_use]
    pub fn clip_norm(self, limit: f64) -> Self {
        self.with_clipping(Clipping::Norm, limit)
    }

    /// Scales all gradients alike, down to a joint norm of at most `limit`, in place of any other
    /// clipping.
    #[must_use]
    pub fn global_clip_norm(self, limit: f64) -> Self {
        self.with_clipping(Clipping::GlobalNorm, limit)
    }

    fn with_clipping(self, kind: fn(f64) -> Clipping, limit: f64) -> Self {
        self.with(|state| {
            ensure!(limit > 0.0, InvalidArgument, "a clipping limit cannot be {limit}");
            state.clipping = kind(limit);
            Ok(())
        })
    }

    /// Updates only at every `steps`-th step, by the mean of the gradients since the last update. By
    /// default, 1. Their sum is in the slot `accumulated_gradient`.
    ///
    /// As in Keras, a schedule counts every step, and [`iterations`](Optimizer::iterations) only
    /// the updates. A variable that has no gradient at an update keeps its sum for the next.
    #[must_use]
    pub fn gradient_accumulation_steps(self, steps: usize) -> Self {
        self.with(|state| {
            let steps = count_of("gradient_accumulation_steps", steps)?;
            let count = (steps > 1).then(|| counter("accumulated_steps").build()).transpose()?;
            state.accumulation = count.map(|count| Accumulation { steps, count });
            keep_slot(state, ACCUMULATED, steps > 1, |weight| &mut weight.accumulated)
        })
    }

    /// Whether to keep an exponential moving average of each weight, in the slot `average`. By
    /// default, false. See [`swap_averages`](Optimizer::swap_averages) and
    /// [`finalize`](Optimizer::finalize).
    #[must_use]
    pub fn use_ema(self, use_ema: bool) -> Self {
        self.with(|state| keep_slot(state, AVERAGE, use_ema, |weight| &mut weight.average))
    }

    /// The share of a [moving average](Self::use_ema) that a step keeps. By default, 0.99.
    #[must_use]
    pub fn ema_momentum(self, momentum: f64) -> Self {
        self.with(|state| share("ema_momentum", momentum).map(|()| state.ema_momentum = momentum))
    }

    /// Replaces the weights with their [moving averages](Self::use_ema) after each so many updates.
    /// By default, never.
    #[must_use]
    pub fn ema_overwrite_frequency(self, updates: usize) -> Self {
        let updates = count_of("ema_overwrite_frequency", updates);
        self.with(|state| updates.map(|updates| state.ema_overwrite_frequency = Some(updates)))
    }

    /// Has [`scale_loss`](Optimizer::scale_loss) multiply the loss by `factor`, and each step divide
    /// the gradients by it, in place of any other loss scale. Small gradients then do not round to
    /// 0 in `f16`.
    #[must_use]
    pub fn loss_scale_factor(self, factor: f64) -> Self {
        let scale = positive("the loss scale", factor).map(|()| LossScale::Fixed(factor));
        self.with(|state| scale.map(|scale| state.loss_scale = scale))
    }

    /// As [`loss_scale_factor`](Self::loss_scale_factor), with a factor that adapts, as that of
    /// Keras's `LossScaleOptimizer` does. It starts at 2¹⁵. A step whose gradients are not finite is
    /// skipped and halves it, and 2,000 good steps in a row double it.
    ///
    /// At a factor of 1 no step is skipped, so that a NaN of the model's own shows.
    #[must_use]
    pub fn dynamic_loss_scale(self) -> Self {
        self.dynamic_loss_scale_from(32768.0, 2000)
    }

    /// As [`dynamic_loss_scale`](Self::dynamic_loss_scale), with other numbers.
    #[must_use]
    pub fn dynamic_loss_scale_from(self, initial_scale: f64, growth_steps: usize) -> Self {
        self.with(|state| {
            positive("the loss scale", initial_scale)?;
            let dynamic = Dynamic::new(initial_scale, count_of("growth_steps", growth_steps)?)?;
            state.loss_scale = LossScale::Dynamic(dynamic);
            Ok(())
        })
    }
}

fn count_of(name: &str, count: usize) -> Result<i64> {
    ensure!(count > 0, InvalidArgument, "{name} cannot be 0");
    Ok(count.try_into().unwrap_or(i64::MAX))
}

fn in_group(
    state: &mut State,
    group: &(impl Module + ?Sized),
    set: impl Fn(&mut Weight),
) -> Result<()> {
    let group: IdSet = group.variables().iter().map(Variable::id).collect();
    let members = state.weights.iter_mut().filter(|weight| group.contains(&weight.variable.id()));
    let is_trained = members.map(set).count() > 0 || group.is_empty();
    ensure!(is_trained, InvalidArgument, "the optimizer trains no variable of the group");
    Ok(())
}

/// Gives each weight the slot `name` in its `field` if `is_kept`, and otherwise takes it away.
fn keep_slot(
    state: &mut State,
    name: &'static str,
    is_kept: bool,
    field: fn(&mut Weight) -> &mut Option<Variable>,
) -> Result<()> {
    for weight in &mut state.weights {
        if field(weight).is_some() != is_kept {
            *field(weight) = is_kept.then(|| weight.new_slot(&Slot::new(name))).transpose()?;
        }
    }
    Ok(())
}

impl<R: ?Sized> Module for Descent<R> {
    fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module)) {
        self.0.scalars().for_each(|(name, variable)| visit(name, variable));
    }

    fn as_slot_keeper(&self) -> Option<&dyn SlotKeeper> {
        Some(&self.0)
    }
}

impl<R: ?Sized> Optimizer for Descent<R> {
    fn state(&self) -> &State {
        &self.0
    }
}
