//! Kernels that work on whole rows: softmax and normalisation. `len` is the length of a row, and
//! must not be zero.

use crate::shader::{MATH, MAX_STEPS, Shader, THREADS};
use crate::{Array, Element, Error, Gpu, Result};

const ROWS: &str = include_str!("../wgsl/rows.wgsl");
/// How many elements of a short row each thread takes.
const SHARE: usize = 16;

const SOFTMAX: &str = "
fn each_row(row: Row) {
    let end = min(row.end, row.start + select(p.len, row.number % p.queries + 1u, p.is_causal == 1u));
    let found = peak_and_mass(row, end, p.scale);
    for (var i = row.first; i < row.end; i += p.lanes) {
        set_out(i, select(0.0, exponential(gap(x(i) * p.scale, found.x)) / found.y, i < end));
    }
}";

const LOG_SOFTMAX: &str = "
fn each_row(row: Row) {
    let found = peak_and_mass(row, row.end, 1.0);
    for (var i = row.first; i < row.end; i += p.lanes) {
        set_out(i, gap(x(i), found.x) - logarithm(found.y));
    }
}";

const SOFTMAX_GRADIENT: &str = "
fn each_row(row: Row) {
    var expected = 0.0;
    for (var i = row.first; i < row.end; i += p.lanes) { expected += x(i) * y(i); }
    expected = total(expected);
    for (var i = row.first; i < row.end; i += p.lanes) {
        set_out(i, (x(i) - expected) * y(i) * p.scale);
    }
}";

const CROSS_ENTROPY: &str = "
fn each_row(row: Row) {
    let found = peak_and_mass(row, row.end, 1.0);
    let label = row.start + u32(labels(row.number));
    if is_first_lane(row) { set_losses(row.number, logarithm(found.y) - gap(x(label), found.x)); }
    for (var i = row.first; i < row.end; i += p.lanes) {
        set_out(i, exponential(gap(x(i), found.x)) / found.y - f32(i == label));
    }
}";

/// A shader's barriers cannot be in a branch, so every row takes the path that is safe from
/// overflow. It is shifted by the point of its range that is nearest to 0, and scaled so that its
/// squares stay in range.
const STANDARDIZE: &str = "
fn each_row(row: Row) {
    var reach = vec2f(-infinity());
    for (var i = row.first; i < row.end; i += p.lanes) { reach = max(reach, vec2f(x(i), -x(i))); }
    let greatest = join(reach.x, true);
    let least = -join(reach.y, true);
    let origin = max(least, min(greatest, 0.0));
    let peak = max(max(greatest - origin, origin - least), sqrt(p.epsilon));
    let exponent = clamp(127 - i32(magnitude_bits(peak) >> 23u), -126, 126);
    var mean = 0.0;
    for (var i = row.first; i < row.end; i += p.lanes) { mean += ldexp(x(i) - origin, exponent); }
    mean = total(mean) / f32(p.len);
    var variance = 0.0;
    for (var i = row.first; i < row.end; i += p.lanes) {
        let centred = ldexp(x(i) - origin, exponent) - mean;
        variance += centred * centred;
    }
    let least_deviation = ldexp(sqrt(p.epsilon), exponent);
    let factor = inverseSqrt(total(variance) / f32(p.len) + least_deviation * least_deviation);
    if is_first_lane(row) { set_factors(row.number, ldexp(factor, exponent)); }
    for (var i = row.first; i < row.end; i += p.lanes) {
        set_out(i, (ldexp(x(i) - origin, exponent) - mean) * factor);
    }
}";

const STANDARDIZE_GRADIENT: &str = "
fn each_row(row: Row) {
    var sums = vec2f();
    for (var i = row.first; i < row.end; i += p.lanes) { sums += x(i) * vec2f(1.0, y(i)); }
    let mean = total(sums.x) / f32(p.len);
    let along_y = total(sums.y) / f32(p.len);
    for (var i = row.first; i < row.end; i += p.lanes) {
        set_out(i, (x(i) - mean - y(i) * along_y) * factors(row.number));
    }
}";

impl Gpu {
    /// `exp(x) / sum(exp(x))`.
    pub fn softmax(&self, x: &Array, len: usize) -> Result<Array> {
        self.scaled_softmax(x, len, 1.0, None)
    }

    /// The softmax of `x * scale`. With `causal_queries`, the rows come in groups of that many, and
    /// row `i` of a group is zero after column `i`.
    pub(super) fn scaled_softmax(
        &self,
        x: &Array,
        len: usize,
        scale: f64,
        causal_queries: Option<usize>,
    ) -> Result<Array> {
        let shader = self
            .shader(SOFTMAX)
            .real("scale", scale)
            .size("is_causal", causal_queries.is_some().into())
            .size("queries", causal_queries.unwrap_or(1));
        self.for_rows(shader, x, len)
    }

    /// `x - log(sum(exp(x)))`.
    pub fn log_softmax(&self, x: &Array, len: usize) -> Result<Array> {
        self.for_rows(self.shader(LOG_SOFTMAX), x, len)
    }

    /// `scale` times the gradient of the softmax whose result was `y`.
    pub fn softmax_gradient(&self, dy: &Array, y: &Array, len: usize, scale: f64) -> Result<Array> {
        self.for_rows(self.shader(SOFTMAX_GRADIENT).input("y", y).real("scale", scale), dy, len)
    }

    /// Each row's `-log_softmax(logits)[label]`, and its slope `softmax(logits) - one_hot(label)`.
    pub fn cross_entropy(
        &self,
        logits: &Array,
        labels: &[usize],
        len: usize,
    ) -> Result<[Array; 2]> {
        let losses = self.allocate(Element::F32, labels.len())?;
        let labels = self.upload_indices(labels.iter().copied())?;
        let shader = self.shader(CROSS_ENTROPY).input("labels", &labels).output("losses", &losses);
        self.for_rows(shader, logits, len).map(|slopes| [losses, slopes])
    }

    /// Each row with mean 0 and variance 1, and its `1 / sqrt(variance + epsilon)`.
    pub fn standardize(&self, x: &Array, len: usize, epsilon: f64) -> Result<[Array; 2]> {
        let factors = self.allocate(Element::F32, x.len / len)?;
        let shader = self.shader(STANDARDIZE).real("epsilon", epsilon).output("factors", &factors);
        self.for_rows(shader, x, len).map(|y| [y, factors])
    }

    /// The gradient of the [`standardize`](Self::standardize) that gave `y` and `factors`.
    pub fn standardize_gradient(&self, [dy, y, factors]: &[Array; 3], len: usize) -> Result<Array> {
        let shader = self.shader(STANDARDIZE_GRADIENT).input("y", y).input("factors", factors);
        self.for_rows(shader, dy, len)
    }

    /// Runs `shader` on the rows of `x`, and returns the array `out`, as long as `x`, that it
    /// fills.
    fn for_rows(&self, shader: Shader, x: &Array, len: usize) -> Result<Array> {
        let (rows, lanes) = (x.len / len, (len / SHARE).next_power_of_two().min(THREADS));
        if len > lanes * MAX_STEPS {
            return Err(Error::NoKernel);
        }
        let out = self.allocate(Element::F32, x.len)?;
        shader
            .include(ROWS)
            .include(MATH)
            .size("rows", rows)
            .size("len", len)
            .size("lanes", lanes)
            .input("x", x)
            .output("out", &out)
            .for_groups(rows.div_ceil(THREADS / lanes))?;
        Ok(out)
    }
}
