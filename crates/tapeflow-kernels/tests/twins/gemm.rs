use half::{bf16, f16};
use num_complex::Complex;
use tapeflow_kernels::buffer::Buffer;
use tapeflow_kernels::gemm::{
    Half, Matrix, Multiply, Right, Store, batched, gemm, gemm_by_halves, with_packed,
};

use crate::{Dice, stale, use_three_threads};

fn check<T: Multiply + std::fmt::Debug>(
    dice: &mut Dice,
    [m, k, n]: [usize; 3],
    lift: fn(f32) -> T,
) {
    let mut draw = |len| dice.whole(len).into_iter().map(lift).collect::<Vec<T>>();
    let (a, b, start) = (draw(m * k), draw(k * n), draw(m * n));
    for (flip_a, flip_b) in [(false, false), (false, true), (true, false), (true, true)] {
        let store = dice.pick(&[Store::Overwrite, Store::Accumulate]);
        let element = |at: usize| {
            let (i, j) = (at / n, at % n);
            let start = if store == Store::Accumulate { start[at] } else { T::ZERO };
            (0..k).fold(start, |sum, l| {
                let left = if flip_a { a[l * m + i] } else { a[i * k + l] };
                sum.plus(left.times(if flip_b { b[j * k + l] } else { b[l * n + j] }))
            })
        };
        let view = |data, rows, cols, flip| match flip {
            true => Matrix::new(data, cols, rows).transposed(),
            false => Matrix::new(data, rows, cols),
        };
        let expected: Vec<T> = (0..m * n).map(element).collect();
        // The second round finds `b` in the memo, and packs it ahead.
        let (a, b, owner) =
            (view(&a, m, k, flip_a), view(&b, k, n, flip_b), Buffer::new(0).unwrap());
        for _ in 0..2 {
            let mut found = start.clone();
            with_packed(b, Some(owner.memo()), m, |b| gemm(a, b, &mut found, store)).unwrap();
            assert!(found == expected, "{m} x {k} x {n}, {flip_a}, {flip_b}, {store:?}");
        }
    }
}

#[test]
fn small_products_are_exact_for_every_layout_and_type() {
    let mut dice = Dice(1);
    for _ in 0..150 {
        let size = [0; 3].map(|_| dice.pick(&[0, 1, 2, 3, 5, 7, 8, 9, 13, 16, 17, 33, 50]));
        check(&mut dice, size, |x| x);
        check(&mut dice, size, f64::from);
        check(&mut dice, size, |x| x as i8);
        check(&mut dice, size, |x| Complex::new(x, 1.0 - x));
    }
}

#[test]
fn a_packed_copy_changes_no_bit_of_a_product_in_thin_blocks() {
    use_three_threads();
    let mut dice = Dice(7);
    for [m, k, n] in [[4, 20_000, 16], [7, 9000, 16], [5, 3000, 100], [195, 64, 288]] {
        let (a, b) = (dice.fractions(m * k), dice.fractions(k * n));
        for b in [Matrix::new(&b, k, n), Matrix::new(&b, n, k).transposed()] {
            let owner = Buffer::new(0).unwrap();
            let [without, with] = [(); 2].map(|()| {
                let mut found = stale(m * n);
                let by_threes = |b: Right<f32>| {
                    let mut parts = a.chunks(3 * k).zip(found.chunks_mut(3 * n));
                    parts.try_for_each(|(a, out)| {
                        gemm(Matrix::new(a, a.len() / k, k), b, out, Store::Overwrite)
                    })
                };
                with_packed(b, Some(owner.memo()), m, by_threes).unwrap();
                found
            });
            assert!(without == with, "{m} x {k} x {n}");
        }
    }
}

#[test]
fn products_that_span_blocks_and_threads_are_exact() {
    use_three_threads();
    let mut dice = Dice(2);
    for size in [
        [101, 331, 203],
        [7, 700, 515],
        [33, 2049, 35],
        [1001, 67, 1],
        [1, 323, 2003],
        [3, 3301, 1101],
    ] {
        check(&mut dice, size, |x| x);
        check(&mut dice, size, f64::from);
    }
}

#[test]
fn a_batch_is_its_products_one_by_one() {
    use_three_threads();
    let mut dice = Dice(3);
    for (count, size) in [(2, 67), (3, 67), (13, 37)] {
        let (a, b) = (dice.whole(count * size * size), dice.whole(size * size));
        let operands =
            |i| (Matrix::new(&a[i * size * size..], size, size), Matrix::new(&b, size, size));
        let mut found = stale(a.len());
        batched(count, &operands, &mut found).unwrap();
        let element =
            |at: usize| (0..size).map(|l| a[at / size * size + l] * b[l * size + at % size]).sum();
        assert!(found == (0..a.len()).map(element).collect::<Vec<f32>>());
    }
}

#[test]
fn products_by_half_precision_are_exact_for_every_layout() {
    use_three_threads();
    let mut dice = Dice(4);
    for [m, k, n] in
        [[1, 1, 1], [1, 331, 2003], [3, 1030, 75], [4, 9, 5], [37, 401, 203], [2, 0, 3]]
    {
        let (a, b) = (dice.whole(m * k), dice.whole(k * n));
        let formats = [
            (Half::F16, b.iter().map(|&x| f16::from_f32(x).to_bits()).collect::<Vec<_>>()),
            (Half::Bf16, b.iter().map(|&x| bf16::from_f32(x).to_bits()).collect()),
        ];
        for ((format, bits), flip) in formats.iter().flat_map(|x| [(x, false), (x, true)]) {
            let right = |l: usize, j: usize| if flip { b[j * k + l] } else { b[l * n + j] };
            let element = |at: usize| (0..k).map(|l| a[at / n * k + l] * right(l, at % n)).sum();
            let b =
                if flip { Matrix::new(bits, n, k).transposed() } else { Matrix::new(bits, k, n) };
            let mut found = stale(m * n);
            gemm_by_halves(Matrix::new(&a, m, k), (b, *format), &mut found);
            assert!(found == (0..m * n).map(element).collect::<Vec<f32>>(), "{m} x {k} x {n}");
        }
    }
}

#[test]
fn a_product_reads_every_f16_as_its_value() {
    let bits: Vec<u16> = (0..=u16::MAX).collect();
    let mut found = stale(bits.len());
    gemm_by_halves(
        Matrix::new(&[1.0], 1, 1),
        (Matrix::new(&bits, 1, bits.len()), Half::F16),
        &mut found,
    );
    for (bits, found) in bits.into_iter().zip(found) {
        let expected = f16::from_bits(bits).to_f32();
        assert!(found == expected || found.is_nan() && expected.is_nan(), "{bits:#x}");
    }
}
