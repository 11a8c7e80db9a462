//! The parameters and inputs, from the one random stream that every peer shares.

use tapeflow::{self as tf, DType, Result, Tensor, Variable};

/// SplitMix64, and the parameters that have been drawn from it.
#[derive(Default)]
pub(crate) struct Source {
    state: u64,
    pub(crate) parameters: Vec<Variable>,
}

/// A kernel and its bias, or a scale and its offset.
pub(crate) struct Affine {
    pub(crate) weight: Variable,
    pub(crate) bias: Variable,
}

impl Source {
    fn draw<T: tf::Element>(
        &mut self,
        dims: &[usize],
        from_24_bits: impl Fn(u32) -> T,
    ) -> Result<Tensor> {
        let next = |_| {
            self.state = self.state.wrapping_add(0x9E37_79B9_7F4A_7C15);
            let z = (self.state ^ self.state >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
            let z = (z ^ z >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
            from_24_bits(((z ^ z >> 31) >> 40) as u32)
        };
        Tensor::from_vec((0..dims.iter().product::<usize>()).map(next).collect(), dims)
    }

    fn scaled(&mut self, dims: &[usize], scale: f64) -> Result<Tensor> {
        self.draw(dims, |bits| ((f64::from(bits) / f64::from(1 << 23) - 1.0) * scale) as f32)
    }

    pub(crate) fn uniform(&mut self, dims: &[usize]) -> Result<Tensor> {
        self.scaled(dims, 1.0)
    }

    pub(crate) fn integers(&mut self, bound: u32, dims: &[usize]) -> Result<Tensor> {
        self.draw(dims, |bits| (bits % bound) as i32)
    }

    fn parameter(&mut self, value: Tensor) -> Result<Variable> {
        Variable::new(value).inspect(|variable| self.parameters.push(variable.clone()))
    }

    pub(crate) fn table(&mut self, dims: &[usize]) -> Result<Variable> {
        self.uniform(dims).and_then(|value| self.parameter(value))
    }

    fn affine(&mut self, weight: Tensor) -> Result<Affine> {
        let bias = tf::zeros([weight.dim(-1)], DType::F32);
        Ok(Affine { weight: self.parameter(weight)?, bias: self.parameter(bias)? })
    }

    /// A layer whose kernel has the output axis last.
    pub(crate) fn layer(&mut self, dims: &[usize]) -> Result<Affine> {
        let fan_in: usize = dims[..dims.len() - 1].iter().product();
        self.scaled(dims, (3.0 / fan_in as f64).sqrt()).and_then(|kernel| self.affine(kernel))
    }

    pub(crate) fn stack(&mut self, widths: &[usize]) -> Result<Vec<Affine>> {
        widths.windows(2).map(|dims| self.layer(dims)).collect()
    }

    pub(crate) fn norm(&mut self, width: usize) -> Result<Affine> {
        self.affine(tf::ones([width], DType::F32))
    }
}
