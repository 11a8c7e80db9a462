//! What all the graphs of one file share: its functions, its variables and its tables.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use tapeflow_formats::files::Bounds;
use tapeflow_formats::proto::{AttrKind, FunctionDef, GraphDef, NodeDef};

use super::bindings::Binding;
use super::gradients::CustomGradient;
use super::network::{Network, Port};
use super::plan::Plan;
use super::planner::Planner;
use super::value::Value;
use crate::error::error;
use crate::interop::{dtype_of, shape_of};
use crate::{Result, Shape, Variable};

#[derive(Default)]
pub(crate) struct Library {
    functions: HashMap<String, (FunctionDef, OnceLock<Result<Function>>)>,
    /// The function that is the gradient of each function that has one.
    pub(super) function_gradients: HashMap<String, String>,
    /// The function for each `_gradient_op_type`.
    pub(crate) registered_gradients: HashMap<String, String>,
    /// What the model's objects say of those functions.
    pub(crate) custom_gradients: OnceLock<HashMap<String, CustomGradient>>,
    /// The variables and tables, by their shared names.
    resources: Mutex<HashMap<Vec<u8>, Value>>,
    /// What a restore op has been seen to assign.
    pub(super) bindings: Mutex<Vec<Binding>>,
    /// The only files that an op may read.
    pub(super) bounds: Option<Bounds>,
    producer: i32,
}

pub(super) struct Function {
    pub(super) plan: Plan,
    pub(super) result_count: usize,
    /// Whether each result is the argument of the same number.
    pub(super) passes_on: Vec<bool>,
}

impl Library {
    /// Takes the functions out of `graph`.
    pub(crate) fn new(graph: &mut GraphDef, bounds: Option<Bounds>) -> Self {
        let library = graph.library.take().unwrap_or_default();
        let named = |function: FunctionDef| {
            Some((function.signature.as_ref()?.name.clone(), (function, OnceLock::new())))
        };
        Self {
            functions: library.functions.into_iter().filter_map(named).collect(),
            function_gradients: library
                .gradients
                .into_iter()
                .map(|pair| (pair.function, pair.gradient))
                .collect(),
            registered_gradients: library
                .registered_gradients
                .into_iter()
                .map(|pair| (pair.op_type, pair.gradient))
                .collect(),
            producer: graph.versions.as_ref().map_or(0, |versions| versions.producer),
            bounds,
            ..Self::default()
        }
    }

    pub(super) fn definition(&self, name: &str) -> Option<&FunctionDef> {
        self.functions.get(name).map(|(definition, _)| definition)
    }

    pub(super) fn function(&self, name: &str) -> Result<&Function> {
        let (definition, planned) = self
            .functions
            .get(name)
            .ok_or_else(|| error!(Damaged, "the function {name:?} is called and not defined"))?;
        let planned = planned.get_or_init(|| {
            self.plan(definition)
                .map_err(|error| error.within(format_args!("the function {name:?}")))
        });
        planned.as_ref().map_err(Clone::clone)
    }

    fn plan(&self, definition: &FunctionDef) -> Result<Function> {
        let (network, signature) = (
            Network::of_function(definition, self)?,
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
        let passes_on = results.iter().zip(&arguments).map(|(&result, &argument)| {
            network.origin(result, |_, op| op == "Identity") == argument
        });
        Ok(Function {
            plan: Planner::plan(&network, &arguments, &fetches)?,
            result_count: results.len(),
            passes_on: passes_on.collect(),
        })
    }

    pub(crate) fn call(self: &Arc<Self>, name: &str, arguments: Vec<Value>) -> Result<Vec<Value>> {
        let function = self.function(name)?;
        let mut results = function.plan.run(self, arguments)?;
        results.truncate(function.result_count);
        Ok(results)
    }

    /// The ops that we lack among those of `plan` and the functions that it calls, each with a node
    /// that has it.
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

    /// The variable or the table that `node` stands for, which `make` makes if it is the first to.
    pub(super) fn resource(
        &self,
        node: &NodeDef,
        make: impl FnOnce() -> Result<Value>,
    ) -> Result<Value> {
        let key = match node.attr("shared_name") {
            Some(AttrKind::Text(name)) if !name.is_empty() && !name.starts_with(ANONYMOUS) => {
                name.to_vec()
            }
            _ => node.name.clone().into_bytes(),
        };
        let mut resources = self.resources.lock().unwrap_or_else(PoisonError::into_inner);
        if !resources.contains_key(&key) {
            resources.insert(key.clone(), make()?);
        }
        Ok(resources[&key].clone())
    }

    /// Forgets the tables that have been made, so that the next of any name is a new one.
    pub(crate) fn forget_resources(&self) {
        self.resources.lock().unwrap_or_else(PoisonError::into_inner).clear();
    }

    /// Makes the variables of the nodes at the top of a graph, with no values yet, and names each
    /// as its node is named.
    pub(crate) fn declare_variables(
        &self,
        network: &Network,
        role_of: impl Fn(&str) -> Result<crate::variable::Role>,
    ) -> Result<Vec<(String, Variable)>> {
        let mut variables = Vec::new();
        for node in network
            .definitions()
            .filter(|node| matches!(&*node.op, "VarHandleOp" | "VariableV2" | "Variable"))
        {
            self.resource(node, || {
                let Some(&AttrKind::DType(dtype)) = node.attr("dtype") else {
                    return Err(error!(Damaged, "the variable {:?} has no dtype", node.name));
                };
                // It is refused only if it is used.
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

/// The shared name by which TensorFlow says that a resource is shared with nothing.
const ANONYMOUS: &[u8] = b"cd2c89b7-88b7-44c8-ad83-06c2a9158347";
