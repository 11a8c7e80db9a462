//! What all the graphs of one file share. Its functions are planned when they are first needed.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::OnceLock;

use tapeflow_formats::files::Bounds;
use tapeflow_formats::proto::{AttrKind, FunctionDef, GraphDef, NodeDef};

use super::definitions::Definitions;
use super::network::{Network, Port};
use super::plan::Plan;
use super::planner::Planner;
use super::resources::Resources;
use super::value::Value;
use crate::engine::error::error;
use crate::tensorflow::{dtype_of, shape_of};
use crate::{Result, Shape, Variable};

pub(crate) struct Library {
    pub(crate) definitions: Definitions,
    pub(crate) resources: Resources,
    planned: HashMap<String, OnceLock<Result<Function>>>,
    /// The version of TensorFlow's graph format that the file was written in.
    producer: i32,
}

pub(super) struct Function {
    pub(super) plan: Plan,
    /// For each result, whether it is the argument of the same number, unchanged.
    pub(super) passes_on: Vec<bool>,
}

impl Library {
    /// Takes the functions out of `graph`.
    pub(crate) fn new(graph: &mut GraphDef, bounds: Option<Bounds>) -> Self {
        let definitions = Definitions::new(graph.library.take().unwrap_or_default());
        Self {
            planned: definitions
                .functions
                .keys()
                .map(|name| (name.clone(), OnceLock::new()))
                .collect(),
            definitions,
            resources: Resources::new(bounds),
            producer: graph.versions.as_ref().map_or(0, |versions| versions.producer),
        }
    }

    pub(super) fn function(&self, name: &str) -> Result<&Function> {
        let planned = self
            .planned
            .get(name)
            .ok_or_else(|| error!(Damaged, "the function {name:?} is called and not defined"))?;
        let planned = planned.get_or_init(|| {
            self.plan(&self.definitions.functions[name])
                .map_err(|error| error.within(format_args!("the function {name:?}")))
        });
        planned.as_ref().map_err(Clone::clone)
    }

    fn plan(&self, definition: &FunctionDef) -> Result<Function> {
        let (network, signature) = (
            Network::of_function(definition, &self.definitions)?,
            definition.signature.clone().unwrap_or_default(),
        );
        let arguments: Vec<_> =
            (0..signature.inputs.len()).map(|node| Port::new(node, 0)).collect();
        let returned = |name: &str| {
            definition
                .returns
                .get(name)
                .ok_or_else(|| error!(Damaged, "the result {name:?} is missing"))
        };
        let results = signature
            .outputs
            .iter()
            .map(|result| network.port(returned(&result.name)?))
            .collect::<Result<Vec<_>>>()?;
        let effects =
            definition.control_returns.values().map(|node| network.port(&format!("^{node}")));
        let fetches = results.iter().copied().map(Ok).chain(effects).collect::<Result<Vec<_>>>()?;
        let passes_on = results.iter().enumerate().map(|(place, &result)| {
            arguments.get(place) == Some(&network.origin(result, |_, op| op == "Identity"))
        });
        Ok(Function {
            plan: Planner::plan(&network, &arguments, &fetches)?,
            passes_on: passes_on.collect(),
        })
    }

    /// The unsupported ops of `plan` and of the functions that it calls, each with the name of a
    /// node that uses it.
    pub(super) fn missing_ops(&self, plan: &Plan) -> Result<BTreeMap<String, String>> {
        let (mut missing, mut seen, mut pending) = (BTreeMap::new(), HashSet::new(), vec![plan]);
        while let Some(plan) = pending.pop() {
            for vertex in plan.vertices() {
                if vertex.entry.is_none() {
                    missing.entry(vertex.def.op.clone()).or_insert_with(|| vertex.def.name.clone());
                }
                for callee in vertex.callees().into_iter().filter(|&callee| seen.insert(callee)) {
                    pending.push(&self.function(callee)?.plan);
                }
            }
        }
        Ok(missing)
    }

    /// The shape in a node's attribute `shape`, unless its rank is unknown.
    pub(super) fn declared_shape(&self, node: &NodeDef) -> Option<Shape> {
        let Some(AttrKind::Shape(shape)) = node.attr("shape") else { return None };
        // Early versions had no way to say that a rank is unknown, and wrote a scalar's shape.
        let is_ambiguous = node.op == "Placeholder" && self.producer < 22 || node.op == "Variable";
        shape_of(shape).filter(|shape| !(is_ambiguous && shape.rank() == 0))
    }

    /// Makes the variables of the nodes at the top of a graph, with no values yet, and names each
    /// as its node is named.
    pub(crate) fn declare_variables(
        &self,
        network: &Network,
        role_of: impl Fn(&str) -> Result<crate::engine::variable::Role>,
    ) -> Result<Vec<(String, Variable)>> {
        let mut variables = Vec::new();
        for node in network
            .definitions()
            .filter(|node| matches!(&*node.op, "VarHandleOp" | "VariableV2" | "Variable"))
        {
            self.resources.of_node(node, || {
                let Some(&AttrKind::DType(dtype)) = node.attr("dtype") else {
                    return Err(error!(Damaged, "the variable {:?} has no dtype", node.name));
                };
                // An unsupported dtype is an error only where the variable is used.
                let dtype = match dtype_of(dtype) {
                    Ok(dtype) => dtype,
                    Err(error) => return Ok(Value::Failed(error)),
                };
                let variable = Variable::declared(
                    &node.name,
                    dtype,
                    self.declared_shape(node),
                    role_of(&node.name)?,
                )?;
                variables.push((node.name.clone(), variable.clone()));
                Ok(Value::Variable(variable))
            })?;
        }
        Ok(variables)
    }
}
