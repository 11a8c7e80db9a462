//! What Keras saves of how a model is to be trained. TensorFlow Hub's models use the same names.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use tapeflow_formats::proto::{SavedObject, SavedObjectGraph};

use super::SavedFunction;
use super::objects::{Objects, child};
use crate::Variable;
use crate::tensorflow::Value;

/// Keras 2's call, which gives the outputs and the losses that depend on the inputs.
pub(super) const CALL_WITH_LOSSES: &str = "call_and_return_all_conditional_losses";

/// The variables that the file flags as trainable, and that are not so now.
pub(super) fn frozen_variables(objects: &Objects) -> Vec<Variable> {
    let frozen = |(object, value): (&SavedObject, &Value)| {
        let Value::Variable(variable) = value else { return None };
        (object.variable.as_ref()?.trainable && !variable.trainable()).then(|| variable.clone())
    };
    objects.graph.nodes.iter().zip(&objects.values).filter_map(frozen).collect()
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

/// What a model does with a variable that is flagged as trainable.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Use {
    Trained,
    Frozen,
    /// It holds the state of a stateful recurrent layer.
    State,
}

/// The use of each variable that a model lists. Freezing a layer leaves its variables' own flags as
/// they were, so only those lists tell. The outermost model decides.
pub(super) fn uses(graph: &SavedObjectGraph) -> HashMap<usize, Use> {
    let descendants = |start| reachable(start, |node| children(graph, node).collect());
    let mut uses = HashMap::new();
    let mut note = |nodes: Vec<usize>, found| {
        nodes.into_iter().for_each(|node| _ = uses.entry(node).or_insert(found));
    };
    for node in descendants(0) {
        let lists = ["trainable_variables", "variables"].map(|name| list(graph, node, name));
        if let [Some(trained), Some(all)] = lists {
            note(trained, Use::Trained);
            note(all, Use::Frozen);
        }
        if let Some(states) =
            child(graph, node, "keras_api").and_then(|api| child(graph, api, "states"))
        {
            note(descendants(states), Use::State);
        }
    }
    uses
}

/// The weight of `layer` that its options call `word`, as in `recurrent_constraint`.
pub(super) fn weight(objects: &Objects, layer: usize, word: &str) -> Option<Variable> {
    let node = objects.child(layer, word).or(objects.child(layer, &format!("{word}_kernel")))?;
    let Value::Variable(variable) = &objects.values[node] else { return None };
    Some(variable.clone())
}

/// The nodes that may be the outermost model: the root, and all that plain modules lead to.
pub(super) fn outer_nodes(objects: &Objects) -> Vec<usize> {
    reachable(0, |node| match objects.child(node, CALL_WITH_LOSSES) {
        Some(_) => Vec::new(),
        None => children(&objects.graph, node).collect(),
    })
}

/// The losses on the weights of `model`. Keras lists only those of a model and of its own layers,
/// so those of deeper layers are gathered here.
pub(super) fn regularizers(objects: &Arc<Objects>, model: usize) -> Vec<SavedFunction> {
    const LOSSES: &str = "regularization_losses";
    let layers = |node| list(&objects.graph, objects.child(node, "keras_api")?, "layers");
    let mut seen = HashSet::new();
    reachable(model, |node| layers(node).unwrap_or_default())
        .into_iter()
        .flat_map(|layer| list(&objects.graph, layer, LOSSES).unwrap_or_default())
        .filter(|&loss| seen.insert(loss))
        .filter_map(|loss| SavedFunction::of(objects, loss, LOSSES))
        .collect()
}
