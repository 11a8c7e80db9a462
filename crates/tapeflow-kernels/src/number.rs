//! The element types that kernels compute with.

use bytemuck::Pod;
use num_complex::Complex;
use num_traits::{Float, FloatConst, NumAssign};

use crate::elementary::{Elementary, ErrorFunction};

/// An integer, a real or a complex number. Integers wrap.
pub trait Number: Pod + PartialEq + Send + Sync {
    /// The identity of addition.
    const ZERO: Self;
    /// The identity of multiplication.
    const ONE: Self;
    /// Whether loops over this type are compiled once for each instruction set.
    const IS_HOT: bool = false;
    /// Whether nothing is rounded, so that a sum is the same in any order.
    const IS_EXACT: bool = false;

    /// The sum.
    fn plus(self, other: Self) -> Self;
    /// The product.
    fn times(self, other: Self) -> Self;
}

/// An integer or a real number.
pub trait Ordered: Number + PartialOrd {
    /// What no value is below.
    const LOWEST: Self;
    /// What no value is above.
    const HIGHEST: Self;

    /// Whether this is a NaN.
    #[inline(always)]
    fn is_unordered(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    /// The maximum, or NaN if either is.
    #[inline(always)]
    fn larger(self, other: Self) -> Self {
        if (self >= other) | self.is_unordered() { self } else { other }
    }

    /// The minimum, or NaN if either is.
    #[inline(always)]
    fn smaller(self, other: Self) -> Self {
        if (self <= other) | self.is_unordered() { self } else { other }
    }
}

/// `f32` or `f64`.
pub trait Real: Ordered + Float + FloatConst + NumAssign + Elementary + ErrorFunction {
    /// The nearest value to `value`.
    fn of(value: f64) -> Self;
    /// The same value as an `f64`.
    fn widened(self) -> f64;
}

macro_rules! integers {
    ($($type:ty)*) => {$(
        impl Number for $type {
            const ZERO: Self = 0;
            const ONE: Self = 1;
            const IS_EXACT: bool = true;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }

            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }
        }

        impl Ordered for $type {
            const LOWEST: Self = Self::MIN;
            const HIGHEST: Self = Self::MAX;
        }
    )*};
}
integers!(i8 i16 i32 i64 u8 u16 u32 u64);

macro_rules! operators {
    () => {
        #[inline(always)]
        fn plus(self, other: Self) -> Self {
            self + other
        }

        #[inline(always)]
        fn times(self, other: Self) -> Self {
            self * other
        }
    };
}

macro_rules! reals {
    ($($type:ty, hot: $hot:literal;)*) => {$(
        impl Number for $type {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            const IS_HOT: bool = $hot;

            operators!();
        }

        impl Ordered for $type {
            const LOWEST: Self = Self::NEG_INFINITY;
            const HIGHEST: Self = Self::INFINITY;
        }

        impl Real for $type {
            #[inline(always)]
            fn of(value: f64) -> Self {
                value as Self
            }

            #[inline(always)]
            fn widened(self) -> f64 {
                self.into()
            }
        }

        impl Number for Complex<$type> {
            const ZERO: Self = Complex::new(0.0, 0.0);
            const ONE: Self = Complex::new(1.0, 0.0);

            operators!();
        }
    )*};
}
reals! {
    f32, hot: true;
    f64, hot: false;
}
