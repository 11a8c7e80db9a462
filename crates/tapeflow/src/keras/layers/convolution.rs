//! Convolutions over one, two or three axes.

use super::dense::{Kernel, biased};
use super::layout::Layout;
use crate::engine::error::{bail, ensure, error};
use crate::engine::ops::create::iota;
use crate::keras::builder::{Builder, Class, giving};
use crate::keras::unit::Apply;
use crate::nn::{self, ConvOptions, Padding};
use crate::{
    Dim, Result, Tensor, Variable, expand_dims, linalg, pad, reshape, reverse, slice, squeeze,
};
use crate::{einsum, gather, transpose};

pub(super) const CLASSES: &[Class] = &[
    Class::new(
        "Conv1D Conv2D Conv3D",
        "filters kernel_size strides padding data_format dilation_rate groups activation use_bias \
         kernel_* bias_* lora_rank lora_alpha",
        plain,
    ),
    Class::new(
        "Conv1DTranspose Conv2DTranspose Conv3DTranspose",
        "filters kernel_size strides padding output_padding data_format dilation_rate activation \
         use_bias kernel_* bias_*",
        transposed,
    ),
    Class::new(
        "DepthwiseConv1D DepthwiseConv2D",
        "kernel_size strides padding data_format dilation_rate depth_multiplier activation \
         use_bias depthwise_* bias_*",
        depthwise,
    ),
    Class::new(
        "SeparableConv1D SeparableConv2D",
        "filters kernel_size strides padding data_format dilation_rate depth_multiplier activation \
         use_bias depthwise_* pointwise_* bias_*",
        depthwise,
    ),
    Class::new(
        "LocallyConnected1D LocallyConnected2D",
        "filters kernel_size strides padding=valid data_format=channels_last activation use_bias \
         kernel_* bias_*",
        unshared,
    ),
];

/// How a kernel slides, along each axis.
#[derive(Clone)]
pub(super) struct Sliding {
    pub(super) kernel_size: Vec<usize>,
    strides: Vec<usize>,
    dilations: Vec<usize>,
    padding: Padding,
}

impl Sliding {
    pub(super) fn of(builder: &Builder) -> Result<Self> {
        let sizes = |name| builder.options.sizes(name, builder.rank(), &[1]);
        let paddings =
            [("valid", Padding::Valid), ("same", Padding::Same), ("causal", Padding::Causal)];
        Ok(Self {
            kernel_size: sizes("kernel_size")?,
            strides: sizes("strides")?,
            dilations: sizes("dilation_rate")?,
            padding: builder.options.choice("padding", &paddings)?,
        })
    }

    /// One step at a time.
    pub(super) fn dense(&self, padding: Padding) -> Self {
        let ones = vec![1; self.strides.len()];
        Self { strides: ones.clone(), dilations: ones, padding, ..self.clone() }
    }

    pub(super) fn kernel_dims(&self, tail: [usize; 2]) -> Vec<usize> {
        [&self.kernel_size[..], &tail].concat()
    }

    /// The options for `N` axes, of which the first are added if there are fewer.
    fn options<const N: usize>(&self) -> ConvOptions<N> {
        let padded = |sizes: &[usize]| {
            std::array::from_fn(|axis| {
                (axis + sizes.len()).checked_sub(N).map_or(1, |at| sizes[at])
            })
        };
        let options = ConvOptions::default().strides(padded(&self.strides));
        options.dilations(padded(&self.dilations)).padding(self.padding)
    }

    pub(super) fn convolve(&self, x: Tensor, kernel: Tensor) -> Tensor {
        match self.strides.len() {
            1 => nn::conv1d_with(x, kernel, self.options()),
            2 => nn::conv2d_with(x, kernel, self.options()),
            _ => nn::conv3d_with(x, kernel, self.options()),
        }
    }

    /// Applies an `op` on images to images, or to sequences as images of one row.
    fn as_images(
        &self,
        x: Tensor,
        kernel: Tensor,
        op: impl FnOnce(Tensor, Tensor) -> Tensor,
    ) -> Tensor {
        match self.strides.len() {
            1 => squeeze(op(expand_dims(x, 1), expand_dims(kernel, 0)), 1),
            _ => op(x, kernel),
        }
    }

    /// How many cells the kernel spans along `axis`.
    fn extent(&self, axis: usize) -> usize {
        (self.kernel_size[axis] - 1) * self.dilations[axis] + 1
    }
}

/// Finishes a layer whose `linear` part takes and gives the channels last.
fn with_bias_and_activation(
    builder: &mut Builder,
    bias: Option<Variable>,
    linear: impl Fn(Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Apply> {
    let (layout, activation) = (Layout::of(&builder.options)?, builder.activation("activation")?);
    giving(move |call| {
        let sums = layout.around(call.floats()?, |x| Ok(biased(linear(x)?, bias.as_ref())))?;
        Ok(activation.apply(sums))
    })
}

fn channels(builder: &Builder) -> Result<usize> {
    builder.size(Layout::of(&builder.options)?.channel_axis())
}

fn plain(builder: &mut Builder) -> Result<Apply> {
    let (sliding, filters) = (Sliding::of(builder)?, builder.options.size("filters")?);
    let (channels, groups) = (channels(builder)?, builder.options.or("groups", 1)?);
    let divides = groups > 0 && channels.is_multiple_of(groups);
    ensure!(divides, InvalidArgument, "{channels} channels do not make {groups} equal groups");
    let kernel =
        Kernel::new(builder, "kernel", &sliding.kernel_dims([channels / groups, filters]))?;
    let bias = builder.weight_if("use_bias", "bias", &[filters])?;
    let kernel = kernel.adapted(builder)?;
    with_bias_and_activation(builder, bias, move |x| Ok(sliding.convolve(x, kernel.value())))
}

fn depthwise(builder: &mut Builder) -> Result<Apply> {
    let (sliding, channels) = (Sliding::of(builder)?, channels(builder)?);
    let multiplier: usize = builder.options.or("depth_multiplier", 1)?;
    let depthwise =
        builder.weight("depthwise_kernel", &sliding.kernel_dims([channels, multiplier]))?;
    let (mut outputs, mut pointwise) = (channels * multiplier, None);
    let mixing = Sliding { kernel_size: vec![1; builder.rank()], ..sliding.dense(Padding::Valid) };
    if builder.class.starts_with("Separable") {
        let filters = builder.options.size("filters")?;
        pointwise =
            Some(builder.weight("pointwise_kernel", &mixing.kernel_dims([outputs, filters]))?);
        outputs = filters;
    }
    let bias = builder.weight_if("use_bias", "bias", &[outputs])?;
    with_bias_and_activation(builder, bias, move |x| {
        let apart = |x, kernel| nn::depthwise_conv2d_with(x, kernel, sliding.options());
        let maps = sliding.as_images(x, depthwise.value(), apart);
        Ok(pointwise.iter().fold(maps, |maps, kernel| mixing.convolve(maps, kernel.value())))
    })
}

/// Keras 2's convolution that has a kernel for each place.
fn unshared(builder: &mut Builder) -> Result<Apply> {
    let (sliding, filters) = (Sliding::of(builder)?, builder.options.size("filters")?);
    let stops = |axis: usize| {
        let spare = builder.size(axis as i64 + 1)?.checked_sub(sliding.kernel_size[axis]);
        let spare = spare.ok_or_else(|| error!(Shape, "the kernel is larger than the input"))?;
        Ok(spare / sliding.strides[axis] + 1)
    };
    let stops = (0..builder.rank()).map(stops).collect::<Result<Vec<_>>>()?;
    let (places, cells) = (stops.iter().product(), sliding.kernel_size.iter().product::<usize>());
    let features = cells.saturating_mul(channels(builder)?);
    let kernel = builder.weight("kernel", &[places, features, filters])?;
    let maps = [&stops[..], &[filters]].concat();
    let bias = builder.weight_if("use_bias", "bias", &maps)?;
    with_bias_and_activation(builder, bias, move |x| {
        let windows = (0..stops.len()).rev().fold(x.clone(), |x, axis| {
            let starts = expand_dims(iota(&stops[axis].into()) * sliding.strides[axis], 1);
            gather(x, starts + iota(&sliding.kernel_size[axis].into()), axis as isize + 1)
        });
        let windows =
            if stops.len() == 2 { transpose(windows, [0, 1, 3, 2, 4, 5]) } else { windows };
        let windows = reshape(windows, [x.dim(0), places.into(), features.into()]);
        let shape = [x.dim(0)].into_iter().chain(maps.iter().map(|&size| size.into()));
        Ok(reshape(einsum("bpf,pfo->bpo", [windows, kernel.value()]), shape.collect::<Vec<Dim>>()))
    })
}

fn transposed(builder: &mut Builder) -> Result<Apply> {
    let (sliding, filters) = (Sliding::of(builder)?, builder.options.size("filters")?);
    let rank = builder.rank();
    let extra = match builder.options.get::<Option<Vec<usize>>>("output_padding")? {
        Some(extra) if extra.len() == 1 => Some(extra.repeat(rank)),
        Some(extra) if extra.len() != rank => {
            return Err(builder.options.refusal("output_padding"));
        }
        extra => extra,
    };
    // How far each axis of the result reaches beyond the last stop.
    let reach = |axis: usize| {
        let (extent, stride) = (sliding.extent(axis), sliding.strides[axis]);
        Ok(match (sliding.padding, &extra) {
            (Padding::Valid, None) => extent.max(stride),
            (Padding::Valid, Some(extra)) => extent + extra[axis],
            (Padding::Same, None) => stride,
            (Padding::Same, Some(extra)) => extent % 2 + extra[axis],
            _ => bail!(Unsupported, "a transposed convolution has no causal padding"),
        })
    };
    let reaches = (0..rank).map(reach).collect::<Result<Vec<_>>>()?;
    let kernel = builder.weight("kernel", &sliding.kernel_dims([filters, channels(builder)?]))?;
    let bias = builder.weight_if("use_bias", "bias", &[filters])?;
    with_bias_and_activation(builder, bias, move |x| {
        let size =
            |axis: usize| (x.dim(axis as isize + 1) - 1) * sliding.strides[axis] + reaches[axis];
        let sizes: Vec<_> = (0..rank).map(size).collect();
        if rank == 3 {
            return spread_volumes(x, kernel.value(), &sliding, &sizes, &reaches);
        }
        let height = if rank == 1 { 1.into() } else { sizes[0].clone() };
        let shape = [x.dim(0), height, sizes[rank - 1].clone(), filters.into()];
        let spread = |x, kernel| nn::conv2d_transpose_with(x, kernel, shape, sliding.options());
        Ok(sliding.as_images(x, kernel.value(), spread))
    })
}

/// A transposed convolution as a plain one, over the input with zeros between its cells.
fn spread_volumes(
    mut x: Tensor,
    kernel: Tensor,
    sliding: &Sliding,
    sizes: &[Dim],
    reaches: &[usize],
) -> Result<Tensor> {
    let mut paddings = vec![[0; 2]; 5];
    for axis in 0..3 {
        let (stride, extent, own) =
            (sliding.strides[axis], sliding.extent(axis), axis as isize + 1);
        let (mut shape, mut gaps) = (x.dynamic_shape(), vec![[0; 2]; 6]);
        (shape[axis + 1], gaps[axis + 2]) = (x.dim(own) * stride, [0, stride - 1]);
        x = reshape(pad(expand_dims(x, own + 1), gaps), shape);
        let cropped = match sliding.padding {
            Padding::Same => extent.saturating_sub(reaches[axis]) / 2,
            _ => 0,
        };
        paddings[axis + 1] = [extent - 1 - cropped, reaches[axis] + cropped];
    }
    let turned = linalg::matrix_transpose(reverse(kernel, [0, 1, 2]));
    let steady = Sliding { dilations: sliding.dilations.clone(), ..sliding.dense(Padding::Valid) };
    let all = steady.convolve(pad(x, paddings), turned);
    Ok(slice(&all, [0; 5], [&[all.dim(0)], sizes, &[all.dim(4)]].concat()))
}
