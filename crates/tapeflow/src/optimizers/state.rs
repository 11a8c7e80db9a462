//! What an optimizer holds.

use std::collections::HashSet;

use tapeflow_kernels::descent::Rule;

use super::schedules::Schedule;
use super::step::{Clipping, Settings, Step};
use crate::device::{on_host, within};
use crate::error::ensure;
use crate::graph::initializing;
use crate::op::try_compose;
use crate::tensor::like;
use crate::variable::update;
use crate::{DType, Result, Tensor, Variable, cast};

/// An optimizer's settings and variables.
#[derive(Debug)]
pub struct State {
    pub(super) settings: Settings,
    pub(super) learning_rate: Variable,
    pub(super) schedule: Option<Box<dyn Schedule>>,
    pub(super) iterations: Variable,
    variables: Vec<Variable>,
    /// For each variable in turn, the slots of [`slot_names`]. Options change which there are, and
    /// have no way to fail, so an error waits here for the first step.
    slots: Result<Vec<Variable>>,
    slot_names: &'static [&'static str],
    initial_accumulator: f64,
}

/// The slots of a rule, in the kernel's order, as TensorFlow's checkpoints name them.
pub(super) fn slot_names(rule: Rule) -> &'static [&'static str] {
    match rule {
        Rule::Sgd { momentum: 0.0, .. } => &[],
        Rule::Sgd { .. } => &["momentum"],
        Rule::Adam { amsgrad: false, .. } => &["m", "v"],
        Rule::Adam { .. } => &["m", "v", "vhat"],
        Rule::RmsProp { centered: false, momentum: 0.0, .. } => &["rms"],
        Rule::RmsProp { centered: false, .. } => &["rms", "momentum"],
        Rule::RmsProp { momentum: 0.0, .. } => &["rms", "mg"],
        Rule::RmsProp { .. } => &["rms", "mg", "momentum"],
        Rule::Adagrad { .. } => &["accumulator"],
    }
}

impl State {
    #[track_caller]
    pub(super) fn new(variables: &[Variable], learning_rate: f64, rule: Rule) -> Result<Self> {
        try_compose("Optimizer", [], |[]| {
            ensure!(!variables.is_empty(), InvalidArgument, "there are no variables to optimize");
            ensure!(
                learning_rate >= 0.0,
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
        ensure!(start >= 0.0, InvalidArgument, "the accumulator cannot start at {start}");
        let start = if dtype.is_complex() {
            like(crate::Complex::new(start, start), dtype)
        } else {
            like(start, dtype)
        };
        let shape = variable.shape().filter(|shape| shape.known().is_some());
        let shape = shape.map_or_else(|| variable.snapshot().dynamic_shape(), Into::into);
        let name = format!("{}/{name}", variable.name().trim_end_matches(":0"));
        within(Some(variable.device()), || {
            let zeros = initializing(|| crate::fill(shape, start));
            Variable::builder(zeros).name(name).trainable(false).build()
        })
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
        let slot = self.slot_names.iter().position(|&other| other == name)?;
        self.slots.as_ref().ok()?.get(owner * self.slot_names.len() + slot)
    }

    /// Each slot, after its name and the number and the identity of the variable that it is for.
    pub(crate) fn slots(
        &self,
    ) -> impl Iterator<Item = (&'static str, usize, &Variable, &Variable)> {
        self.slots.iter().flatten().enumerate().map(|(index, slot)| {
            let (owner, kind) = (index / self.slot_names.len(), index % self.slot_names.len());
            (self.slot_names[kind], owner, &self.variables[owner], slot)
        })
    }

    /// The settings that TensorFlow's optimizer of this kind expects to find in a checkpoint.
    pub(crate) fn hyperparameters(&self) -> Vec<(&'static str, f64)> {
        let own = match self.settings.rule {
            Rule::Sgd { momentum, .. } => vec![("momentum", momentum)],
            Rule::Adam { beta_1, beta_2, .. } => vec![("beta_1", beta_1), ("beta_2", beta_2)],
            Rule::RmsProp { rho, momentum, .. } => vec![("rho", rho), ("momentum", momentum)],
            Rule::Adagrad { .. } => Vec::new(),
        };
        [own, vec![("decay", 0.0)]].concat()
    }

    #[track_caller]
    pub(crate) fn apply(&self, gradients: Vec<Option<Tensor>>) -> Result<()> {
        try_compose(Step::NAME, [], |[]| {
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

            let mut touched = vec![self.iterations.clone()];
            for (index, (variable, gradient)) in self.variables.iter().zip(&gradients).enumerate() {
                if let Some(gradient) = gradient {
                    variable.check_fit(gradient.spec()?, "the gradient of the variable")?;
                    touched.push(variable.clone());
                    touched.extend_from_slice(&slots[index * per_variable..][..per_variable]);
                }
            }
            let step = |rate| {
                update(&touched, Step(self.settings), gradients.into_iter().flatten().chain([rate]))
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
