//! The view that TensorFlow 1 and C++ load: one graph, with a saver. Each signature's nodes are
//! written out in it, where `tf.gradients` can see them.

use std::collections::BTreeMap;

use tapeflow_formats::proto::{
    BytesList, CollectionDef, Message, MetaGraphDef, NodeDef, SaverDef, SignatureDef, TensorInfo,
    VariableDef,
};

use super::Traced;
use crate::engine::graph::WireType;
use crate::files::VALUE_SUFFIX;
use crate::tensorflow::attr;
use crate::tensorflow::checkpoint::ObjectGraph;
use crate::tensorflow::{Functions, Writer, dtype_number, role_numbers, shape_proto};
use crate::{DType, Result, Tensor, Variable, constant};

/// The name of each variable's node, by the number of its object.
pub(super) type Names = BTreeMap<usize, String>;

/// Gives all of the meta graph but its nodes, and then those.
pub(super) fn write(
    objects: &ObjectGraph,
    signatures: &BTreeMap<String, Traced>,
    functions: &mut Functions,
) -> Result<(MetaGraphDef, Vec<NodeDef>, Names)> {
    let (mut writer, mut meta) = (Writer::new(functions), MetaGraphDef::default());
    let names: Names =
        objects.variables().map(|(node, path, _)| (node, writer.unique(path))).collect();
    let variables: Vec<_> = objects
        .variables()
        .map(|(node, path, variable)| (&*names[&node], path, variable))
        .collect();
    variables.iter().for_each(|(name, _, variable)| writer.variable(name, variable));
    for (name, traced) in signatures {
        meta.signatures.insert(name.clone(), signature(&mut writer, name, traced)?);
    }
    if !variables.is_empty() {
        saver(&mut writer, &variables, &mut meta)?;
    }
    Ok((meta, writer.nodes, names))
}

fn signature(
    writer: &mut Writer,
    name: &str,
    Traced { inputs, outputs, function, .. }: &Traced,
) -> Result<SignatureDef> {
    let info = |node: String, tensor: &Tensor| TensorInfo {
        name: node + ":0",
        dtype: dtype_number(tensor.dtype()),
        shape: Some(shape_proto(tensor.shape().ok())),
        ..Default::default()
    };
    let input = |(key, tensor): (&String, _)| {
        (key.clone(), info(writer.placeholder(&format!("{name}_{key}"), tensor), tensor))
    };
    let inputs = inputs.iter().zip(&function.body.parameters).map(input).collect();
    writer.forget_effects();
    writer.scope = format!("{name}/");
    writer.body(&function.body)?;
    let output = |(key, tensor): (&String, _)| {
        Ok((
            key.clone(),
            info(writer.identity(&format!("{name}/{key}"), tensor, &WireType::of(tensor))?, tensor),
        ))
    };
    let outputs = outputs.iter().zip(&function.body.results).map(output).collect::<Result<_>>()?;
    Ok(SignatureDef {
        inputs,
        outputs,
        method_name: "tensorflow/serving/predict".into(),
        defaults: BTreeMap::new(),
    })
}

/// Adds the nodes that save and restore `variables`, each of which has a node's name and a path,
/// and the collections that list them.
fn saver(
    writer: &mut Writer,
    variables: &[(&str, &str, &Variable)],
    meta: &mut MetaGraphDef,
) -> Result<()> {
    const FORMAT_VERSION: i32 = 2;
    let keys: Vec<_> =
        variables.iter().map(|(_, path, _)| format!("{path}{VALUE_SUFFIX}")).collect();
    let path = writer.constant("save/Const", &constant("model"))?;
    let slices = writer.constant(
        "save/slices",
        &Tensor::from_vec(vec![String::new(); keys.len()], [keys.len()])?,
    )?;
    let arguments = vec![
        path.clone(),
        writer.constant("save/keys", &Tensor::from_slice(&keys, [keys.len()])?)?,
        slices,
    ];
    let dtypes = || {
        vec![attr(
            "dtypes",
            variables.iter().map(|(.., variable)| variable.dtype()).collect::<Vec<_>>(),
        )]
    };
    let restored = writer.add("save/RestoreV2", "RestoreV2", arguments.clone(), dtypes());

    let (mut reads, mut assignments) = (Vec::new(), Vec::new());
    for (index, &(name, _, variable)) in variables.iter().enumerate() {
        let attrs = || vec![attr("dtype", variable.dtype())];
        let read = writer.add(
            &format!("{name}/Read/ReadVariableOp"),
            "ReadVariableOp",
            vec![name.into()],
            attrs(),
        );
        let assignment = writer.add(
            &format!("{name}/Assign"),
            "AssignVariableOp",
            vec![name.into(), format!("{restored}:{index}")],
            attrs(),
        );
        let trainable = variable.trainable() && variable.dtype().is_differentiable();
        let [synchronization, aggregation] = role_numbers(variable);
        let definition = VariableDef {
            synchronization,
            aggregation,
            variable_name: format!("{name}:0"),
            initializer_name: assignment.clone(),
            snapshot_name: format!("{read}:0"),
            is_resource: true,
            trainable,
        };
        for collection in
            ["variables"].into_iter().chain(trainable.then_some("trainable_variables"))
        {
            let collection: &mut CollectionDef =
                meta.collections.entry(collection.into()).or_default();
            collection
                .bytes
                .get_or_insert_with(BytesList::default)
                .values
                .push(definition.encode_to_vec().into());
        }
        reads.push(read);
        assignments.push(format!("^{assignment}"));
    }
    let saved = writer.add("save/SaveV2", "SaveV2", [arguments, reads].concat(), dtypes());
    let saved = writer.add(
        "save/control_dependency",
        "Identity",
        vec![path.clone(), format!("^{saved}")],
        vec![attr("T", DType::String)],
    );
    let restore_op_name = writer.add("save/restore_all", "NoOp", assignments, Vec::new());
    meta.saver = Some(SaverDef {
        filename_tensor_name: path + ":0",
        save_tensor_name: saved + ":0",
        restore_op_name,
        version: FORMAT_VERSION,
    });
    Ok(())
}
