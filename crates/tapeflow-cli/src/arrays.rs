//! Arrays as people save them, made into what a model takes.

use std::cell::RefCell;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use tapeflow::io::{Format, NamedTensors};
use tapeflow::saved_model::{SavedModel, Signature};
use tapeflow::{self as tf, DType, Shape, Tensor};

use crate::devices::on_host;
use crate::messages::note;

/// The format of a file of arrays, which is npz unless its extension names another.
pub(crate) fn format_of(path: &Path) -> Format {
    Some(Format::of(path)).filter(|format| *format != Format::Checkpoint).unwrap_or(Format::Npz)
}

/// The inputs of a `signature` of `model` in a file, or none without one.
pub(crate) fn read_inputs(
    path: Option<&Path>,
    model: &SavedModel,
    signature: &Signature,
) -> Result<NamedTensors> {
    let Some(path) = path else { return Ok(NamedTensors::default()) };
    // Keras casts whatever it is given, and leaves one of these functions in what it saves.
    let is_from_keras =
        ["serve", "_default_save_signature"].iter().any(|name| model.function(name).is_ok());
    let mut wanted = Input::all_of(signature);
    wanted.iter_mut().for_each(|input| input.casts_int32 = is_from_keras);
    ArrayFile::open(path)?.inputs(&wanted, None)
}

/// What a model takes, as far as that is known.
pub(crate) struct Input<'a> {
    pub(crate) name: &'a str,
    pub(crate) dtype: Option<DType>,
    pub(crate) shape: Option<Shape>,
    /// Whether int32 may stand for floats. That is TensorFlow's dtype for indices and sizes, and
    /// TensorFlow refuses it for a signature's float input.
    casts_int32: bool,
}

impl<'a> Input<'a> {
    pub(crate) fn new(name: &'a str, dtype: Option<DType>, shape: Option<&Shape>) -> Self {
        Self { name, dtype, shape: shape.cloned(), casts_int32: true }
    }

    pub(crate) fn all_of(signature: &'a Signature) -> Vec<Self> {
        signature.inputs().map(|(name, info)| Self::new(name, info.dtype(), info.shape())).collect()
    }
}

/// A file of arrays. Only those that are used are read, so a spare one may hold anything.
pub(crate) struct ArrayFile<'a> {
    path: &'a Path,
    pub(crate) names: Vec<String>,
}

impl<'a> ArrayFile<'a> {
    pub(crate) fn open(path: &'a Path) -> Result<Self> {
        let names = RefCell::new(Vec::new());
        format_of(path).read_some(path, |name| {
            names.borrow_mut().push(name.to_owned());
            false
        })?;
        let mut names = names.into_inner();
        names.sort();
        names.dedup();
        Ok(Self { path, names })
    }

    /// The array called `name`, as it is in the file.
    pub(crate) fn read(&self, name: &str) -> Result<Tensor> {
        ensure!(self.has(name), "{:?} has no array {name:?}; it has {:?}", self.path, self.names);
        Ok(format_of(self.path).read_some(self.path, |own| own == name)?.remove(name)?)
    }

    /// A value for each of the `wanted` inputs that the file has, in the dtype and the form that it
    /// takes. What is missing, or still does not fit, is left for the model to refuse.
    pub(crate) fn inputs(&self, wanted: &[Input], labels: Option<&'a str>) -> Result<NamedTensors> {
        let mut sources = Vec::new();
        for input in wanted {
            if wanted.len() == 1 && (!self.has(input.name) || labels == Some(input.name)) {
                sources.push((self.only_input(input, labels)?, input));
            } else if self.has(input.name) {
                sources.push((input.name, input));
            }
        }
        let is_used = |name| labels == Some(name) || sources.iter().any(|own| own.0 == name);
        let spare: Vec<_> = self.names.iter().filter(|name| !is_used(name.as_str())).collect();
        if !spare.is_empty() {
            note(format_args!("these arrays of {:?} are not used: {spare:?}", self.path));
        }
        let read = |&(name, input): &(&str, &Input)| {
            let array = self.read(name)?;
            Ok((input.name.to_owned(), on_host(|| converted(reshaped(array, input), input))?))
        };
        sources.iter().map(read).collect()
    }

    fn has(&self, name: &str) -> bool {
        self.names.iter().any(|own| own == name)
    }

    /// The array for a model's only `input`, which may have any name if there is no doubt. It may
    /// be the labels, as for an autoencoder.
    fn only_input(&self, wanted: &Input, labels: Option<&'a str>) -> Result<&str> {
        let input = wanted.name;
        let names = self.names.iter().map(String::as_str);
        let others: Vec<_> = names.filter(|&name| labels != Some(name)).collect();
        if let ([only], false) = (&others[..], labels == Some(input)) {
            return Ok(only);
        }
        let fits = |name: &&&str| self.read(name).is_ok_and(|array| fits(array, wanted));
        match (&others.iter().filter(fits).collect::<Vec<_>>()[..], labels) {
            ([only], _) if others.len() == 1 || labels != Some(input) => Ok(only),
            (_, Some(labels)) if labels == input || others.is_empty() && fits(&&labels) => {
                Ok(labels)
            }
            _ if others.is_empty() => bail!("{:?} has no array for the input {input:?}", self.path),
            _ => {
                let given: Vec<_> = others.iter().map(|name| format!("{name:?}")).collect();
                bail!("the model takes {input:?}, but is given {}", given.join(", "))
            }
        }
    }
}

fn fits(array: Tensor, input: &Input) -> bool {
    let are_alike = (array.dtype() == DType::String) == (input.dtype == Some(DType::String));
    let array = on_host(|| reshaped(array, input));
    let has_shape = |wanted: &Shape| array.shape().is_ok_and(|own| wanted.is_compatible_with(own));
    are_alike && input.shape.as_ref().is_none_or(has_shape)
}

/// `array` with a last axis of 1 added or removed, if it then has the shape of `input`.
fn reshaped(array: Tensor, input: &Input) -> Tensor {
    let (Some(wanted), Ok(dims)) = (&input.shape, array.dims()) else { return array };
    let forms = [Some([dims, &[1]].concat()), dims.strip_suffix(&[1]).map(<[_]>::to_vec)];
    // A size that the model leaves open is not taken for 1: a lone example may lack its batch axis.
    let fits = |form: &Vec<usize>| {
        wanted.is_compatible_with(&Shape::from(&form[..]))
            && (form.len() < dims.len() || wanted.iter().last() == Some(Some(1)))
    };
    match forms.into_iter().flatten().find(fits) {
        Some(form) => tf::reshape(array, form),
        None => array,
    }
}

/// `array` in the dtype of `input`, if both are numbers. A value may change only by being rounded
/// to a float.
fn converted(array: Tensor, input: &Input) -> Result<Tensor> {
    let from = array.dtype();
    let is_possible = |&to: &DType| {
        to != from
            && ![from, to].contains(&DType::String)
            && (to.is_complex() || !from.is_complex())
    };
    let Some(dtype) = input.dtype.filter(is_possible) else { return Ok(array) };
    ensure!(
        input.casts_int32 || from != DType::I32 || !dtype.is_differentiable(),
        "the input {:?} should be {dtype}, but is {from}, which this signature refuses in \
         TensorFlow too; if these are not indices, save them as floats",
        input.name
    );
    let converted = tf::cast(&array, dtype);
    let is_kept = if from == DType::Bool {
        return Ok(converted);
    } else if dtype.is_differentiable() {
        tf::equal(is_finite(&array), is_finite(&converted))
    } else {
        let is_negative = |x: &Tensor| tf::less(tf::cast(x, DType::F32), 0);
        let keeps_sign = tf::equal(is_negative(&array), is_negative(&converted));
        let comes_back = tf::equal(tf::cast(&converted, from), &array);
        tf::logical_and(tf::logical_and(keeps_sign, comes_back), is_finite(&array))
    };
    match place_of_false(&is_kept)? {
        Some(place) => bail!(
            "the input {:?} should be {dtype}, and holds a value of {from}{place} that does not fit \
             in that",
            input.name
        ),
        None => Ok(converted),
    }
}

pub(crate) fn is_finite(x: &Tensor) -> Tensor {
    match x.dtype() {
        dtype if dtype.is_floating() => tf::math::is_finite(x),
        dtype if dtype.is_complex() => {
            tf::logical_and(is_finite(&tf::math::real(x)), is_finite(&tf::math::imag(x)))
        }
        _ => tf::constant(true),
    }
}

/// The rows in which `condition` is false, if it is anywhere, as words to follow a noun.
pub(crate) fn place_of_false(condition: &Tensor) -> Result<Option<String>> {
    const MAX_RANGES: usize = 8;
    let rank = condition.rank()?;
    let holds: Vec<bool> =
        on_host(|| tf::reduce_all(condition, (1..rank).collect::<Vec<_>>())).to_vec()?;
    let rows: Vec<_> = (0..holds.len()).filter(|&row| !holds[row]).collect();
    let range = |run: &[usize]| match run {
        [first, .., last] => format!("{first} to {last}"),
        _ => run[0].to_string(),
    };
    let ranges: Vec<_> =
        rows.chunk_by(|a, b| a + 1 == *b).take(MAX_RANGES + 1).map(range).collect();
    Ok(match (rows.len(), ranges.len()) {
        (0, _) => None,
        _ if rank == 0 => Some(String::new()),
        (1, _) => Some(format!(" in row {}", ranges[0])),
        (_, ..=MAX_RANGES) => Some(format!(" in rows {}", ranges.join(", "))),
        (all, _) => Some(format!(" in {all} rows, first {}", ranges[..MAX_RANGES].join(", "))),
    })
}
