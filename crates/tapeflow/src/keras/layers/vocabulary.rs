//! Lookups in a vocabulary, and text as tokens.

use super::categories::{Encoding, bucket, salt};
use crate::engine::error::{ensure, error};
use crate::engine::ops::cast::cast_if_needed;
use crate::engine::ops::require::require;
use crate::keras::builder::{Builder, Class, giving};
use crate::keras::config::options::{Options, sealed::FromJson};
use crate::keras::unit::{Apply, Weight};
use crate::lookup::StaticHashTable;
use crate::strings::{self, Unit};
use crate::tensorflow::{apply_op, attr};
use crate::{
    DType, Error, IntoTensor, RaggedTensor, Result, Tensor, Variable, constant, equal,
    greater_equal, math, pad,
};
use crate::{not_equal, range, reshape, select, squeeze};

pub(super) const CLASSES: &[Class] = &[
    Class::new(
        "StringLookup IntegerLookup",
        "max_tokens num_oov_indices mask_token oov_token vocabulary vocabulary_size \
         vocabulary_dtype idf_weights invert output_mode pad_to_max_tokens oov_method salt \
         encoding=utf-8 sparse=false",
        lookup,
    )
    .taking_inputs_as_they_are(),
    Class::new(
        "TextVectorization",
        "max_tokens standardize split ngrams output_mode output_sequence_length pad_to_max_tokens \
         vocabulary vocabulary_size idf_weights encoding=utf-8 sparse=false ragged=false",
        text,
    )
    .taking_inputs_as_they_are(),
];

const FILE: &str = "vocabulary.txt";
/// Where `TextVectorization` keeps a second copy of its vocabulary and its weights.
const INNER: &str = "_lookup_layer";

/// Indices run through the mask's, those for unknown words, and then the words'.
struct Vocabulary {
    table: StaticHashTable,
    key_dtype: DType,
    /// The mask's token and its index, or when inverted the other way round.
    mask: Option<[Tensor; 2]>,
    first_unknown: usize,
    unknowns: usize,
    /// Whether an unknown integer is hashed as text, and with which salt.
    hashes_integers: bool,
    salt: Option<[u64; 2]>,
    is_inverted: bool,
    encoding: Encoding,
    depth: usize,
    idf: Option<Variable>,
}

/// The words of the layer, with or without the special ones. They are in its options, or in a file.
fn words<T: FromJson + std::str::FromStr>(builder: &mut Builder) -> Result<Vec<T>> {
    if let Some(bytes) = builder.workshop.asset(&format!("{}{FILE}", builder.site.path)) {
        builder.unit.assets.push((FILE.to_owned(), bytes.to_vec()));
        let text = str::from_utf8(bytes).map_err(|_| error!(Damaged, "{FILE} is not UTF-8"))?;
        let word = |line: &str| line.parse().map_err(|_| error!(Damaged, "{FILE} holds {line:?}"));
        return text.lines().map(word).collect();
    }
    let given = builder.options.json("vocabulary");
    ensure!(!given.is_null(), Damaged, "the file lacks its vocabulary");
    ensure!(!given.is_string(), Unsupported, "its vocabulary is a path outside the model, {given}");
    builder.options.get("vocabulary")
}

impl Vocabulary {
    fn new<T>(builder: &mut Builder, options: &Options) -> Result<Self>
    where
        T: FromJson + std::str::FromStr + PartialEq + Clone,
        Vec<T>: IntoTensor,
    {
        let (mut words, encoding) = (words::<T>(builder)?, Encoding::of(options)?);
        let (mask, unknown) =
            (options.get::<Option<T>>("mask_token")?, options.get::<Option<T>>("oov_token")?);
        let unknowns: usize = options.or("num_oov_indices", 1)?;
        let first_unknown = usize::from(mask.is_some() && encoding == Encoding::Index);
        let first = first_unknown + unknowns;
        let special = |at| if at < first_unknown { mask.as_ref() } else { unknown.as_ref() };
        let has_special =
            (0..first).all(|at| words.get(at).is_some_and(|own| Some(own) == special(at)));
        words.drain(..if has_special { first } else { 0 });

        let size = first + words.len();
        let (words, indices) = (constant(words), range(first as i64, size as i64, 1));
        let scalar = |word: &T| reshape(vec![word.clone()], [0; 0]);
        let mask = mask.map(|mask| [scalar(&mask), constant(first_unknown as i64 - 1)]);
        let is_inverted = options.flag("invert")?;
        let (table, mask) = match is_inverted {
            true => {
                let unknown = unknown.as_ref().ok_or_else(|| options.refusal("oov_token"))?;
                (
                    StaticHashTable::new(indices, &words, scalar(unknown))?,
                    mask.map(|[word, at]| [at, word]),
                )
            }
            false => (StaticHashTable::new(&words, indices, -1i64)?, mask),
        };
        let depth =
            if options.flag("pad_to_max_tokens")? { options.size("max_tokens")? } else { size };
        let idf = (encoding == Encoding::TfIdf).then(|| {
            let idf = Variable::uninitialized(DType::F32, [depth]).trainable(false);
            let idf = idf.name(builder.path_of("idf_weights")).build()?;
            Ok::<_, Error>(builder.keep("idf_weights", Some("idf_weights".to_owned()), idf))
        });
        Ok(Self {
            table,
            key_dtype: if is_inverted { DType::I64 } else { words.dtype() },
            mask,
            first_unknown,
            unknowns,
            hashes_integers: options
                .choice("oov_method", &[("floormod", false), ("farmhash", true)])?,
            salt: salt(options)?,
            is_inverted,
            encoding,
            depth,
            idf: idf.transpose()?,
        })
    }

    fn look_up(&self, keys: Tensor) -> Result<Tensor> {
        let keys = cast_if_needed(keys, self.key_dtype);
        let mut found = self.table.lookup(&keys);
        if !self.is_inverted && self.unknowns > 0 {
            let buckets = match self.unknowns {
                1 => constant(0i64),
                count if keys.dtype().is_integer() && !self.hashes_integers => {
                    math::floormod(&keys, count)
                }
                count => bucket(keys.clone(), count, self.salt)?,
            };
            found = select(greater_equal(&found, 0), &found, buckets + self.first_unknown);
        }
        let is_mask = self.mask.as_ref().map(|[key, _]| equal(&keys, key));
        if !self.is_inverted && self.unknowns == 0 {
            let is_known = is_mask.iter().fold(not_equal(&found, -1), math::logical_or);
            found = require(
                found,
                is_known,
                "a word is not in the vocabulary, which has no index for that",
            );
        }
        Ok(self
            .mask
            .iter()
            .zip(is_mask)
            .fold(found, |found, ([_, own], is_mask)| select(is_mask, own, found)))
    }

    fn encode(&self, indices: Tensor) -> Result<Tensor> {
        let encoded = self.encoding.apply(indices, self.depth, None)?;
        Ok(self.idf.iter().fold(encoded, |counts, idf| counts * idf))
    }
}

fn lookup(builder: &mut Builder) -> Result<Apply> {
    let options = builder.options.clone();
    let vocabulary = match builder.class {
        "StringLookup" => Vocabulary::new::<String>(builder, &options)?,
        _ => Vocabulary::new::<i64>(builder, &options)?,
    };
    giving(move |call| vocabulary.encode(vocabulary.look_up(call.input()?)?))
}

#[derive(Clone, Copy, PartialEq)]
enum Split {
    AtSpaces,
    IntoCharacters,
    Not,
}

fn text(builder: &mut Builder) -> Result<Apply> {
    let mut options = builder.options.clone();
    options.0.extend([("mask_token".into(), "".into()), ("oov_token".into(), "[UNK]".into())]);
    let vocabulary = Vocabulary::new::<String>(builder, &options)?;
    let assets = builder.unit.assets.clone();
    builder.holder((INNER, "lookup"), |inner| {
        let key = Some("idf_weights".to_owned());
        let idf = vocabulary.idf.clone().map(|variable| Weight {
            name: "idf_weights".into(),
            key,
            variable,
        });
        (inner.unit.assets, inner.unit.weights) = (assets, Vec::from_iter(idf));
        Ok(())
    })?;

    let standards = [
        ("none", [false, false]),
        ("lower_and_strip_punctuation", [true, true]),
        ("lower", [true, false]),
        ("strip_punctuation", [false, true]),
    ];
    let [lowers, strips] = options.choice("standardize", &standards)?;
    let splits = [
        ("none", Split::Not),
        ("whitespace", Split::AtSpaces),
        ("character", Split::IntoCharacters),
    ];
    let (split, length) = (
        options.choice("split", &splits)?,
        options.get::<Option<usize>>("output_sequence_length")?,
    );
    let widths: Vec<usize> = match options.get::<Option<usize>>("ngrams") {
        Ok(most) => (1..=most.unwrap_or(0).min(64)).collect(),
        Err(_) => options.get("ngrams")?,
    };
    ensure!(widths.iter().all(|&width| width < 64), TooLarge, "an n-gram has fewer than 64 tokens");
    ensure!(split != Split::Not || widths.is_empty(), Unsupported, "n-grams need a `split`");
    giving(move |call| {
        let mut x = call.input()?;
        if lowers {
            x = strings::lower(x, Unit::Byte);
        }
        if strips {
            x = strings::regex_replace(x, "[[:punct:]]", "");
        }
        if split == Split::Not {
            let indices = vocabulary.look_up(x)?;
            return vocabulary.encode(length.into_iter().try_fold(indices, to_length)?);
        }
        let x = if x.rank()? > 1 { squeeze(x, -1) } else { x };
        let tokens = if split == Split::AtSpaces { strings::split(x, "") } else { characters(x)? };
        let tokens =
            if widths.is_empty() { tokens } else { strings::ngrams(&tokens, &widths, " ") };
        let indices = tokens.with_values(vocabulary.look_up(tokens.values().clone())?);
        let padding = if vocabulary.encoding == Encoding::Index { 0i64 } else { -1 };
        vocabulary.encode(indices.to_tensor(padding, length))
    })
}

/// `indices`, cut or padded along their last axis.
fn to_length(indices: Tensor, length: usize) -> Result<Tensor> {
    let mut paddings = vec![[0; 2]; indices.rank()?.max(1) - 1];
    paddings.push([0, length]);
    let mut shape = indices.dynamic_shape()[..paddings.len() - 1].to_vec();
    shape.push(length.into());
    Ok(reshape(pad(indices, paddings).slice(crate::s![..., ..length]), shape))
}

fn characters(x: Tensor) -> Result<RaggedTensor> {
    let common = || {
        vec![
            attr("errors", "replace"),
            attr("replacement_char", 0xFFFDi64),
            attr("Tsplits", DType::I64),
        ]
    };
    let decoding = [attr("input_encoding", "UTF-8"), attr("replace_control_characters", false)];
    let decoded =
        apply_op("UnicodeDecode", common().into_iter().chain(decoding).collect(), [x.clone()])?;
    let each = range(0i64, (decoded[1].dim(0) + 1).to_tensor(DType::I64), 1);
    let encoding = common().into_iter().chain([attr("output_encoding", "UTF-8")]).collect();
    let characters = apply_op("UnicodeEncode", encoding, [decoded[1].clone(), each])?.remove(0);
    Ok(RaggedTensor::from_row_splits(characters, &decoded[0]))
}
