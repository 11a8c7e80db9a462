use bytemuck::{bytes_of, cast_slice, cast_slice_mut};
use tapeflow_kernels::Ordered;
use tapeflow_kernels::map::{Kernel, Map, Source};
use tapeflow_kernels::norm::squared_norm;
use tapeflow_kernels::overwrite::{Arithmetic, Link, Operand, Routine};

use crate::{Dice, use_three_threads};

/// The number of inputs of `arithmetic`, and its kernel.
fn kernel(arithmetic: Arithmetic) -> (usize, &'static dyn Kernel) {
    macro_rules! of {
        ($count:literal, $function:expr) => {
            ($count, const { &Map::<f32, $count, false, _>::new($function) })
        };
    }
    match arithmetic {
        Arithmetic::Add => of!(2, |[x, y]| x + y),
        Arithmetic::Subtract => of!(2, |[x, y]| x - y),
        Arithmetic::Multiply => of!(2, |[x, y]| x * y),
        Arithmetic::Divide => of!(2, |[x, y]| x / y),
        Arithmetic::Larger => of!(2, |[x, y]| x.larger(y)),
        Arithmetic::Smaller => of!(2, |[x, y]| x.smaller(y)),
        Arithmetic::Square => of!(1, |[x]| x * x),
        Arithmetic::Root => of!(1, |[x]| x.sqrt()),
        Arithmetic::Sign => of!(1, |[x]| if x == 0.0 { x } else { x.signum() }),
    }
}

/// Any chain on two targets, an array and a scalar. A quarter of its links call their kernels.
fn any_chain(dice: &mut Dice) -> Vec<Link> {
    use Arithmetic::*;
    let link = |index: usize| {
        let arithmetic =
            dice.pick(&[Add, Subtract, Multiply, Divide, Larger, Smaller, Square, Root, Sign]);
        let (count, kernel) = kernel(arithmetic);
        let source = |_| match dice.below(2) == 0 && index > 0 {
            true => Source::Link(index - 1 - dice.below(index.min(3))),
            false => Source::Operand(dice.below(4)),
        };
        let inputs = (0..count).map(source).collect();
        let arithmetic = (dice.below(4) > 0).then_some(arithmetic);
        Link { kernel, arithmetic, inputs, width: 4, target: None }
    };
    let mut links: Vec<_> = (0..8).map(link).collect();
    let first = dice.below(8);
    links[first].target = Some(0);
    links[(first + 1 + dice.below(7)) % 8].target = Some(1);
    links
}

/// The new targets, computed a whole link at a time.
fn naive(links: &[Link], operands: [&[f32]; 4]) -> [Vec<f32>; 2] {
    let mut results = Vec::<Vec<f32>>::new();
    for link in links {
        let read = |source: &Source| match *source {
            Source::Operand(index) => cast_slice(operands[index]),
            Source::Link(index) => cast_slice(&results[index]),
        };
        let mut out = vec![0.0; operands[0].len()];
        link.kernel
            .run(&link.inputs.iter().map(read).collect::<Vec<_>>(), cast_slice_mut(&mut out));
        results.push(out);
    }
    [0, 1].map(|x| results[links.iter().position(|link| link.target == Some(x)).unwrap()].clone())
}

fn is_same(x: f32, y: f32) -> bool {
    x.to_bits() == y.to_bits() || x.is_nan() && y.is_nan()
}

#[test]
fn any_chain_overwrites_its_targets_with_the_bits_of_its_kernels() {
    use_three_threads();
    let mut dice = Dice(12);
    for _ in 0..300 {
        let (links, len) = (any_chain(&mut dice), dice.pick(&[0, 1, 96, 389, 13_001]));
        let [mut a, mut b, c] = [0; 3].map(|_| dice.whole(len));
        let expected = naive(&links, [&a, &b, &c, &vec![0.3; len]]);
        Routine::new(&links, &[4; 4]).run(
            &mut [cast_slice_mut(&mut a), cast_slice_mut(&mut b)],
            &[Operand::Array(cast_slice(&c)), Operand::Scalar(bytes_of(&0.3f32))],
        );
        assert!([a, b].concat().into_iter().zip(expected.concat()).all(|(x, y)| is_same(x, y)));
    }
}

#[test]
fn rows_that_are_not_listed_stay_as_they_are() {
    let (mut dice, rows) = (Dice(5), [1, 2, 4]);
    for _ in 0..100 {
        let (links, len) = (any_chain(&mut dice), dice.pick(&[1, 7, 201]));
        let [a, b, c, d] = [0; 4].map(|_| dice.fractions(6 * len));
        let (changed, mut found) = (naive(&links, [&a, &b, &c, &d]), [a.clone(), b.clone()]);
        let listed = rows.map(|row| &c[row * len..][..len]).concat();
        Routine::new(&links, &[4; 4]).run_on_rows(
            &mut found.each_mut().map(|x| cast_slice_mut(x)),
            &[Operand::Rows(cast_slice(&listed)), Operand::Array(cast_slice(&d))],
            &rows,
            len,
        );
        for ((found, changed), before) in found.iter().zip(changed).zip([a, b]) {
            let expected =
                |i: usize| if rows.contains(&(i / len)) { changed[i] } else { before[i] };
            assert!((0..6 * len).all(|i| is_same(found[i], expected(i))));
        }
    }
}

#[test]
fn a_squared_norm_does_not_overflow() {
    assert_eq!(squared_norm(&vec![2f32.powi(100); 2051]), 2051.0 * 2f64.powi(200));
}
