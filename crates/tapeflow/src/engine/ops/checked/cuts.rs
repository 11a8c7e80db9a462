//! Checks every cut that an op offers against the op on its whole inputs.

use std::collections::BTreeSet;

use super::table;
use crate::engine::op::{Cut, Primitive, evaluate, run_checked};
use crate::engine::ops::join::read_part;
use crate::{self as tf, DType, Result, Tensor, TensorSpec};

/// The outputs, from as many parts as the cut allows. `None` if that is one.
fn in_parts(
    op: &dyn Primitive,
    cut: &Cut,
    inputs: &[Tensor],
    specs: &[TensorSpec],
) -> Result<Option<Vec<Tensor>>> {
    let all = inputs.iter().map(Tensor::spec_unchecked).chain(specs);
    let axes = cut.inputs.iter().chain(&*cut.outputs);
    let sizes: Vec<_> = all.zip(axes).filter_map(|(spec, &axis)| spec.shape.size(axis?)).collect();
    let Some(count) = (2..=sizes[0]).rfind(|count| sizes.iter().all(|size| size % count == 0))
    else {
        return Ok(None);
    };
    let shrunk = |(spec, axis): (&TensorSpec, &Option<usize>)| match *axis {
        Some(axis) => {
            let size = spec.shape.size(axis).map(|size| size / count);
            TensorSpec::of(spec.dtype, spec.shape.with_size(axis, size))
        }
        None => spec.clone(),
    };
    let specs: Vec<_> = specs.iter().zip(&*cut.outputs).map(shrunk).collect();
    let run = |index: usize| {
        let part = |(x, axis): (&Tensor, &Option<usize>)| {
            let (spec, Some(axis)) = (shrunk((x.spec()?, axis)), *axis) else {
                return Ok(x.clone());
            };
            read_part(x, axis, index * spec.shape.dims()?[axis], &spec)
        };
        let mut parts = inputs.iter().zip(&*cut.inputs).map(part).collect::<Result<Vec<_>>>()?;
        run_checked(op, &mut parts, &specs)
    };
    let results = (0..count).map(run).collect::<Result<Vec<_>>>()?;
    let whole = |(output, axis): (usize, &Option<usize>)| {
        let parts = results.iter().map(|results| &results[output]);
        if let Some(axis) = *axis { tf::concat(parts, axis as isize) } else { tf::add_n(parts) }
    };
    Ok(Some(cut.outputs.iter().enumerate().map(whole).collect()))
}

#[test]
fn an_op_in_parts_is_the_op_as_a_whole() -> Result<()> {
    let mut tried = BTreeSet::new();
    for entry in table::entries() {
        for (op, inputs) in entry.applied()? {
            if !op.is_pure_built_in() || !inputs.iter().all(Tensor::has_value) {
                continue;
            }
            let specs = op.infer(&inputs)?;
            if specs.iter().any(|spec| spec.shape.known().is_none()) {
                continue;
            }
            for cut in op.cuts(&inputs, &specs)? {
                let Some(found) = in_parts(&*op, &cut, &inputs, &specs)? else { continue };
                for (found, expected) in found.iter().zip(evaluate(&*op, &mut inputs.clone())?) {
                    let [found, expected] =
                        [found, &expected].map(|x| tf::cast(x, DType::Complex128));
                    let is_far =
                        tf::greater(tf::abs(&found - &expected), (tf::abs(&expected) + 1) * 1e-12);
                    let agrees = found.dims()? == expected.dims()?
                        && !tf::reduce_any(is_far, ..).scalar()?;
                    assert!(agrees, "{:?} in {}, with {cut:?}", &*op, entry.source);
                }
                tried.insert(op.name());
            }
        }
    }
    let expected = ["MatMul", "Conv2DBackpropFilter", "AttentionGrad", "Reshape", "SumTo", "Split"];
    assert!(expected.iter().all(|name| tried.contains(name)), "only {tried:?} were cut");
    Ok(())
}
