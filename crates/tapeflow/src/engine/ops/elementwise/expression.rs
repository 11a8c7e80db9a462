//! The formula of a row as data, for a backend to render in its own language.
//!
//! A row's formula is Rust code. With numbers for its arguments it is the CPU's kernel. With
//! [`Expression`]s for them, the same code builds a tree. So a formula that is to run on a GPU keeps
//! to what both have, which is listed here. A comparison is a method, as in `x.lt(&0.0)`, and a
//! choice is `condition.pick(yes, no)`.

#![allow(dead_code, reason = "only a backend reads an expression, and a build may have none")]

use std::ops;

use tapeflow_kernels::Real;
use tapeflow_kernels::math::{self, Elementary, ErrorFunction};

/// A function of one element of each of a row's arguments, which all have one dtype.
#[derive(Clone, Copy)]
pub(crate) struct Expression(pub(crate) &'static Term);

pub(crate) enum Term {
    Argument(usize),
    /// A number of the arguments' dtype.
    Constant(f64),
    Call(Function, Vec<Expression>),
}

/// What a backend must be able to compute. Each means what the CPU's function of that name does.
#[derive(Clone, Copy)]
#[rustfmt::skip]
pub(crate) enum Function {
    Add, Sub, Mul, Div, Neg, Abs, Signum, Larger, Smaller, Clamp, Floor, Ceil, Round,
    Sqrt, Power, Exp, Expm1, Log, Log1p, Sin, Cos, Tanh, Sigmoid, Softplus, Gap,
    Erf, Erfc, NormalDistribution, NormalDensity,
    Eq, Ne, Lt, Le, Gt, Ge, IsNan, IsInfinite, IsFinite,
    And, Or, Xor, Not, Pick,
}

impl Expression {
    pub(super) const ZERO: Self = Self(&Term::Constant(0.0));
    pub(super) const ONE: Self = Self(&Term::Constant(1.0));

    /// Each row builds its tree once, so leaking the terms costs nothing, and makes this `Copy` as
    /// a number is.
    fn new(term: Term) -> Self {
        Self(Box::leak(Box::new(term)))
    }

    fn call(function: Function, arguments: &[Self]) -> Self {
        Self::new(Term::Call(function, arguments.to_vec()))
    }

    pub(super) fn arguments<const N: usize>() -> [Self; N] {
        std::array::from_fn(|index| Self::new(Term::Argument(index)))
    }

    pub(super) fn of(value: f64) -> Self {
        Self::new(Term::Constant(value))
    }

    /// Whether the value is a flag. Any other has the dtype of the arguments.
    pub(crate) fn is_flag(self, arguments_are_flags: bool) -> bool {
        use Function::{Eq, Ge, Gt, IsFinite, IsInfinite, IsNan, Le, Lt, Ne};
        match self.0 {
            Term::Argument(_) | Term::Constant(_) => arguments_are_flags,
            Term::Call(Eq | Ne | Lt | Le | Gt | Ge | IsNan | IsInfinite | IsFinite, _) => true,
            Term::Call(_, operands) => operands[operands.len() - 1].is_flag(arguments_are_flags),
        }
    }
}

impl From<f64> for Expression {
    fn from(value: f64) -> Self {
        Self::of(value)
    }
}

impl<T: Copy + Into<Self>> From<&T> for Expression {
    fn from(value: &T) -> Self {
        (*value).into()
    }
}

macro_rules! methods {
    ($visibility:vis, $($method:ident($($other:ident),*): $function:ident;)*) => {$(
        $visibility fn $method(self $(, $other: impl Into<Self>)*) -> Self {
            Self::call(Function::$function, &[self $(, $other.into())*])
        }
    )*};
}

#[allow(clippy::wrong_self_convention, reason = "these have the names of the numbers' methods")]
impl Expression {
    methods! { pub(super),
        plus(y): Add; wrapping_sub(y): Sub; times(y): Mul; wrapping_neg(): Neg;
        abs(): Abs; wrapping_abs(): Abs; signum(): Signum;
        larger(y): Larger; smaller(y): Smaller; clamp(low, high): Clamp;
        floor(): Floor; ceil(): Ceil; round_ties_even(): Round;
        sqrt(): Sqrt; power(y): Power; sin(): Sin; cos(): Cos; softplus(): Softplus; gap(peak): Gap;
        eq(y): Eq; ne(y): Ne; lt(y): Lt; le(y): Le; gt(y): Gt; ge(y): Ge;
        is_nan(): IsNan; is_infinite(): IsInfinite; is_finite(): IsFinite;
        pick(yes, no): Pick;
    }
}

impl Elementary for Expression {
    methods! { , exp(): Exp; expm1(): Expm1; log(): Log; log1p(): Log1p; }
    methods! { , tanh(): Tanh; sigmoid(): Sigmoid; }
}

impl ErrorFunction for Expression {
    methods! { , erf(): Erf; erfc(): Erfc; }

    fn normal(self) -> (Self, Self) {
        let of = |function| Self::call(function, &[self]);
        (of(Function::NormalDistribution), of(Function::NormalDensity))
    }
}

macro_rules! operators {
    ($($operator:ident $method:ident: $function:ident;)*) => {$(
        impl<T: Into<Expression>> ops::$operator<T> for Expression {
            type Output = Self;

            fn $method(self, other: T) -> Self {
                Self::call(Function::$function, &[self, other.into()])
            }
        }

        impl ops::$operator<Expression> for f64 {
            type Output = Expression;

            fn $method(self, other: Expression) -> Expression {
                Expression::of(self).$method(other)
            }
        }
    )*};
}
operators! {
    Add add: Add; Sub sub: Sub; Mul mul: Mul; Div div: Div;
    BitAnd bitand: And; BitOr bitor: Or; BitXor bitxor: Xor;
}

impl ops::Neg for Expression {
    type Output = Self;

    methods! { , neg(): Neg; }
}

impl ops::Not for Expression {
    type Output = Self;

    methods! { , not(): Not; }
}

/// Gives a `bool` the choice that an [`Expression`] has.
pub(super) trait Pick {
    fn pick<T>(self, yes: T, no: T) -> T;
}

impl Pick for bool {
    #[inline(always)]
    fn pick<T>(self, yes: T, no: T) -> T {
        if self { yes } else { no }
    }
}

/// Gives a real number the other methods that an [`Expression`] has.
pub(super) trait RealFunctions: Real {
    #[inline(always)]
    fn softplus(self) -> Self {
        math::softplus(self)
    }

    #[inline(always)]
    fn gap(self, peak: Self) -> Self {
        math::gap(self, peak)
    }
}

impl<T: Real> RealFunctions for T {}
