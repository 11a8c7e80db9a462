//! All-reduce and all-gather, as ops.

use super::strategy::Strategy;
use super::world::World;
use crate::engine::error::{bail, ensure};
use crate::engine::graph::trace::isolated;
use crate::engine::op::{
    Backward, Gradients, Keep, Op, Primitive, Several, Upstream, apply_opaque, compose,
};
use crate::engine::ops::{convert, specs};
use crate::engine::tensor::Id;
use crate::engine::variable::Change;
use crate::{Aggregation, DType, Dim, IntoTensor, Result, Tensor, TensorSpec, reduce_sum, s};

/// How [`Strategy::all_reduce`] combines the ranks' tensors.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their sum.
    Sum,
    /// Their mean, for floats and complex numbers.
    Mean,
}

impl Strategy {
    /// The sum or the mean of each rank's `x`, which has the same shape on all ranks. This is a
    /// collective, and so is its gradient, which differentiates the sum of all the ranks' targets.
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
                apply_opaque(
                    AllReduce { how, among: self, contribution: Contribution::Program, role },
                    x,
                )
            })
        })
    }

    /// Concatenates each rank's `x` along the first axis, in the order of the ranks. Only the size
    /// of that axis may differ. This is a collective, as [`all_reduce`](Self::all_reduce) is.
    #[track_caller]
    pub fn all_gather(self, x: impl IntoTensor) -> Tensor {
        compose("AllGather", [x.into_tensor()], |[x]| {
            x.dtype().require(|dtype| dtype != DType::String)?;
            ensure!(
                x.rank()? > 0,
                Shape,
                "a scalar has no rows; give it an axis with `expand_dims`"
            );
            Ok(if self.size == 1 { x } else { apply_opaque(AllGather(self), x) })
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

/// Where the ranks' tensors come from, which decides whether this rank's tensor counts.
#[derive(Debug, Clone, Copy)]
pub(super) enum Contribution {
    Program,
    /// The argument of a change to a variable.
    Change(Change),
    /// The value of this variable.
    Variable(Id),
}

/// Combines each rank's `x` into one tensor for all ranks. `role` describes `x`, for the ranks to
/// compare and for errors.
pub(super) fn reduce(
    world: &World,
    how: Aggregation,
    contribution: Contribution,
    x: &Tensor,
    role: &str,
) -> Result<Tensor> {
    check_dtype(how, x.dtype())?;
    let is_out = match contribution {
        Contribution::Program => false,
        Contribution::Change(change) => world.borrowing.is_borrowed(change),
        Contribution::Variable(variable) => {
            world.borrowing.note_batch(false);
            world.borrowing.is_starved(variable)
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
            let total = world.sum(&convert(&own(), x.dtype().computed_as())?)?;
            convert(&(total / count), x.dtype())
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
    pub(super) among: Strategy,
    pub(super) contribution: Contribution,
    /// What the reduction is for. The ranks compare it, to check that they are in step.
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
        let world = World::of(self.among)?;
        reduce(&world, self.how, self.contribution, &inputs[0], &self.role).map(Several::from)
    }

    fn has_effects(&self) -> bool {
        true
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, _: &Backward, dy: Upstream) -> Result<Gradients> {
        Ok(Some(apply_opaque(
            Self { role: format!("the gradient of {}", self.role), ..*self },
            dy.first(),
        ))
        .into())
    }
}

impl Primitive for AllReduce {
    fn export(&self, _: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        refuse_export()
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
}

impl Primitive for AllGather {
    fn export(&self, _: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        refuse_export()
    }
}
