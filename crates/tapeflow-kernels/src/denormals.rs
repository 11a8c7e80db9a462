//! Flushing denormal numbers to zero, as TensorFlow does: arithmetic on them can be a hundred times
//! slower, and optimizer slots decay into them.

use std::marker::PhantomData;

/// While this lives, the thread treats denormals as zero. Dropping it restores the old setting.
///
/// The compiler assumes the default setting, so it may fold or move arithmetic across this guard's
/// edges. Hold it around a call through a pointer, which nothing can cross.
#[must_use]
pub struct FlushDenormals {
    /// The setting to restore, if this changed it.
    previous: Option<control::Word>,
    _same_thread: PhantomData<*const ()>,
}

impl FlushDenormals {
    /// Starts flushing.
    #[inline]
    pub fn begin() -> Self {
        Self::with_bits(control::FLUSH)
    }

    /// Stops flushing, for code that relies on denormals.
    #[cfg(feature = "linalg")]
    pub(crate) fn suspend() -> Self {
        Self::with_bits(0)
    }

    #[inline]
    fn with_bits(bits: control::Word) -> Self {
        let previous = Some(control::read()).filter(|word| word & control::FLUSH != bits);
        previous.into_iter().for_each(|word| control::write(word & !control::FLUSH | bits));
        Self { previous, _same_thread: PhantomData }
    }
}

impl Drop for FlushDenormals {
    #[inline]
    fn drop(&mut self) {
        self.previous.into_iter().for_each(control::write);
    }
}

#[cfg(target_arch = "x86_64")]
mod control {
    use std::arch::asm;

    pub(super) type Word = u32;
    /// MXCSR's flush-to-zero and denormals-are-zero bits.
    pub(super) const FLUSH: Word = 1 << 15 | 1 << 6;

    #[inline]
    pub(super) fn read() -> Word {
        let mut word = 0;
        // SAFETY: stores four bytes to a live `u32`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut word, options(nostack, preserves_flags)) };
        word
    }

    #[inline]
    pub(super) fn write(word: Word) {
        // SAFETY: the word is one that `read` gave, at most with `FLUSH` changed, so no reserved
        // bit is set and no exception is unmasked. No memory access depends on a denormal's value.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const word, options(nostack)) };
    }
}

#[cfg(target_arch = "aarch64")]
mod control {
    use std::arch::asm;

    pub(super) type Word = u64;
    /// FPCR's flush-to-zero bit.
    pub(super) const FLUSH: Word = 1 << 24;

    #[inline]
    pub(super) fn read() -> Word {
        let word;
        // SAFETY: reads a register that user code may always read.
        unsafe { asm!("mrs {}, fpcr", out(reg) word, options(nostack, preserves_flags)) };
        word
    }

    #[inline]
    pub(super) fn write(word: Word) {
        // SAFETY: the word is one that `read` gave, at most with `FLUSH` changed, so no trap is
        // enabled. No memory access depends on a denormal's value.
        unsafe { asm!("msr fpcr, {}", in(reg) word, options(nostack)) };
    }
}

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod control {
    pub(super) type Word = u8;
    pub(super) const FLUSH: Word = 0;

    pub(super) fn read() -> Word {
        0
    }

    pub(super) fn write(_: Word) {}
}
