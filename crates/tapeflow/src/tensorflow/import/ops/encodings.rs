//! Numbers and tensors from their bytes: raw, in base64, in CSV, compressed, or as a message.

use std::borrow::Cow;

use tapeflow_formats::proto::{Message, TensorProto};
use tapeflow_formats::records::inflated;

use super::super::call::Call;
use super::entry::table;
use super::strings::bytes;
use crate::data::decode::bytes::{decode_base64, encoding_base64};
use crate::engine::error::{bail, ensure, error};
use crate::engine::graph::trace::isolated;
use crate::engine::ops::dims::checked_size;
use crate::engine::ops::strings::numbers::to_number;
use crate::engine::ops::strings::{Run, in_row, rewriting, shape_of_strings};
use crate::engine::tensor::Pool;
use crate::files::from_file;
use crate::tensorflow::{encoded, from_proto, to_proto};
use crate::{DType, Result, Shape, Tensor, TensorSpec, constant, reshape, select, stop_gradient};

table! {
    OPS;
    DecodeBase64 -> output: |c| c.unary(decode_base64);
    EncodeBase64 -> output: |c| encoding_base64(c.flag("pad")?).apply(c.input(0));
    DecodeRaw -> output: |c| raw(c, c.inputs::<1>().into())?;
    DecodePaddedRaw -> output: |c| raw(c, c.inputs::<2>().into())?;
    DecodeCSV -> output: |c| Csv::of(c)?.columns(c)?;
    DecodeCompressed -> output: |c| match &*c.attr_or::<String>("compression_type", "")? {
        "" => c.input(0),
        kind @ ("ZLIB" | "GZIP") => {
            let is_gzip = kind == "GZIP";
            let inflate = move |string: &[u8], pool: &mut Pool| {
                pool.push(&inflated(string, is_gzip).map_err(from_file)?)
            };
            c.describe(rewriting(c.op, inflate))?.apply(c.input(0))
        }
        other => return Err(c.refuse("compression_type", other)),
    };
    SerializeTensor -> serialized: |c| {
        let kernel = |x: &[Tensor]| Ok(vec![Tensor::of_string(&encoded(&to_proto(&x[0])?)?)]);
        let rule = |_: &[Tensor]| Ok(vec![TensorSpec::new(DType::String, [])]);
        c.routine(rule, kernel)?.apply(stop_gradient(c.input(0)))
    };
    // Its rank is in its bytes, so no trace can hold it.
    ParseTensor -> output: |c| {
        let message = TensorProto::decode(c.input(0).string()?);
        let tensor = from_proto(&message.map_err(|error| error!(Damaged, "{error}"))?)?;
        tensor.dtype().same_as(c.attr("out_type")?).map(|_| tensor)?
    };
}

/// The numbers in the bytes of each string. A second input is the length that all are cut or
/// filled to.
fn raw(c: &Call, inputs: Vec<Tensor>) -> Result<Tensor> {
    let dtype = c.attr::<DType>("out_type")?.require(|dtype| dtype != DType::String)?;
    let (width, is_little_endian) = (dtype.width(), c.attr_or::<bool>("little_endian", true)?);
    let spec = move |x: &Tensor, len: Option<usize>| {
        let fits = len.is_none_or(|len| len.is_multiple_of(width));
        ensure!(fits, Damaged, "{} bytes are not a whole number of {dtype}", len.unwrap_or(0));
        let shape: Shape =
            shape_of_strings(x)?.iter().chain([len.map(|len| len / width)]).collect();
        shape.check_limits().map(|()| TensorSpec::of(dtype, shape))
    };
    let fixed_len = |x: &[Tensor]| {
        let known = x.get(1).map(Tensor::known_integers).transpose()?.flatten();
        known.and_then(|len| len.first().copied()).map(checked_size).transpose()
    };
    let kernel = move |x: &[Tensor]| {
        let strings = x[0].strings()?;
        let len = fixed_len(x)?.unwrap_or(strings.iter().next().map_or(0, <[u8]>::len));
        if let Some(place) = strings.iter().position(|own| own.len() != len && x.len() == 1) {
            let error = error!(Damaged, "a string is not {len} bytes long, as the first is");
            return Err(in_row(error, &x[0], place));
        }
        let mut out = Tensor::zeroed(&spec(&x[0], Some(len))?)?;
        let bytes = out.bytes_mut()?;
        for (row, string) in bytes.chunks_mut(len.max(1)).zip(strings.iter()) {
            row[..string.len().min(len)].copy_from_slice(&string[..string.len().min(len)]);
        }
        if dtype == DType::Bool {
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        } else if !is_little_endian {
            bytes.chunks_mut(dtype.real().width()).for_each(<[u8]>::reverse);
        }
        Ok(vec![out])
    };
    Ok(c.routine(move |x| Ok(vec![spec(&x[0], fixed_len(x)?)?]), kernel)?.apply(inputs))
}

/// How TensorFlow reads a line of CSV. Unlike a reader of files, it refuses a stray quote.
#[derive(Clone)]
struct Csv {
    delimiter: u8,
    has_quotes: bool,
    /// Besides an empty field, this one is missing.
    missing: Vec<u8>,
    /// The places of the fields that are read, unless all are.
    chosen: Vec<usize>,
}

impl Csv {
    fn of(c: &Call) -> Result<Self> {
        let [delimiter] = c.attr_or::<Vec<u8>>("field_delim", ",")?[..] else {
            bail!(InvalidArgument, "the delimiter of CSV is one byte");
        };
        Ok(Self {
            delimiter,
            has_quotes: c.attr_or("use_quote_delim", true)?,
            missing: bytes(c, "na_value")?,
            chosen: c.attr_or("select_cols", [])?,
        })
    }

    /// The inputs are the lines, and for each column its default, which is empty if it has none.
    fn columns(self, c: &Call) -> Result<Vec<Tensor>> {
        let rule = |x: &[Tensor]| {
            let shape = shape_of_strings(&x[0])?;
            Ok(x[1..]
                .iter()
                .map(|default| TensorSpec::of(default.dtype(), shape.clone()))
                .collect())
        };
        c.routine(rule, move |x| self.read(&x[0], &x[1..]))?
            .apply_many([vec![c.input(0)], c.inputs_from(1)].concat())
    }

    fn read(&self, lines: &Tensor, defaults: &[Tensor]) -> Result<Vec<Tensor>> {
        let mut columns: Vec<_> = defaults.iter().map(|_| (Pool::default(), Vec::new())).collect();
        Run::all_of(lines)?.for_each(&mut |line| {
            let (fields, count) = (self.fields(line)?, defaults.len());
            ensure!(
                fields.len() == count,
                Damaged,
                "expected {count} fields, found {}",
                fields.len()
            );
            for (place, (field, (pool, gaps))) in fields.iter().zip(&mut columns).enumerate() {
                let is_missing = field.is_empty() || **field == *self.missing;
                let has_default = defaults[place].shape()?.len() == Some(1);
                ensure!(
                    !is_missing || has_default,
                    Damaged,
                    "field {place} is missing, and has no default"
                );
                gaps.push(is_missing);
                pool.push(if is_missing { b"0" } else { field })?;
            }
            Ok(())
        })?;
        let column = |(place, ((pool, gaps), default)): (usize, ((Pool, Vec<bool>), &Tensor))| {
            let mut values = pool.into_tensor(lines.dims()?)?;
            if default.dtype() != DType::String {
                values = to_number(values, default.dtype());
            }
            if gaps.contains(&true) {
                values =
                    select(reshape(constant(gaps), lines.dims()?), reshape(default, []), values);
            }
            values
                .check()
                .map(|()| values)
                .map_err(|error| error.within(format_args!("field {place}")))
        };
        isolated(|| columns.into_iter().zip(defaults).enumerate().map(column).collect())
    }

    fn fields<'a>(&self, line: &'a [u8]) -> Result<Vec<Cow<'a, [u8]>>> {
        let (mut fields, mut rest) = (Vec::new(), Some(line).filter(|line| !line.is_empty()));
        for place in 0.. {
            let is_done = !self.chosen.is_empty() && fields.len() == self.chosen.len();
            let Some(text) = rest.filter(|_| !is_done) else { break };
            let breaks = text.iter().take_while(|byte| b"\r\n".contains(byte)).count();
            if breaks > 0 && breaks == text.len() {
                break;
            }
            let (field, after) = self.field(&text[breaks..])?;
            if self.chosen.get(fields.len()).is_none_or(|&wanted| wanted == place) {
                fields.push(field);
            }
            rest = after.get(1..);
        }
        Ok(fields)
    }

    /// The first field of `text`, and what is left from its delimiter on.
    fn field<'a>(&self, text: &'a [u8]) -> Result<(Cow<'a, [u8]>, &'a [u8])> {
        let Some(mut rest) = text.strip_prefix(b"\"").filter(|_| self.has_quotes) else {
            let end = text.iter().position(|&byte| byte == self.delimiter).unwrap_or(text.len());
            let is_stray = |byte: &u8| b"\r\n".contains(byte) || self.has_quotes && *byte == b'"';
            let is_plain = !text[..end].iter().any(is_stray);
            ensure!(is_plain, Damaged, "a field with a quote or a line break is not in quotes");
            return Ok((text[..end].into(), &text[end..]));
        };
        let mut field = Vec::new();
        loop {
            let quote = rest.iter().position(|&byte| byte == b'"');
            let quote = quote.ok_or_else(|| error!(Damaged, "a field lacks its closing quote"))?;
            field.extend(&rest[..quote]);
            match rest.get(quote + 1) {
                Some(b'"') => field.push(b'"'),
                Some(&next) if next != self.delimiter => {
                    bail!(Damaged, "a quote in a field is not doubled")
                }
                _ => return Ok((field.into(), &rest[quote + 1..])),
            }
            rest = &rest[quote + 2..];
        }
    }
}
