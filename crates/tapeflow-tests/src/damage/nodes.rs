//! Changing what a model computes, which is a small part of its bytes.

use fastrand::Rng;
use prost::Message;
use tapeflow_formats::proto::{Attr, AttrKind, NodeDef, SavedModel};

use super::messages::{self, edge};

/// The ops that every model has many of.
const PLUMBING: [&str; 5] =
    ["Identity", "NoOp", "PartitionedCall", "StatefulPartitionedCall", "ReadVariableOp"];

fn nodes(model: &mut SavedModel) -> Vec<&mut NodeDef> {
    let graphs = model.meta_graphs.iter_mut().filter_map(|meta| meta.graph.as_mut());
    let all = graphs.flat_map(|graph| {
        let functions = graph.library.iter_mut().flat_map(|library| &mut library.functions);
        functions.flat_map(|function| &mut function.nodes).chain(&mut graph.nodes)
    });
    all.filter(|node| !PLUMBING.contains(&&*node.op)).collect()
}

/// The places where a function names a tensor.
fn references(model: &mut SavedModel) -> impl Iterator<Item = &mut String> {
    let libraries =
        model.meta_graphs.iter_mut().filter_map(|meta| meta.graph.as_mut()?.library.as_mut());
    libraries.flat_map(|library| &mut library.functions).flat_map(|function| {
        function
            .nodes
            .iter_mut()
            .flat_map(|node| &mut node.inputs)
            .chain(function.returns.values_mut())
    })
}

/// The SavedModel `model`, with one node's op, inputs or attribute changed.
pub(super) fn damage(model: &[u8], donor: &[u8], rng: &mut Rng) -> Option<Vec<u8>> {
    let (mut model, mut donor) = (SavedModel::decode(model).ok()?, SavedModel::decode(donor).ok()?);
    let (node, other) = (rng.choice(nodes(&mut model))?, rng.choice(nodes(&mut donor))?);
    node.attrs.retain(|attr| !attr.name.starts_with('_'));
    match rng.u8(..8) {
        0 | 1 => {
            (node.op, node.attrs) = (other.op.clone(), other.attrs.clone());
            let (own, theirs, count) =
                (format!("{}:", node.name), format!("{}:", other.name), other.inputs.len());
            node.inputs = (0..count).filter_map(|_| rng.choice(&node.inputs).cloned()).collect();
            // Whatever used the node must name an output that the new op has.
            let output = references(&mut donor).find_map(|text| text.strip_prefix(&theirs))?;
            references(&mut model)
                .filter(|text| text.starts_with(&own))
                .for_each(|text| *text = own.clone() + output);
        }
        2 if !node.inputs.is_empty() => {
            let (from, to) = (rng.usize(..node.inputs.len()), rng.usize(..node.inputs.len()));
            match rng.u8(..3) {
                0 => node.inputs[to] = node.inputs[from].clone(),
                1 => node.inputs.swap(from, to),
                _ => _ = node.inputs.remove(to),
            }
        }
        _ => damage_attr(rng.choice(node.attrs.iter_mut())?, other, rng)?,
    }
    Some(model.encode_to_vec())
}

fn damage_attr(attr: &mut Attr, other: &NodeDef, rng: &mut Rng) -> Option<()> {
    let value = attr.value.as_mut()?;
    match value.kind.as_mut()? {
        kind if rng.u8(..4) == 0 && other.attr(&attr.name).is_some() => {
            *kind = other.attr(&attr.name)?.clone()
        }
        AttrKind::Int(number) => *number = edge(rng),
        AttrKind::Bool(flag) => *flag = !*flag,
        AttrKind::DType(dtype) => *dtype = rng.i32(0..24),
        AttrKind::List(list) if !list.ints.is_empty() && rng.u8(..8) > 0 => {
            *rng.choice(list.ints.iter_mut())? = edge(rng)
        }
        AttrKind::Tensor(tensor) => {
            let bytes = tensor.encode_to_vec();
            **tensor = Message::decode(&*messages::damage(&bytes, &bytes, rng)?).ok()?;
        }
        _ => {
            let bytes = value.encode_to_vec();
            *value = Message::decode(&*messages::damage(&bytes, &bytes, rng)?).ok()?;
        }
    }
    Some(())
}
