//! A body for batches, and the chunks in which it takes many examples.

use super::rewrite::{Gaps, Rewriter};
use crate::engine::control::{Control, Draft};
use crate::engine::error::ensure;
use crate::engine::graph::{Body, Parameter, with_effects};
use crate::engine::op::{Extent, Mapped};
use crate::engine::ops::create::iota;
use crate::engine::tensor::IdSet;
use crate::{DType, Dim, Result, Tensor, TensorSpec, gather, minimum, reshape, slice};

/// The bytes of the largest tensor that a chunk should make.
const WIDEST: usize = 16 << 20;

/// What a size that is not known yet is taken for.
const LIKELY_SIZE: usize = 64;

pub(super) struct Plan {
    /// Takes a chunk of each tensor's rows.
    batched: Body,
    count: Dim,
    /// The number of chunks and the size of each, unless one will do.
    chunks: Option<[Dim; 2]>,
}

impl Plan {
    /// Batches `body` for `count` examples, or says what is in the way.
    pub(super) fn new(body: &Body, count: &Dim, gaps: Gaps) -> Result<Self> {
        let known = count.known().map(|count| count as usize);
        let results: usize = body.results.iter().map(bytes).sum();
        // Chunks of the results would only have to be joined again.
        let room = WIDEST.max(results.saturating_mul(known.unwrap_or(0)));
        let most = (room / widest(body).max(1)).max(1);

        let chunks = known.is_none_or(|count| count > most).then(|| {
            let parts = (count.clone() + (most - 1)).over(most);
            [parts.clone(), (count.clone() + &parts - 1).at_least(0).over(parts)]
        });
        let size =
            chunks.as_ref().map_or(count, |[_, size]| size).known().map(|size| size as usize);
        // An example that fills up a chunk has a gradient of zero, which only a linear rule ignores.
        ensure!(
            known.zip(size).is_some_and(|(count, size)| count.is_multiple_of(size))
                || body.nodes.iter().all(|node| node.op.has_linear_rules()),
            Unsupported,
            "there is a custom gradient, and the examples may not fill their last chunk"
        );
        let stacked =
            |own: &Tensor| TensorSpec::of(own.dtype(), own.spec_unchecked().shape.stacked(size));
        let (batched, ()) =
            Body::trace(body.parameters.iter().map(stacked).map(Parameter::Tensor), |rows| {
                let rewriter = Rewriter { extent: Extent::new(rows[0].dim(0)), gaps };
                let results =
                    rewriter.rewrite(body, rows.into_iter().map(Mapped::batched).collect())?;
                Ok((results.iter().map(|result| rewriter.extent.stacked(result)).collect(), ()))
            })?;
        Ok(Self { batched, count: count.clone(), chunks })
    }

    /// The results for all `rows`, stacked.
    pub(super) fn apply(self, rows: Vec<Tensor>) -> Result<Vec<Tensor>> {
        let (Self { batched, count, .. }, Some([parts, size])) = (&self, self.chunks.clone())
        else {
            return with_effects(|| self.batched.replay(rows));
        };
        // The last chunk is filled up with the last example.
        let (count, results) = (count.clone(), batched.results.len());
        let places =
            minimum(iota(&(parts.clone() * &size)), (count.clone() - 1).to_tensor(DType::I64));
        let places = reshape(places, [parts.clone(), size.clone()]);
        let chunks = rows.into_iter().map(|rows| gather(rows, &places, 0)).collect();
        let stacks = Draft::over_rows(self.batched, chunks, parts.clone()).apply()?;

        let join = |stack: Tensor| {
            let example = &stack.dynamic_shape()[2..];
            let shape = |rows: Dim| [&[rows], example].concat();
            let all = reshape(&stack, shape(parts.clone() * &size));
            slice(all, vec![0; example.len() + 1], shape(count.clone()))
        };
        Ok(stacks.into_iter().take(results).map(join).collect())
    }
}

fn bytes(x: &Tensor) -> usize {
    let sizes = x.spec_unchecked().shape.iter().map(|size| size.unwrap_or(LIKELY_SIZE));
    sizes.fold(x.dtype().width(), usize::saturating_mul)
}

/// The bytes of the largest tensor that `body` computes from its parameters.
fn widest(body: &Body) -> usize {
    let (mut own, mut widest): (IdSet, _) = (body.parameters.iter().map(Tensor::id).collect(), 0);
    for node in &body.nodes {
        if node.inputs.iter().any(|x| own.contains(&x.id())) {
            own.extend(node.outputs.iter().map(Tensor::id));
            let inner = node.op.downcast::<Control>().map_or(&[][..], Control::bodies);
            widest = node
                .outputs
                .iter()
                .map(bytes)
                .chain(inner.iter().map(self::widest))
                .fold(widest, usize::max);
        }
    }
    widest
}
