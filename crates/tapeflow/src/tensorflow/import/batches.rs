//! Running a model on many rows a batch at a time, where that gives the same results.

use std::ops::Range;

use super::callable::Callable;
use super::rows::{Kind, Proof};
use crate::engine::graph::{Body, Parameter};
use crate::{Result, Session, Tensor, TensorSpec, concat, s};

/// The bytes of the largest tensor that a batch should make.
const WIDEST: usize = 16 << 20;
/// Fewer rows than this are not worth a proof.
const FEWEST_ROWS: usize = 8;

/// A way to cut the arguments of a body whose rows are independent.
pub(crate) struct Batches {
    arguments: Vec<Tensor>,
    have_rows: Vec<bool>,
    ranges: Vec<Range<usize>>,
    /// For each result, the axis along which its parts are joined, or `None` if every batch gives
    /// the same.
    pub(crate) axes: Vec<Option<usize>>,
    pub(crate) has_custom_gradients: bool,
}

impl Batches {
    /// `None` if one batch will do, or if the rows cannot be shown to be independent.
    ///
    /// The rows are the longest first axis among the arguments that `may_vary` in it. `trace` gives
    /// the body for specs in which their number is unknown.
    fn plan(
        arguments: &[Tensor],
        may_vary: &[bool],
        trace: impl FnOnce(Vec<TensorSpec>) -> Option<Body>,
    ) -> Option<Self> {
        let rows = |(argument, &may_vary): (&Tensor, &bool)| {
            argument.dims().ok()?.first().copied().filter(|_| may_vary && argument.has_value())
        };
        let rows: Vec<_> = arguments.iter().zip(may_vary).map(rows).collect();
        let count = rows.iter().flatten().copied().max().filter(|&count| count >= FEWEST_ROWS)?;
        let have_rows: Vec<_> = rows.iter().map(|&rows| rows == Some(count)).collect();
        let open = |(argument, &has_rows): (&Tensor, &bool)| {
            let TensorSpec { dtype, shape } = argument.spec_unchecked();
            TensorSpec::of(*dtype, if has_rows { shape.with_size(0, None) } else { shape.clone() })
        };
        let body = trace(arguments.iter().zip(&have_rows).map(open).collect())?;
        let prove = |counts: &[usize]| Proof::of(&body, arguments, &have_rows, counts);

        // Every batch gets at least two rows, since a size of 1 broadcasts and is squeezed, unlike
        // any other.
        let parts = prove(&[count, 2])?.widest.div_ceil(WIDEST).min(count / 2);
        if parts < 2 {
            return None;
        }
        let (size, larger) = (count / parts, count % parts);
        let start = |part: usize| part * size + part.min(larger);
        let proof = prove(&[count, size, size + 1])?;
        let axis = |kind: &Kind| match *kind {
            Kind::Shared => Some(None),
            Kind::Rows { axis, runs: 1 } => Some(Some(axis)),
            _ => None,
        };
        Some(Self {
            arguments: arguments.to_vec(),
            axes: proof.results.iter().map(axis).collect::<Option<_>>()?,
            have_rows,
            ranges: (0..parts).map(|part| start(part)..start(part + 1)).collect(),
            has_custom_gradients: proof.has_custom_gradients,
        })
    }

    /// The arguments of each batch.
    pub(crate) fn iter(&self) -> impl Iterator<Item = Vec<Tensor>> {
        self.ranges.iter().map(|rows| {
            let part = |(argument, &has_rows): (&Tensor, &bool)| match has_rows {
                true => argument.slice(s![rows.clone()]),
                false => argument.clone(),
            };
            self.arguments.iter().zip(&self.have_rows).map(part).collect()
        })
    }

    /// Has `compute` give the results of each batch, and joins them.
    pub(crate) fn run(
        &self,
        compute: impl Fn(Vec<Tensor>) -> Result<Vec<Tensor>>,
    ) -> Result<Vec<Tensor>> {
        let mut parts = vec![Vec::new(); self.axes.len()];
        for batch in self.iter() {
            for ((parts, axis), part) in parts.iter_mut().zip(&self.axes).zip(compute(batch)?) {
                parts.extend((axis.is_some() || parts.is_empty()).then_some(part));
            }
        }
        let join = |(mut parts, axis): (Vec<Tensor>, &Option<usize>)| {
            let whole =
                axis.map(|axis| concat(&parts, axis as isize)).unwrap_or_else(|| parts.remove(0));
            whole.check().map(|()| whole)
        };
        parts.into_iter().zip(&self.axes).map(join).collect()
    }
}

impl Callable {
    /// The batches in which the results whose numbers are in `results` can be computed.
    pub(crate) fn batches(
        &self,
        arguments: &[Tensor],
        may_vary: &[bool],
        results: Range<usize>,
    ) -> Option<Batches> {
        Batches::plan(arguments, may_vary, |specs| {
            let traced = Body::trace(specs.into_iter().map(Parameter::Tensor), |arguments| {
                Ok((
                    self.interpret(arguments)?.get(results.clone()).unwrap_or_default().to_vec(),
                    (),
                ))
            });
            Some(traced.ok()?.0).filter(|body| body.results.len() == results.len())
        })
    }
}

impl Session {
    /// As [`run`](Self::run), in bounded memory where the feeds have many rows. See
    /// [`Signature::call_in_batches`](crate::saved_model::Signature::call_in_batches).
    #[track_caller]
    pub fn run_in_batches(
        &self,
        fetches: &[Tensor],
        feeds: &[(&Tensor, &Tensor)],
    ) -> Result<Vec<Tensor>> {
        let (fed, values): (Vec<_>, Vec<_>) =
            feeds.iter().map(|&(fed, value)| (fed.clone(), value.clone())).unzip();
        let may_vary =
            |fed: &Tensor| fed.shape().is_ok_and(|shape| shape.iter().next() == Some(None));
        let body = |_| {
            fed.iter().chain(fetches).try_for_each(Tensor::check).ok()?;
            let graph = fed.first()?.as_symbol()?.trace.upgrade()?;
            Some(Body::new(&graph.contents().nodes, fed.clone(), fetches.to_vec(), |_| false))
        };
        let run = |values: Vec<Tensor>| {
            self.run(fetches.to_vec(), &fed.iter().zip(&values).collect::<Vec<_>>())
        };
        match Batches::plan(&values, &fed.iter().map(may_vary).collect::<Vec<_>>(), body) {
            Some(batches) => batches.run(run),
            None => run(values),
        }
    }
}
