//! Layers that rearrange each example.

use super::{Layer, forward_is_call};
use crate::engine::error::ensure;
use crate::engine::op::compose;
use crate::engine::ops::dims::product;
use crate::{Dim, DynamicShape, IntoTensor, Module, Result, Shape, Tensor};
use crate::{broadcast_to, dims, expand_dims, reshape, transpose};

/// Makes a vector of each example.
#[derive(Debug, Default, Module)]
pub struct Flatten;

impl Flatten {
    /// Maps `[batch, ...]` to `[batch, features]`.
    #[track_caller]
    pub fn call(&self, x: impl IntoTensor) -> Tensor {
        compose("Flatten", [x.into_tensor()], |[x]| {
            Ok(reshape(&x, dims![x.dim(0), example_len(&x)?]))
        })
    }
}

/// Gives each example a new shape.
#[derive(Debug, Module)]
pub struct Reshape {
    #[module(skip)]
    pub(crate) target: Shape,
}

impl Reshape {
    /// A layer to this shape, which leaves out the batch. One size may be -1, and takes what is left.
    pub fn new(target: impl Into<Shape>) -> Self {
        Self { target: target.into() }
    }

    /// Applies the layer.
    #[track_caller]
    pub fn call(&self, x: impl IntoTensor) -> Tensor {
        let target = &self.target;
        compose("Reshape", [x.into_tensor()], |[x]| {
            target.check_limits()?;
            let open = target.iter().filter(Option::is_none).count();
            ensure!(open <= 1, InvalidArgument, "only one size of {target} may be -1");
            // The open size is found here, since `reshape` cannot while the batch's is unknown or 0.
            let (len, given) = (example_len(&x)?, target.iter().flatten().product::<usize>());
            if let Some(len) = len.known().map(|len| len as usize) {
                let fits = if open == 0 { len == given } else { len.is_multiple_of(given) };
                ensure!(fits, Shape, "an example of {len} elements cannot have the shape {target}");
            }
            let sizes = target.iter().map(|size| size.map_or(len.clone().over(given), Dim::from));
            Ok(reshape(&x, [x.dim(0)].into_iter().chain(sizes).collect::<DynamicShape>()))
        })
    }
}

/// The number of elements in each example of a batch.
fn example_len(x: &Tensor) -> Result<Dim> {
    ensure!(x.rank()? > 0, Shape, "a scalar is no batch");
    Ok(product(&x.dynamic_shape()[1..]))
}

/// Reorders the axes of each example.
#[derive(Debug, Module)]
pub struct Permute {
    pub(crate) axes: Vec<usize>,
}

impl Permute {
    /// A layer that puts the axes after the batch in this order. The first of them is axis 1.
    pub fn new(axes: impl Into<Vec<usize>>) -> Self {
        Self { axes: axes.into() }
    }

    /// Applies the layer.
    #[track_caller]
    pub fn call(&self, x: impl IntoTensor) -> Tensor {
        compose("Permute", [x.into_tensor()], |[x]| {
            ensure!(!self.axes.contains(&0), InvalidArgument, "axis 0 is the batch; count from 1");
            Ok(transpose(x, [&[0], &self.axes[..]].concat()))
        })
    }
}

/// Makes a sequence of each vector, by repeating it.
#[derive(Debug, Module)]
pub struct RepeatVector {
    pub(crate) steps: usize,
}

impl RepeatVector {
    /// A layer that makes sequences of this many `steps`.
    pub fn new(steps: usize) -> Self {
        Self { steps }
    }

    /// Maps `[batch, features]` to `[batch, steps, features]`.
    #[track_caller]
    pub fn call(&self, x: impl IntoTensor) -> Tensor {
        compose("RepeatVector", [x.into_tensor()], |[x]| {
            x.shape()?.of_rank::<2>("vectors of shape [batch, features]")?;
            Ok(broadcast_to(expand_dims(&x, 1), dims![x.dim(0), self.steps, x.dim(1)]))
        })
    }
}

impl Layer for Flatten {
    forward_is_call!();
}

impl Layer for Reshape {
    forward_is_call!();
}

impl Layer for Permute {
    forward_is_call!();
}

impl Layer for RepeatVector {
    forward_is_call!();
}
