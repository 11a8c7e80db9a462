//! The pass that has a convolution do the padding before it.

use std::sync::Arc;

use super::dims;
use crate::Tensor;
use crate::engine::graph::{Body, Node};
use crate::engine::op::OpRef;
use crate::engine::ops::broadcast::BroadcastTo;
use crate::engine::ops::conv::Conv2d;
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

#[cfg(test)]
mod tests {
    use super::super::testing::{after, names};
    use super::*;
    use crate::nn::conv2d;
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
}
