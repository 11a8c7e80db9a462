//! Repeating a computation.

use super::branch::check_predicate;
use super::op::{Control, Flow};
use super::{common_specs, specs_of};
use crate::engine::context::check_deadline;
use crate::engine::error::{ensure, error};
use crate::engine::graph::trace::is_tracing;
use crate::engine::graph::{Body, Parameter, flatten, layout, refill};
use crate::engine::op::Origin;
use crate::engine::tensor::sizes_agree;
use crate::{DType, Dim, Result, Tensor, TensorSpec, Traceable, gather, less, reshape, stack};

/// Replaces `state` with `body(state)` for as long as `condition`, a boolean scalar, holds of it.
///
/// The state keeps its structure, dtypes and ranks, but its sizes may change. When traced, the
/// closures are called once, or again with unknown sizes if the first call changed some.
///
/// ```
/// # use tapeflow::{self as tf, Tensor};
/// let factorial = tf::function(|n: Tensor| {
///     let start = (n, tf::constant(1));
///     let (_, product) =
///         tf::while_loop(start, |(n, _)| Ok(tf::greater(n, 1)), |(n, p)| Ok((&n - 1, p * n)))?;
///     Ok(product)
/// });
/// assert_eq!(factorial.call(tf::constant(5))?.scalar::<i32>()?, 120);
/// # Ok::<(), tf::Error>(())
/// ```
#[track_caller]
pub fn while_loop<S: Traceable<Values = S>>(
    state: S,
    condition: impl Fn(&S) -> Result<Tensor>,
    body: impl Fn(S) -> Result<S>,
) -> Result<S> {
    let origin = Origin::caller().within("WhileLoop");
    let step = |state| Ok((body(state)?, ()));
    let result = match is_tracing() {
        true => trace_loop(state, &condition, &step, None, origin).map(|(state, ())| state),
        false => run_loop(state, &condition, &step).map(|(state, _)| state),
    };
    result.map_err(|error| error.at("WhileLoop", [], origin))
}

/// Applies `function` to each row of `rows`, along the first axis, and stacks the results.
#[track_caller]
pub fn map_fn<X, Y>(function: impl Fn(X) -> Result<Y>, rows: X) -> Result<Y>
where
    X: Traceable<Values = X>,
    Y: Traceable<Values = Y>,
{
    let origin = Origin::caller().within("MapFn");
    over_rows(rows, (), &|(), row| Ok(((), function(row)?)), origin)
        .map_err(|error| error.at("MapFn", [], origin))
}

/// Folds `function(accumulator, row)` over the rows of `rows`, from `initial`, and stacks each
/// value that the accumulator takes.
///
/// ```
/// # use tapeflow as tf;
/// let sums = tf::scan(|sum, x| Ok(sum + x), tf::constant([1, 2, 3]), tf::constant(10))?;
/// assert_eq!(sums.to_vec::<i32>()?, [11, 13, 16]);
/// # Ok::<(), tf::Error>(())
/// ```
#[track_caller]
pub fn scan<A, X>(function: impl Fn(A, X) -> Result<A>, rows: X, initial: A) -> Result<A>
where
    A: Traceable<Values = A>,
    X: Traceable<Values = X>,
{
    let origin = Origin::caller().within("Scan");
    let step = |accumulator, row| {
        function(accumulator, row).map(|next| (refill(&next, flatten(&next)), next))
    };
    over_rows(rows, initial, &step, origin).map_err(|error| error.at("Scan", [], origin))
}

/// Runs `step` on each row with a state, and stacks what it gives beside the state.
fn over_rows<X: Traceable, S: Traceable, Y: Traceable>(
    rows: X,
    state: S,
    step: &dyn Fn(S, X) -> Result<(S, Y)>,
    origin: Origin,
) -> Result<Y> {
    let ours = |make: &dyn Fn() -> Tensor| Origin::scope(Some(origin), make);
    let tensors = flatten(&rows);
    let count = Origin::scope(Some(origin), || row_count(&tensors))?;
    let limit = ours(&|| count.to_tensor(DType::I64));
    let body = |(index, state): (Tensor, S)| {
        let (state, result) =
            step(state, refill(&rows, tensors.iter().map(|x| ours(&|| gather(x, &index, 0)))))?;
        Ok(((ours(&|| &index + 1), state), result))
    };
    let (start, goes_on) = ((crate::constant(0i64), state), |(index, _): &(Tensor, S)| {
        Ok(ours(&|| less(index, &limit)))
    });
    // With no row to call `step` on, only tracing it can tell the shapes of its results.
    let stacked = if is_tracing() || count.known() == Some(0) {
        trace_loop(start, &goes_on, &body, Some(&limit), origin)?.1
    } else {
        let (_, results) = run_loop(start, &goes_on, &body)?;
        Origin::scope(Some(origin), || stack_each(&results))?
    };

    let with_known_count = |x: Tensor| {
        ours(&|| {
            let mut shape = x.dynamic_shape();
            shape[0] = count.clone();
            reshape(&x, shape)
        })
    };
    let stacked = refill(&stacked, flatten(&stacked).into_iter().map(with_known_count));
    specs_of(&stacked).map(|_| stacked)
}

/// The number of rows that all of `tensors` have.
fn row_count(tensors: &[Tensor]) -> Result<Dim> {
    let first = tensors
        .first()
        .ok_or_else(|| error!(InvalidArgument, "there is no tensor to take rows of"))?;
    let mut count = first.dim(0);
    for tensor in tensors {
        let (shape, first_shape) = (tensor.shape()?, first.shape()?);
        ensure!(shape.rank() > 0, Shape, "a scalar has no rows");
        ensure!(
            sizes_agree(shape.size(0), first_shape.size(0)),
            Shape,
            "shapes {first_shape} and {shape} differ in rows"
        );
        if tensor.id() != first.id() && count.known().zip(shape.size(0)).is_none() {
            // Running to the end of the longer tensor makes a difference an error at run time.
            count =
                crate::maximum(count.to_tensor(DType::I64), tensor.dim(0).to_tensor(DType::I64))
                    .into();
        }
    }
    Ok(count)
}

type Condition<'a, S> = &'a dyn Fn(&S) -> Result<Tensor>;
/// Gives the next state, and values to stack over the iterations.
type Iteration<'a, S, Y> = &'a dyn Fn(S) -> Result<(S, Y)>;

const STATES: &str = "the loop's state before and after its body";

/// Runs a loop now. Gives the last state, and what each iteration gave beside it.
fn run_loop<S: Traceable, Y>(
    mut state: S,
    condition: Condition<S>,
    step: Iteration<S, Y>,
) -> Result<(S, Vec<Y>)> {
    // Keep only the structure, so that the body holds the last reference to its state.
    let (specs, model) = (specs_of(&state)?, state.refill(&mut || crate::constant(false)));
    let mut results = Vec::new();
    loop {
        let goes_on = condition(&state)?;
        if !check_predicate(&goes_on).and_then(|()| goes_on.scalar())? {
            return Ok((state, results));
        }
        check_deadline()?;
        let (next, result) = step(state)?;
        common_specs(&specs, &model, &next, STATES)?;
        state = next;
        results.push(result);
    }
}

/// Stacks each tensor over the structures in `results`.
fn stack_each<Y: Traceable>(results: &[Y]) -> Result<Y> {
    let first =
        results.first().ok_or_else(|| error!(InvalidArgument, "there is nothing to stack"))?;
    ensure!(
        results.iter().all(|other| layout(other) == layout(first)),
        InvalidArgument,
        "the results differ in structure"
    );
    let rows: Vec<_> = results.iter().map(flatten).collect();
    Ok(refill(first, (0..rows[0].len()).map(|place| stack(rows.iter().map(|row| &row[place]), 0))))
}

/// Adds a loop to the graph. Gives the last state, and the stacks of what the iterations give
/// beside it. A `trip_count` is the number of iterations, which the condition reads.
pub(super) fn trace_loop<S: Traceable, Y: Traceable>(
    state: S,
    condition: Condition<S>,
    step: Iteration<S, Y>,
    trip_count: Option<&Tensor>,
    origin: Origin,
) -> Result<(S, Y)> {
    let parameters =
        |specs: &[TensorSpec]| specs.iter().cloned().map(Parameter::Tensor).collect::<Vec<_>>();
    let mut specs = specs_of(&state)?;
    let (body, beside) = loop {
        let (body, (next, beside)) = Body::trace(parameters(&specs), |tensors| {
            step(refill(&state, tensors)).map(|results| (flatten(&results), results))
        })?;
        let looser = common_specs(&specs, &state, &next, STATES)?;
        if std::mem::replace(&mut specs, looser) == specs {
            break (body, beside);
        }
    };
    let (test, ()) = Body::trace(parameters(&specs), |tensors| {
        let goes_on = condition(&refill(&state, tensors))?;
        check_predicate(&goes_on).map(|()| (vec![goes_on], ()))
    })?;

    let flow = Flow::Loop(specs.len());
    let stacked = |spec: TensorSpec| {
        TensorSpec::of(spec.dtype, [None].into_iter().chain(spec.shape.iter()).collect())
    };
    specs.extend(specs_of(&beside)?.into_iter().map(stacked));
    let outputs = Origin::scope(Some(origin), || {
        Control::apply(flow, flatten(&state), vec![test, body], specs, trip_count)
    })?;
    Ok(refill(&(state, beside), outputs))
}
