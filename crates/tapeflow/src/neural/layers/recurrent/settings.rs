//! The options of a recurrent layer that outlast its builder.

use super::projection::Projection;
use super::sequences::Sequences;
use crate::engine::random::dropout::drop_out;
use crate::engine::random::{Generator, Stream};
use crate::{DynamicShape, Tensor, dims, ones, sigmoid, tanh};

#[derive(Debug, Clone, Copy)]
pub(crate) struct Settings {
    pub(crate) activation: fn(Tensor) -> Tensor,
    pub(crate) recurrent_activation: fn(Tensor) -> Tensor,
    pub(crate) return_sequences: bool,
    pub(crate) go_backwards: bool,
    pub(crate) dropout: f64,
    pub(crate) recurrent_dropout: f64,
    /// Only an LSTM has this.
    pub(crate) unit_forget_bias: bool,
    /// Only a GRU has this.
    pub(crate) reset_after: bool,
}

impl Settings {
    pub(crate) const DEFAULT: Self = Self {
        activation: tanh,
        recurrent_activation: sigmoid,
        return_sequences: false,
        go_backwards: false,
        dropout: 0.0,
        recurrent_dropout: 0.0,
        unit_forget_bias: true,
        reset_after: true,
    };

    /// The projections of the inputs and of the state, with dropout if there is a `generator`. As in
    /// Keras, recurrent dropout gives each gate a dropout of its own, of the inputs too.
    pub(super) fn projections(
        &self,
        [kernel, recurrent_kernel]: [Tensor; 2],
        gates: usize,
        sequences: &Sequences,
        generator: Option<&Generator>,
    ) -> [Projection; 2] {
        let count = if self.recurrent_dropout > 0.0 { gates } else { 1 };
        let inputs = &sequences.inputs;
        let kept = |rate: f64, shape: DynamicShape| {
            let Some(generator) = generator.filter(|_| rate > 0.0) else { return Vec::new() };
            let all = ones(shape, inputs.dtype());
            (0..count).map(|_| drop_out(all.clone(), rate, Stream::Of(generator.state()))).collect()
        };
        let state_shape = sequences.state[0].dynamic_shape();
        [
            Projection::new(kernel, kept(self.dropout, dims![inputs.dim(0), 1, inputs.dim(2)])),
            Projection::new(recurrent_kernel, kept(self.recurrent_dropout, state_shape)),
        ]
    }
}
