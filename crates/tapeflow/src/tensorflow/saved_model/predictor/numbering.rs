//! Value numbering: two tensors get one number only if the same ops make them of the same inputs.

use std::collections::HashMap;

use crate::engine::control::Control;
use crate::engine::graph::{Body, Node};
use crate::engine::op::OpRef;
use crate::engine::tensor::{Id, IdMap};
use crate::{DType, Tensor};

#[derive(PartialEq, Eq, Hash)]
enum Definition {
    /// A parameter of the whole, a variable's handle, or whatever else is only equal to itself.
    Unique(Id),
    /// A spec, and the elements.
    Constant(String, Vec<Box<[u8]>>),
    /// A loop's variable, by the depth of the loop and its place there.
    Carried([usize; 2]),
    /// A built-in op, with the numbers of its inputs.
    BuiltIn(OpRef, Vec<usize>),
    /// Another op by its description, with the numbers of its inputs and of what its bodies give.
    /// Two traces never share such an op, so it cannot be compared itself.
    Opaque(String, Vec<usize>),
    /// The number of an op, and the place among its outputs.
    Output([usize; 2]),
}

#[derive(Default)]
struct Numbering {
    definitions: HashMap<Definition, usize>,
    tensors: IdMap<usize>,
}

/// The number of each result of `body`.
pub(super) fn of_results(body: &Body) -> Vec<usize> {
    Numbering::default().body(body, 0)
}

impl Numbering {
    fn define(&mut self, definition: Definition) -> usize {
        let next = self.definitions.len();
        *self.definitions.entry(definition).or_insert(next)
    }

    fn tensor(&mut self, tensor: &Tensor) -> usize {
        if let Some(&number) = self.tensors.get(&tensor.id()) {
            return number;
        }
        let number = self.define(constant(tensor).unwrap_or(Definition::Unique(tensor.id())));
        self.tensors.insert(tensor.id(), number);
        number
    }

    fn body(&mut self, body: &Body, depth: usize) -> Vec<usize> {
        body.nodes.iter().for_each(|node| self.node(node, depth));
        body.results.iter().map(|result| self.tensor(result)).collect()
    }

    fn node(&mut self, node: &Node, depth: usize) {
        let mut parts: Vec<_> = node.inputs.iter().map(|input| self.tensor(input)).collect();
        for body in node.op.downcast::<Control>().map_or(&[][..], Control::bodies) {
            for (place, parameter) in body.parameters.iter().enumerate() {
                // The others are captures, which have their numbers.
                if !self.tensors.contains_key(&parameter.id()) {
                    let number = self.define(Definition::Carried([depth, place]));
                    self.tensors.insert(parameter.id(), number);
                }
            }
            parts.extend(self.body(body, depth + 1));
        }
        let passes_on = node.op.may_be_identity() && !node.op.blocks_gradients();
        let op = self.define(match node.op.is_built_in() {
            true => Definition::BuiltIn(node.op.clone(), parts.clone()),
            false => Definition::Opaque(format!("{:?}", &*node.op), parts.clone()),
        });
        for (place, output) in node.outputs.iter().enumerate() {
            let is_copy = passes_on
                && output.dims().is_ok()
                && output.spec_unchecked() == node.inputs[place].spec_unchecked();
            let number = match constant(output) {
                Some(constant) => self.define(constant),
                None if is_copy => parts[place],
                None => self.define(Definition::Output([op, place])),
            };
            self.tensors.insert(output.id(), number);
        }
    }
}

fn constant(tensor: &Tensor) -> Option<Definition> {
    let value = tensor.known_value().filter(|value| !value.is_opaque())?;
    let elements = match value.dtype() {
        DType::String => value.to_vec().ok()?,
        _ => vec![value.bytes().ok()?.into()],
    };
    Some(Definition::Constant(value.spec().ok()?.to_string(), elements))
}
