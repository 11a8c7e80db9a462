//! Non-maximum suppression: of boxes that overlap, keeping the one with the best score.

use std::cmp::{Ordering, Reverse};
use std::collections::BinaryHeap;

/// Which candidates are kept.
#[derive(Debug, Clone, Copy)]
pub struct Criteria {
    /// The most that are kept.
    pub count: usize,
    /// A candidate is dropped if it overlaps a kept one by more than this.
    pub overlap: f32,
    /// A candidate is dropped unless its score is above this.
    pub score: f32,
    /// If this is above 0, an overlap drops nothing, but lowers the score by a Gaussian of this
    /// variance.
    pub softness: f32,
}

/// The area that two boxes share, over the area that they cover. A box is two opposite corners.
pub fn intersection_over_union(a: [f32; 4], b: [f32; 4]) -> f32 {
    let sides = |own: [f32; 4]| [0, 1].map(|i| [own[i].min(own[i + 2]), own[i].max(own[i + 2])]);
    let (a, b) = (sides(a), sides(b));
    let [area_a, area_b] = [a, b].map(|[y, x]| (y[1] - y[0]) * (x[1] - x[0]));
    if area_a <= 0.0 || area_b <= 0.0 {
        return 0.0;
    }
    let [height, width] = [0, 1].map(|i| (a[i][1].min(b[i][1]) - a[i][0].max(b[i][0])).max(0.0));
    height * width / (area_a + area_b - height * width)
}

/// A score, which is never NaN.
#[derive(Clone, Copy, PartialEq)]
struct Score(f32);

impl Eq for Score {}

impl PartialOrd for Score {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl Ord for Score {
    fn cmp(&self, other: &Self) -> Ordering {
        self.0.partial_cmp(&other.0).unwrap_or(Ordering::Equal)
    }
}

/// The places and the final scores of the candidates that are kept, from the best. Of equal scores
/// the first comes first.
pub fn select(
    scores: impl Iterator<Item = f32>,
    overlap: impl Fn(usize, usize) -> f32,
    criteria: Criteria,
) -> Vec<(usize, f32)> {
    // Each candidate has the number of kept ones that its score has been lowered for.
    let candidates = scores.enumerate().filter(|&(_, score)| score > criteria.score);
    let mut queue: BinaryHeap<_> =
        candidates.map(|(place, score)| (Score(score), Reverse(place), 0)).collect();
    let mut kept: Vec<(usize, f32)> = Vec::new();
    while kept.len() < criteria.count
        && let Some((Score(score), Reverse(place), met)) = queue.pop()
    {
        let mut overlaps = kept[met..].iter().rev().map(|&(other, _)| overlap(place, other));
        let lowered = if criteria.softness > 0.0 {
            let rate = -0.5 / criteria.softness;
            overlaps.fold(score, |score, overlap| score * (rate * overlap * overlap).exp())
        } else if overlaps.any(|overlap| overlap > criteria.overlap) {
            continue;
        } else {
            score
        };
        if lowered == score {
            kept.push((place, score));
        } else if lowered > criteria.score {
            queue.push((Score(lowered), Reverse(place), kept.len()));
        }
    }
    kept
}
