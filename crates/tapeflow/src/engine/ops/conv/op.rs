//! The primitive of convolution.

use tapeflow_kernels::depthwise::Depthwise;
use tapeflow_kernels::epilogue::Output;
use tapeflow_kernels::gemm::Multiply;
use tapeflow_kernels::window::Window;
use tapeflow_kernels::{Real, conv};

use crate::engine::autodiff::transposed;
use crate::engine::error::{bail, ensure, out_of_memory};
use crate::engine::graph::Raw;
use crate::engine::op::{
    Backward, Batch, Cut, Gradients, Keep, Op, Primitive, Several, Upstream, apply_built_in,
};
use crate::engine::ops::dims::{Sizes, apply_shaped};
use crate::engine::ops::specs;
use crate::engine::ops::window::{IMAGES, Padding, Sliding};
use crate::engine::tensor::{dispatch, sizes_agree};
use crate::{DType, Result, Shape, Tensor, TensorSpec, reshape};

/// A convolution or one of its two gradients. All three come from one trilinear form in images,
/// filters and output, and differ in which of those is the unknown. The inputs are the other two,
/// in that order.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(crate) struct Conv2d {
    pub(crate) sliding: Sliding,
    /// Whether each channel has one filter of its own.
    pub(crate) is_depthwise: bool,
    pub(super) unknown: Unknown,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub(super) enum Unknown {
    Images(Sizes),
    Filters(Sizes),
    Output,
}

const PARTS: usize = 3;

impl Conv2d {
    /// The index of the unknown among images, filters and output.
    pub(crate) fn open(&self) -> usize {
        match self.unknown {
            Unknown::Images(_) => 0,
            Unknown::Filters(_) => 1,
            Unknown::Output => 2,
        }
    }

    /// Images, filters and output, from the two inputs and what stands for the unknown.
    pub(crate) fn arrange<T>(&self, [first, second]: [T; 2], open: T) -> [T; PARTS] {
        let mut parts = [open, first, second];
        parts[..=self.open()].rotate_left(1);
        parts
    }

    /// The window of the convolution itself.
    pub(crate) fn window(&self, [images, filters]: [&Tensor; 2]) -> Result<Window> {
        self.sliding.window(images.dims()?, filters.dims()?)
    }

    /// Its kernel.
    pub(crate) fn forward<T: Real + Multiply + Depthwise>(
        &self,
        (images, window): (&[T], Window),
        filters: &Tensor,
        out: Output<T>,
    ) -> Result<()> {
        let (memo, filters) = (filters.memo(), filters.values()?);
        if self.is_depthwise {
            T::conv2d(images, filters, &window, out);
            return Ok(());
        }
        conv::conv2d(images, (filters, memo), &window, out).map_err(out_of_memory)
    }

    /// The kernels of the two gradients. `known` is the images or the filters.
    fn backward<T: Real + Multiply + Depthwise>(
        &self,
        [known, dy]: [&Tensor; 2],
        (dims, out): (&[usize], &mut [T]),
    ) -> Result<()> {
        let [images, filters, _] = self.arrange([known.dims()?, dy.dims()?], dims);
        let window = self.sliding.window(images, filters)?;
        let (memo, known, dy) = (known.memo(), known.values()?, dy.values()?);
        match (&self.unknown, self.is_depthwise) {
            (Unknown::Images(_), false) => conv::input_gradient(dy, (known, memo), &window, out),
            (Unknown::Images(_), true) => {
                T::input_gradient(dy, known, &window, out);
                Ok(())
            }
            (_, false) => conv::filter_gradient(known, dy, &window, out),
            (_, true) => T::filter_gradient(known, dy, &window, out),
        }
        .map_err(out_of_memory)
    }

    pub(crate) fn is_forward(&self) -> bool {
        matches!(self.unknown, Unknown::Output)
    }

    /// This op with `padding`, if it has none and its first input is the images.
    pub(crate) fn padded(&self, padding: Padding) -> Option<Self> {
        let sliding = Sliding { padding, ..self.sliding };
        (self.sliding.padding == Padding::Valid && self.open() > 0)
            .then(|| Self { sliding, ..self.clone() })
    }

    /// The convolution in ordinary ops.
    fn composed(&self, images: &Tensor, filters: &Tensor) -> Result<Tensor> {
        let [read, is_inside] = self.sliding.patches(images, [filters.dim(0), filters.dim(1)])?;
        let filters = reshape(filters, [read.dim(3), filters.dim(2), filters.dim(3)]);
        let equation = if self.is_depthwise { "bhwtc,tcf->bhwc" } else { "bhwtc,tcf->bhwf" };
        Ok(crate::einsum(equation, [crate::select(is_inside, read, 0), filters]))
    }

    pub(super) fn output_shape(&self, images: &Shape, filters: &Shape) -> Result<Shape> {
        let [.., found] = images.of_rank::<4>(IMAGES)?;
        let [height, width, taken, features] =
            filters.of_rank("filters of shape [height, width, channels, features]")?;
        let (has, takes) = (found.unwrap_or_default(), taken.unwrap_or_default());
        ensure!(
            sizes_agree(found, taken),
            Shape,
            "the images have {has} channels, and the filters take {takes}"
        );
        let features = if self.is_depthwise { found.or(taken) } else { features };
        self.sliding.output_shape(images, [height, width], features)
    }
}

impl Op for Conv2d {
    fn name(&self) -> &'static str {
        let names = match self.is_depthwise {
            false => ["Conv2DBackpropInput", "Conv2DBackpropFilter", "Conv2D"],
            true => [
                "DepthwiseConv2dNativeBackpropInput",
                "DepthwiseConv2dNativeBackpropFilter",
                "DepthwiseConv2dNative",
            ],
        };
        names[self.open()]
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [first, second] = specs(inputs)?;
        let dtype = first.dtype.same_as(second.dtype)?.require(DType::is_floating)?;
        let shape = match &self.unknown {
            Unknown::Output => self.output_shape(&first.shape, &second.shape)?,
            Unknown::Images(shape) | Unknown::Filters(shape) => {
                let shape = shape.shape(inputs)?;
                let [images, filters, output] = self.arrange([&first.shape, &second.shape], &shape);
                self.output_shape(images, filters)?.merge(output)?;
                shape
            }
        };
        Ok(TensorSpec::of(dtype, shape).into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (spec, inputs) = (&outputs[0], [&inputs[0], &inputs[1]]);
        let out = dispatch!(real, spec.dtype, T => Tensor::build_as::<T>(spec, |out| {
            match self.unknown {
                Unknown::Output => self.forward((inputs[0].values()?, self.window(inputs)?), inputs[1], out.into()),
                _ => self.backward(inputs, (spec.shape.dims()?, out)),
            }
        })?);
        Ok(out.into())
    }

    fn computes_halves_in_f32(&self) -> bool {
        true
    }

    fn keeps(&self, input: usize) -> Keep {
        Keep::input(1 - input)
    }

    /// Each gradient is this op again, with `dy` in place of the unknown, and an input as the new
    /// unknown.
    fn gradient(&self, op: &Backward, dy: Upstream) -> Result<Gradients> {
        let (dy, next) = (dy.first(), |unknown| Self { unknown, ..*self });
        let gradient = |input: usize| {
            let mut others = [Some(op.input(1 - input)), None];
            others.rotate_left(1 - input);
            let parts = self.arrange(others, Some(dy.clone()));
            let open = parts.iter().position(Option::is_none);
            let inputs: Several<Tensor> = parts.into_iter().flatten().collect();
            let shaped = |unknown: fn(Sizes) -> Unknown, inputs| {
                apply_shaped(|shape| next(unknown(shape)), inputs, op.input_shape(input))
            };
            match open {
                Some(0) => shaped(Unknown::Images, inputs),
                Some(1) => shaped(Unknown::Filters, inputs),
                _ => apply_built_in(next(Unknown::Output), inputs),
            }
        };
        Ok([0, 1].map(|input| op.wants(input).then(|| gradient(input))).into())
    }
}

impl Primitive for Conv2d {
    fn cuts(&self, inputs: &[Tensor], _: &[TensorSpec]) -> Result<Vec<Cut>> {
        Ok(vec![match self.unknown {
            Unknown::Images(_) => Cut::new(inputs, [None, Some(0)], Some(0)),
            Unknown::Filters(_) => Cut::new(inputs, [Some(0), Some(0)], None),
            Unknown::Output => Cut::new(inputs, [Some(0), None], Some(0)),
        }])
    }

    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        let first = op.inputs[0].tensor.clone();
        match &self.unknown {
            Unknown::Output if !op.is_batched(1) => {
                Ok(op.unmerged(op.apply([op.merged(0)])?[0].clone(), 0))
            }
            Unknown::Images(shape) if !op.is_batched(0) => {
                let shape = op.merged_shape(shape.argument(&op.shared(2)?));
                let merged = |shape| Self { unknown: Unknown::Images(shape), ..*self };
                Ok(op.unmerged(apply_shaped(merged, [first, op.merged(1)], shape), 1))
            }
            _ => bail!(Unsupported, "each example has filters of its own"),
        }
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (sliding, first, second) = (self.sliding, &inputs[0], &inputs[1]);
        let operands = match &self.unknown {
            Unknown::Images(shape) => vec![shape.vector(inputs), first.clone(), second.clone()],
            Unknown::Filters(shape) => vec![first.clone(), shape.vector(inputs), second.clone()],
            Unknown::Output => inputs.to_vec(),
        };
        // On a CPU, TensorFlow's gradients take no dilations, and its depthwise ops one stride.
        let is_plain = sliding.dilations == [1, 1]
            && !(self.is_depthwise && sliding.strides[0] != sliding.strides[1]);
        if let Some(raw) = sliding.describe(Raw::new(self.name(), operands)).filter(|_| is_plain) {
            return raw.attr("T", first.dtype()).gives(outputs);
        }
        Ok(Several::from(match &self.unknown {
            Unknown::Images(shape) => {
                transposed(shape.argument(inputs), second, |x| self.composed(x, first))?
            }
            Unknown::Filters(shape) => {
                transposed(shape.argument(inputs), second, |w| self.composed(first, w))?
            }
            Unknown::Output => self.composed(first, second)?,
        }))
    }
}
