//! From the ops for one example to those for a batch.

use crate::engine::control::{Control, Draft};
use crate::engine::error::ensure;
use crate::engine::graph::{Body, Node, Parameter};
use crate::engine::op::{Batch, Extent, Mapped, Origin, Purity};
use crate::engine::ops::dims::SizesOf;
use crate::engine::ops::outline::Outline;
use crate::engine::profiler::note_unbatched;
use crate::engine::tensor::IdSet;
use crate::{DType, Result, Tensor, zeros};

/// What to do about an op that has no rule for its inputs.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Gaps {
    /// Apply it to one example after another.
    Loop,
    Refuse,
}

/// Adds batched ops to the present trace. After an error, that trace is to be thrown away.
pub(crate) struct Rewriter {
    pub(crate) extent: Extent,
    pub(crate) gaps: Gaps,
}

impl Rewriter {
    pub(crate) fn rewrite(&self, body: &Body, arguments: Vec<Mapped>) -> Result<Vec<Mapped>> {
        let used = body.uses().into_keys().collect();
        body.interpret(
            arguments,
            |capture| Mapped::shared(capture.clone()),
            |node, inputs| {
                Origin::scope(Some(node.origin), || self.node(node, &inputs, &used))
                    .map_err(|error| error.at(node.op.name(), [], node.origin))
            },
        )
    }

    fn node(&self, node: &Node, inputs: &[Mapped], used: &IdSet) -> Result<Vec<Mapped>> {
        // Each example has its own effects, and its own turn with a rule that need not be linear.
        let is_per_example = node.op.purity() == Purity::Changes || !node.op.has_linear_rules();
        if !is_per_example && !inputs.iter().any(|input| input.is_batched) {
            let outputs = node.apply(inputs.iter().map(|input| input.tensor.clone()).collect())?;
            return Ok(outputs.into_iter().map(Mapped::shared).collect());
        }
        // All examples have one shape.
        if node.op.downcast::<SizesOf>().is_some() {
            return Ok(inputs[0]
                .shape()
                .iter()
                .map(|size| Mapped::shared(size.to_tensor(DType::I64)))
                .collect());
        }
        if node.op.downcast::<Outline>().is_some() {
            return Ok(Outline::composed(&inputs[0].shape())
                .into_iter()
                .map(Mapped::shared)
                .collect());
        }

        let outputs = match node.op.downcast::<Control>() {
            Some(control) => control.batched(inputs, self),
            None => self.by_rule(node, inputs),
        };
        match outputs {
            Err(obstacle) if self.gaps == Gaps::Loop => {
                let outputs = self.one_by_one(node, inputs, used)?;
                note_unbatched(&obstacle.at(node.op.name(), [], node.origin));
                Ok(outputs)
            }
            outputs => outputs,
        }
    }

    fn by_rule(&self, node: &Node, inputs: &[Mapped]) -> Result<Vec<Mapped>> {
        let outputs = node.op.batch(&Batch { op: &node.op, inputs, extent: &self.extent })?;
        outputs.into_iter().map(|output| output.check().map(|()| Mapped::batched(output))).collect()
    }

    /// A loop over the examples, for one op. An output that is not `used` gets a stand-in.
    fn one_by_one(&self, node: &Node, inputs: &[Mapped], used: &IdSet) -> Result<Vec<Mapped>> {
        let is_ordered =
            |node: &Node| node.op.purity() == Purity::Changes && !node.op.may_be_reordered();
        let has_order = match node.op.downcast::<Control>() {
            Some(control) => control.bodies().iter().any(|body| body.any_node(&is_ordered)),
            None => is_ordered(node),
        };
        ensure!(
            !has_order,
            Unsupported,
            "one example's effects must happen before the next one starts"
        );
        let is_used = |output: &Tensor| used.contains(&output.id());
        let is_even = node.outputs.iter().all(|output| !is_used(output) || output.dims().is_ok());
        ensure!(is_even, Unsupported, "the examples' results may differ in shape");

        let batched = node.inputs.iter().zip(inputs).filter(|(_, input)| input.is_batched);
        let (parameters, rows): (Vec<_>, _) =
            batched.map(|(own, input)| (Parameter::like(own), input.tensor.clone())).unzip();
        let (body, ()) = Body::trace(parameters, |rows| {
            let mut rows = rows.into_iter();
            let input = |input: &Mapped| {
                if input.is_batched { rows.next() } else { Some(input.tensor.clone()) }
            };
            let outputs = node
                .apply(inputs.iter().filter_map(input).collect())?
                .into_iter()
                .zip(&*node.outputs);
            Ok((
                outputs
                    .map(|(output, own)| if is_used(own) { output } else { zeros([], DType::Bool) })
                    .collect(),
                (),
            ))
        })?;
        let stacks = Draft::over_rows(body, rows, self.extent.count()).apply()?;
        Ok(stacks.into_iter().take(node.outputs.len()).map(Mapped::batched).collect())
    }
}
