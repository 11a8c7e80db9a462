//! Applying a function to each row of some tensors.

use super::plan::Plan;
use super::rewrite::Gaps;
use crate::engine::context::{check_deadline, watching_host};
use crate::engine::control::{Draft, row_count, stack_each};
use crate::engine::graph::trace::{is_tracing, isolated, within_graph_of};
use crate::engine::graph::{Body, Parameter, flatten, refill, runs_eagerly, with_effects};
use crate::engine::op::{Origin, Purity};
use crate::engine::profiler::note_unbatched;
use crate::{DType, Dim, Result, Tensor, TensorSpec, Traceable, expand_dims, gather};

/// Fewer rows than this do not repay a trace.
const FEWEST_ROWS: usize = 16;

/// The rows on which an eager `map_fn` tries its function before it trusts a trace.
const TRIED_ROWS: usize = 4;

/// Applies `function` to each row of `rows`, along the first axis, and stacks the results. The
/// function is traced once, and each of its ops is then applied to many rows at a time.
///
/// It may start tapes of its own, and may itself call `vectorized_map`. Each row draws its own random
/// numbers. The rows take turns in an op that cannot be batched, such as a branch on which they
/// differ. If the function changes a variable, they take turns in all of it, in order. The
/// [profiler](crate::profiler::Profile::unbatched) then says why.
///
/// ```
/// use tapeflow::{self as tf, GradientTape, Tensor};
///
/// // Each example's own gradient.
/// let w = tf::constant([1.0, 2.0]);
/// let gradient = |x: Tensor| {
///     let tape = GradientTape::new();
///     tape.watch(&w);
///     tape.gradient(tf::square(tf::reduce_sum(&w * x, ..)), &w)
/// };
/// let gradients = tf::vectorized_map(gradient, tf::constant([[1.0, 0.0], [1.0, 1.0]]))?;
///
/// assert_eq!(gradients.to_vec::<f64>()?, [2.0, 0.0, 6.0, 6.0]);
/// # Ok::<(), tf::Error>(())
/// ```
#[track_caller]
pub fn vectorized_map<X, Y>(function: impl Fn(X) -> Result<Y>, rows: X) -> Result<Y>
where
    X: Traceable<Values = X>,
    Y: Traceable<Values = Y>,
{
    let map = |mapping: Mapping<X, Y>| match runs_eagerly() && !is_tracing() && mapping.has_rows() {
        true => mapping.row_by_row(Vec::new()),
        false => mapping.traced(Gaps::Loop),
    };
    Mapping::run("VectorizedMap", &function, rows, map)
}

/// Applies `function` to each row of `rows`, along the first axis, and stacks the results.
///
/// Assignments, assertions and random draws happen as in a loop over the rows. A function that has
/// none, and reads no tensor's value, may be traced once and batched as by [`vectorized_map`]. So as
/// with [`function`](crate::function), it should not count on being called for each row.
#[track_caller]
pub fn map_fn<X, Y>(function: impl Fn(X) -> Result<Y>, rows: X) -> Result<Y>
where
    X: Traceable<Values = X>,
    Y: Traceable<Values = Y>,
{
    // With no row to call the function on, only tracing it can tell the shapes of its results.
    let map = |mapping: Mapping<X, Y>| match !is_tracing() && mapping.has_rows() {
        true => mapping.eagerly(),
        false => mapping.traced(Gaps::Refuse),
    };
    Mapping::run("MapFn", &function, rows, map)
}

struct Mapping<'a, X, Y> {
    function: &'a dyn Fn(X) -> Result<Y>,
    structure: X,
    rows: Vec<Tensor>,
    count: Dim,
    origin: Origin,
}

impl<'a, X: Traceable, Y: Traceable> Mapping<'a, X, Y> {
    #[track_caller]
    fn run(
        name: &'static str,
        function: &'a dyn Fn(X) -> Result<Y>,
        structure: X,
        map: fn(Self) -> Result<Y>,
    ) -> Result<Y> {
        let (origin, rows) = (Origin::caller().within(name), flatten(&structure));
        let results = within_graph_of(&rows.clone(), || {
            let count = Origin::scope(Some(origin), || row_count(&rows))?;
            let results = map(Self { function, structure, rows, count, origin })?;
            flatten(&results).iter().try_for_each(Tensor::check).map(|()| results)
        });
        results.map_err(|error| error.at(name, [], origin))
    }

    fn has_rows(&self) -> bool {
        self.count.known() > Some(0)
    }

    /// Gives the ops that `body` applies the line of the map.
    fn ours<R>(&self, body: impl FnOnce() -> R) -> R {
        Origin::scope(Some(self.origin), body)
    }

    fn row(&self, index: usize) -> Vec<Tensor> {
        self.ours(|| self.rows.iter().map(|rows| gather(rows, index, 0)).collect())
    }

    /// The function's body for one row, and the structure of its results.
    fn trace(&self) -> Result<(Body, Y)> {
        let row = |rows: &Tensor| {
            TensorSpec::of(rows.dtype(), rows.spec_unchecked().shape.iter().skip(1).collect())
        };
        Body::trace(self.rows.iter().map(row).map(Parameter::Tensor), |row| {
            (self.function)(refill(&self.structure, row))
                .map(|results| (flatten(&results), results))
        })
    }

    fn traced(self, gaps: Gaps) -> Result<Y> {
        let (body, structure) = self.trace()?;
        Ok(refill(&structure, self.ours(|| map_body(body, self.rows.clone(), &self.count, gaps))?))
    }

    /// Calls the function on the first rows. If that shows it to leave the host alone, it is traced
    /// in place of its call on the next.
    fn eagerly(self) -> Result<Y> {
        if self.count.known() < Some(FEWEST_ROWS as i64) || runs_eagerly() {
            return self.row_by_row(Vec::new());
        }
        let call = |index| (self.function)(refill(&self.structure, self.row(index)));
        let (results, meets_host) =
            watching_host(|| (0..TRIED_ROWS).map(call).collect::<Result<Vec<_>>>());
        let mut results = results?;
        if !meets_host && let Ok((body, structure)) = self.trace() {
            if let Some(all) = self.ours(|| self.batched(&body, &results)) {
                return Ok(refill(&structure, all));
            }
            results.push(refill(&structure, body.replay(self.row(TRIED_ROWS))?));
        }
        self.row_by_row(results)
    }

    /// The results of all rows at once, provided that `body` gives those of the `tried` rows again.
    /// It does not if they depend on a state of the function's own, such as a counter.
    fn batched(&self, body: &Body, tried: &[Y]) -> Option<Vec<Tensor>> {
        (body.purity() < Purity::Changes).then_some(())?;
        let is_same = |(a, b): (&Tensor, &Tensor)| {
            a.spec().ok() == b.spec().ok()
                && a.dtype() != DType::String
                && a.bytes().ok() == b.bytes().ok()
        };
        for (index, first) in tried.iter().map(flatten).enumerate() {
            let again = isolated(|| body.replay(self.row(index))).ok()?;
            (again.len() == first.len() && again.iter().zip(&first).all(is_same)).then_some(())?;
        }
        // After an error, the loop finds the row that causes it.
        Plan::new(body, &self.count, Gaps::Refuse)
            .and_then(|plan| plan.apply(self.rows.clone()))
            .ok()
    }

    /// Calls the function on each row after those that have their `results`.
    fn row_by_row(&self, mut results: Vec<Y>) -> Result<Y> {
        for index in results.len()..self.count.known().unwrap_or(0) as usize {
            check_deadline()?;
            results.push((self.function)(refill(&self.structure, self.row(index)))?);
        }
        self.ours(|| stack_each(&results))
    }
}

/// The stacked results of `body` for each of the `count` rows of `rows`.
fn map_body(body: Body, rows: Vec<Tensor>, count: &Dim, gaps: Gaps) -> Result<Vec<Tensor>> {
    match count.known() {
        Some(0) => {}
        Some(1) => {
            let row = rows.iter().map(|rows| gather(rows, 0, 0)).collect();
            let results = with_effects(|| body.replay(row))?;
            return Ok(results.into_iter().map(|result| expand_dims(result, 0)).collect());
        }
        _ => match Plan::new(&body, count, gaps) {
            Ok(plan) => return plan.apply(rows),
            Err(obstacle) if gaps == Gaps::Loop => note_unbatched(&obstacle),
            Err(_) => {}
        },
    }
    let results = body.results.len();
    Ok(Draft::over_rows(body, rows, count.clone()).apply()?.into_iter().take(results).collect())
}
