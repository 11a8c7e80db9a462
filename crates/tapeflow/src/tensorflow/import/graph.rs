//! A file's graph, inside a [`Graph`](crate::Graph).
//!
//! Every node that can be lowered is lowered on import, so that formulas and gradients can be built
//! on its tensors. The others get failed tensors. A run that names only imported tensors does not
//! use any of that: it is planned from the file's nodes for its own feeds, whose ranks are then
//! known and which may cut off ops that we lack.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tapeflow_formats::proto::{AttrKind, MetaGraphDef, NodeDef};

use super::bindings::Binding;
use super::callable::Callable;
use super::interpreter;
use super::library::Library;
use super::network::{Network, Port};
use super::plan::{Outcome, Unit, Work};
use super::planner::Planner;
use super::table::TableBinding;
use super::value::Value;
use crate::engine::error::error;
use crate::engine::graph::trace::{GraphFile, Trace, isolated};
use crate::engine::graph::{LruCache, Operation, gather};
use crate::engine::tensor::IdMap;
use crate::tensorflow::{dtype_of, roles_in, variable_collection};
use crate::{DType, Error, Result, Tensor, control_dependencies, name_scope, named};

pub(crate) struct Imported {
    library: Arc<Library>,
    network: Network,
    /// What the file's saver restores, if it has one.
    pub(crate) bindings: Option<Vec<Binding>>,
    pub(crate) tables: Vec<TableBinding>,
    pub(crate) variable_count: usize,
    /// Why each node that has no tensors has none.
    failures: HashMap<usize, Error>,
    tensors: Mutex<Tensors>,
    runs: LruCache<[Vec<Port>; 2], Callable>,
}

#[derive(Default)]
struct Tensors {
    by_port: HashMap<Port, Tensor>,
    ports: IdMap<Port>,
}

impl Tensors {
    fn insert(&mut self, port: Port, tensor: Tensor) {
        self.ports.insert(tensor.id(), port);
        self.by_port.insert(port, tensor);
    }
}

impl Imported {
    /// Adds the graph of `meta` to `trace`, which is under way.
    pub(crate) fn new(mut meta: MetaGraphDef, trace: &Trace) -> Result<Self> {
        let mut graph = meta.graph.take().unwrap_or_default();
        let library = Arc::new(Library::new(&mut graph, None));
        let network = Network::of_graph(graph.nodes, &library.definitions)?;
        let variables =
            library.declare_variables(&network, roles_in(&meta, meta.collections.is_empty())?)?;
        let bindings = meta
            .saver
            .as_ref()
            .map(|saver| Binding::of_saver(&library, &network, saver))
            .transpose()?;

        // A table that cannot be filled is an error only where it is used.
        for node in variable_collection(&meta, "table_initializer")?
            .keys()
            .map(String::as_str)
            .chain(["init_all_tables"])
        {
            let fill = |port: Port| {
                Callable::of_graph(&library, &network, &[], Vec::new(), &[port.done()])?
                    .values(Vec::new())
            };
            let _ = isolated(|| network.port(node).and_then(fill));
        }

        let plan = Planner::plan_everything(&network)?;
        let mut imported = Self {
            tables: library.resources.restored_tables(),
            library,
            network,
            bindings,
            variable_count: variables.len(),
            failures: HashMap::new(),
            tensors: Mutex::default(),
            runs: LruCache::default(),
        };
        plan.walk(Vec::new(), &mut |unit, inputs| Ok(imported.add(unit, inputs)))?;

        let initializers = variable_collection(&meta, "variables")?;
        let initializer_of = |name: &str| {
            let listed = initializers.get(name).map(|variable| &variable.initializer_name);
            let node = listed.filter(|node| !node.is_empty()).cloned();
            imported.operation(&node.unwrap_or(format!("{name}/Assign")))
        };
        let found: IdMap<_> = variables
            .iter()
            .map(|(name, variable)| (variable.id(), initializer_of(name)))
            .collect();
        for (variable, initializer) in &mut trace.contents().variables {
            if let Some(found) = found.get(&variable.id()) {
                initializer.clone_from(found);
            }
        }
        Ok(imported)
    }

    /// Lowers a unit, and records its tensors.
    fn add(&mut self, unit: &Unit, inputs: Vec<Value>) -> Outcome {
        self.lower(unit, inputs).unwrap_or_else(|error| {
            self.failures.extend(unit.outputs.iter().map(|port| (port.node, error.clone())));
            Outcome::All(Value::Failed(error))
        })
    }

    fn lower(&self, unit: &Unit, inputs: Vec<Value>) -> Result<Outcome> {
        inputs.iter().try_for_each(Value::check)?;
        let node = &unit.vertex.def;
        if node.op.starts_with("Placeholder") {
            let tensor = self.placeholder(node, inputs.first())?;
            self.tensors().insert(Port::new(unit.node, 0), tensor.clone());
            return Ok(Outcome::Each(vec![tensor.clone().into()], Value::Done(Some(tensor))));
        }
        let token =
            |input: &Value| if let Value::Done(token) = input { token.clone() } else { None };
        let before: Vec<_> = inputs.iter().filter_map(token).collect();
        let perform = || {
            name_scope(&node.name, || gather(|| interpreter::perform(unit, &self.library, inputs)))
        };
        let (Outcome::Each(mut values, _), effects) = control_dependencies(&before, perform)?
        else {
            return Err(error!(
                InvalidArgument,
                "the node {:?} is in a branch that is never taken", node.name
            ));
        };

        let (waits, is_node) =
            ([before, effects].concat(), matches!(unit.work, Work::Node | Work::Fork));
        let mut computed = waits.clone();
        for (index, value) in values.iter_mut().enumerate() {
            let port = if is_node { Port::new(unit.node, index) } else { unit.outputs[index] };
            let name = &self.network.definition(port).name;
            let is_reference = matches!(value, Value::Variable(_)) && node.op != "VarHandleOp";
            if (matches!(value, Value::Tensor(_)) || is_reference)
                && !matches!(unit.work, Work::Fork)
            {
                let name = if is_reference { format!("{name}/value") } else { name.clone() };
                let tensor = control_dependencies(&waits, || named(&name, value.tensor()));
                self.tensors().insert(port, tensor.clone());
                // Later nodes take the named tensor, with two exceptions. A reference stays an
                // alias of its variable, unless its users must wait for something. A string stays a
                // constant, since lowerings need its value.
                if tensor.dtype() != DType::String && !(is_reference && waits.is_empty()) {
                    *value = tensor.clone().into();
                }
                computed.extend((!is_reference).then_some(tensor));
            }
        }
        let finished =
            || name_scope(&node.name, || Operation::after(computed.clone())).into_token();
        let done = finished();
        for &port in unit.outputs.iter().filter(|port| port.is_control()) {
            self.tensors()
                .insert(port, if port.node == unit.node { done.clone() } else { finished() });
        }
        values
            .iter_mut()
            .filter(|value| matches!(value, Value::Done(_)))
            .for_each(|value| *value = Value::Done(Some(done.clone())));
        Ok(Outcome::Each(values, Value::Done(Some(done))))
    }

    fn placeholder(&self, node: &NodeDef, default: Option<&Value>) -> Result<Tensor> {
        let tensor = match (
            self.library.declared_shape(node),
            default.filter(|_| node.op != "Placeholder").map(Value::tensor),
        ) {
            (shape, Some(default)) => {
                let shape = shape.unwrap_or(vec![-1; default.rank()?].into());
                crate::placeholder_with_default(&node.name, default, shape)
            }
            (Some(shape), None) => crate::placeholder(&node.name, self.dtype(node)?, shape),
            (None, None) => {
                return Err(error!(
                    Unsupported,
                    "the rank of the placeholder {:?} is unknown, so what depends on it can be fed \
                     and fetched, but not built on",
                    node.name
                ));
            }
        };
        tensor.check().map(|()| tensor)
    }

    /// The dtype of a node's first output, from its attributes or else those of a node that takes
    /// it.
    fn dtype(&self, node: &NodeDef) -> Result<DType> {
        let of_user = || {
            let takes_it = |user: &&NodeDef| user.inputs.first() == Some(&node.name);
            let user = self.network.definitions().find(takes_it)?;
            user.attr("SrcT").or(user.attr("T"))
        };
        match node.attr("dtype").or_else(of_user).or(node.attr("T")) {
            Some(&AttrKind::DType(number)) => dtype_of(number),
            _ => Ok(DType::F32),
        }
    }

    fn tensors(&self) -> MutexGuard<'_, Tensors> {
        self.tensors.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn at(&self, port: Port) -> Tensor {
        let mut tensors = self.tensors();
        if !tensors.by_port.contains_key(&port) {
            let node = self.network.definition(port);
            let hidden = || {
                error!(InvalidArgument, "the node {:?} has no such tensor to build on", node.name)
            };
            let error = self.failures.get(&port.node).cloned().unwrap_or_else(hidden);
            tensors.insert(port, Tensor::failed(self.dtype(node).unwrap_or(DType::F32), error));
        }
        tensors.by_port[&port].clone()
    }

    /// Each node, and whether its op is supported.
    pub(crate) fn nodes(&self) -> impl Iterator<Item = (&NodeDef, bool)> {
        self.network.nodes.iter().map(|node| (&node.def, node.entry.is_some()))
    }

    /// Fails if a node was not lowered, other than those of a saver.
    pub(crate) fn check_whole(&self) -> Result<()> {
        let is_needed =
            |(node, _): &(&usize, &Error)| !self.network.nodes[**node].def.name.starts_with("save");
        let first = self.failures.iter().filter(is_needed).min_by_key(|(node, _)| **node);
        first.map_or(Ok(()), |(_, error)| Err(error.clone()))
    }
}

impl GraphFile for Imported {
    fn tensor(&self, name: &str) -> Option<Tensor> {
        self.network.port(name).ok().map(|port| self.at(port))
    }

    fn operation(&self, name: &str) -> Option<Tensor> {
        self.network.port(name).ok().map(|port| self.at(port.done()))
    }

    fn run(
        &self,
        fed: &[Tensor],
        values: &[Tensor],
        fetches: &[Tensor],
    ) -> Option<Result<Vec<Tensor>>> {
        let ports = |all: &[Tensor]| {
            all.iter()
                .map(|x| self.tensors().ports.get(&x.id()).copied())
                .collect::<Option<Vec<_>>>()
        };
        let key = [ports(fed)?, ports(fetches)?];
        let plan =
            || Callable::of_graph(&self.library, &self.network, &key[0], Vec::new(), &key[1]);
        Some(self.runs.get(&key, plan).and_then(|callable| callable.call(values.to_vec())))
    }
}
