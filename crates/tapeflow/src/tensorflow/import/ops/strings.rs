//! Strings.

use tapeflow_kernels::fingerprint::{fingerprint, murmur};

use super::super::call::Call;
use super::entry::table;
use crate::engine::error::{ensure, try_with_capacity};
use crate::engine::ops::dims::{checked_size, product};
use crate::engine::ops::lookup::index::Keys;
use crate::engine::ops::require::require_shape;
use crate::engine::ops::strings::hash::bucketing;
use crate::engine::ops::strings::patterns::replacing;
use crate::engine::ops::strings::shape_of_strings;
use crate::engine::ops::strings::split::{Ngrams, splitting, tokenizing};
use crate::engine::tensor::{Pool, resolve_axis};
use crate::strings::*;
use crate::{DType, Result, Tensor, TensorSpec, cast, reshape, s, stack};

table! {
    OPS;
    StringLower -> output: |c| lower(c.input(0), encoding(c)?);
    StringUpper -> output: |c| upper(c.input(0), encoding(c)?);
    StringStrip -> output: |c| c.unary(strip);
    StringLength -> output: |c| length(c.input(0), unit(c)?);
    Substr -> output: |c| substr(c.input(0), c.input(1), c.input(2), unit(c)?);
    StringToNumber -> output: |c| to_number(c.input(0), c.attr_or("out_type", DType::F32)?);

    StringJoin -> output: |c| join(c.inputs_from(0), bytes(c, "separator")?);
    ReduceJoin -> output: |c| joined_along_axes(c)?;
    UnsortedSegmentJoin -> output: |c| joined_in_segments(c)?;
    StringSplitV2 -> (indices, values, shape): |c| {
        with_known_rows(c, splitting(c.attr_or("maxsplit", -1i64)?).apply_many(c.inputs::<2>())?)
    };
    StringSplit -> (indices, values, shape): |c| with_known_rows(c, split_at_any(c)?);
    StringNGrams -> (ngrams, ngrams_splits): |c| {
        let ngrams = Ngrams {
            widths: c.attr("ngram_widths")?,
            separator: bytes(c, "separator")?,
            pads: [bytes(c, "left_pad")?, bytes(c, "right_pad")?],
            pad_width: c.attr("pad_width")?,
            keeps_short_rows: c.flag("preserve_short_sequences")?,
        };
        let grams = ngrams.routine()?.apply_many([c.input(0), cast(c.input(1), DType::I64)])?;
        [grams[0].clone(), cast(&grams[1], c.input(1).dtype())]
    };

    RegexReplace -> output: |c| replacing(c.attr_or("replace_global", true)?).apply(c.inputs::<3>());
    StaticRegexReplace -> output: |c| {
        let inputs = [c.input(0), text(c, "pattern")?, text(c, "rewrite")?];
        replacing(c.attr_or("replace_global", true)?).apply(inputs)
    };
    RegexFullMatch -> output: |c| c.binary(regex_full_match);
    StaticRegexFullMatch -> output: |c| regex_full_match(c.input(0), text(c, "pattern")?);

    StringToHashBucketFast -> output: |c| to_hash_bucket_fast(c.input(0), c.attr("num_buckets")?);
    StringToHashBucket -> output: |c| bucketing(c.op, c.attr("num_buckets")?, murmur)?.apply(c.input(0));
    StringToHashBucketStrong -> output: |c| match c.attr::<Vec<i64>>("key")?[..] {
        [a, b] => to_hash_bucket_strong(c.input(0), c.attr("num_buckets")?, [a as u64, b as u64]),
        ref other => return Err(c.refuse("key", other)),
    };
    Fingerprint -> fingerprint: |c| fingerprints(c)?;
}

/// An attribute that is empty unless it is given.
pub(super) fn bytes(c: &Call, name: &str) -> Result<Vec<u8>> {
    c.attr_or(name, "")
}

fn text(c: &Call, name: &str) -> Result<Tensor> {
    Ok(Tensor::of_string(&bytes(c, name)?))
}

fn encoding(c: &Call) -> Result<Unit> {
    match &*c.attr_or::<String>("encoding", "")? {
        "" => Ok(Unit::Byte),
        "utf-8" => Ok(Unit::Utf8Char),
        other => Err(c.refuse("encoding", other)),
    }
}

fn unit(c: &Call) -> Result<Unit> {
    match &*c.attr_or::<String>("unit", "BYTE")? {
        "BYTE" => Ok(Unit::Byte),
        "UTF8_CHAR" => Ok(Unit::Utf8Char),
        other => Err(c.refuse("unit", other)),
    }
}

/// Shows the compiler that a sparse matrix of tokens has a row for each string.
fn with_known_rows(c: &Call, mut parts: Vec<Tensor>) -> Vec<Tensor> {
    parts[2] = stack([c.input(0).dim(0).to_tensor(DType::I64), parts[2].slice(s![1])], 0);
    parts
}

/// The older split, where each byte of the separator is one, and without any each byte is a token.
fn split_at_any(c: &Call) -> Result<Vec<Tensor>> {
    let skips_empty: bool = c.attr_or("skip_empty", true)?;
    let cut = move |string: &[u8], separators: &[u8], pool: &mut Pool| {
        if separators.is_empty() || string.is_empty() {
            return string.chunks(1).try_for_each(|byte| pool.push(byte));
        }
        let tokens = string.split(|byte| separators.contains(byte));
        tokens.filter(|token| !(skips_empty && token.is_empty())).try_for_each(|own| pool.push(own))
    };
    c.describe(tokenizing(c.op, cut))?.apply_many(c.inputs::<2>())
}

fn joined_along_axes(c: &Call) -> Result<Tensor> {
    let (x, axes) = (c.input(0), c.ints(1)?);
    let joined = reduce_join(&x, &axes, bytes(c, "separator")?);
    if !c.flag("keep_dims")? {
        return Ok(joined);
    }
    let mut shape = x.dynamic_shape();
    for axis in axes {
        shape[resolve_axis(axis, x.rank()?)?] = 1.into();
    }
    Ok(reshape(joined, shape))
}

fn joined_in_segments(c: &Call) -> Result<Tensor> {
    let ([x, ids], count, separator) = (c.inputs(), c.size(2)?, bytes(c, "separator")?);
    let shape = x.dynamic_shape();
    let (leading, row) = shape.split_at(ids.rank()?.min(x.rank()?));
    let ids = reshape(require_shape(ids, leading, "the ids")?, [-1]);
    let rule = |x: &[Tensor]| {
        let count = x[2].known_integers()?.map(|own| checked_size(own[0])).transpose()?;
        Ok(vec![TensorSpec::of(DType::String, shape_of_strings(&x[0])?.with_size(0, count))])
    };
    let kernel = move |x: &[Tensor]| {
        let (strings, width, count) =
            (x[0].strings()?, x[0].dims()?[1], x[2].integers()?[0] as usize);
        let mut segments = try_with_capacity(count)?;
        segments.resize(count, Vec::new());
        x[1].indices(count)?.into_iter().enumerate().for_each(|(row, id)| segments[id].push(row));
        let mut pool = Pool::default();
        for (rows, column) in segments.iter().flat_map(|rows| (0..width).map(move |i| (rows, i))) {
            let parts = rows.iter().map(|row| strings.get(row * width + column));
            // TensorFlow puts no separator after the empty strings that start a segment.
            pool.push_joined(parts.skip_while(|part| part.is_empty()), &separator)?;
        }
        Ok(vec![pool.into_tensor([count, width])?])
    };
    let inputs =
        [reshape(x, [product(leading), product(row)]), ids, count.to_tensor(c.input(2).dtype())];
    Ok(reshape(c.routine(rule, kernel)?.apply(inputs), &[&[count], row].concat()[..]))
}

/// Eight bytes for each row.
fn fingerprints(c: &Call) -> Result<Tensor> {
    let rule = |x: &[Tensor]| {
        let rows = x[0].shape()?.size(resolve_axis(0, x[0].rank()?)?);
        Ok(vec![TensorSpec::of(DType::U8, [rows, Some(8)].into_iter().collect())])
    };
    let kernel = |x: &[Tensor]| {
        ensure!(x[1].string()? == b"farmhash64", InvalidArgument, "the only method is farmhash64");
        let (rows, elements) = (x[0].dims()?[0], Keys::of(&x[0])?);
        let width = elements.len() / rows.max(1);
        let of_row = |row: usize| {
            let own = (row * width..(row + 1) * width).map(|place| elements.get(place));
            let bytes: Vec<u8> = match elements {
                Keys::Strings(_) if width != 1 => {
                    own.flat_map(|x| fingerprint(x).to_le_bytes()).collect()
                }
                _ => own.flatten().copied().collect(),
            };
            fingerprint(&bytes).to_le_bytes()
        };
        let mut out = try_with_capacity(rows.saturating_mul(8))?;
        out.extend((0..rows).flat_map(of_row));
        Ok(vec![Tensor::from_vec(out, [rows, 8])?])
    };
    Ok(c.routine(rule, kernel)?.apply([crate::stop_gradient(c.input(0)), c.input(1)]))
}
