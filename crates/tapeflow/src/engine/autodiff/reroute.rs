//! The op behind custom gradients and recomputation.

use std::fmt;
use std::sync::Arc;

use super::capture::CAPTURED;
use crate::engine::control::marked;
use crate::engine::error::ensure;
use crate::engine::graph::with_gradient;
use crate::engine::op::{
    Backward, Batch, Gradients, Keep, Mapped, Op, Primitive, Saved, Several, Upstream,
    apply_opaque_many,
};
use crate::engine::ops::require::require_shape;
use crate::engine::tensor::owned_specs;
use crate::{Result, Tensor, TensorSpec};

/// A function from the kept tensors and the outputs' gradients to the gradients of the sources.
pub(crate) type Rule = dyn Fn(Vec<Tensor>, Upstream) -> Result<Vec<Option<Tensor>>> + Send + Sync;

/// Passes values through unchanged, but sends their gradients, by a rule, to other tensors than
/// those that the values were computed from.
///
/// Its inputs are four groups: the values, the sources that get the gradients, the captured tensors
/// that must not need a gradient, and the tensors that the rule reads.
pub(crate) struct Reroute {
    name: &'static str,
    /// Where each of the last three groups of inputs starts.
    starts: [usize; 3],
    rule: Arc<Rule>,
}

impl Reroute {
    #[track_caller]
    pub(crate) fn apply(
        name: &'static str,
        groups: [Vec<Tensor>; 4],
        rule: Box<Rule>,
    ) -> Result<Several<Tensor>> {
        let starts = [1, 2, 3].map(|count| groups[..count].iter().map(Vec::len).sum());
        apply_opaque_many(Self { name, starts, rule: rule.into() }, groups.concat())
    }
}

impl Op for Reroute {
    fn name(&self) -> &'static str {
        self.name
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        owned_specs(&inputs[..self.starts[0]])
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(inputs[..self.starts[0]].iter().cloned().collect())
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::inputs_from(self.starts[2])
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let [sources, barred, kept] = self.starts;
        ensure!(!(barred..kept).any(|input| op.wants(input)), NoGradient, "{CAPTURED}");
        let mut gradients =
            (self.rule)((kept..op.input_count()).map(|input| op.input(input)).collect(), dy)?;

        let (given, count) = (gradients.len(), barred - sources);
        ensure!(
            given == count,
            InvalidArgument,
            "the backward function gave {given} gradients for {count} inputs"
        );
        for (index, gradient) in gradients.iter_mut().enumerate() {
            if let Some(gradient) = gradient {
                op.input_spec(sources + index)
                    .check_fit(gradient.spec()?, format_args!("the gradient of input {index}"))?;
                let shape = op.input_shape(sources + index);
                *gradient = require_shape(gradient.clone(), &shape, "the gradient of an input")?;
            }
        }
        let all =
            std::iter::repeat_n(None, sources).chain(gradients).chain(std::iter::repeat(None));
        Ok(all.take(op.input_count()).collect())
    }
}

impl Primitive for Reroute {
    fn runs_on_host(&self) -> bool {
        true
    }

    fn may_be_identity(&self) -> bool {
        true
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        let [sources, barred, kept] = self.starts;
        let flags =
            |inputs: &[Mapped]| inputs.iter().map(|input| input.is_batched).collect::<Vec<_>>();
        let (of_sources, of_kept, rule) =
            (flags(&op.inputs[sources..barred]), flags(&op.inputs[kept..]), self.rule.clone());
        let batched = move |kept: Vec<Tensor>, dy: Upstream| {
            let one = |(rows, dy): (Vec<Tensor>, Vec<Tensor>)| {
                let mut rows = rows.into_iter();
                let own = |(x, &is_batched): (&Tensor, &bool)| {
                    if is_batched { rows.next() } else { Some(x.clone()) }
                };
                let outputs: Vec<_> = dy.iter().cloned().map(Saved::Value).collect();
                let mut gradients: Vec<_> = dy.into_iter().map(Some).collect();
                rule(
                    kept.iter().zip(&of_kept).filter_map(own).collect(),
                    Upstream { gradients: &mut gradients, outputs: &outputs },
                )
            };
            let gradients = crate::vectorized_map(one, (marked(&kept, &of_kept), dy.all()))?;
            // A source that the examples share gets the sum of their gradients.
            let is_batched = of_sources.iter().chain(std::iter::repeat(&true));
            let total = |(own, is_batched): (Option<Tensor>, &bool)| {
                own.map(|own| if *is_batched { own } else { crate::reduce_sum(own, 0) })
            };
            Ok(gradients.into_iter().zip(is_batched).map(total).collect())
        };
        let tensors = |inputs: &[Mapped]| inputs.iter().map(|input| input.tensor.clone()).collect();
        let values = (0..sources).map(|value| op.stacked(value)).collect();
        let [sources, barred, kept] = [sources..barred, barred..kept, kept..op.inputs.len()]
            .map(|group| tensors(&op.inputs[group]));
        Self::apply(self.name, [values, sources, barred, kept], Box::new(batched))
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let [sources, barred, kept] = self.starts;
        let is_whole = inputs[barred..kept].iter().all(Tensor::has_value);
        ensure!(is_whole, NoGradient, "{CAPTURED}");
        with_gradient(self, inputs, &inputs[..sources], sources..barred)
    }
}

impl fmt::Debug for Reroute {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Reroute").field(&self.name).finish()
    }
}
