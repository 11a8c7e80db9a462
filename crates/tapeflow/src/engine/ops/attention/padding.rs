//! Clearing what a mask hides. A weight of 0 alone would not hide a NaN there.

use super::mask::Visibility;
use crate::engine::ops::create::iota;
use crate::engine::ops::require::require_shape;
use crate::{DType, Dim, Result, Tensor, cast, expand_dims, keep_dims, less, less_equal};
use crate::{reduce_any, reduce_max, reduce_min, select};

/// The queries, the keys and the values, with zeros for each query that sees no key and for each
/// key that no query sees.
pub(crate) fn without_padding(inputs: [Tensor; 3], visible: &Visibility) -> Result<[Tensor; 3]> {
    let [query, key, value] = &inputs;
    let (queries, keys) = (query.dim(-2), key.dim(-2));
    let Some([sees_any, is_seen]) = in_use(visible, &queries, &keys) else { return Ok(inputs) };
    // Check the number of values now, since `select` would broadcast a single one over the keys.
    let mut shape = value.dynamic_shape();
    let rank = shape.len();
    shape[rank - 2] = keys;
    let value = require_shape(value.clone(), &shape, "the values")?;
    let is_seen = expand_dims(is_seen, -1);
    Ok([select(sees_any, query, 0), select(&is_seen, key, 0), select(&is_seen, value, 0)])
}

/// Whether each query sees a key, as `[..., queries, 1]`, and whether each key is seen, as
/// `[..., keys]`. Gives `None` where all are known to be in use.
fn in_use(visible: &Visibility, queries: &Dim, keys: &Dim) -> Option<[Tensor; 2]> {
    let is_whole = |flags: &Tensor| [-2, -1].iter().all(|&axis| flags.dim(axis).known() > Some(1));
    match (&visible.offset, &visible.flags) {
        (Some(offset), None) => {
            let spare = offset.clone() + queries.clone() - keys.clone();
            let all_are_used = offset.known() >= Some(0) && spare.known() >= Some(0);
            let all = || crate::constant([[true]]);
            (!all_are_used).then(|| in_causal_use(&all(), offset, queries, keys))
        }
        (Some(offset), Some(flags)) if !is_whole(flags) => {
            Some(in_causal_use(flags, offset, queries, keys))
        }
        _ => {
            let pairs = visible.pairs(queries, keys)?;
            Some([reduce_any(&pairs, keep_dims(-1)), reduce_any(pairs, -2)])
        }
    }
}

/// As [`in_use`] under a causal mask, with nothing made that has more elements than `flags`. A
/// query sees a key if the first one shown to it is early enough, and a key is seen if the last
/// query that it is shown to is late enough.
fn in_causal_use(flags: &Tensor, offset: &Dim, queries: &Dim, keys: &Dim) -> [Tensor; 2] {
    let from = |start: Dim, len: &Dim| cast(iota(len) + start.to_tensor(DType::I64), DType::I32);
    let (rows, columns) = (flags.dim(-2), flags.dim(-1));
    let first_key = reduce_min(select(flags, from(0.into(), &columns), i32::MAX), keep_dims(-1));
    // A single row of flags stands for every query, of which the last counts.
    let row_ends = from(offset.clone() + queries.clone() - rows.clone() + 1, &rows);
    let reach = reduce_max(select(flags, expand_dims(row_ends, 1), 0), -2);
    [
        less_equal(first_key, expand_dims(from(offset.clone(), queries), 1)),
        less(from(0.into(), keys), reach),
    ]
}
