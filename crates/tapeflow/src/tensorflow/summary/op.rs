//! The op that writes a summary.

use super::file::EventFile;
use crate::engine::error::{bail, ensure};
use crate::engine::graph::token;
use crate::engine::op::{Op, Primitive, Several};
use crate::engine::ops::{convert, specs};
use crate::{DType, Result, Tensor, TensorSpec};

const BUCKETS: usize = 30;

#[derive(Debug, Clone, Copy)]
pub(super) enum Kind {
    Scalar,
    Histogram,
    Image,
}

/// Writes one summary. Its inputs are the value and the step.
#[derive(Debug)]
pub(super) struct WriteSummary {
    pub(super) file: EventFile,
    pub(super) kind: Kind,
    pub(super) name: String,
}

impl Op for WriteSummary {
    fn name(&self) -> &'static str {
        "WriteSummary"
    }

    fn infer(&self, inputs: &[Tensor]) -> Result<Several<TensorSpec>> {
        let [value, step] = specs(inputs)?;
        ensure!(!self.name.is_empty(), InvalidArgument, "a summary needs a name");
        ensure!(
            step.dtype.is_integer() && step.shape.rank() == 0,
            InvalidArgument,
            "a step is one integer"
        );
        let dtype = value.dtype.require(|dtype| dtype != DType::String && !dtype.is_complex())?;
        match self.kind {
            Kind::Scalar => ensure!(
                value.shape.len().is_none_or(|len| len == 1),
                Shape,
                "a scalar is one number"
            ),
            Kind::Histogram => {}
            Kind::Image => {
                let [_, height, width, channels] =
                    value.shape.of_rank("[count, height, width, channels]")?;
                ensure!(
                    dtype == DType::U8 || dtype.is_floating(),
                    DType,
                    "an image is u8 or floats"
                );
                ensure!(
                    matches!(channels, None | Some(1..=4)),
                    Shape,
                    "an image has 1 to 4 channels"
                );
                ensure!(
                    height != Some(0) && width != Some(0),
                    Shape,
                    "an image has at least one pixel"
                );
            }
        }
        Ok(token().1.into())
    }

    fn run(&self, inputs: &mut [Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        let (value, step) = (&inputs[0], inputs[1].integers()?[0]);
        let Self { file, kind, name } = self;
        let written = match kind {
            Kind::Scalar => {
                let value = convert(value, DType::F32)?.values()?[0];
                file.append(|log| log.scalar(name, step, value))
            }
            Kind::Histogram => {
                let buckets = buckets(convert(value, DType::F64)?.values()?);
                file.append(|log| log.histogram(name, step, &buckets))
            }
            Kind::Image => {
                let (sizes, pixels) = (value.dims()?, pixels(value)?);
                file.append(|log| log.images(name, step, &pixels, [sizes[1], sizes[2], sizes[3]]))
            }
        };
        written.map(|()| token().0.into())
    }

    fn has_effects(&self) -> bool {
        true
    }
}

impl Primitive for WriteSummary {
    fn runs_on_host(&self) -> bool {
        true
    }

    fn blocks_gradients(&self) -> bool {
        true
    }

    fn export(&self, _: &[Tensor], _: &[TensorSpec]) -> Result<Several<Tensor>> {
        bail!(Unsupported, "a summary cannot be exported; write it outside the exported function")
    }
}

/// The edges and the count of each bucket. As in TensorFlow, equal values fall in the last.
fn buckets(values: &[f64]) -> [[f64; 3]; BUCKETS] {
    let finite = || values.iter().copied().filter(|value| value.is_finite());
    let [low, high] = [f64::min, f64::max].map(|pick| finite().reduce(pick).unwrap_or(0.0));
    // Dividing first keeps the widest range from overflowing.
    let scaled = |value: f64| value / BUCKETS as f64;
    let width = scaled(high) - scaled(low);
    let edge = |index: usize| scaled(low) * (BUCKETS - index) as f64 + scaled(high) * index as f64;
    let mut buckets = std::array::from_fn(|index| [edge(index), edge(index + 1), 0.0]);
    for value in finite() {
        let share = if width > 0.0 { (scaled(value) - scaled(low)) / width } else { 1.0 };
        buckets[((share * BUCKETS as f64) as usize).min(BUCKETS - 1)][2] += 1.0;
    }
    buckets
}

fn pixels(images: &Tensor) -> Result<Vec<u8>> {
    match images.dtype() {
        DType::U8 => images.to_vec(),
        _ => Ok(convert(images, DType::F32)?
            .values()?
            .iter()
            .map(|x: &f32| (x * 255.5) as u8)
            .collect()),
    }
}
