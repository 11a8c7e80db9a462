//! Turns the `AddN` ops of a backward pass into plain additions, which the other passes recognise.

use crate::Tensor;
use crate::engine::graph::{Body, Node};
use crate::engine::op::OpRef;
use crate::engine::ops::AddN;
use crate::engine::ops::elementwise::{Row, arithmetic};
use crate::engine::tensor::IdSet;

/// Leaves an `AddN` of a term that may be row-sparse, which an addition would make dense. The
/// exception is a parameter, such as a loop's running sum, beside a dense term: the result is dense
/// in any case.
pub(super) fn add_dense_terms(mut body: Body) -> Body {
    let (mut dense, parameters): (_, IdSet) =
        (IdSet::default(), body.parameters.iter().map(Tensor::id).collect());
    for node in &mut body.nodes {
        let is_dense = |x: &Tensor| dense.contains(&x.id()) || x.spec_unchecked().shape.rank() == 0;
        let gives_dense = if node.op.downcast::<AddN>().is_some() {
            if node.is_plain()
                && node.inputs.len() == 2
                && node.inputs.iter().any(is_dense)
                && node.inputs.iter().all(|x| is_dense(x) || parameters.contains(&x.id()))
            {
                node.op = OpRef::Static(&arithmetic::Add);
            }
            node.inputs.iter().any(is_dense)
        } else {
            !node.cuts().is_empty()
        };
        dense.extend(node.outputs.iter().filter(|_| gives_dense).map(Tensor::id));
    }
    body
}

/// Whether `node` adds two tensors that have its own shape.
pub(super) fn adds_alike(node: &Node) -> bool {
    node.op.downcast::<Row>().is_some_and(|row| std::ptr::eq(row, &arithmetic::Add))
        && node.is_plain()
        && node.inputs.iter().all(|x| x.spec_unchecked() == node.outputs[0].spec_unchecked())
}

#[cfg(test)]
mod tests {
    use super::super::testing::{after, names};
    use super::*;
    use crate as tf;

    #[test]
    fn a_term_that_may_be_sparse_is_not_added_plainly() {
        let nodes = after(add_dense_terms, [&[3], &[3]], |x| {
            let mixed = tf::add_n([tf::add_n(x), tf::sin(&x[1])]);
            vec![tf::add_n([mixed, tf::cos(&x[1])])]
        });
        assert_eq!(names(&nodes), "AddN Sin AddN Cos Add");
    }

    #[test]
    fn a_dense_term_is_added_plainly_to_a_running_sum() {
        let nodes =
            after(add_dense_terms, [&[3], &[3]], |x| vec![tf::add_n([&x[0], &tf::sin(&x[1])])]);
        assert_eq!(names(&nodes), "Sin Add");
    }
}
