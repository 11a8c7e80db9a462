//! The nodes of a graph or a function, and the names by which they refer to one another.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use tapeflow_formats::proto::{AttrKind, FunctionDef, NodeDef};

use super::definitions::Definitions;
use super::gradients::Override;
use super::ops::{self, Entry};
use crate::engine::error::{ensure, error};
use crate::engine::op::NodeName;
use crate::{Result, Tensor};

/// An output of a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Port {
    pub(super) node: usize,
    pub(super) index: usize,
}

impl Port {
    /// The index of the output that only says that its node has run.
    pub(super) const DONE: usize = usize::MAX;

    pub(super) fn new(node: usize, index: usize) -> Self {
        Self { node, index }
    }

    /// The port that says that this one's node has run.
    pub(crate) fn done(self) -> Self {
        Self::new(self.node, Self::DONE)
    }

    pub(super) fn is_control(self) -> bool {
        self.index == Self::DONE
    }
}

/// A node, with what has been worked out about it.
pub(crate) struct Vertex {
    pub(super) def: NodeDef,
    /// `None` if the op is not supported.
    pub(super) entry: Option<&'static Entry>,
    pub(super) gradient: Option<Override>,
    /// The value of a `Const`.
    pub(super) constant: OnceLock<Tensor>,
    name: OnceLock<NodeName>,
    /// The names of the outputs, if the op is itself the name of a function.
    results: Option<Vec<String>>,
}

impl Vertex {
    fn new(def: NodeDef, definitions: &Definitions, function: Option<&str>) -> Arc<Self> {
        let called =
            definitions.functions.get(&def.op).and_then(|function| function.signature.as_ref());
        Arc::new(Self {
            entry: ops::entry(if called.is_some() { "PartitionedCall" } else { &def.op }),
            results: called
                .map(|called| called.outputs.iter().map(|result| result.name.clone()).collect()),
            gradient: definitions.gradient_of(&def, function),
            constant: OnceLock::new(),
            name: OnceLock::new(),
            def,
        })
    }

    pub(super) fn name(&self) -> NodeName {
        *self.name.get_or_init(|| NodeName::new(&self.def.name))
    }

    /// The op, without the prefix of its form for references.
    pub(super) fn op(&self) -> &str {
        self.def.op.strip_prefix("Ref").unwrap_or(&self.def.op)
    }

    /// The functions that the node may call.
    pub(super) fn callees(&self) -> Vec<&str> {
        let named = self.def.attrs.iter().flat_map(|attr| {
            match attr.value.as_ref().and_then(|value| value.kind.as_ref()) {
                _ if attr.name.starts_with('_') => &[][..],
                Some(AttrKind::Function(function)) => std::slice::from_ref(function),
                Some(AttrKind::List(list)) => &list.functions,
                _ => &[],
            }
        });
        named
            .map(|function| &*function.name)
            .chain(self.results.is_some().then_some(&*self.def.op))
            .collect()
    }

    /// The place among all the outputs of the first that is called `name`.
    fn first_output(&self, name: &str) -> Option<usize> {
        match (&self.results, self.entry) {
            (Some(results), _) => results.iter().position(|result| result == name),
            (None, Some(entry)) => {
                entry.output_starts(&self.def.attrs).find(|own| own.0 == name).map(|own| own.1)
            }
            // The op is unsupported, which a plan will report, so any output will do.
            (None, None) => Some(0),
        }
    }
}

pub(crate) struct Network {
    pub(super) nodes: Vec<Arc<Vertex>>,
    by_name: HashMap<String, usize>,
    /// A function's arguments, which are its first nodes.
    arguments: HashMap<String, usize>,
}

impl Network {
    /// The nodes at the top of a graph.
    pub(crate) fn of_graph(nodes: Vec<NodeDef>, definitions: &Definitions) -> Result<Self> {
        Self::new(nodes.into_iter().map(|def| Vertex::new(def, definitions, None)).collect(), 0)
    }

    pub(super) fn of_function(function: &FunctionDef, definitions: &Definitions) -> Result<Self> {
        let (name, arguments) =
            function.signature.as_ref().map_or(("", &[][..]), |own| (&own.name, &own.inputs));
        let argument = |name: &str| NodeDef {
            name: name.to_owned(),
            op: "Placeholder".into(),
            ..NodeDef::default()
        };
        let nodes =
            arguments.iter().map(|own| argument(&own.name)).chain(function.nodes.iter().cloned());
        Self::new(
            nodes.map(|def| Vertex::new(def, definitions, Some(name))).collect(),
            arguments.len(),
        )
    }

    fn new(nodes: Vec<Arc<Vertex>>, argument_count: usize) -> Result<Self> {
        let (mut by_name, mut arguments) = (HashMap::new(), HashMap::new());
        for (index, node) in nodes.iter().enumerate() {
            let (names, name) = (
                if index < argument_count { &mut arguments } else { &mut by_name },
                &node.def.name,
            );
            ensure!(
                names.insert(name.clone(), index).is_none(),
                Damaged,
                "two nodes are called {name:?}"
            );
        }
        Ok(Self { nodes, by_name, arguments })
    }

    /// The port that `text` names: `node`, `node:1` or `^node`, or in a function `argument` or
    /// `node:output:1`.
    pub(crate) fn port(&self, text: &str) -> Result<Port> {
        self.find(text).ok_or_else(|| error!(NotFound, "the graph has no tensor called {text:?}"))
    }

    fn find(&self, text: &str) -> Option<Port> {
        let node = |name: &str| self.by_name.get(name).or(self.arguments.get(name)).copied();
        if let Some(name) = text.strip_prefix('^') {
            return Some(Port::new(node(name)?, Port::DONE));
        }
        let index = |digits: &str| digits.parse::<u32>().ok().map(|index| index as usize);
        Some(match text.split(':').collect::<Vec<_>>()[..] {
            [name] => Port::new(self.arguments.get(name).copied().or_else(|| node(name))?, 0),
            [name, digits] => Port::new(node(name)?, index(digits)?),
            [name, output, digits] => {
                let node = node(name)?;
                Port::new(node, self.nodes[node].first_output(output)? + index(digits)?)
            }
            _ => return None,
        })
    }

    /// What a node needs: its inputs, the tensors that its custom gradient reads, and then the
    /// nodes that must run before it.
    pub(super) fn inputs(&self, node: usize) -> Result<Vec<Port>> {
        let Vertex { def, gradient, .. } = &*self.nodes[node];
        let names = def
            .inputs
            .iter()
            .map(String::as_str)
            .chain(gradient.iter().flat_map(Override::tensors));
        let port = |name: &str| {
            self.find(name).ok_or_else(|| {
                error!(Damaged, "the node {:?} takes {name:?}, which does not exist", def.name)
            })
        };
        let mut ports = names.map(port).collect::<Result<Vec<_>>>()?;
        ports.sort_by_key(|port| port.is_control());
        // `PrintV2` prints nothing here, so the ops that format its text are not needed.
        ports.retain(|port| def.op != "PrintV2" || port.is_control());
        Ok(ports)
    }

    /// The port whose value `port` has, going back through the nodes that `passes` names.
    pub(super) fn origin(&self, mut port: Port, passes: impl Fn(Port, &str) -> bool) -> Port {
        // The number of steps is bounded, since a damaged graph may have a cycle.
        for _ in 0..self.nodes.len() {
            let node = &self.nodes[port.node];
            match node
                .def
                .inputs
                .first()
                .filter(|_| passes(port, node.op()))
                .and_then(|input| self.find(input))
            {
                Some(earlier) => port = earlier,
                None => break,
            }
        }
        port
    }

    pub(crate) fn definitions(&self) -> impl Iterator<Item = &NodeDef> {
        self.nodes.iter().map(|node| &node.def)
    }

    pub(crate) fn definition(&self, port: Port) -> &NodeDef {
        &self.nodes[port.node].def
    }
}
