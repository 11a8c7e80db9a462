//! What a model takes, and arrays made into that.

use anyhow::{Result, bail, ensure};
use tapeflow::{self as tf, DType, Shape, Tensor};

use crate::devices::on_host;

/// What a model takes, as far as that is known.
#[derive(Clone)]
pub(crate) struct Input {
    pub(crate) name: String,
    pub(crate) dtype: Option<DType>,
    pub(crate) shape: Option<Shape>,
    /// Whether int32 may stand for floats. That is TensorFlow's dtype for indices and sizes, and
    /// TensorFlow refuses it for a signature's float input.
    pub(crate) casts_int32: bool,
}

impl Input {
    pub(crate) fn new(name: &str, dtype: Option<DType>, shape: Option<&Shape>) -> Self {
        Self { name: name.to_owned(), dtype, shape: shape.cloned(), casts_int32: true }
    }

    pub(super) fn is_text(&self) -> bool {
        self.dtype == Some(DType::String)
    }

    /// The only number of rows that it takes, if it has one.
    pub(crate) fn fixed_batch(&self) -> Option<usize> {
        self.shape.as_ref()?.iter().next()?
    }

    /// The sizes of one example. Without a shape, it is taken for a vector.
    pub(super) fn row(&self) -> Vec<Option<usize>> {
        self.shape.as_ref().map_or(vec![None], |shape| shape.iter().skip(1).collect())
    }

    /// The sizes of an example that has `len` elements.
    pub(super) fn row_of(&self, len: usize) -> Result<Vec<usize>> {
        let row = self.row();
        let known: usize = row.iter().flatten().product();
        let dims: Vec<_> = row.iter().map(|size| size.unwrap_or(len / known.max(1))).collect();
        let is_clear = row.iter().filter(|size| size.is_none()).count() < 2;
        ensure!(
            is_clear && dims.iter().product::<usize>() == len,
            "the input {:?} takes examples of shape {}, and not {len} values",
            self.name,
            row.into_iter().collect::<Shape>()
        );
        Ok(dims)
    }

    /// `array` in the dtype and the form that this takes. What still does not fit is left for the
    /// model to refuse.
    pub(super) fn fitted(&self, array: Tensor) -> Result<Tensor> {
        on_host(|| converted(reshaped(array, self), self))
    }
}

pub(super) fn fits(array: Tensor, input: &Input) -> bool {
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
pub(super) fn converted(array: Tensor, input: &Input) -> Result<Tensor> {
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
