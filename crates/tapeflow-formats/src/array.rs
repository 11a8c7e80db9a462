//! An array, as every format here holds one.

use std::borrow::Cow;

use crate::Result;
use crate::error::error;

macro_rules! data_types {
    ($($variant:ident = $number:literal, $name:literal, $width:literal;)*) => {
        /// An element type, with TensorFlow's number for it.
        #[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
        pub enum DataType {
            $(#[doc = $name] $variant = $number,)*
        }

        impl DataType {
            /// The type of this number. That of a reference to it is 100 more.
            pub fn of_number(number: i32) -> Result<Self> {
                match if number > 100 { number - 100 } else { number } {
                    $($number => Ok(Self::$variant),)*
                    other => Err(error!(Unsupported, "unsupported dtype {}", Self::name_of(other))),
                }
            }

            /// TensorFlow's name for the type of this number.
            pub fn name_of(number: i32) -> Cow<'static, str> {
                match number {
                    $($number => $name.into(),)*
                    11 | 12 | 13 | 15 | 16 => "quantized integer".into(),
                    Self::RESOURCE => "resource".into(),
                    Self::VARIANT => "variant".into(),
                    24..=28 => "float8".into(),
                    other => format!("number {other}").into(),
                }
            }

            /// The bytes of one element, or 0 for strings.
            pub fn width(self) -> usize {
                match self {
                    $(Self::$variant => $width,)*
                }
            }
        }
    };
}

data_types! {
    F32 = 1, "float32", 4;
    F64 = 2, "float64", 8;
    I32 = 3, "int32", 4;
    U8 = 4, "uint8", 1;
    I16 = 5, "int16", 2;
    I8 = 6, "int8", 1;
    String = 7, "string", 0;
    Complex64 = 8, "complex64", 8;
    I64 = 9, "int64", 8;
    Bool = 10, "bool", 1;
    BF16 = 14, "bfloat16", 2;
    U16 = 17, "uint16", 2;
    Complex128 = 18, "complex128", 16;
    F16 = 19, "float16", 2;
    U32 = 22, "uint32", 4;
    U64 = 23, "uint64", 8;
}

impl DataType {
    /// The number of the type of variables' and tables' handles.
    pub const RESOURCE: i32 = 20;
    /// The number of the type of lists, optionals and iterators.
    pub const VARIANT: i32 = 21;
}

/// A dense array.
#[derive(Debug, Clone, PartialEq)]
pub struct Array<'a> {
    /// The type of the elements.
    pub dtype: DataType,
    /// The size of each axis.
    pub dims: Vec<usize>,
    /// The elements, in row-major order.
    pub elements: Elements<'a>,
}

/// The elements of an [`Array`].
#[derive(Debug, Clone, PartialEq)]
pub enum Elements<'a> {
    /// Little-endian numbers, side by side.
    Numbers(Cow<'a, [u8]>),
    /// Strings of any bytes.
    Strings(Vec<Box<[u8]>>),
}

/// The product of `dims` and `width`, which does not overflow even without the sizes that are 0.
pub(crate) fn checked_len(dims: &[usize], width: usize) -> Result<usize> {
    let bound = dims.iter().try_fold(width.max(1), |len, &size| len.checked_mul(size.max(1)));
    bound.ok_or_else(|| error!(TooLarge, "shape {dims:?} is too large"))?;
    Ok(dims.iter().product::<usize>() * width)
}

/// `len` copies of `value`, where a file chose `len`.
pub(crate) fn filled<T: Clone>(value: T, len: usize) -> Result<Vec<T>> {
    let mut vector = Vec::new();
    vector
        .try_reserve_exact(len)
        .map_err(|_| error!(TooLarge, "there is no memory for {len} more elements"))?;
    vector.resize(len, value);
    Ok(vector)
}

/// The position of each point of a box of sizes `dims`, in row-major order, where a step along each
/// axis goes as far as its entry in `strides`.
pub(crate) fn positions(dims: &[usize], strides: &[usize]) -> impl Iterator<Item = usize> {
    (0..dims.iter().product()).map(move |point: usize| {
        let along =
            |(rest, position), (&size, &stride)| (rest / size, position + rest % size * stride);
        dims.iter().zip(strides).rev().fold((point, 0), along).1
    })
}
