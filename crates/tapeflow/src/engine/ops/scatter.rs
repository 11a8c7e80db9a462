//! Writing slices by index.

use tapeflow_kernels::index;

use super::broadcast::stretch;
use super::cast::{cast_if_needed, widen};
use super::create::iota;
use super::dims::{Sizes, apply_shaped, product};
use super::elementwise::{Row, arithmetic, conjugate};
use super::gather::{Along, Gather, as_rows};
use super::recurrence::product_of_others_alike;
use super::sparse::RowSparse;
use super::specs;
use crate::engine::error::ensure;
use crate::engine::graph::Raw;
use crate::engine::op::{
    Backward, Batch, Gradients, Keep, Op, Primitive, Several, Upstream, apply_built_in, compose,
    evaluate_one,
};
use crate::engine::tensor::like;
use crate::{DType, Dim, DynamicShape, IntoDynamicShape, IntoTensor, Result, Tensor, TensorSpec};
use crate::{equal, gather, reshape, select, zeros};

/// Zeros of `shape`, with `updates` added at the coordinates `indices`; the reverse of
/// [`gather_nd`](crate::gather_nd).
#[track_caller]
pub fn scatter_nd(
    indices: impl IntoTensor,
    updates: impl IntoTensor,
    shape: impl IntoDynamicShape,
) -> Tensor {
    let shape = shape.into();
    compose("ScatterNd", [updates.into_tensor(), indices.into_tensor()], |[updates, indices]| {
        let (rows, flat_shape) = as_rows(indices, &shape)?;
        Ok(reshape(scatter_into_zeros(Along::ROWS, updates, rows, flat_shape), shape))
    })
}

macro_rules! tensor_scatters {
    ($($(#[$doc:meta])* $function:ident: $merge:ident;)*) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $function(
            x: impl IntoTensor,
            indices: impl IntoTensor,
            updates: impl IntoTensor,
        ) -> Tensor {
            let x = x.into_tensor();
            let updates = like(updates, x.dtype());
            scatter_at(Merge::$merge, [x, indices.into_tensor(), updates])
        }
    )*};
}
tensor_scatters! {
    /// `x`, with `updates` in place of the slices at the coordinates `indices`. Of several updates
    /// to one place the last wins, and alone gets a gradient.
    tensor_scatter_nd_update: Replace;
    /// `x`, with `updates` added at the coordinates `indices`.
    tensor_scatter_nd_add: Add;
    /// `x`, with `updates` subtracted at the coordinates `indices`.
    tensor_scatter_nd_sub: Subtract;
    /// `x`, raised to `updates` at the coordinates `indices`. Ties share the gradient equally.
    tensor_scatter_nd_max: Max;
    /// `x`, lowered to `updates` at the coordinates `indices`. Ties share the gradient equally.
    tensor_scatter_nd_min: Min;
}

#[track_caller]
fn scatter_at(merge: Merge, inputs: [Tensor; 3]) -> Tensor {
    compose("TensorScatter", inputs, |[x, indices, updates]| {
        let shape = x.dynamic_shape();
        let (rows, flat_shape) = as_rows(indices, &shape)?;
        Ok(reshape(apply_built_in(Scatter(merge), [reshape(x, flat_shape), rows, updates]), shape))
    })
}

/// Zeros of `shape` with `values` added where `indices` say: the gradient of a gather.
pub(crate) fn scatter_into_zeros(
    along: Along,
    values: Tensor,
    indices: Tensor,
    shape: DynamicShape,
) -> Tensor {
    apply_shaped(|shape| ScatterIntoZeros { along, shape }, [values, indices], shape)
}

/// How an update is combined with the slice that it goes to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Merge {
    Replace,
    Add,
    Subtract,
    Multiply,
    Min,
    Max,
}

impl Merge {
    pub(crate) fn row(self) -> Option<&'static Row> {
        match self {
            Self::Replace => None,
            Self::Add => Some(&arithmetic::Add),
            Self::Subtract => Some(&arithmetic::Sub),
            Self::Multiply => Some(&arithmetic::Mul),
            Self::Min => Some(&arithmetic::Minimum),
            Self::Max => Some(&arithmetic::Maximum),
        }
    }

    /// Merges `updates` into `out`, which is unchanged if an index is bad.
    pub(crate) fn run(
        self,
        along: Along,
        indices: &Tensor,
        updates: &Tensor,
        out: &mut Tensor,
    ) -> Result<()> {
        let kernel =
            self.row().map(|row| row.kernel(out.dtype())).transpose()?.map(|(kernel, _)| kernel);
        let is_sum = matches!(self, Self::Add | Self::Subtract) && out.dtype() == DType::F32;
        along.look_up(&out.spec()?.clone(), indices, |lookup| {
            if is_sum && lookup.is_crowded() {
                let sign = if self == Self::Add { 1.0 } else { -1.0 };
                index::add_in_f64(updates.values()?, lookup, sign, out.values_mut()?);
            } else {
                index::scatter(updates.bytes()?, lookup, kernel, out.bytes_mut()?);
            }
            Ok(())
        })
    }
}

/// Takes an array, indices of its rows, and an update for each or one scalar for all.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Scatter(pub(crate) Merge);

impl Scatter {
    /// Whether each of `indices` is the last occurrence of its value, shaped to broadcast over the
    /// rows.
    fn is_last(indices: &Tensor, array_shape: &[Dim]) -> Tensor {
        let shape = indices.dynamic_shape();
        let order = reshape(iota(&product(&*shape)), shape.clone());
        let nobody = zeros(&array_shape[..1], DType::I64);
        let winners =
            apply_built_in(Self(Merge::Replace), [nobody, indices.clone(), order.clone()]);
        let spread = shape.iter().cloned().chain(array_shape[1..].iter().map(|_| 1.into()));
        reshape(equal(gather(winners, indices, 0), order), spread.collect::<DynamicShape>())
    }
}

impl Op for Scatter {
    fn name(&self) -> &'static str {
        "Scatter"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [x, indices, updates] = specs(inputs)?;
        self.0.row().map(|row| row.kernel(x.dtype)).transpose()?;
        let expected =
            TensorSpec::of(x.dtype.same_as(updates.dtype)?, Along::ROWS.picked(&x.shape, indices)?);
        if updates.shape.rank() > 0 {
            expected.check_fit(updates, "the updates")?;
        }
        Ok(x.clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (x, rest) = inputs.split_at_mut(1);
        let (x, indices) = (&mut x[0], &rest[0]);
        let spec = TensorSpec::of(x.dtype(), Along::ROWS.picked(x.shape()?, indices.spec()?)?);
        spec.shape.check_limits()?;
        self.0.run(Along::ROWS, indices, &stretch(&rest[1], &spec)?, x)?;
        Ok(x.clone().into())
    }

    fn computes_halves_in_f32(&self) -> bool {
        self.0 != Merge::Replace
    }

    fn keeps(&self, _: usize) -> Keep {
        match self.0 {
            Merge::Replace | Merge::Add | Merge::Subtract => Keep::input(1),
            Merge::Multiply | Merge::Min | Merge::Max => Keep::EVERYTHING,
        }
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let (indices, dy) = (op.input(1), dy.first());
        let picked = op.wants(2).then(|| gather(&dy, &indices, 0));
        let (of_x, of_updates) = match self.0 {
            Merge::Add => (dy, picked),
            Merge::Subtract => (dy, picked.map(|picked| -picked)),
            Merge::Replace => {
                let picked = picked.map(|picked| match indices.rank() {
                    Ok(0) => picked,
                    _ => select(Self::is_last(&indices, &op.input_shape(0)), picked, 0),
                });
                let zero = like(0, dy.dtype());
                (apply_built_in(Self(Merge::Replace), [dy, indices, zero]), picked)
            }
            Merge::Min | Merge::Max => {
                let (y, dtype) = (op.output(0), dy.dtype().computed_as());
                let x_wins = crate::cast(equal(op.input(0), &y), dtype);
                let update_wins = crate::cast(equal(op.input(2), gather(y, &indices, 0)), dtype);
                // Where the result is NaN, nothing has won.
                let winners = [x_wins.clone(), indices.clone(), update_wins.clone()];
                let rounded = |gradient| cast_if_needed(gradient, dy.dtype());
                let count = apply_built_in(Self(Merge::Add), winners);
                let share = crate::math::divide_no_nan(widen(dy.clone()), count);
                (rounded(&share * x_wins), Some(rounded(gather(share, indices, 0) * update_wins)))
            }
            Merge::Multiply => {
                let (x, updates) = (conjugate(op.input(0)), conjugate(op.input(2)));
                let picked = gather(&dy * x, &indices, 0);
                let others = product_of_others_alike(
                    crate::broadcast_to(&updates, picked.dynamic_shape()),
                    &indices,
                )?;
                (
                    apply_built_in(Self(Merge::Multiply), [dy, indices, updates]),
                    Some(picked * others),
                )
            }
        };
        Ok([Some(of_x), None, of_updates.map(|gradient| op.unbroadcast(2, gradient))].into())
    }
}

impl Primitive for Scatter {
    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        let (x, indices) = (op.stacked(0), crate::cast(op.stacked(1), DType::I64));
        let (shape, places) = (x.dynamic_shape(), indices.dynamic_shape());
        let examples = reshape(iota(&shape[0]), op.extent.shape_for(&vec![1.into(); op.rank(1)]));
        let coordinates =
            crate::stack([crate::broadcast_to(examples, places.clone()), indices], -1);
        let picked = [&places[..], &shape[2..]].concat();
        let updates = crate::broadcast_to(op.aligned(2, picked.len() - 1), picked);
        Ok(scatter_at(self.0, [x, coordinates, updates]).into())
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (x, indices) = (&inputs[0], crate::cast(&inputs[1], DType::I64));
        let (shape, places) = (x.dynamic_shape(), indices.dynamic_shape());
        let of_rows =
            |first: &[Dim]| first.iter().chain(&shape[1..]).cloned().collect::<DynamicShape>();
        let count = [product(&*places)];
        let updates = reshape(crate::broadcast_to(&inputs[2], of_rows(&places)), of_rows(&count));
        let op = match self.0 {
            Merge::Replace => "TensorScatterUpdate",
            Merge::Add => "TensorScatterAdd",
            Merge::Subtract => "TensorScatterSub",
            Merge::Min => "TensorScatterMin",
            Merge::Max => "TensorScatterMax",
            Merge::Multiply => {
                let operands = [updates, reshape(indices, count), shape[0].to_tensor(DType::I32)];
                let factors = Raw::of("UnsortedSegmentProd", operands).attr("Tindices", DType::I64);
                return Ok((x * factors.gives_one(outputs[0].clone())).into());
            }
        };
        let indices = crate::expand_dims(reshape(indices, count), 1);
        Raw::of(op, [x.clone(), indices, updates]).attr("Tindices", DType::I64).gives(outputs)
    }
}

/// Takes values and their indices. Along rows, the result is row-sparse.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct ScatterIntoZeros {
    pub(crate) along: Along,
    shape: Sizes,
}

impl Op for ScatterIntoZeros {
    fn name(&self) -> &'static str {
        "ScatterIntoZeros"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let ([values, indices], shape) = (specs(inputs)?, self.shape.shape(inputs)?);
        let dtype = values.dtype.require(DType::is_numeric)?;
        let expected = self.along.picked(&shape, indices)?;
        ensure!(
            expected.is_compatible_with(&values.shape),
            Shape,
            "the updates should have shape {expected}"
        );
        Ok(TensorSpec::of(dtype, shape).into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (values, indices, spec) = (&inputs[0], &inputs[1], &outputs[0]);
        if self.along == Along::ROWS {
            return Ok(Tensor::sparse(spec.clone(), RowSparse::new(indices, values, spec)?).into());
        }
        let mut out = Tensor::zeroed(spec)?;
        Merge::Add.run(self.along, indices, values, &mut out)?;
        Ok(out.into())
    }

    fn computes_halves_in_f32(&self) -> bool {
        self.along != Along::ROWS
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::input(1)
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        Ok(Some(apply_built_in(Gather(self.along), [dy.first(), op.input(1)])).into())
    }
}

impl Primitive for ScatterIntoZeros {
    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        let ((along, indices), shape) =
            (self.along.batched(op), self.shape.argument(&op.shared(2)?));
        Ok(scatter_into_zeros(along, op.stacked(0), indices, op.extent.shape_for(&shape)).into())
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (shape, mut indices) =
            (self.shape.argument(inputs), crate::cast(&inputs[1], DType::I64));
        let mut rows = shape.clone();
        if self.along != Along::ROWS {
            rows = [product(&*shape)].into();
            indices = apply_built_in(
                Gather(self.along),
                [reshape(iota(&rows[0]), shape.clone()), indices],
            );
        }
        let count = product(&*indices.dynamic_shape());
        let updates: DynamicShape = [&count].into_iter().chain(&rows[1..]).cloned().collect();
        let operands = [
            reshape(indices, [count, 1.into()]),
            reshape(&inputs[0], updates),
            rows.to_vector(DType::I64),
        ];
        let raw = Raw::new("ScatterNd", operands)
            .attr("T", inputs[0].dtype())
            .attr("Tindices", DType::I64);
        Ok(reshape(raw.gives_one(TensorSpec::new(inputs[0].dtype(), vec![-1; rows.len()])), shape)
            .into())
    }
}

/// Zeros of `spec`, with each row of `values` added to the row that `indices` has for it.
pub(crate) fn sum_rows(spec: &TensorSpec, indices: &[usize], values: Tensor) -> Result<Tensor> {
    evaluate_one(
        &Scatter(Merge::Add),
        &mut [Tensor::zeroed(spec)?, crate::constant(indices), values],
    )
}
