//! What the targets share. Each is given a packed folder, of which it uses the files of its family.

use tapeflow_tests::damage::{Files, Rng};

/// Defines a target that uses the files whose names start with any of the given texts.
#[macro_export]
macro_rules! target {
    ($($start:literal),+) => {
        libfuzzer_sys::fuzz_target!(|data: &[u8]| $crate::exercise(data, &[$($start),+]));
        libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
            $crate::mutate(data, size, most, seed)
        });
        libfuzzer_sys::fuzz_crossover!(|own: &[u8], donor: &[u8], out: &mut [u8], seed: u32| {
            $crate::cross(own, donor, out, seed)
        });
    };
}

pub fn exercise(data: &[u8], starts: &[&str]) {
    let mut files = Files::unpack(data);
    files.0.retain(|name, _| starts.iter().any(|start| name.starts_with(start)));
    files.exercise();
}

pub fn mutate(data: &mut [u8], size: usize, most: usize, seed: u32) -> usize {
    let own = data[..size].to_vec();
    cross(&own, &own, &mut data[..most], seed)
}

/// Writes `own` with one change to `out`, and gives its length.
pub fn cross(own: &[u8], donor: &[u8], out: &mut [u8], seed: u32) -> usize {
    let mut files = Files::unpack(own);
    files.damage(&Files::unpack(donor), &mut Rng::with_seed(seed.into()), |bytes, _| {
        let len = bytes.len();
        bytes.resize(len + 16, 0);
        let len = libfuzzer_sys::fuzzer_mutate(bytes, len, len + 16);
        bytes.truncate(len);
    });
    let packed = files.pack();
    let len = packed.len().min(out.len());
    out[..len].copy_from_slice(&packed[..len]);
    len
}
