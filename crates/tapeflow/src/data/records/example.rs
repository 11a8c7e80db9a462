//! `tf.train.Example`, as named tensors.

use std::collections::BTreeMap;

use tapeflow_formats::DataType;
use tapeflow_formats::example::{self, Element, List, Map};
use tapeflow_formats::proto::{
    Bytes, BytesList, Example, Feature, Features, FloatList, Int64List, Message,
};

use crate::engine::error::{bail, ensure, error};
use crate::engine::ops::convert;
use crate::engine::tensor::Pool;
use crate::files::{NamedTensors, from_file};
use crate::{DType, Result, Tensor};

/// The features of a serialized `tf.train.Example`, each a vector of `f32`, `i64` or strings. The
/// format has no shapes. A feature that holds no list at all is left out.
pub fn parse_example(record: &[u8]) -> Result<NamedTensors> {
    let (mut features, mut has_sequences) = (BTreeMap::new(), false);
    let mut note = |name, feature| features.extend([(name, feature)]);
    example::entries(record, Map::Features, &mut note).map_err(from_file)?;
    example::entries(record, Map::Sequences, |_, _| has_sequences = true).map_err(from_file)?;
    ensure!(!has_sequences, Unsupported, "the record is a SequenceExample, and not an Example");
    let mut tensors = Vec::new();
    for (name, feature) in features {
        let name = str::from_utf8(name).map_err(|_| error!(Damaged, "a name is not UTF-8"))?;
        if let Some(list) = example::list(feature).map_err(from_file)? {
            let mut elements = Elements::of(dtype_of_list(&list))?;
            elements.extend(&list)?;
            tensors.push((name, elements.into_vector()?));
        }
    }
    Ok(tensors.into_iter().collect())
}

fn dtype_of_list(list: &List) -> DType {
    match list.dtype {
        DataType::F32 => DType::F32,
        DataType::I64 => DType::I64,
        _ => DType::String,
    }
}

/// The elements of some features, end to end.
pub(crate) enum Elements {
    Floats(Vec<f32>),
    Integers(Vec<i64>),
    Strings(Pool),
}

impl Elements {
    pub(crate) fn of(dtype: DType) -> Result<Self> {
        match dtype {
            DType::F32 => Ok(Self::Floats(Vec::new())),
            DType::I64 => Ok(Self::Integers(Vec::new())),
            DType::String => Ok(Self::Strings(Pool::default())),
            other => Err(error!(DType, "an Example cannot hold {other}")),
        }
    }

    fn dtype_and_len(&self) -> (DType, usize) {
        match self {
            Self::Floats(floats) => (DType::F32, floats.len()),
            Self::Integers(integers) => (DType::I64, integers.len()),
            Self::Strings(pool) => (DType::String, pool.len()),
        }
    }

    /// Adds the elements of `list`, and gives their number.
    pub(crate) fn extend(&mut self, list: &List) -> Result<usize> {
        let ((dtype, before), found) = (self.dtype_and_len(), dtype_of_list(list));
        ensure!(dtype == found, Damaged, "expected a list of {dtype}, found one of {found}");
        let mut room = Ok(());
        let read = list.for_each(|element| match (&mut *self, element) {
            (Self::Floats(floats), Element::Float(float)) => floats.push(float),
            (Self::Integers(integers), Element::Integer(integer)) => integers.push(integer),
            (Self::Strings(pool), Element::Bytes(bytes)) if room.is_ok() => room = pool.push(bytes),
            _ => {}
        });
        read.map_err(from_file).and(room).map(|()| self.dtype_and_len().1 - before)
    }

    pub(crate) fn into_vector(self) -> Result<Tensor> {
        let (_, len) = self.dtype_and_len();
        match self {
            Self::Floats(floats) => Tensor::from_vec(floats, [len]),
            Self::Integers(integers) => Tensor::from_vec(integers, [len]),
            Self::Strings(pool) => pool.into_vector(),
        }
    }
}

pub(super) fn serialize_example(tensors: &NamedTensors) -> Result<Vec<u8>> {
    let named = |(name, tensor): (&str, &Tensor)| {
        let feature =
            as_feature(tensor).map_err(|error| error.within(format_args!("the feature {name:?}")));
        Ok((name.to_owned(), feature?))
    };
    let features = Features { by_name: tensors.iter().map(named).collect::<Result<_>>()? };
    Ok(Example { features: Some(features) }.encode_to_vec())
}

fn as_feature(tensor: &Tensor) -> Result<Feature> {
    let mut feature = Feature::default();
    match tensor.spec()?.dtype {
        DType::String => {
            let values = tensor.to_vec::<Box<[u8]>>()?.into_iter().map(Bytes::from).collect();
            feature.strings = Some(BytesList { values });
        }
        dtype if dtype.is_floating() => {
            let values: Vec<f32> = convert(tensor, DType::F32)?.to_vec()?;
            if dtype == DType::F64 {
                let mut pairs = tensor.to_vec::<f64>()?.into_iter().zip(&values);
                let fits = pairs.all(|(wide, narrow)| wide.is_finite() == narrow.is_finite());
                ensure!(fits, OutOfRange, "an Example holds no float beyond {:e}", f32::MAX);
            }
            feature.floats = Some(FloatList { values });
        }
        dtype if dtype.is_complex() => bail!(DType, "an Example cannot hold {dtype}"),
        dtype => {
            let values: Vec<i64> = convert(tensor, DType::I64)?.to_vec()?;
            let has_wrapped = dtype == DType::U64 && values.iter().any(|&value| value < 0);
            ensure!(!has_wrapped, OutOfRange, "an Example holds no integer above {}", i64::MAX);
            feature.integers = Some(Int64List { values });
        }
    }
    Ok(feature)
}
