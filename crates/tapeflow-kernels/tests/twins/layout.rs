use bytemuck::{cast_slice, cast_slice_mut};
use tapeflow_kernels::index::{self, Lookup};
use tapeflow_kernels::map::{self, Map, Operand, Select};
use tapeflow_kernels::reduce::{self, Axis};
use tapeflow_kernels::strided::{self, View};

use crate::{Dice, assert_close, stale, use_three_threads};

/// The position of element number `index` of a view with these sizes and strides.
fn locate(mut index: usize, offset: usize, axes: &[(usize, isize)]) -> usize {
    let mut position = offset as isize;
    for &(size, stride) in axes.iter().rev() {
        position += (index % size) as isize * stride;
        index /= size;
    }
    position as usize
}

fn broadcast<T: Copy>(values: &[T], from: &[usize; 3], to: &[usize; 3]) -> Vec<T> {
    let element = |at: usize| {
        let [i, j, k] = [at / to[2] / to[1], at / to[2] % to[1], at % to[2]];
        values[(i % from[0] * from[1] + j % from[1]) * from[2] + k % from[2]]
    };
    (0..to.iter().product()).map(element).collect()
}

#[test]
fn element_wise_kernels_broadcast_and_work_in_place() {
    use_three_threads();
    let mut dice = Dice(4);
    for _ in 0..200 {
        let dims = [dice.pick(&[0, 1, 3, 7]), dice.pick(&[1, 5, 31]), dice.pick(&[1, 9, 1031])];
        let [a_dims, b_dims] = [0; 2].map(|_| dims.map(|size| dice.pick(&[size, size, 1])));
        let [a, b] = [a_dims, b_dims].map(|dims| dice.whole(dims.iter().product()));
        let (wide_a, wide_b) = (broadcast(&a, &a_dims, &dims), broadcast(&b, &b_dims, &dims));
        let left = Operand::Array { bytes: cast_slice(&a), dims: &a_dims };
        let right = Operand::Array { bytes: cast_slice(&b), dims: &b_dims };

        let expected: Vec<f32> = wide_a.iter().zip(&wide_b).map(|(a, b)| a - 9.0 * b).collect();
        let kernel = Map::<_, _, true, _>::new(|[a, b]: [f32; 2]| a - 9.0 * b);
        for (left, mut found) in
            [(left, stale(expected.len())), (Operand::InPlace(0), wide_a.clone())]
        {
            map::run_one(&kernel, &[left, right], &dims, 1, cast_slice_mut(&mut found));
            assert!(found == expected, "{a_dims:?} with {b_dims:?}");
        }

        let flags: Vec<u8> = a.iter().map(|&a| u8::from(a > 0.0)).collect();
        let flags = Operand::Array { bytes: &flags, dims: &a_dims };
        let mut found = stale(expected.len());
        map::run_one(&Select, &[flags, left, right], &dims, 1, cast_slice_mut(&mut found));
        assert!(found.into_iter().eq(wide_a.iter().zip(&wide_b).map(|(&a, &b)| if a > 0.0 {
            a
        } else {
            b
        })));
    }
}

#[test]
fn strided_views_are_read_and_written() {
    use_three_threads();
    let source: Vec<u32> = (0..37 * 41 * 43).collect();
    let views: [(usize, &[(usize, isize)]); 8] = [
        (0, &[(43, 1), (37, 41 * 43), (41, 43)]),
        (source.len() - 1, &[(37, -41 * 43), (41, -43), (43, -1)]),
        (50, &[(18, 2 * 41 * 43), (1, 43), (5, 1)]),
        (1, &[(2, 3 * 10_000), (10_000, 1), (3, 10_000)]),
        (source.len() - 1, &[(3, -20_000), (700, -9), (8, -1)]),
        (0, &[(0, 5), (2, 1)]),
        (7, &[]),
        (0, &[(3, 43), (0, 1)]),
    ];
    for (offset, axes) in views {
        let len = axes.iter().map(|axis| axis.0).product();
        let expected: Vec<u32> = (0..len).map(|i| locate(i, offset, axes) as u32).collect();
        let (view, mut found) = (View::new(offset, axes.iter().copied()), vec![u32::MAX; len]);
        strided::read(cast_slice(&source), &view, 4, cast_slice_mut(&mut found));
        assert!(found == expected, "{axes:?}");

        let (mut written, mut expected) = (vec![0; source.len()], vec![0; source.len()]);
        strided::write(cast_slice(&found), &view, 4, cast_slice_mut::<u32, u8>(&mut written));
        found.iter().for_each(|&position| expected[position as usize] = position);
        assert!(written == expected, "{axes:?}");
    }
}

#[test]
fn rows_are_joined_side_by_side() {
    use_three_threads();
    let (mut dice, rows) = (Dice(5), 1001);
    let (a, b, mut found) = (dice.whole(rows * 3), dice.whole(rows * 50), stale(rows * 53));
    strided::concat(&[cast_slice(&a), &[], cast_slice(&b)], rows, cast_slice_mut(&mut found));
    assert!(found.iter().eq(a.chunks(3).zip(b.chunks(50)).flat_map(|(a, b)| a.iter().chain(b))));
}

#[test]
fn gather_and_scatter_follow_their_indices() {
    use_three_threads();
    let mut dice = Dice(6);
    let (batch, outer, len, count, slice) = (2, 3, 5, 7, 1027);
    let indices: Vec<usize> = (0..batch * count).map(|_| dice.below(len)).collect();
    let lookup = Lookup { indices: &indices, batch, outer, len, slice_bytes: 4 * slice };
    let origin = |at: usize| {
        let line = at / slice / count;
        (line * len + indices[line / outer * count + at / slice % count]) * slice + at % slice
    };
    let source = dice.whole(batch * outer * len * slice);
    let mut picked = stale(batch * outer * count * slice);
    index::gather(cast_slice(&source), lookup, cast_slice_mut(&mut picked));
    assert!(picked.iter().enumerate().all(|(at, &value)| value == source[origin(at)]));

    let (mut found, mut expected) = (source.clone(), source.clone());
    let add = Map::<_, _, true, _>::new(|[a, b]: [f32; 2]| a + b);
    index::scatter(cast_slice(&picked), lookup, Some(&add), cast_slice_mut(&mut found));
    picked.iter().enumerate().for_each(|(at, value)| expected[origin(at)] += value);
    assert!(found == expected);
}

#[test]
fn reductions_fold_the_middle_axis() {
    use_three_threads();
    let mut dice = Dice(7);
    let shapes =
        [[1, 70_001, 1], [3, 4097, 1], [1001, 33, 1], [1, 20_001, 3], [5, 129, 67], [1, 3, 20_011]];
    for [outer, len, inner] in shapes {
        let (axis, source) = (Axis { outer, len, inner }, dice.whole(outer * len * inner));
        let line = |at: usize| {
            source[at / inner * len * inner + at % inner..].iter().step_by(inner).take(len)
        };

        let mut sums = stale(outer * inner);
        reduce::reduce(&source, axis, 0.0, |a, b| a + b, &mut sums).unwrap();
        assert!(sums.iter().enumerate().all(|(at, &sum)| sum == line(at).sum::<f32>()), "{axis:?}");

        let mut places = vec![-1; outer * inner];
        reduce::arg_best(&source, axis, f32::gt, &mut places);
        for (at, place) in places.into_iter().enumerate() {
            let max = line(at).copied().fold(f32::MIN, f32::max);
            assert_eq!(line(at).position(|&x| x == max), Some(place as usize));
        }
    }
}

#[test]
fn a_long_sum_does_not_drift() {
    let source = vec![0.1f32; 3_000_000];
    for inner in [1, 3] {
        let (len, mut sums) = (source.len() / inner, stale(inner));
        reduce::reduce(&source, Axis { outer: 1, len, inner }, 0.0, |a, b| a + b, &mut sums)
            .unwrap();
        assert_close(&sums, &vec![len as f64 * f64::from(0.1f32); inner], 3e-6);
    }
}

#[test]
fn a_recurrence_runs_both_ways() {
    let (links, axis) = ([2, 0, 3, 1], Axis { outer: 1, len: 3, inner: 2 });
    let (mut forwards, mut backwards) = ([1; 6], [1; 6]);
    reduce::recurrence(&links, axis, false, &mut forwards);
    reduce::recurrence(&links, axis, true, &mut backwards);
    assert_eq!((forwards, backwards), ([1, 1, 3, 1, 10, 2], [9, 1, 4, 2, 1, 1]));
}
