//! Resizing one axis by a kernel of any width: each new pixel is a weighted sum of a span of old
//! ones. The weights are worked out in `f32`, as TensorFlow's are.

use std::f64::consts::PI;

use crate::engine::device::on_host;
use crate::engine::ops::cast::cast_if_needed;
use crate::engine::ops::create::iota;
use crate::math::*;
use crate::{DType, Dim, Result, Tensor, cast, clip_by_value, expand_dims, gather, keep_dims};
use crate::{select, zeros_like};

#[derive(Clone, Copy)]
pub(crate) enum Kernel {
    /// With this radius.
    Lanczos(u8),
    Gaussian,
    Box,
    Triangle,
    KeysCubic,
    MitchellCubic,
}

impl Kernel {
    fn radius(self) -> f64 {
        match self {
            Self::Lanczos(radius) => radius.into(),
            Self::Gaussian => 1.5,
            Self::Box | Self::Triangle => 1.0,
            Self::KeysCubic | Self::MitchellCubic => 2.0,
        }
    }

    /// The weight at each distance `x`.
    fn at(self, x: Tensor) -> Tensor {
        let radius = self.radius();
        let cubics = |near, far| {
            let [near, far] = [near, far].map(|factors: [f64; 4]| {
                factors.into_iter().fold(zeros_like(&x), |sum, factor| sum * &x + factor)
            });
            select(less(&x, 1), near, far)
        };
        let inside = match self {
            Self::Lanczos(_) => {
                let angle = &x * PI;
                let weight = sin(&angle) * sin(&angle / radius) * radius / square(angle);
                select(less_equal(&x, 1e-3), 1, weight)
            }
            Self::Gaussian => exp(square(&x) * -2),
            Self::Box => (sign(0.5 - &x) + 1) / 2,
            Self::Triangle => 1 - &x,
            Self::KeysCubic => cubics([1.5, -2.5, 0.0, 1.0], [-0.5, 2.5, -4.0, 2.0]),
            Self::MitchellCubic => cubics(
                [7.0 / 6.0, -2.0, 0.0, 8.0 / 9.0],
                [-7.0 / 18.0, 2.0, -10.0 / 3.0, 16.0 / 9.0],
            ),
        };
        select(less(x, radius), inside, 0)
    }
}

/// `0..len` as `f32`.
pub(super) fn counting(len: &Dim) -> Tensor {
    cast(iota(len), DType::F32)
}

/// `images` with `size` pixels along `axis`, after that has been scaled and then translated.
pub(crate) fn scaled(
    images: Tensor,
    axis: usize,
    size: &Dim,
    [scale, translation]: [Tensor; 2],
    kernel: Kernel,
    antialias: bool,
) -> Result<Tensor> {
    let old = images.dim(axis as isize);
    let (pixels, weights) = on_host(|| {
        let (step, len) = (reciprocal(scale), old.to_tensor(DType::F32));
        let stretch = if antialias { maximum(&step, 1) } else { crate::constant(1f32) };
        let reach = &stretch * kernel.radius();
        let centres = expand_dims((counting(size) + 0.5) * &step - step * translation, 1);
        let span = Dim::from(cast(minimum(ceil(&reach) * 2 + 1, &len), DType::I64));
        let pixels = maximum(ceil(&centres - reach - 0.5), 0) + counting(&span);
        let is_inside = logical_and(greater_equal(&centres, 0), less_equal(&centres, &len));
        let weights = kernel.at(abs((&pixels + 0.5 - centres) * reciprocal(stretch)));
        let weights = select(logical_and(is_inside, less(&pixels, len)), weights, 0);
        (pixels, divide_no_nan(&weights, reduce_sum(&weights, keep_dims(1))))
    });
    Ok(weighted(images, axis, pixels, weights))
}

/// `images` with `size` pixels along `axis`, each the mean of the part that it covers.
pub(super) fn by_area(images: Tensor, axis: usize, size: &Dim, aligns: bool) -> Result<Tensor> {
    let (pixels, weights) = on_host(|| {
        let [old, new] = [&images.dim(axis as isize), size].map(|own| own.to_tensor(DType::F32));
        let fewer = cast(logical_and(greater(&new, 1), aligns), DType::F32);
        let step = (old - &fewer) / (new - fewer);
        let [start, end] = [0, 1].map(|edge| expand_dims((counting(size) + edge) * &step, 1));
        let pixels = floor(&start) + counting(&cast(ceil(&step) + 1, DType::I64).into());
        let covered = minimum(end, &pixels + 1) - maximum(start, &pixels);
        (pixels, maximum(covered, 0) / step)
    });
    Ok(weighted(images, axis, pixels, weights))
}

/// `pixels` and `weights` have a row for each new pixel. One past the edge is that at the edge.
fn weighted(images: Tensor, axis: usize, pixels: Tensor, weights: Tensor) -> Tensor {
    let last = (images.dim(axis as isize) - 1).to_tensor(DType::I64);
    let pixels = on_host(|| clip_by_value(cast(pixels, DType::I64), 0, last));
    let weights = cast_if_needed(weights, images.dtype());
    let weights = (axis..3).fold(weights, |weights, _| expand_dims(weights, -1));
    reduce_sum(multiply_no_nan(gather(images, pixels, axis as isize), weights), axis + 1)
}
