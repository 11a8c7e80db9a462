//! Which cells each cell of a result is summed from, along one axis.
//!
//! A stop sums the cells under its taps. In the gradient, a cell sums the stops whose taps met it.
//! Said this way, both are the same kernel.

use smallvec::SmallVec;

use crate::simd::{Isa, Lanes, Vector};
use crate::window::{Slide, Window};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Direction {
    Forward,
    Backward,
}

/// Each tap, with the source that it reads.
pub(super) type Taps = SmallVec<[(usize, usize); 8]>;

/// One axis of a source and of its target.
#[derive(Clone, Copy)]
pub(super) struct Axis {
    pub(super) slide: Slide,
    pub(super) direction: Direction,
    /// The sizes of the source and of the target.
    pub(super) sources: usize,
    pub(super) targets: usize,
    /// The distances from one target of a [`Stretch`] to the next, and between their sources.
    pub(super) target_step: usize,
    pub(super) source_step: usize,
}

/// Evenly spaced targets that have the same taps.
pub(super) struct Stretch {
    pub(super) first: usize,
    pub(super) count: usize,
    /// Those of the first.
    pub(super) taps: Taps,
}

impl Axis {
    pub(super) fn new(slide: Slide, direction: Direction) -> Self {
        let (sources, targets, target_step, source_step) = match direction {
            Direction::Forward => (slide.input, slide.output, 1, slide.stride),
            Direction::Backward => (slide.output, slide.input, slide.stride, 1),
        };
        Self { slide, direction, sources, targets, target_step, source_step }
    }

    pub(super) fn taps(&self, target: usize) -> Taps {
        let Slide { taps, stride, dilation, padding, .. } = self.slide;
        let source = |tap: usize| match self.direction {
            Direction::Forward => (target * stride + tap * dilation).checked_sub(padding),
            Direction::Backward => {
                let start = (target + padding).checked_sub(tap * dilation)?;
                start.is_multiple_of(stride).then(|| start / stride)
            }
        };
        let inside = |tap| source(tap).filter(|&cell| cell < self.sources).map(|cell| (tap, cell));
        (0..taps).filter_map(inside).collect()
    }

    /// All the targets, each in one stretch.
    pub(super) fn stretches(&self) -> Vec<Stretch> {
        let mut stretches = Vec::<Stretch>::new();
        for phase in 0..self.target_step.min(self.targets) {
            for target in (phase..self.targets).step_by(self.target_step) {
                let taps = self.taps(target);
                let numbers = taps.iter().map(|(tap, _)| tap);
                match stretches.last_mut().filter(|_| target > phase) {
                    Some(last) if last.taps.iter().map(|(tap, _)| tap).eq(numbers) => {
                        last.count += 1
                    }
                    _ => stretches.push(Stretch { first: target, count: 1, taps }),
                }
            }
        }
        stretches
    }
}

pub(super) fn work(window: &Window) -> usize {
    (window.batch * window.stops()).saturating_mul(window.patch_len()) / 2
}

/// A vector of the first of `values`, for the last few channels of a pixel. Its other lanes are the
/// next pixel's, and are dropped.
#[inline(always)]
pub(super) fn load_front<I: Isa, T: Lanes>(isa: I, values: &[T]) -> T::Vector<I> {
    Vector::load_some(isa, values.get(..T::Vector::<I>::LEN).unwrap_or(values))
}
