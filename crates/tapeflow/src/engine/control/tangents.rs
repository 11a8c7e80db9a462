//! Forward mode for a branch or a loop: one op computes the values and their tangents side by side,
//! so nothing is kept from one iteration for another.

use super::dormant::Dormant;
use super::draft::Draft;
use super::op::{Control, Gives, Takes};
use crate::engine::autodiff::{Dual, push_forward};
use crate::engine::graph::{Body, Node, Parameter};
use crate::{DType, Result, Tensor, TensorSpec, constant, zeros_like};

/// A branch or a loop in which each tangent follows its value, among the parameters and the results.
pub(crate) struct WithTangents {
    draft: Draft,
    /// For each result of the original, whether it has a tangent.
    has_tangent: Vec<bool>,
    /// Whether a count of the iterations comes before all that.
    counts: bool,
}

impl Control {
    pub(crate) fn with_tangents(&self, inputs: &[Dual]) -> Result<WithTangents> {
        let (arguments, values) = inputs.split_at(self.takes.len());
        let mut tangents: Vec<_> = arguments.iter().map(|own| own.tangent.clone()).collect();
        for (&handle, value) in self.variables.iter().zip(values) {
            tangents[handle] = value.tangent.clone();
        }
        tangents.iter().flatten().try_for_each(Tensor::check)?;

        let seeded = self.bodies[0].parameters.iter().zip(&tangents).filter(|own| own.1.is_some());
        let dormant = self.dormant(seeded.map(|(parameter, _)| parameter.id()), true);
        let counts = !dormant.is_empty();

        let mut has_tangent = vec![false; self.gives.len()];
        (0..self.carried()).for_each(|place| has_tangent[place] = tangents[place].is_some());
        let bodies = loop {
            for place in (0..self.carried()).filter(|&place| has_tangent[place]) {
                tangents[place].get_or_insert_with(|| zeros_like(&arguments[place].value));
            }
            let known = has_tangent.clone();
            let trace =
                |index| self.body_with_tangents(index, &tangents, &dormant, &mut has_tangent);
            let bodies = (0..self.bodies.len()).map(trace).collect::<Result<Vec<_>>>()?;
            if known == has_tangent {
                break bodies;
            }
        };

        let (mut places, mut doubled) = (Vec::new(), Vec::<(Takes, Tensor)>::new());
        doubled.extend(counts.then(|| (Takes::State, constant(0i64))));
        for ((&takes, argument), tangent) in self.takes.iter().zip(arguments).zip(tangents) {
            places.push(doubled.len());
            doubled.extend([argument.value.clone()].into_iter().chain(tangent).map(|x| (takes, x)));
        }
        doubled.iter_mut().for_each(|(takes, _)| *takes = takes.moved(&places));
        let twice = |(&gives, &has): (&Gives, &bool)| vec![gives; 1 + usize::from(has)];
        let gives = self.gives.iter().zip(&has_tangent).flat_map(twice);
        let draft = Draft {
            flow: self.flow,
            bodies,
            arguments: doubled,
            gives: counts.then_some(Gives::Value).into_iter().chain(gives).collect(),
            selector: self.selector(inputs).map(|selector| selector.value.clone()),
        };
        Ok(WithTangents { draft, has_tangent, counts })
    }

    /// Marks in `has_tangent` the results that get one, and gives zeros for the other marked ones.
    fn body_with_tangents(
        &self,
        index: usize,
        tangents: &[Option<Tensor>],
        dormant: &Dormant,
        has_tangent: &mut [bool],
    ) -> Result<Body> {
        let (body, mut parameters) = (&self.bodies[index], Vec::new());
        let counts = !dormant.is_empty();
        parameters.extend(counts.then(|| Parameter::Tensor(TensorSpec::new(DType::I64, []))));
        for (parameter, tangent) in body.parameters.iter().zip(tangents) {
            let like =
                |tangent| Parameter::like(if parameter.is_opaque() { tangent } else { parameter });
            parameters
                .extend([Parameter::like(parameter)].into_iter().chain(tangent.as_ref().map(like)));
        }
        let traced = Body::trace(parameters, |x| {
            let (mut x, is_worker) = (x.into_iter(), index < self.workers().len());
            let iteration = counts.then(|| x.next()).flatten();
            let mask = |node: &Node, tangent| match &iteration {
                Some(iteration) => dormant.mask(node, iteration, tangent),
                None => tangent,
            };
            let dual = |tangent: &Option<Tensor>| {
                let (value, tangent) = (x.next()?, tangent.as_ref().and_then(|_| x.next()));
                Some(Dual { value, tangent: tangent.filter(|_| is_worker) })
            };
            let duals = push_forward(body, tangents.iter().filter_map(dual).collect(), &[], &mask)?;
            let mut results = Vec::from_iter(iteration.filter(|_| is_worker).map(|done| done + 1));
            for (place, Dual { value, tangent }) in duals.into_iter().enumerate() {
                let is_due = is_worker && (has_tangent[place] || tangent.is_some());
                let tangent = is_due.then(|| {
                    has_tangent[place] = true;
                    tangent.unwrap_or_else(|| zeros_like(&value))
                });
                results.extend([value].into_iter().chain(tangent));
            }
            Ok((results, ()))
        });
        Ok(traced?.0)
    }
}

impl WithTangents {
    /// Applies the op, and gives the outputs of the original with their tangents.
    pub(crate) fn apply(self) -> Result<Vec<Dual>> {
        let mut outputs = self.draft.apply()?.into_iter().skip(self.counts.into());
        let dual = |&has: &bool| {
            Some(Dual { value: outputs.next()?, tangent: has.then(|| outputs.next()).flatten() })
        };
        Ok(self.has_tangent.iter().chain([&false]).filter_map(dual).collect())
    }
}
