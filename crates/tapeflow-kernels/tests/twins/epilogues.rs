use tapeflow_kernels::epilogue::{Epilogue, Output, Step, Term};
use tapeflow_kernels::gemm::{Matrix, Store, gemm_into};

use crate::{Dice, use_three_threads};

/// An epilogue with every kind of step. Its end shows whether each element is finished once, and
/// knows its place.
pub(crate) struct Everything {
    row: Vec<f32>,
    whole: Vec<f32>,
}

impl Everything {
    pub(crate) fn new(dice: &mut Dice, rows: usize, width: usize) -> Self {
        Self { row: dice.whole(width), whole: dice.whole(rows * width) }
    }

    pub(crate) fn with<R>(&self, produce: impl FnOnce(Epilogue<f32>) -> R) -> R {
        let row = Term { values: &self.row, row_stride: 0 };
        let whole = Term { values: &self.whole, row_stride: self.row.len() };
        let steps = [
            Step::Multiply(row),
            Step::Add(whole),
            Step::Subtract(row),
            Step::AtLeast(-300.0),
            Step::AtMost(400.0),
        ];
        let finish = |first: usize, run: &mut [f32]| {
            run.iter_mut().zip(first..).for_each(|(value, position)| *value += position as f32);
        };
        produce(Epilogue { steps: &steps, finish: Some(&finish) })
    }

    pub(crate) fn apply_naively(&self, values: &mut [f32]) {
        for (at, value) in values.iter_mut().enumerate() {
            let own = self.row[at % self.row.len()];
            *value = (*value * own + self.whole[at] - own).clamp(-300.0, 400.0) + at as f32;
        }
    }
}

#[test]
fn a_product_goes_through_its_epilogue_once_and_keeps_a_nan() {
    use_three_threads();
    let mut dice = Dice(20);
    let large = [[701, 33, 203], [2, 700, 515], [50, 901, 70], [1001, 67, 1]];
    let small = [[0; 3]; 60].map(|size| size.map(|_| dice.pick(&[1, 2, 5, 6, 13, 16, 33, 70])));
    for [m, k, n] in large.into_iter().chain(small) {
        let (mut a, b, start) = (dice.whole(m * k), dice.whole(k * n), dice.whole(m * n));
        a[dice.below(m * k)] = f32::NAN;
        let element = |at: usize| {
            start[at] + (0..k).map(|l| a[at / n * k + l] * b[l * n + at % n]).sum::<f32>()
        };
        let (mut expected, mut found): (Vec<_>, _) =
            ((0..m * n).map(element).collect(), start.clone());
        let epilogue = Everything::new(&mut dice, m, n);
        epilogue.apply_naively(&mut expected);
        let (a, b) = (Matrix::new(&a, m, k), Matrix::new(&b, k, n).into());
        epilogue
            .with(|steps| gemm_into(a, b, Output::new(&mut found, steps), Store::Accumulate))
            .unwrap();
        let is_same = |(x, y): (&f32, &f32)| x == y || x.is_nan() && y.is_nan();
        assert!(found.iter().zip(&expected).all(is_same), "{m} x {k} x {n}");
    }
}
