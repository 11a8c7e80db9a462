//! Graphs and their functions.

use std::collections::BTreeMap;

use super::{Bytes, TensorProto, TensorShapeProto, messages};

messages! {
    /// Nodes, and the functions that they call: the contents of a frozen `.pb` file.
    GraphDef {
        1 nodes: [Vec<NodeDef>] as (message, repeated),
        2 library: [Option<FunctionDefLibrary>] as (message, optional),
        4 versions: [Option<VersionDef>] as (message, optional),
    }

    /// Who wrote something, and who may read it.
    VersionDef {
        1 producer: [i32] as (int32),
        2 min_consumer: [i32] as (int32),
    }

    /// One op. Attributes that have their default values may be missing.
    NodeDef {
        1 name: [String] as (string),
        2 op: [String] as (string),
        3 inputs: [Vec<String>] as (string, repeated),
        4 device: [String] as (string),
        5 attrs: [Vec<Attr>] as (message, repeated),
    }

    /// An entry of a map of attributes. They are so few that a list of them is smaller and faster.
    Attr {
        1 name: [String] as (string),
        2 value: [Option<AttrValue>] as (message, optional),
    }

    /// The list that an attribute holds, in one of these fields.
    AttrList {
        2 texts: [Vec<Bytes>] as (bytes = "bytes", repeated),
        3 ints: [Vec<i64>] as (int64, repeated),
        4 floats: [Vec<f32>] as (float, repeated),
        6 dtypes: [Vec<i32>] as (int32, repeated),
        7 shapes: [Vec<TensorShapeProto>] as (message, repeated),
        9 functions: [Vec<FunctionName>] as (message, repeated),
    }

    /// A function that an attribute names.
    FunctionName {
        1 name: [String] as (string),
    }

    /// A graph's functions, and the gradients that are stored as functions.
    FunctionDefLibrary {
        1 functions: [Vec<FunctionDef>] as (message, repeated),
        2 gradients: [Vec<GradientDef>] as (message, repeated),
        3 registered_gradients: [Vec<RegisteredGradient>] as (message, repeated),
    }

    /// The gradient of every call of a function.
    GradientDef {
        1 function: [String] as (string),
        2 gradient: [String] as (string),
    }

    /// The gradient of the nodes whose `_gradient_op_type` is `op_type`.
    RegisteredGradient {
        1 gradient: [String] as (string),
        2 op_type: [String] as (string),
    }

    /// A function. It gives `returns`, and must also run `control_returns`.
    FunctionDef {
        1 signature: [Option<OpDef>] as (message, optional),
        3 nodes: [Vec<NodeDef>] as (message, repeated),
        4 returns: [BTreeMap<String, String>] as (btree_map = "string, string"),
        5 attrs: [Vec<Attr>] as (message, repeated),
        6 control_returns: [BTreeMap<String, String>] as (btree_map = "string, string"),
    }

    /// What a function takes and gives.
    OpDef {
        1 name: [String] as (string),
        2 inputs: [Vec<ArgDef>] as (message, repeated),
        3 outputs: [Vec<ArgDef>] as (message, repeated),
        17 is_stateful: [bool] as (bool),
        20 control_outputs: [Vec<String>] as (string, repeated),
    }

    /// An argument or a result of a function.
    ArgDef {
        1 name: [String] as (string),
        3 dtype: [i32] as (int32),
        7 handle_data: [Vec<DtypeAndShape>] as (message, repeated),
    }

    /// What the variable behind a handle holds.
    DtypeAndShape {
        1 dtype: [i32] as (int32),
        2 shape: [Option<TensorShapeProto>] as (message, optional),
    }
}

/// The value of an attribute.
#[derive(Clone, PartialEq, prost::Message)]
pub struct AttrValue {
    /// `None` for a kind that is not declared here.
    #[prost(oneof = "AttrKind", tags = "1, 2, 3, 4, 5, 6, 7, 8, 10")]
    pub kind: Option<AttrKind>,
}

/// What an [`AttrValue`] holds.
#[derive(Clone, PartialEq, prost::Oneof)]
pub enum AttrKind {
    /// A list.
    #[prost(message, tag = 1)]
    List(Box<AttrList>),
    /// A string.
    #[prost(bytes = "bytes", tag = 2)]
    Text(Bytes),
    /// An integer.
    #[prost(int64, tag = 3)]
    Int(i64),
    /// A float.
    #[prost(float, tag = 4)]
    Float(f32),
    /// A flag.
    #[prost(bool, tag = 5)]
    Bool(bool),
    /// The number of a dtype.
    #[prost(int32, tag = 6)]
    DType(i32),
    /// A shape.
    #[prost(message, tag = 7)]
    Shape(TensorShapeProto),
    /// A tensor.
    #[prost(message, tag = 8)]
    Tensor(Box<TensorProto>),
    /// A function.
    #[prost(message, tag = 10)]
    Function(FunctionName),
}

impl Attr {
    /// The attribute of this name and value.
    pub fn new(name: &str, kind: AttrKind) -> Self {
        Self { name: name.to_owned(), value: Some(AttrValue { kind: Some(kind) }) }
    }
}

impl NodeDef {
    /// The attribute called `name`. As in any map on the wire, the last entry counts.
    pub fn attr(&self, name: &str) -> Option<&AttrKind> {
        self.attrs.iter().rfind(|attr| attr.name == name)?.value.as_ref()?.kind.as_ref()
    }
}
