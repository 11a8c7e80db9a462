//! The tensors of a graph that a run feeds.

use super::trace::with_frame;
use super::{Body, naming};
use crate::engine::error::{bail, ensure, error};
use crate::engine::graph::Raw;
use crate::engine::op::{
    Backward, Gradients, Keep, Op, Primitive, Several, Upstream, apply_opaque, compose, try_compose,
};
use crate::engine::tensor::Id;
use crate::{DType, IntoTensor, Result, Shape, Tensor, TensorSpec};

/// A tensor of a [`Graph`](crate::Graph) that must be fed to each run that needs it. A size of -1
/// may be anything.
#[track_caller]
pub fn placeholder(name: &str, dtype: DType, shape: impl Into<Shape>) -> Tensor {
    let spec = TensorSpec::new(dtype, shape);
    let added =
        try_compose(Placeholder::NAME, [], |[]| add_placeholder(name, spec, Several::default()));
    Tensor::or_failed(dtype, added)
}

/// As [`placeholder`], with the value `default` in a run that does not feed it. A gradient passes
/// through to the default. Fetching such a gradient in a run that does feed the placeholder is an
/// error.
#[track_caller]
pub fn placeholder_with_default(
    name: &str,
    default: impl IntoTensor,
    shape: impl Into<Shape>,
) -> Tensor {
    compose(Placeholder::NAME, [default.into_tensor()], |[default]| {
        add_placeholder(name, TensorSpec::new(default.dtype(), shape), default.into())
    })
}

fn add_placeholder(name: &str, spec: TensorSpec, default: Several<Tensor>) -> Result<Tensor> {
    let is_in_graph = with_frame(|frame| frame.trace.is_graph) == Some(true);
    ensure!(
        is_in_graph,
        InvalidArgument,
        "a placeholder belongs directly in `Graph::build`; a function takes arguments"
    );
    let placeholder = naming(name, || apply_opaque(Placeholder(spec), default));
    placeholder.check().map(|()| placeholder)
}

/// Fails if `body`, whose parameters are what a run feeds, lacks a feed or has one that it cannot
/// take. The check comes before the run, so a refused run has no effects.
pub(super) fn check_feeds(body: &Body) -> Result<()> {
    for node in &body.nodes {
        if node.op.downcast::<Placeholder>().is_some() && node.inputs.is_empty() {
            let (name, spec) = (node.name.as_deref().unwrap_or_default(), node.outputs[0].spec()?);
            let error = error!(
                InvalidArgument,
                "the placeholder {name:?} needs a value; add one of {spec} to the feeds"
            );
            return Err(error.at(Placeholder::NAME, [], node.origin));
        }
        if let Some(&ToDefault(placeholder)) = node.op.downcast()
            && let Some(feed) = body.parameters.iter().position(|fed| fed.id() == placeholder)
        {
            let error = error!(
                NoGradient,
                "a gradient passes to a placeholder's default, which feed {feed} replaces; leave \
                 out that feed, or the sources that only the default depends on"
            );
            return Err(error.at(Placeholder::NAME, [], node.origin));
        }
    }
    Ok(())
}

/// A placeholder. Its one input, if any, is its default.
#[derive(Debug)]
struct Placeholder(TensorSpec);

impl Placeholder {
    const NAME: &str = "Placeholder";
}

impl Op for Placeholder {
    fn name(&self) -> &'static str {
        Self::NAME
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        inputs.iter().try_for_each(|default| self.0.check_fit(default.spec()?, "the default"))?;
        Ok(self.0.clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let [default] = inputs else { bail!(InvalidArgument, "this placeholder was not fed") };
        Ok(default.clone().into())
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::output(0)
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        Ok(Some(apply_opaque(ToDefault(op.output(0).id()), dy.first())).into())
    }
}

impl Primitive for Placeholder {
    fn runs_on_host(&self) -> bool {
        true
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let op = if inputs.is_empty() { "Placeholder" } else { "PlaceholderWithDefault" };
        Raw::new(op, inputs).attr("dtype", self.0.dtype).attr("shape", &self.0.shape).gives(outputs)
    }
}

/// Passes a gradient from the placeholder with this identity to its default. That is right only if
/// the placeholder is not fed.
#[derive(Debug)]
struct ToDefault(Id);

impl Op for ToDefault {
    fn name(&self) -> &'static str {
        "ToDefault"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        Ok(inputs[0].spec()?.clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(inputs[0].clone().into())
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, _: &Backward, dy: Upstream) -> Result<Gradients> {
        Ok(Some(apply_opaque(Self(self.0), dy.first())).into())
    }
}

impl Primitive for ToDefault {
    fn runs_on_host(&self) -> bool {
        true
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(crate::identity(&inputs[0]).into())
    }
}
