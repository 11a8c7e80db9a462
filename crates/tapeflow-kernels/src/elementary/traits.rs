//! The functions that a formula may call on one number.

/// Functions of real and complex numbers. Call them by path, as in `Elementary::exp(x)`: the method
/// syntax finds the standard library's, which do not vectorise.
pub trait Elementary: Copy {
    /// `e^x`.
    fn exp(self) -> Self;
    /// `e^x - 1`, accurate near zero.
    fn expm1(self) -> Self;
    /// The natural logarithm.
    fn log(self) -> Self;
    /// `log(1 + x)`, accurate near zero.
    fn log1p(self) -> Self;
    /// The hyperbolic tangent.
    fn tanh(self) -> Self;
    /// `1 / (1 + e^-x)`.
    fn sigmoid(self) -> Self;
}

/// The error function and its complement.
pub trait ErrorFunction: Copy {
    /// The error function.
    fn erf(self) -> Self;
    /// `1 - erf(x)`, accurate for large `x`.
    fn erfc(self) -> Self;
    /// The standard normal distribution function and its density.
    fn normal(self) -> (Self, Self);
}

/// The hyperbolic and the inverse functions of a real number. Call them by path too.
pub trait Trigonometry: Copy {
    /// The inverse sine.
    fn asin(self) -> Self;
    /// The inverse cosine.
    fn acos(self) -> Self;
    /// The inverse tangent.
    fn atan(self) -> Self;
    /// The angle of the point `(x, self)`, between -π and π.
    fn atan2(self, x: Self) -> Self;
    /// The hyperbolic sine.
    fn sinh(self) -> Self;
    /// The hyperbolic cosine.
    fn cosh(self) -> Self;
    /// The inverse hyperbolic sine.
    fn asinh(self) -> Self;
    /// The inverse hyperbolic cosine.
    fn acosh(self) -> Self;
    /// The inverse hyperbolic tangent.
    fn atanh(self) -> Self;
}
