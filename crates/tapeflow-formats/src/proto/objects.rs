//! The graphs of objects that checkpoints and SavedModels hold. In each, node 0 is the root.

use std::collections::BTreeMap;

use super::{TensorProto, TensorShapeProto, VersionDef, messages};

messages! {
    /// A checkpoint's objects.
    TrackableObjectGraph {
        1 nodes: [Vec<TrackableObject>] as (message, repeated),
    }

    /// One of a [`TrackableObjectGraph`].
    TrackableObject {
        1 children: [Vec<Edge>] as (message, repeated),
        2 attributes: [Vec<SerializedTensor>] as (message, repeated),
        3 slots: [Vec<SlotEdge>] as (message, repeated),
    }

    /// A named part of an object.
    Edge {
        1 node: [u32] as (uint32),
        2 name: [String] as (string),
    }

    /// A variable that an optimizer keeps for another one.
    SlotEdge {
        1 variable: [u32] as (uint32),
        2 name: [String] as (string),
        3 slot: [u32] as (uint32),
    }

    /// A value of an object, and its key in the checkpoint.
    SerializedTensor {
        1 name: [String] as (string),
        2 full_name: [String] as (string),
        3 key: [String] as (string),
    }

    /// A SavedModel's objects, and what its functions take and give.
    SavedObjectGraph {
        1 nodes: [Vec<SavedObject>] as (message, repeated),
        2 functions: [BTreeMap<String, SavedConcreteFunction>] as (btree_map = "string, message"),
    }

    /// One of a [`SavedObjectGraph`]. One of the optional fields is there, and says what it is.
    SavedObject {
        1 children: [Vec<Edge>] as (message, repeated),
        3 slots: [Vec<SlotEdge>] as (message, repeated),
        4 user_object: [Option<SavedUserObject>] as (message, optional),
        5 asset: [Option<SavedAsset>] as (message, optional),
        6 function: [Option<SavedFunction>] as (message, optional),
        7 variable: [Option<SavedVariable>] as (message, optional),
        8 bare_function: [Option<SavedBareConcreteFunction>] as (message, optional),
        9 constant: [Option<SavedConstant>] as (message, optional),
        10 resource: [Option<Empty>] as (message, optional),
        12 captured_tensor: [Option<CapturedTensor>] as (message, optional),
    }

    /// A message of which only the presence matters.
    Empty {}

    /// An object that only holds others.
    SavedUserObject {
        1 identifier: [String] as (string),
        2 version: [Option<VersionDef>] as (message, optional),
    }

    /// The path of one of the model's assets.
    SavedAsset {
        1 index: [u32] as (uint32),
    }

    /// A Python function, as the traces that were made of it.
    SavedFunction {
        1 traces: [Vec<String>] as (string, repeated),
        2 spec: [Option<FunctionSpec>] as (message, optional),
    }

    /// A Python function's parameters.
    FunctionSpec {
        1 fullargspec: [Option<StructuredValue>] as (message, optional),
        2 is_method: [bool] as (bool),
    }

    /// A variable, whose value is in the checkpoint.
    SavedVariable {
        1 dtype: [i32] as (int32),
        2 shape: [Option<TensorShapeProto>] as (message, optional),
        3 trainable: [bool] as (bool),
        4 synchronization: [i32] as (int32),
        5 aggregation: [i32] as (int32),
        6 name: [String] as (string),
        7 device: [String] as (string),
    }

    /// One trace, with a name for each of its arguments.
    SavedBareConcreteFunction {
        1 function: [String] as (string),
        2 keywords: [Vec<String>] as (string, repeated),
        3 positional_count: [i64] as (int64),
    }

    /// The value of a `Const` node of the graph.
    SavedConstant {
        1 node: [String] as (string),
    }

    /// A tensor inside a function, which a custom gradient reads.
    CapturedTensor {
        1 name: [String] as (string),
        2 function: [String] as (string),
    }

    /// A function of the library. It takes the tensors of `inputs`, and then `bound_inputs`.
    SavedConcreteFunction {
        2 bound_inputs: [Vec<u32>] as (uint32, repeated),
        3 inputs: [Option<StructuredValue>] as (message, optional),
        4 outputs: [Option<StructuredValue>] as (message, optional),
    }

    /// The place of a tensor in a structure.
    TensorSpecProto {
        1 name: [String] as (string),
        2 shape: [Option<TensorShapeProto>] as (message, optional),
        3 dtype: [i32] as (int32),
    }

    /// The place of a sparse or ragged tensor, a variable or the like in a structure.
    TypeSpecProto {
        1 class: [i32] as (int32),
        2 state: [Option<Box<StructuredValue>>] as (message, optional, boxed),
    }

    /// A list or a tuple.
    Sequence {
        1 values: [Vec<StructuredValue>] as (message, repeated),
    }

    /// A dictionary.
    Dictionary {
        1 fields: [BTreeMap<String, StructuredValue>] as (btree_map = "string, message"),
    }

    /// A tuple whose fields have names.
    NamedTuple {
        1 name: [String] as (string),
        2 fields: [Vec<NamedValue>] as (message, repeated),
    }

    /// A field of a [`NamedTuple`].
    NamedValue {
        1 name: [String] as (string),
        2 value: [Option<StructuredValue>] as (message, optional),
    }
}

/// A Python value in which tensors have places.
#[derive(Clone, PartialEq, prost::Message)]
pub struct StructuredValue {
    /// `None` for a kind that is not declared here.
    #[prost(
        oneof = "Structured",
        tags = "1, 11, 12, 13, 14, 31, 32, 33, 34, 35, 51, 52, 53, 54, 55"
    )]
    pub kind: Option<Structured>,
}

/// What a [`StructuredValue`] holds.
#[derive(Clone, PartialEq, prost::Oneof)]
pub enum Structured {
    /// Python's `None`.
    #[prost(message, tag = 1)]
    None(Empty),
    /// A float.
    #[prost(double, tag = 11)]
    Float(f64),
    /// An integer.
    #[prost(sint64, tag = 12)]
    Int(i64),
    /// A string.
    #[prost(string, tag = 13)]
    Text(String),
    /// A flag.
    #[prost(bool, tag = 14)]
    Bool(bool),
    /// A shape.
    #[prost(message, tag = 31)]
    Shape(TensorShapeProto),
    /// The number of a dtype.
    #[prost(int32, tag = 32)]
    DType(i32),
    /// The place of a tensor.
    #[prost(message, tag = 33)]
    Spec(TensorSpecProto),
    /// The place of something that is made of tensors.
    #[prost(message, tag = 34)]
    Composite(TypeSpecProto),
    /// The place of a tensor whose values have bounds.
    #[prost(message, tag = 35)]
    BoundedSpec(TensorSpecProto),
    /// A list.
    #[prost(message, tag = 51)]
    List(Sequence),
    /// A tuple.
    #[prost(message, tag = 52)]
    Tuple(Sequence),
    /// A dictionary.
    #[prost(message, tag = 53)]
    Dictionary(Dictionary),
    /// A named tuple.
    #[prost(message, tag = 54)]
    NamedTuple(NamedTuple),
    /// A tensor, as the default of a parameter.
    #[prost(message, tag = 55)]
    Tensor(Box<TensorProto>),
}

impl From<Structured> for StructuredValue {
    fn from(kind: Structured) -> Self {
        Self { kind: Some(kind) }
    }
}

messages! {
    /// What Keras 2 adds to a SavedModel.
    KerasMetadata {
        1 objects: [Vec<KerasObject>] as (message, repeated),
    }

    /// A layer, a model or a metric, by its node in the graph of objects.
    KerasObject {
        2 node: [i32] as (int32),
        4 kind: [String] as (string),
        5 json: [String] as (string),
    }
}
