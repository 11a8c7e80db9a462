//! The values that the sweep tries.

use super::Promise;
use crate::prelude::*;

/// What a dtype can hold.
pub(super) struct Range {
    pub(super) largest: f64,
    /// The least positive normal number.
    least: f64,
    /// The error of a result near 0. Kernels treat the denormals of `f32` as 0.
    pub(super) resolution: f64,
    /// The relative error of a result, which in half precision is rounded once.
    pub(super) precision: f64,
}

impl Range {
    pub(super) fn of(dtype: DType) -> Self {
        let (largest, least, resolution, precision) = match dtype {
            DType::F16 => (65504.0, 6.2e-5, 6e-8, 1e-3),
            DType::BF16 => (3.38e38, 1.2e-38, 1e-36, 8e-3),
            _ => (3.4e38, 1.2e-38, 1e-36, 2e-5),
        };
        Self { largest, least, resolution, precision }
    }

    /// The square of the second underflows, and that of the last but one overflows.
    fn scales(&self) -> [f64; 6] {
        let Self { least, largest, .. } = *self;
        [least * 1e3, least.powf(0.6), 1.0, 30.0, largest.powf(0.6), largest * 0.95]
    }
}

#[derive(Clone, Copy)]
pub(super) enum Input {
    /// A vector that takes each of a list of sizes, with either sign, beside each of another's.
    Grid,
    /// The positive half of a grid.
    PositiveGrid,
    /// An array of this shape, at each scale.
    Any(&'static [usize]),
    /// The same, of positive numbers.
    Positive(&'static [usize]),
    /// An array of ordinary numbers, such as weights.
    Ordinary(&'static [usize]),
    /// An array of numbers from 0 to 1, with both ends among them.
    Labels(&'static [usize]),
}

impl Input {
    pub(super) fn is_elementwise(self) -> bool {
        matches!(self, Self::Grid | Self::PositiveGrid)
    }

    fn is_scaled(self) -> bool {
        matches!(self, Self::Any(_) | Self::Positive(_))
    }

    /// The shape, where a grid has `len` points.
    pub(super) fn dims(self, len: usize) -> Vec<usize> {
        match self {
            Self::Grid | Self::PositiveGrid => vec![len],
            Self::Any(dims) | Self::Positive(dims) | Self::Ordinary(dims) | Self::Labels(dims) => {
                dims.to_vec()
            }
        }
    }

    fn draw(self, scale: f64, signs: Signs, rng: &mut fastrand::Rng) -> Vec<f64> {
        let mut element = || {
            let size = scale * if signs == Signs::Equal { 0.7 } else { 0.25 + 0.75 * rng.f64() };
            match (self, signs) {
                (Self::Labels(_), _) => [0.0, 1.0, 0.25, 0.5][rng.usize(..4)],
                (Self::Positive(_), _) | (_, Signs::Equal | Signs::Positive) => size,
                (_, Signs::Negative) => -size,
                (_, Signs::Mixed) => size * f64::from(rng.i8(0..2) * 2 - 1),
            }
        };
        (0..self.dims(0).iter().product()).map(|_| element()).collect()
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Signs {
    Mixed,
    Positive,
    Negative,
    Equal,
}

/// The elements of each input, which the dtype holds exactly.
pub(super) struct Case {
    pub(super) name: String,
    pub(super) values: Vec<Vec<f64>>,
    pub(super) is_infinite: bool,
}

impl Case {
    fn new(name: String, values: Vec<Vec<f64>>, dtype: DType) -> Self {
        let rounded = |own: Vec<f64>| tf::cast(tf::cast(own, dtype), DType::F64).to_vec().unwrap();
        let is_infinite = values.iter().flatten().any(|value| value.is_infinite());
        Self { name, values: values.into_iter().map(rounded).collect(), is_infinite }
    }
}

/// Positive numbers below 1 that every dtype holds.
pub(super) fn weights(len: usize) -> Vec<f64> {
    let mut rng = fastrand::Rng::with_seed(len as u64);
    (0..len).map(|_| f64::from(rng.u8(32..128)) / 128.0).collect()
}

pub(super) fn cases(inputs: &[Input], dtype: DType, promise: Promise) -> Vec<Case> {
    let range = Range::of(dtype);
    let mut scales = range.scales().to_vec();
    if !promise.reaches_the_end && dtype != DType::F16 {
        scales[5] /= 1e3;
    }
    let all =
        if inputs[0].is_elementwise() { grids(inputs, scales) } else { arrays(inputs, scales) };
    let cases = all.into_iter().map(|(name, values)| Case::new(name, values, dtype));
    cases.filter(|case| promise.has_limit || !case.is_infinite).collect()
}

type Named = (String, Vec<Vec<f64>>);

/// All finite points together, and then each in which one input is infinite.
fn grids(inputs: &[Input], scales: Vec<f64>) -> Vec<Named> {
    let sizes = [scales, vec![0.01, 0.3, 0.9, 2.5, 5.0, 11.0, 88.0, 300.0]].concat();
    let axis = |input: Input, sizes: &[f64]| match input {
        Input::Grid => sizes.iter().flat_map(|&size| [size, -size]).collect(),
        _ => sizes.to_vec(),
    };
    let grid = |infinite: Option<usize>| {
        let mut points = vec![Vec::new()];
        for (index, &input) in inputs.iter().enumerate() {
            let own = axis(input, if infinite == Some(index) { &[f64::INFINITY] } else { &sizes });
            let longer = |point: &[f64]| own.iter().map(|&x| [point, &[x]].concat()).collect();
            points = points.iter().flat_map(|point| -> Vec<_> { longer(point) }).collect();
        }
        let column = |index: usize| points.iter().map(|point| point[index]).collect();
        ("at".to_owned(), (0..inputs.len()).map(column).collect())
    };
    [None].into_iter().chain((0..inputs.len()).map(Some)).map(grid).collect()
}

/// Each scale for each input alone and for all together, and then one infinite element in each.
fn arrays(inputs: &[Input], scales: Vec<f64>) -> Vec<Named> {
    let (mut cases, mut rng) = (Vec::new(), fastrand::Rng::with_seed(1));
    let scaled: Vec<_> = (0..inputs.len()).filter(|&index| inputs[index].is_scaled()).collect();
    let mut draw = |chosen: &[usize], scale: f64, signs: Signs| {
        let own = |(index, input): (usize, &Input)| match chosen.contains(&index) {
            true => input.draw(scale, signs, &mut rng),
            false => input.draw(1.0, Signs::Mixed, &mut rng),
        };
        inputs.iter().enumerate().map(own).collect::<Vec<_>>()
    };
    for chosen in scaled.chunks(1).chain((scaled.len() > 1).then_some(&scaled[..])) {
        for &scale in &scales {
            for signs in [Signs::Mixed, Signs::Positive, Signs::Negative, Signs::Equal] {
                let name = format!("{signs:?} inputs {chosen:?} near {scale:.0e}");
                cases.push((name, draw(chosen, scale, signs)));
            }
        }
    }
    for index in scaled {
        let ends = if matches!(inputs[index], Input::Any(_)) { 2 } else { 1 };
        for &end in &[f64::INFINITY, f64::NEG_INFINITY][..ends] {
            let mut values = draw(&[], 1.0, Signs::Mixed);
            let middle = values[index].len() / 2;
            values[index][middle] = end;
            cases.push((format!("{end} in input {index}"), values));
        }
    }
    cases
}
