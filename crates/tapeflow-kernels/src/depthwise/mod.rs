//! Convolution in which each channel has one filter of its own, and its two gradients.
//!
//! Images are NHWC and filters HWC, so each tap is an element-wise product of two rows of channels.

mod gather;
mod sliding;
mod sources;
mod weigh;

use crate::buffer::OutOfMemory;
use crate::epilogue::Output;
use crate::window::Window;
use sources::Direction;

/// A real type, with its kernels. They are compiled once, in this crate.
pub trait Depthwise: Sized {
    /// Convolves `images` with `filters`.
    fn conv2d(images: &[Self], filters: &[Self], window: &Window, out: Output<Self>);

    /// The gradient for the images, given the gradient `dy` of the output.
    fn input_gradient(dy: &[Self], filters: &[Self], window: &Window, out: &mut [Self]);

    /// The gradient for the filters, given the gradient `dy` of the output.
    fn filter_gradient(
        images: &[Self],
        dy: &[Self],
        window: &Window,
        out: &mut [Self],
    ) -> Result<(), OutOfMemory>;
}

macro_rules! depthwise {
    ($($type:ty),*) => {$(
        impl Depthwise for $type {
            fn conv2d(images: &[Self], filters: &[Self], window: &Window, out: Output<Self>) {
                gather::gather(images, filters, window, Direction::Forward, out);
            }

            fn input_gradient(dy: &[Self], filters: &[Self], window: &Window, out: &mut [Self]) {
                gather::gather(dy, filters, window, Direction::Backward, out.into());
            }

            fn filter_gradient(
                images: &[Self],
                dy: &[Self],
                window: &Window,
                out: &mut [Self],
            ) -> Result<(), OutOfMemory> {
                weigh::filter_gradient(images, dy, window, out)
            }
        }
    )*};
}
depthwise!(f32, f64);
