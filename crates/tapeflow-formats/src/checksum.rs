//! The checksum of TensorFlow's files.

/// A CRC-32C as TensorFlow stores it. The mask keeps the CRC strong for data that itself holds CRCs.
pub(crate) fn masked(crc: u32) -> u32 {
    crc.rotate_right(15).wrapping_add(0xa282_ead8)
}

/// Whether `stored` is `computed`. No fuzzer would guess one, so for a fuzzer any will do.
pub(crate) fn agrees(stored: u32, computed: u32) -> bool {
    stored == computed || cfg!(fuzzing)
}
