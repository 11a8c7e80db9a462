//! A graph as TensorBoard draws it: our own ops, in boxes that the slashes of their names make.

use std::collections::HashSet;

use tapeflow_formats::proto::{Attr, AttrKind, AttrList, GraphDef, NodeDef};

use crate::engine::control::Control;
use crate::engine::graph::{Body, Node};
use crate::engine::tensor::IdMap;
use crate::tensorflow::shape_proto;
use crate::{Tensor, Variable};

pub(super) fn of_body(body: &Body) -> GraphDef {
    let mut drawing = Drawing::default();
    drawing.body("", body);
    drawing.graph
}

pub(super) fn of_nodes(nodes: &[Node]) -> GraphDef {
    let mut drawing = Drawing::default();
    drawing.nodes("", nodes);
    drawing.graph
}

#[derive(Default)]
struct Drawing {
    graph: GraphDef,
    names: HashSet<String>,
    /// The node and the output that each tensor is.
    sources: IdMap<(String, usize)>,
}

impl Drawing {
    fn body(&mut self, scope: &str, body: &Body) {
        for parameter in &body.parameters {
            // A branch or a loop takes what it captures as a parameter.
            if !self.sources.contains_key(&parameter.id()) {
                self.add(
                    &format!("{scope}input"),
                    "Placeholder",
                    Vec::new(),
                    std::slice::from_ref(parameter),
                );
            }
        }
        self.nodes(scope, &body.lean().nodes);
        for result in &body.results {
            let inputs = vec![self.source(scope, result)];
            self.add(&format!("{scope}output"), "Identity", inputs, &[]);
        }
    }

    /// The parts of one larger op, such as a layer or an op's gradient, share a box.
    fn nodes(&mut self, scope: &str, nodes: &[Node]) {
        for parts in nodes.chunk_by(|a, b| a.origin == b.origin) {
            let whole =
                parts[0].origin.path().map(|path| self.unique(&format!("{scope}{path}")) + "/");
            let inner = whole.as_deref().unwrap_or(scope);
            for node in parts {
                let mut inputs: Vec<_> =
                    node.inputs.iter().map(|input| self.source(inner, input)).collect();
                let before = node.after.iter().filter_map(|tensor| self.sources.get(&tensor.id()));
                inputs.extend(before.map(|(name, _)| format!("^{name}")));
                let wanted = node
                    .name
                    .as_deref()
                    .map_or_else(|| format!("{inner}{}", node.op.name()), str::to_owned);
                let name = self.add(&wanted, node.op.name(), inputs, &node.outputs);
                let bodies = node.op.downcast::<Control>().map_or(&[][..], Control::bodies);
                for (index, body) in bodies.iter().enumerate() {
                    self.body(&format!("{name}/body_{index}/"), body);
                }
            }
        }
    }

    /// The name of `tensor`, which is drawn first if it is a variable or a constant.
    fn source(&mut self, scope: &str, tensor: &Tensor) -> String {
        if !self.sources.contains_key(&tensor.id()) {
            let (name, op) = match Variable::of_handle(tensor) {
                Some(variable) => (format!("variables/{}", variable.name()), "Variable"),
                None => (format!("{scope}Const"), "Const"),
            };
            self.add(&name, op, Vec::new(), std::slice::from_ref(tensor));
        }
        let (name, output) = &self.sources[&tensor.id()];
        format!("{name}:{output}")
    }

    fn add(&mut self, wanted: &str, op: &str, inputs: Vec<String>, outputs: &[Tensor]) -> String {
        let name = self.unique(wanted);
        for (index, output) in outputs.iter().enumerate() {
            self.sources.insert(output.id(), (name.clone(), index));
        }
        let shapes = outputs.iter().map(|output| shape_proto(output.shape().ok())).collect();
        let shapes = AttrKind::List(Box::new(AttrList { shapes, ..AttrList::default() }));
        let attrs = vec![Attr::new("_output_shapes", shapes)];
        let (op, device) = (op.to_owned(), String::new());
        self.graph.nodes.push(NodeDef { name: name.clone(), op, inputs, attrs, device });
        name
    }

    fn unique(&mut self, wanted: &str) -> String {
        let mut name = wanted.trim_end_matches(":0").replace([':', '^'], "_");
        while !self.names.insert(name.clone()) {
            name = format!("{name}_{}", self.names.len());
        }
        name
    }
}
