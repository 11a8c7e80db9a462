//! What disks and downloads do to a file.

use fastrand::Rng;

/// Cuts `bytes` short, or changes up to three of them.
pub fn damage_bytes(bytes: &mut Vec<u8>, rng: &mut Rng) {
    if bytes.is_empty() {
        return bytes.push(rng.u8(..));
    }
    if rng.u8(..4) == 0 {
        return bytes.truncate(rng.usize(..bytes.len()));
    }
    for _ in 0..rng.u8(1..=3) {
        let place = rng.usize(..bytes.len());
        bytes[place] ^= if rng.bool() { 1 << rng.u8(..8) } else { rng.u8(1..) };
    }
}
