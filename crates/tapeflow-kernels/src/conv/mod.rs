//! Two-dimensional convolution and its two gradients. Images are NHWC and filters HWIO.
//!
//! A `memo` is that of the buffer which holds the filters.

mod bands;
mod unfolded;
mod winograd;

use bytemuck::{cast_slice, cast_slice_mut};

use crate::Real;
use crate::buffer::{Memo, Result};
use crate::epilogue::Output;
use crate::gemm::{Matrix, Multiply, Store, finish_rows, gemm, gemm_into, with_packed};
use crate::reduce::all_finite;
use crate::window::{Slide, Window};
pub use bands::{Band, in_bands, suits_bands};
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
    let unfolded = |out| {
        with_packed(matrix, memo, stops, |filters| {
            unfolded::conv2d(images, filters, window, features, out)
        })
    };
    match method {
        Method::Zeros => {
            let width = out.values.len() / (window.batch * window.stops()).max(1);
            zeros(out.values).map(|()| finish_rows(out, width))
        }
        Method::Pointwise => with_packed(matrix, memo, stops, |filters| {
            gemm_into(Matrix::new(images, stops, window.channels), filters, out, Store::Overwrite)
        }),
        Method::Winograd(tiling) => {
            let finish = |first: usize, run: &mut [f32]| {
                let (values, first_row) = (cast_slice_mut(run), out.first_row + first / features);
                finish_rows(Output { values, first_row, epilogue: out.epilogue }, features);
            };
            let (images, filters) = (cast_slice(images), cast_slice(filters));
            let is_finite =
                tiling.convolve(images, (filters, memo), cast_slice_mut(out.values), &finish)?;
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
            let is_finite = tiling.transposed().convolve(
                dy,
                (filters, memo),
                cast_slice_mut(out),
                &|_, _| {},
            )?;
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
