use tapeflow_kernels::{bilinear, suppression};

use crate::{Dice, assert_close, stale, use_three_threads};

#[test]
fn resized_bytes_are_weighed_by_a_tent_around_each_centre() {
    use_three_threads();
    let mut dice = Dice(3);
    for (old, new) in [([1, 1], [3, 2]), ([7, 5], [2, 11]), ([9, 13], [67, 71])] {
        let images: Vec<_> = (0..2 * old[0] * old[1] * 3).map(|_| dice.below(256) as u8).collect();
        let tent = |axis: usize, from: usize, to: usize| {
            let centre = (to as f64 + 0.5) * old[axis] as f64 / new[axis] as f64 - 0.5;
            (1.0 - (centre.clamp(0.0, old[axis] as f64 - 1.0) - from as f64).abs()).max(0.0)
        };
        let level = |place: usize| {
            let (pixel, row) = (place / 3, place / 3 / new[1]);
            let image = &images[row / new[0] * images.len() / 2..];
            let term = |own: usize| {
                let weight =
                    tent(0, own / old[1], row % new[0]) * tent(1, own % old[1], pixel % new[1]);
                weight * f64::from(image[own * 3 + place % 3])
            };
            (0..old[0] * old[1]).map(term).sum()
        };
        let mut found = stale(2 * new[0] * new[1] * 3);
        bilinear::resize(&images, old, new, 3, &mut found);
        assert_close(&found, &(0..found.len()).map(level).collect::<Vec<_>>(), 2e-4);
    }
}

#[test]
fn suppression_keeps_each_box_that_no_better_one_covers() {
    let mut dice = Dice(4);
    let (corners, scores) = (dice.fractions(4 * 60), dice.whole(60));
    let (boxes, _) = corners.as_chunks();
    let overlap = |a: usize, b: usize| suppression::intersection_over_union(boxes[a], boxes[b]);

    let mut order: Vec<_> = (0..scores.len()).filter(|&own| scores[own] > -3.0).collect();
    order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
    let mut expected: Vec<(usize, f32)> = Vec::new();
    for own in order {
        if expected.iter().all(|&(better, _)| overlap(own, better) <= 0.2) {
            expected.push((own, scores[own]));
        }
    }
    for count in [0, 3, 60] {
        let criteria = suppression::Criteria { count, overlap: 0.2, score: -3.0, softness: 0.0 };
        let found = suppression::select(scores.iter().copied(), overlap, criteria);
        assert_eq!(found, expected[..count.min(expected.len())]);
    }
}
