use tapeflow_kernels::rows;

use crate::{Dice, assert_close, stale, use_three_threads};

const SHAPES: [(usize, usize); 5] = [(1, 1), (3, 10), (701, 33), (5, 129), (2, 5003)];

fn by_rows(values: &[f32], len: usize, twin: impl Fn(usize, &[f64]) -> Vec<f64>) -> Vec<f64> {
    let values: Vec<f64> = values.iter().map(|&x| x.into()).collect();
    values.chunks(len).enumerate().flat_map(|(index, row)| twin(index, row)).collect()
}

fn softmax(row: &[f64]) -> Vec<f64> {
    let total: f64 = row.iter().map(|x| x.exp()).sum();
    row.iter().map(|x| x.exp() / total).collect()
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let len = values.len() as f64;
    values.sum::<f64>() / len
}

#[test]
fn softmax_and_its_relatives_match_their_definitions() {
    use_three_threads();
    let mut dice = Dice(8);
    for (count, len) in SHAPES {
        let (x, mut found) = (dice.fractions(count * len), stale(count * len));
        let y = by_rows(&x, len, |_, row| softmax(row));

        rows::log_softmax(&x, len, &mut found);
        assert_close(&found, &y.iter().map(|y| y.ln()).collect::<Vec<_>>(), 1e-6);
        rows::softmax(&x, len, &mut found);
        assert_close(&found, &y, 3e-7);

        let mut dy = dice.fractions(x.len());
        let expected = by_rows(&dy, len, |index, dy| {
            let pairs = || dy.iter().zip(&y[index * len..]);
            let dot: f64 = pairs().map(|(dy, y)| dy * y).sum();
            pairs().map(|(dy, y)| (dy - dot) * y).collect()
        });
        rows::softmax_gradient(&found, len, &mut dy);
        assert_close(&dy, &expected, 1e-6);

        let labels: Vec<usize> = (0..count).map(|_| dice.below(len)).collect();
        let (mut losses, mut slopes) = (stale(count), y.clone());
        rows::cross_entropy(&x, &labels, &mut losses, &mut found);
        let picked = || labels.iter().enumerate().map(|(row, label)| row * len + label);
        assert_close(&losses, &picked().map(|at| -y[at].ln()).collect::<Vec<_>>(), 1e-6);
        picked().for_each(|at| slopes[at] -= 1.0);
        assert_close(&found, &slopes, 3e-7);
    }
}

#[test]
fn standardizing_and_its_gradient_match_their_definitions() {
    use_three_threads();
    let mut dice = Dice(9);
    for (count, len) in SHAPES {
        let (x, mut y, mut scales) =
            (dice.fractions(count * len), stale(count * len), stale(count));
        rows::standardize(&x, len, 0.5, &mut y, &mut scales);
        let moments = |row: &[f64]| {
            let center = mean(row.iter().copied());
            (center, (mean(row.iter().map(|x| (x - center).powi(2))) + 0.5).powf(-0.5))
        };
        let exact_scales = by_rows(&x, len, |_, row| vec![moments(row).1]);
        let exact_y = by_rows(&x, len, |_, row| {
            let (center, scale) = moments(row);
            row.iter().map(|x| (x - center) * scale).collect()
        });
        assert_close(&scales, &exact_scales, 1e-6);
        assert_close(&y, &exact_y, 1e-6);

        let mut dy = dice.fractions(x.len());
        let expected = by_rows(&dy, len, |index, dy| {
            let pairs = || dy.iter().zip(&exact_y[index * len..]);
            let (center, along) = (mean(dy.iter().copied()), mean(pairs().map(|(dy, y)| dy * y)));
            pairs().map(|(dy, y)| (dy - center - y * along) * exact_scales[index]).collect()
        });
        rows::standardize_gradient(&y, &scales, len, &mut dy);
        assert_close(&dy, &expected, 1e-6);
    }
}
