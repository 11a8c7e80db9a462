//! Holds ops, losses and layers in `f16`, `bf16` and `f32`, with their gradients, against `f64` on
//! tiny, huge and infinite inputs. The reference for an infinity is the limit of ever larger
//! numbers.

mod inputs;
mod table;

use inputs::{Case, Input, Range};

use crate::prelude::*;

/// A function, with the inputs that it is tried on.
struct Entry {
    source: &'static str,
    inputs: Vec<Input>,
    function: fn(&[Tensor]) -> Result<Tensor>,
    promise: Promise,
}

/// How much of an entry is checked.
#[derive(Clone, Copy)]
struct Promise {
    /// The error that a value may have however small it is, since it is a difference from 1.
    value_floor: f64,
    /// The same, for a gradient.
    gradient_floor: f64,
    /// Whether the gradient's terms cancel, and so its floor grows with each large input.
    floor_grows: bool,
    /// Whether the value is its limit at an infinite input.
    has_limit: bool,
    /// Whether the gradient is too.
    has_gradient_limit: bool,
    /// Whether inputs of 32 bits' range may be so large that the sum of two is not.
    reaches_the_end: bool,
}

/// The value, and then the gradients of the inputs and of the variables that were read.
type Answers = Vec<Vec<f64>>;

impl Entry {
    /// `jitter` scales each input, and each of the result's gradients.
    fn answers(
        &self,
        values: &[Vec<f64>],
        dtype: DType,
        mut jitter: impl FnMut(f64) -> f64,
    ) -> Result<Answers> {
        let mut tensor = |values: &[f64], dims: &[usize]| {
            let values: Vec<_> = values.iter().map(|&value| jitter(value)).collect();
            Tensor::from_vec(values, dims).map(|x| tf::cast(x, dtype))
        };
        let dims = self.inputs.iter().zip(values).map(|(input, own)| input.dims(own.len()));
        let inputs = values.iter().zip(dims).map(|(own, dims)| tensor(own, &dims));
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        let tape = watching(&inputs);
        let y = (self.function)(&inputs)?;
        let mut dy = inputs::weights(y.dims()?.iter().product());
        if self.inputs[0].is_elementwise() {
            dy.fill(1.0);
        }
        let dy = tf::cast(tensor(&dy, y.dims()?)?, y.dtype());
        let variables = tape.watched_variables();
        let (of_inputs, of_variables) =
            tape.gradient_with(&y, &dy, (tf::or_zeros(&inputs), tf::or_zeros(&variables)))?;
        let all = [vec![y], of_inputs, of_variables].concat();
        all.iter().map(|x| tf::cast(x, DType::F64).to_vec()).collect()
    }

    /// Says what is wrong first, if anything is, and counts the numbers that were compared.
    fn check(&self, case: &Case, dtype: DType, compared: &mut usize) -> Result<Option<String>> {
        /// A few roundings of `f32`. What these change in the result is no fault of the op.
        const JITTER: f64 = 1e-6;
        let exact = |infinity: f64, jitter: &mut dyn FnMut(f64) -> f64| {
            self.answers(&case.values, DType::F64, |x| jitter(x.clamp(-infinity, infinity)))
        };
        let (expected, mut rng) = (exact(1e75, &mut |x| x)?, fastrand::Rng::with_seed(0));
        let nearer = if case.is_infinite { exact(1e50, &mut |x| x)? } else { expected.clone() };
        let mut jitter = |x| x * (1.0 + JITTER * (2.0 * rng.f64() - 1.0));
        let jittered = [exact(1e75, &mut jitter)?, exact(1e75, &mut jitter)?];
        let found = self.answers(&case.values, dtype, |x| x)?;

        let (range, promise) = (Range::of(dtype), self.promise);
        let is_elementwise = self.inputs[0].is_elementwise();
        let parts = if case.is_infinite && !promise.has_gradient_limit { 1 } else { found.len() };
        let size = |own: &Vec<f64>| own.iter().fold(1f64, |most, x| most.max(x.abs()));
        let growth = if promise.floor_grows { case.values.iter().map(size).product() } else { 1.0 };
        let gradient_floor = promise.gradient_floor * growth;
        // Gradients are computed in `f32`, and may need the value.
        let overflows = |value: &f64| !case.is_infinite && value.abs() > f32::MAX.into();
        let is_lost = |index: usize| match is_elementwise {
            true => overflows(&expected[0][index]),
            false => expected[0].iter().any(overflows),
        };
        for part in 0..parts {
            let fitting = expected[part].iter().map(|x| x.abs()).filter(|&x| x <= range.largest);
            // Sums err in proportion to their largest terms.
            let peak = if is_elementwise { 0.0 } else { fitting.fold(0.0, f64::max) };
            let floor = if part == 0 { promise.value_floor } else { gradient_floor };
            for (index, (&found, &expected)) in found[part].iter().zip(&expected[part]).enumerate()
            {
                let from = |other: &Answers| (other[part][index] - expected).abs();
                let slack = range.precision * expected.abs()
                    + 4.0 * (from(&jittered[0]) + from(&jittered[1]))
                    + (4e-6 * peak).max(floor).max(range.resolution);
                let is_unbounded = expected.abs() > 2.0 * range.largest
                    || expected / nearer[part][index] > 1.2 && expected.abs() > 1.0;
                let is_right = if part > 0 && is_lost(index) {
                    continue;
                } else if is_unbounded && part == 0 && slack < expected.abs() {
                    // Terms that overflow to both sides leave no sign.
                    let has_sign = case.is_infinite || promise.reaches_the_end;
                    found == f64::INFINITY.copysign(expected) || !has_sign && !found.is_finite()
                } else if expected.abs() + slack <= range.largest && from(&nearer) <= slack {
                    (found - expected).abs() <= slack
                } else {
                    continue;
                };
                *compared += 1;
                if !is_right {
                    let at: Vec<_> = match is_elementwise {
                        true => case.values.iter().map(|own| own[index] as f32).collect(),
                        false => Vec::new(),
                    };
                    let (source, name) = (self.source, &case.name);
                    return Ok(Some(format!(
                        "{source} in {dtype}, {name} {at:?}: answer {part} has {found:e} at {index}, \
                         not {expected:e}"
                    )));
                }
            }
        }
        Ok(None)
    }
}

fn sweep(dtype: DType) {
    let mut failures = Vec::new();
    for entry in table::entries() {
        let mut compared = 0;
        for case in inputs::cases(&entry.inputs, dtype, entry.promise) {
            let failed =
                |error| Some(format!("{} in {dtype}, {}: {error}", entry.source, case.name));
            failures.extend(entry.check(&case, dtype, &mut compared).unwrap_or_else(failed));
        }
        assert!(compared >= 8 || !failures.is_empty(), "{} is hardly checked", entry.source);
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn what_fits_f16_is_right() {
    sweep(DType::F16);
}

#[test]
fn what_fits_bf16_is_right() {
    sweep(DType::BF16);
}

#[test]
fn what_fits_f32_is_right() {
    sweep(DType::F32);
}
