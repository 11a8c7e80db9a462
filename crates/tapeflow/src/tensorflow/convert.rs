//! Dtypes, shapes and tensors, to and from the forms that files hold.

use std::collections::HashMap;

use tapeflow_formats::bundle::Entry;
use tapeflow_formats::proto::{Message, MetaGraphDef, TensorProto, TensorShapeProto, VariableDef};
use tapeflow_formats::{Array, DataType, Elements};

use crate::engine::error::{ensure, error};
use crate::engine::variable::Role;
use crate::files::from_file;
use crate::{Aggregation, DType, Result, Shape, Synchronization, Tensor, TensorSpec, Variable};

macro_rules! dtypes {
    ($($name:ident)*) => {
        fn ours(dtype: DataType) -> DType {
            match dtype { $(DataType::$name => DType::$name,)* }
        }

        fn theirs(dtype: DType) -> DataType {
            match dtype { $(DType::$name => DataType::$name,)* }
        }
    };
}

dtypes!(Bool I8 I16 I32 I64 U8 U16 U32 U64 F16 BF16 F32 F64 Complex64 Complex128 String);

pub(crate) fn dtype_of(number: i32) -> Result<DType> {
    DataType::of_number(number).map(ours).map_err(from_file)
}

pub(crate) fn dtype_number(dtype: DType) -> i32 {
    theirs(dtype) as i32
}

/// The shape, unless even its rank is unknown.
pub(crate) fn shape_of(proto: &TensorShapeProto) -> Option<Shape> {
    proto.sizes().map(Shape::from_iter)
}

pub(crate) fn shape_proto(shape: Option<&Shape>) -> TensorShapeProto {
    let unknown = TensorShapeProto { dims: Vec::new(), unknown_rank: true };
    shape.map_or(unknown, |shape| TensorShapeProto::new(shape.iter()))
}

/// The tensor whose bytes `fill` writes.
fn numbers(
    dtype: DataType,
    dims: &[usize],
    fill: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<Tensor> {
    let spec = TensorSpec::new(ours(dtype), dims);
    spec.shape.check_limits()?;
    Tensor::build(&spec, |bytes| {
        fill(bytes)?;
        if dtype == DataType::Bool {
            bytes.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        Ok(())
    })
}

pub(crate) fn from_array(Array { dtype, dims, elements }: Array) -> Result<Tensor> {
    match elements {
        Elements::Strings(strings) => Tensor::from_vec(strings, dims),
        Elements::Numbers(bytes) => numbers(dtype, &dims, |out| {
            out.copy_from_slice(&bytes);
            Ok(())
        }),
    }
}

pub(crate) fn to_array(tensor: &Tensor) -> Result<Array<'_>> {
    let elements = match tensor.dtype() {
        DType::String => Elements::Strings(tensor.to_vec()?),
        _ => Elements::Numbers(tensor.bytes()?.into()),
    };
    Ok(Array { dtype: theirs(tensor.dtype()), dims: tensor.dims()?.to_vec(), elements })
}

pub(crate) fn from_proto(proto: &TensorProto) -> Result<Tensor> {
    from_array(proto.to_array().map_err(from_file)?)
}

pub(crate) fn to_proto(tensor: &Tensor) -> Result<TensorProto> {
    to_array(tensor).map(TensorProto::new)
}

/// Reads a tensor of a checkpoint straight into its own memory.
pub(crate) fn read_entry(entry: Entry) -> Result<Tensor> {
    let (dtype, dims) = entry.check_size().and(entry.spec()).map_err(from_file)?;
    match dtype {
        DataType::String => Tensor::from_vec(entry.read_strings().map_err(from_file)?, dims),
        _ => numbers(dtype, &dims, |out| entry.read_numbers(out).map_err(from_file)),
    }
}

/// The bytes of a graph or a model, which TensorFlow reads only below 2 GiB.
pub(crate) fn encoded(message: &impl Message) -> Result<Vec<u8>> {
    let fits = i32::try_from(message.encoded_len()).is_ok();
    ensure!(fits, TooLarge, "the graph is past 2 GiB; keep its large constants in variables");
    Ok(message.encode_to_vec())
}

/// The variables in a collection, by the names of their nodes. Older files list only the names, and
/// then the definitions are empty.
pub(crate) fn variable_collection(
    meta: &MetaGraphDef,
    name: &str,
) -> Result<HashMap<String, VariableDef>> {
    let Some(collection) = meta.collections.get(name) else { return Ok(HashMap::new()) };
    let node = |tensor: &str| tensor.split(':').next().unwrap_or(tensor).to_owned();
    let named = collection
        .nodes
        .iter()
        .flat_map(|list| &list.values)
        .map(|name| Ok((node(&String::from_utf8_lossy(name)), VariableDef::default())));
    let described = collection.bytes.iter().flat_map(|list| &list.values).map(|bytes| {
        let variable =
            VariableDef::decode(&bytes[..]).map_err(|error| error!(Damaged, "{error}"))?;
        Ok((node(&variable.variable_name), variable))
    });
    named.chain(described).collect()
}

/// This and [`AGGREGATIONS`] are in the order of TensorFlow's numbers for them.
const SYNCHRONIZATIONS: [Synchronization; 4] = [
    Synchronization::Auto,
    Synchronization::None,
    Synchronization::OnWrite,
    Synchronization::OnRead,
];
const AGGREGATIONS: [Aggregation; 4] =
    [Aggregation::None, Aggregation::Sum, Aggregation::Mean, Aggregation::OnlyFirstReplica];

/// The numbers of a variable's synchronization and of its aggregation.
pub(crate) fn role_numbers(variable: &Variable) -> [i32; 2] {
    let synchronization =
        SYNCHRONIZATIONS.iter().position(|&own| own == variable.synchronization());
    let aggregation = AGGREGATIONS.iter().position(|&own| own == variable.aggregation());
    [synchronization, aggregation].map(|number| number.unwrap_or_default() as i32)
}

pub(crate) fn role_of(trainable: bool, [when, how]: [i32; 2]) -> Result<Role> {
    let known = SYNCHRONIZATIONS.get(when as usize).zip(AGGREGATIONS.get(how as usize));
    let (&synchronization, &aggregation) = known.ok_or_else(|| {
        error!(Unsupported, "a variable has synchronization {when} and aggregation {how}")
    })?;
    Ok(Role { trainable, synchronization, aggregation, is_optional: false })
}

/// The role of each variable of a graph, by its node's name.
pub(crate) fn roles_in(
    meta: &MetaGraphDef,
    are_all_trainable: bool,
) -> Result<impl Fn(&str) -> Result<Role>> {
    let trainable = variable_collection(meta, "trainable_variables")?;
    let mut described = variable_collection(meta, "local_variables")?;
    described.extend(variable_collection(meta, "variables")?);
    Ok(move |name: &str| {
        let numbers =
            described.get(name).map_or([0; 2], |own| [own.synchronization, own.aggregation]);
        role_of(are_all_trainable || trainable.contains_key(name), numbers)
    })
}
