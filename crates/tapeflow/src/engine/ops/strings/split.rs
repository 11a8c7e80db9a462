//! Strings as rows of tokens, and rows of tokens as n-grams.

use super::{in_runs, is_space, shape_of_strings, trimmed_start};
use crate::engine::error::ensure;
use crate::engine::op::{Routine, try_compose};
use crate::engine::ops::ragged::{RaggedTensor, coordinates, row_ranges};
use crate::engine::tensor::Pool;
use crate::{DType, IntoTensor, Result, Tensor, TensorSpec, constant, s};

/// The tokens between the `separator`s in each string of a vector. An empty separator stands for
/// any run of ASCII white space, and then no token is empty.
///
/// ```
/// let words = tapeflow::strings::split(["to be", " or "], "");
/// assert_eq!(words.values().to_vec::<String>()?, ["to", "be", "or"]);
/// assert_eq!(words.to_tensor("", None).dims()?, [2, 2]);
/// # Ok::<(), tapeflow::Error>(())
/// ```
#[track_caller]
pub fn split(x: impl IntoTensor, separator: impl IntoTensor) -> RaggedTensor {
    let parts =
        try_compose("StringSplit", [x.into_tensor(), separator.into_tensor()], |[x, by]| {
            let tokens = splitting(-1).apply_many([x.clone(), by])?;
            Ok(RaggedTensor::of_rows(tokens[1].clone(), tokens[0].slice(s![.., 0]), x.dim(0)))
        });
    RaggedTensor::or_failed(DType::String, parts)
}

/// Takes strings and a separator. It cuts a string at most `most` times, unless that is negative.
pub(crate) fn splitting(most: i64) -> Routine {
    let cuts = usize::try_from(most).unwrap_or(usize::MAX);
    let cut = move |mut rest: &[u8], separator: &[u8], pool: &mut Pool| {
        for cut in 0..cuts {
            let end = if separator.is_empty() {
                rest = if cut == 0 { trimmed_start(rest) } else { rest };
                if rest.is_empty() {
                    return Ok(());
                }
                Some(rest.iter().position(is_space).unwrap_or(rest.len()))
            } else {
                rest.windows(separator.len()).position(|window| window == separator)
            };
            let Some(end) = end else { break };
            pool.push(&rest[..end])?;
            rest = &rest[end + separator.len()..];
            rest = if separator.is_empty() { trimmed_start(rest) } else { rest };
        }
        pool.push(rest)
    };
    tokenizing("StringSplitV2", cut).attr("maxsplit", most)
}

/// An op that takes strings and a separator, and gives the indices, the values and the shape of a
/// sparse matrix of the tokens that `cut` adds to a pool.
pub(crate) fn tokenizing(
    op: &'static str,
    cut: impl Fn(&[u8], &[u8], &mut Pool) -> Result<()> + Send + Sync + 'static,
) -> Routine {
    let rule = |x: &[Tensor]| {
        shape_of_strings(&x[0])?.of_rank::<1>("a vector of strings")?;
        shape_of_strings(&x[1])?.of_rank::<0>("one separator")?;
        let integers = |shape: &[i64]| TensorSpec::new(DType::I64, shape);
        Ok(vec![integers(&[-1, 2]), TensorSpec::new(DType::String, [-1]), integers(&[2])])
    };
    Routine::new(op, rule, move |x| {
        let separator = x[1].string()?;
        let parts = in_runs(&x[0], &|run| {
            let (mut pool, mut counts) = (Pool::default(), Vec::new());
            run.for_each(&mut |string| {
                let before = pool.len();
                cut(string, separator, &mut pool).map(|()| counts.push(pool.len() - before))
            })?;
            Ok((pool, counts))
        });
        let (pools, counts): (_, Vec<_>) = parts?.into_iter().unzip();
        let [indices, shape] = coordinates(&counts.concat())?;
        Ok(vec![indices, Pool::joined(pools)?.into_vector()?, shape])
    })
}

/// For each of `widths` in turn, every run of that many tokens of a row, joined by `separator`.
#[track_caller]
pub fn ngrams(
    tokens: &RaggedTensor,
    widths: &[usize],
    separator: impl AsRef<[u8]>,
) -> RaggedTensor {
    let (widths, separator) = (widths.to_vec(), separator.as_ref().to_vec());
    let inputs = [tokens.values(), tokens.row_splits()];
    let grams = try_compose("StringNGrams", inputs, |inputs| {
        let grams =
            Ngrams { widths, separator, ..Ngrams::default() }.routine()?.apply_many(inputs)?;
        Ok(RaggedTensor::unchecked(grams[0].clone(), grams[1].clone()))
    });
    RaggedTensor::or_failed(DType::String, grams)
}

#[derive(Default, Clone)]
pub(crate) struct Ngrams {
    pub(crate) widths: Vec<usize>,
    pub(crate) separator: Vec<u8>,
    /// The tokens that pad the start and the end of a row.
    pub(crate) pads: [Vec<u8>; 2],
    /// How many of each there are, if that is fewer than a width. If negative, one fewer.
    pub(crate) pad_width: i64,
    /// Whether a row that is too short for any width is one n-gram.
    pub(crate) keeps_short_rows: bool,
}

impl Ngrams {
    /// Takes tokens and `i64` row splits, and gives the same of the n-grams.
    pub(crate) fn routine(&self) -> Result<Routine> {
        const MAX_WIDTH: usize = 1 << 12;
        let are_widths = self.widths.iter().all(|width| (1..=MAX_WIDTH).contains(width));
        ensure!(are_widths, InvalidArgument, "the width of an n-gram is from 1 to {MAX_WIDTH}");
        let rule = |x: &[Tensor]| {
            shape_of_strings(&x[0])?.of_rank::<1>("a vector of tokens")?;
            TensorSpec::new(DType::I64, [-1]).check_fit(x[1].spec()?, "the row splits")?;
            Ok(vec![TensorSpec::new(DType::String, [-1]), x[1].spec()?.clone()])
        };
        let own = self.clone();
        let kernel = move |x: &[Tensor]| {
            let (tokens, mut pool, mut splits) = (x[0].strings()?, Pool::default(), vec![0]);
            for row in row_ranges(&x[1], tokens.len())? {
                // TensorFlow pads no row of a batch that has no tokens at all.
                if tokens.len() > 0 {
                    own.push(&row.map(|place| tokens.get(place)).collect::<Vec<_>>(), &mut pool)?;
                }
                splits.push(pool.len());
            }
            Ok(vec![pool.into_vector()?, constant(splits)])
        };
        Ok(Routine::new("StringNGrams", rule, kernel)
            .attr("ngram_widths", self.widths.clone())
            .attr("separator", &*self.separator)
            .attr("left_pad", &*self.pads[0])
            .attr("right_pad", &*self.pads[1])
            .attr("pad_width", self.pad_width)
            .attr("preserve_short_sequences", self.keeps_short_rows))
    }

    fn push(&self, row: &[&[u8]], pool: &mut Pool) -> Result<()> {
        let padded = |count: usize| {
            let [start, end] = self.pads.each_ref().map(|pad| vec![&**pad; count]);
            [&start, row, &end].concat()
        };
        let (before, pads) = (pool.len(), usize::try_from(self.pad_width).unwrap_or(usize::MAX));
        for &width in &self.widths {
            for run in padded(pads.min(width - 1)).windows(width) {
                pool.push_joined(run.iter().copied(), &self.separator)?;
            }
        }
        if self.keeps_short_rows && pool.len() == before && !row.is_empty() {
            let most = self.widths.iter().max().copied().unwrap_or(0);
            pool.push_joined(padded(pads.min(most)), &self.separator)?;
        }
        Ok(())
    }
}
