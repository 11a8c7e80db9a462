//! What an optimizer holds.

use std::collections::HashSet;

use tapeflow_kernels::descent::Rule;

use super::masters::{MASTER, MasterStep};
use super::schedules::Schedule;
use crate::engine::device::{on_host, within};
use crate::engine::error::ensure;
use crate::engine::graph::initializing;
use crate::engine::op::try_compose;
use crate::engine::ops::descent::{Clipping, OptimizerStep, Settings, slot_names};
use crate::engine::tensor::like;
use crate::engine::variable::update;
use crate::neural::module::{Slot, SlotKeeper};
use crate::{DType, IntoTensor, Result, Tensor, Variable, VariableBuilder, cast};

/// An optimizer's settings and variables.
#[derive(Debug)]
pub struct State {
    pub(super) settings: Settings,
    pub(super) learning_rate: Variable,
    pub(super) schedule: Option<Box<dyn Schedule>>,
    pub(super) iterations: Variable,
    variables: Vec<Variable>,
    /// For each variable in turn, the slots of [`slot_names`]. Setting an option may make new
    /// slots, but cannot return an error. So the error is kept here, and the first step reports it.
    slots: Result<Vec<Variable>>,
    slot_names: &'static [&'static str],
    /// For each variable, its value in `f32` if it has half precision.
    masters: Vec<Option<Variable>>,
    initial_accumulator: f64,
}

/// A slot for `variable`, filled with the scalar `start`.
fn slot_builder(variable: &Variable, name: &str, start: Tensor) -> VariableBuilder {
    let shape = variable.shape().filter(|shape| shape.known().is_some());
    let shape = shape.map_or_else(|| variable.snapshot().dynamic_shape(), Into::into);
    let name = format!("{}/{name}", variable.name().trim_end_matches(":0"));
    Variable::builder(initializing(|| crate::fill(shape, start))).name(name).trainable(false)
}

/// The master of `variable`, if that has half precision. It starts as zeros, which do not round to
/// the weight, so the first step starts from the weight itself.
fn new_master(variable: &Variable) -> Result<Option<Variable>> {
    let build = || {
        let builder = slot_builder(variable, MASTER, like(0, DType::F32)).optional();
        match variable.shape() {
            Some(shape) => builder.shape(shape.clone()).build(),
            None => builder.validate_shape(false).build(),
        }
    };
    variable.dtype().is_half().then(|| on_host(build)).transpose()
}

impl State {
    #[track_caller]
    pub(super) fn new(variables: &[Variable], learning_rate: f64, rule: Rule) -> Result<Self> {
        try_compose("Optimizer", [], |[]| {
            ensure!(!variables.is_empty(), InvalidArgument, "there are no variables to optimize");
            ensure!(
                (0.0..f64::INFINITY).contains(&learning_rate),
                InvalidArgument,
                "the learning rate cannot be {learning_rate}"
            );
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
            let state = Self {
                settings: Settings { rule, weight_decay: 0.0, clipping: Clipping::None },
                learning_rate: on_host(|| rate.build())?,
                iterations: Variable::builder(0i64).name("iter").trainable(false).build()?,
                schedule: None,
                variables: variables.to_vec(),
                slots: Ok(Vec::new()),
                slot_names: &[],
                masters: variables.iter().map(new_master).collect::<Result<_>>()?,
                initial_accumulator: 0.1,
            }
            .with_slots();
            state.slots.clone().map(|_| state)
        })
    }

    /// Makes the slots that the rule needs, unless they are the ones that exist.
    pub(super) fn with_slots(mut self) -> Self {
        let names = slot_names(self.settings.rule);
        if names != self.slot_names {
            let pairs = self
                .variables
                .iter()
                .flat_map(|variable| names.iter().map(move |name| (variable, name)));
            self.slots = pairs.map(|(variable, name)| self.new_slot(variable, name)).collect();
            self.slot_names = names;
        }
        self
    }

    fn new_slot(&self, variable: &Variable, name: &str) -> Result<Variable> {
        let dtype = variable.dtype().computed_as();
        let start = if let Rule::Adagrad { .. } = self.settings.rule {
            self.initial_accumulator
        } else {
            0.0
        };
        let is_sum = (0.0..=f32::MAX.into()).contains(&start);
        ensure!(is_sum, InvalidArgument, "the accumulator cannot start at {start}");
        let start = if dtype.is_complex() {
            like(crate::Complex::new(start, start), dtype)
        } else {
            like(start, dtype)
        };
        within(Some(variable.device()), || slot_builder(variable, name, start).build())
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

    pub(super) fn with_accumulator(self, initial_accumulator: f64) -> Self {
        Self { initial_accumulator, slot_names: &[], ..self }.with_slots()
    }

    pub(super) fn with_clipping(self, clipping: Clipping) -> Self {
        Self { settings: Settings { clipping, ..self.settings }, ..self }
    }

    pub(crate) fn variables(&self) -> &[Variable] {
        &self.variables
    }

    pub(super) fn slot(&self, variable: &Variable, name: &str) -> Option<&Variable> {
        let owner = self.variables.iter().position(|other| other == variable)?;
        if name == MASTER {
            return self.masters[owner].as_ref();
        }
        let slot = self.slot_names.iter().position(|&other| other == name)?;
        self.slots.as_ref().ok()?.get(owner * self.slot_names.len() + slot)
    }

    #[track_caller]
    pub(crate) fn apply(&self, gradients: Vec<Option<Tensor>>) -> Result<()> {
        try_compose(OptimizerStep::NAME, [], |[]| {
            let (slots, per_variable) =
                (self.slots.as_ref().map_err(Clone::clone)?, self.slot_names.len());
            let (given, count) = (gradients.len(), self.variables.len());
            ensure!(
                given == count,
                InvalidArgument,
                "there are {given} gradients for {count} variables"
            );
            ensure!(
                gradients.iter().any(Option::is_some),
                Unconnected,
                "no variable has a gradient"
            );

            let mut touched = Vec::with_capacity(1 + count + slots.len());
            touched.push(self.iterations.clone());
            let (mut masters, mut places) = (Vec::new(), Vec::new());
            for (index, (variable, gradient)) in self.variables.iter().zip(&gradients).enumerate() {
                if let Some(gradient) = gradient {
                    variable.check_fit(gradient.spec()?, "the gradient of the variable")?;
                    if let Some(master) = &self.masters[index] {
                        masters.push(master.clone());
                        places.push(touched.len());
                    }
                    touched.push(variable.clone());
                    touched.extend_from_slice(&slots[index * per_variable..][..per_variable]);
                }
            }
            let step = |rate| {
                let operands = gradients.into_iter().flatten().chain([rate]);
                let step = OptimizerStep(self.settings.guarded());
                match masters.is_empty() {
                    true => update(&touched, step, operands),
                    false => {
                        update(&[masters, touched].concat(), MasterStep { step, places }, operands)
                    }
                }
            };
            let Some(schedule) = &self.schedule else { return step(self.learning_rate.snapshot()) };
            let rate = on_host(|| {
                let rate = schedule.rate(&cast(self.iterations.snapshot(), DType::F64));
                cast(crate::ensure_shape(rate, []), self.learning_rate.dtype())
            });
            step(rate.clone()).and_then(|()| self.learning_rate.assign(rate))
        })
    }
}

impl SlotKeeper for State {
    fn slots(&self) -> Vec<Slot<'_>> {
        let slot = |name, owner_index: usize, variable| Slot {
            name,
            variable,
            owner: &self.variables[owner_index],
            owner_index,
        };
        let names = self.slot_names;
        let of_rule = self.slots.iter().flatten().enumerate();
        let of_rule = of_rule.map(|(i, own)| slot(names[i % names.len()], i / names.len(), own));
        let masters = self.masters.iter().enumerate();
        of_rule.chain(masters.filter_map(|(i, own)| Some(slot(MASTER, i, own.as_ref()?)))).collect()
    }

    fn hyperparameters(&self) -> Vec<(&'static str, f64)> {
        let own = match self.settings.rule {
            Rule::Sgd { momentum, .. } => vec![("momentum", momentum)],
            Rule::Adam { beta_1, beta_2, .. } => vec![("beta_1", beta_1), ("beta_2", beta_2)],
            Rule::RmsProp { rho, momentum, .. } => vec![("rho", rho), ("momentum", momentum)],
            Rule::Adagrad { .. } => Vec::new(),
        };
        [own, vec![("decay", 0.0)]].concat()
    }
}
