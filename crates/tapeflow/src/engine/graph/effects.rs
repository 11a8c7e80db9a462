//! Effects in a [`Graph`](super::Graph), where an op runs only if something fetched depends on it.

use super::trace::{check_visible, is_building_graph, with_frame, within_graph_of};
use crate::engine::context::Defer;
use crate::engine::error::ensure;
use crate::engine::graph::Raw;
use crate::engine::nest::{Filling, Leaf, leaves};
use crate::engine::op::{Op, Primitive, Several, apply_opaque};
use crate::{DType, Nest, Result, Shape, Tensor, TensorSpec};

/// Some effects in a [`Graph`](crate::Graph), which happen when a [`Session`](crate::Session)
/// fetches this. Fetching it gives `()`.
#[derive(Debug, Clone)]
pub struct Operation(pub(super) Tensor);

impl Operation {
    pub(crate) fn into_token(self) -> Tensor {
        self.0
    }

    /// The operation that computes `tensors`, and does nothing with them.
    #[track_caller]
    pub(crate) fn after(tensors: Vec<Tensor>) -> Self {
        Self(control_dependencies(tensors, || apply_opaque(NoOp, [])))
    }
}

impl Nest for Operation {
    type Of<T: Filling> = ();

    fn map_leaves<T: Filling>(&self, convert: &mut dyn FnMut(Leaf<'_>) -> T) {
        self.0.map_leaves(convert);
    }

    fn visit_leaves<'a>(&'a self, visit: &mut dyn FnMut(Option<Leaf<'a>>)) {
        self.0.visit_leaves(visit);
    }
}

/// Gathers the assignments, optimizer steps and assertions of `body`, in order, into one operation.
///
/// In a [`Graph`](crate::Graph) they run only when it is fetched, and are an error outside a group,
/// where nothing could ever run them. Eagerly and in a traced function they run anyway.
#[track_caller]
pub fn group(body: impl FnOnce() -> Result<()>) -> Result<Operation> {
    let count = || with_frame(|frame| frame.trace.contents().nodes.len()).unwrap_or(0);
    let (first, ((), effects)) = (count(), gather(body)?);
    let members = first..count();
    with_frame(|frame| frame.trace.contents().groups.push(members));
    let operation = Operation::after(effects);
    operation.0.check().map(|()| operation)
}

/// Makes the ops of `body` run after `dependencies`, which are operations or tensors. Running one
/// of those ops then runs the dependencies too.
#[track_caller]
pub fn control_dependencies<R>(dependencies: impl Nest, body: impl FnOnce() -> R) -> R {
    let tensors: Vec<_> = leaves(&dependencies).into_iter().map(Leaf::peek).collect();
    within_graph_of(&tensors, || {
        let before = with_frame(|frame| {
            frame.after.extend_from_slice(&tensors);
            frame.after.len() - tensors.len()
        });
        let _restore = Defer(|| _ = with_frame(|frame| frame.after.truncate(before.unwrap_or(0))));
        body()
    })
}

/// Runs `body`, and also returns one output of each op with an effect that it added. An enclosing
/// group gets those effects too.
pub(crate) fn gather<R>(body: impl FnOnce() -> Result<R>) -> Result<(R, Vec<Tensor>)> {
    let mut outer = with_frame(|frame| frame.effects.replace(Vec::new())).flatten();
    let mut effects = Vec::new();
    let restore = Defer(|| {
        with_frame(|frame| {
            effects = std::mem::replace(&mut frame.effects, outer.take()).unwrap_or_default();
            frame.effects.iter_mut().for_each(|outer| outer.extend_from_slice(&effects));
        });
    });
    let result = body();
    drop(restore);
    Ok((result?, effects))
}

/// Runs `body`, which makes a variable or its first value, outside any group and control
/// dependency.
pub(crate) fn initializing<R>(body: impl FnOnce() -> R) -> R {
    let mut outer = with_frame(|frame| (frame.effects.take(), std::mem::take(&mut frame.after)));
    let _restore = Defer(|| {
        with_frame(|frame| (frame.effects, frame.after) = outer.take().unwrap_or_default());
    });
    body()
}

/// Runs `body` so that, in a graph, fetching any of its results runs all of its effects, and
/// whatever reads a variable runs after the effects that come before it.
pub(crate) fn with_effects(body: impl FnOnce() -> Result<Vec<Tensor>>) -> Result<Vec<Tensor>> {
    if !is_building_graph() {
        return body();
    }
    let chained = with_frame(|frame| std::mem::replace(&mut frame.chains_effects, true));
    let _restore = Defer(|| _ = with_frame(|frame| frame.chains_effects = chained == Some(true)));
    match gather(body)? {
        (results, effects) if effects.is_empty() => Ok(results),
        (results, _) if results.is_empty() => require_group().map(|()| results),
        (results, effects) => {
            let results = control_dependencies(effects, || {
                results.into_iter().map(crate::identity).collect::<Vec<_>>()
            });
            check_visible(&results).map(|()| results)
        }
    }
}

/// Fails where an effect with no result would be added to a graph and never run.
pub(crate) fn require_group() -> Result<()> {
    let is_lost = with_frame(|frame| frame.trace.is_graph && frame.effects.is_none()) == Some(true);
    ensure!(
        !is_lost,
        InvalidArgument,
        "nothing could fetch this effect; in a graph, put it inside `group`"
    );
    Ok(())
}

/// Applies an op that exists only for its effect, and whose output is a [`token`].
#[track_caller]
pub(crate) fn apply_effect(op: impl Primitive, inputs: Vec<Tensor>) -> Result<()> {
    require_group()?;
    let done = apply_opaque(op, inputs);
    let is_lost = done.as_symbol().is_some() && crate::executing_eagerly();
    ensure!(
        !is_lost,
        InvalidArgument,
        "an effect on a graph's tensors belongs in `group`, inside `Graph::build`"
    );
    done.check()
}

/// The dummy output of an op that has no result, and its spec.
pub(crate) fn token() -> (Tensor, TensorSpec) {
    (crate::constant(true), TensorSpec::of(DType::Bool, Shape::SCALAR))
}

#[derive(Debug)]
struct NoOp;

impl Op for NoOp {
    fn name(&self) -> &'static str {
        "NoOp"
    }

    fn infer(&self, _: &[Tensor]) -> Result<Several<TensorSpec>> {
        Ok(token().1.into())
    }

    fn run(&self, _: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(token().0.into())
    }
}

impl Primitive for NoOp {
    fn runs_on_host(&self) -> bool {
        true
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Ok(Raw::new("NoOp", inputs).has_effect().into())
    }
}
