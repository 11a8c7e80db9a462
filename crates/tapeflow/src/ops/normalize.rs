//! Normalisation.

use tapeflow_kernels::{Real, rows};

use super::cast::cast_if_needed;
use super::softmax::{row_len, rows_of_floats};
use super::specs;
use crate::error::ensure;
use crate::op::{
    Backward, Gradients, Keep, Op, Several, Upstream, apply_built_in_many, apply_static, compose,
};
use crate::tensor::{dispatch, like};
use crate::{IntoTensor, Result, Tensor, TensorSpec};
use crate::{add_n, keep_dims, math, reduce_mean, reduce_sum, square};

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
    compose("LayerNorm", [x, scale, offset], |[x, scale, offset]| {
        check_parameters(&x, [&scale, &offset], epsilon)?;
        let standardized = apply_built_in_many(Standardize { epsilon }, x)?[0].clone();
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
    compose("BatchNormalization", inputs, |[x, mean, variance, offset, scale]| {
        check_parameters(&x, [&mean, &variance, &offset, &scale], epsilon)?;
        Ok((x - mean) * (math::rsqrt(variance + epsilon) * scale) + offset)
    })
}

fn check_parameters<const N: usize>(
    x: &Tensor,
    parameters: [&Tensor; N],
    epsilon: f64,
) -> Result<()> {
    ensure!(epsilon >= 0.0, InvalidArgument, "epsilon cannot be {epsilon}");
    parameters.iter().try_for_each(|parameter| parameter.shape()?.check_broadcasts_to(x.shape()?))
}

/// Gives the standardised rows, and the factor that scaled each. The factor of half-precision rows
/// is `f32`, since it can leave their range.
#[derive(Debug)]
pub(crate) struct Standardize {
    epsilon: f64,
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
            (&inputs[0], Tensor::stale(&outputs[0])?, Tensor::zeroed(&outputs[1])?);
        dispatch!(real, x.dtype(), T => {
            let (len, epsilon) = (row_len(x)?, T::of(self.epsilon));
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

/// Takes `dy`, `y` and `factor`, and gives `(dy - mean(dy) - y * mean(dy * y)) * factor`.
#[derive(Debug)]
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
