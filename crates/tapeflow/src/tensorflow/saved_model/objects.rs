//! The objects of a loaded model of TensorFlow 2, and the traces of its functions.

use std::collections::{HashSet, VecDeque};
use std::sync::Arc;

use tapeflow_formats::proto::{SavedConcreteFunction, SavedObject, SavedObjectGraph};

use super::signature::Deferred;
use crate::Result;
use crate::engine::error::error;
use crate::tensorflow::{Callable, Library, Value};

/// The functions that make a resource, such as a table, and that fill it.
pub(super) const CREATE: &str = "_create_resource";
pub(super) const INITIALIZE: &str = "_initialize";

pub(super) struct Objects {
    pub(super) library: Arc<Library>,
    pub(super) graph: SavedObjectGraph,
    /// The value of each node. A function that is bound to a node gets that value as an argument.
    pub(super) values: Vec<Value>,
}

/// The node that `node` has under `name`.
pub(super) fn child(graph: &SavedObjectGraph, node: usize, name: &str) -> Option<usize> {
    let edge = graph.nodes.get(node)?.children.iter().find(|edge| edge.name == name)?;
    Some(edge.node as usize).filter(|&child| child < graph.nodes.len())
}

impl Objects {
    pub(super) fn child(&self, node: usize, name: &str) -> Option<usize> {
        child(&self.graph, node, name)
    }

    /// The names of the traces of a node that is a function.
    pub(super) fn traces(&self, node: usize) -> &[String] {
        match self.graph.nodes.get(node) {
            Some(SavedObject { function: Some(function), .. }) => &function.traces,
            Some(SavedObject { bare_function: Some(bare), .. }) => {
                std::slice::from_ref(&bare.function)
            }
            _ => &[],
        }
    }

    pub(super) fn trace(&self, name: &str) -> Result<&SavedConcreteFunction> {
        self.graph
            .functions
            .get(name)
            .ok_or_else(|| error!(Damaged, "the function {name:?} is not described"))
    }

    pub(super) fn callable(&self, name: &str) -> Result<Callable> {
        let bound = |&node: &u32| {
            self.values.get(node as usize).cloned().ok_or_else(|| {
                error!(Damaged, "the function {name:?} uses an object that is missing")
            })
        };
        let nodes = &self.trace(name)?.bound_inputs;
        let mut callable = Callable::of_function(
            &self.library,
            name,
            nodes.iter().map(bound).collect::<Result<_>>()?,
        )?;
        let failed = nodes
            .iter()
            .map(|&node| node as usize)
            .filter(|&node| matches!(self.values[node], Value::Failed(_)));
        let makers = failed
            .flat_map(|node| [CREATE, INITIALIZE].map(|method| self.child(node, method)))
            .flatten();
        makers
            .flat_map(|function| self.traces(function))
            .try_for_each(|function| callable.needs(function))?;
        Ok(callable)
    }

    pub(super) fn deferred(self: &Arc<Self>, name: &str) -> Deferred {
        let (objects, name) = (self.clone(), name.to_owned());
        Deferred::new(Box::new(move || objects.callable(&name)))
    }

    pub(super) fn function_paths(&self) -> Vec<String> {
        let (mut paths, mut seen, mut pending) =
            (Vec::new(), HashSet::from([0]), VecDeque::from([(0, String::new())]));
        while let Some((node, path)) = pending.pop_front() {
            let children = self.graph.nodes.get(node).map_or(&[][..], |node| &node.children);
            for edge in children
                .iter()
                .filter(|edge| edge.name != "signatures" && seen.insert(edge.node as usize))
            {
                pending.push_back((
                    edge.node as usize,
                    if node == 0 { edge.name.clone() } else { format!("{path}/{}", edge.name) },
                ));
            }
            paths.extend((!self.traces(node).is_empty()).then_some(path));
        }
        paths
    }
}
