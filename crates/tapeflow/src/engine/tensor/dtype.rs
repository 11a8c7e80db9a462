//! Element types, as values.

use std::fmt;

use crate::engine::error::{ensure, error};

/// The type of a tensor's elements.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// `bool`.
    Bool,
    /// `i8`.
    I8,
    /// `i16`.
    I16,
    /// `i32`.
    I32,
    /// `i64`.
    I64,
    /// `u8`.
    U8,
    /// `u16`.
    U16,
    /// `u32`.
    U32,
    /// `u64`.
    U64,
    /// [`f16`](struct@crate::f16). Ops compute in `f32` and round the result.
    F16,
    /// [`bf16`](crate::bf16). Ops compute in `f32` and round the result.
    BF16,
    /// `f32`.
    F32,
    /// `f64`.
    F64,
    /// [`Complex<f32>`](crate::Complex).
    Complex64,
    /// [`Complex<f64>`](crate::Complex).
    Complex128,
    /// Bytes of any length. See [`strings`](crate::strings).
    String,
}

impl DType {
    /// Whether this is a signed or an unsigned integer.
    pub fn is_integer(self) -> bool {
        use DType::*;
        matches!(self, I8 | I16 | I32 | I64 | U8 | U16 | U32 | U64)
    }

    /// Whether this is a real floating-point type.
    pub fn is_floating(self) -> bool {
        matches!(self, Self::F16 | Self::BF16 | Self::F32 | Self::F64)
    }

    /// Whether this is a complex type.
    pub fn is_complex(self) -> bool {
        matches!(self, Self::Complex64 | Self::Complex128)
    }

    /// Whether tensors of this type carry gradients.
    pub fn is_differentiable(self) -> bool {
        self.is_floating() || self.is_complex()
    }

    pub(crate) fn is_numeric(self) -> bool {
        self.is_integer() || self.is_differentiable()
    }

    pub(crate) fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// The type that kernels compute this one in.
    pub(crate) fn computed_as(self) -> Self {
        if self.is_half() { Self::F32 } else { self }
    }

    /// The type of the real part.
    pub(crate) fn real(self) -> Self {
        match self {
            Self::Complex64 => Self::F32,
            Self::Complex128 => Self::F64,
            other => other,
        }
    }

    /// The complex type whose parts can hold this one.
    pub(crate) fn complex(self) -> Self {
        if self.real() == Self::F64 { Self::Complex128 } else { Self::Complex64 }
    }

    /// The bytes that an element takes in storage. A string is stored as its code in a pool.
    pub(crate) fn width(self) -> usize {
        use DType::*;
        match self {
            Bool | I8 | U8 => 1,
            I16 | U16 | F16 | BF16 => 2,
            I32 | U32 | F32 | String => 4,
            I64 | U64 | F64 | Complex64 => 8,
            Complex128 => 16,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

/// Evaluates `$body` with `$T` standing for the Rust type of `$dtype`, which must be in the named
/// class. Any other dtype returns an error. Half precision is in no class but `stored`, since ops
/// receive it as `f32`.
macro_rules! dispatch {
    (real, $($rest:tt)*) => { $crate::engine::tensor::dispatch!(@[F32 f32, F64 f64] $($rest)*) };
    (integer, $($rest:tt)*) => { $crate::engine::tensor::dispatch!(@integers [] $($rest)*) };
    (ordered, $($rest:tt)*) => {
        $crate::engine::tensor::dispatch!(@integers [F32 f32, F64 f64] $($rest)*)
    };
    (number, $($rest:tt)*) => { $crate::engine::tensor::dispatch!(@numbers [] $($rest)*) };
    (stored, $($rest:tt)*) => {
        $crate::engine::tensor::dispatch!(@numbers [Bool bool, F16 half::f16, BF16 half::bf16] $($rest)*)
    };
    (@numbers [$($more:tt)*] $($rest:tt)*) => {
        $crate::engine::tensor::dispatch!(@integers [
            F32 f32, F64 f64,
            Complex64 num_complex::Complex<f32>, Complex128 num_complex::Complex<f64>, $($more)*
        ] $($rest)*)
    };
    (@integers [$($more:tt)*] $($rest:tt)*) => {
        $crate::engine::tensor::dispatch!(@[
            I8 i8, I16 i16, I32 i32, I64 i64, U8 u8, U16 u16, U32 u32, U64 u64, $($more)*
        ] $($rest)*)
    };
    (@[$($variant:ident $type:ty),* $(,)?] $dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            $($crate::DType::$variant => {
                type $T = $type;
                $body
            })*
            other => return Err(other.unsupported()),
        }
    };
}
pub(crate) use dispatch;

impl DType {
    /// The error of an op that has no kernel for this dtype.
    pub(crate) fn unsupported(self) -> crate::Error {
        error!(DType, "this op does not take {self}; `cast` converts")
    }

    /// Fails unless `is_taken` accepts this dtype.
    pub(crate) fn require(self, is_taken: impl FnOnce(Self) -> bool) -> crate::Result<Self> {
        if is_taken(self) { Ok(self) } else { Err(self.unsupported()) }
    }

    /// Fails unless `other` is the same dtype.
    pub(crate) fn same_as(self, other: Self) -> crate::Result<Self> {
        ensure!(self == other, DType, "{self} and {other} do not mix; `cast` converts");
        Ok(self)
    }
}
