//! Turning a position in a random stream, called a place, into a tensor.

use half::{bf16, f16};
use tapeflow_kernels::philox::{Philox, Unit, join};

use super::stream::{Stream, check_place, decode, key_counter_algorithm};
use crate::engine::error::ensure;
use crate::engine::graph::Raw;
use crate::engine::op::{Op, Primitive, Several, compose};
use crate::engine::ops::cast::largest_float;
use crate::engine::ops::dims::{Sizes, apply_shaped, product};
use crate::engine::ops::require::{require, require_broadcast};
use crate::engine::ops::rescale::from_units;
use crate::engine::ops::{convert, specs};
use crate::engine::tensor::{dispatch, like};
use crate::math::{abs, greater, is_finite, less_equal, logical_and, reduce_all};
use crate::{DType, DynamicShape, IntoTensor, Result, Shape, Tensor, TensorSpec, select};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Distribution {
    Uniform,
    Normal,
    TruncatedNormal,
    /// Integers from the whole range of their dtype.
    Bits,
}

impl Distribution {
    fn name(self) -> &'static str {
        match self {
            Self::Uniform => "RandomUniform",
            Self::Normal => "RandomNormal",
            Self::TruncatedNormal => "TruncatedNormal",
            Self::Bits => "RandomBits",
        }
    }
}

/// As [`draw`], after checking that the parameters describe a distribution. The importer calls
/// `draw` directly, since TensorFlow's raw ops accept any parameters.
#[track_caller]
pub(super) fn draw_checked(
    stream: Stream,
    distribution: Distribution,
    shape: DynamicShape,
    (a, b): (impl IntoTensor, impl IntoTensor),
    dtype: DType,
) -> Tensor {
    compose(distribution.name(), [like(a, dtype), like(b, dtype)], |[a, mut b]| {
        if dtype.is_floating() {
            let (is_ordered, complaint) = match distribution {
                Distribution::Uniform => {
                    (less_equal(&a, &b), "the bounds must be finite, with the lower one first")
                }
                _ => (
                    less_equal(0, &b),
                    "the mean and the deviation must be finite, and the deviation not negative",
                ),
            };
            let holds = logical_and(is_ordered, logical_and(is_finite(&a), is_finite(&b)));
            b = require(b, reduce_all(holds, ..), complaint);
        }
        Ok(draw(stream, distribution, shape, (a, b), dtype))
    })
}

/// Draws from a distribution with two parameters: its bounds, or its mean and deviation.
#[track_caller]
pub(crate) fn draw(
    stream: Stream,
    distribution: Distribution,
    shape: DynamicShape,
    (a, b): (impl IntoTensor, impl IntoTensor),
    dtype: DType,
) -> Tensor {
    compose(distribution.name(), [like(a, dtype), like(b, dtype)], |[a, b]| {
        if dtype.is_integer() && distribution == Distribution::Uniform {
            let place = stream.reserve(&product(&*shape))?;
            return Ok(apply_shaped(
                |shape| Sample { distribution, dtype, shape },
                [place, a, b],
                shape,
            ));
        }
        let standard = standard(stream, distribution, shape, dtype)?;
        let shape = standard.dynamic_shape();
        let [a, b] = [a, b].map(|parameter| require_broadcast(parameter, &shape, "a parameter"));
        let (a, b) = (a?, b?);
        if distribution != Distribution::Uniform {
            return Ok(standard * b + a);
        }
        // Bounds so far apart that their distance overflows are halved, and the result doubled.
        let is_wide = greater(abs(&b * 0.5 - &a * 0.5), largest_float(dtype) / 2.0);
        let unit = select(is_wide, like(2, dtype), 1);
        let (a, b) = (a / &unit, b / &unit);
        Ok(from_units(standard * (b - &a) + a, &unit))
    })
}

/// Draws with no parameters: from `[0, 1)`, from the standard normal distribution, or bits.
pub(crate) fn standard(
    stream: Stream,
    distribution: Distribution,
    shape: DynamicShape,
    dtype: DType,
) -> Result<Tensor> {
    match distribution {
        Distribution::Bits => dtype.require(|dtype| dtype.is_integer() && dtype.width() >= 4)?,
        _ => dtype.require(DType::is_floating)?,
    };
    let place = stream.reserve(&product(&*shape))?;
    Ok(apply_shaped(|shape| Sample { distribution, dtype, shape }, place, shape))
}

/// Takes a place in a stream and, for uniform integers, their bounds.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Sample {
    pub(crate) distribution: Distribution,
    dtype: DType,
    shape: Sizes,
}

impl Sample {
    fn floats<T: Unit>(&self, place: Philox, out: &mut [T]) {
        match self.distribution {
            Distribution::Normal => place.normal(out),
            Distribution::TruncatedNormal => place.truncated_normal(out),
            _ if T::WORDS == 1 => place.map(out, |bits: [_; 1]| T::from_words(&bits)),
            _ => place.map(out, |bits: [_; 2]| T::from_words(&bits)),
        }
    }

    fn integers(&self, place: Philox, bounds: &[Tensor], shape: &Shape) -> Result<Tensor> {
        let bound = |bound: &Tensor| -> Result<_> {
            Ok(bound.widened()?.find_map(|bound| bound.integer()).unwrap_or_default())
        };
        let (low, high) = match self.distribution {
            Distribution::Bits => (0, 1 << u64::BITS),
            _ => (bound(&bounds[0])?, bound(&bounds[1])?),
        };
        ensure!(low < high, InvalidArgument, "no integer is in {low}..{high}");
        // The span of all 64 bits wraps to 0.
        let span = (high - low) as u64;
        let pick = |bits: u64| (low as u64).wrapping_add(bits.checked_rem(span).unwrap_or(bits));
        let mut wide = Tensor::uninit(&TensorSpec::of(DType::U64, shape.clone()))?;
        match self.dtype.width() {
            8 => place.map(wide.values_mut()?, |[low, high]| pick(join(low, high))),
            _ => place.map(wide.values_mut()?, |[bits]| pick(bits.into())),
        }
        convert(&wide, self.dtype)
    }
}

impl Op for Sample {
    fn name(&self) -> &'static str {
        self.distribution.name()
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        check_place(&inputs[0])?;
        if self.dtype.is_integer() && self.distribution == Distribution::Uniform {
            let [_, low, high] = specs(inputs)?;
            let scalar = TensorSpec::of(self.dtype, Shape::SCALAR);
            scalar
                .check_fit(low, "the lower bound")
                .and(scalar.check_fit(high, "the upper bound"))?;
        }
        Ok(TensorSpec::of(self.dtype, self.shape.shape(inputs)?).into())
    }

    fn run(&self, inputs: &mut [Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (place, shape) = (decode(&inputs[0])?, &outputs[0].shape);
        if self.dtype.is_integer() {
            return Ok(self.integers(place, &inputs[1..], shape)?.into());
        }
        let mut out = Tensor::uninit(&TensorSpec::of(self.dtype.computed_as(), shape.clone()))?;
        // Rounding a wider uniform number could give 1, so half-precision dtypes draw only the bits
        // that they can hold.
        let fraction = |bits: u32, digits: u32| {
            (bits % (1 << (digits - 1))) as f32 / (1 << (digits - 1)) as f32
        };
        match (self.dtype, self.distribution) {
            (DType::F16, Distribution::Uniform) => {
                place.map(out.values_mut()?, |[bits]| fraction(bits, f16::MANTISSA_DIGITS))
            }
            (DType::BF16, Distribution::Uniform) => {
                place.map(out.values_mut()?, |[bits]| fraction(bits, bf16::MANTISSA_DIGITS))
            }
            _ => dispatch!(real, out.dtype(), T => self.floats::<T>(place, out.values_mut()?)),
        }
        Ok(convert(&out, self.dtype)?.into())
    }
}

impl Primitive for Sample {
    fn export(&self, inputs: &[Tensor], outputs: &[TensorSpec]) -> Result<Several<Tensor>> {
        let operands =
            [&[self.shape.vector(inputs)][..], &key_counter_algorithm(&inputs[0])].concat();
        let op = match self.distribution {
            Distribution::Uniform if self.dtype.is_integer() => {
                let drawn = match self.dtype {
                    narrow if narrow.width() < 4 => DType::I32,
                    wide => wide,
                };
                let bounds = [1, 2].map(|bound| crate::cast(&inputs[bound], drawn));
                let raw =
                    Raw::new("StatelessRandomUniformIntV2", [&operands[..], &bounds].concat());
                let spec = TensorSpec::of(drawn, outputs[0].shape.clone());
                return Ok(crate::cast(raw.attr("dtype", drawn).gives_one(spec), self.dtype).into());
            }
            Distribution::Uniform => "StatelessRandomUniformV2",
            Distribution::Normal => "StatelessRandomNormalV2",
            Distribution::TruncatedNormal => "StatelessTruncatedNormalV2",
            Distribution::Bits => "StatelessRandomUniformFullIntV2",
        };
        Raw::new(op, operands).attr("dtype", self.dtype).gives(outputs)
    }
}
