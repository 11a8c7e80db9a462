//! What a gradient rule is given, and what it returns.

use std::ops::BitOr;

use super::Several;
use crate::engine::error::{ensure, error};
use crate::engine::ops::outline::Outline;
use crate::engine::ops::sum_to;
use crate::{DType, DynamicShape, Result, Shape, Tensor, TensorSpec};

/// The gradient of each of an op's inputs, in order, with `None` where nothing flows. The list may
/// stop after the last input that can have one.
pub type Gradients = Several<Option<Tensor>>;

/// Which of an op's inputs and outputs its gradient rule reads. Combine with `|`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Keep {
    inputs: u32,
    outputs: u32,
}

/// The bit for an input or an output. The last bit stands for all later positions too.
const fn bit(position: usize) -> u32 {
    1 << if position < 31 { position } else { 31 }
}

impl Keep {
    /// No value.
    pub const NOTHING: Self = Self { inputs: 0, outputs: 0 };
    /// Every input and output.
    pub const EVERYTHING: Self = Self { inputs: !0, outputs: !0 };

    /// Input number `index`.
    pub const fn input(index: usize) -> Self {
        Self { inputs: bit(index), ..Self::NOTHING }
    }

    /// Output number `index`.
    pub const fn output(index: usize) -> Self {
        Self { outputs: bit(index), ..Self::NOTHING }
    }

    /// Input number `index` and all after it.
    pub(crate) const fn inputs_from(index: usize) -> Self {
        Self { inputs: !(bit(index) - 1), ..Self::NOTHING }
    }

    /// Output number `index` and all after it.
    pub(crate) const fn outputs_from(index: usize) -> Self {
        Self { outputs: !(bit(index) - 1), ..Self::NOTHING }
    }

    pub(crate) const fn union(self, other: Self) -> Self {
        Self { inputs: self.inputs | other.inputs, outputs: self.outputs | other.outputs }
    }

    #[inline]
    pub(crate) fn contains(self, other: Self) -> bool {
        self | other == self
    }
}

impl BitOr for Keep {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        self.union(other)
    }
}

/// As much of an input or an output as a tape kept.
#[derive(Clone)]
pub(crate) enum Saved {
    Value(Tensor),
    Spec(TensorSpec),
    /// A spec with unknown sizes, and the [`Outline`] that has them.
    Outline(Box<(TensorSpec, Tensor)>),
}

impl Saved {
    /// What replaces a saved value that has been freed.
    pub(crate) const NOTHING: Self =
        Self::Spec(TensorSpec { dtype: DType::Bool, shape: Shape::SCALAR });

    /// Appends to `saved` as much of `tensor` as is needed.
    #[inline(always)]
    pub(crate) fn push(saved: &mut Vec<Self>, tensor: &Tensor, keep_value: bool) {
        let spec = tensor.spec_unchecked();
        // An unknown size can only be had from the tensor itself.
        if keep_value || spec.shape.known().is_none() {
            saved.push(Self::Value(tensor.clone()));
        } else {
            saved.push(Self::Spec(spec.clone()));
        }
    }

    #[inline]
    pub(crate) fn spec(&self) -> &TensorSpec {
        match self {
            Self::Value(tensor) => tensor.spec_unchecked(),
            Self::Spec(spec) => spec,
            Self::Outline(own) => &own.0,
        }
    }

    pub(crate) fn shape(&self) -> DynamicShape {
        match self {
            Self::Value(tensor) => tensor.dynamic_shape(),
            Self::Spec(spec) => (&spec.shape).into(),
            Self::Outline(own) => Outline::shape(&own.1),
        }
    }
}

/// What a gradient rule knows of the op's forward pass: its inputs and outputs, and which gradients
/// are wanted.
pub struct Backward<'a> {
    pub(crate) inputs: &'a [Saved],
    pub(crate) outputs: &'a [Saved],
    pub(crate) wanted: &'a [bool],
}

impl Backward<'_> {
    /// The number of inputs.
    pub fn input_count(&self) -> usize {
        self.inputs.len()
    }

    /// Whether the gradient of input number `index` leads to a source.
    #[inline]
    pub fn wants(&self, index: usize) -> bool {
        self.wanted.get(index) == Some(&true)
    }

    /// Input number `index`, or a failed tensor if [`Op::keeps`](super::Op::keeps) left it out.
    #[inline]
    pub fn input(&self, index: usize) -> Tensor {
        kept(self.inputs, "input", index)
    }

    /// Output number `index`, or a failed tensor if [`Op::keeps`](super::Op::keeps) left it out.
    #[inline]
    pub fn output(&self, index: usize) -> Tensor {
        kept(self.outputs, "output", index)
    }

    /// The shape of input number `index`, as ops take it. A rule that is written with this also
    /// works where sizes are known only at run time.
    pub fn input_shape(&self, index: usize) -> DynamicShape {
        self.inputs.get(index).map_or_else(|| self.input(index).dynamic_shape(), Saved::shape)
    }

    #[inline]
    pub(crate) fn input_spec(&self, index: usize) -> &TensorSpec {
        self.inputs[index].spec()
    }

    /// Sums `gradient` back to the shape of input number `index`, which the op had broadcast.
    #[inline]
    pub(crate) fn unbroadcast(&self, index: usize, gradient: Tensor) -> Tensor {
        let shape: &Shape = &self.input_spec(index).shape;
        if *shape == gradient.spec_unchecked().shape && shape.known().is_some() {
            return gradient;
        }
        sum_to(gradient, self.input_shape(index))
    }

    /// Checks what a rule has returned, and drops the gradients that are not wanted.
    #[inline]
    pub(crate) fn check(&self, gradients: &mut Gradients) -> Result<()> {
        let (given, count) = (gradients.len(), self.inputs.len());
        let is_complete = given <= count && !self.wanted[given..].contains(&true);
        ensure!(is_complete, InvalidArgument, "the rule gave {given} gradients for {count} inputs");
        for (index, gradient) in gradients.iter_mut().enumerate() {
            match gradient {
                Some(own) if self.wanted[index] => self
                    .input_spec(index)
                    .check_fit(own.spec()?, format_args!("the gradient of input {index}"))?,
                unwanted => *unwanted = None,
            }
        }
        Ok(())
    }

    /// Zeros like output number `index`.
    pub(crate) fn zeros_like_output(&self, index: usize) -> Tensor {
        crate::zeros(self.outputs[index].shape(), self.outputs[index].spec().dtype)
    }

    /// Zeros like input number `index`.
    pub(crate) fn zeros_like_input(&self, index: usize) -> Tensor {
        crate::zeros(self.input_shape(index), self.input_spec(index).dtype)
    }
}

#[inline]
fn kept(saved: &[Saved], role: &str, index: usize) -> Tensor {
    match saved.get(index) {
        Some(Saved::Value(tensor)) => tensor.clone(),
        other => {
            let error = error!(
                InvalidArgument,
                "the rule reads {role} {index}, which `keeps` does not list"
            );
            Tensor::failed(other.map_or(DType::F32, |saved| saved.spec().dtype), error)
        }
    }
}

/// An op that picks a part of its first input.
///
/// Its gradient is zero outside that part. Adding each such gradient at full size would make a loop
/// over the parts quadratic.
pub(crate) trait Indexing {
    /// `sum`, which has the shape of the input, with `dy` added to the part.
    fn add_to_part(&self, op: &Backward, sum: Tensor, dy: Tensor) -> Tensor;
}

/// The gradients of an op's outputs.
pub struct Upstream<'a> {
    pub(crate) gradients: &'a mut [Option<Tensor>],
    pub(crate) outputs: &'a [Saved],
}

impl Upstream<'_> {
    /// The gradient of the first output, which is zeros if no target depends on it.
    #[inline]
    pub fn first(mut self) -> Tensor {
        self.take_or_zeros(0)
    }

    /// The gradients of all outputs, with zeros for those that no target depends on.
    pub fn all(mut self) -> Vec<Tensor> {
        (0..self.outputs.len()).map(|index| self.take_or_zeros(index)).collect()
    }

    /// The gradients of all outputs, with `None` for those that no target depends on.
    pub fn connected(self) -> Gradients {
        self.gradients.iter_mut().map(Option::take).collect()
    }

    #[inline]
    fn take_or_zeros(&mut self, index: usize) -> Tensor {
        let output = &self.outputs[index];
        self.gradients[index]
            .take()
            .unwrap_or_else(|| crate::zeros(output.shape(), output.spec().dtype))
    }
}
