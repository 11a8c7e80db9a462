//! Sparse and ragged tensors, as the dense ones that they are made of.
//!
//! A sparse one is its indices, its values and its dense shape. A ragged one is its values, and then
//! its row splits from the outermost. In a signature the parts of `x` are called `x`, `x_1` and
//! `x_2`, as TensorFlow 2 itself calls them among the inputs.

use std::collections::{BTreeMap, BTreeSet};

use tapeflow_formats::DataType;
use tapeflow_formats::proto::{
    Sequence, Structured, StructuredValue, TensorInfo, TensorShapeProto, TensorSpecProto,
    TypeSpecProto,
};

use super::structure::items;

/// The parts of `all` the tensors, with their names. One that is taken gets a further underscore.
pub(super) fn named<T>(all: Vec<(&str, Vec<T>)>) -> Vec<(String, T)> {
    let mut taken: BTreeSet<_> = all.iter().map(|(name, _)| name.to_string()).collect();
    let mut named = Vec::new();
    for (name, parts) in all {
        for (place, part) in parts.into_iter().enumerate() {
            let mut own = if place == 0 { name.to_owned() } else { format!("{name}_{place}") };
            while place > 0 && !taken.insert(own.clone()) {
                own.push('_');
            }
            named.push((own, part));
        }
    }
    named
}

/// Replaces the place of each sparse or ragged tensor in `value` with a list of its parts' places.
pub(super) fn expand(value: &mut StructuredValue) {
    match &mut value.kind {
        Some(Structured::List(list) | Structured::Tuple(list)) => {
            list.values.iter_mut().for_each(expand)
        }
        Some(Structured::Dictionary(entries)) => entries.fields.values_mut().for_each(expand),
        Some(Structured::NamedTuple(tuple)) => {
            tuple.fields.iter_mut().flat_map(|field| &mut field.value).for_each(expand)
        }
        Some(Structured::Composite(spec)) => {
            let place = |(dtype, shape)| {
                Structured::Spec(TensorSpecProto { name: String::new(), shape: Some(shape), dtype })
                    .into()
            };
            if let Some(parts) = parts(spec) {
                *value =
                    Structured::List(Sequence { values: parts.into_iter().map(place).collect() })
                        .into();
            }
        }
        _ => {}
    }
}

/// A dtype's number, and a shape.
type Part = (i32, TensorShapeProto);

fn parts(spec: &TypeSpecProto) -> Option<Vec<Part>> {
    use Structured::{DType, Int, Shape};
    const SPARSE: i32 = 1;
    const RAGGED: i32 = 3;
    let state: Option<Vec<_>> =
        items(spec.state.as_ref()?)?.iter().map(|own| own.kind.as_ref()).collect();
    match (spec.class, &state?[..]) {
        (SPARSE, [Shape(shape), DType(dtype)]) => Some(sparse_parts(*dtype, Some(shape)).into()),
        (RAGGED, [Shape(shape), DType(dtype), Int(levels @ 1..=64), DType(splits)]) => {
            let inner = shape.sizes().map(|sizes| sizes.into_iter().skip(*levels as usize + 1));
            let values = inner.map_or(shape.clone(), |inner| {
                TensorShapeProto::new([None].into_iter().chain(inner))
            });
            let splits = vec![(*splits, TensorShapeProto::new([None])); *levels as usize];
            Some([vec![(*dtype, values)], splits].concat())
        }
        _ => None,
    }
}

fn sparse_parts(dtype: i32, shape: Option<&TensorShapeProto>) -> [Part; 3] {
    let (rank, index) = (shape.and_then(|shape| Some(shape.sizes()?.len())), DataType::I64 as i32);
    let shape = |sizes: &[Option<usize>]| TensorShapeProto::new(sizes.iter().copied());
    [(index, shape(&[None, rank])), (dtype, shape(&[None])), (index, shape(&[rank]))]
}

/// The inputs or the outputs of a signature of TensorFlow 1, as dense tensors.
pub(super) fn dense_tensors(all: &BTreeMap<String, TensorInfo>) -> Vec<(String, TensorInfo)> {
    let parts = |info: &TensorInfo| match (&info.sparse, &info.composite) {
        (Some(names), _) => {
            let part = |(name, (dtype, shape)): (&String, Part)| TensorInfo {
                name: name.clone(),
                dtype,
                shape: Some(shape),
                ..TensorInfo::default()
            };
            let names = [&names.indices, &names.values, &names.dense_shape];
            names.into_iter().zip(sparse_parts(info.dtype, info.shape.as_ref())).map(part).collect()
        }
        (_, Some(composite)) => composite.parts.clone(),
        _ => vec![info.clone()],
    };
    named(all.iter().map(|(name, info)| (&**name, parts(info))).collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_part_leaves_its_name_to_a_whole_tensor() {
        let named = super::named(vec![("x", vec![0, 1, 2]), ("x_1", vec![3])]);
        let names: Vec<_> = named.iter().map(|(name, _)| name).collect();
        assert_eq!(names, ["x", "x_1_", "x_2", "x_1"]);
    }
}
