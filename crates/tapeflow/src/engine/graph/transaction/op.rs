//! Tracing a transaction, and the op that commits it.

use std::fmt;
use std::sync::Arc;

use super::branch::Branch;
use crate::engine::error::ensure;
use crate::engine::graph::trace::isolated;
use crate::engine::graph::{Body, Parameter};
use crate::engine::op::{Op, Primitive, Several};
use crate::engine::tensor::IdMap;
use crate::engine::variable::{read_by, update};
use crate::{Result, Tensor, TensorSpec, Variable, switch_case};

/// What a formula sees: the values of the transaction's variables so far, and its operands.
pub(crate) struct Values {
    of_variables: IdMap<Tensor>,
    pub(crate) operands: Vec<Tensor>,
}

impl Values {
    pub(crate) fn get(&self, variable: &Variable) -> Tensor {
        self.of_variables[&variable.id()].clone()
    }

    pub(crate) fn set(&mut self, variable: &Variable, value: Tensor) -> Result<()> {
        variable.check_fit(value.spec()?, "the new value of the variable")?;
        self.of_variables.insert(variable.id(), value);
        Ok(())
    }
}

/// Sets some values, or else works something out from them.
pub(crate) type Formula<'a, R = ()> = &'a dyn Fn(&mut Values) -> Result<R>;

/// Checks the variables' values and the operands, as one list, before anything is computed.
type Guard = Box<dyn Fn(&[Tensor]) -> Result<()> + Send + Sync>;

/// A change of some variables that has been traced, and can be made any number of times.
pub(crate) struct Transaction {
    name: &'static str,
    variables: Vec<Variable>,
    /// What is known of the variables' new values.
    outputs: Several<TensorSpec>,
    /// The variables that take any shape, each with what was assumed of it.
    assumptions: Vec<(Variable, TensorSpec)>,
    /// Variables that the formulas read for themselves. Their values follow the operands, since a
    /// read under the locks could wait for ever.
    reads: Vec<Variable>,
    selector: Option<Body>,
    branches: Vec<Branch>,
    guard: Guard,
}

impl Transaction {
    /// Traces `branches` on distinct `variables` and on `operands`. If there are several,
    /// `selector` gives the `i32` index of the one to take.
    pub(crate) fn trace(
        name: &'static str,
        variables: Vec<Variable>,
        operands: &[TensorSpec],
        selector: Formula<Tensor>,
        branches: &[Formula],
    ) -> Result<Self> {
        let specs = variables.iter().map(Variable::traced_spec).collect::<Result<Vec<_>>>()?;
        let trace = |formula: Formula<Vec<Tensor>>| {
            let parameters = specs.iter().chain(operands).cloned().map(Parameter::Tensor);
            let call = |mut inputs: Vec<Tensor>| {
                let operands = inputs.split_off(variables.len());
                let of_variables = variables.iter().map(Variable::id).zip(inputs).collect();
                Ok((formula(&mut Values { of_variables, operands })?, ()))
            };
            isolated(|| Body::trace(parameters, call)).map(|(body, ())| body)
        };
        let new_values = |values: &mut Values| variables.iter().map(|x| values.get(x)).collect();
        let traced = branches.iter().map(|change| trace(&|x| change(x).map(|()| new_values(x))));
        let mut bodies = traced.collect::<Result<Vec<_>>>()?;
        if branches.len() > 1 {
            bodies.push(trace(&|values| Ok(vec![selector(values)?]))?);
        }
        let reads = hoist_reads(&mut bodies)?;

        let (mut outputs, mut assumptions) = (Several::default(), Vec::new());
        for ((variable, spec), result) in variables.iter().zip(specs).zip(&bodies[0].results) {
            if variable.shape().is_some() {
                outputs.push(spec);
            } else {
                outputs.push(result.spec()?.clone());
                assumptions.push((variable.clone(), spec));
            }
        }
        let selector = bodies.split_off(branches.len()).pop();
        let (branches, guard) = (bodies.into_iter().map(Branch::new).collect(), Box::new(no_guard));
        Ok(Self { name, variables, outputs, assumptions, reads, selector, branches, guard })
    }

    /// Has `guard` check the variables' values and the operands each time. An export lacks it.
    pub(crate) fn guarded(
        self,
        guard: impl Fn(&[Tensor]) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { guard: Box::new(guard), ..self }
    }

    /// Whether the variables still have the ranks that it was traced for.
    pub(crate) fn is_current(&self) -> bool {
        self.assumptions.iter().all(|(x, spec)| x.traced_spec().is_ok_and(|now| now == *spec))
    }

    /// Makes the change, or adds it to the graph. It changes nothing if it fails.
    #[track_caller]
    pub(crate) fn commit(self: &Arc<Self>, mut operands: Vec<Tensor>) -> Result<()> {
        operands.extend(self.reads.iter().map(Variable::snapshot));
        update(&self.variables, Commit(self.clone()), operands)
    }
}

fn no_guard(_: &[Tensor]) -> Result<()> {
    Ok(())
}

/// Turns the reads of variables in any of `bodies` into further parameters of them all.
fn hoist_reads(bodies: &mut [Body]) -> Result<Vec<Variable>> {
    let nodes = bodies.iter().flat_map(|body| &body.nodes);
    let reads = nodes.filter_map(|node| {
        Some((read_by(&*node.op, &node.inputs)?.clone(), node.outputs[0].clone()))
    });
    let (variables, values): (Vec<_>, Vec<_>) = reads.unzip();
    for body in bodies {
        let parameters = [&body.parameters[..], &values].concat();
        *body = Body::with_effects(&body.nodes, parameters, body.results.clone());
        let captures = body.captures();
        ensure!(
            !captures.iter().any(|capture| Variable::of_handle(capture).is_some()),
            Unsupported,
            "a rule or a constraint cannot change a variable, or read one in a branch or a loop; \
             keep state in a slot"
        );
    }
    Ok(variables)
}

impl fmt::Debug for Transaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {} variables", self.name, self.variables.len())
    }
}

/// Takes the values of the variables, the operands and the reads. Gives the new values.
#[derive(Debug)]
struct Commit(Arc<Transaction>);

impl Op for Commit {
    fn name(&self) -> &'static str {
        self.0.name
    }

    fn infer(&self, _: &[Tensor]) -> Result<Several<TensorSpec>> {
        Ok(self.0.outputs.clone())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let Transaction { variables, selector, branches, guard, .. } = &*self.0;
        guard(inputs)?;
        let chosen = match selector {
            Some(selector) => selector.execute(inputs.to_vec())?[0].scalar::<i32>()? as usize,
            None => 0,
        };
        branches[chosen].run(variables, inputs)?;
        Ok(inputs[..variables.len()].iter().cloned().collect())
    }
}

impl Primitive for Commit {
    fn runs_on_host(&self) -> bool {
        true
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let replay = |branch| move || Branch::body(branch).replay(inputs.to_vec());
        let branches: Vec<_> = self.0.branches.iter().map(replay).collect();
        let Some(selector) = &self.0.selector else { return branches[0]().map(Several::from) };
        let branches: Vec<&dyn Fn() -> _> = branches.iter().map(|branch| branch as _).collect();
        switch_case(&selector.replay(inputs.to_vec())?[0], &branches).map(Several::from)
    }
}
