//! Spreading the values of an image over their range.

use super::effect::{Effect, Span, effect};
use crate::engine::error::ensure;
use crate::engine::ops::create::iota;
use crate::keras::builder::known_size;
use crate::keras::config::options::Options;
use crate::{
    DType, Dim, PadMode, Result, Tensor, abs, add_n, cast, clip_by_value, constant, cumsum, floor,
    gather,
};
use crate::{
    greater, keep_dims, math, maximum, minimum, ones_like, pad_with, reduce_max, reduce_min,
};
use crate::{reduce_sum, reshape, round, s, select, stop_gradient};

const LEVELS: usize = 256;

pub(super) fn auto_contrast(options: &Options) -> Result<Effect> {
    let values = Span::of_values(options)?;
    effect(move |x, _| {
        let (low, high) = (reduce_min(&x, keep_dims([1, 2])), reduce_max(&x, keep_dims([1, 2])));
        let shares = math::divide_no_nan(&x - &low, &high - &low);
        Ok(select(greater(high, low), values.clip(shares * values.width() + values.0), x))
    })
}

/// How often each of `bins` occurs in each of `count` histograms. A cell is a histogram's number
/// times `bins`, plus a bin.
fn histograms(cells: &Tensor, count: Dim, bins: usize) -> Tensor {
    let ones = ones_like(cast(cells, DType::F32));
    reshape(math::unsorted_segment_sum(ones, cells, count.clone() * bins), [count, bins.into()])
}

fn numbers(count: &Dim) -> Tensor {
    cast(iota(count), DType::I64)
}

/// As in Keras, each channel has one histogram for the whole batch.
pub(super) fn equalization(options: &Options) -> Result<Effect> {
    let (values, bins) = (Span::of_values(options)?, options.or("bins", LEVELS)?);
    ensure!((1..=1 << 16).contains(&bins), Unsupported, "a histogram cannot have {bins} bins");
    effect(move |x, _| {
        values.rescaled(x, 255.0, |x| {
            let bin =
                cast(clip_by_value(stop_gradient(&x) * (bins - 1) / 255, 0, bins - 1), DType::I64);
            let cells = bin + numbers(&x.dim(3)) * bins;
            let totals = cumsum(histograms(&cells, x.dim(3), bins), 1);
            let all = totals.slice(s![.., -1..]);
            let first = reduce_min(select(greater(&totals, 0), &totals, &all), keep_dims(1));
            let levels = round(math::divide_no_nan((totals - &first) * 255, &all - &first));
            let equalized = gather(reshape(clip_by_value(levels, 0, 255), [-1]), cells, 0);
            Ok(select(reshape(greater(all, first), [-1]), cast(equalized, x.dtype()), x))
        })
    })
}

/// Each tile has a histogram whose peaks are cut off. A pixel mixes what the four tiles around it
/// make of its value.
pub(super) fn adaptive_equalization(options: &Options) -> Result<Effect> {
    let (values, limit) = (Span::of_values(options)?, options.or("clip_limit", 4.0)?);
    let grid = options.sizes("tile_grid_size", 2, &[8])?;
    effect(move |x, _| {
        let sizes = [known_size(&x, 1)?, known_size(&x, 2)?];
        ensure!(
            sizes.iter().zip(&grid).all(|(&size, &own)| own <= size && size <= 1 << 16),
            Shape,
            "the tiles do not fit the image"
        );
        let tile = [0, 1].map(|axis| sizes[axis].div_ceil(grid[axis]));
        let (tiles, area) = (grid[0] * grid[1], (tile[0] * tile[1]) as f64);
        let along = |axis: usize, len: usize, value: &dyn Fn(usize) -> f64| {
            let shape = if axis == 0 { [1, len, 1, 1] } else { [1, 1, len, 1] };
            reshape(constant((0..len).map(value).collect::<Vec<_>>()), shape)
        };
        values.rescaled(x, 255.0, |x| {
            let (batch, channels) = (x.dim(0), x.dim(3));
            let planes = reshape(
                numbers(&(batch.clone() * &channels)),
                [batch.clone(), 1.into(), 1.into(), channels.clone()],
            );
            let cells = |levels: &Tensor, row: Tensor, column: Tensor| {
                (&planes * tiles + cast(row * grid[1] + column, DType::I64)) * LEVELS + levels
            };
            let levels = cast(clip_by_value(stop_gradient(&x), 0, 255), DType::I64);
            let margin = |axis: usize| [0, tile[axis] * grid[axis] - sizes[axis]];
            let padded =
                pad_with(&levels, [[0, 0], margin(0), margin(1), [0, 0]], PadMode::Symmetric);
            let [row, column] = [0, 1]
                .map(|axis| along(axis, tile[axis] * grid[axis], &|at| (at / tile[axis]) as f64));
            let mut counts =
                histograms(&cells(&padded, row, column), batch * channels * tiles, LEVELS);
            if limit > 0.0 {
                let cut = minimum(&counts, limit * area / LEVELS as f64);
                counts = reduce_sum(counts - &cut, keep_dims(1)) / LEVELS + cut;
            }
            let totals = cumsum(counts, 1);
            let least = totals.slice(s![.., ..1]);
            let rest = select(math::equal(&least, area), 1, area - &least);
            let maps = reshape(clip_by_value((totals - least) * 255 / rest, 0, 255), [-1]);

            // A pixel's place among the middles of the tiles.
            let place =
                |axis: usize| along(axis, sizes[axis], &|at| at as f64 / tile[axis] as f64 - 0.5);
            let neighbour = |axis: usize, step: i32| {
                let (place, own) = (place(axis), floor(place(axis)) + step);
                let share = cast(maximum(1 - abs(place - &own), 0), DType::F32);
                (clip_by_value(own, 0, grid[axis] - 1), share)
            };
            let corners = [[0, 0], [0, 1], [1, 0], [1, 1]].map(|[down, across]| {
                let ((row, of_row), (column, of_column)) =
                    (neighbour(0, down), neighbour(1, across));
                gather(&maps, cells(&levels, row, column), 0) * of_row * of_column
            });
            Ok(cast(add_n(corners), x.dtype()))
        })
    })
}
