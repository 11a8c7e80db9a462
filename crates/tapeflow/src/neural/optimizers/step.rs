//! An optimizer's step: all that happens around its rule, as one transaction.

use std::sync::Arc;

use super::rule::Step;
use super::state::{Clipping, Part, State};
use super::weight::Weight;
use crate::engine::device::on_host;
use crate::engine::error::ensure;
use crate::engine::graph::{Formula, Transaction, Values};
use crate::engine::op::try_compose;
use crate::engine::ops::cast::{cast_if_needed, largest_float, widen};
use crate::engine::ops::joint_norm::joint_norm;
use crate::engine::ops::require::require_like;
use crate::engine::tensor::like;
use crate::math::{imag, less, maximum, multiply_no_nan, real};
use crate::{DType, Result, Shape, Tensor, TensorSpec, Variable};
use crate::{cast, clip_by_value, complex, constant, ensure_shape, select};

const NAME: &str = "OptimizerStep";

impl State {
    #[track_caller]
    pub(crate) fn apply(&self, gradients: Vec<Option<Tensor>>) -> Result<()> {
        try_compose(NAME, [], |[]| {
            self.options.clone()?;
            let (given, count) = (gradients.len(), self.weights.len());
            ensure!(
                given == count,
                InvalidArgument,
                "there are {given} gradients for {count} variables"
            );
            let (mut parts, mut operands) =
                (Vec::with_capacity(count), Vec::with_capacity(count + 1));
            for (Weight { variable, .. }, gradient) in self.weights.iter().zip(gradients) {
                parts.push(match gradient {
                    _ if variable.is_frozen() => Part::Frozen,
                    None => Part::WithoutGradient,
                    Some(gradient) => {
                        variable.check_fit(gradient.spec()?, "the gradient of the variable")?;
                        operands.push(gradient);
                        Part::Updated
                    }
                });
            }
            let frozen =
                if parts.contains(&Part::Frozen) { ", of those that are not frozen" } else { "" };
            ensure!(!operands.is_empty(), Unconnected, "no variable has a gradient{frozen}");
            operands.push(self.next_rate());

            let suits =
                |(own, step): &(Vec<_>, Arc<Transaction>)| *own == parts && step.is_current();
            let trace =
                || Ok((parts.clone(), Arc::new(Tracer { state: self, parts: &parts }.trace()?)));
            self.steps.get_where(&(), suits, trace)?.1.commit(operands)
        })
    }

    fn next_rate(&self) -> Tensor {
        let Some(schedule) = &self.schedule else { return self.learning_rate.snapshot() };
        on_host(|| {
            let mut steps = self.iterations.snapshot();
            if let Some(accumulation) = &self.accumulation {
                steps = steps * accumulation.steps + accumulation.count.snapshot();
            }
            let rate = schedule.rate(&cast(steps, DType::F64));
            cast(ensure_shape(rate, []), self.learning_rate.dtype())
        })
    }
}

/// Writes the step in which the variables have `parts`. Its operands are the gradients of those that
/// are updated, and then the learning rate.
struct Tracer<'a> {
    state: &'a State,
    parts: &'a [Part],
}

impl Tracer<'_> {
    fn weights(&self) -> impl Iterator<Item = (&Weight, Part)> {
        self.state.weights.iter().zip(self.parts.iter().copied())
    }

    fn updated(&self) -> impl Iterator<Item = &Weight> {
        self.weights().filter(|&(_, part)| part == Part::Updated).map(|(weight, _)| weight)
    }

    fn gradients(values: &Values) -> &[Tensor] {
        &values.operands[..values.operands.len() - 1]
    }

    /// The variables that the step may change.
    fn variables(&self) -> Vec<Variable> {
        let state = self.state;
        let scalars = state.scalars().map(|(_, variable)| variable);
        let mut variables: Vec<_> = scalars
            .filter(|&own| state.schedule.is_some() || *own != state.learning_rate)
            .collect();
        for (weight, part) in self.weights() {
            if part == Part::Updated {
                variables.push(&weight.variable);
                variables.extend(weight.rule_slots().chain(weight.common_slots()).map(|(_, x)| x));
            } else if weight.average.is_some() {
                variables.extend(weight.forms());
            }
        }
        variables.into_iter().cloned().collect()
    }

    fn trace(&self) -> Result<Transaction> {
        let (state, variables) = (self.state, self.variables());
        let gradients = self.updated().map(|weight| weight.variable.traced_spec());
        let rate = TensorSpec::of(state.learning_rate.dtype(), Shape::SCALAR);
        let operands = gradients.chain([Ok(rate)]).collect::<Result<Vec<_>>>()?;

        let (update, accumulate) = (|x: &mut _| self.update(x), |x: &mut _| self.accumulate(x));
        let dynamic = state.loss_scale.as_dynamic();
        let skip = dynamic.map(|dynamic| |values: &mut _| dynamic.note_overflow(values));
        let mut branches: Vec<Formula> = vec![&update];
        branches.extend(state.accumulation.as_ref().map(|_| &accumulate as Formula));
        branches.extend(skip.as_ref().map(|skip| skip as Formula));
        let selector = |values: &mut Values| {
            let mut index = match &state.accumulation {
                Some(own) => cast(less(values.get(&own.count) + 1, own.steps), DType::I32),
                None => constant(0),
            };
            if let Some(dynamic) = dynamic {
                let skips = dynamic.has_overflowed(values, Self::gradients(values));
                index = select(skips, branches.len() - 1, index);
            }
            Ok(index)
        };
        let guard = self.guard(&variables);
        Ok(Transaction::trace(NAME, variables, &operands, &selector, &branches)?.guarded(guard))
    }

    /// Checks what a trace cannot: the rate, and the sizes that a variable does not declare.
    fn guard(&self, variables: &[Variable]) -> impl Fn(&[Tensor]) -> Result<()> + use<> {
        let place = |variable: &Variable| variables.iter().position(|other| other == variable);
        let (mut slots, mut gradients) = (Vec::new(), Vec::new());
        let mut next_operand = variables.len();
        for (weight, part) in self.weights() {
            let is_open = weight.variable.shape().is_none_or(|shape| shape.known().is_none());
            if let Some(own) = is_open.then(|| place(&weight.variable)).flatten() {
                slots.extend(weight.slots_of_its_shape().filter_map(place).map(|slot| (own, slot)));
                gradients.extend((part == Part::Updated).then_some((own, next_operand)));
            }
            next_operand += usize::from(part == Part::Updated);
        }
        move |inputs| {
            for &(weight, gradient) in &gradients {
                inputs[weight].spec()?.check_fit(inputs[gradient].spec()?, "the gradient")?;
            }
            for &(weight, slot) in &slots {
                check_shape(&inputs[weight], &inputs[slot])?;
            }
            let rate = &inputs[next_operand];
            let rate = match rate.as_scalar::<f32>().map(f64::from).or(rate.as_scalar()) {
                Some(rate) => rate,
                None => crate::engine::ops::convert(rate, DType::F64)?.scalar()?,
            };
            let is_rate = (0.0..f64::INFINITY).contains(&rate);
            ensure!(is_rate, InvalidArgument, "the learning rate is {rate}");
            Ok(())
        }
    }

    /// What has been accumulated with each of this step's gradients.
    fn sums(&self, values: &Values) -> Vec<Tensor> {
        let scale = self.state.loss_scale.factor(|variable| values.get(variable));
        let sum = |(weight, gradient): (&Weight, &Tensor)| {
            let gradient = divided(widen(gradient.clone()), scale.as_ref());
            weight.accumulated.iter().fold(gradient, |gradient, slot| gradient + values.get(slot))
        };
        self.updated().zip(Self::gradients(values)).map(sum).collect()
    }

    fn accumulate(&self, values: &mut Values) -> Result<()> {
        for (weight, sum) in self.updated().zip(self.sums(values)) {
            weight.accumulated.iter().try_for_each(|slot| values.set(slot, sum.clone()))?;
        }
        if let Some(accumulation) = &self.state.accumulation {
            values.set(&accumulation.count, values.get(&accumulation.count) + 1)?;
        }
        self.finish(values)
    }

    fn update(&self, values: &mut Values) -> Result<()> {
        let state = self.state;
        // A norm is taken before the division, which can then be a part of the rule's chain.
        let (gradients, divisor) = match &state.accumulation {
            Some(accumulation) => (self.sums(values), Some(constant(accumulation.steps as f64))),
            None => (Self::gradients(values).to_vec(), state.loss_scale.factor(|x| values.get(x))),
        };
        let factor = |gradients: &[Tensor], limit: f64| {
            let norm = divided(joint_norm(gradients), divisor.as_ref());
            let limit = like(limit.min(largest_float(norm.dtype())), norm.dtype());
            &limit / maximum(norm, &limit)
        };
        let mut joint_factor = None;
        let number = values.get(&state.iterations) + 1;
        for (weight, own) in self.updated().zip(&gradients) {
            let factor = match state.clipping {
                Clipping::None | Clipping::Value(_) => None,
                Clipping::Norm(limit) => Some(factor(std::slice::from_ref(own), limit)),
                Clipping::GlobalNorm(limit) => {
                    Some(joint_factor.get_or_insert_with(|| factor(&gradients, limit)).clone())
                }
            };
            let mut gradient = divided(widen(own.clone()), divisor.as_ref());
            if let Some(factor) = factor {
                gradient *= cast_if_needed(factor, gradient.dtype());
            }
            self.update_weight(values, weight, gradient, &number)?;
            if let Some(slot) = &weight.accumulated {
                // Unlike new zeros, these are written in place.
                values.set(slot, multiply_no_nan(values.get(slot), 0))?;
            }
        }
        self.finish(values)?;
        if let Some(accumulation) = &state.accumulation {
            values.set(&accumulation.count, constant(0i64))?;
        }
        if state.schedule.is_some() {
            values.set(&state.learning_rate, values.operands[gradients.len()].clone())?;
        }
        values.set(&state.iterations, number)
    }

    fn update_weight(
        &self,
        values: &mut Values,
        weight: &Weight,
        gradient: Tensor,
        number: &Tensor,
    ) -> Result<()> {
        let State { rule, clipping, weight_decay, .. } = self.state;
        let dtype = gradient.dtype().real();
        let mut rate = cast_if_needed(values.operands[values.operands.len() - 1].clone(), dtype);
        if weight.rate_factor != 1.0 {
            rate *= weight.rate_factor;
        }
        let decay = weight.decay.or(rule.weight_decay(&weight.variable)).unwrap_or(*weight_decay);
        let old = weight.get(values)?;
        weight.slots_of_its_shape().try_for_each(|slot| check_shape(&old, &values.get(slot)))?;

        // The new weight and slots, for the `part` of each tensor.
        let update = |part: fn(Tensor) -> Tensor| -> Result<Vec<Tensor>> {
            let (old, mut gradient) = (part(old.clone()), part(gradient.clone()));
            if let Clipping::Value(limit) = *clipping {
                let limit = limit.min(largest_float(dtype));
                gradient = clip_by_value(gradient, -limit, limit);
            }
            let step = Step {
                weight: if decay == 0.0 { old.clone() } else { &old - &old * decay * &rate },
                gradient,
                learning_rate: rate.clone(),
                number: cast(number, dtype),
                undecayed_weight: old.clone(),
            };
            let mut slots: Vec<_> = weight.rule_slots().map(|(_, x)| part(values.get(x))).collect();
            let new = rule.update(step, &mut slots)?;
            old.spec()?.check_fit(new.spec()?, "the weight that the rule gives")?;
            slots.push(new);
            Ok(slots)
        };
        let mut new = match gradient.dtype().is_complex() {
            true => update(real)?.iter().zip(update(imag)?).map(|(x, y)| complex(x, y)).collect(),
            false => update(|whole| whole)?,
        };
        weight.set(values, new.pop().expect("the weight comes last"))?;
        weight.rule_slots().zip(new).try_for_each(|((_, slot), value)| values.set(slot, value))
    }

    /// What follows each step that is not skipped, in Keras's order.
    fn finish(&self, values: &mut Values) -> Result<()> {
        for (weight, part) in self.weights() {
            self.state.update_average(values, weight, part)?;
            let variable = &weight.variable;
            if let Some(constraint) = variable.constraint().filter(|_| part == Part::Updated) {
                let free = values.get(variable);
                let held = constraint.call(free.clone());
                values.set(variable, require_like(held, &free, "the constrained weight")?)?;
            }
        }
        self.state.loss_scale.as_dynamic().map_or(Ok(()), |dynamic| dynamic.note_good_step(values))
    }
}

fn divided(x: Tensor, divisor: Option<&Tensor>) -> Tensor {
    divisor.into_iter().fold(x, |x, divisor| &x / cast_if_needed(divisor.clone(), x.dtype()))
}

fn check_shape(weight: &Tensor, slot: &Tensor) -> Result<()> {
    let fits = weight.shape()?.is_compatible_with(slot.shape()?);
    ensure!(fits, Shape, "a variable has changed shape since its optimizer was made");
    Ok(())
}
