use super::checks::spatial_axes;
use super::{Layer, Mode, passes_masks_on};
use crate::engine::op::try_compose;
use crate::engine::ops::cast::compose_in_full_precision;
use crate::engine::random::dropout::{check_rate, drop_out};
use crate::engine::random::{Generator, Stream};
use crate::{IntoTensor, Module, Result, Tensor, ones};

/// [`dropout`](crate::nn::dropout) in training, and nothing otherwise. It has a random stream of
/// its own, whose state is among its variables.
#[derive(Debug, Module)]
pub struct Dropout {
    generator: Generator,
    pub(crate) rate: f64,
}

impl Dropout {
    /// A layer that zeroes the share `rate` of its input.
    #[track_caller]
    pub fn new(rate: f64) -> Result<Self> {
        try_compose("Dropout", [], |[]| check_rate(rate))?;
        Ok(Self { generator: Generator::new()?, rate })
    }

    /// Applies the layer.
    #[track_caller]
    pub fn call(&self, x: impl IntoTensor, training: bool) -> Tensor {
        drop_out(
            x.into_tensor(),
            if training { self.rate } else { 0.0 },
            Stream::Of(self.generator.state()),
        )
    }
}

impl Layer for Dropout {
    #[track_caller]
    fn forward(&self, x: Tensor, mode: Mode) -> Tensor {
        self.call(x, mode == Mode::Training)
    }

    passes_masks_on!();
}

/// As [`Dropout`], but it zeroes whole channels of each sequence, image or volume.
#[doc(alias("SpatialDropout1D", "SpatialDropout2D", "SpatialDropout3D"))]
#[derive(Debug, Module)]
pub struct SpatialDropout {
    pub(crate) dropout: Dropout,
}

impl SpatialDropout {
    /// A layer that zeroes the share `rate` of its input's channels.
    #[track_caller]
    pub fn new(rate: f64) -> Result<Self> {
        Ok(Self { dropout: Dropout::new(rate)? })
    }

    /// Applies the layer to `[batch, size, ..., channels]`.
    #[track_caller]
    pub fn call(&self, x: impl IntoTensor, training: bool) -> Tensor {
        compose_in_full_precision("SpatialDropout", [x.into_tensor()], |[x]| {
            let mut shape = x.dynamic_shape();
            spatial_axes(&x)?.into_iter().for_each(|axis| shape[axis] = 1.into());
            Ok(if training { self.dropout.call(ones(shape, x.dtype()), true) * x } else { x })
        })
    }
}

impl Layer for SpatialDropout {
    #[track_caller]
    fn forward(&self, x: Tensor, mode: Mode) -> Tensor {
        self.call(x, mode == Mode::Training)
    }

    passes_masks_on!();
}
