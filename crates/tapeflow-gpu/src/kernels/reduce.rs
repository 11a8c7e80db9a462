//! Reducing an axis, as a tree of short runs.

use tapeflow_kernels::reduce::Axis;

use crate::shader::Shader;
use crate::{Array, Element, Error, Formula, Gpu, Operand, Result};

/// The terms that one thread takes.
const RUN: usize = 128;

/// Run number `run` takes every `p.runs`th term, so that neighbouring threads read neighbours.
const FOLD: &str = "
fn element(i: u32) {
    let column = i % p.inner;
    let run = i / p.inner % p.runs;
    let row = i / p.inner / p.runs;
    var total = identity();
    for (var along = run; along < p.len; along += p.runs) {
        let value = x((row * p.len + along) * p.inner + column);
        total = combine(total, term(value, along, row * p.inner + column));
    }
    set_out(i, total);
}";

/// As [`FOLD`], for a sum of floats that is then divided. A run that overflows is added again with
/// its terms scaled down.
const SUM: &str = "
fn scaled_sum(i: u32, exponent: i32) -> f32 {
    let first = i / p.inner / p.runs * p.len * p.inner + i % p.inner;
    var sum = 0.0;
    for (var along = i / p.inner % p.runs; along < p.len; along += p.runs) {
        sum += ldexp(x(first + along * p.inner), exponent);
    }
    return sum;
}

fn element(i: u32) {
    let sum = scaled_sum(i, 0);
    if is_finite(sum) {
        set_out(i, sum / p.divisor);
    } else {
        set_out(i, ldexp(scaled_sum(i, -8) / p.divisor, 8));
    }
}";

/// How terms are joined.
#[derive(Clone, Copy, PartialEq)]
pub enum Fold {
    /// The sum.
    Sum,
    /// The mean of floats, which is NaN if there are none.
    Mean,
    /// The product.
    Product,
    /// The maximum, or NaN if any term is NaN. Of flags, whether any is true.
    Max,
    /// The minimum, or NaN if any term is NaN. Of flags, whether all are true.
    Min,
}

/// A fold in WGSL: its identity, and what it makes of the total `a` and the term `b`.
#[derive(Clone, Copy)]
struct Monoid {
    element: Element,
    identity: &'static str,
    combine: &'static str,
}

impl Fold {
    fn of(self, element: Element) -> Monoid {
        let (identity, combine) = match (self, element) {
            (Self::Sum | Self::Mean, _) => ("0", "a + b"),
            (Self::Product, _) => ("1", "a * b"),
            (Self::Max, Element::F32) => ("-infinity()", "larger(a, b)"),
            (Self::Min, Element::F32) => ("infinity()", "smaller(a, b)"),
            (Self::Max, Element::I32) => ("-0x7fffffff - 1", "max(a, b)"),
            (Self::Min, Element::I32) => ("0x7fffffff", "min(a, b)"),
            (Self::Max, Element::I64) => ("-0x7fffffffffffffff - 1", "max(a, b)"),
            (Self::Min, Element::I64) => ("0x7fffffffffffffff", "min(a, b)"),
            (Self::Max, Element::Bool) => ("false", "a | b"),
            (Self::Min, Element::Bool) => ("true", "a & b"),
        };
        Monoid { element, identity, combine }
    }
}

impl Gpu {
    /// Folds away the middle axis.
    pub fn fold(&self, fold: Fold, x: &Array, axis: Axis) -> Result<Array> {
        match (fold, x.element) {
            (Fold::Sum | Fold::Mean, Element::F32) => self.sum(x, axis, fold == Fold::Mean),
            (Fold::Mean, _) => Err(Error::NoKernel),
            _ => self.fold_terms(fold.of(x.element), self.shader(FOLD), "value", x, axis),
        }
    }

    /// A mean divides at each level of the tree, so that no total is far above its terms.
    fn sum(&self, x: &Array, axis: Axis, is_mean: bool) -> Result<Array> {
        let Axis { outer, len, inner } = axis;
        let runs = len.div_ceil(RUN).max(1);
        let out = self.allocate(Element::F32, outer * runs * inner)?;
        let divisor = match len {
            _ if !is_mean => 1.0,
            0 => f64::NAN,
            _ => len as f64 / runs as f64,
        };
        self.shader(SUM)
            .size("len", len)
            .size("inner", inner)
            .size("runs", runs)
            .real("divisor", divisor)
            .input("x", x)
            .output("out", &out)
            .for_each(out.len)?;
        match runs {
            1 => Ok(out),
            len => self.sum(&out, Axis { len, ..axis }, is_mean),
        }
    }

    /// The Euclidean norm of all the elements of `arrays`, even where their squares overflow.
    pub fn norm(&self, arrays: &[Array]) -> Result<Array> {
        let of_two =
            |expression| Formula { arguments: &["x", "y"], expression, result: Element::F32 };
        let sum = |term| {
            arrays.iter().try_fold(Operand::Scalar(Element::F32, 0), |sum, x| {
                let (add, axis) = (Fold::Sum.of(x.element), Axis::of(&[x.len], 0));
                let own = self.fold_terms(add, self.shader(FOLD), term, x, axis)?;
                self.map_one(of_two("x + y"), &[sum, own.into()], 1).map(Operand::from)
            })
        };
        let sums = [sum("value * value")?, sum("ldexp(value, -80) * ldexp(value, -80)")?];
        self.map_one(of_two("select(ldexp(sqrt(y), 80), sqrt(x), is_finite(x))"), &sums, 1)
    }

    /// The `i64` index of the first maximum or minimum along the middle axis. A NaN never wins.
    pub fn arg_best(&self, fold: Fold, x: &Array, axis: Axis) -> Result<Array> {
        let mut best = fold.of(x.element);
        if x.element == Element::F32 {
            best.combine =
                if fold == Fold::Max { "select(a, b, b > a)" } else { "select(a, b, b < a)" };
        }
        let best = self.fold_terms(best, self.shader(FOLD), "value", x, axis)?;
        let (shader, place) = (
            self.shader(FOLD).input("best", &best),
            "select(identity(), i32(along), value == best(line))",
        );
        let first = self.fold_terms(Fold::Min.of(Element::I32), shader, place, x, axis)?;
        let widen = Formula {
            expression: "i64(select(x, 0, x == 0x7fffffff))",
            ..Formula::cast(Element::I32, Element::I64)
        };
        self.map_one(widen, &[first.into()], best.len)
    }

    /// Folds `term`, an expression of each `value`, its place `along` the axis, and its `line`.
    fn fold_terms(
        &self,
        monoid: Monoid,
        shader: Shader,
        term: &str,
        x: &Array,
        axis: Axis,
    ) -> Result<Array> {
        let (Monoid { element, identity, combine }, Axis { outer, len, inner }) = (monoid, axis);
        let (runs, from, to) = (len.div_ceil(RUN).max(1), x.element.name(), element.name());
        let out = self.allocate(element, outer * runs * inner)?;
        shader
            .define(format_args!(
                "fn identity() -> {to} {{ return {identity}; }}
                fn combine(a: {to}, b: {to}) -> {to} {{ return {combine}; }}
                fn term(value: {from}, along: u32, line: u32) -> {to} {{ return {term}; }}"
            ))
            .size("len", len)
            .size("inner", inner)
            .size("runs", runs)
            .input("x", x)
            .output("out", &out)
            .for_each(out.len)?;
        match runs {
            1 => Ok(out),
            len => self.fold_terms(monoid, self.shader(FOLD), "value", &out, Axis { len, ..axis }),
        }
    }
}
