//! Resizing images of bytes bilinearly, which is what follows the decoding of nearly every photo.

use crate::parallel::for_rows;

/// The two old pixels around a new one, and how far it lies towards the second.
#[derive(Clone, Copy)]
struct Between([usize; 2], f32);

/// With the outer edges of the old and the new pixels in the same places.
fn places(old: usize, new: usize) -> Vec<Between> {
    let between = |pixel: usize| {
        let place = (pixel as f32 + 0.5) * (old as f32 / new as f32) - 0.5;
        let pixels = [place.floor(), place.floor() + 1.0].map(|own| (own as usize).min(old - 1));
        Between(pixels, place - place.floor())
    };
    (0..new).map(between).collect()
}

/// Resizes `images` from the height and the width `old` to `new`. Neither they nor `out` is empty.
pub fn resize(images: &[u8], old: [usize; 2], new: [usize; 2], channels: usize, out: &mut [f32]) {
    let (down, across) = (places(old[0], new[0]), places(old[1], new[1]));
    let (old_len, new_len) = (old[1] * channels, new[1] * channels);
    let levels = |&Between(pixels, share): &Between| {
        (0..channels).map(move |own| Between(pixels.map(|pixel| pixel * channels + own), share))
    };
    let across: Vec<_> = across.iter().flat_map(levels).collect();
    let (rows, work) = (out.len() / new_len, out.len() * 4);
    for_rows(out, rows, work, |rows, out| {
        for (row, out) in rows.zip(out.chunks_mut(new_len)) {
            let Between(lines, fall) = down[row % new[0]];
            let lines =
                lines.map(|line| &images[(row / new[0] * old[0] + line) * old_len..][..old_len]);
            for (out, &Between([left, right], share)) in out.iter_mut().zip(&across) {
                let [top, bottom] = lines.map(|line| {
                    let (left, right) = (f32::from(line[left]), f32::from(line[right]));
                    (right - left) * share + left
                });
                *out = (bottom - top) * fall + top;
            }
        }
    });
}
