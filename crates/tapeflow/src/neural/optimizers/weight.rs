//! One variable that is trained, and what an optimizer keeps for it.

use super::rule::Slot;
use crate::engine::device::{on_host, within};
use crate::engine::error::ensure;
use crate::engine::graph::{Values, initializing};
use crate::engine::ops::cast::widen;
use crate::engine::tensor::like;
use crate::{Complex, DType, Result, Tensor, Variable, VariableBuilder};
use crate::{cast, cond, equal, fill, reduce_all, select, shape};

pub(super) const MASTER: &str = "master";
pub(super) const ACCUMULATED: &str = "accumulated_gradient";
pub(super) const AVERAGE: &str = "average";

#[derive(Debug)]
pub(super) struct Weight {
    pub(super) variable: Variable,
    /// Those of the rule.
    pub(super) slots: Vec<(Slot, Variable)>,
    /// The value in `f32` of a half-precision weight, which would round a small step away. An
    /// element of it is used only while it rounds to the weight's element. So a weight may be
    /// assigned or restored without its master.
    master: Option<Variable>,
    pub(super) accumulated: Option<Variable>,
    pub(super) average: Option<Variable>,
    pub(super) rate_factor: f64,
    /// The decay of its group, if it is in one.
    pub(super) decay: Option<f64>,
}

impl Weight {
    pub(super) fn new(variable: &Variable) -> Result<Self> {
        // Zeros do not round to the weight, so the first step starts from the weight itself.
        let master = || {
            let builder = builder(variable, &Slot::new(MASTER)).optional();
            match variable.shape() {
                Some(shape) => builder.shape(shape.clone()).build(),
                None => builder.validate_shape(false).build(),
            }
        };
        Ok(Self {
            variable: variable.clone(),
            slots: Vec::new(),
            master: variable.dtype().is_half().then(|| on_host(master)).transpose()?,
            accumulated: None,
            average: None,
            rate_factor: 1.0,
            decay: None,
        })
    }

    pub(super) fn new_slot(&self, slot: &Slot) -> Result<Variable> {
        within(Some(self.variable.device()), || builder(&self.variable, slot).build())
    }

    /// Makes `slots`, unless they are the ones that exist.
    pub(super) fn keep_slots(&mut self, slots: Vec<Slot>) -> Result<()> {
        if self.slots.iter().map(|(slot, _)| slot).eq(&slots) {
            return Ok(());
        }
        let mut names = vec![MASTER, ACCUMULATED, AVERAGE];
        for Slot { name, .. } in &slots {
            ensure!(!names.contains(name), InvalidArgument, "the slot's name {name:?} is taken");
            names.push(name);
        }
        let made = slots.into_iter().map(|slot| self.new_slot(&slot).map(|made| (slot, made)));
        self.slots = made.collect::<Result<_>>()?;
        Ok(())
    }

    /// The rule's slots, with their names.
    pub(super) fn rule_slots(&self) -> impl Iterator<Item = (&'static str, &Variable)> {
        self.slots.iter().map(|(slot, variable)| (slot.name, variable))
    }

    /// The slots that are not the rule's, with their names.
    pub(super) fn common_slots(&self) -> impl Iterator<Item = (&'static str, &Variable)> {
        let slots =
            [(MASTER, &self.master), (ACCUMULATED, &self.accumulated), (AVERAGE, &self.average)];
        slots.into_iter().filter_map(|(name, slot)| Some((name, slot.as_ref()?)))
    }

    /// The weight, its master and its average.
    pub(super) fn forms(&self) -> impl Iterator<Item = &Variable> {
        [&self.variable].into_iter().chain(&self.master).chain(&self.average)
    }

    /// The slots that were made in the weight's shape, and must keep it.
    pub(super) fn slots_of_its_shape(&self) -> impl Iterator<Item = &Variable> {
        let of_rule = self.slots.iter().filter(|(slot, _)| slot.shape.is_none());
        of_rule.map(|(_, variable)| variable).chain(&self.accumulated).chain(&self.average)
    }

    /// The weight in full precision.
    pub(super) fn get(&self, values: &Values) -> Result<Tensor> {
        let weight = values.get(&self.variable);
        let (dtype, wide) = (weight.dtype(), widen(weight));
        let Some(master) = self.master.as_ref().map(|master| values.get(master)) else {
            return Ok(wide);
        };
        let refined = || Ok(select(equal(widen(cast(&master, dtype)), &wide), &master, &wide));
        if !master.shape()?.is_compatible_with(wide.shape()?) {
            Ok(wide)
        } else if wide.dims().is_ok() {
            refined()
        } else {
            cond(reduce_all(equal(shape(&master), shape(&wide)), ..), refined, || Ok(wide.clone()))
        }
    }

    /// Sets the weight from a `value` in full precision.
    pub(super) fn set(&self, values: &mut Values, value: Tensor) -> Result<()> {
        let Some(master) = &self.master else { return values.set(&self.variable, value) };
        values.set(&self.variable, cast(&value, self.variable.dtype()))?;
        values.set(master, value)
    }
}

/// A slot for `variable`. Each part of a complex one starts from the initial value.
fn builder(variable: &Variable, slot: &Slot) -> VariableBuilder {
    let (dtype, start) = (variable.dtype().computed_as(), slot.initial_value);
    let start = if dtype.is_complex() {
        like(Complex::new(start, start), dtype)
    } else {
        like(start, dtype)
    };
    let shape = slot.shape.as_ref().or(variable.shape().filter(|shape| shape.known().is_some()));
    let shape = shape.map_or_else(|| variable.snapshot().dynamic_shape(), Into::into);
    let name = format!("{}/{}", variable.name().trim_end_matches(":0"), slot.name);
    Variable::builder(initializing(|| fill(shape, start))).name(name).trainable(false)
}

/// A count of an optimizer's, which starts at 0.
pub(super) fn counter(name: &str) -> VariableBuilder {
    Variable::builder(like(0, DType::I64)).name(name).trainable(false)
}
