//! `tf.train.Example`, as named tensors.

use tapeflow_formats::proto::{
    Bytes, BytesList, Example, Feature, Features, FloatList, Int64List, Message,
};

use crate::engine::error::{bail, ensure, error};
use crate::engine::ops::convert;
use crate::files::NamedTensors;
use crate::{DType, Result, Tensor};

/// The features of a serialized `tf.train.Example`, each a vector of `f32`, `i64` or strings. The
/// format has no shapes. A feature that holds no list at all is left out.
pub fn parse_example(record: &[u8]) -> Result<NamedTensors> {
    let example = Example::decode(record)
        .map_err(|error| error!(Damaged, "the record is no Example: {error}"))?;
    ensure!(
        example.sequences.is_none(),
        Unsupported,
        "the record is a SequenceExample, and not an Example"
    );
    let features = example.features.unwrap_or_default().by_name.into_iter();
    features
        .filter_map(|(name, feature)| Some(as_vector(feature)?.map(|vector| (name, vector))))
        .collect()
}

fn as_vector(feature: Feature) -> Option<Result<Tensor>> {
    fn vector<T: crate::Element>(values: Vec<T>) -> Result<Tensor> {
        let len = values.len();
        Tensor::from_vec(values, [len])
    }
    let strings = |list: BytesList| {
        vector(list.values.iter().map(|text| Box::<[u8]>::from(&**text)).collect())
    };
    (feature.strings.map(strings))
        .or(feature.floats.map(|list| vector(list.values)))
        .or(feature.integers.map(|list| vector(list.values)))
}

pub(super) fn serialize_example(tensors: &NamedTensors) -> Result<Vec<u8>> {
    let named = |(name, tensor): (&str, &Tensor)| {
        let feature =
            as_feature(tensor).map_err(|error| error.within(format_args!("the feature {name:?}")));
        Ok((name.to_owned(), feature?))
    };
    let features = Features { by_name: tensors.iter().map(named).collect::<Result<_>>()? };
    Ok(Example { features: Some(features), sequences: None }.encode_to_vec())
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
