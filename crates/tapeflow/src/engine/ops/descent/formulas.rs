//! An optimizer's step in ordinary ops, which is how it is exported.

use tapeflow_kernels::descent::Rule;

use super::{Clipping, Settings};
use crate::engine::error::ensure;
use crate::engine::ops::cast::cast_if_needed;
use crate::math::{add_n, maximum, pow, reduce_sum, rsqrt, sqrt, square};
use crate::{DType, Result, Tensor, cast, clip_by_value};

impl Settings {
    /// `gradients` in full precision, after clipping.
    pub(super) fn clipped(&self, gradients: &[Tensor]) -> Vec<Tensor> {
        let wide: Vec<_> =
            gradients.iter().map(|g| cast_if_needed(g.clone(), g.dtype().computed_as())).collect();
        let squared_norm = |g: &Tensor| reduce_sum(square(cast(g, DType::F64)), ..);
        let scaled = |g: &Tensor, limit: f64, squared: Tensor| {
            g * cast(limit / maximum(sqrt(squared), limit), g.dtype())
        };
        match self.clipping {
            Clipping::None => wide,
            Clipping::Value(limit) => {
                wide.iter().map(|g| clip_by_value(g, -limit, limit)).collect()
            }
            Clipping::Norm(limit) => {
                wide.iter().map(|g| scaled(g, limit, squared_norm(g))).collect()
            }
            Clipping::GlobalNorm(limit) => {
                let total = add_n(wide.iter().map(squared_norm));
                wide.iter().map(|g| scaled(g, limit, total.clone())).collect()
            }
        }
    }

    /// The new values of `group`, which is a weight and its slots, after step number `number`.
    pub(super) fn updated(
        &self,
        group: &[Tensor],
        g: Tensor,
        rate: &Tensor,
        number: &Tensor,
    ) -> Result<Vec<Tensor>> {
        let dtype = g.dtype();
        ensure!(dtype.is_floating(), Unsupported, "a step on complex weights cannot be exported");
        let (rate, mut slots) = (cast(rate, dtype), group[1..].to_vec());
        let decrement = match (self.rule, &mut slots[..]) {
            (Rule::Sgd { momentum, nesterov }, [velocity]) => {
                *velocity = momentum * &*velocity - &rate * &g;
                if nesterov { &rate * g - momentum * &*velocity } else { -&*velocity }
            }
            (Rule::Adam { beta_1, beta_2, epsilon, .. }, [m, v, peak @ ..]) => {
                let unbias = |beta: f64| 1 - pow(beta, cast(number, dtype));
                *m += (&g - &*m) * (1.0 - beta_1);
                *v += (square(g) - &*v) * (1.0 - beta_2);
                peak.iter_mut().for_each(|peak| *peak = maximum(&*peak, &*v));
                &rate * sqrt(unbias(beta_2)) / unbias(beta_1) * &*m
                    / (sqrt(peak.first().unwrap_or(v)) + epsilon)
            }
            (Rule::RmsProp { rho, momentum, epsilon, centered }, [mean_square, others @ ..]) => {
                let (mean, velocity) = others.split_at_mut(usize::from(centered));
                *mean_square = rho * &*mean_square + square(&g) * (1.0 - rho);
                let mut variance = mean_square.clone();
                for mean in mean {
                    *mean = rho * &*mean + &g * (1.0 - rho);
                    variance = maximum(variance - square(&*mean), 0);
                }
                let step = &rate * g * rsqrt(variance + epsilon);
                velocity.iter_mut().for_each(|velocity| *velocity = momentum * &*velocity + &step);
                velocity.first().cloned().unwrap_or(step)
            }
            (Rule::Adagrad { epsilon }, [sum]) => {
                *sum += square(&g);
                &rate * g * rsqrt(&*sum + epsilon)
            }
            _ => &rate * g,
        };
        let weight = cast_if_needed(group[0].clone(), dtype);
        let weight = &weight - &weight * self.weight_decay * rate - decrement;
        Ok([cast_if_needed(weight, group[0].dtype())].into_iter().chain(slots).collect())
    }
}
