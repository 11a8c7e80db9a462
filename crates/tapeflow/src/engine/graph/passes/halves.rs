//! Passes that keep half precision from being widened in memory.

use std::sync::Arc;

use crate::engine::graph::{Body, Node};
use crate::engine::op::{OpRef, Several};
use crate::engine::ops::cast::Cast;
use crate::engine::ops::elementwise::InHalfPrecision;
use crate::engine::ops::matmul::{MatMul, ProductByHalves};
use crate::{DType, Tensor, TensorSpec};

/// Has a product read a weight in half precision as it lies, where a layer has widened it.
pub(super) fn skip_widening(body: Body) -> Body {
    let producers = body.producers();
    body.replacing(|node| {
        let (op, [a, b]) = (node.op.downcast::<MatMul>()?, &*node.inputs) else { return None };
        let cast =
            producers.get(&b.id()).filter(|cast| cast.op.downcast() == Some(&Cast(DType::F32)))?;
        let narrow = &cast.inputs[0];
        (node.is_plain() && narrow.dtype().is_half() && op.reads_halves(a, narrow)).then(|| {
            let op = OpRef::BuiltIn(Arc::new(ProductByHalves(op.clone())));
            vec![Node { op, inputs: [a.clone(), narrow.clone()].into(), ..node.clone() }]
        })
    })
}

/// Spells out the casts to `f32` and back around each element-wise op in half precision, so that
/// all three can join a chain. Every result is still rounded, so the values stay the same.
pub(super) fn widen_rows(body: Body) -> Body {
    body.replacing(|node| {
        let InHalfPrecision(row) = node.op.downcast().filter(|_| node.is_checked)?;
        let mut nodes = Vec::new();
        let mut add = |op, inputs, output: Tensor| {
            nodes.push(Node::checked(op, node.origin, inputs, output.clone().into()));
            output
        };
        let cast = |dtype| OpRef::BuiltIn(Arc::new(Cast(dtype)));
        let wide = |x: &Tensor| {
            Tensor::unknown(TensorSpec::of(
                x.dtype().computed_as(),
                x.spec_unchecked().shape.clone(),
            ))
        };
        let widened = |x: &Tensor| add(cast(DType::F32), x.clone().into(), wide(x));
        let inputs: Several<_> = node.inputs.iter().map(widened).collect();
        let output = node.outputs[0].clone();
        if output.dtype().is_half() {
            let result = add(OpRef::Static(*row), inputs, wide(&output));
            add(cast(output.dtype()), result.into(), output);
        } else {
            add(OpRef::Static(*row), inputs, output);
        }
        Some(nodes)
    })
}

#[cfg(test)]
mod tests {
    use super::super::combine;
    use super::super::testing::{after, names};
    use crate::{self as tf, DType};

    #[test]
    fn a_product_reads_a_large_weight_without_widening_it() {
        let casts = |rows: usize| {
            let nodes = after(super::skip_widening, [&[rows, 1], &[1, 70]], |x| {
                let weight = tf::cast(tf::cast(&x[1], DType::BF16), DType::F32);
                vec![tf::matmul(tf::cast(&x[0], DType::F32), weight)]
            });
            names(&nodes).matches("Cast").count()
        };
        assert_eq!([casts(2), casts(100)], [2, 3]);
    }

    #[test]
    fn ops_in_half_precision_are_one_chain_that_rounds_as_they_do() {
        for dtype in [DType::BF16, DType::F16] {
            let nodes = after(combine, [&[50, 30], &[50, 30]], |x| {
                let [a, b] = [0, 1].map(|i| tf::cast(&x[i], dtype));
                let y = tf::tanh(&a * &b + &a) - b;
                vec![tf::less(&y, a), y]
            });
            assert_eq!(names(&nodes), "Chain");
        }
    }
}
