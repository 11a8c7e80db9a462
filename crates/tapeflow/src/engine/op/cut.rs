//! Which axes of an op can be cut, so that it is computed a part at a time.

use super::Several;
use crate::{Result, Tensor, TensorSpec};

/// One way to compute an op in parts. Each part takes the same fraction of every axis that is cut.
///
/// The kernel runs on the parts with their own specs, and the shape rule does not run. So an op
/// that has cuts must take its sizes from those specs, and not from its attributes.
#[derive(Debug, Clone)]
pub(crate) struct Cut {
    /// For each input, the axis that is cut, or `None` if each part reads all of it.
    pub(crate) inputs: Several<Option<usize>>,
    /// For each output, the axis along which the parts are joined, or `None` if they are added.
    pub(crate) outputs: Several<Option<usize>>,
}

impl Cut {
    /// A cut of an op with one output. `first` gives the axes of the first inputs, and the other
    /// inputs are not cut.
    pub(crate) fn new<const N: usize>(
        inputs: &[Tensor],
        first: [Option<usize>; N],
        output: Option<usize>,
    ) -> Self {
        let axes = first.into_iter().chain(std::iter::repeat(None));
        Self { inputs: axes.take(inputs.len()).collect(), outputs: output.into() }
    }

    /// The cuts of an op that broadcasts its inputs, along all but the outputs' last `inner` axes.
    pub(crate) fn outer(
        inputs: &[Tensor],
        outputs: &[TensorSpec],
        inner: usize,
    ) -> Result<Vec<Self>> {
        let dims = outputs[0].shape.dims()?;
        let along = |axis: usize| {
            let own_axis = |input: &Tensor| {
                let shape = &input.spec_unchecked().shape;
                let own = (axis + shape.rank()).checked_sub(dims.len())?;
                (shape.size(own) == Some(dims[axis])).then_some(own)
            };
            let outputs = outputs.iter().map(|_| Some(axis)).collect();
            Self { inputs: inputs.iter().map(own_axis).collect(), outputs }
        };
        Ok((0..dims.len().saturating_sub(inner)).map(along).collect())
    }

    /// The cuts along every axis except `axis`, for tensors whose other sizes agree.
    pub(crate) fn besides(
        inputs: &[Tensor],
        outputs: &[TensorSpec],
        axis: usize,
    ) -> Result<Vec<Self>> {
        let mut cuts = Self::outer(inputs, outputs, 0)?;
        cuts.remove(axis);
        Ok(cuts)
    }
}
