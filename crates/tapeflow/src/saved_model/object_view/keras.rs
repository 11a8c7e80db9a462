//! What Keras saves of how a model is to be trained. TensorFlow Hub's models use the same names.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use tapeflow_formats::proto::SavedObjectGraph;

use super::{Objects, child};
use crate::Variable;
use crate::interop::Value;
use crate::saved_model::predictor::ModelCall;
use crate::saved_model::{SavedFunction, SavedModel};

/// Keras 2's call, which gives the outputs and the losses that depend on the inputs.
const CALL_WITH_LOSSES: &str = "call_and_return_all_conditional_losses";

impl SavedModel {
    /// The weights of the layers that were frozen in Keras. They are not
    /// [trainable](Variable::trainable), so a tape follows them only if it is told to.
    pub fn frozen_variables(&self) -> Vec<Variable> {
        let Some(objects) = &self.contents.objects else { return Vec::new() };
        let frozen = |(object, value): (&tapeflow_formats::proto::SavedObject, &Value)| {
            let Value::Variable(variable) = value else { return None };
            (object.variable.as_ref()?.trainable && !variable.trainable()).then(|| variable.clone())
        };
        objects.graph.nodes.iter().zip(&objects.values).filter_map(frozen).collect()
    }
}

fn children(graph: &SavedObjectGraph, node: usize) -> impl Iterator<Item = usize> {
    let edges = graph.nodes.get(node).into_iter().flat_map(|object| &object.children);
    edges.map(|edge| edge.node as usize).filter(|&child| child < graph.nodes.len())
}

/// The items of the list that `node` has under `name`.
fn list(graph: &SavedObjectGraph, node: usize, name: &str) -> Option<Vec<usize>> {
    Some(children(graph, child(graph, node, name)?).collect())
}

/// `start` and all that `next` leads to from there, each once, the nearest first.
fn reachable(start: usize, next: impl Fn(usize) -> Vec<usize>) -> Vec<usize> {
    let (mut found, mut seen, mut visited) = (vec![start], HashSet::from([start]), 0);
    while let Some(&node) = found.get(visited) {
        found.extend(next(node).into_iter().filter(|&other| seen.insert(other)));
        visited += 1;
    }
    found
}

/// The variables that a model lists, but not as trainable. Freezing a layer leaves its variables'
/// own flags as they were, so only those lists tell. The outermost model has the say. The states of
/// a stateful recurrent layer are flagged as trainable too, and are in neither list.
pub(super) fn frozen_nodes(graph: &SavedObjectGraph) -> HashSet<usize> {
    let descendants = |start| reachable(start, |node| children(graph, node).collect());
    let mut is_trained = HashMap::new();
    for node in descendants(0) {
        let lists = ["trainable_variables", "variables"].map(|name| list(graph, node, name));
        if let [Some(trained), Some(all)] = lists {
            trained.into_iter().for_each(|node| _ = is_trained.entry(node).or_insert(true));
            all.into_iter().for_each(|node| _ = is_trained.entry(node).or_insert(false));
        }
        if let Some(states) =
            child(graph, node, "keras_api").and_then(|api| child(graph, api, "states"))
        {
            descendants(states)
                .into_iter()
                .for_each(|node| _ = is_trained.entry(node).or_insert(false));
        }
    }
    is_trained.into_iter().filter(|(_, is_trained)| !is_trained).map(|(node, _)| node).collect()
}

impl Objects {
    /// The weight of `layer` that its options call `word`, as in `recurrent_constraint`.
    pub(in crate::saved_model) fn weight(&self, layer: usize, word: &str) -> Option<Variable> {
        let node = self.child(layer, word).or(self.child(layer, &format!("{word}_kernel")))?;
        let Value::Variable(variable) = &self.values[node] else { return None };
        Some(variable.clone())
    }

    /// The calls of the outermost models, which are the root or lie in plain modules.
    pub(in crate::saved_model) fn model_calls(self: &Arc<Self>) -> Vec<ModelCall> {
        let parts = |node| match self.child(node, CALL_WITH_LOSSES) {
            Some(_) => Vec::new(),
            None => children(&self.graph, node).collect(),
        };
        reachable(0, parts).into_iter().filter_map(|node| self.model_call(node)).collect()
    }

    fn model_call(self: &Arc<Self>, node: usize) -> Option<ModelCall> {
        let method = |name| self.function_of(self.child(node, name)?, name);
        let (function, gives_losses) = match method(CALL_WITH_LOSSES) {
            Some(function) => (function, true),
            None => (method("__call__")?, false),
        };
        ModelCall::new(function, gives_losses, self.regularizers(node))
    }

    /// The losses on the weights of `model`. Keras lists only those of a model and of its own
    /// layers, so those of deeper layers are gathered here.
    fn regularizers(self: &Arc<Self>, model: usize) -> Vec<SavedFunction> {
        const LOSSES: &str = "regularization_losses";
        let layers = |node| list(&self.graph, self.child(node, "keras_api")?, "layers");
        let mut seen = HashSet::new();
        reachable(model, |node| layers(node).unwrap_or_default())
            .into_iter()
            .flat_map(|layer| list(&self.graph, layer, LOSSES).unwrap_or_default())
            .filter(|&loss| seen.insert(loss))
            .filter_map(|loss| self.function_of(loss, LOSSES))
            .collect()
    }
}
