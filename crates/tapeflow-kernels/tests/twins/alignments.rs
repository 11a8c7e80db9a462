use std::collections::HashMap;

use tapeflow_kernels::ctc;

use crate::Dice;

const CLASSES: usize = 3;
const BLANK: usize = CLASSES - 1;

fn normalized(logits: &[f64]) -> Vec<Vec<f64>> {
    let mut steps: Vec<_> = logits.chunks(CLASSES).map(<[f64]>::to_vec).collect();
    steps.iter_mut().for_each(|step| ctc::normalize(step));
    steps
}

/// The probability of each labelling, as the sum over every path through the steps.
fn labellings(logits: &[f64], merges: bool) -> HashMap<Vec<usize>, f64> {
    let steps: Vec<_> = logits.chunks(CLASSES).collect();
    let mut sums = HashMap::new();
    for number in 0..CLASSES.pow(steps.len() as u32) {
        let class = |step: usize| number / CLASSES.pow(step as u32) % CLASSES;
        let mut path: Vec<_> = (0..steps.len()).map(class).collect();
        let share = |(&class, step): (&usize, &&[f64])| {
            step[class].exp() / step.iter().map(|logit| logit.exp()).sum::<f64>()
        };
        let probability: f64 = path.iter().zip(&steps).map(share).product();
        if merges {
            path.dedup();
        }
        path.retain(|&class| class != BLANK);
        *sums.entry(path).or_insert(0.0) += probability;
    }
    sums
}

fn logits(seed: u64) -> Vec<f64> {
    Dice(seed).fractions(5 * CLASSES).into_iter().map(f64::from).collect()
}

#[test]
fn the_loss_of_ctc_and_its_gradient_count_every_path() {
    let logits = logits(1);
    for merges in [true, false] {
        let all = labellings(&logits, merges);
        for place in 0..logits.len() {
            let mut moved = logits.clone();
            moved[place] += 1e-6;
            for (labels, after) in labellings(&moved, merges) {
                let (loss, gradient) = ctc::loss(&normalized(&logits), &labels, BLANK, merges);
                assert!((loss + all[&labels].ln()).abs() < 1e-12, "{labels:?}");
                let slope = (all[&labels] / after).ln() / 1e-6;
                assert!((gradient.concat()[place] - slope).abs() < 1e-5, "{labels:?}");
            }
        }
    }
}

#[test]
fn a_wide_beam_finds_the_likeliest_labellings() {
    for logits in (2..12).map(logits) {
        let mut expected: Vec<_> = labellings(&logits, true).into_iter().collect();
        expected.sort_by(|a, b| b.1.total_cmp(&a.1));
        let found = ctc::beam_search(&normalized(&logits), 100);
        for (place, (labels, probability)) in expected.iter().enumerate().take(5) {
            assert_eq!(&found[place].0, labels);
            assert!((found[place].1.exp() - probability).abs() < 1e-12);
        }
    }
}
