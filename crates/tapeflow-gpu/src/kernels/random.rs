//! Random floats. They match the CPU's, and uniform ones do so to the bit.

use tapeflow_kernels::philox::Philox;

use crate::shader::MATH;
use crate::{Array, Element, Gpu, Result};

const PHILOX: &str = include_str!("../wgsl/philox.wgsl");

/// What to draw from.
#[derive(Clone, Copy)]
pub enum Distribution {
    /// `[0, 1)`.
    Uniform,
    /// The standard normal distribution.
    Normal,
    /// The same, drawing again beyond two deviations.
    TruncatedNormal,
}

impl Gpu {
    /// The `len` values at `place`.
    pub fn draw(&self, distribution: Distribution, place: Philox, len: usize) -> Result<Array> {
        let four = match distribution {
            Distribution::Uniform => "uniform_four",
            Distribution::Normal => "normal_four",
            Distribution::TruncatedNormal => "truncated_normal_four",
        };
        let out = self.allocate(Element::F32, len)?;
        let mut shader = self.shader(PHILOX).include(MATH).size("len", len).output("out", &out);
        for (name, bits, words) in [("counter", place.counter, 4), ("key", place.key.into(), 2)] {
            for word in 0..words {
                shader = shader.size(format_args!("{name}{word}"), (bits >> (32 * word)) as usize);
            }
        }
        shader
            .define(format_args!("fn element(i: u32) {{ store_four(i, {four}(i)); }}"))
            .for_each(len.div_ceil(4))?;
        Ok(out)
    }
}
