//! The weighted mean of many tensors, in few messages.

use std::rc::Rc;

use super::collectives::refuse_export;
use super::world::{World, fingerprint};
use super::{Reduction, Strategy};
use crate::engine::error::ensure;
use crate::engine::graph::trace::isolated;
use crate::engine::nest::{rebuild, slots};
use crate::engine::op::{
    Backward, Gradients, Keep, Op, Primitive, Several, Upstream, apply_opaque_many, try_compose,
};
use crate::engine::ops::sparse::RowSparse;
use crate::engine::tensor::owned_specs;
use crate::{DType, IntoTensor, Nest, Result, Tensor, TensorSpec, cast, concat, reshape, s};

/// Tensors share a message until it has this many bytes, at which size latency no longer matters.
const MESSAGE: usize = 16 << 20;

impl Strategy {
    /// The mean of each of `values` over the ranks, with this rank's counted `weight` times. A
    /// collective, as [`all_reduce`](Self::all_reduce) is.
    ///
    /// If each value is a mean over a rank's rows and `weight` is their number, this is the mean
    /// over the whole batch. A rank whose weight is 0 is left out, even if its values are NaN. A
    /// value that is row-sparse on every rank stays row-sparse.
    #[track_caller]
    pub fn weighted_mean<N: Nest>(
        self,
        values: N,
        weight: impl IntoTensor,
    ) -> Result<N::Of<Tensor>> {
        try_compose("WeightedMean", [weight.into_tensor()], |[weight]| {
            let is_number = weight.dtype().is_integer() || weight.dtype().is_floating();
            ensure!(
                is_number && weight.rank()? == 0,
                InvalidArgument,
                "a weight is one real number"
            );
            let present = slots(&values)
                .into_iter()
                .enumerate()
                .filter_map(|(place, leaf)| Some((place, leaf?.read())));
            let (places, mut tensors): (Vec<_>, Vec<_>) = present.unzip();
            for tensor in &tensors {
                tensor.spec()?.dtype.require(DType::is_differentiable)?;
            }
            if self.size > 1 {
                tensors.insert(0, cast(weight, DType::F64));
                tensors =
                    apply_opaque_many(WeightedMean { strategy: self, places }, tensors)?.to_vec();
            }
            Ok(rebuild(&values, tensors))
        })
    }
}

/// Takes the weight, and then the values.
#[derive(Debug)]
struct WeightedMean {
    strategy: Strategy,
    /// Where the values stood among the options that they came from.
    places: Vec<usize>,
}

impl Op for WeightedMean {
    fn name(&self) -> &'static str {
        "WeightedMean"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        owned_specs(&inputs[1..])
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (world, weight, values) =
            (World::of(self.strategy)?, inputs[0].scalar::<f64>()?, &inputs[1..]);
        let lines = self
            .places
            .iter()
            .zip(outputs)
            .map(|(place, spec)| format!("{spec} as value {place} to average"));
        let purpose: Vec<_> = ["a weighted mean".to_owned()].into_iter().chain(lines).collect();
        let sparse: Vec<_> = values.iter().map(|value| value.as_sparse().is_some()).collect();
        let ranks = world.meet(&purpose, [weight.to_bits(), fingerprint(&sparse)])?;
        world.borrowing.note_average();

        let weights = || ranks.iter().map(|[weight, _]| f64::from_bits(*weight));
        let total: f64 = weights().sum();
        let is_valid = weights().all(|weight| weight >= 0.0) && total > 0.0 && total.is_finite();
        ensure!(
            is_valid,
            InvalidArgument,
            "the weights are {:?}; none may be negative, and one must be positive",
            weights().collect::<Vec<_>>()
        );
        let are_alike = ranks.iter().all(|[_, pattern]| *pattern == ranks[0][1]);

        let averaging = Averaging { world, share: weight / total };
        let (sparse, dense): (Vec<_>, _) =
            (0..values.len()).partition(|&index| are_alike && sparse[index]);
        let mut means = values.to_vec();
        isolated(|| {
            for message in messages(dense, outputs) {
                averaging.dense(&message, &mut means)?;
            }
            sparse.into_iter().try_for_each(|index| averaging.sparse(&mut means[index]))
        })?;
        Ok(means.into())
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }

    fn has_effects(&self) -> bool {
        true
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::input(0)
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        ensure!(
            !op.wants(0),
            NoGradient,
            "the weight has no gradient; `stop_gradient` treats it as a constant"
        );
        let sum = |x| self.strategy.all_reduce(x, Reduction::Sum);
        let share = op.input(0) / sum(op.input(0));
        let of_value = |dy: Tensor| Some(cast(&share, dy.dtype()) * sum(dy));
        Ok([None].into_iter().chain(dy.all().into_iter().map(of_value)).collect())
    }
}

impl Primitive for WeightedMean {
    fn export(&self, _: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        refuse_export()
    }
}

/// Groups the values at `indices` into messages of one dtype. It goes by their specs alone, which
/// all ranks share.
fn messages(mut indices: Vec<usize>, specs: &[TensorSpec]) -> Vec<Vec<usize>> {
    indices.sort_by_key(|&index| specs[index].dtype as u8);
    let (mut messages, mut filled) = (Vec::<Vec<usize>>::new(), 0);
    for index in indices {
        let TensorSpec { dtype, shape } = &specs[index];
        let bytes = shape.len().unwrap_or(0) * dtype.width();
        filled += bytes;
        match messages.last_mut().filter(|last| filled <= MESSAGE && specs[last[0]].dtype == *dtype)
        {
            Some(last) => last.push(index),
            None => {
                messages.push(vec![index]);
                filled = bytes;
            }
        }
    }
    messages
}

struct Averaging {
    world: Rc<World>,
    /// This rank's part of the whole weight.
    share: f64,
}

impl Averaging {
    /// Replaces the `values` at `indices` with their means, which are views of one message.
    fn dense(&self, indices: &[usize], values: &mut [Tensor]) -> Result<()> {
        let packed = concat(indices.iter().map(|&index| reshape(&values[index], [-1])), 0);
        let own = if self.share > 0.0 { packed * self.share } else { crate::zeros_like(packed) };
        let (total, mut start) = (self.world.sum(&own)?, 0);
        for &index in indices {
            let spec = values[index].spec()?.clone();
            values[index] = total.view(start, &spec)?;
            start += spec.shape.len().unwrap_or(0);
        }
        Ok(())
    }

    /// Replaces a row-sparse `value` with the rows of every rank, each scaled by that rank's share.
    fn sparse(&self, value: &mut Tensor) -> Result<()> {
        let (spec, Some(rows)) = (value.spec()?.clone(), value.as_sparse()) else { return Ok(()) };
        let (indices, sums) = rows.summed(&spec)?;
        let count = if self.share > 0.0 { indices.len() } else { 0 };
        let indices = self.world.gather_rows(&crate::constant(&indices[..count]))?;
        let rows = self.world.gather_rows(&(sums.slice(s![..count]) * self.share))?;
        *value = Tensor::sparse(spec.clone(), RowSparse::new(&indices, &rows, &spec)?);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_values_of_one_dtype_share_a_message() {
        let [small, large] = [10, MESSAGE / 4].map(|len| TensorSpec::new(DType::F32, [len]));
        let double = TensorSpec::new(DType::F64, [3]);
        let specs = [&small, &double, &small, &large, &small, &double, &small].map(Clone::clone);
        assert_eq!(
            messages((0..7).collect(), &specs),
            [vec![0, 2], vec![3], vec![4, 6], vec![1, 5]]
        );
    }
}
