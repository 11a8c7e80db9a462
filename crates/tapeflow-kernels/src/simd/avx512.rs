//! The first generation of AVX-512. `fearless_simd` asks for that of Ice Lake, which would leave
//! Skylake and Cascade Lake servers at half their speed.

use std::arch::x86_64::*;
use std::ops::{Add, Div, Mul, Sub};
use std::sync::LazyLock;

use fearless_simd::{Avx2, Level};

use super::{Isa, Vector};

#[derive(Clone, Copy)]
pub(crate) struct Avx512(Avx2);

impl Avx512 {
    #[inline(always)]
    pub(crate) fn detect() -> Option<Self> {
        static FOUND: LazyLock<Option<Avx512>> = LazyLock::new(|| {
            let is_there = is_x86_feature_detected!("avx512f")
                && is_x86_feature_detected!("avx512bw")
                && is_x86_feature_detected!("avx512dq")
                && is_x86_feature_detected!("avx512vl");
            // This is read once, since packed weights are as wide as the vectors.
            let is_allowed = std::env::var_os("TAPEFLOW_NO_AVX512").is_none_or(|x| x.is_empty());
            Level::new().as_avx2().filter(|_| is_there && is_allowed).map(Avx512)
        });
        *FOUND
    }
}

impl Isa for Avx512 {
    const REGISTERS: usize = 32;
    type F32s = F32x16;
    type F64s = F64x8;
    type Subset = Avx2;

    #[inline(always)]
    fn subset(self) -> Avx2 {
        self.0
    }

    #[inline(always)]
    fn enable<R>(self, body: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        #[target_feature(enable = "avx2,bmi1,bmi2,cmpxchg16b,f16c,fma,lzcnt,movbe,popcnt,xsave")]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        // SAFETY: `detect` found the first line of features, and the `Avx2` proves the second.
        unsafe { enabled(body) }
    }
}

macro_rules! vectors {
    ($($name:ident($register:ty) of [$element:ty; $len:literal], mask $mask:ty {
        $splat:ident, $load_first:ident, $store_first:ident, $mul_add:ident, $root:ident,
        $max:ident, $min:ident,
        $($operator:ident::$method:ident = $intrinsic:ident),*
    })*) => {$(
        /// Only an [`Avx512`] makes one, so it too proves that the processor has the set.
        #[derive(Clone, Copy)]
        pub(crate) struct $name($register);

        impl Vector<Avx512, $element> for $name {
            const LEN: usize = $len;

            #[inline(always)]
            fn splat(_: Avx512, value: $element) -> Self {
                // SAFETY: the argument proves the features.
                Self(unsafe { $splat(value) })
            }

            #[inline(always)]
            fn load(_: Avx512, values: &[$element]) -> Self {
                assert_eq!(values.len(), $len);
                // SAFETY: the values fill a register, for which all bits are valid.
                Self(unsafe { values.as_ptr().cast::<$register>().read_unaligned() })
            }

            #[inline(always)]
            fn store(self, out: &mut [$element]) {
                assert_eq!(out.len(), $len);
                // SAFETY: `out` has room for a register, and all bits are valid for its elements.
                unsafe { out.as_mut_ptr().cast::<$register>().write_unaligned(self.0) }
            }

            #[inline(always)]
            fn load_first(_: Avx512, values: &[$element]) -> Self {
                let mask = ((1u32 << values.len().min($len)) - 1) as $mask;
                // SAFETY: the argument proves the features, and the mask covers only `values`.
                Self(unsafe { $load_first(mask, values.as_ptr()) })
            }

            #[inline(always)]
            fn store_first(self, out: &mut [$element]) {
                let mask = ((1u32 << out.len().min($len)) - 1) as $mask;
                // SAFETY: `self` proves the features, and the mask covers only `out`.
                unsafe { $store_first(out.as_mut_ptr(), mask, self.0) }
            }

            #[inline(always)]
            fn mul_add(self, factor: Self, term: Self) -> Self {
                // SAFETY: `self` proves the features.
                Self(unsafe { $mul_add(self.0, factor.0, term.0) })
            }

            #[inline(always)]
            fn root(self) -> Self {
                // SAFETY: `self` proves the features.
                Self(unsafe { $root(self.0) })
            }

            // These instructions give their second operand for a NaN, and for two zeros.
            #[inline(always)]
            fn at_least(self, bound: Self) -> Self {
                // SAFETY: `self` proves the features.
                Self(unsafe { $max(bound.0, self.0) })
            }

            #[inline(always)]
            fn at_most(self, bound: Self) -> Self {
                // SAFETY: `self` proves the features.
                Self(unsafe { $min(bound.0, self.0) })
            }
        }

        $(impl $operator for $name {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                // SAFETY: `self` proves the features.
                Self(unsafe { $intrinsic(self.0, other.0) })
            }
        })*
    )*};
}

vectors! {
    F32x16(__m512) of [f32; 16], mask u16 {
        _mm512_set1_ps, _mm512_maskz_loadu_ps, _mm512_mask_storeu_ps, _mm512_fmadd_ps,
        _mm512_sqrt_ps, _mm512_max_ps, _mm512_min_ps, Div::div = _mm512_div_ps,
        Add::add = _mm512_add_ps, Sub::sub = _mm512_sub_ps, Mul::mul = _mm512_mul_ps
    }
    F64x8(__m512d) of [f64; 8], mask u8 {
        _mm512_set1_pd, _mm512_maskz_loadu_pd, _mm512_mask_storeu_pd, _mm512_fmadd_pd,
        _mm512_sqrt_pd, _mm512_max_pd, _mm512_min_pd, Div::div = _mm512_div_pd,
        Add::add = _mm512_add_pd, Sub::sub = _mm512_sub_pd, Mul::mul = _mm512_mul_pd
    }
}
