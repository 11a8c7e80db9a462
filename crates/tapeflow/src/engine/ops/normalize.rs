//! Normalisation.

use tapeflow_kernels::{Real, rows};

use super::cast::{cast_if_needed, compose_in_full_precision};
use super::dims::product;
use super::require::{require_at_least, require_broadcast, require_shape};
use super::softmax::{row_len, rows_of_floats};
use super::specs;
use super::statistics::Moments;
use crate::engine::error::ensure;
use crate::engine::op::{
    Backward, Batch, Cut, FloatBits, Gradients, Keep, Op, Primitive, Several, Upstream,
    apply_built_in_many, apply_static, compose, try_compose,
};
use crate::engine::tensor::{alike, dispatch, like, resolve_axis};
use crate::{DType, Dim, ErrorKind, IntoTensor, Result, Tensor, TensorSpec};
use crate::{add_n, keep_dims, math, reduce_mean, reduce_sum, reshape, square};

/// Brings each row of `x`, along its last axis, to mean 0 and variance 1, and then multiplies it by
/// `scale` and adds `offset`. `epsilon` is added to the variance, which is the biased one.
#[track_caller]
pub fn layer_norm(
    x: impl IntoTensor,
    scale: impl IntoTensor,
    offset: impl IntoTensor,
    epsilon: f64,
) -> Tensor {
    let x = x.into_tensor();
    let (scale, offset) = (like(scale, x.dtype()), like(offset, x.dtype()));
    compose_in_full_precision("LayerNorm", [x, scale, offset], |[x, scale, offset]| {
        check_epsilon(epsilon)?;
        let shape = x.dynamic_shape();
        let scale = require_broadcast(scale, &shape, "the scale")?;
        let offset = require_broadcast(offset, &shape, "the offset")?;
        let standardized =
            apply_built_in_many(Standardize { epsilon: FloatBits::new(epsilon) }, x)?[0].clone();
        Ok(standardized * scale + offset)
    })
}

/// `(x - mean) / sqrt(variance + epsilon) * scale + offset`, with the four broadcast over `x`.
#[track_caller]
pub fn batch_normalization(
    x: impl IntoTensor,
    mean: impl IntoTensor,
    variance: impl IntoTensor,
    offset: impl IntoTensor,
    scale: impl IntoTensor,
    epsilon: f64,
) -> Tensor {
    let x = x.into_tensor();
    let dtype = x.dtype();
    let inputs =
        [x, like(mean, dtype), like(variance, dtype), like(offset, dtype), like(scale, dtype)];
    compose_in_full_precision("BatchNormalization", inputs, |[x, mean, variance, offset, scale]| {
        check_epsilon(epsilon)?;
        let shape = x.dynamic_shape();
        let mean = require_broadcast(mean, &shape, "the mean")?;
        let variance = require_broadcast(variance, &shape, "the variance")?;
        let offset = require_broadcast(offset, &shape, "the offset")?;
        let scale = require_broadcast(scale, &shape, "the scale")?;
        Ok((x - mean) * (math::rsqrt(variance + epsilon) * scale) + offset)
    })
}

pub(crate) fn check_epsilon(epsilon: f64) -> Result<()> {
    ensure!(
        (0.0..f64::INFINITY).contains(&epsilon),
        InvalidArgument,
        "epsilon cannot be {epsilon}"
    );
    Ok(())
}

/// Gives the standardised rows, and the factor that scaled each. For half-precision rows the factor
/// is `f32`, since it can overflow their dtype.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Standardize {
    pub(crate) epsilon: FloatBits,
}

fn factor_spec(rows: &TensorSpec) -> TensorSpec {
    TensorSpec::of(rows.dtype.computed_as(), rows.shape.with_size(rows.shape.rank() - 1, Some(1)))
}

impl Op for Standardize {
    fn name(&self) -> &'static str {
        "Standardize"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [x] = specs(inputs)?;
        Ok([rows_of_floats(x)?, factor_spec(x)].into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (x, mut y, mut factors) =
            (&inputs[0], Tensor::uninit(&outputs[0])?, Tensor::zeroed(&outputs[1])?);
        dispatch!(real, x.dtype(), T => {
            let (len, epsilon) = (row_len(x)?, T::of(self.epsilon.get()));
            rows::standardize(x.values()?, len, epsilon, y.values_mut()?, factors.values_mut()?);
        });
        Ok([y, factors].into())
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::output(0) | Keep::output(1)
    }

    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let (y, factor, mut dy) = (op.output(0), op.output(1), dy.connected());
        let through_factor = dy[1].take().map(|dy| {
            let slope = -dy * square(&factor) / y.dim(-1).to_tensor(factor.dtype());
            &y * cast_if_needed(slope, y.dtype())
        });
        let through_rows =
            dy[0].take().map(|dy| apply_static(&StandardizeGrad, &mut [dy, y, factor]));
        Ok(Some(add_n(through_rows.into_iter().chain(through_factor))).into())
    }
}

impl Primitive for Standardize {
    fn cuts(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        Cut::outer(inputs, outputs, 1)
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        op.leading(1)
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let x = cast_if_needed(inputs[0].clone(), outputs[1].dtype);
        let centred = &x - reduce_mean(&x, keep_dims(-1));
        let factor = math::rsqrt(reduce_mean(square(&centred), keep_dims(-1)) + self.epsilon.get());
        Ok([cast_if_needed(centred * &factor, outputs[0].dtype), factor].into())
    }
}

/// Takes `dy`, `y` and `factor`, and gives `(dy - mean(dy) - y * mean(dy * y)) * factor`.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct StandardizeGrad;

impl Op for StandardizeGrad {
    fn name(&self) -> &'static str {
        "StandardizeGrad"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [dy, y, factor] = specs(inputs)?;
        rows_of_floats(y)?.check_fit(dy, "the gradient")?;
        factor_spec(y).check_fit(factor, "the factor")?;
        Ok(y.clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (y, factors) = (inputs[1].clone(), inputs[2].clone());
        if !y.bytes()?.is_empty() {
            dispatch!(real, y.dtype(), T => {
                let dy = inputs[0].values_mut()?;
                rows::standardize_gradient::<T>(y.values()?, factors.values()?, row_len(&y)?, dy);
            });
        }
        Ok(inputs[0].clone().into())
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }

    fn gradient(&self, op: &Backward, g: Upstream) -> Result<Gradients> {
        let (dy, y, factor, g) = (op.input(0), op.input(1), op.input(2), g.first());
        let mean = |x: &Tensor| reduce_mean(x, keep_dims(-1));
        let dy_along_y = mean(&(&dy * &y));
        let of_y = op.wants(1).then(|| {
            (&g * &dy_along_y + &dy * mean(&(&g * &y))) * cast_if_needed(-&factor, y.dtype())
        });
        let of_factor = op.wants(2).then(|| {
            let unscaled = &dy - mean(&dy) - &y * &dy_along_y;
            cast_if_needed(reduce_sum(unscaled * &g, keep_dims(-1)), factor.dtype())
        });
        Ok([
            op.wants(0).then(|| apply_static(&StandardizeGrad, &mut [g, y, factor])),
            of_y,
            of_factor,
        ]
        .into())
    }
}

impl Primitive for StandardizeGrad {
    fn cuts(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Vec<Cut>> {
        Cut::outer(inputs, outputs, 1)
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        op.leading(3)
    }

    fn export(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (dy, y, factor) = (&inputs[0], &inputs[1], &inputs[2]);
        let unscaled = dy - reduce_mean(dy, keep_dims(-1)) - y * reduce_mean(dy * y, keep_dims(-1));
        Ok((unscaled * cast_if_needed(factor.clone(), y.dtype())).into())
    }
}

/// `x + bias`, where `bias` is a vector as long as the last axis of `x`.
#[track_caller]
pub fn bias_add(x: impl IntoTensor, bias: impl IntoTensor) -> Tensor {
    compose("BiasAdd", alike(x, bias), |[x, bias]| Ok(per_channel(&bias, &x, -1)? + x))
}

/// `vector`, which has an element for each index along `axis` of `x`, reshaped to broadcast to `x`.
pub(crate) fn per_channel(vector: &Tensor, x: &Tensor, axis: isize) -> Result<Tensor> {
    let axis = resolve_axis(axis, x.rank()?)?;
    let channels = [x.dim(axis as isize)];
    let vector = require_shape(vector.clone(), &channels, "a vector over the channels")?;
    Ok((axis + 1..x.rank()?).fold(vector, |vector, _| crate::expand_dims(vector, -1)))
}

/// The choices of [`fused_batch_norm`].
#[derive(Debug, Clone, Copy)]
pub struct BatchNormOptions {
    epsilon: f64,
    is_training: bool,
    average_factor: f64,
    axis: isize,
}

impl Default for BatchNormOptions {
    fn default() -> Self {
        Self { epsilon: 1e-3, is_training: true, average_factor: 1.0, axis: -1 }
    }
}

impl BatchNormOptions {
    /// Added to the variance. By default, 0.001.
    pub fn epsilon(self, epsilon: f64) -> Self {
        Self { epsilon, ..self }
    }

    /// Whether to normalise by the batch's own statistics, which is the default, or by the given
    /// ones.
    pub fn is_training(self, is_training: bool) -> Self {
        Self { is_training, ..self }
    }

    /// In training, the fraction by which the given statistics move towards the batch's. By default
    /// it is 1, and the given statistics are ignored.
    pub fn exponential_avg_factor(self, average_factor: f64) -> Self {
        Self { average_factor, ..self }
    }

    /// The axis of the channels. By default, the last.
    pub fn axis(self, axis: isize) -> Self {
        Self { axis, ..self }
    }
}

/// Normalises each channel of `x`, and gives the result, the mean and the variance.
///
/// In training, `x` is normalised by its biased variance, but the unbiased one is returned. The
/// four vectors are `f32` for half-precision `x`.
#[track_caller]
pub fn fused_batch_norm(
    x: impl IntoTensor,
    scale: impl IntoTensor,
    offset: impl IntoTensor,
    mean: impl IntoTensor,
    variance: impl IntoTensor,
    options: BatchNormOptions,
) -> [Tensor; 3] {
    let x = compose("FusedBatchNorm", [x.into_tensor()], |[x]| {
        let share = options.average_factor;
        ensure!(
            (0.0..=1.0).contains(&share),
            InvalidArgument,
            "the average factor {share} is not between 0 and 1"
        );
        if !options.is_training {
            return Ok(x);
        }
        let count = count_per_channel(&x, options.axis)?;
        require_statistics(x, &count)
    });
    raw_fused_batch_norm(x, scale, offset, mean, variance, options)
}

/// How many elements `x` has at each place along the `axis` of its channels.
pub(crate) fn count_per_channel(x: &Tensor, axis: isize) -> Result<Dim> {
    let mut shape = x.dynamic_shape();
    shape[resolve_axis(axis, x.rank()?)?] = 1.into();
    Ok(product(&*shape))
}

/// `x`, if the `count` of values to take statistics of is at least 1.
pub(crate) fn require_statistics(x: Tensor, count: &Dim) -> Result<Tensor> {
    require_at_least(x, count, 1, ErrorKind::Shape, "an empty batch has no statistics")
}

/// As [`fused_batch_norm`], but it accepts whatever TensorFlow's op does. The statistics of an
/// empty batch are NaN.
#[track_caller]
pub(crate) fn raw_fused_batch_norm(
    x: Tensor,
    scale: impl IntoTensor,
    offset: impl IntoTensor,
    mean: impl IntoTensor,
    variance: impl IntoTensor,
    options: BatchNormOptions,
) -> [Tensor; 3] {
    let (dtype, wide) = (x.dtype(), x.dtype().computed_as());
    let inputs = [x, like(scale, wide), like(offset, wide), like(mean, wide), like(variance, wide)];
    let results = try_compose("FusedBatchNorm", inputs, |[x, scale, offset, mean, variance]| {
        let BatchNormOptions { epsilon, is_training, average_factor, axis } = options;
        let x = cast_if_needed(x, wide);
        let spread = |vector: &Tensor| per_channel(vector, &x, axis);
        let (scale, offset) = (spread(&scale)?, spread(&offset)?);
        if !is_training {
            let (own_mean, own_variance) = (spread(&mean)?, spread(&variance)?);
            let y = batch_normalization(&x, own_mean, own_variance, offset, scale, epsilon);
            return Ok([cast_if_needed(y, dtype), mean, variance]);
        }
        check_epsilon(epsilon).and(wide.require(DType::is_floating))?;
        let channels = resolve_axis(axis, x.rank()?)?;
        let others: Vec<_> = (0..x.rank()?).filter(|&axis| axis != channels).collect();
        let moments = Moments::new(x.clone(), others, epsilon);
        let count = count_per_channel(&x, axis)?.to_tensor(wide);
        let unbiased = &moments.variance * (&count / crate::maximum(&count - 1, 1));
        let moved = |given: Tensor, seen: &Tensor| -> Result<_> {
            let seen = reshape(seen, [x.dim(axis)]);
            if average_factor == 1.0 {
                return Ok(seen);
            }
            Ok(per_channel(&given, &seen, 0)? * (1.0 - average_factor) + seen * average_factor)
        };
        let (mean, variance) = (moved(mean, &moments.mean)?, moved(variance, &unbiased)?);
        Ok([cast_if_needed(moments.normalized(scale, offset), dtype), mean, variance])
    });
    Tensor::all_or_failed([dtype, wide, wide], results)
}
