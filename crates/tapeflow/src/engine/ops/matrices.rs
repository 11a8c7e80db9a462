//! The diagonals of matrices.

use std::ops::RangeInclusive;

use super::create::iota;
use super::require::{require_at_least, require_shape};
use crate::engine::error::{ensure, error};
use crate::engine::op::compose;
use crate::engine::tensor::{alike, like};
use crate::*;

/// Keeps the main diagonal of each matrix of `x`, with `lower` diagonals below it and `upper` above
/// it, and makes the rest zeros. A negative count keeps all the diagonals on its side.
#[track_caller]
pub fn band_part(x: impl IntoTensor, lower: impl IntoTensor, upper: impl IntoTensor) -> Tensor {
    compose(
        "BandPart",
        [x.into_tensor(), lower.into_tensor(), upper.into_tensor()],
        |[x, lower, upper]| {
            let [rows, cols] = sides(&x)?;
            let below = expand_dims(iota(&rows), 1) - iota(&cols);
            let within = |distance: Tensor, count: Tensor| -> Result<_> {
                count.dtype().require(DType::is_integer)?;
                count.shape()?.of_rank::<0>("one count of diagonals")?;
                let count = cast(count, DType::I64);
                Ok(logical_or(less(&count, 0), less_equal(distance, count)))
            };
            let is_kept = logical_and(within(below.clone(), lower)?, within(-below, upper)?);
            Ok(select(is_kept, &x, zeros([], x.dtype())))
        },
    )
}

pub(super) fn sides(x: &Tensor) -> Result<[Dim; 2]> {
    ensure!(x.rank()? >= 2, Shape, "a matrix has at least two axes");
    Ok([x.dim(-2), x.dim(-1)])
}

/// The choices of [`diag_with`], [`diag_part_with`] and [`set_diag_with`].
///
/// Several diagonals are stored as the rows of a matrix, the highest first. A short diagonal above
/// the main one is padded at its start, and a short one below it at its end.
#[derive(Debug, Clone)]
pub struct DiagOptions {
    k: RangeInclusive<i64>,
    /// Whether short diagonals are padded at the start: those above the main one, and those below.
    pub(crate) pads_start: [bool; 2],
    /// What fills out short diagonals, or the rest of a matrix.
    pub(crate) padding: Option<Tensor>,
    /// The rows and the columns of a new matrix, unless they are the fewest that will do.
    pub(crate) sides: [Option<Dim>; 2],
}

impl Default for DiagOptions {
    fn default() -> Self {
        Self { k: 0..=0, pads_start: [true, false], padding: None, sides: [None, None] }
    }
}

impl DiagOptions {
    /// The diagonals, counted upwards from the main one. By default, only the main one.
    pub fn k(self, k: RangeInclusive<i64>) -> Self {
        Self { k, ..self }
    }

    fn padding(&self, dtype: DType) -> Tensor {
        self.padding.clone().unwrap_or_else(|| zeros([], dtype))
    }
}

/// Some diagonals of a matrix.
struct Band {
    low: i64,
    high: i64,
    pads_start: [bool; 2],
    sides: [Tensor; 2],
}

impl Band {
    fn new(options: &DiagOptions, sides: &[Dim; 2]) -> Result<Self> {
        let (low, high) = (*options.k.start(), *options.k.end());
        let complaint = format!("the matrix has no diagonals {low}..={high}");
        let is_range = low <= high && low.saturating_neg().max(high) <= i32::MAX.into();
        ensure!(is_range, InvalidArgument, "{complaint}");
        let reaching = |side: &Dim, k: i64| match side.to_tensor(DType::I64) {
            count if k <= 1 => Ok(count),
            count => require_at_least(count, side, k, ErrorKind::InvalidArgument, &complaint),
        };
        let sides = [reaching(&sides[0], -low)?, reaching(&sides[1], high)?];
        Ok(Self { low, high, pads_start: options.pads_start, sides })
    }

    /// The length of the longest of the diagonals from `low` to `high`.
    fn len(&self, low: &Tensor, high: &Tensor) -> Tensor {
        maximum(minimum(&self.sides[0] + minimum(high, 0), &self.sides[1] - maximum(low, 0)), 0)
    }

    fn longest(&self) -> Tensor {
        self.len(&constant(self.low), &constant(self.high))
    }

    /// Where each of `diagonals` starts in its row.
    fn start(&self, diagonals: &Tensor) -> Tensor {
        let is_padded = select(greater(diagonals, 0), self.pads_start[0], self.pads_start[1]);
        select(is_padded, self.longest() - self.len(diagonals, diagonals), 0)
    }

    /// The shape that the diagonals have together.
    fn packed(&self) -> Vec<Dim> {
        (self.low < self.high)
            .then(|| (self.high - self.low + 1).into())
            .into_iter()
            .chain([self.longest().into()])
            .collect()
    }
}

/// The elements at `places` among the last `axes` axes of `x`, or `padding` where a place is -1.
fn pick(x: &Tensor, axes: usize, places: Tensor, padding: Tensor) -> Tensor {
    let shape = x.dynamic_shape();
    let (batch, own) = shape.split_at(shape.len() - axes);
    let with = |last: Dim| DynamicShape::from(&[batch, &[last]].concat()[..]);
    gather(
        concat([fill(with(1.into()), padding), reshape(x, with(super::dims::product(own)))], -1),
        places + 1,
        -1,
    )
}

/// The matrices that have the last axis of `diagonal` on their main diagonal, and zeros elsewhere.
#[track_caller]
pub fn diag(diagonal: impl IntoTensor) -> Tensor {
    diag_with(diagonal, DiagOptions::default())
}

/// As [`diag`], with options.
#[track_caller]
pub fn diag_with(diagonal: impl IntoTensor, options: DiagOptions) -> Tensor {
    compose("Diag", [diagonal.into_tensor()], |[diagonal]| {
        let (low, high, shape) = (*options.k.start(), *options.k.end(), diagonal.dynamic_shape());
        let batch = shape.len().checked_sub(1 + usize::from(low < high));
        let batch =
            &shape[..batch.ok_or_else(|| error!(Shape, "the diagonals have too few axes"))?];
        let beyond = [high.saturating_neg().max(0), low.max(0)];
        let side = |axis: usize| match &options.sides {
            [None, None] => diagonal.dim(-1) + beyond[0].max(beyond[1]),
            sides => sides[axis].clone().unwrap_or_else(|| diagonal.dim(-1) + beyond[axis]),
        };
        let blank =
            fill(&[batch, &[side(0), side(1)]].concat()[..], options.padding(diagonal.dtype()));
        Ok(set_diag_with(blank, diagonal, options.clone()))
    })
}

/// `x`, with the last axis of `diagonal` on the main diagonal of each matrix.
#[track_caller]
pub fn set_diag(x: impl IntoTensor, diagonal: impl IntoTensor) -> Tensor {
    set_diag_with(x, diagonal, DiagOptions::default())
}

/// As [`set_diag`], with options.
#[track_caller]
pub fn set_diag_with(
    x: impl IntoTensor,
    diagonal: impl IntoTensor,
    options: DiagOptions,
) -> Tensor {
    compose("SetDiag", alike(x, diagonal), |[x, diagonal]| {
        let sides = sides(&x)?;
        let (band, shape) = (Band::new(&options, &sides)?, x.dynamic_shape());
        let expected = [&shape[..shape.len() - 2], &band.packed()].concat();
        let diagonal = require_shape(diagonal, &expected, "the diagonals")?;
        let (rows, cols) = (expand_dims(iota(&sides[0]), 1), iota(&sides[1]));
        let own = &cols - &rows;
        let is_inside = logical_and(greater_equal(&own, band.low), less_equal(&own, band.high));
        let places = (like(band.high, DType::I64) - &own) * band.longest()
            + minimum(rows, cols)
            + band.start(&own);
        let values = pick(
            &diagonal,
            band.packed().len(),
            select(&is_inside, places, -1),
            zeros([], x.dtype()),
        );
        Ok(select(is_inside, values, x))
    })
}

/// The main diagonal of each matrix.
#[track_caller]
pub fn diag_part(x: impl IntoTensor) -> Tensor {
    diag_part_with(x, DiagOptions::default())
}

/// As [`diag_part`], with options.
#[track_caller]
pub fn diag_part_with(x: impl IntoTensor, options: DiagOptions) -> Tensor {
    compose("DiagPart", [x.into_tensor()], |[x]| {
        let band = Band::new(&options, &sides(&x)?)?;
        let own = expand_dims(range(band.high, band.low - 1, -1), 1);
        let along = iota(&band.longest().into()) - band.start(&own);
        let is_inside = logical_and(greater_equal(&along, 0), less(&along, band.len(&own, &own)));
        let places = (&along - minimum(&own, 0)) * &band.sides[1] + along + maximum(own, 0);
        Ok(pick(
            &x,
            2,
            reshape(select(is_inside, places, -1), &band.packed()[..]),
            options.padding(x.dtype()),
        ))
    })
}

/// The sum of the main diagonal of each matrix.
#[track_caller]
pub fn trace(x: impl IntoTensor) -> Tensor {
    reduce_sum(diag_part(x), -1)
}
