//! The view that `tf.saved_model.load` takes: objects, and a function for each signature.

use std::collections::BTreeMap;

use tapeflow_formats::proto::{
    CapturedTensor, Dictionary, Edge, Empty, SavedBareConcreteFunction, SavedConcreteFunction,
    SavedObject, SavedObjectGraph, SavedUserObject, SavedVariable, Sequence, Structured,
    StructuredValue, TensorSpecProto, VersionDef,
};

use super::Traced;
use super::graph_view::Names;
use crate::engine::error::ensure;
use crate::engine::graph::WireType;
use crate::tensorflow::checkpoint::ObjectGraph;
use crate::tensorflow::{Functions, dtype_number, role_numbers, shape_proto};
use crate::{Result, TensorSpec};

const SIGNATURES: &str = "signatures";

pub(super) fn write(
    objects: &ObjectGraph,
    names: &Names,
    signatures: &BTreeMap<String, Traced>,
    functions: &mut Functions,
) -> Result<SavedObjectGraph> {
    let is_free = objects.nodes[0].children.iter().all(|edge| edge.name != SIGNATURES);
    ensure!(
        is_free,
        InvalidArgument,
        "an exported module cannot have a part called {SIGNATURES:?}"
    );
    let container = |(node, object): (usize, &tapeflow_formats::proto::TrackableObject)| {
        let is_list = node > 0
            && (0..)
                .zip(&object.children)
                .all(|(index, edge): (usize, _)| edge.name == index.to_string());
        user_object(
            if is_list { "trackable_list_wrapper" } else { "_generic_user_object" },
            object.children.clone(),
        )
    };
    let mut graph = SavedObjectGraph {
        nodes: objects.nodes.iter().enumerate().map(container).collect(),
        functions: BTreeMap::new(),
    };
    for (node, _, variable) in objects.variables() {
        let (dtype, shape) = (dtype_number(variable.dtype()), Some(shape_proto(variable.shape())));
        let [synchronization, aggregation] = role_numbers(variable);
        let saved = SavedVariable {
            synchronization,
            aggregation,
            dtype,
            shape,
            trainable: variable.trainable(),
            name: names[&node].clone(),
            device: String::new(),
        };
        graph.nodes[node] = SavedObject { variable: Some(saved), ..SavedObject::default() };
    }

    let mut edges = Vec::new();
    for (name, Traced { inputs, outputs, function, bound }) in signatures {
        let named = |names: &[String], types: &[WireType]| {
            let fields = names
                .iter()
                .zip(types)
                .map(|(name, wire)| (name.clone(), place(name, &wire.spec())))
                .collect();
            Structured::Dictionary(Dictionary { fields }).into()
        };
        let written = functions.add("signature_wrapper", function)?;
        let (takes, gives) = (
            tuple(vec![tuple(Vec::new()), named(inputs, &function.inputs)]),
            named(outputs, &function.outputs),
        );
        graph.functions.insert(
            written.clone(),
            SavedConcreteFunction {
                bound_inputs: bound.clone(),
                inputs: Some(takes),
                outputs: Some(gives),
            },
        );
        let bare = SavedBareConcreteFunction {
            function: written,
            keywords: inputs.clone(),
            positional_count: i64::from(inputs.len() == 1),
        };
        edges.push(Edge {
            node: push(
                &mut graph,
                SavedObject { bare_function: Some(bare), ..SavedObject::default() },
            ),
            name: name.clone(),
        });
    }
    let node = push(&mut graph, user_object("signature_map", edges));
    graph.nodes[0].children.push(Edge { node, name: SIGNATURES.into() });
    describe_gradients(&mut graph, functions);
    Ok(graph)
}

fn describe_gradients(graph: &mut SavedObjectGraph, functions: &Functions) {
    for gradient in &functions.gradients {
        let capture = |name: &String| {
            let captured = CapturedTensor { name: name.clone(), function: gradient.host.clone() };
            push(graph, SavedObject { captured_tensor: Some(captured), ..SavedObject::default() })
        };
        let bound_inputs = gradient.captures.iter().map(capture).collect();
        let cotangents = gradient
            .cotangents
            .iter()
            .enumerate()
            .map(|(index, spec)| place(&format!("dy_{index}"), spec))
            .collect();
        let inputs =
            tuple(vec![tuple(cotangents), Structured::Dictionary(Dictionary::default()).into()]);
        let output = |spec: &Option<TensorSpec>| {
            spec.as_ref().map_or(Structured::None(Empty {}).into(), |spec| place("", spec))
        };
        let outputs = tuple(gradient.gradients.iter().map(output).collect());
        graph.functions.insert(
            gradient.name.clone(),
            SavedConcreteFunction { bound_inputs, inputs: Some(inputs), outputs: Some(outputs) },
        );
    }
}

fn push(graph: &mut SavedObjectGraph, object: SavedObject) -> u32 {
    graph.nodes.push(object);
    graph.nodes.len() as u32 - 1
}

fn user_object(identifier: &str, children: Vec<Edge>) -> SavedObject {
    let version = Some(VersionDef { producer: 1, min_consumer: 1 });
    SavedObject {
        children,
        user_object: Some(SavedUserObject { identifier: identifier.into(), version }),
        ..SavedObject::default()
    }
}

fn tuple(values: Vec<StructuredValue>) -> StructuredValue {
    Structured::Tuple(Sequence { values }).into()
}

fn place(name: &str, spec: &TensorSpec) -> StructuredValue {
    let shape = Some(shape_proto(Some(&spec.shape)));
    Structured::Spec(TensorSpecProto {
        name: name.to_owned(),
        shape,
        dtype: dtype_number(spec.dtype),
    })
    .into()
}
