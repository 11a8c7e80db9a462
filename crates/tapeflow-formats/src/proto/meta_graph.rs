//! A graph with its saver, signatures and assets, as a SavedModel or a `.meta` file holds it.

use std::collections::BTreeMap;

use super::{Bytes, GraphDef, SavedObjectGraph, TensorProto, TensorShapeProto, messages};

messages! {
    /// The contents of `saved_model.pb`.
    SavedModel {
        1 schema_version: [i64] as (int64),
        2 meta_graphs: [Vec<MetaGraphDef>] as (message, repeated),
    }

    /// A graph with what is needed to restore and to call it: the contents of a `.meta` file.
    MetaGraphDef {
        1 info: [Option<MetaInfoDef>] as (message, optional),
        2 graph: [Option<GraphDef>] as (message, optional),
        3 saver: [Option<SaverDef>] as (message, optional),
        4 collections: [BTreeMap<String, CollectionDef>] as (btree_map = "string, message"),
        5 signatures: [BTreeMap<String, SignatureDef>] as (btree_map = "string, message"),
        6 assets: [Vec<AssetFileDef>] as (message, repeated),
        7 object_graph: [Option<SavedObjectGraph>] as (message, optional),
    }

    /// What tells the graphs of one model apart.
    MetaInfoDef {
        4 tags: [Vec<String>] as (string, repeated),
        5 tensorflow_version: [String] as (string),
        7 stripped_default_attrs: [bool] as (bool),
    }

    /// The nodes that save and restore a graph's variables.
    SaverDef {
        1 filename_tensor_name: [String] as (string),
        2 save_tensor_name: [String] as (string),
        3 restore_op_name: [String] as (string),
        7 version: [i32] as (int32),
    }

    /// A named list of nodes or of encoded messages.
    CollectionDef {
        1 nodes: [Option<BytesList>] as (message, optional),
        2 bytes: [Option<BytesList>] as (message, optional),
        5 any: [Option<AnyList>] as (message, optional),
    }

    /// Names, or encoded messages.
    BytesList {
        1 values: [Vec<Bytes>] as (bytes = "bytes", repeated),
    }

    /// Encoded messages that name their types.
    AnyList {
        1 values: [Vec<Any>] as (message, repeated),
    }

    /// One of an [`AnyList`].
    Any {
        2 value: [Bytes] as (bytes = "bytes"),
    }

    /// An entry of a collection of variables.
    VariableDef {
        1 variable_name: [String] as (string),
        2 initializer_name: [String] as (string),
        3 snapshot_name: [String] as (string),
        5 is_resource: [bool] as (bool),
        7 trainable: [bool] as (bool),
        8 synchronization: [i32] as (int32),
        9 aggregation: [i32] as (int32),
    }

    /// The names that callers use for some of a graph's tensors.
    SignatureDef {
        1 inputs: [BTreeMap<String, TensorInfo>] as (btree_map = "string, message"),
        2 outputs: [BTreeMap<String, TensorInfo>] as (btree_map = "string, message"),
        3 method_name: [String] as (string),
        4 defaults: [BTreeMap<String, TensorProto>] as (btree_map = "string, message"),
    }

    /// A tensor of a graph. A sparse or a ragged one has no name.
    TensorInfo {
        1 name: [String] as (string),
        2 dtype: [i32] as (int32),
        3 shape: [Option<TensorShapeProto>] as (message, optional),
        4 sparse: [Option<SparseNames>] as (message, optional),
        5 composite: [Option<Components>] as (message, optional),
    }

    /// The tensors that a sparse one is made of.
    SparseNames {
        1 values: [String] as (string),
        2 indices: [String] as (string),
        3 dense_shape: [String] as (string),
    }

    /// The tensors that a ragged one, or the like, is made of.
    Components {
        2 parts: [Vec<TensorInfo>] as (message, repeated),
    }

    /// A file under `assets/`, and the tensor that takes its path.
    AssetFileDef {
        1 tensor: [Option<TensorInfo>] as (message, optional),
        2 filename: [String] as (string),
    }
}
