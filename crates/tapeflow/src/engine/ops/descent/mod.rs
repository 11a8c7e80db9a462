//! One step of an optimizer, for all its variables, as one op.

mod formulas;

use tapeflow_kernels::Real;
use tapeflow_kernels::descent::{self, Rule};

use crate::engine::error::ensure;
use crate::engine::op::{Op, Primitive, Several};
use crate::engine::ops::convert;
use crate::engine::tensor::dispatch;
use crate::{DType, Result, Tensor, TensorSpec};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Settings {
    pub(crate) rule: Rule,
    pub(crate) weight_decay: f64,
    pub(crate) clipping: Clipping,
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum Clipping {
    None,
    Value(f64),
    Norm(f64),
    GlobalNorm(f64),
}

/// The slots of a rule, in the kernel's order, as TensorFlow's checkpoints name them.
pub(crate) fn slot_names(rule: Rule) -> &'static [&'static str] {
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

impl Settings {
    /// Raises an epsilon of 0, which would turn a gradient of 0 into NaN, to the smallest value
    /// that `f32` can add to a square.
    pub(crate) fn guarded(mut self) -> Self {
        let least = f64::from(f32::MIN_POSITIVE);
        let (epsilon, least) = match &mut self.rule {
            Rule::Sgd { .. } => return self,
            Rule::Adam { epsilon, .. } => (epsilon, least.sqrt()),
            Rule::RmsProp { epsilon, .. } | Rule::Adagrad { epsilon } => (epsilon, least),
        };
        if *epsilon >= 0.0 && (*epsilon as f32) < f32::MIN_POSITIVE {
            *epsilon = least;
        }
        self
    }

    fn check(&self) -> Result<()> {
        let below_one = |name: &str, value: f64| {
            ensure!(
                (0.0..1.0).contains(&value),
                InvalidArgument,
                "{name} is at least 0 and below 1, not {value}"
            );
            Ok(())
        };
        let not_negative = |name: &str, value: f64| {
            ensure!(
                (0.0..f64::INFINITY).contains(&value),
                InvalidArgument,
                "{name} cannot be {value}"
            );
            Ok(())
        };
        if let Clipping::Value(limit) | Clipping::Norm(limit) | Clipping::GlobalNorm(limit) =
            self.clipping
        {
            ensure!(limit > 0.0, InvalidArgument, "a clipping limit cannot be {limit}");
        }
        not_negative("the weight decay", self.weight_decay)?;
        match self.rule {
            Rule::Sgd { momentum, .. } => below_one("the momentum", momentum),
            Rule::Adam { beta_1, beta_2, epsilon, .. } => below_one("beta_1", beta_1)
                .and(below_one("beta_2", beta_2))
                .and(not_negative("epsilon", epsilon)),
            Rule::RmsProp { rho, momentum, epsilon, .. } => below_one("rho", rho)
                .and(below_one("the momentum", momentum))
                .and(not_negative("epsilon", epsilon)),
            Rule::Adagrad { epsilon } => not_negative("epsilon", epsilon),
        }
    }
}

/// Takes the count of steps, each weight followed by its slots, the gradients, and the learning
/// rate. Gives the new count, weights and slots.
#[derive(Debug)]
pub(crate) struct OptimizerStep(pub(crate) Settings);

/// A gradient: of the whole weight, or of the distinct `rows` alone.
struct Gradient {
    values: Tensor,
    rows: Option<Vec<usize>>,
}

impl Gradient {
    fn new(gradient: &Tensor, may_skip_rows: bool) -> Result<Self> {
        let (rows, values) = match gradient.as_sparse().filter(|_| may_skip_rows) {
            Some(sparse) => {
                sparse.summed(gradient.spec()?).map(|(rows, values)| (Some(rows), values))?
            }
            None => (None, gradient.clone()),
        };
        values.bytes()?;
        Ok(Self { values, rows })
    }

    /// The norm of all the `gradients` together.
    fn norm(gradients: &[Self]) -> Result<f64> {
        let mut square = 0.0;
        for Self { values, .. } in gradients {
            square += dispatch!(real, values.dtype().real(), T => {
                descent::squared_norm::<T>(values.values()?)
            });
        }
        if square != f64::INFINITY {
            return Ok(square.sqrt());
        }
        // The squares of `f64` can overflow where the norm does not.
        let mut norm = 0f64;
        for Self { values, .. } in gradients {
            norm = dispatch!(real, values.dtype().real(), T => {
                values.values::<T>()?.iter().fold(norm, |norm, value| norm.hypot(value.widened()))
            });
        }
        Ok(norm)
    }

    /// Updates a weight, the first of `group`, and its slots.
    fn apply<T: Real>(&self, step: &descent::Update, group: &mut [Tensor]) -> Result<()> {
        let mut parts: [&mut [T]; 4] = Default::default();
        for (part, tensor) in parts.iter_mut().zip(group) {
            *part = tensor.values_mut()?;
        }
        let values = self.values.values::<T>()?;
        let Some(rows) = &self.rows else {
            let [weight, slots @ ..] = parts;
            step.apply(values, weight, slots);
            return Ok(());
        };
        let len = values.len() / rows.len().max(1);
        for (row, values) in rows.iter().zip(values.chunks(len.max(1))) {
            let [weight, slots @ ..] = parts
                .each_mut()
                .map(|part| part.get_mut(row * len..(row + 1) * len).unwrap_or_default());
            step.apply(values, weight, slots);
        }
        Ok(())
    }
}

impl OptimizerStep {
    pub(crate) const NAME: &str = "OptimizerStep";

    /// The number of tensors in a group, which is a weight with its slots, and the number of inputs
    /// that are updated.
    pub(crate) fn layout(&self, inputs: usize) -> (usize, usize) {
        let group = 1 + slot_names(self.0.rule).len();
        (group, 1 + (inputs - 2) / (group + 1) * group)
    }

    /// The step that follows `count` others.
    pub(crate) fn next(&self, count: &Tensor, rate: &Tensor) -> Result<descent::Update> {
        let learning_rate = match rate.as_scalar::<f32>().map(f64::from).or(rate.as_scalar()) {
            Some(rate) => rate,
            None => convert(rate, DType::F64)?.scalar()?,
        };
        ensure!(
            (0.0..f64::INFINITY).contains(&learning_rate),
            InvalidArgument,
            "the learning rate is {learning_rate}"
        );
        Ok(descent::Update {
            rule: self.0.rule,
            number: count.scalar::<i64>()?.saturating_add(1),
            learning_rate,
            weight_decay: self.0.weight_decay,
            gradient_scale: 1.0,
            gradient_limit: if let Clipping::Value(limit) = self.0.clipping {
                limit
            } else {
                f64::INFINITY
            },
        })
    }

    /// The factor that clipping puts on each gradient.
    fn scales(&self, gradients: &[Gradient]) -> Result<Vec<f64>> {
        let scale = |limit: f64, gradients| {
            Gradient::norm(gradients).map(|norm| if norm <= limit { 1.0 } else { limit / norm })
        };
        match self.0.clipping {
            Clipping::None | Clipping::Value(_) => Ok(vec![1.0; gradients.len()]),
            Clipping::Norm(limit) => gradients.chunks(1).map(|one| scale(limit, one)).collect(),
            Clipping::GlobalNorm(limit) => Ok(vec![scale(limit, gradients)?; gradients.len()]),
        }
    }
}

impl Op for OptimizerStep {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        self.0.check()?;
        let (group, updated) = self.layout(inputs.len());
        for (group, gradient) in inputs[1..updated].chunks(group).zip(&inputs[updated..]) {
            let weight = group[0].spec()?;
            weight.check_fit(gradient.spec()?, "the gradient")?;
            for slot in &group[1..] {
                let fits = slot.shape()?.is_compatible_with(&weight.shape);
                ensure!(fits, Shape, "a variable has changed shape since its optimizer was made");
            }
        }
        Ok(inputs[..updated].iter().map(|input| input.spec_unchecked().clone()).collect())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (group, updated) = self.layout(inputs.len());
        let (state, operands) = inputs.split_at_mut(updated);
        let (rate, gradients) = operands.split_last().expect("the learning rate comes last");
        let mut step = self.next(&state[0], rate)?;

        // Whatever can run out of memory comes before the first write.
        let gradients =
            gradients.iter().map(|gradient| Gradient::new(gradient, step.leaves_idle_weights()));
        let gradients = gradients.collect::<Result<Vec<_>>>()?;
        let scales = self.scales(&gradients)?;
        let mut shared = state.iter_mut().filter(|tensor| !tensor.is_unshared());
        shared.try_for_each(|tensor| tensor.bytes_mut().map(drop))?;

        for ((group, gradient), scale) in state[1..].chunks_mut(group).zip(&gradients).zip(scales) {
            step.gradient_scale = scale;
            dispatch!(real, group[0].dtype().real(), T => gradient.apply::<T>(&step, group)?);
        }
        state[0].values_mut()?[0] = step.number;
        Ok(state.iter().cloned().collect())
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }
}

impl Primitive for OptimizerStep {
    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (group, updated) = self.layout(inputs.len());
        let (rate, gradients) =
            inputs[updated..].split_last().expect("the learning rate comes last");
        let number = &inputs[0] + 1;
        let mut results = vec![number.clone()];
        for (group, gradient) in inputs[1..updated].chunks(group).zip(self.0.clipped(gradients)) {
            results.extend(self.0.updated(group, gradient, rate, &number)?);
        }
        Ok(results.into())
    }
}
