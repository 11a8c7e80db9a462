//! Choosing one of several computations.

use super::draft::Draft;
use super::op::{Flow, Gives};
use super::{common_specs, specs_of};
use crate::engine::error::{ensure, error};
use crate::engine::graph::trace::is_tracing;
use crate::engine::graph::{Body, flatten, refill};
use crate::engine::op::Origin;
use crate::{DType, IntoTensor, Result, Shape, Tensor, TensorSpec, Traceable};

/// Runs `if_true` or `if_false`, as the boolean scalar `predicate` says.
///
/// When traced, both closures are called once, and the graph runs one of them. Their results must
/// then agree in structure, dtypes and ranks. A source that only the other branch uses is
/// unconnected eagerly, and has a zero gradient when traced.
///
/// ```
/// # use tapeflow::{self as tf, Tensor};
/// let root = tf::function(|x: Tensor| tf::cond(tf::less(&x, 0), || Ok(-&x), || Ok(tf::sqrt(&x))));
///
/// assert_eq!(root.call(tf::constant(9.0))?.scalar::<f64>()?, 3.0);
/// assert_eq!(root.call(tf::constant(-9.0))?.scalar::<f64>()?, 9.0);
/// # Ok::<(), tf::Error>(())
/// ```
#[track_caller]
pub fn cond<R: Traceable<Values = R>>(
    predicate: impl IntoTensor,
    if_true: impl FnOnce() -> Result<R>,
    if_false: impl FnOnce() -> Result<R>,
) -> Result<R> {
    let (predicate, origin) = (predicate.into_tensor(), Origin::caller().within("Cond"));
    let branches: [Box<dyn FnOnce() -> Result<R>>; 2] = [Box::new(if_true), Box::new(if_false)];
    let result =
        check_predicate(&predicate).and_then(|()| branch(predicate, branches.into(), origin));
    result.map_err(|error| error.at("Cond", [], origin))
}

/// Runs the one of `branches` that the integer scalar `index` names, or the last if it names none.
/// Otherwise it is like [`cond`].
#[track_caller]
pub fn switch_case<R: Traceable<Values = R>>(
    index: impl IntoTensor,
    branches: &[&dyn Fn() -> Result<R>],
) -> Result<R> {
    let (index, origin) = (index.into_tensor(), Origin::caller().within("SwitchCase"));
    let result = index.spec().and_then(|spec| {
        ensure!(
            spec.dtype.is_integer() && spec.shape.rank() == 0,
            DType,
            "the index should be an integer, not {spec}"
        );
        branch(index.clone(), branches.to_vec(), origin)
    });
    result.map_err(|error| error.at("SwitchCase", [], origin))
}

pub(super) fn check_predicate(predicate: &Tensor) -> Result<()> {
    TensorSpec::of(DType::Bool, Shape::SCALAR).check_fit(predicate.spec()?, "the condition")
}

/// Which of `count` branches a selector stands for. True is the first.
pub(crate) fn choose(selector: &Tensor, count: usize) -> Result<usize> {
    if selector.dtype() == DType::Bool {
        return Ok(usize::from(!selector.scalar::<bool>()?));
    }
    Ok(usize::try_from(selector.integers()?[0]).unwrap_or(usize::MAX).min(count - 1))
}

fn branch<R: Traceable, B: FnOnce() -> Result<R>>(
    selector: Tensor,
    mut branches: Vec<B>,
    origin: Origin,
) -> Result<R> {
    let no_branches = || error!(InvalidArgument, "there are no branches");
    if !is_tracing() && !branches.is_empty() {
        let result = branches.swap_remove(choose(&selector, branches.len())?)()?;
        return specs_of(&result).map(|_| result);
    }
    let trace = |branch: B| Body::trace([], |_| branch().map(|result| (flatten(&result), result)));
    let (bodies, results): (Vec<_>, Vec<R>) =
        branches.into_iter().map(trace).collect::<Result<_>>()?;
    let first = results.first().ok_or_else(no_branches)?;
    let specs = results.iter().try_fold(specs_of(first)?, |specs, other| {
        common_specs(&specs, first, other, "the branches")
    })?;
    let (gives, selector) = (vec![Gives::Value; specs.len()], Some(selector));
    let draft = Draft { flow: Flow::Branch, bodies, arguments: Vec::new(), gives, selector };
    let outputs = Origin::scope(Some(origin), || draft.apply())?;
    Ok(refill(first, outputs))
}
