//! Two-dimensional convolution and its two gradients. Images are NHWC and filters HWIO.
//!
//! A `memo` is that of the buffer which holds the filters.

mod output;
mod unfolded;
mod winograd;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::Real;
use crate::buffer::Memo;
use crate::gemm::{Matrix, Multiply, Store, gemm, with_packed};
use crate::reduce::all_finite;
use crate::window::{Slide, Window};
use output::Result;
pub use output::{Finish, Output};
use winograd::Tiling;

enum Method {
    /// There is nothing to multiply.
    Zeros,
    /// Each patch is a pixel, so the images are already the matrix of patches.
    Pointwise,
    /// This method adds and subtracts pixels, which can overflow and turns an infinity into NaN.
    /// So a result that is not finite is computed again by unfolding.
    Winograd(Tiling),
    Unfolded,
}

/// The best method, the number of stops in the batch, and the number of output channels.
fn plan<T>(window: &Window, filter_len: usize) -> (Method, usize, usize) {
    let stops = window.batch * window.stops();
    if stops == 0 || filter_len == 0 {
        return (Method::Zeros, 0, 0);
    }
    let features = filter_len / window.patch_len();
    let is_pointwise = |slide: Slide| {
        (slide.taps, slide.stride, slide.padding, slide.output) == (1, 1, 0, slide.input)
    };
    let method = match Tiling::of(window, features) {
        Some(tiling) if size_of::<T>() == size_of::<f32>() => Method::Winograd(tiling),
        _ if is_pointwise(window.down) && is_pointwise(window.across) => Method::Pointwise,
        _ => Method::Unfolded,
    };
    (method, stops, features)
}

fn zeros<T: Real>(out: &mut [T]) -> Result {
    out.fill(T::ZERO);
    Ok(())
}

/// Convolves `images` with `filters`.
pub fn conv2d<T: Real + Multiply>(
    images: &[T],
    (filters, memo): (&[T], Option<&Memo>),
    window: &Window,
    out: Output<T>,
) -> Result {
    let (method, stops, features) = plan::<T>(window, filters.len());
    let matrix = Matrix::new(filters, window.patch_len(), features);
    let finish = |first: usize, run: &mut [T]| _ = out.finish.inspect(|finish| finish(first, run));
    let unfolded = |out| {
        with_packed(matrix, memo, stops, |filters| {
            unfolded::conv2d(images, filters, window, features, out)
        })
    };
    match method {
        Method::Zeros => zeros(out.values).map(|()| finish(0, out.values)),
        Method::Pointwise => with_packed(matrix, memo, stops, |filters| {
            unfolded::pointwise(Matrix::new(images, stops, window.channels), filters, features, out)
        }),
        Method::Winograd(tiling) => {
            let finish = |first, run: &mut [f32]| finish(first, cast_slice_mut(run));
            let tiles = Output { values: cast_slice_mut(out.values), finish: Some(&finish) };
            let is_finite =
                tiling.convolve(cast_slice(images), cast_slice(filters), memo, tiles)?;
            if is_finite { Ok(()) } else { unfolded(out) }
        }
        Method::Unfolded => unfolded(out),
    }
}

/// The gradient of [`conv2d`] for its images, given the gradient `dy` of its output.
pub fn input_gradient<T: Real + Multiply>(
    dy: &[T],
    (filters, memo): (&[T], Option<&Memo>),
    window: &Window,
    out: &mut [T],
) -> Result {
    let (method, stops, features) = plan::<T>(window, filters.len());
    let matrix = Matrix::new(filters, window.patch_len(), features).transposed();
    let unfolded = |out| {
        with_packed(matrix, memo, stops, |filters| {
            unfolded::input_gradient(dy, filters, window, features, out)
        })
    };
    match method {
        Method::Zeros => zeros(out),
        Method::Pointwise => with_packed(matrix, memo, stops, |filters| {
            gemm(Matrix::new(dy, stops, features), filters, out, Store::Overwrite)
        }),
        Method::Winograd(tiling) => {
            let (dy, filters) = (cast_slice(dy), cast_slice(filters));
            let is_finite =
                tiling.transposed().convolve(dy, filters, memo, cast_slice_mut(out).into())?;
            if is_finite { Ok(()) } else { unfolded(out) }
        }
        Method::Unfolded => unfolded(out),
    }
}

/// The gradient of [`conv2d`] for its filters, given the gradient `dy` of its output.
pub fn filter_gradient<T: Real + Multiply>(
    images: &[T],
    dy: &[T],
    window: &Window,
    out: &mut [T],
) -> Result {
    let (method, stops, features) = plan::<T>(window, out.len());
    match method {
        Method::Zeros => zeros(out),
        Method::Pointwise => {
            let images = Matrix::new(images, stops, window.channels).transposed();
            gemm(images, Matrix::new(dy, stops, features), out, Store::Overwrite)
        }
        Method::Winograd(tiling) => {
            tiling.filter_gradient(cast_slice(images), cast_slice(dy), cast_slice_mut(out))?;
            if all_finite(out) {
                return Ok(());
            }
            unfolded::filter_gradient(images, dy, window, features, out)
        }
        Method::Unfolded => unfolded::filter_gradient(images, dy, window, features, out),
    }
}
