//! A layer that has been built: its variables, the layers within it, and what it computes.

use std::collections::HashSet;
use std::sync::Arc;

use super::call::{Call, Flow, INPUTS};
use super::config::topology::Argument;
use crate::engine::ops::cast::cast_if_needed;
use crate::layers::{ActivityRegularization, Layer, Mode};
use crate::saved_model::LastLayer;
use crate::{DType, Module, Result, Shape, Variable};

pub(super) type Apply = Box<dyn Fn(&Call) -> Result<Vec<Flow>> + Send + Sync>;

/// A layer's dtype policy.
#[derive(Clone, Copy)]
pub(super) struct Policy {
    pub(super) weights: DType,
    /// What floats are rounded to, on the way in and out. In between they have the weights' dtype.
    pub(super) flows: DType,
}

pub(super) struct Weight {
    pub(super) name: String,
    /// What a file calls it among the layer's `vars`. Some variables are not stored.
    pub(super) key: Option<String>,
    pub(super) variable: Variable,
}

pub(super) struct Unit {
    pub(super) name: String,
    pub(super) class: String,
    pub(super) weights: Vec<Weight>,
    /// The layers within it, in the order in which Keras lists their weights. Each has its path in
    /// a file, from this one's.
    pub(super) parts: Vec<(String, Arc<Unit>)>,
    /// Files such as a vocabulary, by their paths from this layer's folder.
    pub(super) assets: Vec<(String, Vec<u8>)>,
    /// How many calls of layers one call of it makes, itself included.
    pub(super) calls: usize,
    /// Whether it only holds weights for the layer around it.
    pub(super) is_holder: bool,
    /// A model and an operation have none.
    pub(super) policy: Option<Policy>,
    pub(super) rounds_inputs: bool,
    pub(super) passes_masks: bool,
    /// What makes its output.
    pub(super) ending: LastLayer,
    pub(super) activity: Option<ActivityRegularization>,
    pub(super) apply: Apply,
}

impl Unit {
    pub(super) fn call(&self, call: &Call) -> Result<Vec<Flow>> {
        let call = self.prepared(call)?;
        let mut outputs = (self.apply)(&call)?;
        for output in &mut outputs {
            output.values.check()?;
            output.mask.iter().try_for_each(|mask| mask.check())?;
            if output.values.dtype().is_floating() {
                if let Some(Policy { flows, .. }) = self.policy {
                    output.values = cast_if_needed(output.values.clone(), flows);
                }
                if let Some(activity) = &self.activity {
                    activity.forward(output.values.clone(), Mode::Training).check()?;
                }
            }
            if self.passes_masks && output.mask.is_none() {
                output.mask = call.mask();
            }
        }
        Ok(outputs)
    }

    /// `call`, with its floats as the layer computes with them.
    pub(super) fn prepared(&self, call: &Call) -> Result<Call> {
        self.policy.map_or(Ok(call.clone()), |policy| policy.prepare(call, self.rounds_inputs))
    }

    /// The variables that Keras trains once the model has been saved and loaded, in its order. It
    /// freezes whole layers only.
    pub(super) fn trained_by_keras(&self) -> Vec<Variable> {
        let (mut found, mut is_trained) = (Vec::new(), false);
        for (_, unit) in self.walk() {
            if !unit.is_holder {
                is_trained = unit.has_trainable_weights();
            }
            let variables = unit.weights.iter().map(|weight| weight.variable.clone());
            found
                .extend(variables.filter(|own| is_trained && (own.trainable() || own.is_frozen())));
        }
        distinct(found)
    }

    fn has_trainable_weights(&self) -> bool {
        self.weights.iter().any(|weight| weight.variable.trainable())
            || self.parts.iter().any(|(_, part)| part.is_holder && part.has_trainable_weights())
    }

    /// Each layer here, once and this one first, with its path in a file. A layer that several
    /// share has the first.
    pub(super) fn walk(&self) -> Vec<(String, &Self)> {
        let (mut found, mut seen) = (Vec::new(), HashSet::new());
        let mut pending = vec![(String::new(), self)];
        while let Some((path, unit)) = pending.pop() {
            if seen.insert(std::ptr::from_ref(unit)) {
                let inner = unit.parts.iter().rev();
                pending.extend(inner.map(|(name, part)| (format!("{path}{name}/"), &**part)));
                found.push((path, unit));
            }
        }
        found
    }
}

impl Policy {
    pub(super) fn prepare(self, call: &Call, rounds: bool) -> Result<Call> {
        let convert = |flow: &Flow| {
            if !(rounds && flow.values.dtype().is_floating()) {
                return Ok(flow.clone());
            }
            let rounded = cast_if_needed(flow.values.clone(), self.flows);
            Ok(Flow { values: cast_if_needed(rounded, self.weights), ..flow.clone() })
        };
        let arguments = call.arguments.iter();
        let arguments = arguments.map(|(name, own)| Ok((name.clone(), own.map(&convert)?)));
        Ok(Call { arguments: arguments.collect::<Result<_>>()?, dtype: self.weights, ..*call })
    }
}

/// Each of `variables` once. A layer may hold one that a layer within it has too.
pub(super) fn distinct(variables: impl IntoIterator<Item = Variable>) -> Vec<Variable> {
    let mut seen = HashSet::new();
    variables.into_iter().filter(|variable| seen.insert(variable.id())).collect()
}

/// The sizes of a weight, all of which are known.
pub(super) fn dims(variable: &Variable) -> &[usize] {
    variable.shape().and_then(Shape::known).unwrap_or_default()
}

/// Runs `unit` on the one input and gives its one output.
pub(super) fn apply_to(unit: &Unit, call: &Call, input: impl Into<Flow>) -> Result<Flow> {
    let outputs = unit.call(&call.inner(input))?.into_iter().map(Argument::Tensor).collect();
    Call::on(Argument::List(outputs), false).flow(INPUTS).cloned()
}

impl Module for Unit {
    fn children(&self, visit: &mut dyn FnMut(&str, &dyn Module)) {
        self.weights.iter().for_each(|weight| visit(&weight.name, &weight.variable));
        self.parts.iter().for_each(|(_, part)| visit(&part.name, &**part));
    }
}
