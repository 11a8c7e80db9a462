//! Numbers and tensors as text, as C's `printf` writes them.

use super::super::call::Call;
use super::entry::table;
use super::strings::bytes;
use crate::engine::error::ensure;
use crate::engine::tensor::{Pool, Wide};
use crate::{DType, Result, Tensor, TensorSpec, stop_gradient};

table! {
    OPS;
    AsString -> output: |c| as_string(c)?;
    StringFormat -> output: |c| formatted(c)?;
}

/// The most digits or padding that an attribute may ask for.
const MAX_WIDTH: i64 = 1 << 10;

#[derive(Clone, Copy)]
enum Notation {
    /// `%f`
    Fixed,
    /// `%e`
    Scientific,
    /// `%g`
    Shortest,
}

fn real(x: f64, notation: Notation, digits: usize) -> String {
    if !x.is_finite() {
        let sign = if x.is_sign_negative() && !x.is_nan() { "-" } else { "" };
        return format!("{sign}{}", if x.is_nan() { "nan" } else { "inf" });
    }
    let parts = |digits: usize| {
        let text = format!("{x:.digits$e}");
        let (mantissa, exponent) = text.split_once('e').unwrap_or_default();
        (mantissa.to_owned(), exponent.parse::<isize>().unwrap_or(0))
    };
    let trimmed = |text: String| match text.contains('.') {
        true => text.trim_end_matches('0').trim_end_matches('.').to_owned(),
        false => text,
    };
    match notation {
        Notation::Fixed => format!("{x:.digits$}"),
        Notation::Scientific => format!("{}e{:+03}", parts(digits).0, parts(digits).1),
        Notation::Shortest => match parts(digits.max(1) - 1) {
            (_, exponent) if (-4..digits.max(1) as isize).contains(&exponent) => {
                trimmed(format!("{x:.*}", (digits.max(1) as isize - 1 - exponent) as usize))
            }
            (mantissa, exponent) => format!("{}e{exponent:+03}", trimmed(mantissa)),
        },
    }
}

/// `text` with `flag` of `printf`, in at least `width` bytes.
fn padded(text: String, flag: Option<u8>, width: usize) -> String {
    let (sign, digits) = match (text.strip_prefix('-'), flag) {
        (Some(digits), _) => ("-", digits),
        (None, Some(b'+')) => ("+", &*text),
        (None, Some(b' ')) => (" ", &*text),
        (None, _) => ("", &*text),
    };
    let is_number = digits.starts_with(|first: char| first.is_ascii_digit());
    match flag {
        Some(b'0') if is_number => format!("{sign}{digits:0>0$}", width.saturating_sub(sign.len())),
        Some(b'-') => format!("{text:<width$}"),
        _ => format!("{:>width$}", format!("{sign}{digits}")),
    }
}

fn as_string(c: &Call) -> Result<Tensor> {
    let [precision, width]: [i64; 2] = [c.attr_or("precision", -1i64)?, c.attr_or("width", -1i64)?];
    ensure!(precision.max(width) <= MAX_WIDTH, TooLarge, "a number has at most {MAX_WIDTH} digits");
    let (digits, width): (usize, usize) =
        (precision.try_into().unwrap_or(6), width.try_into().unwrap_or(0));
    let flag = match bytes(c, "fill")?[..] {
        [] => None,
        [flag @ (b' ' | b'+' | b'-' | b'0')] => Some(flag),
        ref other => return Err(c.refuse("fill", other.escape_ascii().to_string())),
    };
    let notation = match (c.flag("scientific")?, c.flag("shortest")?) {
        (false, false) => Notation::Fixed,
        (true, false) => Notation::Scientific,
        (false, true) => Notation::Shortest,
        both => return Err(c.refuse("scientific and shortest", both)),
    };
    let rule = |x: &[Tensor]| Ok(vec![TensorSpec::of(DType::String, x[0].shape()?.clone())]);
    let kernel = move |x: &[Tensor]| {
        let (x, mut pool) = (&x[0], Pool::default());
        if x.dtype() == DType::String {
            for string in x.strings()?.iter() {
                pool.write(&b" ".repeat(width.saturating_sub(string.len())))?;
                pool.push(string)?;
            }
            return Ok(vec![pool.into_tensor(x.dims()?)?]);
        }
        let part = |x: f64| padded(real(x, notation, digits), flag, width);
        for value in x.widened()? {
            let text = match value {
                Wide::Unsigned(flag) if x.dtype() == DType::Bool => (flag > 0).to_string(),
                Wide::Signed(value) => padded(value.to_string(), flag, width),
                Wide::Unsigned(value) => {
                    padded(value.to_string(), flag.filter(|flag| b"0-".contains(flag)), width)
                }
                Wide::Real(value) => part(value),
                Wide::Complex(z) => format!("({},{})", part(z.re), part(z.im)),
            };
            pool.push(text.as_bytes())?;
        }
        Ok(vec![pool.into_tensor(x.dims()?)?])
    };
    Ok(c.routine(rule, kernel)?.apply(stop_gradient(c.input(0))))
}

/// A template with a tensor in each of its placeholders.
fn formatted(c: &Call) -> Result<Tensor> {
    let (template, mark) =
        (c.attr_or::<String>("template", "%s")?, c.attr_or::<String>("placeholder", "%s")?);
    let texts: Vec<_> = template.split(&mark).map(str::to_owned).collect();
    let fits = texts.len() == c.input_count() + 1;
    ensure!(fits, InvalidArgument, "the template does not have a place for each tensor");
    let edge = c.attr_or::<i64>("summarize", 3)?.try_into().unwrap_or(usize::MAX);
    let kernel = move |x: &[Tensor]| {
        let mut out = texts[0].clone().into_bytes();
        for (x, text) in x.iter().zip(&texts[1..]) {
            summarize(&cells(x)?, x.dims()?, 0, edge, &mut out);
            out.extend(text.bytes());
        }
        Ok(vec![Tensor::of_string(&out)])
    };
    let routine = c.routine(|_| Ok(vec![TensorSpec::new(DType::String, [])]), kernel)?;
    Ok(routine.apply(c.inputs_from(0).into_iter().map(stop_gradient).collect::<Vec<_>>()))
}

/// Each element, in as many digits as tell it from its neighbours.
fn cells(x: &Tensor) -> Result<Vec<String>> {
    if x.dtype() == DType::String {
        let escaped = |char: char| match char {
            '\n' | '\r' | '\t' | '"' | '\'' | '\\' => char.escape_default().to_string(),
            _ if char.is_ascii_control() => format!("\\{:03o}", u32::from(char)),
            _ => char.to_string(),
        };
        let quoted = |bytes| {
            format!(
                "\"{}\"",
                String::from_utf8_lossy(bytes).chars().map(escaped).collect::<String>()
            )
        };
        return Ok(x.strings()?.iter().map(quoted).collect());
    }
    let is_double = x.dtype().real() == DType::F64;
    let exact = |x: f64| {
        let short = real(x, Notation::Shortest, if is_double { 15 } else { 6 });
        let is_exact =
            if is_double { short.parse() == Ok(x) } else { short.parse() == Ok(x as f32) };
        if is_exact { short } else { real(x, Notation::Shortest, if is_double { 17 } else { 9 }) }
    };
    let cell = |value| match value {
        Wide::Signed(value) => value.to_string(),
        Wide::Unsigned(value) => value.to_string(),
        Wide::Real(value) => exact(value),
        Wide::Complex(z) => format!("({},{})", exact(z.re), exact(z.im)),
    };
    Ok(x.widened()?.map(cell).collect())
}

/// Writes `cells` in nested brackets, with `edge` entries from each end of each axis.
fn summarize(cells: &[String], dims: &[usize], depth: usize, edge: usize, out: &mut Vec<u8>) {
    let Some((&len, inner)) = dims.split_first() else { return out.extend(cells[0].bytes()) };
    let gap = "\n".repeat(inner.len()) + &" ".repeat(if inner.is_empty() { 1 } else { depth + 1 });
    let (head, tail) = (len.min(edge), len.saturating_sub(edge).max(len.min(edge)));
    out.push(b'[');
    for place in (0..head).chain(tail..len).take_while(|_| !cells.is_empty()) {
        out.extend(gap.bytes().filter(|_| place > 0));
        if place == tail && tail > head {
            out.extend(format!("...{gap}").bytes());
        }
        summarize(
            &cells[place * (cells.len() / len)..][..cells.len() / len],
            inner,
            depth + 1,
            edge,
            out,
        );
    }
    out.push(b']');
}
