//! Choosing the instruction set at run time.

#[cfg(target_arch = "x86_64")]
use super::{Avx512, Isa, Portable};

/// Runs `body` compiled for the widest vectors that this processor has.
///
/// Only code that is inlined into `body` benefits, so mark it and all that it calls
/// `#[inline(always)]`. NEON needs no dispatch: every 64-bit Arm processor has it.
#[inline(always)]
pub(crate) fn vectorized<R>(body: impl FnOnce() -> R) -> R {
    #[cfg(target_arch = "x86_64")]
    if let Some(isa) = Avx512::detect() {
        return isa.enable(body);
    } else if let Some(simd) = fearless_simd::Level::new().as_avx2() {
        return Portable(simd).enable(body);
    }
    body()
}

/// [`vectorized`] for the types that are worth three copies of each loop.
#[inline(always)]
pub(crate) fn vectorized_for<T: crate::Number, R>(body: impl FnOnce() -> R) -> R {
    if T::IS_HOT { vectorized(body) } else { body() }
}

/// [`vectorized`], if `HOT`.
#[inline(always)]
pub(crate) fn vectorized_if<const HOT: bool, R>(body: impl FnOnce() -> R) -> R {
    if HOT { vectorized(body) } else { body() }
}

/// Evaluates `$body` with `$isa` the widest set that the processor has, and compiled for it.
#[cfg(target_arch = "x86_64")]
macro_rules! on_widest {
    ($isa:ident => $body:expr) => {{
        let level = fearless_simd::Level::new;
        if let Some($isa) = $crate::simd::Avx512::detect() {
            $crate::simd::Isa::enable(
                $isa,
                #[inline(always)]
                || $body,
            )
        } else if let Some($isa) = level().as_avx2().map($crate::simd::Portable) {
            $crate::simd::Isa::enable(
                $isa,
                #[inline(always)]
                || $body,
            )
        } else {
            let $isa = $crate::simd::Portable(level().as_sse2().expect("x86-64 has SSE2"));
            $body
        }
    }};
}

#[cfg(not(target_arch = "x86_64"))]
macro_rules! on_widest {
    ($isa:ident => $body:expr) => {
        fearless_simd::dispatch!(fearless_simd::Level::new(), simd => {
            let $isa = $crate::simd::Portable(simd);
            $body
        })
    };
}
pub(crate) use on_widest;
