//! The Philox 4x32-10 generator of Salmon, Moraes, Dror and Shaw, and TensorFlow's ways of turning
//! its bits into numbers.
//!
//! Each value depends only on the key and its own position, so threads can fill any part.

use crate::Real;
use crate::parallel::for_rows;
use crate::simd::vectorized;

const MULTIPLIERS: [u64; 2] = [0xD251_1F53, 0xCD9E_8D57];
const KEY_STEPS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];
/// Blocks that are computed side by side.
const BATCH: usize = 16;

/// How far a stream's counter moves for each value that is drawn from it.
pub const COUNTS_PER_VALUE: u128 = 256;

/// A place in one of the generator's streams.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Philox {
    /// The place.
    pub counter: u128,
    /// The stream.
    pub key: u64,
}

impl Philox {
    /// Where TensorFlow's stateless ops start for `seed`.
    pub fn scrambled(seed: [u64; 2]) -> Self {
        let counter = u128::from(seed[0]) | u128::from(seed[1]) << 64;
        let [mixed] = Self { counter, key: 0x0246_1e29_3ec8_f720 }.blocks();
        Self { counter: u128::from(join(mixed[2], mixed[3])) << 64, key: join(mixed[0], mixed[1]) }
    }

    /// The place `counts` further on.
    pub fn skip(self, counts: u128) -> Self {
        Self { counter: self.counter.wrapping_add(counts), ..self }
    }

    /// The output at this place and the `N - 1` after it.
    #[inline(always)]
    pub fn blocks<const N: usize>(self) -> [[u32; 4]; N] {
        let mut words = [[0; N]; 4];
        for lane in 0..N {
            let counter = self.counter.wrapping_add(lane as u128);
            for (i, word) in words.iter_mut().enumerate() {
                word[lane] = (counter >> (32 * i)) as u32;
            }
        }
        let mut key = [self.key as u32, (self.key >> 32) as u32];
        let [a, b, c, d] = &mut words;
        for _ in 0..10 {
            for lane in 0..N {
                let first = u64::from(a[lane]) * MULTIPLIERS[0];
                let second = u64::from(c[lane]) * MULTIPLIERS[1];
                a[lane] = (second >> 32) as u32 ^ b[lane] ^ key[0];
                b[lane] = second as u32;
                c[lane] = (first >> 32) as u32 ^ d[lane] ^ key[1];
                d[lane] = first as u32;
            }
            key = [key[0].wrapping_add(KEY_STEPS[0]), key[1].wrapping_add(KEY_STEPS[1])];
        }
        std::array::from_fn(|lane| [a[lane], b[lane], c[lane], d[lane]])
    }

    /// Not generic and not inlined, so that every distribution shares one copy of the rounds.
    #[inline(never)]
    fn batch(self) -> [[u32; 4]; BATCH] {
        vectorized(
            #[inline(always)]
            || self.blocks(),
        )
    }

    /// Fills `out`, making each run of `size` values from the next `size * words` words.
    fn fill<T: Send>(
        self,
        words: usize,
        size: usize,
        out: &mut [T],
        make: impl Fn(&[u32], &mut [T]) + Sync,
    ) {
        let per_batch = 4 * BATCH / words;
        let work = 8 * out.len();
        let mut batches: Vec<_> = out.chunks_mut(per_batch * 64).collect();
        let count = batches.len();
        for_rows(&mut batches[..], count, work, |range, batches| {
            let batches = batches.iter_mut().flat_map(|batch| batch.chunks_mut(per_batch));
            for (index, out) in (range.start * 64..).zip(batches) {
                let bits = self.skip((index * BATCH) as u128).batch();
                for (bits, out) in
                    bits.as_flattened().chunks(size * words).zip(out.chunks_mut(size))
                {
                    make(bits, out);
                }
            }
        });
    }

    /// Fills `out` with values that `make` derives from `W` words each.
    pub fn map<T: Send, const W: usize>(self, out: &mut [T], make: impl Fn([u32; W]) -> T + Sync) {
        self.fill(W, 4 * BATCH / W, out, |bits, out| {
            for (out, &bits) in out.iter_mut().zip(bits.as_chunks().0) {
                *out = make(bits);
            }
        });
    }

    /// Fills `out` from the standard normal distribution.
    pub fn normal<T: Unit>(self, out: &mut [T]) {
        self.fill(T::WORDS, 2, out, |bits, out| {
            out.copy_from_slice(&box_muller(bits)[..out.len()])
        });
    }

    /// Fills `out` from the standard normal distribution, drawing again beyond two deviations.
    pub fn truncated_normal<T: Unit>(self, out: &mut [T]) {
        // Each group of values has a stretch of the stream to itself.
        let size = 4 / T::WORDS;
        for (index, group) in out.chunks_mut(size).enumerate() {
            let start = self.skip((index * size) as u128 * COUNTS_PER_VALUE / 4);
            let mut filled = 0;
            for count in 0.. {
                let [bits] = start.skip(count).blocks();
                for value in bits.chunks(2 * T::WORDS).flat_map(box_muller::<T>) {
                    if value.abs() < T::of(2.0) && filled < group.len() {
                        group[filled] = value;
                        filled += 1;
                    }
                }
                if filled == group.len() {
                    break;
                }
            }
        }
    }
}

impl Philox {
    /// Sample number `index` of a gamma distribution of scale 1, by the method of Marsaglia and
    /// Tsang. Each sample has a stretch of the stream to itself.
    pub fn gamma(self, alpha: f64, index: usize) -> f64 {
        let mut place = self.skip(index as u128 * COUNTS_PER_VALUE);
        // A block gives two numbers, of which TensorFlow takes the second first.
        let mut next = |spare: &mut Option<f64>, pair: fn(&[u32]) -> [f64; 2]| {
            spare.take().unwrap_or_else(|| {
                let [bits] = place.blocks();
                place = place.skip(1);
                let [later, now] = pair(&bits);
                *spare = Some(later);
                now
            })
        };
        let uniforms = |bits: &[u32]| [f64::from_words(bits), f64::from_words(&bits[2..])];
        let (mut normal, mut uniform) = (None, None);
        if !(alpha > 0.0 && alpha.is_finite()) {
            return if alpha >= 0.0 { alpha } else { f64::NAN };
        }
        if (alpha - 1.0).abs() < f64::EPSILON {
            return -(1.0 - next(&mut uniform, uniforms)).ln();
        }
        // A shape below 1 is drawn as one that is 1 larger, and then scaled.
        let d = alpha + if alpha < 1.0 { 2.0 / 3.0 } else { -1.0 / 3.0 };
        loop {
            let x = next(&mut normal, box_muller);
            let v = (1.0 + x / (3.0 * d.sqrt())).powi(3);
            if v > 0.0 && next(&mut uniform, uniforms).ln() < 0.5 * x * x + d * (1.0 - v + v.ln()) {
                let scale = (alpha < 1.0).then(|| next(&mut uniform, uniforms).powf(alpha.recip()));
                return d * v * scale.unwrap_or(1.0);
            }
        }
    }
}

/// Two words as one, the first being the low half.
pub fn join(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

/// A real type that can be drawn from `[0, 1)`.
pub trait Unit: Real {
    /// The words that one value takes.
    const WORDS: usize;

    /// The value that the first [`WORDS`](Self::WORDS) of `bits` stand for.
    fn from_words(bits: &[u32]) -> Self;
}

impl Unit for f32 {
    const WORDS: usize = 1;

    #[inline(always)]
    fn from_words(bits: &[u32]) -> f32 {
        f32::from_bits(1f32.to_bits() | bits[0] & 0x7f_ffff) - 1.0
    }
}

impl Unit for f64 {
    const WORDS: usize = 2;

    #[inline(always)]
    fn from_words(bits: &[u32]) -> f64 {
        f64::from_bits(1f64.to_bits() | join(bits[1], bits[0] & 0xf_ffff)) - 1.0
    }
}

fn box_muller<T: Unit>(bits: &[u32]) -> [T; 2] {
    let radius = (T::of(-2.0) * T::from_words(bits).max(T::of(1e-7)).ln()).sqrt();
    let angle = T::of(std::f64::consts::TAU * T::from_words(&bits[T::WORDS..]).widened());
    let (sine, cosine) = angle.sin_cos();
    [sine * radius, cosine * radius]
}
