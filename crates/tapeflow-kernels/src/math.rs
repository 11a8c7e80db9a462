//! Functions of one element, real or complex.

use num_complex::Complex;
use num_traits::Float;

use crate::Real;
pub use crate::elementary::{
    COS, DIGAMMA, Elementary, ErrorFunction, LGAMMA, POW, RealKernels, SIGMOID, SILU, SIN, TAN,
    TANH, Trigonometry,
};

/// `log(1 + e^x)`, without overflow.
#[inline(always)]
pub fn softplus<T: Real>(x: T) -> T {
    x.larger(T::ZERO) + Elementary::exp(-x.abs()).log1p()
}

/// `x - peak`, where an infinity that is the peak lies 0 below it. Infinite logits then share all
/// the probability of a softmax.
#[inline(always)]
pub fn gap<T: Real>(x: T, peak: T) -> T {
    if x == T::HIGHEST && peak == T::HIGHEST { T::ZERO } else { x - peak }
}

impl<T: Real> Elementary for Complex<T> {
    fn exp(self) -> Self {
        Complex::exp(self)
    }

    fn expm1(self) -> Self {
        let (grown, half_sine) = (self.re.exp_m1(), (self.im * T::of(0.5)).sin());
        let re = grown * self.im.cos() - T::of(2.0) * half_sine * half_sine;
        Complex::new(re, Float::exp(self.re) * self.im.sin())
    }

    fn log(self) -> Self {
        self.ln()
    }

    fn log1p(self) -> Self {
        let sum = self + T::ONE;
        if self.norm_sqr() > T::of(0.25) {
            return sum.ln();
        }
        let growth = self.re * (self.re + T::of(2.0)) + self.im * self.im;
        Complex::new(growth.ln_1p() * T::of(0.5), sum.arg())
    }

    fn tanh(self) -> Self {
        // By the addition formula, in which nothing overflows.
        let (h, t) = (Float::tanh(self.re), self.im.tan());
        Complex::new(h, t) / Complex::new(T::ONE, h * t)
    }

    fn sigmoid(self) -> Self {
        if self.re >= T::ZERO {
            (Complex::exp(-self) + T::ONE).inv()
        } else {
            Complex::exp(self) / (Complex::exp(self) + T::ONE)
        }
    }
}
