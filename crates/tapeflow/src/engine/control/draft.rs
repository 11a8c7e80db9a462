//! Making a branch or a loop out of traced bodies.

use super::op::{Control, Flow, Gives, Takes, marked};
use crate::engine::autodiff::{Residuals, is_taping};
use crate::engine::graph::trace::{is_building_graph, is_tracing};
use crate::engine::graph::{Body, Node, require_group};
use crate::engine::op::{Purity, apply_opaque_many};
use crate::engine::ops::PassOn;
use crate::engine::tensor::{IdMap, IdSet};
use crate::engine::variable::read_by;
use crate::{DType, Dim, Result, Shape, Tensor, TensorSpec, Variable};

/// The parts of a [`Control`], whose bodies may still use tensors and variables from outside.
pub(crate) struct Draft {
    pub(super) flow: Flow,
    pub(super) bodies: Vec<Body>,
    /// What each parameter takes, and of which tensor.
    pub(super) arguments: Vec<(Takes, Tensor)>,
    pub(super) gives: Vec<Gives>,
    pub(super) selector: Option<Tensor>,
}

impl Draft {
    /// The loop that calls `body` on each of the `count` rows of `rows`, and stacks its results.
    pub(crate) fn over_rows(body: Body, rows: Vec<Tensor>, count: Dim) -> Self {
        Self {
            flow: Flow::Loop { is_reversed: false },
            gives: vec![Gives::Stack; body.results.len()],
            bodies: vec![body],
            arguments: rows.into_iter().map(|rows| (Takes::Row, rows)).collect(),
            selector: Some(count.to_tensor(DType::I64)),
        }
    }

    /// Applies the op. Gives an output for each result, and then the op's last.
    pub(crate) fn apply(mut self) -> Result<Vec<Tensor>> {
        let unchanged = self.remove_unchanged_state();
        self.hoist_reads();
        self.remove_unused_parameters();
        self.pass_captures();

        let (asked, variables) = (self.gives.len(), self.variables());
        let purity = self.bodies.iter().map(Body::purity).max().unwrap_or(Purity::Pure);
        if purity == Purity::Changes && unchanged.is_empty() {
            require_group()?;
        }
        let residuals = match self.flow {
            _ if !is_tracing() && !is_taping() => Vec::new(),
            Flow::Branch => self.add_residuals_of_arms()?,
            Flow::Loop { .. } => vec![self.add_residuals_of_step()],
        };
        let outputs = self.output_specs()?;
        let Self { flow, bodies, arguments, gives, selector } = self;
        let (takes, mut inputs): (Vec<_>, Vec<_>) = arguments.into_iter().unzip();
        let values = variables.iter().filter_map(|&place| Variable::of_handle(&inputs[place]));
        inputs.extend(values.map(Variable::value).chain(selector).collect::<Vec<_>>());

        let programs = Default::default();
        let op = Control {
            flow,
            bodies,
            takes,
            gives,
            variables,
            residuals,
            asked,
            outputs,
            purity,
            programs,
        };
        let mut outputs = apply_opaque_many(op, inputs)?.into_iter();
        let output = |start: Option<Tensor>| start.map(crate::identity).or_else(|| outputs.next());
        let given: Vec<_> = unchanged.into_iter().filter_map(output).collect();
        Ok(given.into_iter().chain(outputs.last()).collect())
    }

    /// Has the bodies capture each part of the state that the step only passes on, as TensorFlow's
    /// loops do with their weights. A gradient would otherwise keep it for every iteration. Gives,
    /// for each result, its value if it is such a part.
    fn remove_unchanged_state(&mut self) -> Vec<Option<Tensor>> {
        let (step, mut unchanged) = (&self.bodies[0], vec![None; self.gives.len()]);
        let producers = step.producers();
        let is_identity = |node: &&&Node| node.op.downcast() == Some(&PassOn::Identity);
        for (place, (takes, start)) in self.arguments.iter().enumerate() {
            let behind = |x: &&Tensor| Some(&producers.get(&x.id()).filter(is_identity)?.inputs[0]);
            let result = step.results.get(place).filter(|_| *takes == Takes::State);
            let origin = std::iter::successors(result, behind).last();
            if origin.is_some_and(|x| x.id() == step.parameters[place].id()) {
                unchanged[place] = Some(start.clone());
            }
        }
        // A loop runs only if one of its outputs is used. In a graph, that goes for its effects too.
        if unchanged.iter().all(Option::is_some)
            || step.purity() == Purity::Changes && is_building_graph()
        {
            unchanged.fill(None);
        }
        let stays: Vec<_> = unchanged.iter().map(Option::is_none).collect();
        if stays.contains(&false) {
            for body in &mut self.bodies {
                let starts = body.parameters.iter().zip(&unchanged);
                let starts = starts.filter_map(|(own, start)| Some((own.id(), start.clone()?)));
                *body = body.with_replaced(&starts.collect());
            }
            self.bodies[0] = self.bodies[0].with_results(marked(&self.bodies[0].results, &stays));
            self.gives = marked(&self.gives, &stays);
            let keep = (0..self.arguments.len()).map(|place| stays.get(place) != Some(&false));
            self.retain_parameters(&keep.collect::<Vec<_>>());
        }
        unchanged
    }

    /// The variable that `handle`, a tensor of `body`, stands for.
    fn variable_of<'a>(&'a self, body: &Body, handle: &'a Tensor) -> Option<&'a Variable> {
        Variable::of_handle(handle)?;
        let place = body.parameters.iter().position(|own| own.id() == handle.id());
        Variable::of_handle(place.map_or(handle, |place| &self.arguments[place].1))
    }

    /// Reads once, before the op, each variable that nothing inside it can change. A gradient then
    /// needs one value, and not one from each iteration.
    fn hoist_reads(&mut self) {
        let is_unknown_effect = |node: &Node| node.op.is_users() && node.op.has_effects();
        if self.bodies.iter().any(|body| body.any_node(&is_unknown_effect)) {
            return;
        }
        let mut changed = IdSet::default();
        for body in &self.bodies {
            let effects = body.nodes.iter().filter(|node| node.op.purity() == Purity::Changes);
            let inputs = effects.flat_map(|node| &*node.inputs);
            changed.extend(inputs.filter_map(|x| self.variable_of(body, x)).map(Variable::id));
        }
        let mut values = IdMap::<Tensor>::default();
        for index in 0..self.flow.workers(&self.bodies).len() {
            let body = &self.bodies[index];
            let hoisted = |node: &Node| {
                read_by(&*node.op, &node.inputs).filter(|own| own.dtype().is_differentiable())?;
                let variable = self.variable_of(body, &node.inputs[0])?;
                (!changed.contains(&variable.id())).then_some(())?;
                let value =
                    values.entry(variable.handle().id()).or_insert_with(|| variable.value());
                Some((node.outputs[0].id(), value.clone()))
            };
            self.bodies[index] =
                body.with_replaced(&body.nodes.iter().filter_map(hoisted).collect());
        }
    }

    fn remove_unused_parameters(&mut self) {
        let mut keep: Vec<_> = self.arguments.iter().map(|own| own.0 == Takes::State).collect();
        for body in &self.bodies {
            let uses = body.uses();
            let used = body.parameters.iter().map(|own| uses.contains_key(&own.id()));
            keep.iter_mut().zip(used).for_each(|(keep, is_used)| *keep |= is_used);
        }
        for (place, (takes, _)) in self.arguments.iter().enumerate() {
            if let Takes::Cropped(sizes) = *takes {
                keep[sizes] |= keep[place];
            }
        }
        self.retain_parameters(&keep);
    }

    fn retain_parameters(&mut self, keep: &[bool]) {
        let kept_before = |count: &mut usize, &keep: &bool| {
            Some(std::mem::replace(count, *count + usize::from(keep)))
        };
        let places: Vec<_> = keep.iter().scan(0, kept_before).collect();
        self.arguments = marked(&self.arguments, keep);
        self.arguments.iter_mut().for_each(|(takes, _)| *takes = takes.moved(&places));
        self.bodies.iter_mut().for_each(|body| body.parameters = marked(&body.parameters, keep));
    }

    /// Makes parameters of the tensors that the bodies use from outside.
    fn pass_captures(&mut self) {
        let mut seen = IdSet::default();
        let captures = self.bodies.iter().flat_map(Body::captures);
        let captures: Vec<_> = captures.filter(|capture| seen.insert(capture.id())).collect();
        self.bodies.iter_mut().for_each(|body| body.parameters.extend_from_slice(&captures));
        self.arguments.extend(captures.into_iter().map(|capture| (Takes::Whole, capture)));
    }

    /// The parameters that are variables which are read, and could get a gradient.
    fn variables(&self) -> Vec<usize> {
        let is_read = |body: &Body, handle: &Tensor| {
            let reads = body.nodes.iter().filter(|node| read_by(&*node.op, &node.inputs).is_some());
            let mut reads = reads.filter(|node| node.outputs[0].dtype().is_differentiable());
            handle.is_opaque() && reads.any(|node| node.inputs[0].id() == handle.id())
        };
        let workers = self.flow.workers(&self.bodies);
        (0..self.arguments.len())
            .filter(|&place| workers.iter().any(|body| is_read(body, &body.parameters[place])))
            .collect()
    }

    fn add_residuals_of_step(&mut self) -> Residuals {
        let (step, arguments) = (&self.bodies[0], &self.arguments);
        let varying = arguments.iter().take_while(|(takes, _)| *takes != Takes::Whole).count();
        let (nodes, residuals) = Residuals::of(step, &step.parameters, &step.invariants(varying));

        let mut results = step.results.clone();
        let stacked = results.iter().zip(&self.gives).filter(|(_, gives)| **gives != Gives::Value);
        let mut stacked: IdSet = stacked.map(|(result, _)| result.id()).collect();
        let needed = residuals.tensors().chain(residuals.sizes());
        results.extend(needed.filter(|x| stacked.insert(x.id())).cloned());
        self.gives.resize(results.len(), Gives::Residual);
        self.bodies[0] = Body::with_effects(&nodes, step.parameters.clone(), results);
        residuals
    }

    /// The arms share an output where their residuals have the same spec. An arm that has nothing
    /// for an output gives zeros.
    fn add_residuals_of_arms(&mut self) -> Result<Vec<Residuals>> {
        let (mut specs, mut arms) = (Vec::<TensorSpec>::new(), Vec::new());
        for arm in &self.bodies {
            let parameters = arm.parameters.iter().map(Tensor::id).collect();
            let (nodes, residuals) = Residuals::of(arm, &arm.parameters, &parameters);
            let mut filled: Vec<Option<Tensor>> = vec![None; specs.len()];
            let given: IdSet = arm.results.iter().map(Tensor::id).collect();
            for x in residuals.tensors().filter(|x| !given.contains(&x.id())) {
                let fits =
                    |&place: &usize| filled[place].is_none() && specs[place] == *x.spec_unchecked();
                let place = (0..specs.len()).find(fits).unwrap_or_else(|| {
                    specs.push(x.spec_unchecked().clone());
                    filled.push(None);
                    specs.len() - 1
                });
                filled[place] = Some(x.clone());
            }
            arms.push((nodes, filled, residuals));
        }
        self.gives.resize(self.gives.len() + specs.len(), Gives::Value);
        let complete =
            |(arm, (mut nodes, mut filled, residuals)): (&mut Body, (Vec<_>, Vec<_>, _))| {
                filled.resize(specs.len(), None);
                let mut results = arm.results.clone();
                for (own, spec) in filled.into_iter().zip(&specs) {
                    results.push(own.map_or_else(|| add_filler(&mut nodes, spec), Ok)?);
                }
                *arm = Body::with_effects(&nodes, arm.parameters.clone(), results);
                Ok(residuals)
            };
        self.bodies.iter_mut().zip(arms).map(complete).collect()
    }

    fn output_specs(&self) -> Result<Vec<TensorSpec>> {
        let workers = self.flow.workers(&self.bodies);
        let count = self.selector.as_ref().filter(|_| self.flow != Flow::Branch);
        let count = count.map(Tensor::known_integers).transpose()?.flatten();
        let count = count.and_then(|count| usize::try_from(count[0]).ok());
        let spec = |(place, gives): (usize, &Gives)| {
            let TensorSpec { dtype, shape } = workers[0].results[place].spec_unchecked();
            let shapes = workers.iter().map(|arm| &arm.results[place].spec_unchecked().shape);
            let shape = match (self.flow, gives) {
                (Flow::Branch, _) => shapes.fold(shape.clone(), |all, own| all.loosened_for(own)),
                (_, Gives::Value) => workers[0].parameters[place].spec_unchecked().shape.clone(),
                _ => shape.stacked(count),
            };
            TensorSpec::of(*dtype, shape)
        };
        let number = TensorSpec::of(DType::I64, Shape::SCALAR);
        Ok(self.gives.iter().enumerate().map(spec).chain([number]).collect())
    }
}

impl Takes {
    /// This, after each parameter has moved to its one of `places`.
    pub(super) fn moved(self, places: &[usize]) -> Self {
        if let Self::Cropped(sizes) = self { Self::Cropped(places[sizes]) } else { self }
    }
}

/// Appends to `nodes` those that give the smallest zeros that fit `spec`, and returns the zeros.
fn add_filler(nodes: &mut Vec<Node>, spec: &TensorSpec) -> Result<Tensor> {
    let sizes: Vec<_> = spec.shape.iter().map(Option::unwrap_or_default).collect();
    let (mut filler, ()) = Body::trace([], |_| Ok((vec![crate::zeros(sizes, spec.dtype)], ())))?;
    nodes.append(&mut filler.nodes);
    Ok(filler.results.remove(0))
}
