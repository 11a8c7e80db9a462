//! The hashes of bytes that TensorFlow's files depend on, bit for bit. A model's weights are
//! indexed by them, so they can never change.

/// FarmHash's three primes.
const K0: u64 = 0xc3a5_c85c_97cb_3127;
const K1: u64 = 0xb492_b66f_be98_f273;
const K2: u64 = 0x9ae1_6a3b_2f90_404f;
/// MurmurHash's multiplier.
const M: u64 = 0xc6a4_a793_5bd1_e995;

type Word = std::num::Wrapping<u64>;

fn w(value: u64) -> Word {
    std::num::Wrapping(value)
}

/// The `N` bytes from `at`, as a little-endian number.
#[inline(always)]
fn read<const N: usize>(bytes: &[u8], at: usize) -> Word {
    let mut word = [0; 8];
    word[..N].copy_from_slice(&bytes[at..at + N]);
    w(u64::from_le_bytes(word))
}

fn turned(word: Word, bits: u32) -> Word {
    w(word.0.rotate_right(bits))
}

fn stirred(word: Word) -> Word {
    word ^ (word >> 47)
}

fn merged(a: Word, b: Word, factor: Word) -> Word {
    stirred((b ^ stirred((a ^ b) * factor)) * factor) * factor
}

/// FarmHash's `Fingerprint64`.
pub fn fingerprint(bytes: &[u8]) -> u64 {
    let (len, [k0, k1, k2]) = (bytes.len(), [K0, K1, K2].map(w));
    let (count, word) = (w(len as u64), |at| read::<8>(bytes, at));
    let factor = k2 + count * w(2);
    let of_four = |[a, b, c, d]: [Word; 4], salt: Word| {
        let first = turned(a + b, 43) + turned(c, 30) + d;
        (first, merged(first, a + turned(b + salt, 18) + c, factor))
    };
    let ends = |prime| [word(0) * prime, word(8), word(len - 8) * factor, word(len - 16) * k2];
    let hash = match len {
        0 => k2,
        1..4 => {
            let [first, middle, last] = [0, len / 2, len - 1].map(|at| read::<1>(bytes, at));
            stirred(((first + (middle << 8)) * k2) ^ ((count + (last << 2)) * k0)) * k2
        }
        4..8 => merged(count + (read::<4>(bytes, 0) << 3), read::<4>(bytes, len - 4), factor),
        8..=16 => {
            let (a, b) = (word(0) + k2, word(len - 8));
            merged(turned(b, 37) * factor + a, (turned(a, 25) + b) * factor, factor)
        }
        17..=32 => of_four(ends(k1), k2).1,
        33..=64 => {
            let (y, z) = of_four(ends(k2), k2);
            let [c, d] = [y + word(len - 32), z + word(len - 24)].map(|sum| sum * factor);
            of_four([word(16) * factor, word(24), c, d], word(0) * k2).1
        }
        _ => of_blocks(bytes),
    };
    hash.0
}

/// The fingerprint of more than 64 bytes.
fn of_blocks(bytes: &[u8]) -> Word {
    let [k0, k1, k2] = [K0, K1, K2].map(w);
    let (seed, zero) = (w(81), [w(0); 2]);
    let y = seed * k1 + w(113);
    let (x, z) = (seed * k2 + read::<8>(bytes, 0), stirred(y * k2 + w(113)) * k2);
    let mut state = State { x, y, z, low: zero, high: zero };
    // The last block is the last 64 bytes, which may overlap the block before.
    for block in bytes[..bytes.len() - 1].chunks_exact(64) {
        state.absorb(block, k1, w(1));
    }
    let factor = k1 + ((state.z & w(0xff)) << 1);
    state.high[0] += w((bytes.len() as u64 - 1) % 64);
    state.low[0] += state.high[0];
    state.high[0] += state.low[0];
    state.absorb(&bytes[bytes.len() - 64..], factor, w(9));

    let State { x, y, z, low, high } = state;
    let first = merged(low[0], high[0], factor) + stirred(y) * k0 + z;
    merged(first, merged(low[1], high[1], factor) + x, factor)
}

struct State {
    x: Word,
    y: Word,
    z: Word,
    /// What the first and the second half of the last block have left.
    low: [Word; 2],
    high: [Word; 2],
}

impl State {
    fn absorb(&mut self, block: &[u8], factor: Word, weight: Word) {
        let word = |index: usize| read::<8>(block, 8 * index);
        let half = |first: usize, a: Word, b: Word| {
            let (a, last) = (a + word(first), word(first + 3));
            let sum = a + word(first + 1) + word(first + 2);
            [sum + last, turned(b + a + last, 21) + turned(sum, 44) + a]
        };
        let Self { x, y, z, low, high } = *self;
        let x = (turned(x + y + low[0] + word(1), 37) * factor) ^ (high[1] * weight);
        let y = turned(y + low[1] + word(6), 42) * factor + low[0] * weight + word(5);
        let z = turned(z + high[0], 33) * factor;
        let (low, high) =
            (half(0, low[1] * factor, x + high[0]), half(4, z + high[1], y + word(2)));
        *self = Self { x: z, y, z: x, low, high };
    }
}

/// One fingerprint for two, in this order. Feature crosses use it.
pub fn concatenated(first: u64, second: u64) -> u64 {
    let mixed = (w(first ^ M) ^ (stirred(w(second) * w(M)) * w(M))) * w(M);
    stirred(stirred(mixed) * w(M)).0
}

/// MurmurHash64A with TensorFlow's seed, which its older ops and its dense tables use.
pub fn murmur(bytes: &[u8]) -> u64 {
    const SEED: u64 = 0xde_cafc_affe;
    let (words, rest) = bytes.as_chunks();
    let mut hash = w(SEED) ^ (w(bytes.len() as u64) * w(M));
    for &word in words {
        hash = (hash ^ (stirred(w(u64::from_le_bytes(word)) * w(M)) * w(M))) * w(M);
    }
    if !rest.is_empty() {
        let word = rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        hash = (hash ^ w(word)) * w(M);
    }
    stirred(stirred(hash) * w(M)).0
}
