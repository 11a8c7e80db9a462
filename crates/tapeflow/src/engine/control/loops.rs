//! Repeating a computation.

use super::branch::check_predicate;
use super::draft::Draft;
use super::op::{Flow, Gives, Takes};
use super::{common_specs, specs_of};
use crate::engine::context::check_deadline;
use crate::engine::error::{ensure, error};
use crate::engine::graph::trace::is_tracing;
use crate::engine::graph::{Body, Parameter, flatten, layout, refill};
use crate::engine::op::Origin;
use crate::engine::tensor::sizes_agree;
use crate::{DType, Dim, Result, Tensor, TensorSpec, Traceable, gather, stack};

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
    let result = match is_tracing() {
        true => {
            let step = |state, ()| Ok((body(state)?, ()));
            trace_loop(state, (), &step, Until::Fails(&condition), origin).map(|(state, ())| state)
        }
        false => run_while(state, &condition, &body),
    };
    result.map_err(|error| error.at("WhileLoop", [], origin))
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
    let stacked = Origin::scope(Some(origin), || row_count(&flatten(&rows))).and_then(|count| {
        match count.known().filter(|_| !is_tracing()) {
            Some(count @ 1..) => run_over_rows(initial, &rows, count, &step, origin),
            // With no row to call `function` on, only tracing it can tell the shapes of its results.
            _ => Ok(trace_loop(initial, rows, &step, Until::Counted(count), origin)?.1),
        }
    });
    let checked = stacked.and_then(|stacked| specs_of(&stacked).map(|_| stacked));
    checked.map_err(|error| error.at("Scan", [], origin))
}

/// The number of rows that all of `tensors` have.
pub(crate) fn row_count(tensors: &[Tensor]) -> Result<Dim> {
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

/// Takes the state and a row. Gives the next state, and values to stack over the iterations.
type Step<'a, S, X, Y> = &'a dyn Fn(S, X) -> Result<(S, Y)>;

/// How long a loop runs.
pub(super) enum Until<'a, S> {
    Fails(Condition<'a, S>),
    Counted(Dim),
}

const STATES: &str = "the loop's state before and after its body";

/// Returns a check that a state is like `first`. It keeps only the structure, so that the body holds
/// the last reference to its state.
fn state_check<S: Traceable>(first: &S) -> Result<impl Fn(&S) -> Result<()> + use<S>> {
    let (specs, model) = (specs_of(first)?, first.refill(&mut || crate::constant(false)));
    Ok(move |next: &S| common_specs(&specs, &model, next, STATES).map(drop))
}

fn run_while<S: Traceable>(
    mut state: S,
    condition: Condition<S>,
    body: &dyn Fn(S) -> Result<S>,
) -> Result<S> {
    let check = state_check(&state)?;
    loop {
        let goes_on = condition(&state)?;
        if !check_predicate(&goes_on).and_then(|()| goes_on.scalar())? {
            return Ok(state);
        }
        check_deadline()?;
        state = body(state)?;
        check(&state)?;
    }
}

fn run_over_rows<S: Traceable, X: Traceable, Y: Traceable>(
    mut state: S,
    rows: &X,
    count: i64,
    step: Step<S, X, Y>,
    origin: Origin,
) -> Result<Y> {
    let (check, tensors, mut results) = (state_check(&state)?, flatten(rows), Vec::new());
    for index in 0..count {
        check_deadline()?;
        let row = tensors.iter().map(|x| Origin::scope(Some(origin), || gather(x, index, 0)));
        let (next, result) = step(state, refill(rows, row))?;
        check(&next)?;
        state = next;
        results.push(result);
    }
    Origin::scope(Some(origin), || stack_each(&results))
}

/// Stacks each tensor over the structures in `results`.
pub(crate) fn stack_each<Y: Traceable>(results: &[Y]) -> Result<Y> {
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

/// Applies a traced loop. Gives the last state, and the stacks of what the steps give beside it.
pub(super) fn trace_loop<S: Traceable, X: Traceable, Y: Traceable>(
    state: S,
    rows: X,
    step: Step<S, X, Y>,
    until: Until<S>,
    origin: Origin,
) -> Result<(S, Y)> {
    let (starts, stacks) = (flatten(&state), flatten(&rows));
    let row = |stack: &Tensor| {
        TensorSpec::of(stack.dtype(), stack.spec_unchecked().shape.iter().skip(1).collect())
    };
    let parameters = |state: &[TensorSpec]| {
        state
            .iter()
            .cloned()
            .chain(stacks.iter().map(row))
            .map(Parameter::Tensor)
            .collect::<Vec<_>>()
    };
    let mut specs = specs_of(&state)?;
    let (body, beside) = loop {
        let (body, (next, beside)) = Body::trace(parameters(&specs), |mut tensors| {
            let row = refill(&rows, tensors.split_off(starts.len()));
            step(refill(&state, tensors), row).map(|results| (flatten(&results), results))
        })?;
        let looser = common_specs(&specs, &state, &next, STATES)?;
        if std::mem::replace(&mut specs, looser) == specs {
            break (body, beside);
        }
    };

    let mut gives = vec![Gives::Value; starts.len()];
    gives.resize(body.results.len(), Gives::Stack);
    let (bodies, count) = match until {
        Until::Counted(count) => (vec![body], Some(count)),
        Until::Fails(condition) => {
            let (test, ()) = Body::trace(parameters(&specs), |tensors| {
                let goes_on = condition(&refill(&state, tensors))?;
                check_predicate(&goes_on).map(|()| (vec![goes_on], ()))
            })?;
            (vec![body, test], None)
        }
    };
    let starts = starts.into_iter().map(|start| (Takes::State, start));
    let arguments = starts.chain(stacks.into_iter().map(|stack| (Takes::Row, stack))).collect();
    let outputs = Origin::scope(Some(origin), || {
        let selector = count.map(|count| count.to_tensor(DType::I64));
        Draft { flow: Flow::Loop { is_reversed: false }, bodies, arguments, gives, selector }
            .apply()
    })?;
    Ok(refill(&(state, beside), outputs))
}
