//! The pass that keeps the large maps between cheap convolutions out of memory.
//!
//! An inverted residual block widens its map, filters each channel and narrows it again. Those do so
//! little for each element that writing the wide maps and reading them back is much of their time.

use std::sync::Arc;

use tapeflow_kernels::conv::suits_bands;

use super::bytes;
use crate::engine::graph::{Body, Node};
use crate::engine::op::OpRef;
use crate::engine::ops::conv::{Banded, Stage};
use crate::engine::ops::finished::{Finished, Producer};
use crate::engine::tensor::IdMap;

/// A map of fewer bytes for each image stays in a core's cache anyway.
const MIN_MAP_BYTES: usize = 256 << 10;
/// Each stage adds to the lines that two threads both compute.
const MAX_STAGES: usize = 4;

/// `node` as a stage whose inputs start at number `first`.
fn stage(node: &Node, first: usize) -> Option<Stage> {
    let finished = node.op.downcast::<Finished>().filter(|op| op.produced == op.output)?;
    let Producer::Conv(conv) = &finished.producer else { return None };
    let window = conv.window([&node.inputs[0], &node.inputs[1]]).ok()?;
    // A dense window over many channels has methods that need more lines than a band has.
    let is_cheap = conv.is_depthwise || window.down.taps == 1 || window.channels <= 4;
    let inputs = first..first + node.inputs.len() - 1;
    (is_cheap && suits_bands(&window)).then(|| Stage {
        conv: conv.clone(),
        window,
        finished: finished.clone(),
        inputs,
    })
}

/// Joins convolutions of which each is the only reader of a large map that the one before gives, if
/// one of the two is depthwise.
pub(super) fn join_in_bands(body: Body) -> Body {
    let (uses, mut open, mut nodes) = (body.uses(), IdMap::<(Banded, Node)>::default(), Vec::new());
    for node in &body.nodes {
        let Some(own) = stage(node, 1) else {
            nodes.push(node.clone());
            continue;
        };
        let (map, window) = (&node.inputs[0], own.window);
        let is_large = uses[&map.id()] == 1 && bytes(map) / window.batch >= MIN_MAP_BYTES;
        let joins = |(Banded(stages), _): &(Banded, Node)| {
            let is_depthwise = own.conv.is_depthwise || stages[stages.len() - 1].conv.is_depthwise;
            is_large && is_depthwise && stages.len() < MAX_STAGES
        };
        let joined = match open.remove(&map.id()).filter(joins) {
            None => (Banded(vec![own]), node.clone()),
            Some((mut op, Node { mut inputs, origin, .. })) => {
                op.0.extend(stage(node, inputs.len()));
                node.inputs[1..].iter().for_each(|x| inputs.push(x.clone()));
                let joined = Node::checked(
                    OpRef::Opaque(Arc::new(op.clone())),
                    origin,
                    inputs,
                    node.outputs.clone(),
                );
                (op, joined)
            }
        };
        nodes.push(joined.1.clone());
        open.insert(node.outputs[0].id(), joined);
    }
    body.with_nodes(nodes)
}

#[cfg(test)]
mod tests {
    use super::super::combine;
    use super::super::testing::{after, names};
    use crate::nn::{Padding, conv2d, depthwise_conv2d, relu6, silu};

    #[test]
    fn a_block_with_wide_maps_runs_in_bands() {
        let block = |batch: usize, side: usize, taps: usize, stride: usize| {
            let shapes: [&[usize]; 5] = [
                &[batch, side, side, 3],
                &[1, 1, 3, 70],
                &[taps, taps, 70, 1],
                &[1, 1, 70, 3],
                &[70],
            ];
            names(&after(combine, shapes, |x| {
                let wide = relu6(conv2d(&x[0], &x[1], [1, 1], Padding::Same) + &x[4]);
                let wide = silu(depthwise_conv2d(wide, &x[2], [stride; 2], Padding::Same) * &x[4]);
                let narrow = conv2d(wide, &x[3], [1, 1], Padding::Same);
                vec![if stride == 1 { narrow + &x[0] } else { relu6(narrow) }]
            }))
        };
        assert_eq!(block(3, 31, 3, 1), "ConvsInBands");
        assert_eq!(block(1, 47, 5, 2), "ConvsInBands");
        assert_eq!(block(2, 30, 1, 3), "ConvsInBands ConvAndChain");
        assert_eq!(block(2, 9, 3, 1), "ConvAndChain ConvAndChain ConvAndChain");
    }
}
