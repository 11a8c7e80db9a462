//! Element types, as Rust types.

use bytemuck::{NoUninit, Pod};
use half::{bf16, f16};
use num_complex::Complex;

use super::{Shape, Storage, Value, strings};
use crate::engine::error::{error, try_with_capacity};
use crate::{DType, Result, Tensor, TensorSpec};

/// A Rust type that a tensor's elements can be made from and read as.
///
/// These are `bool`, the integers up to 64 bits, the four floats, [`Complex`] of `f32` and `f64`,
/// and for [`DType::String`] both `String` and `Box<[u8]>`.
#[diagnostic::on_unimplemented(
    message = "no tensor has elements of `{Self}`",
    note = "name the type of the tensor's dtype, such as `f32`, `i64` or `bool`, and convert after"
)]
pub trait Element: Clone + sealed::Transfer {
    /// The dtype of tensors that hold this type.
    const DTYPE: DType;
}

mod sealed {
    use super::{Result, Shape, Tensor, error};

    pub trait Transfer: Sized {
        /// `values` has as many elements as `shape`.
        fn pack(values: &[Self], shape: Shape) -> Result<Tensor>;
        /// `tensor` has this type's dtype.
        fn unpack(tensor: &Tensor) -> Result<Vec<Self>>;

        /// As `pack`, without a copy where that can be done.
        fn adopt(values: Vec<Self>, shape: Shape) -> Result<Tensor> {
            Self::pack(&values, shape)
        }

        /// As `unpack`, without a copy.
        fn borrow(_: &Tensor) -> Result<&[Self]> {
            Err(error!(DType, "strings are not stored as a slice; `to_vec` copies them"))
        }
    }
}

/// Any number, without loss.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Wide {
    Signed(i64),
    Unsigned(u64),
    Real(f64),
    Complex(Complex<f64>),
}

impl Wide {
    #[inline(always)]
    pub(crate) fn real(self) -> f64 {
        f64::narrow(self)
    }

    /// The value, if it is an integer's.
    pub(crate) fn integer(self) -> Option<i128> {
        match self {
            Self::Signed(value) => Some(value.into()),
            Self::Unsigned(value) => Some(value.into()),
            Self::Real(_) | Self::Complex(_) => None,
        }
    }
}

/// An element of fixed size.
pub(crate) trait Plain: Element + NoUninit {
    /// The type in storage, where every bit pattern must be a value.
    type Stored: Pod;

    fn load(stored: Self::Stored) -> Self;
    fn widen(self) -> Wide;
    /// Converts as `as` does, and drops an imaginary part.
    fn narrow(value: Wide) -> Self;
}

macro_rules! plain {
    ($type:ty as $dtype:ident, widen: $widen:expr, narrow: $narrow:expr) => {
        plain!($type as $dtype, stored: $type, |stored| stored, widen: $widen, narrow: $narrow);
    };
    (
        $type:ty as $dtype:ident, stored: $stored:ty, $load:expr,
        widen: $widen:expr, narrow: $narrow:expr
    ) => {
        impl Element for $type {
            const DTYPE: DType = DType::$dtype;
        }

        impl sealed::Transfer for $type {
            fn pack(values: &[Self], shape: Shape) -> Result<Tensor> {
                Tensor::from_bytes(TensorSpec::of(Self::DTYPE, shape), bytemuck::cast_slice(values))
            }

            fn unpack(tensor: &Tensor) -> Result<Vec<Self>> {
                let stored = tensor.values()?;
                let mut values = try_with_capacity(stored.len())?;
                values.extend(stored.iter().map(|&stored| Self::load(stored)));
                Ok(values)
            }

            fn adopt(values: Vec<Self>, shape: Shape) -> Result<Tensor> {
                let value = Value::Dense(Storage::adopt(values)?, None);
                Ok(Tensor::new(TensorSpec::of(Self::DTYPE, shape), value))
            }

            fn borrow(tensor: &Tensor) -> Result<&[Self]> {
                // Of these types, only `bool` has bit patterns that are not values.
                bytemuck::checked::try_cast_slice(tensor.bytes()?)
                    .map_err(|_| error!(DType, "a bool is neither 0 nor 1; `to_vec` converts it"))
            }
        }

        impl Plain for $type {
            type Stored = $stored;

            #[inline(always)]
            fn load(stored: $stored) -> Self {
                ($load as fn($stored) -> Self)(stored)
            }

            #[inline(always)]
            fn widen(self) -> Wide {
                ($widen as fn(Self) -> Wide)(self)
            }

            #[inline(always)]
            fn narrow(value: Wide) -> Self {
                ($narrow as fn(Wide) -> Self)(value)
            }
        }
    };
}

macro_rules! primitives {
    ($($wide:ident: $($type:ty as $dtype:ident),*;)*) => {$($(
        plain!($type as $dtype, widen: |x| Wide::$wide(x.into()), narrow: |wide| match wide {
            Wide::Signed(value) => value as Self,
            Wide::Unsigned(value) => value as Self,
            Wide::Real(value) => value as Self,
            Wide::Complex(value) => value.re as Self,
        });
    )*)*};
}
primitives! {
    Signed: i8 as I8, i16 as I16, i32 as I32, i64 as I64;
    Unsigned: u8 as U8, u16 as U16, u32 as U32, u64 as U64;
    Real: f32 as F32, f64 as F64;
}

plain!(bool as Bool, stored: u8, |byte| byte != 0,
    widen: |value| Wide::Unsigned(value.into()),
    narrow: |value| Complex::<f64>::narrow(value) != Complex::ZERO);
plain!(f16 as F16,
    widen: |value| Wide::Real(value.into()),
    narrow: |value| f16::from_f32(f32::narrow(value)));
plain!(bf16 as BF16,
    widen: |value| Wide::Real(value.into()),
    narrow: |value| bf16::from_f32(f32::narrow(value)));
plain!(Complex<f32> as Complex64,
    widen: |z| Wide::Complex(Complex::new(z.re.into(), z.im.into())),
    narrow: |value| Complex::new(f32::narrow(value), Complex::<f64>::narrow(value).im as f32));
plain!(Complex<f64> as Complex128, widen: Wide::Complex, narrow: |value| match value {
    Wide::Complex(z) => z,
    real => real.real().into(),
});

impl Element for Box<[u8]> {
    const DTYPE: DType = DType::String;
}

impl sealed::Transfer for Box<[u8]> {
    fn pack(values: &[Self], shape: Shape) -> Result<Tensor> {
        strings::pack(values.iter().map(|bytes| &**bytes), shape)
    }

    fn unpack(tensor: &Tensor) -> Result<Vec<Self>> {
        Ok(tensor.strings()?.iter().map(Box::from).collect())
    }
}

impl Element for String {
    const DTYPE: DType = DType::String;
}

impl sealed::Transfer for String {
    fn pack(values: &[Self], shape: Shape) -> Result<Tensor> {
        strings::pack(values.iter().map(String::as_bytes), shape)
    }

    fn unpack(tensor: &Tensor) -> Result<Vec<Self>> {
        let text = |(index, bytes)| match str::from_utf8(bytes) {
            Ok(text) => Ok(text.to_owned()),
            Err(_) => Err(error!(DType, "string {index} is not UTF-8; read it as `Box<[u8]>`")),
        };
        tensor.strings()?.iter().enumerate().map(text).collect()
    }
}
