use super::{Layer, Mode};
use crate::engine::op::try_compose;
use crate::engine::random::dropout::{check_rate, drop_out};
use crate::engine::random::{Generator, Stream};
use crate::{IntoTensor, Module, Result, Tensor};

/// [`dropout`](crate::nn::dropout) in training, and nothing otherwise. It has a random stream of
/// its own, whose state is among its variables.
#[derive(Debug, Module)]
pub struct Dropout {
    generator: Generator,
    rate: f64,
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
    fn forward(&self, x: Tensor, mode: Mode) -> Tensor {
        self.call(x, mode == Mode::Training)
    }
}
