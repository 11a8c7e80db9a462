//! Printing tensors as NumPy does.

use std::fmt::{self, Write};

use super::{Plain, Wide, dispatch};
use crate::engine::context::meet_host;
use crate::{DType, Result, Tensor};

/// A tensor with more elements than this shows only the edges of each axis.
const MAX_SHOWN: usize = 1000;
const EDGE: usize = 3;
const LINE_WIDTH: usize = 75;
const DEFAULT_PRECISION: usize = 8;

/// The elements, as NumPy prints them, or the error of a failed tensor. `{:.3}` limits the
/// decimals.
impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.as_symbol().is_some() {
            return write!(f, "<symbolic {}>", self.spec_unchecked());
        }
        meet_host();
        match render(self, f.precision().unwrap_or(DEFAULT_PRECISION)) {
            Ok(text) => f.write_str(&text),
            Err(error) => write!(f, "<error: {error}>"),
        }
    }
}

/// The elements, the shape and the dtype.
impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Ok(spec) = self.spec() else { return fmt::Display::fmt(self, f) };
        f.write_str(if spec.shape.rank() > 1 { "Tensor(\n" } else { "Tensor(" })?;
        fmt::Display::fmt(self, f)?;
        write!(f, ", shape={}, dtype={})", spec.shape, spec.dtype)
    }
}

fn render(tensor: &Tensor, precision: usize) -> Result<String> {
    let (len, dims) = (tensor.bytes()?.len() / tensor.dtype().width(), tensor.dims()?);
    if len == 0 {
        return Ok("[]".into());
    }
    // For each axis, the indices to show, with `None` for a gap.
    let shown = |&size: &usize| match len > MAX_SHOWN && size > 2 * EDGE {
        true => (0..EDGE).map(Some).chain([None]).chain((size - EDGE..size).map(Some)).collect(),
        false => (0..size).map(Some).collect(),
    };
    let axes: Vec<Vec<Option<usize>>> = dims.iter().map(shown).collect();
    let positions = axes.iter().zip(dims).fold(vec![0], |outer, (indices, size)| {
        outer
            .iter()
            .flat_map(|outer| indices.iter().flatten().map(move |i| outer * size + i))
            .collect()
    });

    let mut cells = cells(tensor, &positions, precision)?.into_iter();
    let mut text = String::new();
    lay_out(&axes, 0, &mut cells, &mut text);
    Ok(if dims.is_empty() && text.ends_with('.') { text + "0" } else { text })
}

fn lay_out(
    axes: &[Vec<Option<usize>>],
    depth: usize,
    cells: &mut impl Iterator<Item = String>,
    out: &mut String,
) {
    let Some((indices, inner)) = axes.split_first() else { return out.extend(cells.next()) };
    let indent = " ".repeat(depth + 1);
    out.push('[');
    for (place, index) in indices.iter().enumerate() {
        let cell = match index {
            None => Some("...".to_owned()),
            Some(_) if inner.is_empty() => cells.next(),
            Some(_) => None,
        };
        if place > 0 {
            let used = out.rsplit('\n').next().map_or(0, |line| line.chars().count());
            let needed = used + 1 + cell.as_ref().map_or(0, |cell| cell.chars().count());
            if inner.is_empty() && needed + depth < LINE_WIDTH {
                out.push(' ');
            } else {
                out.truncate(out.trim_end().len());
                let _ = write!(out, "{}{indent}", "\n".repeat(inner.len().max(1)));
            }
        }
        match cell {
            Some(cell) => out.push_str(&cell),
            None => lay_out(inner, depth + 1, cells, out),
        }
    }
    out.push(']');
}

/// The text of the elements at `positions`. Numbers are padded to one width.
fn cells(tensor: &Tensor, positions: &[usize], precision: usize) -> Result<Vec<String>> {
    let dtype = tensor.dtype();
    if dtype == DType::String {
        let strings = tensor.strings()?;
        let quoted = |bytes| match str::from_utf8(bytes) {
            Ok(text) => format!("{text:?}"),
            Err(_) => format!("b\"{}\"", <[u8]>::escape_ascii(bytes)),
        };
        return Ok(positions.iter().map(|&at| quoted(strings.get(at))).collect());
    }
    let values: Vec<Wide> = dispatch!(stored, dtype, T => {
        let stored = tensor.values()?;
        positions.iter().map(|&at| T::load(stored[at]).widen()).collect()
    });
    let part = |part: fn(Wide) -> f64, signed| {
        let values: Vec<f64> = values.iter().map(|&value| part(value)).collect();
        floats(&values, dtype.real(), precision, signed)
    };
    Ok(match dtype {
        DType::Bool => {
            pad_left(values.iter().map(|&value| bool::narrow(value).to_string()).collect())
        }
        _ if dtype.is_floating() => part(Wide::real, false),
        _ if dtype.is_complex() => {
            let imaginary = part(|z| num_complex::Complex64::narrow(z).im, true);
            let join = |(re, im): (String, String)| {
                format!("{re}{:1$}", im.trim().to_owned() + "j", im.len() + 1)
            };
            part(Wide::real, false).into_iter().zip(imaginary).map(join).collect()
        }
        _ => pad_left(
            values.iter().filter_map(|value| value.integer()).map(|n| n.to_string()).collect(),
        ),
    })
}

fn pad_left(cells: Vec<String>) -> Vec<String> {
    let width = cells.iter().map(String::len).max().unwrap_or(0);
    cells.iter().map(|cell| format!("{cell:>width$}")).collect()
}

/// Floats of `dtype`, in one notation, with their points in line.
fn floats(values: &[f64], dtype: DType, precision: usize, signed: bool) -> Vec<String> {
    let sizes =
        || values.iter().map(|value| value.abs()).filter(|&size| size.is_finite() && size > 0.0);
    let (least, most) = (sizes().fold(f64::INFINITY, f64::min), sizes().fold(0.0, f64::max));
    let scientific = most >= 1e8 || least < 1e-4 || most / least > 1e3;

    let digits: Vec<_> =
        values.iter().map(|&value| Digits::of(value, dtype, precision, scientific)).collect();
    let decimals = digits.iter().flatten().map(|digits| digits.fraction.len()).max().unwrap_or(0);
    let cell = |(digits, value): (&Option<Digits>, &f64)| {
        let sign = if signed && (value.is_sign_positive() || value.is_nan()) { "+" } else { "" };
        match digits {
            None => format!("{sign}{value}").to_lowercase(),
            Some(Digits { whole, fraction, exponent: None }) => {
                format!("{sign}{whole}.{fraction:decimals$}")
            }
            Some(Digits { whole, fraction, exponent: Some(exponent) }) => {
                format!("{sign}{whole}.{fraction:0<decimals$}e{exponent:+03}")
            }
        }
    };
    pad_left(digits.iter().zip(values).map(cell).collect())
}

struct Digits {
    whole: String,
    fraction: String,
    exponent: Option<i32>,
}

impl Digits {
    /// The fewest digits that tell a finite `value` from its neighbours in `dtype`.
    fn of(value: f64, dtype: DType, precision: usize, scientific: bool) -> Option<Self> {
        let rounded = |text: &str| {
            let wide = Wide::Real(text.parse().ok()?);
            Some(match dtype {
                DType::F16 => half::f16::narrow(wide).into(),
                DType::BF16 => half::bf16::narrow(wide).into(),
                DType::F32 => f32::narrow(wide).into(),
                _ => wide.real(),
            })
        };
        let with = |decimals| match scientific {
            true => format!("{value:.decimals$e}"),
            false => format!("{value:.decimals$}"),
        };
        let shortest = (0..precision).map(with).find(|text| rounded(text) == Some(value));
        let text = shortest.unwrap_or_else(|| with(precision));

        let (mantissa, exponent) = text.split_once('e').unwrap_or((&text, ""));
        let (whole, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
        value.is_finite().then(|| Self {
            whole: whole.into(),
            fraction: fraction.trim_end_matches('0').into(),
            exponent: exponent.parse().ok(),
        })
    }
}
