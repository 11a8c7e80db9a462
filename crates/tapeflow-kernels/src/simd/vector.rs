//! The few operations on vectors that the products and `overwrite` need, for each instruction set.

use std::ops::{Add, Div, Mul, Sub};

use fearless_simd::{Select, Simd, SimdFloat, SimdFloatElement};

use crate::Real;

/// An instruction set. A value proves that the processor has it.
pub(crate) trait Isa: Copy {
    /// The number of vector registers.
    const REGISTERS: usize;
    type F32s: Vector<Self, f32>;
    type F64s: Vector<Self, f64>;
    /// A set that this one includes, for shuffling short vectors.
    type Subset: Simd;

    fn subset(self) -> Self::Subset;

    /// Runs `body`, compiled for this set.
    fn enable<R>(self, body: impl FnOnce() -> R) -> R;
}

/// A register full of `T`.
pub(crate) trait Vector<I, T>:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    const LEN: usize;

    fn splat(isa: I, value: T) -> Self;
    /// Takes exactly [`LEN`](Self::LEN) values.
    fn load(isa: I, values: &[T]) -> Self;
    fn store(self, out: &mut [T]);
    /// Takes at most [`LEN`](Self::LEN) values, and zeros for the rest.
    fn load_first(isa: I, values: &[T]) -> Self;
    fn store_first(self, out: &mut [T]);
    /// `self * factor + term`.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    /// The square root.
    fn root(self) -> Self;
    /// `bound` where `self` is below it, and otherwise `self`.
    fn at_least(self, bound: Self) -> Self;
    /// `bound` where `self` is above it, and otherwise `self`.
    fn at_most(self, bound: Self) -> Self;

    /// Takes at most [`LEN`](Self::LEN) values, and is quick if they are that many.
    #[inline(always)]
    fn load_some(isa: I, values: &[T]) -> Self {
        if values.len() == Self::LEN {
            Self::load(isa, values)
        } else {
            Self::load_first(isa, values)
        }
    }

    #[inline(always)]
    fn store_some(self, out: &mut [T]) {
        if out.len() == Self::LEN { self.store(out) } else { self.store_first(out) }
    }
}

/// A real type, and its widest vector.
pub(crate) trait Lanes: Real + SimdFloatElement {
    type Vector<I: Isa>: Vector<I, Self>;
    type Short<S: Simd>: SimdFloat<S, Element = Self>;
}

impl Lanes for f32 {
    type Vector<I: Isa> = I::F32s;
    type Short<S: Simd> = fearless_simd::f32x4<S>;
}

impl Lanes for f64 {
    type Vector<I: Isa> = I::F64s;
    type Short<S: Simd> = fearless_simd::f64x2<S>;
}

/// One of the instruction sets that `fearless_simd` has.
#[derive(Clone, Copy)]
pub(crate) struct Portable<S>(pub(crate) S);

impl<S: Simd> Isa for Portable<S> {
    const REGISTERS: usize = if cfg!(target_arch = "aarch64") { 32 } else { 16 };
    type F32s = S::f32s;
    type F64s = S::f64s;
    type Subset = S;

    #[inline(always)]
    fn subset(self) -> S {
        self.0
    }

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        self.0.vectorize(body)
    }
}

impl<S: Simd, T: Real + SimdFloatElement, V: SimdFloat<S, Element = T>> Vector<Portable<S>, T>
    for V
{
    const LEN: usize = <V as fearless_simd::SimdBase<S>>::LEN;

    #[inline(always)]
    fn splat(isa: Portable<S>, value: T) -> Self {
        fearless_simd::SimdBase::splat(isa.0, value)
    }

    #[inline(always)]
    fn load(isa: Portable<S>, values: &[T]) -> Self {
        V::from_slice(isa.0, values)
    }

    #[inline(always)]
    fn store(self, out: &mut [T]) {
        self.store_slice(out);
    }

    #[inline(always)]
    fn load_first(isa: Portable<S>, values: &[T]) -> Self {
        V::from_fn(isa.0, |lane| values.get(lane).copied().unwrap_or(T::ZERO))
    }

    #[inline(always)]
    fn store_first(self, out: &mut [T]) {
        // A fixed count of lanes, so that this does not become a call to `memcpy`.
        for (lane, &value) in self.as_slice().iter().enumerate() {
            if let Some(out) = out.get_mut(lane) {
                *out = value;
            }
        }
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        SimdFloat::mul_add(self, factor, term)
    }

    #[inline(always)]
    fn root(self) -> Self {
        SimdFloat::sqrt(self)
    }

    #[inline(always)]
    fn at_least(self, bound: Self) -> Self {
        self.simd_lt(bound).select(bound, self)
    }

    #[inline(always)]
    fn at_most(self, bound: Self) -> Self {
        self.simd_gt(bound).select(bound, self)
    }
}
