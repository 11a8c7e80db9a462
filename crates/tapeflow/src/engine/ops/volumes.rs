//! Convolution and pooling over one axis and over three, built on the ops over two axes.

use super::cast::compose_in_full_precision;
use super::conv::{ConvOptions, conv2d_transpose_with, conv2d_with};
use super::pool::{Pool2dOptions, avg_pool2d_with, max_pool2d_with};
use super::window::{Padding, Sliding};
use crate::engine::error::ensure;
use crate::engine::op::compose;
use crate::engine::tensor::alike;
use crate::*;

const SEQUENCES: &str = "sequences of shape [batch, steps, channels]";
const VOLUMES: &str = "volumes of shape [batch, depth, height, width, channels]";

fn check_padding(padding: Padding) -> Result<()> {
    ensure!(
        !matches!(padding, Padding::Explicit(_)),
        InvalidArgument,
        "explicit padding is for two axes; use `pad`"
    );
    Ok(())
}

/// Applies `op` to sequences as images of one row.
fn as_images(x: Tensor, padding: Padding, op: impl FnOnce(Tensor) -> Tensor) -> Result<Tensor> {
    check_padding(padding).and(x.shape()?.of_rank::<3>(SEQUENCES))?;
    Ok(squeeze(op(expand_dims(x, 1)), 1))
}

/// Slides `filters`, of shape `[width, channels, features]`, over `[batch, steps, channels]`.
#[track_caller]
pub fn conv1d(
    x: impl IntoTensor,
    filters: impl IntoTensor,
    stride: usize,
    padding: Padding,
) -> Tensor {
    conv1d_with(x, filters, ConvOptions::default().strides([stride]).padding(padding))
}

/// As [`conv1d`], with options.
#[track_caller]
pub fn conv1d_with(
    x: impl IntoTensor,
    filters: impl IntoTensor,
    options: ConvOptions<1>,
) -> Tensor {
    compose("Conv1D", alike(x, filters), |[x, filters]| {
        as_images(x, options.padding, |x| conv2d_with(x, expand_dims(filters, 0), options.plane()))
    })
}

/// As [`conv2d_transpose`](nn::conv2d_transpose), for [`conv1d`].
#[track_caller]
pub fn conv1d_transpose(
    x: impl IntoTensor,
    filters: impl IntoTensor,
    output_shape: impl IntoDynamicShape,
    stride: usize,
    padding: Padding,
) -> Tensor {
    let (mut shape, options) =
        (output_shape.into(), ConvOptions::default().strides([1, stride]).padding(padding));
    compose("Conv1DTranspose", alike(x, filters), |[x, filters]| {
        ensure!(shape.len() == 3, Shape, "the output is {SEQUENCES}");
        shape.insert(1, 1.into());
        as_images(x, padding, |x| conv2d_transpose_with(x, expand_dims(filters, 0), shape, options))
    })
}

/// Slides `filters`, of shape `[depth, height, width, channels, features]`, over
/// `[batch, depth, height, width, channels]`.
#[track_caller]
pub fn conv3d(
    x: impl IntoTensor,
    filters: impl IntoTensor,
    strides: [usize; 3],
    padding: Padding,
) -> Tensor {
    conv3d_with(x, filters, ConvOptions::default().strides(strides).padding(padding))
}

/// As [`conv3d`], with options.
#[track_caller]
pub fn conv3d_with(
    x: impl IntoTensor,
    filters: impl IntoTensor,
    options: ConvOptions<3>,
) -> Tensor {
    compose_in_full_precision("Conv3D", alike(x, filters), |[x, filters]| {
        check_padding(options.padding).and(x.shape()?.of_rank::<5>(VOLUMES))?;
        filters
            .shape()?
            .of_rank::<5>("filters of shape [depth, height, width, channels, features]")?;
        let ([batch, depth, height, width, channels], taps) = (sizes(&x), sizes(&filters));
        // The slices that a filter reads become further channels of one image.
        let down = Sliding {
            strides: [options.strides[0], 1],
            dilations: [options.dilations[0], 1],
            padding: options.padding,
        };
        let columns =
            reshape(x, [batch.clone(), depth, height.clone() * width.clone(), channels.clone()]);
        let [read, is_inside] = down.patches(&columns, [taps[0].clone(), 1.into()])?;
        let (stops, read) = (read.dim(1), transpose(select(is_inside, read, 0), [0, 1, 2, 4, 3]));
        let images = reshape(
            read,
            [batch.clone() * stops.clone(), height, width, channels * taps[0].clone()],
        );
        let [slices, rows, cols, taken, features] = taps;
        let filters =
            reshape(transpose(filters, [1, 2, 3, 0, 4]), [rows, cols, taken * slices, features]);
        let images = conv2d_with(images, filters, options.plane());
        Ok(reshape(&images, [batch, stops, images.dim(1), images.dim(2), images.dim(3)]))
    })
}

fn sizes(x: &Tensor) -> [Dim; 5] {
    std::array::from_fn(|axis| x.dim(axis as isize))
}

/// Pools each slice, and then across the slices.
fn pool_volumes(
    x: Tensor,
    window: [usize; 3],
    strides: [usize; 3],
    padding: Padding,
    pool: fn(Tensor, Pool2dOptions) -> Tensor,
) -> Result<Tensor> {
    check_padding(padding).and(x.shape()?.of_rank::<5>(VOLUMES))?;
    let options = |window, strides| Pool2dOptions::new(window).strides(strides).padding(padding);
    let [batch, depth, height, width, channels] = sizes(&x);
    let slices = reshape(x, [batch.clone() * depth.clone(), height, width, channels.clone()]);
    let slices = pool(slices, options([window[1], window[2]], [strides[1], strides[2]]));
    let (height, width) = (slices.dim(1), slices.dim(2));
    let columns =
        reshape(slices, [batch.clone(), depth, height.clone() * width.clone(), channels.clone()]);
    let pooled = pool(columns, options([window[0], 1], [strides[0], 1]));
    Ok(reshape(&pooled, [batch, pooled.dim(1), height, width, channels]))
}

macro_rules! pools {
    ($($two:ident, $with:ident: $one:ident, $three:ident;)*) => {$(
        #[doc = concat!("As [`", stringify!($two), "`](nn::", stringify!($two),
            "), over `[batch, steps, channels]`.")]
        #[track_caller]
        pub fn $one(x: impl IntoTensor, window: usize, stride: usize, padding: Padding) -> Tensor {
            let options = Pool2dOptions::new([1, window]).strides([1, stride]).padding(padding);
            compose("Pool1D", [x.into_tensor()], |[x]| as_images(x, padding, |x| $with(x, options)))
        }

        #[doc = concat!("As [`", stringify!($two), "`](nn::", stringify!($two), "), over")]
        /// `[batch, depth, height, width, channels]`.
        #[track_caller]
        pub fn $three(
            x: impl IntoTensor,
            window: [usize; 3],
            strides: [usize; 3],
            padding: Padding,
        ) -> Tensor {
            compose_in_full_precision("Pool3D", [x.into_tensor()], |[x]| {
                pool_volumes(x, window, strides, padding, $with)
            })
        }
    )*};
}

pools! {
    max_pool2d, max_pool2d_with: max_pool1d, max_pool3d;
    avg_pool2d, avg_pool2d_with: avg_pool1d, avg_pool3d;
}
