//! Convolutions. Their inputs have the channels last.

mod separable;
mod single;
mod sliding;

pub use separable::{
    SeparableConv1D, SeparableConv1DBuilder, SeparableConv2D, SeparableConv2DBuilder,
};
pub use single::{
    Conv1D, Conv1DBuilder, Conv1DTranspose, Conv1DTransposeBuilder, Conv2D, Conv2DBuilder,
    Conv2DTranspose, Conv2DTransposeBuilder, Conv3D, Conv3DBuilder, DepthwiseConv1D,
    DepthwiseConv1DBuilder, DepthwiseConv2D, DepthwiseConv2DBuilder,
};
