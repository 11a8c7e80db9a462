//! Passes that make a body smaller.

use std::collections::HashMap;

use super::rewrite;
use crate::engine::debugging;
use crate::engine::graph::{Body, Node};
use crate::engine::op::{Purity, Several, evaluate};
use crate::engine::ops::dims::SizesOf;
use crate::engine::ops::elementwise::{Row, arithmetic};
use crate::engine::ops::outline::Outline;
use crate::engine::ops::reshape::Transpose;
use crate::engine::tensor::{Id, IdMap, IdSet};
use crate::{Tensor, TensorSpec};

/// The largest result that is computed at compile time and kept.
const MAX_FOLDED_ELEMENTS: usize = 1 << 12;

/// `body` for arguments of exactly these `specs`.
pub(in crate::engine::graph) fn specialize(body: &Body, specs: &[TensorSpec]) -> Body {
    let parameters = specs.iter().cloned().map(Tensor::unknown).collect();
    let body = rewrite(body, parameters, |node| {
        refine_shapes(node);
        fold_sizes(node)
            .or_else(|| fold_constants(node))
            .or_else(|| skip_copies(node))
            .or_else(|| skip_unit_factors(node))
    });
    narrow_controls(deduplicate(&cancel_transposes(&body)))
}

/// Runs the shape rule on what is now known. If the rule fails, it will fail again at run time, and
/// report the error then.
pub(super) fn refine_shapes(node: &mut Node) {
    let specs = node.op.infer(&node.inputs).ok();
    let specs = specs.filter(|specs| specs.iter().all(|spec| spec.shape.check_limits().is_ok()));
    let passed = specs.is_some();
    let specs = specs.unwrap_or_else(|| {
        node.outputs.iter().map(|output| output.spec_unchecked().clone()).collect()
    });
    node.outputs = specs.into_iter().map(Tensor::unknown).collect();
    node.is_checked =
        passed && node.inputs.iter().chain(&*node.outputs).all(|tensor| tensor.dims().is_ok());
}

/// The sizes of a tensor whose shape is known are constants.
fn fold_sizes(node: &Node) -> Option<Several<Tensor>> {
    if node.op.downcast::<Outline>().is_some() {
        return Outline::computed(node.inputs[0].dims().ok()?).ok();
    }
    node.op.downcast::<SizesOf>()?;
    Some(node.inputs[0].dims().ok()?.iter().map(crate::constant).collect())
}

/// Computes a small op of constants. An op that fails or overflows is left to report that at run
/// time.
fn fold_constants(node: &Node) -> Option<Several<Tensor>> {
    let is_small = |output: &Tensor| {
        output.spec_unchecked().shape.len().is_some_and(|len| len <= MAX_FOLDED_ELEMENTS)
    };
    let is_constant = node.inputs.iter().all(|input| input.as_symbol().is_none());
    if !(node.op.is_pure_built_in() && is_constant && node.outputs.iter().all(is_small)) {
        return None;
    }
    let mut outputs = evaluate(&*node.op, &mut node.inputs.clone()).ok()?;
    debugging::check_finite(&outputs).ok()?;
    outputs.iter_mut().for_each(Tensor::renew_id);
    Some(outputs)
}

/// Skips an op that gives its inputs back: an identity, or a reshape or a broadcast to the same
/// shape.
fn skip_copies(node: &Node) -> Option<Several<Tensor>> {
    let is_same =
        |(input, output): (&Tensor, &Tensor)| input.spec_unchecked() == output.spec_unchecked();
    let is_copy = node.is_checked
        && node.op.may_be_identity()
        && node.inputs.iter().zip(&*node.outputs).all(is_same);
    is_copy.then(|| node.inputs[..node.outputs.len()].iter().cloned().collect())
}

/// Skips a product with a real 1, such as TensorFlow's `swish` has.
fn skip_unit_factors(node: &Node) -> Option<Several<Tensor>> {
    node.op.downcast::<Row>().filter(|&row| *row == arithmetic::Mul && node.is_plain())?;
    let is_one =
        |x: &Tensor| x.as_scalar::<f32>() == Some(1.0) || x.as_scalar::<f64>() == Some(1.0);
    let side = node.inputs.iter().position(is_one)?;
    Some(node.inputs[1 - side].clone().into())
}

/// Eliminates common subexpressions, and reads a variable only once between effects.
pub(super) fn deduplicate(body: &Body) -> Body {
    let mut scalars = HashMap::<_, Id>::new();
    let mut earlier = HashMap::<_, Several<Tensor>>::new();
    let mut effects = 0usize;
    rewrite(body, body.parameters.clone(), |node| {
        let purity = node.op.purity();
        effects += usize::from(purity == Purity::Changes);
        if purity == Purity::Changes || !node.op.is_built_in() {
            return None;
        }
        // Each use of a literal made its own tensor, so scalars are compared by value.
        let identity = |input: &Tensor| {
            let is_scalar = input.dtype().is_numeric() && input.spec_unchecked().shape.rank() == 0;
            match is_scalar.then(|| input.bytes()) {
                Some(Ok(bytes)) => {
                    *scalars.entry((input.dtype(), bytes.to_vec())).or_insert(input.id())
                }
                _ => input.id(),
            }
        };
        let inputs: Vec<Id> = node.inputs.iter().map(identity).collect();
        let moment = (purity == Purity::Reads).then_some(effects);
        let key = (node.op.clone(), inputs, moment, node.origin.device());
        let outputs = earlier.entry(key).or_insert_with(|| node.outputs.clone());
        outputs.first().filter(|first| first.id() != node.outputs[0].id()).map(|_| outputs.clone())
    })
}

/// Takes out the barriers on variables, once they have kept [`deduplicate`] from undoing a
/// recomputation. The later passes then see that both runs share their weights.
pub(super) fn remove_barriers_on_weights(body: Body) -> Body {
    if !body.nodes.iter().any(Node::is_barrier) {
        return body;
    }
    let reads = body.nodes.iter().filter(|node| node.op.purity() == Purity::Reads);
    let weights: IdSet = reads.flat_map(|node| &*node.outputs).map(Tensor::id).collect();
    rewrite(&body, body.parameters.clone(), |node| {
        (node.is_barrier() && weights.contains(&node.inputs[0].id())).then(|| node.inputs.clone())
    })
}

/// Skips a transposition that moves nothing or undoes the one before it. Batching leaves such ones.
fn cancel_transposes(body: &Body) -> Body {
    let mut earlier = IdMap::<Node>::default();
    rewrite(body, body.parameters.clone(), |node| {
        let own = node.op.downcast::<Transpose>()?;
        if node.is_checked && own.is_identity() {
            return Some(node.inputs.clone());
        }
        let before = earlier.get(&node.inputs[0].id());
        let original =
            before.filter(|before| before.op.downcast().is_some_and(|op| own.undoes(op)));
        let original = original.map(|before| before.inputs.clone());
        earlier.insert(node.outputs[0].id(), node.clone());
        original
    })
}

/// Has branches and loops give only what is read, and take their constants in.
fn narrow_controls(mut body: Body) -> Body {
    let used = body.needed();
    for node in &mut body.nodes {
        node.narrow(|_, x| used.contains(&x.id()), |x| x.has_value() && !x.is_opaque());
    }
    body
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::graph::Parameter;
    use crate::{self as tf, DType, Variable};

    /// The ops that are left of `function` of a vector of any length, for one of length 3.
    fn compiled(function: impl FnOnce(&Tensor) -> Tensor) -> String {
        let any_length = Parameter::Tensor(TensorSpec::new(DType::F32, [-1]));
        let (body, ()) = Body::trace([any_length], |x| Ok((vec![function(&x[0])], ()))).unwrap();
        let body = specialize(&body, &[TensorSpec::new(DType::F32, [3])]);
        body.nodes.iter().map(|node| node.op.name()).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn constants_and_shape_arithmetic_are_folded() {
        assert_eq!(
            compiled(|x| tf::reshape(x * tf::exp(1f32), [x.dim(0) * 1, 1.into()])),
            "Mul Reshape"
        );
        assert_eq!(compiled(|x| tf::ones_like(tf::sin(x)) * 2), "");
    }

    #[test]
    fn copies_are_skipped() {
        assert_eq!(
            compiled(|x| tf::sin(tf::stop_gradient(tf::broadcast_to(x, tf::shape(x))))),
            "Sin"
        );
    }

    #[test]
    fn duplicates_are_computed_once_and_lookalikes_are_not() {
        assert_eq!(compiled(|x| tf::sin(x * 2) + tf::sin(x * 2)), "Mul Sin Add");
        assert_eq!(compiled(|x| x * 2 + x * 3), "Mul Mul Add");
        assert_eq!(compiled(|x| x.slice(tf::s![0]) + x.slice(tf::s![1])), "Slice Slice Add");
    }

    #[test]
    fn a_variable_is_read_again_only_after_an_effect() {
        let v = Variable::new(1f32).unwrap();
        let ops = compiled(|x| {
            let before = x * &v * &v;
            v.assign(2).unwrap();
            before * &v
        });
        assert_eq!(ops, "ReadVariable Mul Mul Assign ReadVariable Mul");
    }
}
