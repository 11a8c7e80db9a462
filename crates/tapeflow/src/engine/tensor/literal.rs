//! Host values as tensors.

use half::{bf16, f16};
use num_complex::Complex;
use smallvec::SmallVec;

use crate::engine::error::{ensure, error};
use crate::engine::ops;
use crate::{DType, Element, Result, Tensor, Variable};

/// What ops take: a tensor, a variable, a reference to either, or a [`Literal`].
#[diagnostic::on_unimplemented(
    message = "an op cannot take `{Self}`",
    label = "expected a tensor, a variable, a number, or an array or a `Vec` of numbers",
    note = "open a `Result` with `?`, and join several tensors with `tf::stack` or `tf::concat`"
)]
pub trait IntoTensor {
    /// Whether the value takes the dtype of a tensor beside it.
    #[doc(hidden)]
    const IS_LITERAL: bool = false;

    /// The value as a tensor. A variable is read.
    #[track_caller]
    fn into_tensor(self) -> Tensor;

    /// As [`into_tensor`](Self::into_tensor), for a tensor that goes straight into an op.
    #[doc(hidden)]
    #[inline]
    #[track_caller]
    fn into_operand(self) -> Tensor
    where
        Self: Sized,
    {
        self.into_tensor()
    }
}

/// A value that goes straight into an op. The user never sees its tensor, and so cannot ask for
/// that tensor's gradient.
pub(crate) struct Unseen<V>(pub(crate) V);

impl<V: IntoTensor> IntoTensor for Unseen<V> {
    const IS_LITERAL: bool = V::IS_LITERAL;

    #[inline]
    fn into_tensor(self) -> Tensor {
        self.0.into_operand()
    }
}

impl IntoTensor for Tensor {
    #[inline]
    fn into_tensor(self) -> Tensor {
        self
    }
}

impl IntoTensor for &Tensor {
    #[inline]
    fn into_tensor(self) -> Tensor {
        self.clone()
    }
}

impl IntoTensor for &&Tensor {
    fn into_tensor(self) -> Tensor {
        (*self).clone()
    }
}

impl IntoTensor for Variable {
    fn into_tensor(self) -> Tensor {
        self.value()
    }
}

impl IntoTensor for &Variable {
    fn into_tensor(self) -> Tensor {
        self.value()
    }

    fn into_operand(self) -> Tensor {
        self.operand()
    }
}

#[diagnostic::do_not_recommend]
impl<L: Literal> IntoTensor for L {
    const IS_LITERAL: bool = true;

    fn into_tensor(self) -> Tensor {
        Tensor::or_failed(L::Element::DTYPE, self.tensor())
    }
}

/// The tensor with a copy of the elements of `literal`.
#[track_caller]
fn flattened<L: Flatten>(literal: &L) -> Result<Tensor> {
    let (mut dims, mut values) = (Dims::new(), Values::new());
    literal.measure(&mut dims);
    match literal.flatten(&dims, &mut values) {
        true => Tensor::from_slice(&values, &dims[..]),
        false => Err(error!(Shape, "the rows differ in length").here("Constant")),
    }
}

/// The tensor with this value. A [`Literal`] has its Rust type, so `constant(3.0)` is `f64`. A `Vec`
/// of numbers gives the tensor its memory, as in [`Tensor::from_vec`].
///
/// ```
/// # use tapeflow as tf;
/// let matrix = tf::constant([[1.0f32, 2.0, 3.0], [4.0, 5.0, 6.0]]);
/// assert_eq!(matrix.dims()?, [2, 3]);
/// assert_eq!(tf::constant(["a", "b"]).dtype(), tf::DType::String);
/// # Ok::<(), tf::Error>(())
/// ```
#[track_caller]
pub fn constant(value: impl IntoTensor) -> Tensor {
    value.into_tensor()
}

/// A host value: an [`Element`], a `&str`, a `usize` or an `isize` (as `i64`), or arrays, slices
/// and vectors of those, nested to any depth.
///
/// Beside a tensor, or assigned to a variable, a literal takes that dtype. Floats round, a float
/// never becomes an integer, and an integer out of range is an error.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a host value that a tensor can be made from",
    label = "expected a number, a flag or a string, or arrays, slices or vectors of those"
)]
pub trait Literal: sealed::Flatten {}

#[diagnostic::do_not_recommend]
impl<L: sealed::Flatten + ?Sized> Literal for L {}

pub(super) mod sealed {
    use super::{Element, Result, SmallVec, Tensor, flattened};

    pub(crate) type Dims = SmallVec<[usize; 4]>;
    pub(crate) type Values<T> = SmallVec<[T; 4]>;

    pub trait Flatten {
        type Element: Element;

        /// Appends the sizes that the type alone fixes, and 0 for the others.
        fn measure_type(_: &mut Dims) {}
        /// Appends the sizes along the first row of each axis.
        fn measure(&self, _: &mut Dims) {}
        /// Appends the elements, and tells whether they have the shape `dims`.
        fn flatten(&self, dims: &[usize], out: &mut Values<Self::Element>) -> bool;

        /// The tensor with this value.
        #[track_caller]
        fn tensor(self) -> Result<Tensor>
        where
            Self: Sized,
        {
            flattened(&self)
        }

        /// The tensor with these rows. Elements override this, to hand over the vector's memory.
        #[track_caller]
        fn tensor_of_rows(rows: Vec<Self>) -> Result<Tensor>
        where
            Self: Sized,
        {
            flattened(&rows)
        }
    }
}
use sealed::{Dims, Flatten, Values};

macro_rules! scalars {
    ($($type:ty => $element:ty: $convert:expr $(=> $more:item)?),* $(,)?) => {$(
        impl Flatten for $type {
            type Element = $element;

            #[inline]
            fn flatten(&self, _: &[usize], out: &mut Values<$element>) -> bool {
                out.push(($convert as fn(&Self) -> $element)(self));
                true
            }

            $($more)?
        }
    )*};
    ($($type:ty),* $(,)?) => {
        scalars!($($type => $type: Clone::clone =>
            fn tensor_of_rows(rows: Vec<Self>) -> Result<Tensor> {
                let len = rows.len();
                Tensor::from_vec(rows, [len])
            }
        ),*);
    };
}
scalars!(bool, i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64);
scalars!(Complex<f32>, Complex<f64>, String, Box<[u8]>);
scalars! {
    str => String: str::to_owned,
    usize => i64: |&size| size.try_into().unwrap_or(i64::MAX),
    isize => i64: |&size| size as i64,
}

macro_rules! sequences {
    ($([$($generics:tt)*] $type:ty: $least:expr $(=> $more:item)?),*) => {$(
        impl<L: Flatten, $($generics)*> Flatten for $type {
            type Element = L::Element;

            fn measure_type(dims: &mut Dims) {
                dims.push($least);
                L::measure_type(dims);
            }

            fn measure(&self, dims: &mut Dims) {
                dims.push(self.len());
                match self.first() {
                    Some(first) => first.measure(dims),
                    None => L::measure_type(dims),
                }
            }

            fn flatten(&self, dims: &[usize], out: &mut Values<L::Element>) -> bool {
                self.len() == dims[0] && self.iter().all(|row| row.flatten(&dims[1..], out))
            }

            $($more)?
        }
    )*};
}
sequences! {
    [const N: usize] [L; N]: N,
    [] [L]: 0,
    [] Vec<L>: 0 => fn tensor(self) -> Result<Tensor> { L::tensor_of_rows(self) }
}

impl<L: Flatten + ?Sized> Flatten for &L {
    type Element = L::Element;

    fn measure_type(dims: &mut Dims) {
        L::measure_type(dims);
    }

    fn measure(&self, dims: &mut Dims) {
        L::measure(self, dims);
    }

    fn flatten(&self, dims: &[usize], out: &mut Values<L::Element>) -> bool {
        L::flatten(self, dims, out)
    }
}

/// `value` as a tensor, of `dtype` if it is a literal.
#[inline]
#[track_caller]
pub(crate) fn like<V: IntoTensor>(value: V, dtype: DType) -> Tensor {
    let tensor = value.into_tensor();
    if V::IS_LITERAL { adapt(tensor, dtype) } else { tensor }
}

/// Both values as tensors, with a literal taking the other's dtype. Of two literals, an integer
/// yields to a float, and otherwise the second to the first.
#[inline]
#[track_caller]
pub(crate) fn alike<A: IntoTensor, B: IntoTensor>(a: A, b: B) -> [Tensor; 2] {
    if A::IS_LITERAL && !B::IS_LITERAL {
        let b = b.into_tensor();
        // The error of a failed tensor comes before any that its dtype could cause.
        [if b.check().is_ok() { like(a, b.dtype()) } else { b.clone() }, b]
    } else if A::IS_LITERAL {
        let (a, b) = (a.into_tensor(), b.into_tensor());
        let dtype = if a.dtype().is_integer() && b.dtype().is_differentiable() {
            b.dtype()
        } else {
            a.dtype()
        };
        [adapt(a, dtype), adapt(b, dtype)]
    } else {
        let a = a.into_tensor();
        let b = like(b, a.dtype());
        [a, b]
    }
}

/// Converts a literal's tensor to `dtype`, if that loses no more than rounding does.
#[track_caller]
pub(crate) fn adapt(literal: Tensor, dtype: DType) -> Tensor {
    if literal.dtype() == dtype {
        return literal;
    }
    match convert_exactly(&literal, dtype) {
        Ok(tensor) => tensor,
        Err(error) => Tensor::failed(dtype, error.here("Constant")),
    }
}

fn convert_exactly(literal: &Tensor, to: DType) -> Result<Tensor> {
    let from = literal.spec()?.dtype;
    let widens = from.is_integer() && to.is_numeric()
        || from.is_floating() && to.is_differentiable()
        || from.is_complex() && to.is_complex();
    ensure!(widens, DType, "a literal of {from} cannot stand for {to}; `cast` converts");
    let converted = ops::convert(literal, to)?;
    if to.is_integer() {
        for (before, after) in literal.widened()?.zip(converted.widened()?) {
            let value = before.integer().unwrap_or_default();
            ensure!(after.integer() == Some(value), OutOfRange, "{value} does not fit in {to}");
        }
    }
    Ok(converted)
}
