//! Pooling, of inputs whose channels are last.

use super::checks::{mask_over, spatial_axes};
use super::masking::masked_mean;
use super::{Layer, Mode, forward_is_call, setters};
use crate::engine::error::bail;
use crate::engine::op::compose;
use crate::engine::ops::cast::compose_in_full_precision;
use crate::nn::{self, Padding};
use crate::{IntoTensor, Module, Result, Tensor, reduce_max, reduce_mean, reshape};

macro_rules! windowed {
    ($($(#[$doc:meta])* $layer:ident: $one:ident, $two:ident, $three:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Module)]
        pub struct $layer<const N: usize> {
            pub(crate) pool_size: [usize; N],
            pub(crate) strides: [usize; N],
            #[module(skip)]
            pub(crate) padding: Padding,
        }

        impl<const N: usize> $layer<N> {
            /// A layer whose windows have this size along each of one, two or three axes.
            pub fn new(pool_size: [usize; N]) -> Self {
                Self { pool_size, strides: pool_size, padding: Padding::Valid }
            }

            setters! {
                /// How far the window moves at each step. By default, by its size.
                strides: [usize; N];
                /// By default, none.
                padding: Padding;
            }

            /// Applies the layer to `[batch, size, ..., channels]`.
            #[track_caller]
            pub fn call(&self, x: impl IntoTensor) -> Tensor {
                compose(stringify!($layer), [x.into_tensor()], |[x]| {
                    Ok(match (&self.pool_size[..], &self.strides[..]) {
                        (&[a], &[i]) => nn::$one(x, a, i, self.padding),
                        (&[a, b], &[i, j]) => nn::$two(x, [a, b], [i, j], self.padding),
                        (&[a, b, c], &[i, j, k]) => nn::$three(x, [a, b, c], [i, j, k], self.padding),
                        _ => bail!(InvalidArgument, "a window has 1, 2 or 3 axes, not {N}"),
                    })
                })
            }
        }

        impl<const N: usize> Layer for $layer<N> {
            forward_is_call!();
        }
    )*};
}

windowed! {
    /// The maximum of each window, over `N` axes.
    ///
    /// ```
    /// use tapeflow::{self as tf, layers::MaxPooling};
    ///
    /// let images = tf::ones([1, 8, 8, 3], tf::DType::F32);
    /// assert_eq!(MaxPooling::new([2, 2]).call(images).dims()?, [1, 4, 4, 3]);
    /// # Ok::<(), tf::Error>(())
    /// ```
    #[doc(alias("MaxPooling1D", "MaxPooling2D", "MaxPooling3D"))]
    MaxPooling: max_pool1d, max_pool2d, max_pool3d;
    /// The mean of each window, over `N` axes. Padding does not count.
    #[doc(alias("AveragePooling1D", "AveragePooling2D", "AveragePooling3D"))]
    AveragePooling: avg_pool1d, avg_pool2d, avg_pool3d;
}

macro_rules! global {
    ($($(#[$doc:meta])* $layer:ident: $reduce:ident;)*) => {$(
        $(#[$doc])*
        #[derive(Debug, Default, Module)]
        pub struct $layer {
            pub(crate) keepdims: bool,
        }

        impl $layer {
            /// A layer for sequences, images or volumes.
            pub fn new() -> Self {
                Self::default()
            }

            /// Whether the axes that are pooled stay, with a size of 1. By default they do not.
            pub fn keepdims(self, keepdims: bool) -> Self {
                Self { keepdims }
            }

            /// Maps `[batch, size, ..., channels]` to `[batch, channels]`.
            #[track_caller]
            pub fn call(&self, x: impl IntoTensor) -> Tensor {
                compose(stringify!($layer), [x.into_tensor()], |[x]| {
                    pooled(&x, self.keepdims, |axes| Ok($reduce(&x, axes)))
                })
            }
        }
    )*};
}

global! {
    /// The maximum of each channel of each example.
    #[doc(alias("GlobalMaxPooling1D", "GlobalMaxPooling2D", "GlobalMaxPooling3D"))]
    GlobalMaxPooling: reduce_max;
    /// The mean of each channel of each example. Masked steps do not count, and a sequence that has
    /// no others gives 0.
    #[doc(alias("GlobalAveragePooling1D", "GlobalAveragePooling2D", "GlobalAveragePooling3D"))]
    GlobalAveragePooling: reduce_mean;
}

/// What `reduce` makes of the spatial axes of `x`.
fn pooled(
    x: &Tensor,
    keepdims: bool,
    reduce: impl FnOnce(&[usize]) -> Result<Tensor>,
) -> Result<Tensor> {
    let (axes, mut shape) = (spatial_axes(x)?, x.dynamic_shape());
    let y = reduce(&axes)?;
    axes.into_iter().for_each(|axis| shape[axis] = 1.into());
    Ok(if keepdims { reshape(y, shape) } else { y })
}

impl Layer for GlobalMaxPooling {
    forward_is_call!();
}

impl Layer for GlobalAveragePooling {
    forward_is_call!();

    #[track_caller]
    fn forward_masked(&self, x: Tensor, mask: Option<Tensor>, _: Mode) -> (Tensor, Option<Tensor>) {
        let Some(mask) = mask else { return (self.call(x), None) };
        let mean = compose_in_full_precision("GlobalAveragePooling", [x], |[x]| {
            pooled(&x, self.keepdims, |axes| Ok(masked_mean(&x, &mask_over(mask, &x)?, axes)))
        });
        (mean, None)
    }
}
