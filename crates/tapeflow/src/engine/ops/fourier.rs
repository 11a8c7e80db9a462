//! Discrete Fourier transforms of any length, computed in double precision. They need the feature
//! `fft`.

use super::pad::pad_by;
use super::require::require_at_least;
use crate::engine::error::ensure;
use crate::engine::graph::Raw;
use crate::engine::op::{
    Backward, Batch, Gradients, Keep, Op, Primitive, Several, Upstream, apply_built_in, compose,
};
use crate::*;

/// Transforms the axes at these `distances` from the last axis.
fn along(mut x: Tensor, distances: std::ops::Range<usize>, is_inverse: bool) -> Result<Tensor> {
    let rank = x.rank()?;
    ensure!(distances.end <= rank, Shape, "there are not {} axes to transform", distances.end);
    for distance in distances {
        let mut order: Vec<usize> = (0..rank).collect();
        order.swap(rank - 1 - distance, rank - 1);
        x = transpose(apply_built_in(Fourier { is_inverse }, transpose(x, &order)), order);
    }
    Ok(x)
}

/// `x`, with its last axes cut or filled with zeros to `sizes`.
fn fitted(x: Tensor, sizes: &[Dim]) -> Result<Tensor> {
    let shape = x.dynamic_shape();
    ensure!(sizes.len() <= x.rank()?, Shape, "there are not {} axes to transform", sizes.len());
    let sizes = [&shape[..shape.len() - sizes.len()], sizes].concat();
    let missing = |(old, new): (&Dim, &Dim)| [0.into(), (new.clone() - old.clone()).at_least(0)];
    let (paddings, zero): (Vec<_>, _) =
        (shape.iter().zip(&sizes).map(missing).collect(), zeros([], x.dtype()));
    Ok(slice(pad_by(x, &paddings, zero)?, vec![0; sizes.len()], &sizes[..]))
}

/// `x`, if there are `count` `lengths` and each is above 0.
fn require_lengths(x: Tensor, lengths: &DynamicShape, count: usize) -> Result<Tensor> {
    let complaint = format!("expected {count} lengths above 0");
    ensure!(lengths.len() == count, InvalidArgument, "{complaint}");
    lengths
        .iter()
        .try_fold(x, |x, len| require_at_least(x, len, 1, ErrorKind::InvalidArgument, &complaint))
}

/// The lengths, with the last replaced by the number of its frequencies that are not negative.
fn halved(lengths: &[Dim]) -> Vec<Dim> {
    let (last, others) = lengths.split_last().expect("a transform has an axis");
    [others, &[last.clone().over(2) + 1]].concat()
}

fn of_reals(x: Tensor, lengths: DynamicShape, count: usize) -> Result<Tensor> {
    let x = require_lengths(x, &lengths, count)?;
    let (kept, dtype) = (halved(&lengths), x.dtype().require(DType::is_floating)?.complex());
    let spectra = fitted(along(cast(fitted(x, &lengths)?, dtype), 0..1, false)?, &kept)?;
    along(spectra, 1..count, false)
}

fn to_reals(x: Tensor, lengths: DynamicShape, count: usize) -> Result<Tensor> {
    let x = require_lengths(x, &lengths, count)?;
    let half = along(fitted(x, &halved(&lengths))?, 1..count, true)?;
    let mirrored = fitted(half.slice(s![..., 1..]), &[(lengths[count - 1].clone() - 1).over(2)])?;
    Ok(math::real(along(concat([half, math::conj(reverse(mirrored, -1))], -1), 0..1, true)?))
}

macro_rules! transforms {
    ($(
        $count:literal, $axes:literal:
        $forward:ident $inverse:ident $of_reals:ident $to_reals:ident;
    )*) => {$(
        #[doc = concat!("The Fourier transform of complex `x` over ", $axes, ".")]
        #[track_caller]
        pub fn $forward(x: impl IntoTensor) -> Tensor {
            compose("FFT", [x.into_tensor()], |[x]| along(x, 0..$count, false))
        }

        #[doc = concat!("The inverse of [`", stringify!($forward), "`].")]
        #[track_caller]
        pub fn $inverse(x: impl IntoTensor) -> Tensor {
            compose("IFFT", [x.into_tensor()], |[x]| along(x, 0..$count, true))
        }

        #[doc = concat!("The Fourier transform of real `x` over ", $axes, ",")]
        /// cut or filled with zeros to `fft_length`. Along the last axis it has only the first
        /// `length / 2 + 1` frequencies.
        #[track_caller]
        pub fn $of_reals(x: impl IntoTensor, fft_length: impl IntoDynamicShape) -> Tensor {
            let lengths = fft_length.into();
            compose("RFFT", [x.into_tensor()], |[x]| of_reals(x, lengths, $count))
        }

        #[doc = concat!("The inverse of [`", stringify!($of_reals), "`].")]
        #[track_caller]
        pub fn $to_reals(x: impl IntoTensor, fft_length: impl IntoDynamicShape) -> Tensor {
            let lengths = fft_length.into();
            compose("IRFFT", [x.into_tensor()], |[x]| to_reals(x, lengths, $count))
        }
    )*};
}

transforms! {
    1, "its last axis": fft ifft rfft irfft;
    2, "its last two axes": fft2d ifft2d rfft2d irfft2d;
    3, "its last three axes": fft3d ifft3d rfft3d irfft3d;
}

/// The transform along the last axis.
#[derive(Debug, PartialEq, Eq, Hash)]
struct Fourier {
    is_inverse: bool,
}

impl Op for Fourier {
    fn name(&self) -> &'static str {
        if self.is_inverse { "IFFT" } else { "FFT" }
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        inputs[0].dtype().require(DType::is_complex)?;
        Ok(inputs[0].spec()?.clone().into())
    }

    #[cfg(not(feature = "fft"))]
    fn run(&self, _: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        Err(crate::engine::error::feature_is_off("fft"))
    }

    #[cfg(feature = "fft")]
    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        use super::{convert, softmax::row_len};

        let (len, mut wide) = (row_len(&inputs[0])?, convert(&inputs[0], DType::Complex128)?);
        tapeflow_kernels::fourier::transform(wide.values_mut()?, len, self.is_inverse);
        Ok(convert(&wide, inputs[0].dtype())?.into())
    }

    fn keeps(&self, _: usize) -> Keep {
        Keep::NOTHING
    }

    fn gradient(&self, _: &Backward, dy: Upstream) -> Result<Gradients> {
        let back = apply_built_in(Self { is_inverse: !self.is_inverse }, dy.first());
        let len = back.dim(-1).to_tensor(back.dtype());
        Ok(Some(if self.is_inverse { back / len } else { back * len }).into())
    }
}

impl Primitive for Fourier {
    fn batch(&self, op: &Batch) -> Result<Several<Tensor>> {
        op.leading(1)
    }

    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        Raw::new(self.name(), inputs).attr("Tcomplex", inputs[0].dtype()).gives(outputs)
    }
}
