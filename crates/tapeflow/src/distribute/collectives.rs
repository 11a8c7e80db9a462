//! All-reduce and all-gather, as ops.

use super::borrowing::{self, Change};
use super::world::World;
use super::{Aggregation, Strategy};
use crate::error::{bail, ensure};
use crate::graph::trace::isolated;
use crate::op::{Backward, Gradients, Keep, Op, Several, Upstream, apply, compose};
use crate::ops::specs;
use crate::tensor::Id;
use crate::{DType, Dim, IntoTensor, Result, Tensor, TensorSpec, reduce_sum, s};

/// How [`Strategy::all_reduce`] makes one tensor of several.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// Their mean, for floats and complex numbers.
    Mean,
}

impl Strategy {
    /// The sum or the mean of each rank's `x`, which has one shape on all. A collective, and so is
    /// its gradient, which is that of the sum of all the ranks' targets.
    #[track_caller]
    pub fn all_reduce(self, x: impl IntoTensor, reduction: Reduction) -> Tensor {
        let how = match reduction {
            Reduction::Sum => Aggregation::Sum,
            Reduction::Mean => Aggregation::Mean,
        };
        compose("AllReduce", [x.into_tensor()], |[x]| {
            check_dtype(how, x.dtype())?;
            Ok(if self.size == 1 {
                x
            } else {
                let role = "an all-reduce".into();
                apply(AllReduce { how, among: Some(self), source: Source::Program, role }, x)
            })
        })
    }

    /// The rows of each rank's `x` in turn. Only their number may differ. A collective, as
    /// [`all_reduce`](Self::all_reduce) is.
    #[track_caller]
    pub fn all_gather(self, x: impl IntoTensor) -> Tensor {
        compose("AllGather", [x.into_tensor()], |[x]| {
            x.dtype().require(|dtype| dtype != DType::String)?;
            ensure!(
                x.rank()? > 0,
                Shape,
                "a scalar has no rows; give it an axis with `expand_dims`"
            );
            Ok(if self.size == 1 { x } else { apply(AllGather(self), x) })
        })
    }
}

fn check_dtype(how: Aggregation, dtype: DType) -> Result<DType> {
    dtype.require(|dtype| match how {
        Aggregation::Sum => dtype.is_numeric(),
        Aggregation::Mean => dtype.is_differentiable(),
        _ => true,
    })
}

/// Where the ranks' tensors come from, which decides whether this rank's counts.
#[derive(Debug, Clone, Copy)]
pub(super) enum Source {
    Program,
    /// The argument of a change to a variable.
    Change(Change),
    /// The value of this variable.
    Variable(Id),
}

/// One tensor for all ranks, out of each one's `x`. `role` says what that is.
pub(super) fn reduce(
    world: &World,
    how: Aggregation,
    source: Source,
    x: &Tensor,
    role: &str,
) -> Result<Tensor> {
    check_dtype(how, x.dtype())?;
    let is_out = match source {
        Source::Program => false,
        Source::Change(change) => borrowing::is_borrowed(change),
        Source::Variable(variable) => {
            borrowing::note_batch(false);
            borrowing::is_starved(variable)
        }
    };
    let ranks = world.meet(&[format!("{role} ({how:?}) of {}", x.spec()?)], [is_out.into(), 0])?;
    let (is_out, count) = match ranks.iter().filter(|[is_out, _]| *is_out == 0).count() {
        0 => (false, ranks.len()),
        count => (is_out, count),
    };
    let own = || if is_out { crate::zeros_like(x) } else { x.clone() };
    isolated(|| match how {
        Aggregation::Sum => world.sum(&own()),
        Aggregation::Mean => {
            let total = world.sum(&crate::ops::convert(&own(), x.dtype().computed_as())?)?;
            crate::ops::convert(&(total / count), x.dtype())
        }
        Aggregation::None | Aggregation::OnlyFirstReplica => world.first(x),
    })
}

pub(super) fn refuse_export<T>() -> Result<T> {
    bail!(Unsupported, "a collective cannot be exported; export a function of the model alone")
}

#[derive(Debug)]
pub(super) struct AllReduce {
    pub(super) how: Aggregation,
    /// `None` is whichever ranks there are when it runs.
    pub(super) among: Option<Strategy>,
    pub(super) source: Source,
    /// What it is for, which the ranks compare.
    pub(super) role: String,
}

impl Op for AllReduce {
    fn name(&self) -> &'static str {
        "AllReduce"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        specs(inputs).map(|[x]| x.clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        match self.among.map(World::of).transpose()?.or_else(World::current) {
            Some(world) => {
                reduce(&world, self.how, self.source, &inputs[0], &self.role).map(Several::from)
            }
            None => Ok(inputs[0].clone().into()),
        }
    }

    fn has_effects(&self) -> bool {
        true
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, _: &Backward, dy: Upstream) -> Result<Gradients> {
        Ok(Some(apply(
            Self { role: format!("the gradient of {}", self.role), ..*self },
            dy.first(),
        ))
        .into())
    }

    fn spell(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        if self.among.is_some() { refuse_export() } else { Ok(crate::identity(&inputs[0]).into()) }
    }
}

#[derive(Debug)]
struct AllGather(Strategy);

impl Op for AllGather {
    fn name(&self) -> &'static str {
        "AllGather"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        specs(inputs).map(|[x]| TensorSpec::of(x.dtype, x.shape.with_size(0, None)).into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let world = World::of(self.0)?;
        world.meet(&[format!("an all-gather of {}", outputs[0])], [0; 2])?;
        world.gather_rows(&inputs[0]).map(Several::from)
    }

    fn has_effects(&self) -> bool {
        true
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let (strategy, shape) = (self.0, op.input_shape(0));
        let counts = strategy.all_gather(crate::reshape(shape[0].clone(), [1]));
        let mut start = vec![Dim::from(0); shape.len()];
        start[0] = reduce_sum(counts.slice(s![..strategy.rank]), ..).into();
        let total = strategy.all_reduce(dy.first(), Reduction::Sum);
        Ok(Some(crate::slice(total, &start[..], shape)).into())
    }

    fn spell(&self, _: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        refuse_export()
    }
}
