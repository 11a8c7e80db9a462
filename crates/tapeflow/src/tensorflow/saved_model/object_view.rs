//! Loading a model of TensorFlow 2 from its graph of objects.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use tapeflow_formats::proto::{
    AttrKind, MetaGraphDef, SavedObject, SavedVariable, SignatureDef, Structured, TrackableObject,
};

use super::keras::Use;
use super::objects::{CREATE, INITIALIZE, Objects};
use super::signature::{Deferred, defaults};
use super::structure::{entries, items, specs};
use super::{Contents, Folder, LoadOptions, Signature, composite, keras};
use crate::engine::device;
use crate::engine::error::{ensure, error};
use crate::files::VALUE_SUFFIX;
use crate::tensorflow::checkpoint::{paired, value_key};
use crate::tensorflow::{Binding, Capture, CustomGradient, Library, TableBinding, Value, role_of};
use crate::tensorflow::{dtype_of, from_proto, shape_of};
use crate::{CheckpointReader, Device, Result, Variable};

pub(super) fn load(
    mut meta: MetaGraphDef,
    folder: &Folder,
    checkpoint: Option<&CheckpointReader>,
    options: &LoadOptions,
) -> Result<Contents> {
    let (mut graph, mut objects) =
        (meta.graph.take().unwrap_or_default(), meta.object_graph.take().unwrap_or_default());
    let functions = objects.functions.values_mut();
    functions
        .flat_map(|own| [&mut own.inputs, &mut own.outputs])
        .flatten()
        .for_each(composite::expand);
    let library = Arc::new(Library::new(&mut graph, Some(folder.bounds.clone())));
    let constants: HashMap<_, _> = graph.nodes.iter().map(|node| (&node.name, node)).collect();
    let uses = keras::uses(&objects);
    let value = |(node, object): (usize, &SavedObject)| match object {
        SavedObject { variable: Some(saved), .. } => {
            variable(saved, uses.get(&node).copied().unwrap_or(Use::Trained), options)
                .map(Value::Variable)
        }
        SavedObject { constant: Some(saved), .. } => {
            match constants.get(&saved.node).and_then(|node| node.attr("value")) {
                Some(AttrKind::Tensor(tensor)) => from_proto(tensor).map(Value::from),
                _ => Err(error!(Damaged, "the constant {:?} is missing", saved.node)),
            }
        }
        SavedObject { asset: Some(saved), .. } => {
            let asset = meta
                .assets
                .get(saved.index as usize)
                .ok_or_else(|| error!(Damaged, "an asset is missing"))?;
            Ok(folder.asset(&asset.filename).into())
        }
        _ => Ok(Value::Dead),
    };
    // An object that cannot be made is an error only for the functions that use it.
    let values = objects.nodes.iter().enumerate().map(value);
    let values = values.map(|value| value.unwrap_or_else(Value::Failed)).collect();
    let mut objects = Objects { library, graph: objects, values };
    let stored = objects.stored(checkpoint)?;
    let bindings = objects.restore(folder, checkpoint, &stored)?;
    objects.make_resources();
    let tables = objects.restore_tables(folder, checkpoint, &stored);
    objects.library.definitions.custom_gradients.get_or_init(|| objects.custom_gradients());

    let objects = Arc::new(objects);
    let edges =
        objects.child(0, "signatures").map_or(&[][..], |node| &objects.graph.nodes[node].children);
    let signature = |edge: &tapeflow_formats::proto::Edge| {
        Ok((
            edge.name.clone(),
            objects.signature(&edge.name, edge.node as usize, meta.signatures.get(&edge.name))?,
        ))
    };
    let signatures = edges.iter().map(signature).collect::<Result<_>>()?;
    let named = |binding: &Binding| {
        (binding.key().trim_end_matches(VALUE_SUFFIX).to_owned(), binding.variable.clone())
    };
    Ok(Contents {
        signatures,
        variables: bindings
            .iter()
            .map(named)
            .chain(tables.iter().flat_map(TableBinding::variables))
            .collect(),
        bindings,
        tables,
        objects: Some(objects),
    })
}

fn variable(saved: &SavedVariable, used: Use, options: &LoadOptions) -> Result<Variable> {
    let shape = saved.shape.as_ref().map_or(Some(crate::Shape::SCALAR), shape_of);
    let name = if saved.name.is_empty() { "Variable" } else { &saved.name };
    let role =
        role_of(saved.trainable && used != Use::State, [saved.synchronization, saved.aggregation])?;
    let is_wanted = |named: &Device| options.follows_devices && named.check().is_ok();
    let place = saved.device.parse().ok().filter(is_wanted).or(device::scope());
    let variable =
        device::within(place, || Variable::declared(name, dtype_of(saved.dtype)?, shape, role))?;
    if used == Use::Frozen {
        variable.leave_out_of_training();
    }
    Ok(variable)
}

/// The objects of a checkpoint that have values, by the nodes of the model that they belong to.
type Stored = HashMap<usize, TrackableObject>;

/// The steps of loading.
impl Objects {
    /// The checkpoint's object for each node, found by following the same names through both.
    fn stored(&self, checkpoint: Option<&CheckpointReader>) -> Result<Stored> {
        let edges = |object: &SavedObject| TrackableObject {
            children: object.children.clone(),
            slots: object.slots.clone(),
            attributes: Vec::new(),
        };
        let ours: Vec<_> = self.graph.nodes.iter().map(edges).collect();
        let theirs =
            checkpoint.map(CheckpointReader::objects).transpose()?.flatten().unwrap_or_default();
        let pairs = paired(&ours, &theirs).into_iter().rev();
        let with_values = pairs.filter(|&(_, other)| !theirs[other].attributes.is_empty());
        Ok(with_values.map(|(node, other)| (node, theirs[other].clone())).collect())
    }

    /// Fills each mutable table. One that cannot be filled is an error where it is used.
    fn restore_tables(
        &mut self,
        folder: &Folder,
        checkpoint: Option<&CheckpointReader>,
        stored: &Stored,
    ) -> Vec<TableBinding> {
        let restore = |(node, value): (usize, &mut Value)| {
            let Value::Table(table) = value else { return None };
            let key = stored.get(&node).map_or("table", |object| &object.attributes[0].key);
            let prefix = key.trim_end_matches("-keys").trim_end_matches("-values");
            let binding = TableBinding::new(
                table,
                ["keys", "values"].map(|part| format!("{prefix}-{part}")),
            )?;
            let reader = checkpoint.ok_or_else(|| folder.missing_checkpoint());
            let restored = reader.and_then(|reader| binding.restore(reader));
            restored.map(|()| binding).map_err(|error| *value = Value::Failed(error)).ok()
        };
        self.values.iter_mut().enumerate().filter_map(restore).collect()
    }

    fn restore(
        &self,
        folder: &Folder,
        checkpoint: Option<&CheckpointReader>,
        stored: &Stored,
    ) -> Result<Vec<Binding>> {
        let variable = |(node, value): (usize, &Value)| {
            if let Value::Variable(variable) = value {
                Some((node, variable.clone()))
            } else {
                None
            }
        };
        let variables: Vec<_> = self.values.iter().enumerate().filter_map(variable).collect();
        if variables.is_empty() {
            return Ok(Vec::new());
        }
        let checkpoint = checkpoint.ok_or_else(|| folder.missing_checkpoint())?;
        let binding =
            |(node, variable): (usize, Variable)| match stored.get(&node).and_then(value_key) {
                Some(key) => Ok(Binding::new(variable, key.to_owned())),
                None => Err(error!(
                    Damaged,
                    "{:?} has no value for the variable {:?}",
                    checkpoint.prefix(),
                    variable.name()
                )),
            };
        let bindings = variables.into_iter().map(binding).collect::<Result<Vec<_>>>()?;
        Binding::restore(&bindings, checkpoint).map(|()| bindings)
    }

    /// Makes each table, and then fills each.
    fn make_resources(&mut self) {
        let resources: Vec<_> = (0..self.values.len())
            .filter(|&node| self.graph.nodes[node].resource.is_some())
            .collect();
        let run =
            |objects: &Self, node, method| {
                let name = objects
                    .child(node, method)
                    .and_then(|function| objects.traces(function).first().cloned());
                objects
                    .callable(&name.ok_or_else(|| {
                        error!(Unsupported, "a resource has no function {method}")
                    })?)?
                    .values(Vec::new())
            };
        for &node in &resources {
            self.library.resources.forget();
            self.values[node] = run(self, node, CREATE)
                .map_or_else(Value::Failed, |mut made| made.pop().unwrap_or(Value::Dead));
        }
        for &node in &resources {
            if let (Value::Table(_), Err(error)) = (&self.values[node], run(self, node, INITIALIZE))
            {
                self.values[node] = Value::Failed(error);
            }
        }
    }

    fn custom_gradients(&self) -> HashMap<String, CustomGradient> {
        let capture = |&node: &u32| match &self.graph.nodes.get(node as usize)?.captured_tensor {
            Some(captured) => Some(Capture::Tensor {
                function: captured.function.clone(),
                name: captured.name.clone(),
            }),
            None => Some(Capture::Object(self.values[node as usize].clone())),
        };
        let gradient = |(op_type, function): (&String, &String)| {
            let saved = self.graph.functions.get(function)?;
            let captures = saved.bound_inputs.iter().map(capture).collect::<Option<_>>()?;
            let outputs = saved.outputs.as_ref()?;
            let gives = items(outputs)
                .unwrap_or(vec![outputs])
                .iter()
                .map(|item| !matches!(item.kind, Some(Structured::None(_))))
                .collect();
            Some((op_type.clone(), CustomGradient { function: function.clone(), captures, gives }))
        };
        self.library.definitions.registered_gradients.iter().filter_map(gradient).collect()
    }

    fn signature(
        self: &Arc<Self>,
        name: &str,
        node: usize,
        definition: Option<&SignatureDef>,
    ) -> Result<Signature> {
        let bare = self.graph.nodes.get(node).and_then(|node| node.bare_function.as_ref());
        let bare =
            bare.ok_or_else(|| error!(Damaged, "the signature {name:?} is not a function"))?;
        let trace = self.trace(&bare.function)?;
        let given = trace.inputs.as_ref().map(specs).unwrap_or_default();
        let are_plain = given.len() == bare.keywords.len();
        let outputs: BTreeMap<_, _> = trace.outputs.as_ref().and_then(entries).unwrap_or_default();
        let (objects, function) = (self.clone(), bare.function.clone());
        Ok(Signature {
            name: name.to_owned(),
            inputs: bare.keywords.iter().cloned().zip(given).collect(),
            outputs: composite::named(
                outputs.into_iter().map(|(name, own)| (name, specs(own))).collect(),
            ),
            defaults: defaults(definition)?,
            callable: Deferred::new(Box::new(move || {
                ensure!(
                    are_plain,
                    Unsupported,
                    "the signature takes an object that is not a tensor"
                );
                objects.callable(&function)
            })),
        })
    }
}
