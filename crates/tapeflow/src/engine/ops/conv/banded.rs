//! Several convolutions as one, which takes a band of lines through all of them.

use std::ops::Range;

use tapeflow_kernels::conv::{Band, in_bands};
use tapeflow_kernels::epilogue::Output;
use tapeflow_kernels::window::Window;

use super::Conv2d;
use crate::engine::error::out_of_memory;
use crate::engine::op::{Op, Primitive, Several};
use crate::engine::ops::finished::Finished;
use crate::engine::tensor::dispatch;
use crate::{Result, Tensor, TensorSpec};

/// Only the compiler makes this op. Its first input is the images.
#[derive(Debug, Clone)]
pub(crate) struct Banded(pub(crate) Vec<Stage>);

/// A convolution of the result of the stage before.
#[derive(Debug, Clone)]
pub(crate) struct Stage {
    pub(crate) conv: Conv2d,
    pub(crate) window: Window,
    pub(crate) finished: Finished,
    /// Which inputs are its filters, and then the operands of its epilogue.
    pub(crate) inputs: Range<usize>,
}

impl Banded {
    fn output(&self) -> &TensorSpec {
        &self.0[self.0.len() - 1].finished.output
    }
}

impl Op for Banded {
    fn name(&self) -> &'static str {
        "ConvsInBands"
    }

    fn infer(&self, _: &[Tensor]) -> Result<Several<TensorSpec>> {
        Ok(self.output().clone().into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (inputs, windows): (&_, Vec<_>) =
            (inputs, self.0.iter().map(|stage| stage.window).collect());
        let out = dispatch!(real, self.output().dtype, T => Tensor::build_as::<T>(self.output(), |out| {
            let convolve = |Band { stage, window, input, out, first_pixel }: Band<T>| {
                let Stage { conv, finished, inputs: own, .. } = &self.0[stage];
                finished.with_epilogue(&inputs[own.start + 1..own.end], |epilogue| {
                    let out = Output::new(out, epilogue).at_row(first_pixel);
                    conv.forward((input, window), &inputs[own.start], out)
                })
            };
            in_bands(inputs[0].values()?, &windows, &convolve, out).map_err(out_of_memory)?
        })?);
        Ok(out.into())
    }
}

impl Primitive for Banded {}
