//! Layers that make sequences, images or volumes larger or smaller. The channels are last.

use super::checks::check_spatial_axes;
use super::{Layer, check_sizes, forward_is_call, setters};
use crate::engine::error::ensure;
use crate::engine::op::compose;
use crate::engine::ops::cast::cast_if_needed;
use crate::engine::ops::require::require_at_least;
use crate::image::{ResizeMethod, resize};
use crate::{Dim, ErrorKind, IntoTensor, Module, Tensor};
use crate::{broadcast_to, pad, reshape, slice};

/// Puts zeros around each example, along `N` axes.
#[doc(alias("ZeroPadding1D", "ZeroPadding2D", "ZeroPadding3D"))]
#[derive(Debug, Module)]
pub struct ZeroPadding<const N: usize> {
    pub(crate) padding: [[usize; 2]; N],
}

impl<const N: usize> ZeroPadding<N> {
    /// A layer that adds `[before, after]` cells along each axis.
    pub fn new(padding: [[usize; 2]; N]) -> Self {
        Self { padding }
    }

    /// Applies the layer to `[batch, size, ..., channels]`.
    #[track_caller]
    pub fn call(&self, x: impl IntoTensor) -> Tensor {
        compose("ZeroPadding", [x.into_tensor()], |[x]| {
            check_spatial_axes(&x, N)?;
            Ok(pad(x, [&[[0, 0]], &self.padding[..], &[[0, 0]]].concat()))
        })
    }
}

/// Cuts the edges off each example, along `N` axes.
#[doc(alias("Cropping1D", "Cropping2D", "Cropping3D"))]
#[derive(Debug, Module)]
pub struct Cropping<const N: usize> {
    pub(crate) cropping: [[usize; 2]; N],
}

impl<const N: usize> Cropping<N> {
    /// A layer that removes `[before, after]` cells along each axis.
    pub fn new(cropping: [[usize; 2]; N]) -> Self {
        Self { cropping }
    }

    /// Applies the layer to `[batch, size, ..., channels]`. Something must be left.
    #[track_caller]
    pub fn call(&self, x: impl IntoTensor) -> Tensor {
        compose("Cropping", [x.into_tensor()], |[mut x]| {
            check_spatial_axes(&x, N)?;
            let (mut begin, mut sizes) = (vec![0; N + 2], x.dynamic_shape());
            for (axis, [before, after]) in (1..).zip(self.cropping) {
                (begin[axis], sizes[axis]) = (before, sizes[axis].clone() - before - after);
                let complaint = format!("cropping by {before} and {after} leaves nothing");
                x = require_at_least(x, &sizes[axis], 1, ErrorKind::Shape, &complaint)?;
            }
            Ok(slice(x, begin, sizes))
        })
    }
}

/// Enlarges each example by a whole factor, along `N` axes.
#[doc(alias("UpSampling1D", "UpSampling2D", "UpSampling3D"))]
#[derive(Debug, Module)]
pub struct UpSampling<const N: usize> {
    pub(crate) size: [usize; N],
    #[module(skip)]
    pub(crate) interpolation: ResizeMethod,
}

impl<const N: usize> UpSampling<N> {
    /// A layer with this factor along each axis.
    pub fn new(size: [usize; N]) -> Self {
        Self { size, interpolation: ResizeMethod::Nearest }
    }

    setters! {
        /// How the new pixels of an image are made. By default, and always for sequences and
        /// volumes, they repeat the nearest.
        interpolation: ResizeMethod;
    }

    /// Applies the layer to `[batch, size, ..., channels]`.
    #[track_caller]
    pub fn call(&self, x: impl IntoTensor) -> Tensor {
        compose("UpSampling", [x.into_tensor()], |[x]| {
            check_sizes("UpSampling", self.size.map(|factor| ("size", factor)))?;
            check_spatial_axes(&x, N)?;
            let (small, mut large) = (x.dynamic_shape(), x.dynamic_shape());
            for (axis, factor) in (1..).zip(self.size) {
                large[axis] = small[axis].clone() * factor;
            }
            if self.interpolation != ResizeMethod::Nearest {
                ensure!(N == 2, InvalidArgument, "only images can be interpolated");
                let resized = resize(&x, &large[1..3], self.interpolation);
                return Ok(if x.dtype().is_half() {
                    cast_if_needed(resized, x.dtype())
                } else {
                    resized
                });
            }
            // Each axis is followed by a new one, along which its cells are repeated.
            let spread = |repeats: [usize; N]| {
                let mut shape = small.clone();
                for (axis, count) in repeats.into_iter().enumerate().rev() {
                    shape.insert(axis + 2, Dim::from(count));
                }
                shape
            };
            Ok(reshape(broadcast_to(reshape(x, spread([1; N])), spread(self.size)), large))
        })
    }
}

impl<const N: usize> Layer for ZeroPadding<N> {
    forward_is_call!();
}

impl<const N: usize> Layer for Cropping<N> {
    forward_is_call!();
}

impl<const N: usize> Layer for UpSampling<N> {
    forward_is_call!();
}
