//! The gradient for the filters. Each plane of it is a product that sums over the tiles.

use std::ops::Range;

use smallvec::SmallVec;

use super::Tiling;
use super::filters::{TAPS, are_wide};
use super::transform::{PLANES, Planes, Runs, transform};
use crate::buffer::{Buffer, Result};
use crate::gemm::{Matrix, MatrixMut, Multiply, Packed, Right, Store, gemm, sum_of_parts};
use crate::parallel::{even_part, part, runs, try_in_tasks};
use crate::simd::on_widest;

impl Tiling {
    pub(in crate::conv) fn filter_gradient(
        &self,
        images: &[f32],
        dy: &[f32],
        out: &mut [f32],
    ) -> Result {
        match are_wide(self.input.channels, self.output.channels) {
            true => self.gradient_by_channels(images, dy, out),
            false => self.gradient_by_tiles(images, dy, out),
        }
    }

    /// Each thread sums all the planes over its own tiles.
    fn gradient_by_tiles(&self, images: &[f32], dy: &[f32], out: &mut [f32]) -> Result {
        let (channels, features) = (self.input.channels, self.output.channels);
        let (count, tasks) = (self.count(), self.tasks());
        sum_of_parts(out, tasks, Store::Overwrite, &|index, out| {
            let mut buffer = Buffer::of::<f32>(Planes::len(channels * features))?;
            let mut sums = Planes::new(buffer.typed(), channels * features);
            let mut store = Store::Overwrite;
            self.for_groups(part(count, 1, index, tasks), |tiles, mut pixels, mut slopes| {
                self.read::<4>(images, self.input, self.padding, tiles.clone(), &mut pixels);
                self.read::<2>(dy, self.output, [0, 0], tiles.clone(), &mut slopes);
                for plane in 0..PLANES {
                    let pixels = Matrix::new(pixels.plane(plane), tiles.len(), channels);
                    let slopes = Matrix::new(slopes.plane(plane), tiles.len(), features);
                    gemm(pixels.transposed(), slopes, sums.plane_mut(plane), store)?;
                }
                store = Store::Accumulate;
                Ok(())
            })?;
            let (sums, len) = (&sums.runs(0), sums.len);
            on_widest!(isa => transform::<_, 4, 3>(isa, len, sums, &mut Runs::taps(out, len)));
            Ok(())
        })
    }

    /// For filters whose planes would not fit the cache. Each thread takes a few channels at a time
    /// through many tiles, and turns their planes into taps at once.
    fn gradient_by_channels(&self, images: &[f32], dy: &[f32], out: &mut [f32]) -> Result {
        const MAX_TILES: usize = 256;
        /// The pairs of channels in a block of each plane.
        const BLOCK_PAIRS: usize = 12 << 10;
        let (channels, features) = (self.input.channels, self.output.channels);
        let height = (BLOCK_PAIRS / features).max(1).next_multiple_of(12);
        for tiles in runs(self.count(), even_part(self.count(), MAX_TILES)) {
            let (count, is_first) = (tiles.len(), tiles.start == 0);
            let packed_len = Packed::<f32>::len(count, features);
            let [mut pixels, mut slopes] = [
                Buffer::of::<f32>(Planes::len(count * channels))?,
                Buffer::of::<f32>(PLANES * packed_len)?,
            ];
            // One thread reads the images, while another reads the slopes and packs them.
            try_in_tasks(&mut [&mut pixels, &mut slopes][..], 2, 2, &|sides, buffers| {
                sides.zip(buffers).try_for_each(|(side, buffer)| match side {
                    0 => {
                        let mut planes = Planes::new(buffer.typed(), count * channels);
                        self.read::<4>(
                            images,
                            self.input,
                            self.padding,
                            tiles.clone(),
                            &mut planes,
                        );
                        Ok(())
                    }
                    _ => self.pack_slopes(dy, tiles.clone(), buffer.typed()),
                })
            })?;
            let (pixels, slopes) =
                (Planes::new(pixels.typed(), count * channels), &*slopes.typed());
            let taps: SmallVec<[_; 2]> = out.chunks_exact_mut(channels * features).collect();
            try_in_tasks(taps, channels, self.tasks(), &|own, mut taps| {
                let mut buffer =
                    Buffer::of::<f32>(Planes::len(height * features) + TAPS * height * features)?;
                let (sums, block) = buffer.typed().split_at_mut(Planes::len(height * features));
                for rows in runs(own.len(), height) {
                    let len = rows.len() * features;
                    let mut sums = Planes::new(sums, len);
                    for (plane, slopes) in slopes.chunks_exact(packed_len).enumerate() {
                        let a = Matrix::new(pixels.plane(plane), count, channels).transposed();
                        let a = a.block(own.start + rows.start..own.start + rows.end, 0..count);
                        let c = MatrixMut::new(sums.plane_mut(plane), rows.len(), features);
                        f32::multiply(
                            a,
                            Right::Packed(Packed::new(slopes, count, features)),
                            c,
                            Store::Overwrite,
                        );
                    }
                    on_widest!(isa => transform::<_, 4, 3>(isa, len, &sums.runs(0), &mut Runs::taps(&mut *block, len)));
                    for (tap, terms) in taps.iter_mut().zip(block.chunks_exact(len)) {
                        let totals = &mut tap[rows.start * features..][..len];
                        match is_first {
                            true => totals.copy_from_slice(terms),
                            false => totals
                                .iter_mut()
                                .zip(terms)
                                .for_each(|(total, term)| *total += term),
                        }
                    }
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    /// Writes the planes of `dy` at `tiles`, each packed as a right operand.
    fn pack_slopes(&self, dy: &[f32], tiles: Range<usize>, out: &mut [f32]) -> Result {
        let (count, features) = (tiles.len(), self.output.channels);
        let mut buffer = Buffer::of::<f32>(Planes::len(count * features))?;
        let mut planes = Planes::new(buffer.typed(), count * features);
        self.read::<2>(dy, self.output, [0, 0], tiles, &mut planes);
        for (plane, out) in out.chunks_exact_mut(out.len() / PLANES).enumerate() {
            f32::pack(Matrix::new(planes.plane(plane), count, features), out);
        }
        Ok(())
    }
}
