//! Ops that move elements.

use tapeflow::{GatherOptions, NewAxis, OneHotOptions, PadMode, SliceItem};

use crate::prelude::*;

fn count(shape: &[i32]) -> Tensor {
    tf::reshape(tf::range(0, shape.iter().product::<i32>(), 1), shape)
}

/// Python's `range(size)[start:end:step]`, one step at a time.
fn python_slice(size: i64, start: i64, end: i64, step: i64) -> Vec<i64> {
    let place = |index: i64| if index < 0 { index + size } else { index };
    let mut at = if step > 0 { place(start).max(0) } else { place(start).min(size - 1) };
    let mut indices = Vec::new();
    while (0..size).contains(&at) && (place(end) - at) * step.signum() > 0 {
        indices.push(at);
        at = at.saturating_add(step);
    }
    indices
}

#[test]
fn every_range_slices_as_in_python() -> Result<()> {
    for size in [0, 1, 5] {
        let x = tf::range(0, tf::constant(size), 1);
        for (start, end) in (-7..7).flat_map(|start| (-7..7).map(move |end| (start, end))) {
            for step in [1, 2, -1, -3, i64::MAX, i64::MIN] {
                let found = x.slice([SliceItem::stepped(start..end, step)]).to_vec::<i64>()?;
                assert_eq!(
                    found,
                    python_slice(size, start, end, step),
                    "{size}: {start}..{end};{step}"
                );
            }
        }
    }
    Ok(())
}

#[test]
fn slices_mix_indices_ranges_ellipses_and_new_axes() {
    let x = count(&[2, 3, 4]);
    assert_is(x.slice(s![-1, ..., NewAxis, 1..=2]), [[[13, 14]], [[17, 18]], [[21, 22]]]);
    assert_is(x.slice(s![.., 0usize, 2..=0;-2]), [[2, 0], [14, 12]]);
    assert_is(x.slice(s![0, 1, ..=-1]), [4, 5, 6, 7]);
    assert_is(x.slice(s![]), &x);
}

#[test]
fn axes_are_rearranged() {
    let x = count(&[2, 1, 3]);
    assert_is(tf::transpose(&x, [2, -2, 0]), [[[0, 3]], [[1, 4]], [[2, 5]]]);
    assert_is(tf::linalg::matrix_transpose(tf::squeeze(&x, ..)), [[0, 3], [1, 4], [2, 5]]);
    assert_is(tf::expand_dims([1, 2], -1), [[1], [2]]);
    assert_is(tf::reshape([1, 2, 3, 4, 5, 6], tf::shape(&x)), &x + 1);
    assert_is(tf::size(&x), 6);
    assert_is(tf::tile([[1], [2]], [2, 2]), [[1, 1], [2, 2], [1, 1], [2, 2]]);
}

#[test]
fn tensors_are_joined_and_cut() {
    let x = count(&[2, 3]);
    let parts = tf::split_sizes(&x, [2, 0, -1], 1);
    assert_is(&parts[0], [[0, 1], [3, 4]]);
    assert_is(tf::concat(parts.iter().rev(), -1), [[2, 0, 1], [5, 3, 4]]);
    assert_is(tf::stack(tf::unstack(&x, 2, 0), 1), [[0, 3], [1, 4], [2, 5]]);
}

#[test]
fn padding_has_three_modes() {
    assert_is(tf::pad([[1, 2]], [[1, 0], [0, 1]]), [[0, 0, 0], [1, 2, 0]]);
    assert_is(tf::pad_with(c([1]), [[1, 2]], PadMode::constant(0.5)), [0.5, 1.0, 0.5, 0.5]);
    assert_is(tf::pad_with([1, 2, 3], [[2, 2]], PadMode::Reflect), [3, 2, 1, 2, 3, 2, 1]);
    assert_is(tf::pad_with([1, 2, 3], [[0, 3]], PadMode::Symmetric), [1, 2, 3, 3, 2, 1]);
}

#[test]
fn slices_are_gathered_and_scattered() {
    let x = count(&[2, 3]);
    assert_is(tf::gather(&x, 1, 0), [3, 4, 5]);
    assert_is(tf::gather(&x, [[2u8], [0]], 1), [[[2], [0]], [[5], [3]]]);
    assert_is(tf::gather_with(&x, [2, 0], GatherOptions::default().batch_dims(1)), [2, 3]);
    assert_is(tf::gather_nd(&x, [[1, 2], [0, 1]]), [5, 1]);
    assert_is(tf::scatter_nd([[1, 0], [1, 0]], [5, 6], [2, 2]), [[0, 0], [11, 0]]);
    assert_is(tf::tensor_scatter_nd_update(&x, [[0]], [[7, 8, 9]]), [[7, 8, 9], [3, 4, 5]]);
    assert_is(tf::tensor_scatter_nd_add(&x, [[0, 1], [0, 1]], [7, 8]), [[0, 16, 2], [3, 4, 5]]);
}

#[test]
fn tensors_are_made_from_descriptions() {
    assert_is(tf::one_hot([1, -1, 3], 3), [[0, 1, 0], [0, 0, 0], [0, 0, 0]]);
    assert_is(
        tf::one_hot_with([1, 0, 1], 2, OneHotOptions::default().values(7, -1).axis(0)),
        [[-1, 7, -1], [7, -1, 7]],
    );
    assert_is(tf::range(5, 0, -2), [5, 3, 1]);
    assert_is(tf::range(0f32, 0.3, 0.1), [0.0, 0.1, 0.2]);
    assert_is(tf::linspace(1, 2.0, 3), [1.0, 1.5, 2.0]);
    assert_is(tf::eye(2, DType::U8), [[1, 0], [0, 1]]);
    assert_is(tf::ones([], DType::Bool), true);
}
