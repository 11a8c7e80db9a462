//! The built-in ops, one family to a file. The public modules choose what to export from here.

pub(crate) mod attention;
pub(crate) mod bitcast;
pub(crate) mod blocks;
pub(crate) mod broadcast;
pub(crate) mod cast;
pub(crate) mod conv;
pub(crate) mod create;
pub(crate) mod cumulative;
pub(crate) mod dims;
pub(crate) mod einsum;
pub(crate) mod elementwise;
pub(crate) mod factor;
pub(crate) mod finished;
pub(crate) mod fold;
pub(crate) mod formulas;
pub(crate) mod fourier;
pub(crate) mod gather;
pub(crate) mod identity;
pub(crate) mod image;
pub(crate) mod join;
pub(crate) mod joint_norm;
pub(crate) mod lookup;
pub(crate) mod masks;
pub(crate) mod matmul;
pub(crate) mod matrices;
pub(crate) mod normalize;
pub(crate) mod norms;
pub(crate) mod order;
pub(crate) mod outline;
pub(crate) mod pad;
pub(crate) mod pool;
pub(crate) mod products;
pub(crate) mod ragged;
pub(crate) mod rearrange;
pub(crate) mod reduce;
pub(crate) mod require;
pub(crate) mod rescale;
pub(crate) mod reshape;
pub(crate) mod scatter;
pub(crate) mod segment;
pub(crate) mod select;
pub(crate) mod slice;
pub(crate) mod slicing;
pub(crate) mod softmax;
pub(crate) mod sparse;
pub(crate) mod statistics;
pub(crate) mod strings;
pub(crate) mod volumes;
pub(crate) mod window;

#[cfg(test)]
pub(crate) mod checked;
mod operators;
mod recurrence;

pub(crate) use broadcast::sum_to;
pub(crate) use cast::convert;
pub(crate) use identity::PassOn;
pub(crate) use sparse::{AddN, RowSparse};

use crate::engine::error::error;
use crate::{Result, Tensor, TensorSpec};

/// The specs of an op's first `N` inputs.
#[inline]
pub(crate) fn specs<const N: usize>(inputs: &[Tensor]) -> Result<[&TensorSpec; N]> {
    let first = inputs
        .first_chunk()
        .ok_or_else(|| error!(InvalidArgument, "expected {N} or more inputs"))?;
    Ok(first.each_ref().map(Tensor::spec_unchecked))
}
