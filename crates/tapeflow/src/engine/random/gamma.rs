//! The gamma distribution, from which Keras's MixUp and CutMix draw their shares.

use tapeflow_kernels::philox::Philox;

use super::stream::{Stream, key_counter_algorithm};
use crate::engine::error::ensure;
use crate::engine::op::{Backward, Gradients, Routine, Upstream};
use crate::engine::ops::convert;
use crate::engine::ops::dims::product;
use crate::engine::ops::elementwise::special::igamma_slope;
use crate::engine::ops::require::require_shape;
use crate::math::{exp, lgamma, xlogy};
use crate::{DType, DynamicShape, Result, Shape, Tensor, TensorSpec};

/// Samples of scale 1. `shape` ends with that of `alpha`, for which they have a gradient.
pub(crate) fn gamma(stream: Stream, shape: DynamicShape, alpha: Tensor) -> Result<Tensor> {
    let leading = shape.len().checked_sub(alpha.rank()?);
    ensure!(leading.is_some(), Shape, "the shape does not end with that of alpha");
    let alpha = require_shape(alpha, &shape[leading.unwrap_or(0)..], "alpha")?;
    let spec = |x: &[Tensor]| -> Result<_> {
        let sizes = x[0].known_integers()?.unwrap_or(vec![-1; x[0].dims()?[0]]);
        Ok(TensorSpec::of(x[4].dtype().require(DType::is_floating)?, Shape::from(&sizes)))
    };
    let kernel = move |x: &[Tensor]| {
        let (spec, alphas) = (spec(x)?, convert(&x[4], DType::F64)?);
        let (counter, alphas) = (x[2].values::<u64>()?, alphas.values::<f64>()?);
        let place = Philox {
            key: x[1].scalar()?,
            counter: u128::from(counter[1]) << 64 | u128::from(counter[0]),
        };
        let wide =
            Tensor::build_as(&TensorSpec::of(DType::F64, spec.shape), |out: &mut [f64]| {
                // The stream serves all the samples of one alpha before those of the next.
                let (width, rows) = (alphas.len().max(1), out.len() / alphas.len().max(1));
                for (i, out) in out.iter_mut().enumerate() {
                    *out = place.gamma(alphas[i % width], i % width * rows + i / width);
                }
                Ok(())
            })?;
        Ok(vec![convert(&wide, spec.dtype)?])
    };
    let [key, counter, algorithm] = key_counter_algorithm(&stream.reserve(&product(&*shape))?);
    Ok(Routine::new("StatelessRandomGammaV3", move |x| Ok(vec![spec(x)?]), kernel)
        .attr("dtype", alpha.dtype())
        .gradient(gradient)
        .apply([shape.to_vector(DType::I32), key, counter, algorithm, alpha]))
}

fn gradient(op: &Backward, dy: Upstream) -> Result<Gradients> {
    let of_alpha = op.unbroadcast(4, dy.first() * gamma_slope(op.input(4), op.output(0)));
    Ok([None, None, None, None, Some(of_alpha)].into())
}

/// How a sample moves with `alpha`, where its quantile stays the same.
pub(crate) fn gamma_slope(alpha: Tensor, sample: Tensor) -> Tensor {
    crate::engine::ops::cast::in_double_precision(sample, |sample| {
        let alpha = crate::cast(alpha, sample.dtype());
        let density = exp(xlogy(&alpha - 1, &sample) - &sample - lgamma(&alpha));
        crate::select(crate::equal(&sample, 0), 0, -igamma_slope(alpha, &sample) / density)
    })
}
