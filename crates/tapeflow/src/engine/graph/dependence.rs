//! What a gradient of each result of a body would reach.

use super::Body;
use crate::Tensor;
use crate::engine::autodiff::Lineage;
use crate::engine::tensor::{IdMap, IdSet};
use crate::engine::variable::read_by;

/// For each result, the tensors and the variables' handles that it is a differentiable function of.
pub(super) struct Dependence(Vec<Vec<Input>>);

enum Input {
    Argument(usize),
    Captured(Tensor),
}

impl Dependence {
    pub(super) fn of(body: &Body) -> Self {
        let places: IdMap<_> = body.parameters.iter().map(Tensor::id).zip(0..).collect();
        let producers = body.producers();
        let carries_gradient = |x: &&Tensor| x.dtype().is_differentiable();
        let inputs_of = |result| {
            let (mut inputs, mut seen) = (Vec::new(), IdSet::default());
            let mut open: Vec<_> = std::iter::once(result).filter(carries_gradient).collect();
            while let Some(tensor) = open.pop() {
                match (places.get(&tensor.id()), producers.get(&tensor.id())) {
                    _ if !seen.insert(tensor.id()) => {}
                    (Some(&place), _) => inputs.push(Input::Argument(place)),
                    (None, None) => inputs.push(Input::Captured(tensor.clone())),
                    (None, Some(node)) if read_by(&*node.op, &node.inputs).is_some() => {
                        open.push(&node.inputs[0]);
                    }
                    (None, Some(node)) if node.op.blocks_gradients() => {}
                    (None, Some(node)) => open.extend(node.inputs.iter().filter(carries_gradient)),
                }
            }
            inputs
        };
        Self(body.results.iter().map(inputs_of).collect())
    }

    /// The lineage that each result would get if the body ran op by op.
    pub(super) fn lineages(&self, arguments: &[Tensor]) -> Vec<Option<Lineage>> {
        let lineage = |inputs: &Vec<Input>| {
            Lineage::gather(inputs.iter().map(|input| match input {
                Input::Argument(place) => &arguments[*place],
                Input::Captured(tensor) => tensor,
            }))
        };
        self.0.iter().map(lineage).collect()
    }
}
