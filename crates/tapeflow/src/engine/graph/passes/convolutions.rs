//! Passes that have a convolution do the work of the ops before and after it.

use std::sync::Arc;

use super::dims;
use crate::Tensor;
use crate::engine::graph::{Body, Node};
use crate::engine::op::OpRef;
use crate::engine::ops::broadcast::BroadcastTo;
use crate::engine::ops::conv::{Conv2d, ConvAndChain};
use crate::engine::ops::elementwise::chain::Chain;
use crate::engine::ops::slice::SliceUpdate;
use crate::nn::Padding;

/// Folds a padding of the images with zeros into the convolution that reads them.
pub(super) fn absorb_padding(body: Body) -> Body {
    let producers = body.producers();
    let producer = |x: &Tensor| producers.get(&x.id()).copied().filter(|node| node.is_plain());
    body.replacing(|node| {
        let conv = node.op.downcast::<Conv2d>().filter(|_| node.is_plain())?;
        let update = producer(&node.inputs[0])?;
        let (SliceUpdate(slicing), [around, images]) = (update.op.downcast()?, &*update.inputs)
        else {
            return None;
        };
        let broadcast = producer(around).filter(|node| node.op.downcast::<BroadcastTo>().is_some());
        let values = broadcast.map_or(around, |node| &node.inputs[0]).bytes().ok()?;
        let [Some((0, [0, 0])), Some((1, down)), Some((2, across)), Some((3, [0, 0]))] =
            slicing.margins(dims(around)).ok()?[..]
        else {
            return None;
        };
        let is_padding = values.iter().all(|&byte| byte == 0)
            && slicing.shape(around.shape().ok()?).ok()? == *images.shape().ok()?;
        let op = OpRef::BuiltIn(Arc::new(conv.padded(Padding::Explicit([down, across]))?));
        let inputs = [images].into_iter().chain(&node.inputs[1..]).cloned().collect();
        let padded = Node { op, inputs, ..node.clone() };
        (is_padding && padded.op.infer(&padded.inputs).is_ok()).then(|| vec![padded])
    })
}

/// Fuses a chain into the convolution before it, if nothing else reads the convolution's result.
pub(super) fn absorb_chains(body: Body) -> Body {
    let (producers, uses, may_wait) = (body.producers(), body.uses(), body.may_wait());
    body.replacing(|node| {
        let (chain, [output]) = (node.op.downcast::<Chain>()?, &*node.outputs) else { return None };
        let (slot, producer, conv) = node.inputs.iter().enumerate().find_map(|(slot, x)| {
            let producer = producers.get(&x.id()).filter(|producer| producer.is_plain())?;
            let conv = producer.op.downcast::<Conv2d>().filter(|conv| conv.is_forward())?;
            let is_own = uses[&x.id()] == 1 && x.spec_unchecked() == output.spec_unchecked();
            (is_own && may_wait(x, output)).then_some((slot, producer, conv))
        })?;
        let op = ConvAndChain { conv: conv.clone(), chain: chain.clone(), slot };
        let others = node.inputs[..slot].iter().chain(&node.inputs[slot + 1..]);
        let inputs = producer.inputs.iter().chain(others).cloned().collect();
        let op = OpRef::Opaque(Arc::new(op));
        Some(vec![Node::checked(op, producer.origin, inputs, node.outputs.clone())])
    })
}

#[cfg(test)]
mod tests {
    use super::super::fuse::fuse;
    use super::super::testing::{after, names};
    use super::*;
    use crate::nn::{conv2d, depthwise_conv2d, relu};
    use crate::{self as tf, PadMode};

    #[test]
    fn only_zeros_around_the_pixels_become_padding() {
        let padded = |size: usize, paddings: [[usize; 2]; 4], value: f64| {
            names(&after(absorb_padding, [&[2, size, size, 3], &[3, 3, 3, 4]], |x| {
                let images = tf::pad_with(&x[0], paddings, PadMode::constant(value));
                vec![conv2d(images, &x[1], [2, 1], Padding::Valid)]
            }))
        };
        for size in [5, 40] {
            assert_eq!(padded(size, [[0, 0], [0, 1], [4, 2], [0, 0]], 0.0), "Conv2D");
        }
        assert_eq!(padded(5, [[0, 0], [1, 1], [1, 1], [0, 0]], 1.0), "SliceUpdate Conv2D");
        assert_eq!(padded(5, [[1, 0], [1, 1], [1, 1], [0, 0]], 0.0), "SliceUpdate Conv2D");
    }

    #[test]
    fn a_chain_runs_inside_the_convolution_that_feeds_only_it() {
        let pass = |body| absorb_chains(fuse(body));
        for taps in [1, 3] {
            let nodes =
                after(pass, [&[3, 40, 40, 5], &[taps, taps, 5, 5], &[5], &[3, 3, 5, 1]], |x| {
                    let maps = relu(&x[2] + conv2d(&x[0], &x[1], [1, 1], Padding::Same) + &x[0]);
                    vec![tf::tanh(depthwise_conv2d(maps, &x[3], [1, 1], Padding::Same) * &x[2])]
                });
            assert_eq!(names(&nodes), "ConvAndChain ConvAndChain");
        }
        let nodes = after(pass, [&[1, 4, 4, 2], &[1, 1, 2, 2]], |x| {
            let maps = conv2d(&x[0], &x[1], [1, 1], Padding::Same);
            vec![relu(&maps + 1), maps]
        });
        assert_eq!(names(&nodes), "Conv2D Chain");
    }
}
